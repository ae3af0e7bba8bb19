"""Users' code in packages."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from rlkit.cli.plugins import as_file, resolve
from rlkit.errors import InputError

FILES = {
    "own_project/__init__.py": "from .base import score",
    "own_project/base.py": "def score(): return 1",
    "own_project/deep/relative.py": "from ..base import score as base\ndef score(): return base() + 1",
    "own_project/absolute.py": "from own_project.base import score as base\ndef score(): return base() + 2",
    "own_project/broken.py": "import own_missing",
    "own_plain/near.py": "VALUE = 4",
    "own_plain/main.py": "def score():\n    from . import near\n    return near.VALUE",
    "json/main.py": "from . import near",
    "own_heavy/__init__.py": "raise ImportError",
    "own_heavy/own_light.py": "def score(): return 5",
}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    yield
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize(
    ("module", "value"),
    [("own_project", 1), ("own_project.deep.relative", 2), ("own_project.absolute", 3), ("own_plain.main", 4)],
)
def test_a_module_is_found_by_its_name_and_from_any_folder_by_its_file(module, value, elsewhere, monkeypatch):
    name = f"{module}:score"
    if elsewhere:
        name = as_file(name)
        monkeypatch.chdir("/")
    assert resolve(name, {}, "--reward")() == value


def test_an_installed_module_keeps_its_name_and_a_lone_file_does_not_run_its_package():
    assert as_file("os.path:join") == "os.path:join" and resolve("os.path:join", {}, "--tools")("a", "b") == "a/b"
    assert resolve("own_heavy/own_light.py:score", {}, "--reward")() == 5


def test_a_spawned_child_finds_a_file_with_relative_imports():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(resolve("own_project/deep/relative.py:score", {}, "--reward")).result(60) == 2


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("own_project.nowhere:f", "there is no module own_project.nowhere"),
        ("own_project.base:scor", "it defines: score"),
        ("json/main.py:f", "Rename the folder"),
        ("own project:f", "neither file.py:name nor package.module:name"),
    ],
)
def test_a_wrong_name_says_why(name, words):
    with pytest.raises(InputError, match=words):
        resolve(name, {}, "--env")


def test_a_modules_own_missing_import_is_not_taken_for_a_wrong_name():
    with pytest.raises(ModuleNotFoundError, match="own_missing"):
        resolve("own_project.broken:f", {}, "--agent")

"""The docs' code runs, their commands parse, and their lists are whole. CONTRIBUTING.md gives the rules for a page."""

import json
import re
import shlex
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest
from launch import tiny_flags

from rlkit import InputError
from rlkit.cli.main import main, run_script
from rlkit.cli.parsing import parse_config
from rlkit.cli.plugins import import_file
from rlkit.cli.recipes import find_commands

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("sota-implementations/*/*.md"))]
FENCE = re.compile(r'(<!-- no-run -->\n)?^ *```(\w*)(?: title="(.+?)")?\n(?s:(.*?))^ *```$', re.MULTILINE)
COMMAND = re.compile(r"(?:^ *(?:\w+=\S+ +)*|&& +| -m +)rlkit +([a-z][^\n&|>]*)", re.MULTILINE)


@dataclass
class Block:
    language: str
    title: str | None
    code: str
    line: int


def read(page):
    text = page.read_text("utf-8")
    return re.sub(r"(?m)^# ?", "", text) if page.suffix == ".py" else text


def blocks(text):
    return [
        Block(match[2], match[3], textwrap.dedent(match[4]), text.count("\n", 0, match.start(4)))
        for match in FENCE.finditer(text)
        if not match[1]
    ]


def code(text, language):
    return "".join(block.code for block in blocks(text) if block.language == language)


def commands(text):
    return [shlex.split(line, comments=True) for line in COMMAND.findall(code(text, "bash").replace("\\\n", " "))]


def write_files(text):
    for block in blocks(text):
        if block.title:
            Path(block.title).write_text(block.code, "utf-8")


def parse(words):
    """Returns the config, or ``None`` where the command only prints its help."""
    try:
        return parse_config(import_file(find_commands()[words[0]]), words[1:])
    except SystemExit as stop:
        assert stop.code == 0 and "--help" in words


def case(page, slow=False):
    return pytest.param(page, id=page.relative_to(ROOT).as_posix(), marks=[pytest.mark.slow] * slow)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        case(page, slow=bool(re.search("from_pretrained|reasoning_gym|textarena", python)))
        for page in PAGES
        if (python := code(read(page), "python"))
    ],
)
def test_the_python_of_a_page_runs(page, monkeypatch):
    write_files(read(page))
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in blocks(read(page)):
        if block.language == "python":
            # The blank lines make a traceback show the page's own lines.
            exec(compile("\n" * block.line + block.code, page, "exec"), vars(module))


@pytest.mark.parametrize(
    "page", [case(page) for page in [*PAGES, *sorted(ROOT.glob("tutorials/*.py"))] if commands(read(page))]
)
def test_the_commands_of_a_page_parse(page):
    write_files(read(page))
    for words in commands(read(page)):
        for saved in (Path(word) for word in words if re.fullmatch(r"runs/[\w-]+/config\.yaml", word)):
            saved.parent.mkdir(parents=True, exist_ok=True)
            saved.write_text(parse(words[:1]).as_yaml(), "utf-8")  # As an earlier run would have left it.
        parse(words)


def test_the_sites_navigation_has_every_page():
    """Zensical's strict build does not check that."""
    listed = re.findall(r"[\w-]+\.md$", (ROOT / ".mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


def test_commands_are_found_in_every_form_and_a_wrong_one_is_caught():
    text = textwrap.dedent("""
        ```bash
        cd rlkit && A=1 pip install .
        A=1 rlkit grpo --seed 1 \\
            --max_step_count 2  # a comment
        torchrun --nproc_per_node 2 -m rlkit ppo --env_options '{a: 1}' && rlkit report runs/a
        ```
        <!-- no-run -->
        ```bash
        rlkit unseen
        ```
    """)
    wrong, *others = commands(text)
    assert others == [["ppo", "--env_options", "{a: 1}"], ["report", "runs/a"]]
    with pytest.raises(InputError, match="max_step_count"):
        parse(wrong)


def test_every_command_is_listed():
    assert [name for name in find_commands() if f"`rlkit {name}`" not in read(ROOT / "docs/recipes.md")] == []


def test_the_example_recipe_trains_and_its_flag_acts(model_folder, tmp_path):
    write_files(read(ROOT / "docs/recipes.md"))
    norms = []
    for floor in (0, -10):
        _, *flags = tiny_flags(model_folder, tmp_path, max_steps=1, output_dir=f"run{floor}", floor=floor)
        run_script(import_file(tmp_path / "winners.py"), flags)
        norms.append(json.loads(Path(f"run{floor}/metrics.jsonl").read_text())["grad_norm"])
    assert 0 < norms[0] != norms[1]


STORED = {"data": "pairs.jsonl", "eval_data": "pairs.jsonl"}
STORED |= dict.fromkeys(["reward", "num_generations", "max_completion_length"])


@pytest.mark.parametrize(
    "flags",
    [
        {"recipe": "grpo", "beta": 0.1, "entropy_coef": 0.1, "refills": 1, "max_staleness": 1},
        {"recipe": "ppo", "tools": "calculator", "eval_num_generations": 2},
        {"recipe": "expert-iteration"},
        *({"recipe": name} | STORED for name in ("sft", "dpo", "reward-model")),
    ],
    ids=lambda flags: flags["recipe"],
)
def test_every_logged_name_is_on_the_metrics_page(flags, model_folder, tmp_path):
    Path("pairs.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "a", "chosen": "a", "rejected": "b"}))
    main(tiny_flags(model_folder, tmp_path, **{"max_steps": 1, "output_dir": "run", "eval_data": "data.jsonl"} | flags))
    lines = [line for name in ("metrics", "eval") for line in Path(f"run/{name}.jsonl").read_text().splitlines()]
    logged = {name for line in lines for name in json.loads(line)}
    first_cells = "".join(re.findall(r"(?m)^\| (.+?) \|", read(ROOT / "docs/metrics.md")))
    names = "|".join(re.findall("`(.+?)`", first_cells)).translate(str.maketrans("{,}", "(|)"))
    assert {"step_time", "prompts"} <= logged
    assert {name for name in logged if not re.fullmatch(re.sub("<.+?>", "[^/]+", names), name)} == set()

import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import pytest

ROOT = Path(__file__).parent.parent
each_tutorial = pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.py")), ids=lambda path: path.stem)


@each_tutorial
def test_a_tutorial_opens_as_a_notebook_that_ends_with_a_check(path):
    notebook = jupytext.read(path)
    nbformat.validate(notebook)
    assert notebook.metadata["jupytext"]["text_representation"]["format_name"] == "percent"
    assert notebook.cells[0].cell_type == "markdown" and notebook.cells[0].source.startswith("# ")
    assert notebook.cells[-1].cell_type == "code" and "assert " in notebook.cells[-1].source
    for cell in notebook.cells:
        if cell.cell_type == "code":
            compile(cell.source, path.name, "exec")
            assert "__file__" not in cell.source
    assert path.name in (ROOT / "docs/tutorials.md").read_text("utf-8")


@pytest.mark.slow
@each_tutorial
def test_a_tutorial_passes_its_own_check_and_leaves_no_files(path, tmp_path):
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert not list(tmp_path.iterdir())

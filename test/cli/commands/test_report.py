import json
import re
import subprocess
import sys

import pytest
from run_folders import write_run

from rlkit.cli.main import main

pytest.importorskip("plotly")


def runs_in(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text("utf-8"))[1])["runs"]


def test_the_page_goes_into_the_first_folder_and_needs_no_torch(tmp_path):
    folders = [str(write_run(tmp_path / name, [{"step": 1, "loss": 1}])) for name in ("a/run", "b/run", "c", "c")]
    code = "import sys; from rlkit.cli.main import main; main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "report", *folders], check=True)
    assert [run["name"] for run in runs_in(tmp_path / "a/run/report.html")] == ["a/run", "b/run", "c"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing"], "missing is not the folder of a run"),
        (["."], "Name the runs inside it"),
        (["a", "--output", "a/metrics.jsonl"], "ends in .html"),
        (["a", "--output", "a/run.json/x.html"], "run.json"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_bytes() for path in write_run(tmp_path / "a", [{"step": 1}]).iterdir()}
    with pytest.raises(SystemExit, match="2"):
        main(["report", *words])
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.slow
def test_it_reads_what_a_real_run_writes(tmp_path, model_folder):
    flags = "--max_steps 2 --prompts_per_step 2 --num_generations 2 --max_completion_length 6 --eval_prompts 3"
    main(["grpo", "--model", str(model_folder), "--output_dir", str(tmp_path / "run"), *flags.split()])
    main(["report", str(tmp_path / "run"), "--output", str(tmp_path / "new/page.html")])
    [run] = runs_in(tmp_path / "new/page.html")
    logged = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert run["curves"]["entropy"]["value"] == pytest.approx([x["entropy"] for x in logged], rel=1e-5)
    assert sum(part["mean"] for part in run["time"]) == pytest.approx(sum(x["step_time"] for x in logged) / 2, rel=1e-4)
    assert run["evaluation"]["reward"]["step"] == [0, 2] and "low" in run["evaluation"]["reward"]
    assert [len(group["episodes"]) for group in run["groups"]["training"]] == [2] * 4
    assert len(run["groups"]["held out"]) == 6 and run["damaged"] == run["thinned"] == []

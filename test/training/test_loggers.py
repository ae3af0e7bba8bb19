"""Each tracker is the real package, on local files, and is read back with its own reader."""

import csv
import json
import math
import os
import sys
from pathlib import Path

import pytest
from torchrl.record.loggers import CSVLogger

from rlkit.errors import InputError
from rlkit.training.loggers import Loggers
from rlkit.training.trackers import TRACKERS

TEXT = "<b>bold</b> | *x*\r\n\n# title\r![](a.png)"
CONFIG = {"learning_rate": 1e-5, "stop": ["\n"], "columns": {"a": "b"}, "data": None, "max_steps": 1}
TURNS = [{"role": "assistant", "content": "half \ud83d"}, {"role": "tool", "content": "4"}]
EPISODES = [
    {"group": 0, "reward": 1.0, "prompt": "2+2?", "completion": TEXT, "rewards": {"a": 1.0}, "stop_reason": "stop"},
    {"group": 0, "reward": math.nan, "prompt": [{"role": "user", "content": "Hi"}], "completion": "", "turns": TURNS},
]


def run_and_resume(target, folder):
    first = Loggers([target], folder, CONFIG)
    first.log(1, {"step": 1, "reward": 0.25, "reward_std": math.nan, "kl": None, "rewards/<lambda>/mean": 2}, EPISODES)
    first.log(1, {"eval/pass@1": 0.5})
    first.close()
    second = Loggers([target], folder, CONFIG | {"max_steps": 2})
    second.log(2, {"step": 2, "reward": 0.75}, EPISODES)
    second.close()


@pytest.fixture
def no_warning(caplog):
    yield
    assert [x.getMessage() for x in caplog.get_records("call") if x.name.startswith("rlkit")] == []


def test_a_torchrl_logger_gets_the_finite_metrics_and_stays_open(tmp_path, no_warning):
    own = CSVLogger("own", str(tmp_path))
    run_and_resume(own, tmp_path)
    scalars = tmp_path / "own" / "scalars"
    assert list(csv.reader((scalars / "reward.csv").read_text().splitlines())) == [["1", "0.25"], ["2", "0.75"]]
    assert not {"reward_std", "kl", "step"} & {path.stem for path in scalars.iterdir()}
    assert own.is_alive


@pytest.mark.parametrize(
    ("report_to", "cause"), [(["wand"], "tensorboard, wandb"), ([3], "not 3"), ("wand", "not 'wand'")]
)
def test_what_is_no_logger_is_refused(tmp_path, report_to, cause):
    with pytest.raises(InputError, match=cause):
        Loggers(report_to, tmp_path, {})


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "trackio", "mlflow"])
def test_a_missing_package_names_its_extra_before_anything_starts(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    first = Flaky(set())
    with pytest.raises(InputError, match=rf'pip install ".\[{name}\]"'):
        Loggers([first, name], tmp_path, {})
    assert first.config is None and not list(tmp_path.iterdir())


class Flaky:
    def __init__(self, failing):
        self.failing, self.tried, self.config = failing, [], None

    def log_hparams(self, config):
        self.config = config
        self.log_metrics({}, step="config")

    def log_metrics(self, metrics, step):
        self.tried.append(step)
        if step in self.failing:
            raise ConnectionError("no route")

    def flush(self):
        self.log_metrics({}, step="flush")


@pytest.mark.parametrize(
    ("failing", "tried"),
    [({"config", 2, 3, 5, 6, "flush"}, [1, 2, 3, 4, 5, 6, 7]), ({2, 3, 4}, [1, 2, 3, 4])],
    ids=["now and then", "three times in a row"],
)
def test_a_failing_logger_warns_once_and_harms_no_other(tmp_path, caplog, failing, tried):
    bad, good = Flaky(failing), Flaky(set())
    loggers = Loggers([bad, good], tmp_path, CONFIG)
    for step in range(1, 8):
        loggers.log(step, {"reward": 1.0}, EPISODES)
    loggers.close()
    loggers.close()
    assert bad.tried == ["config", *tried, "flush"]
    assert good.tried == ["config", *range(1, 8), "flush"]
    assert len(caplog.records) == 1 and "no route" in caplog.text


@pytest.mark.slow
def test_a_logger_that_cannot_start_is_a_warning(tmp_path, caplog):
    pytest.importorskip("tensorboard")
    (tmp_path / "tensorboard").write_text("a file, where it needs a folder")
    loggers = Loggers(["tensorboard"], tmp_path, {})
    loggers.log(1, {"reward": 1.0})
    loggers.close()
    assert len(caplog.records) == 1 and "tensorboard logger did not start" in caplog.text


@pytest.mark.slow
def test_tensorboard_continues_its_curves_and_shows_text_as_written(tmp_path, no_warning):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.plugin_util import markdown_to_safe_html

    run_and_resume("tensorboard", tmp_path)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(x.step, x.value) for x in events.Scalars("reward")] == [(1, 0.25), (2, 0.75)]
    assert set(events.Tags()["scalars"]) == {"reward", "rewards/<lambda>/mean", "eval/pass@1"}
    [text] = events.Tensors("completions/text_summary")
    html = markdown_to_safe_html(text.tensor_proto.string_val[0])
    assert "&lt;b&gt;bold&lt;/b&gt; | *x*" in html and "# title" in html and "<img" not in html


@pytest.mark.slow
def test_wandb_gets_one_run_id_the_metrics_and_a_table(tmp_path, monkeypatch, no_warning):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    def records(path):
        """The log is in LevelDB's format. These are shorter than one of its blocks."""
        data, at = path.read_bytes(), 7
        while at < len(data):
            size = int.from_bytes(data[at + 4 : at + 6], "little")
            yield Record.FromString(data[at + 7 : at + 7 + size])
            at += 7 + size

    run_and_resume("wandb", tmp_path / "run")
    wandb.teardown()
    logged = [record for path in sorted(tmp_path.glob("run/wandb/offline-*/*.wandb")) for record in records(path)]
    assert {x.run.run_id for x in logged if x.HasField("run")} == {(tmp_path / "run/logger_id").read_text()}
    history = [{"/".join(i.nested_key) or i.key: json.loads(i.value_json) for i in x.history.item} for x in logged]
    assert [(x["step"], x["reward"]) for x in history if "reward" in x] == [(1, 0.25), (2, 0.75)]
    assert [(x["eval/step"], x["eval/pass@1"]) for x in history if "eval/pass@1" in x] == [(1, 0.5)]
    [table] = tmp_path.glob("run/wandb/offline-*/files/media/table/*.json")
    assert json.loads(table.read_text())["data"][0] == [1, 0, "2+2?", TEXT, 1.0, '{"a": 1.0}', "stop"]


@pytest.mark.slow
def test_trackio_continues_a_folders_run_and_no_namesakes(tmp_path, monkeypatch, no_warning):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    storage = pytest.importorskip("trackio.sqlite_storage").SQLiteStorage
    run_and_resume("trackio", tmp_path / "a/run")
    run_and_resume("trackio", tmp_path / "b/run")
    assert len(storage.get_run_records("rlkit")) == 2
    name = "run-" + (tmp_path / "a/run/logger_id").read_text()
    logs = storage.get_logs("rlkit", name)
    assert [(x["step"], x["reward"]) for x in logs if "reward" in x] == [(1, 0.25), (2, 0.75)]
    [table] = [x["completions"]["_value"] for x in logs if "completions" in x]
    assert [(row["reward"], row["completion"][:11]) for row in table] == [(1.0, TEXT[:11]), (None, '[{"role": "')]
    assert storage.get_run_config("rlkit", name)["learning_rate"] == 1e-5


@pytest.mark.slow
def test_mlflow_continues_its_run_and_takes_any_metric_name(tmp_path, monkeypatch, no_warning):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    mlflow = pytest.importorskip("mlflow")
    run_and_resume("mlflow", tmp_path / "run")
    client = mlflow.MlflowClient()
    experiment = client.get_experiment_by_name("rlkit").experiment_id
    [run] = client.search_runs([experiment])
    assert (run.info.status, run.data.params["stop"]) == ("FINISHED", '["\\n"]')
    assert run.data.metrics == {"reward": 0.75, "rewards/_lambda_/mean": 2, "eval/pass_at_1": 0.5}
    assert [(x.step, x.value) for x in client.get_metric_history(run.info.run_id, "reward")] == [(1, 0.25), (2, 0.75)]
    assert client.load_table(experiment, "completions/step-1.json")["completion"][0] == TEXT


@pytest.mark.parametrize("target", ["torchrl", *(pytest.param(name, marks=pytest.mark.slow) for name in TRACKERS)])
def test_no_file_of_a_tracker_holds_a_secret(target, tmp_path, monkeypatch, no_warning):
    """Not from the config, an episode, the command line or the terminal."""
    monkeypatch.chdir(tmp_path)
    settings = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path / 'mlflow.db'}"}
    for name, value in (settings | {"TRACKIO_PROJECT": "private"}).items():
        monkeypatch.setenv(name, value)
    for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL"):
        monkeypatch.delenv(name, raising=False)
    url = "https://me:pa55word@visible.example"
    for name in ("argv", "orig_argv"):
        monkeypatch.setattr(sys, name, ["rlkit", "--env_options", f"{{url: '{url}'}}"])
    module = target == "torchrl" or pytest.importorskip(target)
    own = CSVLogger("own", str(tmp_path)) if target == "torchrl" else target
    loggers = Loggers([own], tmp_path / "run", {"env_options": {"api_key": "k3y-v4lue", "url": url}})
    print(f"No answer from {url}")
    loggers.log(1, {"reward": 1}, [EPISODES[0] | {"prompt": "Bad key k3y-v4lue"}])
    loggers.close()
    if target == "wandb":
        module.teardown()
    paths = [*tmp_path.rglob("*"), *Path(os.environ["TRACKIO_DIR"]).rglob("*")]
    holding = {
        text: [path.name for path in paths if path.is_file() and text in path.read_bytes()]
        for text in (b"visible.example", b"pa55word", b"k3y-v4lue")
    }
    assert holding.pop(b"visible.example") and not any(holding.values()), holding

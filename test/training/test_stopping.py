"""However a run is stopped, its last whole step is saved."""

import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
from launch import lines
from loops import Batches, assert_ends_as_if_unbroken, saved, train

from rlkit import Run, RunError
from rlkit.training.signals import StopSignal


@contextlib.contextmanager
def hangups(handler):
    before = signal.signal(signal.SIGHUP, handler)
    yield
    signal.signal(signal.SIGHUP, before)


def hang_up(run):
    if run.step == 1:
        signal.raise_signal(signal.SIGHUP)


def test_a_hangup_saves_the_step(tmp_path):
    with hangups(lambda *_: None), pytest.raises(SystemExit, match="129"):
        train(tmp_path / "run", in_step=hang_up)
    assert saved(tmp_path / "run") == ["step-2"]
    assert_ends_as_if_unbroken(tmp_path / "run")


def test_a_batch_whose_reward_swallowed_the_signal_is_dropped(tmp_path):
    class Swallows(Batches):
        def __next__(self):
            if self.drawn == 2:
                with contextlib.suppress(BaseException):
                    signal.raise_signal(signal.SIGTERM)
            return super().__next__()

    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "run", collector=Swallows())
    assert saved(tmp_path / "run") == ["step-2"]


def test_under_nohup_a_hangup_stops_nothing(tmp_path):
    with hangups(signal.SIG_IGN):
        train(tmp_path, in_step=hang_up)
    assert saved(tmp_path) == ["step-4"]


@pytest.mark.parametrize("make", [os.pipe, os.openpty], ids=["tee", "terminal"])
def test_ctrl_c_saves_the_step_though_the_output_has_closed(make, tmp_path):
    reader, writer = make()

    def interrupt(run):
        if run.step == 1:
            os.close(reader)
            signal.raise_signal(signal.SIGINT)
            print("The loop's own output.", flush=True)

    with (
        open(writer, "w") as output,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(KeyboardInterrupt),
    ):
        train(tmp_path / "run", in_step=interrupt)
    assert saved(tmp_path / "run") == ["step-2"]
    assert_ends_as_if_unbroken(tmp_path / "run")


@pytest.mark.parametrize("name", ["metrics.jsonl", "rollouts.jsonl"])
def test_a_failed_log_write_saves_the_step_and_resuming_logs_it(name, tmp_path):
    log = tmp_path / "run" / name

    def fill_the_disk(run):
        if run.step == 2:
            log.rename(tmp_path / name)
            log.symlink_to("/dev/full")

    with pytest.raises(RunError, match="No space left"):
        train(tmp_path / "run", in_step=fill_the_disk)
    assert saved(tmp_path / "run") == ["step-3"]
    (tmp_path / name).replace(log)
    assert_ends_as_if_unbroken(tmp_path / "run")
    assert lines(tmp_path / "run/rollouts.jsonl") == lines(tmp_path / "unbroken/rollouts.jsonl")


def test_a_default_run_is_saved_every_ten_minutes_and_keeps_what_was_asked_for(tmp_path, monkeypatch):
    clock, seen = SimpleNamespace(now=0), []
    timer = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    for module in ("run", "saver"):
        monkeypatch.setattr(f"rlkit.training.{module}.time", timer)

    def three_minutes(run):
        clock.now += 180
        seen.append(run.checkpoints.steps())

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, 20, save_steps=4, in_step=lambda run: three_minutes(run) or 1 / (run.step - 11))
    assert [steps for steps, _ in itertools.groupby(seen)] == [[], [3], [4], [4, 7], [4, 8], [4, 8, 11]]
    train(tmp_path, 12, save_steps=4, resume=True, in_step=three_minutes)
    assert saved(tmp_path) == ["step-12", "step-8"]


@pytest.mark.parametrize("how", ["deleted", "emptied", "taken by another run"])
def test_a_run_whose_folder_has_gone_stops(how, tmp_path):
    folder, steps = tmp_path / "run", []

    def remove(run):
        steps.append(run.step)
        if run.step == 1 and how == "emptied":
            for path in folder.glob("[!.]*"):
                path.unlink()
        elif run.step == 1:
            shutil.rmtree(folder)
            with contextlib.nullcontext() if how == "deleted" else Run(folder):
                pass

    with pytest.raises(RunError, match="has gone"):
        train(folder, in_step=remove)
    assert steps == [0, 1] and folder.exists() == (how != "deleted")
    assert not [*folder.glob("*.jsonl"), *folder.glob("checkpoints")]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("pause", [0, 0.2])
def test_a_forked_child_ends_when_it_is_terminated(pause):
    stop = StopSignal()
    with stop.listening():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        time.sleep(pause)
        child.terminate()
        child.join(20)
        code = child.exitcode
        child.kill()
        signal.raise_signal(signal.SIGTERM)
    assert (code, stop.received) == (-signal.SIGTERM, signal.SIGTERM)

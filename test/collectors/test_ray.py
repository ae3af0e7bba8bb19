"""On a real Ray instance, started on loopback."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from tiny import CHATML, plain_scores, tiny_model, tiny_policy, tiny_tokenizer

import rlkit
from rlkit.cli.plugins import resolve
from rlkit.collectors.ray.cluster import connected

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.slow

SMALL = {"num_generations": 2, "max_completion_length": 6, "ignore_eos": True}
ROWS = [{"prompt": f"question {i}"} for i in range(50)]
PLUGIN = '''
import os, signal, threading, time
from pathlib import Path

import rlkit
from ray_test_neighbour import SCALE

LOCK = threading.Lock()  # No pickle can carry this.
HERE = Path(__file__).parent


def reward(completion_ids, trainer_state):
    signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))  # Works on a main thread only.
    with LOCK:
        return [ids[0] % 2 * SCALE + trainer_state.global_step for ids in completion_ids]


def pid(completions):
    return [os.getpid()] * len(completions)


def mishap(completions):
    """Each file named kill* or stop* strikes one worker."""
    for path in [*HERE.glob("kill*"), *HERE.glob("stop*")]:
        try:
            path.unlink()
        except FileNotFoundError:
            continue
        os.kill(os.getpid(), signal.SIGKILL if path.name.startswith("kill") else signal.SIGSTOP)
    return [0.0] * len(completions)


def wrong(completions):
    return [1.0]


def shout(text: str) -> str:
    """Shout.

    Args:
        text: What to shout.
    """
    return text.upper()


class Timed:
    def reset(self, task):
        return task.prompt

    def step(self, message):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return rlkit.Step(reward=1.0, done=True)


class TwoTurns:
    def reset(self, task):
        self.turns = 0
        return task.prompt

    def step(self, message):
        self.turns += 1
        return rlkit.Step(shout("again"), reward=0.5, done=self.turns == 2)
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "own.py").write_text(PLUGIN)
    (folder / "ray_test_neighbour.py").write_text("SCALE = 3")
    return folder


@pytest.fixture(scope="module")
def own(folder):
    return lambda name: resolve(f"{folder}/own.py:{name}", {}, "--reward")


def on_ray(tasks, policy, workers=2, **settings):
    return rlkit.RayCollector(tasks, policy, 4, workers=workers, resources={"CPU": 0.5}, **SMALL | settings)


def update(policy):
    torch.manual_seed(policy.version)
    with torch.no_grad():
        for weight in policy.parameters():
            weight += 0.02 * torch.randn_like(weight) * weight.requires_grad
    policy.mark_updated()


def assert_drawn_by(policy, batch):
    expected = plain_scores(policy.model, batch)[0]
    torch.testing.assert_close(batch["tokens", "engine_log_prob"], expected, atol=1e-4, rtol=0)


def survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=15)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="class")
def cluster():
    with connected(None):
        yield


@pytest.mark.usefixtures("cluster")
class TestOnOneCluster:
    def test_a_local_cluster_listens_on_loopback_alone_and_has_no_api_server(self):
        listening = []
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                assert not any(word.endswith("dashboard.py") for word in process.cmdline())
                listening += [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)

    def test_workers_find_a_file_with_relative_imports(self, tmp_path):
        (package := tmp_path / "ray_test_package").mkdir()
        (package / "scale.py").write_text("SCALE = 5")
        (package / "own.py").write_text("from .scale import SCALE\ndef score(completions): return [SCALE] * 2")
        tasks = rlkit.Tasks(ROWS, resolve(f"{package}/own.py:score", {}, "--reward"))
        with on_ray(tasks, tiny_policy(), workers=1) as collector:
            assert next(collector)["reward"].tolist() == [5] * 8

    def test_a_mixtures_experts_come_back_with_the_tokens(self):
        policy = tiny_policy("qwen3_moe")
        with on_ray(rlkit.Tasks(ROWS), policy, workers=1) as collector:
            batch = next(collector)
        assert batch["tokens", "experts"][:, :-1][batch["tokens", "sampled"][:, 1:]].all()
        torch.testing.assert_close(policy.log_probs(batch), batch["tokens", "engine_log_prob"], atol=1e-4, rtol=0)

    def test_an_env_may_use_signals(self, own):
        with on_ray(rlkit.Tasks(ROWS, env=own("Timed")), tiny_policy(), workers=1) as collector:
            assert next(collector)["reward"].tolist() == [1] * 8

    def test_in_step_it_gives_the_rows_and_the_evaluation_of_the_plain_collector(self, own):
        def run(make):
            policy, batches = tiny_policy(), []
            tasks = rlkit.Tasks(ROWS, own("reward"), env=own("TwoTurns"))
            with make(tasks, policy, refills=1, max_turn_length=3) as collector:
                for _ in range(3):
                    batches.append(next(collector))
                    update(policy)
                    batches.append(
                        rlkit.Evaluator(rlkit.Tasks(ROWS[:5], own("reward")), collector.engine, **SMALL)()[1]
                    )
            return batches

        plain = run(lambda tasks, policy, **more: rlkit.Collector(tasks, rlkit.LocalEngine(policy), 4, **SMALL | more))
        for got, expected in zip(run(on_ray), plain, strict=True):
            for key in ("episode", "reward", *(("tokens", name) for name in expected["tokens"].keys())):  # noqa: SIM118
                torch.testing.assert_close(got[key], expected[key], atol=1e-4, rtol=0)
            assert list(got["completion"]) == list(expected["completion"])

    def test_with_lora_only_the_adapter_travels_and_staleness_is_bounded_across_a_resume(self, own):
        policy = rlkit.Policy(rlkit.LoRA(r=2).add_to(tiny_model()), tiny_tokenizer())
        with on_ray(rlkit.Tasks(ROWS, own("pid")), policy, max_staleness=2) as collector:
            batches, ages = [], []
            for step in range(7):
                if step == 4:
                    collector.load_state_dict(json.loads(json.dumps(collector.state_dict())))
                batches.append(next(collector))
                ages.append(collector.metrics["staleness/max"])
                update(policy)
            assert_drawn_by(policy, rlkit.Evaluator(rlkit.Tasks(ROWS[:5], own("pid")), collector.engine, **SMALL)()[1])
            assert all("lora_" in name for name in ray.get(collector.pool._weights))
        assert max(ages) == 2
        assert sorted(torch.cat([batch["episode"] for batch in batches]).tolist()) == list(range(7 * 8))
        pids = {int(pid) for batch in batches for pid in batch["reward"]}
        assert len(pids) == 2 and os.getpid() not in pids
        assert not survivors([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])

    def test_a_killed_worker_and_a_hung_one_are_restarted_and_no_group_is_lost_or_doubled(self, own, folder, caplog):
        policy = tiny_policy()
        with on_ray(rlkit.Tasks(ROWS, own("mishap")), policy) as collector:
            for step, mishap in enumerate(["none", "kill", "stop", "none"]):
                (folder / mishap).touch()
                if mishap == "stop":  # Only for the hang: a restart takes longer than this.
                    collector.pool.timeout = 3
                    threading.Timer(2, setattr, (collector.pool, "timeout", 600)).start()
                batch = next(collector)
                assert batch["episode"].tolist() == list(range(8 * step, 8 * step + 8))
                assert_drawn_by(policy, batch)
                update(policy)
            assert collector.metrics["ray/restarts"] == 2
        assert "died" in caplog.text and "gave no answer" in caplog.text

    def test_a_worker_that_keeps_dying_stops_the_run_by_name(self, own, folder):
        for name in ("kill1", "kill2"):
            (folder / name).touch()
        with on_ray(rlkit.Tasks(ROWS, own("mishap")), tiny_policy(), workers=1, max_restarts=1) as collector:
            with pytest.raises(rlkit.RunError, match=r"Ray worker 0 died .* restarted 1 times"):
                next(collector)
            assert len(collector.state_dict()["undelivered"]) == 4

    def test_a_sync_to_a_hung_worker_times_out_and_names_it(self, own):
        policy = tiny_policy()
        with on_ray(rlkit.Tasks(ROWS, own("pid")), policy, workers=1, max_restarts=0) as collector:
            worker = psutil.Process(int(next(collector)["reward"][0]))
            worker.suspend()
            collector.pool.timeout = 1
            update(policy)
            with pytest.raises(rlkit.RunError, match="Ray worker 0 gave no answer within 1 s"):
                next(collector)
        assert not survivors([worker])

    def test_a_source_in_a_mixture_hears_the_rewards_of_the_workers(self, own):
        tasks, heard = rlkit.Tasks(ROWS, own("reward")), []
        tasks.observe = lambda task, rewards: heard.append((task.prompt, rewards))
        with on_ray(rlkit.tasks.Mixture({"only": tasks}), rlkit.Policy(tiny_model(), tiny_tokenizer())) as collector:
            batch = next(collector)
        assert heard == list(zip(batch.get("prompt").tolist()[::2], batch["reward"].view(-1, 2).tolist(), strict=True))

    def test_a_users_tool_works_on_a_worker(self, own):
        policy = rlkit.Policy(tiny_model(), tiny_tokenizer(CHATML))
        with on_ray(rlkit.Tasks(ROWS, own("pid"), env=rlkit.ToolEnv([own("shout")])), policy, workers=1) as collector:
            batch = next(collector)
        assert "What to shout" in policy.tokenizer.decode(batch["tokens", "id"][0]) and batch["reward"].isfinite().all()

    def test_the_command_joins_an_existing_cluster_and_leaves_it_running(self, model_folder, tmp_path):
        flags = f"--model {model_folder} --ray_workers 1 --ray_address {ray.get_runtime_context().gcs_address}"
        flags += f" --output_dir {tmp_path}/run --max_steps 2 --eval_prompts 2 --prompts_per_step 2 --device cpu"
        on_loopback = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        subprocess.run(
            [sys.executable, "-m", "rlkit", "grpo", *flags.split()], env=on_loopback, check=True, timeout=180
        )
        assert (tmp_path / "run" / "metrics.jsonl").read_text().count('"ray/restarts": 0') == 2
        assert ray.get(ray.remote(lambda: os.getpid()).remote(), timeout=60) != os.getpid()

    def test_mistakes_in_users_code_are_explained(self, own):
        lock = threading.Lock()
        tasks = rlkit.Tasks(ROWS, lambda completions: [float(lock.locked())] * 2)
        with on_ray(tasks, tiny_policy(), workers=1) as collector:
            with pytest.raises(rlkit.InputError, match=r"A reward cannot be sent to Ray workers: .*lock"):
                next(collector)
            collector.tasks = rlkit.Tasks(ROWS, own("wrong"))
            with pytest.raises(rlkit.InputError, match="Ray worker 0: The reward wrong returned 1 values"):
                next(collector)


def test_workers_that_cannot_fit_are_refused_and_ray_is_stopped():
    before, handler = set(psutil.Process().children(recursive=True)), signal.getsignal(signal.SIGTERM)
    with pytest.raises(rlkit.InputError, match="Lower --ray_workers"):
        on_ray(rlkit.Tasks(ROWS), tiny_policy(), workers=10_000)
    assert not ray.is_initialized() and signal.getsignal(signal.SIGTERM) == handler
    assert not survivors(list(set(psutil.Process().children(recursive=True)) - before))


def test_ctrl_c_on_the_command_leaves_no_process(model_folder, folder, tmp_path):
    flags = f"--model {model_folder} --reward {folder}/own.py:reward --output_dir {tmp_path}/run --max_steps 100000"
    flags += " --ray_workers 1 --max_staleness 1 --eval_prompts 4 --prompts_per_step 2 --device cpu"
    run = subprocess.Popen(
        [sys.executable, "-m", "rlkit", "grpo", *flags.split()],
        cwd=tmp_path,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        metrics, until = tmp_path / "run" / "metrics.jsonl", time.monotonic() + 180
        while not (metrics.exists() and metrics.read_text().count("\n") >= 3):
            assert run.poll() is None and time.monotonic() < until
            time.sleep(0.1)
        children = psutil.Process(run.pid).children(recursive=True)
        assert any("Worker" in " ".join(child.cmdline()) for child in children)
        os.killpg(run.pid, signal.SIGINT)
        run.wait(60)
    finally:
        run.kill()
    assert not survivors(children)

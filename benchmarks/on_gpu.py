"""Runs the doctor, the GPU tests and the GPU benchmarks within a time limit, most important first, and offline."""

from __future__ import annotations

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

import jsonargparse

ROOT = Path(__file__).parent.parent


def on_gpu(output: Path = Path("runs/on_gpu"), minutes: float = 9.5, device: Literal["cuda", "cpu"] = "cuda") -> None:
    """Each stage writes its log as it goes, and ``summary.json`` is rewritten after each.

    Args:
        output: A folder for the logs, ``summary.json`` and the benchmarks' ``results.json``.
        minutes: For all stages together. Those that no longer fit are listed as not run.
        device: With cpu, a dry run on tiny models, in which the GPU tests are skipped.
    """
    deadline, output = time.monotonic() + 60 * minutes, output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    todo = stages(output, device)
    summary = {name: {"result": "not run"} for name in todo}
    for name, (seconds, command) in todo.items():
        if (left := deadline - (started := time.monotonic())) > 10:
            result = run(command, output / f"{name}.log", min(seconds, left))
            summary[name] = {"result": result, "seconds": f"{time.monotonic() - started:.0f}"}
        (output / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(f"{name}: {summary[name]['result']}", flush=True)
    sys.exit(any(stage["result"] == "failed" for stage in summary.values()) or summary["doctor"]["result"] != "passed")


def stages(output: Path, device: str) -> dict[str, tuple[int, list[str]]]:
    """By name: the most seconds that each may take, and its arguments to Python."""
    inputs = write_inputs(output)

    def benchmark(workload: str) -> dict[str, tuple[int, list[str]]]:
        flags = [f"--workloads={workload}", f"--device={device}", f"--results={output / 'results.json'}"]
        return {workload: (150, ["benchmarks/compare.py", *flags, "--steps=3", "--peer_steps=2", *inputs])}

    tests = ["-m", "pytest", "-v", "--tb=short", "-m", "gpu"]
    first, *others = ["gpu-0.5b", "gpu-7b", "gpu-0.5b-update-long"] if device == "cuda" else ["tiny", "tiny-update"]
    return {
        "doctor": (150, ["-m", "rlkit", "doctor", "--device", device]),
        "architectures": (120, [*tests, "test/test_gpu_branches.py"]),
        **benchmark(first),
        "tests": (150, [*tests, "--ignore=test/test_gpu_branches.py", "--ignore=test/cli/commands/test_doctor.py"]),
        **{name: stage for workload in others for name, stage in benchmark(workload).items()},
    }


def write_inputs(output: Path) -> list[str]:
    """The tests' tokenizer and random text, in the place of downloads. The models have random weights anyway."""
    sys.path.insert(0, str(ROOT / "test"))
    from tiny import tiny_tokenizer

    tiny_tokenizer().save_pretrained(output / "tokenizer")
    rng = random.Random(0)
    rows = ({"question": "".join(rng.choices("cdefghij ", k=200)), "answer": "#### 0"} for _ in range(2000))
    (output / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [f"--tokenizer={output / 'tokenizer'}", f"--data={output / 'problems.jsonl'}"]


def run(arguments: list[str], log: Path, seconds: float) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONPATH": str(ROOT)}
    with log.open("w") as file:
        streams = {"stdout": file, "stderr": file}
        child = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0, **streams)
        try:
            return "failed" if child.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGINT)  # pytest then prints the failures that it has so far.
                time.sleep(3)
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()


if __name__ == "__main__":
    jsonargparse.auto_cli(on_gpu)

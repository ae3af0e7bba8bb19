"""Times rlkit and its peer side by side, and writes the tables and the chart of docs/performance.md."""

from __future__ import annotations

import importlib.metadata
import io
import json
import os
import platform
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any, Literal

import jsonargparse
import publish
from workloads import SMALL, WORKLOADS

HERE = Path(__file__).parent
_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def compare(
    workloads: str = "",
    dtype: str = "",
    steps: int = 4,
    peer_steps: int = 3,
    device: str = "cpu",
    data: str = "openai/gsm8k",
    tokenizer: str = SMALL,
    avx2: bool = False,
    search: bool = False,
    vllm_python: str = "",
    against: str = "",
    only: Literal["rlkit", "peer"] | None = None,
    results: Path = publish.RESULTS,
) -> None:
    """Run the benchmarks.

    Args:
        workloads: Names from workloads.py, with commas between; by default all those for the device.
        dtype: float32 or bfloat16; by default float32 on a CPU and bfloat16 on a GPU.
        steps: Steps of rlkit. The first is a warm-up, unless it is the only one.
        peer_steps: Steps of the peer, likewise.
        device: cpu or cuda.
        data: GSM8K, as a hub id or a JSONL file.
        tokenizer: SmolLM2's tokenizer, as a hub id or a folder.
        avx2: Hold both sides to AVX2 instructions.
        search: Let each of the peer's candidate settings take a step, and time the best in the place of the first.
        vllm_python: A Python with vLLM and rlkit. Without it, sampling has no peer.
        against: Compare with rlkit at this commit in the place of the peer, and write nothing.
        only: Run this side alone, and write nothing. For tuning on a busy machine: GRPO runs on one thread, and its
            times are the processor's.
        results: The JSON file that the figures are merged into. The docs are rewritten only for the default.
    """
    own = [name for name in WORKLOADS if name.startswith("gpu") == (device == "cuda") and "tiny" not in name]
    dtype = dtype or ("bfloat16" if device == "cuda" else "float32")
    environment = os.environ | (_AVX2 if avx2 else {})
    for name in workloads.split(",") if workloads else own:
        case = {"workload": name, "steps": steps, "device": device, "data": data, "tokenizer": tokenizer}
        ours = case | {"side": "rlkit_side", "dtype": dtype}
        if only:
            side = (
                ours if only == "rlkit" else case | best_peer(case, dtype, environment, search) | {"steps": peer_steps}
            )
            measure(side | {"cpu_time": True}, environment | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"})
            continue
        result = {"rlkit": measure(ours, environment)}
        if against:
            then, now = publish.step_time(measure_at(against, ours, environment)), publish.step_time(result["rlkit"])
            print(f"{name}: {then:.2f} s at {against}, {now:.2f} s now ({then / now:.2f}x)")
            continue
        if WORKLOADS[name].micro_batches:
            settings = best_peer(case, dtype, environment, search)
            result["peer"] = measure(case | settings | {"steps": peer_steps}, environment) | settings
        elif WORKLOADS[name].method == "sampling" and vllm_python:
            result["peer"] = measure(ours | {"side": "vllm_side"}, environment, vllm_python)
        title = f"{machine(device)}{', held to AVX2' * avx2}, {dtype}"
        publish.merge(results, title, name, result | {"versions": versions()})
        if results == publish.RESULTS:
            publish.write_docs()


def measure(case: dict[str, Any], environment: dict[str, str], python: str = sys.executable) -> dict[str, Any]:
    command = [python, str(HERE / "measure.py"), *(f"--{key}={value}" for key, value in case.items())]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with {done.returncode}:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    shown = " ".join(str(case.get(key, "")) for key in ("workload", "side", "dtype", "micro_batch"))
    update = f", of which the update {publish.step_time(result, 'updates'):.2f} s" if "updates" in result else ""
    print(f"{shown}: {publish.describe(result)}{update}", flush=True)
    return result


def measure_at(commit: str, case: dict[str, Any], environment: dict[str, str]) -> dict[str, Any]:
    archive = subprocess.run(["git", "archive", commit], cwd=HERE.parent, check=True, capture_output=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        return measure(case, environment | {"PYTHONPATH": folder})


def best_peer(case: dict[str, Any], dtype: str, environment: dict[str, str], search: bool) -> dict[str, Any]:
    """The fastest micro-batch with the first format, then the fastest format with that micro-batch."""
    formats = ["float32"] if dtype == "float32" else ["bfloat16-weights", "bfloat16"]
    times: dict[tuple[str, int], float] = {}

    def fastest(candidates: list[tuple[str, int]]) -> tuple[str, int]:
        for candidate in candidates if search and len(candidates) > 1 else ():
            if candidate not in times:
                times[candidate] = measure(case | _settings(*candidate) | {"steps": 1}, environment)["steps"][0]
        return min(candidates, key=lambda candidate: times.get(candidate, 0))

    _, size = fastest([(formats[0], size) for size in WORKLOADS[case["workload"]].micro_batches])
    return _settings(*fastest([(name, size) for name in formats]))


def _settings(dtype: str, micro_batch: int) -> dict[str, Any]:
    return {"side": "trl_side", "dtype": dtype, "micro_batch": micro_batch}


def machine(device: str) -> str:
    import torch

    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{torch.get_num_threads()} cores of {name[1] if name else platform.processor()}"


def versions() -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "trl"))


if __name__ == "__main__":
    jsonargparse.auto_cli(compare)

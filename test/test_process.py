import ctypes
import json
import subprocess
import sys

import psutil
import pytest

from rlkit import process
from rlkit.memory import memory_limit

SETTINGS = """
import ctypes, faulthandler, gc, json, multiprocessing, os, pkgutil, signal, sys
import tensordict, torch._dynamo, transformers.modeling_utils

def settings():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    heap_end = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_long)(("sbrk", libc))
    return {
        "start method": multiprocessing.get_start_method(allow_none=True),
        "environment": dict(os.environ),
        "large blocks on the heap": libc.malloc(2**27) < heap_end(0),
        "gc": gc.get_threshold(),
        "faulthandler": faulthandler.is_enabled(),
        "signals": [repr(signal.getsignal(number)) for number in signal.valid_signals()],
    }

before = settings()
import rlkit
for module in pkgutil.walk_packages(rlkit.__path__, "rlkit."):
    if not module.name.endswith(("__main__", "unit_test_runner", "symbolic")):
        __import__(module.name)
assert "torchrl" in sys.modules
imported = settings()
rlkit.tune_process()
print(json.dumps([before, imported, settings()]))
"""


@pytest.mark.slow
def test_importing_changes_nothing_in_the_process_and_tuning_does():
    output = subprocess.check_output([sys.executable, "-c", SETTINGS], env={"PYTHONPATH": ":".join(sys.path)})
    before, imported, tuned = json.loads(output.splitlines()[-1])
    assert imported == before
    changed = {name for name in before if tuned[name] != before[name]}
    assert changed == {"environment", "large blocks on the heap", "gc", "faulthandler"}


def test_a_setting_that_fails_does_not_keep_the_others_from_being_made(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", None)
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    process.tune_process()
    assert process.os.environ["LRU_CACHE_CAPACITY"] == "256"


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": 1000}, 1000),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 2000}, 2000),
        ("4:memory:/docker/abc\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": 3000}, 3000),
        ("4:memory:/job", {"memory/memory.limit_in_bytes": 2**63, "memory/job/memory.limit_in_bytes": 4000}, 4000),
        ("0::/mine", {"mine/memory.max": "max", "other/memory.max": 1}, None),
    ],
)
def test_the_memory_limit_is_the_tightest_of_the_machine_and_its_cgroups(tmp_path, groups, files, limit):
    assert memory_limit(tmp_path) == psutil.virtual_memory().total
    for name, text in (
        {f"sys/fs/cgroup/{name}": x for name, x in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path) == (limit or psutil.virtual_memory().total)

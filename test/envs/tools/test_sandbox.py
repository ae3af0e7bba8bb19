import os
import socket
import time
import uuid
from pathlib import Path

import pytest

from rlkit import background
from rlkit.envs import BUILT_IN, TOOLS, Sandbox, ToolEnv, python_tool
from rlkit.envs.tools import usage
from rlkit.errors import InputError


def run(code, **limits):
    env = ToolEnv([python_tool(Sandbox(**limits))])
    call = {"function": {"name": "python", "arguments": {"code": code}}}
    return background.run_async(env.step({"tool_calls": [call]})).result(60).messages[0]["content"]


@pytest.mark.parametrize(
    "code, shown",
    [
        ("print('é')\n2 ** 10", "é\n1024"),
        ("x = 1", "(no output)"),
        ("import decimal, hashlib, zlib\nprint(hashlib.md5(b'').hexdigest()[:4]); exit()", "d41d"),
        ("print(1)\n1 / 0", "Error: Exit status 1.\n1\nLine 2: ZeroDivisionError: division by zero"),
    ],
)
def test_the_model_reads_what_its_program_gives(code, shown):
    assert run(code) == shown


@pytest.mark.parametrize(
    "code, limits, cause",
    [
        ("while True: pass", {"timeout": 0.5}, "Stopped after 0.5 s"),
        ("import os, time; os.close(1); os.close(2); time.sleep(100)", {"timeout": 0.5}, "Stopped after 0.5 s"),
        ("hog = [bytearray(2**20) for _ in range(200)]", {"memory_mb": 128}, "MemoryError"),
        ("import os, time\nos.fork(), os.fork()\nhog = b'x' * 2**26\ntime.sleep(100)", {"memory_mb": 128}, "128 MB"),
        (
            "import os, time\nfor _ in range(20): os.write(os.memfd_create('x'), bytes(2**23))\ntime.sleep(100)",
            {"memory_mb": 128},
            "128 MB",
        ),
        ("import time\nwhile True: time.sleep(0.001)", {"timeout": 0.5}, "Stopped after 0.5 s"),
        ("while True: print('x' * 1000)", {}, "bytes of output"),
        ("for n in range(40): open(f'{n}', 'wb', 0).write(bytes(2**20))", {}, "No space left"),
        ("import os, time\nfor _ in range(20): os.fork() or time.sleep(100)", {}, "BlockingIOError"),
        ("open('/file', 'w')", {}, "Read-only"),
        ("open('/dev/shm/file', 'w')", {}, "Read-only"),
    ],
)
def test_passing_a_limit_is_a_tool_error_and_the_next_call_works(code, limits, cause):
    shown = run(code, **limits)
    assert shown.startswith("Error: ") and cause in shown and len(shown) < 4100
    assert run("1 + 1") == "2"


@pytest.mark.slow
def test_correct_code_passes_beside_endless_loops_on_the_same_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        endless = [background.submit(Sandbox(timeout=1).run, "while True: pass") for _ in range(6)]
        outcome = Sandbox(timeout=1).run("import time\nwhile time.process_time() < 0.5: pass\nprint('done')")
    finally:
        os.sched_setaffinity(0, cores)
    assert (outcome.output, outcome.failure) == ("done\n", None)
    assert {call.result(120).failure for call in endless} == {"Stopped after 1 s."}


def test_programs_share_half_of_the_memory_and_the_wait_for_it_is_not_the_tools_time(monkeypatch):
    monkeypatch.setattr(usage, "memory_limit", lambda: 2**31)
    env = ToolEnv([TOOLS["python"]], timeout=0.3)
    with usage.place(2**29):
        step = background.run_async(
            env.step({"tool_calls": [{"function": {"name": "python", "arguments": {"code": "7"}}}]})
        )
        time.sleep(1)
        assert not step.done()
    assert step.result(60).messages[0]["content"] == "7"


def test_files_and_variables_outside_are_not_there(tmp_path, monkeypatch):
    monkeypatch.setenv("RLKIT_TEST_VALUE", "private")
    (tmp_path / "note").write_text("private")
    for path in (tmp_path / "note", __file__):
        shown = run(f"open({str(path)!r}).read()")
        assert shown.startswith("Error: ") and "FileNotFoundError" in shown
    assert run("import os; set(os.environ) - {'PWD', 'LC_CTYPE'}") == "set()"


def test_nothing_is_kept_between_calls():
    assert run("import os; open('note', 'w'); os.listdir()") == "['note']"
    assert run("import os; os.listdir()") == "[]"


def test_a_server_on_this_machine_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
        assert "ConnectionRefusedError" in run(f"import socket; socket.socket().connect({server.getsockname()})")


@pytest.mark.parametrize("ending", ["", "time.sleep(100)"])
def test_no_process_outlives_the_call(ending):
    def survivors():
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                if mark.encode() in path.read_bytes():
                    yield path
            except OSError:
                continue

    mark = uuid.uuid4().hex
    child = f"[sys.executable, '-c', 'print(7, flush=True); import time; time.sleep(100) # {mark}']"
    start = f"subprocess.Popen({child}, stdout=-1, start_new_session=True)"
    assert "b'7" in run(f"import subprocess, sys, time\nprint({start}.stdout.readline())\n{ending}", timeout=1.5)
    deadline = time.monotonic() + 5
    while any(survivors()):
        assert time.monotonic() < deadline


@pytest.mark.parametrize("bwrap, cause", [(None, "is not installed"), ("echo no namespaces; exit 1", "no namespaces")])
def test_without_a_working_sandbox_it_refuses_and_says_what_to_install(tmp_path, monkeypatch, bwrap, cause):
    if bwrap:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{bwrap}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}" if bwrap else str(tmp_path))
    for use in (lambda: ToolEnv([TOOLS["python"]]), lambda: TOOLS["python"]("1"), BUILT_IN["code"]):
        with pytest.raises(InputError, match=f"{cause}.*apt-get install bubblewrap"):
            use()

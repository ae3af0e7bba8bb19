"""Runs untrusted Python under bubblewrap."""

from __future__ import annotations

import functools
import os
import selectors
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass, fields
from pathlib import Path

from rlkit import background
from rlkit.envs.tools.usage import Usage, place
from rlkit.errors import InputError

_NOBODY = 65534
_MB = 2**20
_SECONDS_BETWEEN_LOOKS = 0.1

# The limits are set inside, where the kernel counts only this sandbox's processes.
_LAUNCHER = """\
import os, resource, site, sys
memory, processes, disk, size = map(int, sys.argv[1:])
for name, cap in dict(AS=memory, NPROC=processes, FSIZE=disk, NOFILE=64, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (cap, cap))
site.setquit()
del sys.argv[1:]
exec(compile(os.read(0, size), "<sandbox>", "exec"), {"__name__": "__main__"})
"""


@dataclass(frozen=True)
class Outcome:
    """What a program printed (stdout and stderr), and why it failed: ``None`` if it exited with status 0."""

    output: str
    failure: str | None


@dataclass(frozen=True)
class Sandbox:
    """A fresh Python with its standard library, an empty ``/tmp``, and no network, user files or environment.

    Attributes:
        timeout: Seconds of processor time and of sleep. Waiting for a core, on a busy machine, does not count.
        memory_mb: Memory of all its processes together, and the address space of each.
        processes: Processes and threads at once.
        disk_mb: The size of ``/tmp``, the only place that can be written.
        output_bytes: A program that prints more is stopped.
    """

    timeout: float = 5.0
    memory_mb: int = 512
    processes: int = 8
    disk_mb: int = 16
    output_bytes: int = 65536

    def __post_init__(self) -> None:
        for limit in fields(self):
            if not getattr(self, limit.name) > 0:
                raise InputError(f"The sandbox's {limit.name} must be above 0, not {getattr(self, limit.name)}.")

    def check_ready(self) -> None:
        """Raise, saying what to install, unless the sandbox works on this machine."""
        _check(_find("bwrap"))

    def run(self, program: str, stdin: str = "") -> Outcome:
        """Run the source of a Python program. Every process that it starts ends with it."""
        self.check_ready()
        # The sandbox's own limit is the one that does not depend on what else is running.
        with background.off_the_clock(), place((self.memory_mb + self.disk_mb) * _MB):
            return self._run(program, stdin)

    def _run(self, program: str, stdin: str) -> Outcome:
        source = program.encode(errors="replace")
        with tempfile.NamedTemporaryFile(buffering=0) as file, open(file.name, "rb") as read_only:
            file.write(source + stdin.encode(errors="replace"))
            with subprocess.Popen(
                self._command(len(source)),
                stdin=read_only,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={},
                start_new_session=True,
            ) as process:
                try:
                    output, failure = self._watch(process)
                finally:
                    process.kill()
        return Outcome(output[: self.output_bytes].decode(errors="replace"), failure)

    def _watch(self, process: subprocess.Popen[bytes]) -> tuple[bytes, str | None]:
        assert process.stdout is not None
        usage, output, next_look = Usage(process.pid), b"", time.monotonic() + _SECONDS_BETWEEN_LOOKS
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while usage.seconds < self.timeout:
                if (left := next_look - time.monotonic()) <= 0:
                    usage.update()
                    next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
                    if usage.memory > self.memory_mb * _MB:
                        return output, f"Stopped after using more than {self.memory_mb} MB of memory."
                elif selector.select(left):
                    # bubblewrap holds the pipe too, so its end means that the sandbox has ended.
                    if not (chunk := os.read(process.stdout.fileno(), 65536)):
                        status = process.wait()
                        return output, f"Exit status {status}." if status else None
                    output += chunk
                    if len(output) > self.output_bytes:
                        return output, f"Stopped after more than {self.output_bytes} bytes of output."
        return output, f"Stopped after {self.timeout:g} s."

    def _command(self, program_size: int) -> list[str]:
        bwrap, python = _find("bwrap"), os.path.realpath(sys._base_executable)  # type: ignore[attr-defined]
        stdlib = Path(sysconfig.get_path("stdlib"))
        libraries = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", str(stdlib.parent)]
        runtime = _read_only(*libraries, python)
        command = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
        command += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox", "--clearenv"]
        command += ["--size", str(self.disk_mb * _MB), "--tmpfs", "/tmp", "--chdir", "/tmp", *runtime]
        for installed in stdlib.glob("*-packages"):
            command += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
        command += ["--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"]
        command += [python, "-I", "-S", "-u", "-X", "utf8", "-c", _LAUNCHER]
        command += map(str, [self.memory_mb * _MB, self.processes, self.disk_mb * _MB, program_size])
        if os.getuid() != 0:
            return command
        # Root is exempt from the process limit, even in a user namespace, so it starts the sandbox as nobody.
        # An outer bubblewrap first puts the interpreter where nobody can reach it: it may lie under /root.
        setpriv = _find("setpriv")
        outer = [bwrap, "--unshare-pid", "--die-with-parent", "--cap-drop", "ALL"]
        outer += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--dir", "/tmp", "--dev", "/dev"]
        outer += ["--proc", "/proc", *runtime, *_read_only(bwrap, setpriv)]
        return [*outer, setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", *command]


def _read_only(*paths: str) -> list[str]:
    # --dir makes the folders above a mount open to every user.
    return [word for path in paths for word in ("--dir", os.path.dirname(path), "--ro-bind-try", path, path)]


def _refusal(cause: str) -> InputError:
    return InputError(
        f"Model-written code runs only in a sandbox, and {cause}. It needs Linux with bubblewrap 0.8 or later "
        "(apt-get install bubblewrap util-linux, or dnf install bubblewrap util-linux) and unprivileged user "
        "namespaces, which a container's seccomp or AppArmor profile may forbid."
    )


def _find(program: str) -> str:
    if (path := shutil.which(program)) is None:
        raise _refusal(f"{program} is not installed")
    return path


@functools.cache
def _check(bwrap: str) -> None:
    outcome = Sandbox(timeout=60)._run("print(6 * 7)", "")
    if outcome != Outcome("42\n", None):
        raise _refusal(f"{bwrap} does not work here ({outcome.output.strip() or outcome.failure})")

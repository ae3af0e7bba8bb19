"""Runs inside the sandbox, on the standard library alone: tests in this process, the solution in a child.

The verdict is this process's exit status. The solution never holds the tests and can send back only plain data, so
exiting, printing, patching ``unittest`` or returning an object that equals everything cannot pass them.
"""

import builtins
import collections
import ctypes
import json
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

_PR_SET_DUMPABLE = 4


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("builtins", "complex"):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return complex


def _plain(value: Any) -> Any:
    """Counters, named tuples, generators and the like, as the built-in containers that they stand for."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    return list(map(_plain, value)) if isinstance(value, list | range | collections.deque | Iterator) else value


def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)
    names: dict[str, Any] = {"__name__": "solution"}
    exec(pickle.load(requests), names)
    answer: Any = [name for name, value in names.items() if callable(value)]
    while True:
        answers.write(pickle.dumps(answer))
        answers.flush()
        name, args, kwargs = pickle.load(requests)
        try:
            answer = None, _plain(names[name](*args, **kwargs))
        except Exception as error:
            answer = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"), str(error)


def _test(requests: IO[bytes], answers: IO[bytes]) -> None:
    def ask(request: Any) -> Any:
        try:
            requests.write(pickle.dumps(request))
            requests.flush()
            return _DataOnly(answers).load()
        except BaseException:
            os._exit(1)  # Not an exception, which a test might be expecting.

    def proxy(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            raised, value = ask((name, args, kwargs))
            if raised is None:
                return value
            kind = getattr(builtins, raised)
            raise kind(value) if issubclass(kind, Exception) else SystemExit(1)

        return call

    solution, tests = json.load(sys.stdin)
    # A solution may not replace a built-in, such as the abs or sorted that a test compares with.
    names: dict[str, Any] = {
        name: proxy(name) for name in ask(solution) if not hasattr(builtins, name) and not name.startswith("__")
    }
    exec(tests, names | {"__name__": "tests"})


def main() -> None:
    # Keeps the child from tracing this process or reading its memory.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("prctl failed")
    (requests_out, requests_in), (answers_out, answers_in) = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.close(requests_in)
        os.close(answers_out)
        _serve(os.fdopen(requests_out, "rb"), os.fdopen(answers_in, "wb"))
    os.close(requests_out)
    os.close(answers_in)
    _test(os.fdopen(requests_in, "wb"), os.fdopen(answers_out, "rb"))


if __name__ == "__main__":
    main()

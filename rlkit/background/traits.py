"""What a function's code and objects say about where it can run."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from rlkit.background.threads import submit

Function = Callable[..., Any]

_MOST_SEARCHED = 1000
_ROUTINES = (types.FunctionType, types.MethodType)
_AWAITS = {"GET_AWAITABLE", "GET_AITER"}
_evaluates: dict[types.CodeType, bool] = {}


def layers(function: Function) -> list[Any]:
    """The function, and what it is a ``partial`` of."""
    found: list[Any] = [function]
    while isinstance(found[-1], functools.partial):
        found.append(found[-1].func)
    return found


def is_threadsafe(function: Function) -> bool:
    """Whether it is marked so, or is a method of a class that is."""
    parts = layers(function)
    return any(getattr(part, "threadsafe", False) is True for part in (*parts, getattr(parts[-1], "__self__", None)))


def is_async(function: Function) -> bool:
    """Whether it, or the ``__call__`` of a callable object, is an ``async def``."""
    return bool((code := _code(function)) and code.co_flags & inspect.CO_COROUTINE)


def ever_awaits(function: Function) -> bool:
    return _has_await(_code(function))


def _code(function: Function) -> types.CodeType | None:
    inner = layers(function)[-1]
    code = getattr(inner if type(inner) in _ROUTINES else type(inner).__call__, "__code__", None)
    return code if isinstance(code, types.CodeType) else None


@functools.lru_cache(1024)
def _has_await(code: types.CodeType) -> bool:
    return any(instruction.opname in _AWAITS for instruction in dis.get_instructions(code))


def evaluates_text(function: Function) -> bool:
    """Whether it calls ``eval``, ``exec`` or a SymPy parser: itself, or through its own module's functions or methods.

    It is then likely to run what a model wrote, such as ``9**9**9``.
    """
    inner = inspect.unwrap(layers(function)[-1])
    owner = type(getattr(inner, "__self__", inner))
    routine = inner if type(inner) in _ROUTINES else owner.__call__
    if (code := getattr(routine, "__code__", None)) is None:
        return False
    if code not in _evaluates:
        _evaluates[code] = _finds_evaluation(code, routine.__globals__, owner)
    return _evaluates[code]


def _finds_evaluation(start: types.CodeType, module: dict[str, Any], owner: type) -> bool:
    codes = [start]
    for code in codes:
        built_in = {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}
        if built_in & {"eval", "exec"} or {"sympify", "parse_expr"} & set(code.co_names):
            return True
        named: list[Any] = [x for name in code.co_names for x in (module.get(name), getattr(owner, name, None))]
        near = [*code.co_consts, *(x.__code__ for x in named if type(x) in _ROUTINES and x.__globals__ is module)]
        codes += [x for x in near if isinstance(x, types.CodeType) and x not in codes]
    return False


def is_tied_to_a_thread(function: Function) -> bool:
    """Whether it can reach an object that works only on the thread that made it.

    Those are sqlite's connections, and greenlets, on which Playwright's sync API is built.
    """
    connection = getattr(sys.modules.get("sqlite3"), "Connection", ())
    greenlet = getattr(sys.modules.get("greenlet"), "greenlet", ())
    return bool(connection or greenlet) and any(
        issubclass(type(x), greenlet) or (issubclass(type(x), connection) and submit(_refuses, x).result())
        for x in _reachable(function)
    )


def _refuses(connection: Any) -> bool:
    try:
        connection.cursor()
    except connection.ProgrammingError:
        return True
    return False


def _reachable(start: Any) -> Iterator[Any]:
    """The nearest objects: attributes, items, closures, and the globals that a function names."""
    seen, queue = {id(start)}, deque([start])
    while queue:
        yield (x := queue.popleft())
        if len(seen) > _MOST_SEARCHED or issubclass(type(x), type | types.ModuleType):
            continue
        if type(x) is types.FunctionType:
            near = [x.__closure__, x.__defaults__, *map(x.__globals__.get, x.__code__.co_names)]
        else:
            near = [] if type(x) in (list, tuple, dict, set) and len(x) > _MOST_SEARCHED // 4 else gc.get_referents(x)
        for other in filter(gc.is_tracked, near):
            if id(other) not in seen:
                seen.add(id(other))
                queue.append(other)

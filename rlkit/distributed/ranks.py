"""The processes that ``torchrun`` starts. In a process on its own, each function here is trivial.

Every rank runs the same script on the same batches, and calls these functions at the same points.
"""

from __future__ import annotations

import atexit
import datetime
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlkit.errors import InputError, RunError

T = TypeVar("T")

_PATIENCE = datetime.timedelta(hours=2)
"""How long a rank waits for the others. It must cover the longest round of collection."""

_joined = False


def join() -> bool:
    """Meet the other ranks, if ``torchrun`` started this process. Returns whether it did."""
    global _joined
    if _joined or not {"LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return _joined
    if on_gpu := torch.cuda.is_available():
        if (local := int(os.environ["LOCAL_RANK"])) >= (gpus := torch.cuda.device_count()):
            raise InputError(f"Each rank needs a GPU, and this machine has {gpus}. Lower --nproc_per_node.")
        torch.cuda.set_device(local)
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_PATIENCE)
        atexit.register(_leave)
    _joined = True
    if not first():
        logging.getLogger("rlkit").setLevel(logging.ERROR)
    return True


def joined() -> bool:
    """Not ``dist.is_initialized()``: an engine in this process may have a process group of its own."""
    return _joined


def count() -> int:
    return dist.get_world_size() if _joined else 1


def index() -> int:
    return dist.get_rank() if _joined else 0


def first() -> bool:
    """Whether this is the rank that writes the logs."""
    return index() == 0


def gather(value: T) -> list[T]:
    """Each rank's value."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def on_each(work: Callable[[], T]) -> list[T]:
    """Each rank's result. If one meets an error that has a stated cause, all raise it, and so stay in step."""
    if count() == 1:
        return [work()]
    try:
        outcome: tuple[Any, Exception | None] = work(), None
    except (InputError, RunError, OSError) as error:
        outcome = None, error
    results, errors = zip(*gather(outcome), strict=True)
    for failure in filter(None, errors):
        failure.met_by_all_ranks = True
        raise failure
    return list(results)


def in_turns(work: Callable[[], T]) -> T:
    """Every rank works, but on each machine only one at a time. All get any rank's error."""
    own, results = int(os.environ["LOCAL_RANK"]) if _joined else 0, []
    for turn in sorted(set(gather(own))):
        on_each(lambda: results.append(work()) if turn == own else None)  # noqa: B023
    return results[0]


def met_by_all(error: BaseException) -> bool:
    """Whether the other ranks are raising this error too, and so can still be worked with."""
    return count() == 1 or hasattr(error, "met_by_all_ranks")


def on_first(work: Callable[[], T]) -> T:
    """The first rank works; all get its result, or its error."""
    results: list[Any] = on_each(work if first() else lambda: None)
    return results[0]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

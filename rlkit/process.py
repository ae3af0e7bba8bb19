"""Settings of the whole process. Importing rlkit changes none: ``tune_process`` does."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import logging
import multiprocessing
import os
import platform
import warnings
from collections.abc import Iterator

logger = logging.getLogger(__name__)


def tune_process() -> None:
    """Set up this process for training. The recipes and ``Run`` call it; call it before a loop of your own.

    It makes glibc reuse freed memory, shrinks oneDNN's kernel caches, runs the garbage collector less often, and has
    a crash such as a segfault print its Python stack. A setting that cannot be made is skipped.
    """
    for tune in (_keep_freed_memory, _keep_fewer_kernels, _collect_garbage_rarely, _show_where_it_crashes):
        try:
            tune()
        except Exception:
            logger.debug("Skipped %s.", tune.__name__, exc_info=True)


def release_freed_memory() -> None:
    """Give the system back what ``tune_process`` has glibc keep."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def allow_open_files() -> None:
    """Raise the limit on open files, often 1,024, as far as the system lets: an agent's connection takes two."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def keeping_start_method() -> Iterator[None]:
    """For importing torchrl, which sets multiprocessing's start method to ``spawn``, or warns that it cannot."""
    before = multiprocessing.get_start_method(allow_none=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "failed to set start method")
            yield
    finally:
        multiprocessing.set_start_method(before, force=True)


@contextlib.contextmanager
def keeping_environment() -> Iterator[None]:
    """For importing torchrl, which also exports the defaults of some variables of tensordict and Ray."""
    before = set(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]


def _keep_freed_memory() -> None:
    """By default glibc unmaps freed tensors' memory, and each new one faults its pages in."""
    if platform.libc_ver()[0] == "glibc":
        largest_fast_bin, trim_threshold, mmap_threshold = 1, -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(largest_fast_bin, 0)  # Small freed chunks in fast bins keep large ones from joining.
        mallopt(mmap_threshold, 2**30)
        mallopt(trim_threshold, 2**31 - 1)


def _keep_fewer_kernels() -> None:
    """oneDNN and torch's wrapper of it each keep a kernel for the last 1,024 shapes.

    Each pass brings new shapes, whose kernels then hold half a gigabyte of the heap. Both read their limit at the
    first matrix product.
    """
    for limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(limit, "256")


def _collect_garbage_rarely() -> None:
    """At Python's default pace, the collector takes a third of what a large step spends outside the model."""
    if 0 < gc.get_threshold()[0] < 50_000:
        gc.set_threshold(50_000)


def _show_where_it_crashes() -> None:
    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # A notebook's sys.stderr is no file.

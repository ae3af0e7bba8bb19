"""Joins a Ray cluster, or starts one that only this machine can reach."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from rlkit.errors import InputError, import_extra


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[bool]:
    """Yields whether Ray was started here. A connection that the process already has is used, and left open."""
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        yield False
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            if address:
                ray.init(address, logging_level=logging.WARNING)
            else:
                _start_on_loopback(ray)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Cannot reach Ray at {address or 'this machine'} (--ray_address): {error}") from error
        finally:
            # Ray installs a handler that exits at once, which would cost a run its last checkpoint.
            if on_sigterm is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)
        yield not address
    finally:
        ray.shutdown()


def _start_on_loopback(ray: Any) -> None:
    """Ray has no public setting for either of these.

    It replaces a loopback address by the machine's own, unless clusters are switched off, as they are on macOS. And
    its API server asks the clouds' metadata addresses where it runs, even with the dashboard and statistics off.
    """
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.services.start_api_server", return_value=(None, None)),
    ):
        ray.init("local", include_dashboard=False, logging_level=logging.WARNING)

"""The sending end of vLLM's NCCL weight transfer."""

from __future__ import annotations

import concurrent.futures
import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlkit.background import run_async, submit
from rlkit.engines.external.connection import Connection
from rlkit.engines.external.weights import Weights, buckets
from rlkit.errors import RunError, import_extra


class Broadcast:
    """Keeps an NCCL group with each server, in which this process is rank 0."""

    def __init__(self, servers: Sequence[Connection], device: torch.device) -> None:
        self.servers, self.device = servers, device
        self._groups: dict[Connection, Any] = {}

    def send(self, weights: Weights) -> None:
        """Call it between ``/start_weight_update`` and ``/finish_weight_update``."""
        for bucket in buckets(weights):
            torch.cuda.current_stream(self.device).synchronize()
            info = {
                "names": list(bucket),
                "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
                "shapes": [list(tensor.shape) for tensor in bucket.values()],
            }
            for server in self.servers:
                group = self._groups[server]
                self._meet(server, "/update_weights", {"update_info": info}, self._broadcast, group, bucket)

    def join(self) -> None:
        """Form the groups that are missing."""
        connect = import_extra("vllm.distributed.weight_transfer.nccl_common", "vllm").trainer_init
        for server in self.servers:
            if server not in self._groups:
                workers = run_async(server.call("/get_world_size")).result()["world_size"]
                info = {"world_size": 1 + workers, **_meeting_point(server)}
                body = {"init_info": info | {"rank_offset": 1}}
                self._groups[server] = self._meet(server, "/init_weight_transfer_engine", body, connect, info)

    def close(self) -> None:
        # In the background: with a peer that is gone, this may never return.
        concurrent.futures.wait([submit(group.destroy) for group in self._groups.values()], timeout=5)
        self._groups.clear()

    def _broadcast(self, group: Any, bucket: dict[str, Tensor]) -> None:
        stream = torch.cuda.Stream(self.device)  # If this one hangs, the learner's can still save the run.
        for tensor in bucket.values():
            group.broadcast(tensor, src=0, stream=stream)
        stream.synchronize()

    def _meet(self, server: Connection, path: str, body: dict[str, Any], part: Callable[..., Any], *args: Any) -> Any:
        """Do our part while the server does its own. NCCL has no time-out, so ours runs on another thread."""

        def on_device() -> Any:
            with torch.cuda.device(self.device):
                return part(*args)

        theirs, ours = run_async(server.call(path, body, repeat=False)), submit(on_device)
        concurrent.futures.wait([theirs, ours], server.timeout, concurrent.futures.FIRST_EXCEPTION)
        if ours.done() and (error := ours.exception()):
            theirs.cancel()
            raise RunError(f"{server.name} cannot be reached by NCCL: {error}") from error
        theirs.result()
        if not ours.done():
            raise server.silent()
        return ours.result()


def _meeting_point(server: Connection) -> dict[str, Any]:
    """A free port on the interface that leads to the server: loopback, for a server on this machine."""
    with socket.create_connection(server.address, server.timeout) as route, socket.socket(route.family) as free:
        free.bind((route.getsockname()[0], 0))
        return dict(zip(("master_address", "master_port"), free.getsockname(), strict=False))

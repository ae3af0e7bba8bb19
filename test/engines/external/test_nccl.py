"""The NCCL transfer's messages, checked by vLLM's own classes. A queue stands in for NCCL and mocks for CUDA."""

import queue
import threading
from unittest import mock

import pytest
import torch
from served import servable_policy
from sglang_stand_in import StandIn

from rlkit.background import run_async
from rlkit.engines.external import weights
from rlkit.engines.external.connection import Connection
from rlkit.engines.external.nccl import Broadcast
from rlkit.errors import RunError

pytestmark = pytest.mark.slow


def test_vllm_is_told_of_each_tensor_in_its_order_and_a_broadcast_that_hangs_times_out(tmp_path, monkeypatch):
    nccl = pytest.importorskip("vllm.distributed.weight_transfer.nccl_engine")
    policy, wire, group, joined, received = servable_policy(), queue.Queue(), mock.Mock(), [], {}
    policy.save_pretrained(tmp_path)
    group.broadcast = lambda tensor, src, stream: wire.put(tensor)
    connect = mock.Mock(return_value=group)
    monkeypatch.setattr("vllm.distributed.weight_transfer.nccl_common.trainer_init", connect)
    monkeypatch.setattr(weights, "_BUCKET_BYTES", 100_000)
    for name in ("current_stream", "Stream", "device"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())

    def update_weights(update_info):
        info = nccl.NCCLWeightTransferUpdateInfo(**update_info)
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            received[name] = wire.get(timeout=5).view(getattr(torch, dtype)).view(shape)

    with StandIn(tmp_path) as server:
        server.get_world_size, server.update_weights = lambda: {"world_size": 2}, update_weights
        server.init_weight_transfer_engine = lambda init_info: joined.append(
            nccl.NCCLWeightTransferInitInfo(**init_info)
        )
        connection = Connection("vLLM", server.url, 10, 0)
        broadcast = Broadcast([connection], policy.device)
        broadcast.join()
        broadcast.join()
        (theirs,) = joined
        assert (theirs.rank_offset, theirs.world_size, theirs.packed) == (1, 3, False)
        connect.assert_called_once_with(
            {"world_size": 3, "master_address": "127.0.0.1", "master_port": theirs.master_port}
        )
        broadcast.send(policy.named_weights())
        torch.testing.assert_close(received, dict(policy.named_weights()))

        release, connection.timeout = threading.Event(), 0.3
        group.broadcast = lambda *_, **__: release.wait(10)
        server.update_weights = lambda update_info: None
        with pytest.raises(RunError, match=f"{server.url} has not answered"):
            broadcast.send(policy.named_weights())
        release.set()
        broadcast.close()
        group.destroy.assert_called_once()
        run_async(connection.close()).result()

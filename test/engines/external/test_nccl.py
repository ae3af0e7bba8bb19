"""The NCCL transfer's messages, checked by vLLM's own classes. A queue stands in for NCCL and mocks for CUDA."""

import queue
import threading
from unittest import mock

import pytest
import torch
from served import servable_policy
from sglang_stand_in import StandIn

from rlkit.background import run_async
from rlkit.engines import VLLMServerEngine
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


def test_vllm_takes_the_next_update_after_a_stop_or_a_kill_in_the_middle_of_one(tmp_path):
    """Whether an update may start or finish is decided by the code of vLLM's GPU worker."""
    worker = pytest.importorskip("vllm.v1.worker.gpu_worker").Worker
    state, policy = mock.MagicMock(_weight_update_active=False), servable_policy()
    policy.save_pretrained(tmp_path)

    def route(method):
        def answer():
            try:
                with mock.patch("vllm.v1.worker.gpu_worker.set_current_vllm_config"):
                    method(state)
            except RuntimeError:
                return 500

        return answer

    config = {"model_config": {"logprobs_mode": "processed_logprobs", "max_model_len": 512, "dtype": "float32"}}
    with StandIn(tmp_path) as server:
        server.server_info = lambda: {"vllm_config": config | {"lora_config": None, "weight_transfer_config": None}}
        server.pause = server.resume = dict
        server.start_weight_update = route(worker._start_weight_update)
        server.finish_weight_update = route(worker.finish_weight_update)
        with VLLMServerEngine(policy, server.url) as engine:
            engine._broadcast = mock.Mock(**{"send.side_effect": [KeyboardInterrupt, None]})
            with pytest.raises(KeyboardInterrupt):
                engine.sync()
            assert [name for name, _ in server.log[-2:]] == ["finish_weight_update", "resume"]
            assert not state._weight_update_active
            worker._start_weight_update(state)  # What a killed run leaves.
            engine._send_weights()
            assert engine._broadcast.send.call_count == 2 and not state._weight_update_active

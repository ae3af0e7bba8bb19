"""A tiny model that vLLM's kernels take, and a real ``vllm serve`` for it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from shrunken import shrunken_model
from tiny import tiny_model, tiny_tokenizer

from rlkit.models import LoRA, Policy

END_TOKENS = {0, 20, 21, 22}


def servable_policy(kind="llama", lora=False, dtype=None):
    """Llama has tied embeddings. The generation config asks for what no engine may do."""
    model = tiny_model(kind, hidden_size=64, intermediate_size=64, head_dim=32, initializer_range=0.15)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=50.0, eos_token_id=sorted(END_TOKENS))
    if lora:
        pytest.importorskip("peft")
    return Policy(LoRA(r=4).add_to(model) if lora else model, tiny_tokenizer(), dtype)


def servable_family(kind):
    """A shrunken model in sizes that vLLM's kernels take."""
    sizes = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 64}
    if "moe" in kind:
        sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    if kind.startswith("qwen3_5"):
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}
        sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        sizes |= {"rope_parameters": rope | {"mrope_interleaved": True}}
    return shrunken_model(kind, **sizes)


@contextlib.contextmanager
def vllm_server(folder, *flags):
    """Yields the URL, and a function that kills the server."""
    pytest.importorskip("vllm")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host", address[0], "--port", str(address[1])]
    command += ["--logprobs-mode", "processed_logprobs", "--dtype", "float32", "--enforce-eager"]
    command += ["--no-enable-chunked-prefill", "--kv-cache-memory-bytes", "100000000"]
    command += ["--disable-uvicorn-access-log", *flags]
    env = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
    process = subprocess.Popen(command, env=env, start_new_session=True)

    def kill():
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    try:
        deadline = time.monotonic() + 240
        while not _listens(address):
            assert process.poll() is None and time.monotonic() < deadline, "vllm serve did not start"
            time.sleep(0.2)
        yield f"http://{address[0]}:{address[1]}", kill
    finally:
        kill()


def _listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0

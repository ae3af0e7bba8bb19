"""Stock ``vllm serve`` processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rlkit.engines.external import vllm_pictures, weights
from rlkit.engines.external.connection import Connection
from rlkit.engines.external.nccl import Broadcast
from rlkit.engines.external.server import Abilities, Call, ServerEngine
from rlkit.engines.external.vllm_worker import EXTENSION
from rlkit.errors import RunError
from rlkit.model_input import ModelInput
from rlkit.models import Policy

_START: Call = "/start_weight_update", {}
_FINISH: Call = "/finish_weight_update", {}


class VLLMServerEngine(ServerEngine):
    """Samples on vLLM servers. Updates go by NCCL if all were started for it and the policy is on a GPU, else by file.

    The arguments are those of ``ServerEngine``.
    """

    kind = "vLLM"
    takes_pictures = True
    pause = "/pause?mode=abort", {}
    resume = "/resume", {}
    adapter_routes = "/v1"
    stamp_route = "/weight_info"

    def __init__(self, policy: Policy, urls: str | Sequence[str], **options: Any) -> None:
        self._configs: dict[Connection, Any] = {}
        super().__init__(policy, urls, **options)
        backends = {(config["weight_transfer_config"] or {}).get("backend") for config in self._configs.values()}
        by_nccl = backends == {"nccl"} and policy.device.type == "cuda"
        self._broadcast = Broadcast(self.updated, policy.device) if by_nccl else None

    def close(self) -> None:
        if self._broadcast:
            self._broadcast.close()
        super().close()

    async def _abilities(self, server: Connection) -> Abilities:
        self._configs[server] = config = (await server.call("/server_info?config_format=json"))["vllm_config"]
        model, lora = config["model_config"], config["lora_config"]
        if model["logprobs_mode"] != "processed_logprobs":
            raise ValueError("its log-probs ignore temperature and cuts. Add --logprobs-mode processed_logprobs.")
        return Abilities(model["max_model_len"], "float32" in model["dtype"], lora["max_lora_rank"] if lora else 0)

    def _completion(self, prompt: ModelInput, settings: dict[str, Any]) -> Call:
        # The end tokens are among the stop tokens; the server's own may differ.
        settings = settings | {"ignore_eos": True, "logprobs": 0}
        body = {"model": self._adapter, "cache_salt": self.stamp, "return_token_ids": True, "stream": True}
        if prompt.media and (processor := self.policy.processor):  # This route alone takes pictures with token ids.
            return "/inference/v1/generate", body | {
                "token_ids": vllm_pictures.collapsed(processor, prompt),
                "content_parts": vllm_pictures.content_parts(processor, prompt, self.stamp),
                "sampling_params": settings,
            }
        return "/v1/completions", settings | body | {"prompt": prompt.ids, "return_tokens_as_token_ids": True}

    def _tokens(self, event: Any, seen: int) -> tuple[list[int], list[float | None]]:
        if not event["choices"] or not event["choices"][0].get("token_ids"):
            return [], []
        ids, given = event["choices"][0]["token_ids"], event["choices"][0]["logprobs"]
        return ids, [token["logprob"] for token in given["content"]] if "content" in given else given["token_logprobs"]

    def _reload(self, folder: str) -> Call:
        extended = all(x["parallel_config"]["worker_extension_cls"] == EXTENSION for x in self._configs.values())
        method = "rlkit_reload_weights" if extended else "reload_weights"
        return "/collective_rpc", {"method": method, "kwargs": {"weights_path": folder}}

    def _send_model(self, model: weights.Weights) -> None:
        if not self._broadcast:
            super()._send_model(model)
            return
        self._broadcast.join()
        try:
            self._on_each(_start_update, self.updated)
            self._broadcast.send(model)
        except BaseException:
            self._post_in_haste(*_FINISH)  # Until then, the server's layers have no weights.
            raise
        self._post(*_FINISH)


async def _start_update(server: Connection) -> None:
    """vLLM refuses to start an update while one is open, as it is after a run that was killed in the middle of one."""
    try:
        await server.call(*_START)
    except RunError as refusal:
        try:
            await server.call(*_FINISH, repeat=False)
        except RunError:
            raise refusal from None
        await server.call(*_START)

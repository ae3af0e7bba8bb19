"""SGLang servers, over their native HTTP API."""

from __future__ import annotations

import math
from typing import Any

from rlkit.engines.engine import Request
from rlkit.engines.external.connection import Connection
from rlkit.engines.external.server import Abilities, Call, ServerEngine
from rlkit.errors import InputError
from rlkit.model_input import ModelInput


class SGLangServerEngine(ServerEngine):
    """Samples on SGLang servers. Updates go by file. The arguments are those of ``ServerEngine``."""

    kind = "SGLang"
    pause = "/pause_generation", {"mode": "abort"}
    resume = "/continue_generation", {}
    adapter_routes = ""
    stamp_route = "/model_info"
    temperatures = (1e-6, math.inf)

    def _add(self, request: Request) -> None:
        sampling = request.sampling
        if sampling.temperature and sampling.top_p < 1 and not sampling.top_k:
            raise InputError("SGLang gives the log-probs of a top-p cut only together with top-k. Set top_k as well.")
        super()._add(request)

    async def _abilities(self, server: Connection) -> Abilities:
        info = await server.call("/server_info")
        rank = (info["max_lora_rank"] or 0) if info["enable_lora"] else 0
        return Abilities(info["max_req_input_len"], info["dtype"] in ("float32", "float"), rank)

    def _completion(self, prompt: ModelInput, settings: dict[str, Any]) -> Call:
        names = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
        return "/generate", {
            "input_ids": prompt.ids,
            "sampling_params": {names.get(name, name): value for name, value in settings.items()},
            "lora_path": self._adapter,
            "cache_salt": self.stamp,
            "return_logprob": True,  # Tempered, but before any cut.
            "return_sampling_mask": settings["top_k"] > 0,  # Adds those after the cut.
            "stream": True,
        }

    def _tokens(self, event: Any, seen: int) -> tuple[list[int], list[float | None]]:
        """An event holds all tokens so far or, with ``--incremental-streaming-output``, the new ones."""
        meta = event["meta_info"]
        if (new := meta["completion_tokens"] - seen) <= 0:
            return [], []
        entries = meta["output_token_logprobs"][-new:]
        log_probs = meta.get("output_token_sampling_logprobs") or [entry[0] for entry in entries]
        return [entry[1] for entry in entries], log_probs[-new:]

    def _reload(self, folder: str) -> Call:
        return "/update_weights_from_disk", {"model_path": folder, "load_format": "safetensors"}

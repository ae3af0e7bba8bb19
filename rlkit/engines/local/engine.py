"""The engine that needs nothing but torch."""

from __future__ import annotations

import torch

from rlkit.engines.engine import Engine, Finished, Request
from rlkit.engines.local.cohort import find_method
from rlkit.engines.local.plain_decoder import PlainDecoder
from rlkit.engines.local.snapshot import Snapshot
from rlkit.engines.local.tree_decoder import TreeDecoder
from rlkit.errors import InputError
from rlkit.models import Policy
from rlkit.models.forward.experts import never_waits
from rlkit.models.forward.probe import body_of
from rlkit.models.forward.routing import Recorder
from rlkit.models.machine import total_memory


class LocalEngine(Engine):
    """Generates in this process, on the policy's device, with prefix caching and continuous batching.

    Args:
        policy: The engine keeps a copy of its trained weights, and renews it when the policy's version has changed.
        memory_budget: Bytes for the KV cache; a quarter of the device's memory by default. Requests that do
            not fit wait for others to finish, and running ones may be pre-empted.
        max_rows: The most rows to decode at once; 256 on a CPU and 1,024 on a GPU by default.
        routing_replay: Report the experts that an MoE model chose, so that the learner uses the same.
    """

    def __init__(
        self, policy: Policy, memory_budget: int | None = None, max_rows: int | None = None, routing_replay: bool = True
    ) -> None:
        super().__init__(policy)
        on_gpu = policy.device.type == "cuda"
        max_rows = (1024 if on_gpu else 256) if max_rows is None else max_rows
        if max_rows < 1:
            raise InputError(f"max_rows must be at least 1, not {max_rows}.")
        shape = policy.backbone.cache_shape if policy.backbone.fast_pictures else None
        self.snapshot = Snapshot(
            policy, fast=shape is not None, packs=shape is not None and policy.device.type == "cpu"
        )
        if routing_replay and (routers := policy.backbone.routers):
            body = body_of(self.snapshot.model) if policy.head else self.snapshot.model
            self.snapshot.recorder = recorder = Recorder(body, routers, policy.dtype)
            shape = shape and recorder.widened(shape)
        self.decoder: TreeDecoder | PlainDecoder
        if shape is None:
            self.decoder = PlainDecoder(self.snapshot, find_method(policy.causal_lm), max_rows, self.context_length)
        else:
            # Length-dependent RoPE and some experts branch on the device's values, which a graph cannot record.
            branches = policy.backbone.rope_limit or not never_waits(policy.causal_lm, policy.device, policy.dtype)
            budget = total_memory(policy.device) // 4 if memory_budget is None else memory_budget
            self.decoder = TreeDecoder(self.snapshot, shape, budget, max_rows, graphs=on_gpu and not branches)
        self._waiting: dict[Request, None] = {}
        self._aborted: set[Request] = set()

    def abort(self, request: Request) -> None:
        self._waiting.pop(request, None)
        self._aborted.add(request)

    @torch.inference_mode()
    def rest(self) -> None:
        self._retire_aborted()
        self.decoder.rest()
        if self.policy.device.type == "cpu" and self.follows:  # It would be packed anew after the update anyway.
            self.snapshot.clear()
            self.version = None

    def _add(self, request: Request) -> None:
        if (token := max(request.prompt)) >= (size := self.policy.backbone.vocabulary):
            raise InputError(
                f"A prompt has token id {token}, but the model only {size} tokens. Use the model's own tokenizer "
                "or, after adding tokens to it, call resize_token_embeddings."
            )
        self.decoder.check(request)
        self._waiting[request] = None

    def _load_weights(self) -> None:
        self.snapshot.load()

    @torch.inference_mode()
    def _step(self) -> Finished:
        assert self.version is not None, "call sync() before step() on an engine that does not follow its policy"
        self._retire_aborted()
        finished = [
            (stream.request, stream.generation)
            for stream, tokens, log_probs, top in self.decoder.advance(self._waiting, self.version)
            if self._extend(stream, tokens, log_probs, top, self.version)
        ]
        if finished:
            self.decoder.retire({request for request, _ in finished})
        return finished

    def _retire_aborted(self) -> None:
        """All at once, since retiring passes over every row. A request that was added again is still waiting."""
        if self._aborted:
            self.decoder.retire(self._aborted)
            self._aborted = set()

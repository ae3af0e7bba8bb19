"""Samples, scores and learns on each path that a run would take, and compares the results with the oracle's."""

from __future__ import annotations

import contextlib
import functools
import random
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from rlkit.data import from_rows
from rlkit.doctor.oracle import Gap, Oracle, Row, flat_gradient
from rlkit.doctor.patients import Patient
from rlkit.engines import LocalEngine, Request, Sampling
from rlkit.engines.local import room
from rlkit.engines.local.tree_decoder import TreeDecoder
from rlkit.errors import InputError
from rlkit.models import Policy
from rlkit.models.forward import kernels
from rlkit.objectives import SFTLoss
from rlkit.training.learner import Learner

_SYSTEM, _QUESTION, _TOKENS = 40, 8, 20
"""Lengths: of what all prompts share, of each one's own part, and of the longest completion."""


class Finding(NamedTuple):
    """A line of the report. ``passed`` is ``None`` if it only informs."""

    name: str
    text: str
    passed: bool | None = None

    def __str__(self) -> str:
        return f"{ {None: '', True: 'ok', False: 'FAILED'}[self.passed]:8}{self.name:22}{self.text}"


def examine(patient: Patient) -> Iterator[Finding]:
    """A check that raises has failed, and the others still run."""
    try:
        exam = _Exam(patient.load())
    except InputError:
        raise
    except Exception:
        yield _raised("loading")
        return
    yield Finding("paths", exam.paths())
    checks: dict[str, Callable[[], Gap]] = {"sampling": exam.sampling, "a later turn": exam.later_turn}
    if isinstance(exam.engine.decoder, TreeDecoder):
        checks["paged KV cache"] = exam.paging
    checks |= {"scoring": exam.scoring, "gradient": exam.gradient}
    if exam.policy.backbone.takes_trunks:
        checks["gradient with trunks"] = functools.partial(exam.gradient, _SYSTEM + _QUESTION + _TOKENS)
    if patient.compiles and exam.policy.device.type == "cuda":
        checks["gradient, compiled"] = functools.partial(exam.gradient, compiled=True)
    for name, check in checks.items():
        try:
            error, limit = check()
            yield Finding(name, f"error {error:.1e}, limit {limit:.1e}", error <= limit)
        except Exception:
            yield _raised(name)
    yield Finding("tokens a second", ", ".join(f"{name} {rate:,.0f}" for name, rate in exam.rates.items()))


def _raised(name: str) -> Finding:
    return Finding(name, "\n" + textwrap.indent(traceback.format_exc(), " " * 10), False)


class _Exam:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.oracle, self.engine = policy, Oracle(policy), LocalEngine(policy)
        self.rates: dict[str, float] = {}
        rng, tokens = random.Random(0), range(policy.backbone.vocabulary // 4, policy.backbone.vocabulary // 2)
        system = rng.choices(tokens, k=_SYSTEM)
        self.prompts = [system + rng.choices(tokens, k=_QUESTION - i) for i in range(2)] * 2
        self.rows = [Row(prompt, rng.choices(tokens, k=_TOKENS - i)) for i, prompt in enumerate(self.prompts)]

    def paths(self) -> str:
        backbone, decoder, policy = self.policy.backbone, self.engine.decoder, self.policy
        shape = backbone.cache_shape
        sizes = {size for *_, size in shape.groups} if shape else set()
        taken = {
            "prefix tree" if backbone.fast else "plain transformers": True,
            "flash attention": any(kernels.has_flash_cuda(policy.device, policy.dtype, size) for size in sizes),
            "recurrent states": shape and shape.states,
            "routing replay": backbone.routers,
            "CUDA graphs": isinstance(decoder, TreeDecoder) and decoder.uses_graphs,
            f"pictures on the {'tree' if backbone.fast_pictures else 'plain path'} (only probed)": policy.processor,
            "loss scaling": policy.dtype == torch.float16,
        }
        return ", ".join(name for name, is_taken in taken.items() if is_taken)

    def sampling(self) -> Gap:
        return self._sample(self.prompts, _TOKENS)

    def later_turn(self) -> Gap:
        """From the prefix cache, after a weight update has emptied it once."""
        self.policy.mark_updated()
        first = self._generate(self.prompts, _TOKENS)[0]
        return self._sample([[*row.prompt, *row.completion, *row.prompt[:3]] for row in first], _TOKENS)

    def paging(self) -> Gap:
        """Three rows outgrow their first page, with pages for only two to go on, so one is pre-empted."""
        decoder = self.engine.decoder
        assert isinstance(decoder, TreeDecoder)
        capacity = decoder.capacity
        decoder.capacity = room.Sizes(1, _SYSTEM + _QUESTION, 3, 4, room.PAGE).tokens(decoder._row_size)
        try:
            rows, log_probs = self._generate(self.prompts[:1] * 3, room.PAGE + _TOKENS)
        finally:
            decoder.capacity = capacity
            self.engine.rest()
        # Only the tokens after the first page, whose error the others would dilute.
        late = [Row([*prompt, *ids[: room.PAGE]], ids[room.PAGE :]) for prompt, ids in rows]
        parts = log_probs.split([len(row.completion) for row in rows])
        return self.oracle.log_prob_gap(late, torch.cat([part[room.PAGE :] for part in parts]))

    def scoring(self) -> Gap:
        batch = self._batch()
        with self._timed("scoring", int(batch["length"].sum())):
            log_probs = self.policy.log_probs(batch)
        return self.oracle.log_prob_gap(self.rows, log_probs[batch["tokens", "sampled"]])

    def gradient(self, token_budget: int | None = None, compiled: bool = False) -> Gap:
        seen: list[Tensor] = []
        optimizer = torch.optim.SGD([weight for weight in self.policy.parameters() if weight.requires_grad], 0.0)
        optimizer.register_step_pre_hook(lambda *_: seen.append(flat_gradient(self.policy)))
        learner = Learner(SFTLoss(self.policy), optimizer=optimizer, max_grad_norm=None, token_budget=token_budget)
        batch = self._batch()
        with kernels.compiling_all(compiled), self._timed("learning", int(batch["length"].sum())):
            learner.step(batch)
        return self.oracle.gradient_gap(self.rows, seen[0] if seen else torch.tensor(torch.nan))

    def _sample(self, prompts: Sequence[Sequence[int]], tokens: int) -> Gap:
        return self.oracle.log_prob_gap(*self._generate(prompts, tokens))

    def _generate(self, prompts: Sequence[Sequence[int]], tokens: int) -> tuple[list[Row], Tensor]:
        sampling = Sampling(ignore_eos=True)
        requests = [Request(prompt, tokens - i, i, sampling, continues=True) for i, prompt in enumerate(prompts)]
        with self._timed("sampling", sum(request.max_tokens for request in requests)):
            drawn = self.engine.generate(requests)
        rows = [Row(prompt, one.ids) for prompt, one in zip(prompts, drawn, strict=True)]
        return rows, torch.tensor([log_prob for one in drawn for log_prob in one.log_probs])

    def _batch(self) -> TensorDict:
        rows = [{"id": [*a, *b], "sampled": [False] * len(a) + [True] * len(b)} for a, b in self.rows]
        return from_rows([{"tokens": tokens} for tokens in rows])

    @contextlib.contextmanager
    def _timed(self, name: str, tokens: int) -> Iterator[None]:
        """Keeps the best rate, since a first run includes warming up."""
        started = time.perf_counter()
        yield
        self.rates[name] = max(self.rates.get(name, 0), tokens / (time.perf_counter() - started))

"""Holds an engine against the learner after each sync."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from rlkit.data import from_rows
from rlkit.distributed import ranks
from rlkit.engines.engine import Request, Sampling, Stream
from rlkit.errors import RunError
from rlkit.model_input import ModelInput
from rlkit.models import Policy

_PROMPT_TOKENS = 300
"""More than two of the largest cache blocks. The prompt never changes, so it would hit a cache that had survived."""
_DRAWN_TOKENS = 8
_MARGIN = 2
"""The tokens after a picture that a processor may count as part of it."""
_SAMPLING = Sampling(temperature=0.7, ignore_eos=True)
"""Not 1, which would hide log-probs that ignore the temperature."""


class WeightCheck:
    """Compares the log-probs of a few tokens, drawn after a fixed prompt, with the policy's.

    Rounding can be larger than one update. So an engine whose answer has not changed in any bit is held to a
    tighter limit, which comes from the gap that this answer had at first.
    """

    def __init__(self, policy: Policy, float32: bool) -> None:
        self.policy = policy
        self.tolerance, self.drift = (0.02, 1e-3) if float32 else (0.5, 0.1)
        vocabulary = policy.causal_lm.config.get_text_config().vocab_size
        self._prompt = ModelInput(random.Random(0).choices(range(min(vocabulary, 5000)), k=_PROMPT_TOKENS))
        self._earlier: dict[str, tuple[list[float], float]] = {}

    def see(self, request: Request) -> None:
        """The first picture that is asked about joins the prompt, so that the engine's vision tower is checked too."""
        if request.media and not self._prompt.media:
            end = min(
                request.media[0].stop + _MARGIN, *(medium.start for medium in request.media[1:]), len(request.prompt)
            )
            self._prompt = ModelInput(request.prompt, request.media[:1]).head(end).extended(self._prompt.ids)

    def request(self, context_length: int | None) -> Request:
        room = context_length - _DRAWN_TOKENS if context_length else None
        return Request(self._prompt.ids[:room], _DRAWN_TOKENS, sampling=_SAMPLING, media=self._prompt.media)

    def __call__(self, answers: dict[str, Stream]) -> None:
        """``answers`` are to ``request``, by the name of what gave them. All ranks call this together."""
        with torch.no_grad():
            scores = self.policy(from_rows([_row(answer) for answer in answers.values()])).log_prob.cpu()
        ranks.on_each(lambda: self._compare(answers, scores))

    def _compare(self, answers: dict[str, Stream], scores: torch.Tensor) -> None:
        for (place, answer), expected in zip(answers.items(), scores, strict=True):
            log_probs, start = answer.generation.log_probs, len(answer.request.prompt)
            gap = float((expected[start : start + len(log_probs)] - torch.tensor(log_probs)).abs().mean())
            earlier, limit = self._earlier.get(place, ([], 0.0))
            if log_probs != earlier:
                limit = self.tolerance
                self._earlier[place] = log_probs, min(limit, 3 * gap + self.drift)
            if not gap <= limit:
                cause = (
                    "Its answer is the same as before the update: it kept its old weights."
                    if log_probs == earlier
                    else "It has stale weights or another model, or its log-probs ignore the temperature."
                )
                raise RunError(
                    f"{place} disagrees with the learner after a weight update: log-probs differ by {gap:.2g} on "
                    f"average, and the limit is {limit:.2g}. {cause} See docs/engines.md, or use --engine local."
                )


def _row(answer: Stream) -> dict[str, Any]:
    request, generation = answer.request, answer.generation
    tokens: dict[str, Any] = {
        "id": [*request.prompt, *generation.ids],
        "sampled": [False] * len(request.prompt) + [True] * len(generation.ids),
    }
    if generation.experts:
        tokens["experts"] = np.pad(np.concatenate(generation.experts), ((0, 1), (0, 0), (0, 0)))
    return {"tokens": tokens, "temperature": _SAMPLING.temperature, "input_media": request.media}

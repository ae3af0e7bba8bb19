"""What can be checked only when a run's parts are built, and should be before its first step."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from rlkit.episodes import RolloutSettings
from rlkit.errors import InputError
from rlkit.training.learner import Learner

logger = logging.getLogger(__name__)


def check_context(model: Any, collector: Any) -> None:
    """The lengths that were asked for must fit the model's context."""
    settings, limit = getattr(collector, "settings", None), model.backbone.context_length
    if not isinstance(settings, RolloutSettings) or not limit:
        return
    flag = "max_turn_length" if settings.max_turn_length else "max_completion_length"  # A turn may have a new context.
    if (settings.max_prompt_length or 1) + min(
        length := getattr(settings, flag), settings.max_completion_length
    ) > limit:
        prompt = f"--max_prompt_length {settings.max_prompt_length}" if settings.max_prompt_length else "a prompt"
        raise InputError(
            f"--{flag} {length} and {prompt} do not fit the model's context of {limit} tokens. Ask for fewer."
        )


def check_weights_saved(model: Any, parts: Iterable[Any]) -> None:
    """A checkpoint holds only the parts. Without the weights, a resumed run would export an untrained model."""
    owners = [part.objective if isinstance(part, Learner) else part for part in parts]
    saved = {weight for owner in owners if isinstance(owner, nn.Module) for weight in owner.parameters()}
    if any(weight.requires_grad and weight not in saved for weight in model.parameters()):
        raise InputError(
            "The checkpoints would not hold the model's weights. Give run.steps learner=learner or, with an optimiser "
            "and no Learner, policy=policy and optimizer=optimizer. Run(save_steps=0) keeps no checkpoints."
        )


def check_disk(folder: Path, model: Any, parts: Iterable[Any], checkpoints: int, merge_lora: bool) -> None:
    """Refuse if one checkpoint and the export do not fit; warn if ``checkpoints`` more of them do not."""
    trained = {w for part in parts if isinstance(part, Learner) for w in part.objective.parameters() if w.requires_grad}
    checkpoint = 12 * sum(weight.numel() for weight in trained)  # fp32 weights, and Adam's two moments
    export = 4 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad or merge_lora)
    free, wanted = shutil.disk_usage(folder).free, export + checkpoints * checkpoint
    if free < wanted:
        text = (
            f"{folder} has {free / 1e9:.3g} GB free, and the run needs up to {wanted / 1e9:.3g} GB. Make room, choose "
            "another --output_dir, lower --save_total_limit, or switch checkpoints off with --save_steps 0."
        )
        if free < export + min(1, checkpoints) * checkpoint:
            raise InputError(text)
        logger.warning("%s", text)

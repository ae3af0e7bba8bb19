"""Shows a run's memory plan, and refuses a run that cannot fit."""

from __future__ import annotations

import logging
from typing import Any

from rlkit.distributed import ranks
from rlkit.errors import InputError
from rlkit.models.forward.probe import FAILURES
from rlkit.models.machine import choose_device, choose_dtype, total_memory
from rlkit.models.skeleton import Skeleton
from rlkit.training import console
from rlkit.training.memory_plan import Setup, plan, remedies

logger = logging.getLogger(__name__)


def setup_of(model: str, loading: dict[str, Any], settings: dict[str, Any]) -> Setup:
    """``loading`` is a config's ``model_settings``, and ``settings`` its ``memory_settings``."""
    device, settings = choose_device(loading["device"]), dict(settings)
    how = {name: loading[name] for name in ("lora", "train_vision")}
    others = {"trust_remote_code": loading["trust_remote_code"]}
    skeletons: dict[str, Any] = {"model": Skeleton.of(model, loading, **how, has_head=settings.pop("has_head", True))}
    for role in ("critic", "teacher"):
        if name := settings.pop(role, None):
            skeletons[role] = Skeleton.of(name, others, **how, has_head=role == "teacher")
    settings |= {"device": device.type, "memory": total_memory(device), "dtype": choose_dtype(loading["dtype"], device)}
    return Setup(**settings | skeletons, ranks=ranks.count())


def check_fits(model: str, loading: dict[str, Any], settings: dict[str, Any]) -> None:
    try:
        planned = plan(setup := setup_of(model, loading, settings))
    except (InputError, OSError, ImportError, *FAILURES) as error:
        # Loading explains a bad model, and takes some that cannot be built from a config alone.
        logger.info("There is no memory plan: %s", error)
        return
    if planned.fits:
        console.say(str(planned))
        return
    options = [" ".join(f"--{name} {str(x).lower()}" for name, x in flags.items()) for flags in remedies(setup)]
    advice = (
        "\n  ".join(["It fits with:", *options]) if options else "Take a smaller model, shorter rows, or more GPUs."
    )
    if planned.is_hopeless:
        raise InputError(f"This run does not fit. {planned}\n{advice}\nTo try it anyway, pass --check_memory false.")
    console.say(f"{planned}\nIt may run out of memory. {advice}")

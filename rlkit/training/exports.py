"""The models in a run's ``final/`` and ``best/``."""

from __future__ import annotations

import itertools
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rlkit import atomic
from rlkit.distributed import ranks, sharding
from rlkit.run_folder import RunFolder
from rlkit.training.checkpoints import checksum

logger = logging.getLogger(__name__)

_MANIFEST = ".rlkit.json"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SAY_WHAT_TO_LOAD = ("config.json", "adapter_config.json")


def held_out_score(metrics: Mapping[str, Any]) -> float:
    """What picks ``best/``: the reward or, where there is none, minus the loss. NaN if that has no value."""
    name, sign = ("reward", 1) if "reward" in metrics else ("loss", -1)
    return math.nan if (value := metrics.get(name)) is None else sign * float(value)


def best_so_far(folder: RunFolder) -> tuple[float, int]:
    """The score and the step of the model in ``best/``, which may be later than any checkpoint."""
    best = folder.path / "best"
    if not best.is_dir():
        return -math.inf, -1
    if "score" not in (manifest := _manifest(best)):  # Version 0.1.0 wrote none, so the log has to say.
        score, step = _best_in_log(folder)
        manifest |= {"score": score, "step": step}
        folder.write(f"best/{_MANIFEST}", [json.dumps(manifest)])
    return -math.inf if manifest["score"] is None else manifest["score"], manifest["step"]


def exported_step(folder: RunFolder, name: str) -> int:
    """The step of the model in ``final`` or ``best``; -1 if that cannot be told."""
    if "step" in (manifest := _manifest(folder.path / name)):
        return manifest["step"]
    return (
        _best_in_log(folder)[1] if name == "best" else max((x["step"] for x in folder.read("eval.jsonl")), default=-1)
    )


def _best_in_log(folder: RunFolder) -> tuple[float | None, int]:
    scores = [(held_out_score(line), line["step"]) for line in folder.read("eval.jsonl") if line["step"]]
    return max((x for x in scores if math.isfinite(x[0])), key=lambda x: x[0] or 0.0, default=(None, -1))


def export(model: Any, folder: RunFolder, name: str, merge_lora: bool, step: int, score: float | None = None) -> None:
    """Replace the model in a folder, whole or not at all. What the user has added to the folder stays."""
    target = folder.path / name

    def write() -> None:
        folder.check_present()
        partial = atomic.partial_folder(target)
        try:
            model.save_pretrained(partial, merge=merge_lora)
            files = {x.name: checksum(x) for x in partial.iterdir() if x.is_file() and not _WEIGHTS.fullmatch(x.name)}
            (partial / _MANIFEST).write_text(json.dumps({"version": 1, "step": step, "score": score, "files": files}))
            if target.is_dir():
                _keep_users_files(target, partial, files)
            atomic.put_in_place(partial, target)
        except SafetensorError as error:
            raise OSError(error) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    with sharding.gathered(model, frozen=merge_lora), folder.writing(name):
        ranks.on_first(write)


def _keep_users_files(old: Path, new: Path, new_files: Mapping[str, str]) -> None:
    old_files = _manifest(old).get("files", {})
    # An export is an adapter or a whole model. Where there are both, the kind that is not replaced is the user's.
    kinds = _kinds_of_weights(old)
    replaced = _kinds_of_weights(new) if len(kinds) > 1 else kinds
    for path in sorted(old.iterdir()):
        name, checksums = path.name, {files[path.name] for files in (old_files, new_files) if path.name in files}
        weights = _WEIGHTS.fullmatch(name)
        if (
            name == _MANIFEST
            or (weights and weights[1] in replaced)
            or (checksums and path.is_file() and checksum(path) in checksums)
        ):
            continue
        if name == "README.md":
            (new / name).unlink(missing_ok=True)
        elif weights or (new / name).exists() or name in _SAY_WHAT_TO_LOAD:
            names = (f"{path.name}.old{i or ''}" for i in itertools.count())
            name = next(x for x in names if not (old / x).exists())
            logger.warning("%s is not as this export writes it, and is kept as %s.", path, name)
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / name, symlinks=True, copy_function=_link)
        else:
            _link(path, new / name)


def _kinds_of_weights(folder: Path) -> set[str | None]:
    return {match[1] for path in folder.iterdir() if (match := _WEIGHTS.fullmatch(path.name))}


def _link(source: Any, target: Any) -> None:
    """The file may be a converted model of many gigabytes, so it is copied only where there are no hard links."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}

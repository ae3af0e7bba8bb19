"""The README of an exported model: its base model, and the config and held-out result of its run."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import yaml

from rlkit.redaction import without_secrets
from rlkit.run_folder import RunFolder
from rlkit.training.exports import exported_step


def model_card(source: str, base: str | None, *, is_adapter: bool, scores: bool) -> str:
    """``source`` is the saved model, which may lie in a run's folder. ``base`` is an adapter's model."""
    folder = Path(source).resolve()
    run = RunFolder(folder.parent)
    recipe = run.saved_recipe() if folder.is_dir() and folder.name in ("final", "best") else None
    config = run.saved_config() if recipe else {}
    base = base or (config.get("model") if recipe else source)
    data: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if scores else "text-generation",
        "tags": ["rlkit", *([recipe] if recipe else [])],
    }
    if base and not (os.path.isabs(base) or os.path.exists(base)):  # The hub takes only its own ids.
        data["base_model"] = base
    made = f"trained with rlkit ({recipe})" if recipe else "exported with rlkit"
    parts = [f"---\n{yaml.safe_dump(data)}---", f"This {'LoRA adapter' if is_adapter else 'model'} was {made}."]
    parts += ["## Base model", _block({"model": base})] if base else []
    step = exported_step(run, folder.name) if recipe else None
    if step is not None and (results := [line for line in run.read("eval.jsonl") if line["step"] in (0, step)]):
        parts += ["## Held-out result", "Step 0 is before training."]
        parts.append(_block({f"step {line['step']}": _figures(line) for line in results}))
    parts += ["## Config", _block(config)] if config else []
    return "\n\n".join(parts) + "\n"


def _figures(line: dict[str, Any]) -> dict[str, Any]:
    return {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in line.items() if name != "step"}


def _block(values: dict[str, Any]) -> str:
    """As YAML in a code block, so that no text of the user's is read as Markdown."""
    text = yaml.safe_dump(_without_folders(without_secrets(values)), allow_unicode=True, sort_keys=False)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def _without_folders(value: Any) -> Any:
    """A saved config has absolute paths, which name the user and the machine."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    is_path = isinstance(value, str) and os.path.isabs(value) and os.path.dirname(value) != os.sep
    return os.path.basename(value.rstrip(os.sep)) if is_path else value

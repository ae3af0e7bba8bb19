"""Turns a saved model into a folder to share, and uploads it."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError

from rlkit import atomic
from rlkit.errors import InputError, RunError
from rlkit.models import Policy, ScalarModel
from rlkit.models.loading import describe
from rlkit.models.lora import has_adapter
from rlkit.training.model_card import model_card


def export_model(source: str, output: Path, *, merge: bool, dtype: str, **options: Any) -> None:
    """Write ``source`` to ``output``, whole or not at all. ``options`` are for ``from_pretrained``."""
    scores, stored = describe(source, **options)
    kind = ScalarModel if scores else Policy
    model = kind.from_pretrained(source, device="cpu", dtype=stored if dtype == "auto" else dtype, **options)
    adapted = has_adapter(model.model)
    base = model.weights.model.name_or_path if adapted else None
    card = model_card(source, base, is_adapter=adapted and not merge, scores=scores)
    try:
        partial = atomic.partial_folder(output)
        try:
            model.save_pretrained(partial, merge=merge)
            (partial / "README.md").write_text(card, "utf-8")
            atomic.put_in_place(partial, output)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Could not write {output}: {error}") from error


def create_repository(name: str, private: bool) -> None:
    """First of all, so that a wrong name or token costs no time. An existing repository stays as it is."""
    with _explained(InputError, f"Cannot create {name} on the hub. Check the name, and run: hf auth login"):
        huggingface_hub.HfApi().create_repo(name, private=private, exist_ok=True)


def upload(folder: Path, name: str) -> str:
    """Returns the commit's URL."""
    with _explained(RunError, f"The upload failed. To try again, run: hf upload {name} {folder}"):
        return (
            huggingface_hub.HfApi()
            .upload_folder(repo_id=name, folder_path=folder, commit_message="Upload model")
            .commit_url
        )


@contextlib.contextmanager
def _explained(kind: type[Exception], advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client raises its HTTP library's errors, and that library has changed.
        raise kind(f"{advice}\n{error}") from error

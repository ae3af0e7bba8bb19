"""Export a model in Hugging Face format, with a model card. It can merge LoRA, change the dtype and push to the hub."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rlkit.cli.config.model import SourceConfig
from rlkit.errors import InputError
from rlkit.run_folder import RunFolder


@dataclass(kw_only=True)
class Config(SourceConfig):
    source: str = field(metadata={"positional": True})
    """A run's folder (its final/ is taken), its best/, or the folder or hub id of a model or an adapter."""
    output: str | None = None
    """A new or empty folder."""
    merge: bool = False
    """Merge a LoRA adapter into its base model."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of the weights; auto keeps the one that they are stored in."""
    push_to_hub: str | None = None
    """Also upload the folder to this repository, as owner/name."""
    public: bool = False
    """Make a new repository public. By default it is private."""

    def __post_init__(self) -> None:
        if not self.output:
            raise InputError("Name the folder to write with --output.")
        self.source, self.output = map(os.path.expanduser, (self.source, self.output))
        if self.public and not self.push_to_hub:
            raise InputError("--public applies only with --push_to_hub.")
        if os.path.lexists(self.output) and not (os.path.isdir(self.output) and not os.listdir(self.output)):
            raise InputError(f"{self.output} is not an empty folder. Choose another --output.")


def main(config: Config) -> None:
    assert config.output
    source, output = config.source, Path(config.output).resolve()
    if RunFolder(source).saved_recipe() and not os.path.isdir(source := os.path.join(source, "final")):
        raise InputError(f"The run in {config.source} has no final/ yet. Export its best/, or let it finish.")

    from rlkit.training import publishing  # It imports torch.

    if config.push_to_hub:
        publishing.create_repository(config.push_to_hub, private=not config.public)
    publishing.export_model(source, output, merge=config.merge, dtype=config.dtype, **config.source_options())
    print(f"The model is in {output}")
    if config.push_to_hub:
        print(f"It is uploaded: {publishing.upload(output, config.push_to_hub)}")

"""Makes a model call a tool, by starting its turn for it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from rlkit.chat.renderer import Context, Renderer


def call_opening(renderer: Renderer, context: Context, names: Sequence[str]) -> list[int]:
    """The ids with which every turn starts that only calls one of the tools ``names``. It has no reasoning."""

    def written(name: str, arguments: dict[str, Any]) -> list[int]:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return renderer.write(context, {"role": "assistant", "content": "", "tool_calls": [call]})

    # Whole turns are compared, so that the opening ends where the model's own tokens would.
    turns = written(min(names), {}), written(max(names), {"key": 0})
    columns = itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*turns, strict=False))
    return [ids[0] for ids in columns]

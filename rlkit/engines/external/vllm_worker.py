"""Runs inside vLLM's workers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor


class Extension:
    """For ``--worker-extension-cls``. vLLM mixes it into its worker, whose methods can then be called by name."""

    def rlkit_reload_weights(self: Any, **source: Any) -> None:
        """``reload_weights``, with what vLLM 0.32 leaves out.

        On a CPU it multiplies by a packed copy of a tied head, which a reload leaves as it was. And it packs a
        mixture's experts only when it first makes their kernel.
        """
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        for module in self.get_model().modules():
            if hasattr(module, "w13_weight") and module.w13_weight.is_cpu:
                module.quant_method.moe_kernel = None
        if type(self.get_model()).__name__ == "GptOssForCausalLM":
            sinks: list[tuple[str, Tensor]] = []
            given = source.get("weights_iterator") or _read(source["weights_path"])
            self.reload_weights(weights_iterator=_an_expert_at_a_time(given, sinks))
            self.get_model().load_weights(sinks)
        else:
            self.reload_weights(**source)
        for module in self.get_model().modules():
            if isinstance(module, ParallelLMHead) and module.weight.is_cpu:
                module.quant_method.process_weights_after_loading(module)


def _an_expert_at_a_time(
    weights: Iterable[tuple[str, Tensor]], sinks: list[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """A reload drops gpt-oss's sinks, and its experts unless they come one by one. The sinks are set aside."""
    for name, weight in weights:
        layer, stacked, kind = name.partition(".experts.")
        if stacked:
            yield from ((f"{layer}.experts.{i}.{kind}", own) for i, own in enumerate(weight))
        elif name.endswith(".sinks"):
            sinks.append((name, weight))
        else:
            yield name, weight


def _read(folder: str) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(Path(folder).glob("*.safetensors")):
        yield from load_file(path).items()


EXTENSION = f"{__name__}.{Extension.__name__}"

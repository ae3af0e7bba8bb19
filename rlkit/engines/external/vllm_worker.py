"""Runs inside vLLM's workers."""

from __future__ import annotations

from typing import Any


class Extension:
    """For ``--worker-extension-cls``. vLLM mixes it into its worker, whose methods can then be called by name."""

    def rlkit_repack_head(self: Any) -> None:
        """On a CPU, vLLM 0.32 multiplies by a packed copy of a tied head, which a reload leaves as it was."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        for module in self.get_model().modules():
            if isinstance(module, ParallelLMHead) and module.weight.is_cpu:
                module.quant_method.process_weights_after_loading(module)


EXTENSION = f"{__name__}.{Extension.__name__}"

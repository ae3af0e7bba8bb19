"""vLLM in the training process."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit.distributed import ranks
from rlkit.engines.engine import Top
from rlkit.engines.external import vllm_pictures, weights
from rlkit.engines.external.engine import Attempt, ExternalEngine, Tokens
from rlkit.engines.external.vllm_worker import EXTENSION
from rlkit.errors import InputError, RunError, import_extra
from rlkit.models import Policy
from rlkit.models.machine import total_memory
from rlkit.models.multimodal import is_multimodal
from rlkit.random_state import keeping_random_state

_CPU_BUDGET = 2 * 2**30


class VLLMEngine(ExternalEngine):
    """Samples with vLLM on the policy's device. On a GPU, it gives its memory back while the learner works.

    A process can hold one at a time. Under ``torchrun`` each rank has its own, with the whole model.

    Args:
        policy: Its weights are handed over in memory, with any adapter merged.
        memory_budget: Bytes for the KV cache: by default a quarter of a GPU's memory, or 2 GiB on a CPU.
        routing_replay: Report the experts that a mixture chose, so that the learner uses the same. vLLM can do so
            only on a GPU.
        options: For ``vllm.LLM``, such as ``max_model_len``.

    Attributes:
        llm: The ``vllm.LLM``.
        sleeps: Whether ``rest`` puts it to sleep.
    """

    takes_pictures = reports_top = True

    def __init__(
        self, policy: Policy, memory_budget: int | None = None, routing_replay: bool = True, **options: Any
    ) -> None:
        super().__init__(policy, ["vLLM"], float32=True)
        on_gpu = policy.device.type == "cuda"
        if (
            not ranks.join() and torch.distributed.is_initialized()
        ):  # vLLM makes its own group, and destroys it at the end.
            raise InputError(
                "VLLMEngine needs a process without a torch process group, which another open VLLMEngine brings. "
                "Close that engine, or use VLLMServerEngine."
            )
        if ranks.joined() and (
            split := [key for key in options if key.endswith("_parallel_size") and options[key] != 1]
        ):
            raise InputError(f"Each rank's vLLM has one GPU. For {split[0]}, use --engine vllm-server.")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Weights need not leave the process.
        for name, value in {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}.items():
            os.environ.setdefault(name, value)
        if not ranks.joined() and os.path.exists("/sys/class/net/lo"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # Its group of one would listen on the network.
        self._vllm = import_extra("vllm", "vllm")
        budget = memory_budget or (total_memory(policy.device) // 4 if on_gpu else _CPU_BUDGET)
        self._temporary = tempfile.TemporaryDirectory(prefix="rlkit-vllm-")
        weights.write_config(policy, Path(self._temporary.name))
        settings = {
            "load_format": "dummy",  # The first sync brings the weights.
            "skip_tokenizer_init": True,
            "dtype": str(policy.dtype).removeprefix("torch."),
            "logprobs_mode": "processed_logprobs",
            "max_logprobs": -1,
            "generation_config": "vllm",
            "max_model_len": -1,  # As much of the model's context as the budget holds.
            "kv_cache_memory_bytes": budget,
            "gpu_memory_utilization": min(1, budget / total_memory(policy.device)),  # It only asks that this be free.
            "enable_sleep_mode": on_gpu,
            "worker_extension_cls": EXTENSION,
        }
        if ranks.joined():  # vLLM then makes its groups, of one rank each, within the ranks' own.
            settings["distributed_executor_backend"] = "external_launcher"
        if policy.processor:
            policy.save_preprocessing(self._temporary.name)
            settings |= {"skip_tokenizer_init": False, "skip_mm_profiling": True}
            settings["mm_device_do_normalize"] = False  # Its mean and deviation would stay dummy weights.
            settings |= {
                "mm_processor_kwargs": policy.processor.options,
                "limit_mm_per_prompt": {"video": 0, "audio": 0},
            }
        elif is_multimodal(policy.causal_lm.config):
            settings["language_model_only"] = True
        if not on_gpu:  # There, seeds crash chunked prefill.
            settings |= {"enforce_eager": True, "enable_chunked_prefill": False}
            if "linear_attention" in getattr(policy.causal_lm.config.get_text_config(), "layer_types", ()):
                settings["enable_prefix_caching"] = False  # For layers with a state, that needs chunked prefill.
        self._routers = policy.backbone.routers if routing_replay else None
        if self._routers and on_gpu:
            settings |= {"enable_return_routed_experts": True, "enable_prefix_caching": True}
        self.llm = self._launch(settings | options)
        self._core = self.llm.llm_engine
        # vLLM moves this thread to a new stream, and caches that. Another thread would step on the default one.
        self._stream = torch.cuda.current_stream(policy.device) if on_gpu else None
        limit = self._core.model_config.max_model_len
        self.context_length = min(self.context_length or limit, limit)
        self.sleeps, self._asleep = self._core.model_config.enable_sleep_mode, False
        self._attempts: dict[str, Attempt] = {}
        self._numbers = itertools.count(1)
        if self._core.model_config.using_transformers_backend():
            self.close()
            raise InputError(
                f"vLLM runs {type(policy.causal_lm).__name__} by patching its transformers class, which breaks the "
                "learner in the same process. Use --engine vllm-server or local."
            )

    def rest(self) -> None:
        if self.sleeps and self.follows and not self._asleep and not self._running:
            self.llm.sleep(level=2)  # It drops the weights too: the next sync brings them.
            self._asleep, self.version = True, None

    def close(self) -> None:
        super().close()
        if self.llm is not None:
            if ranks.joined():  # Its whole shutdown would also destroy the ranks' process group.
                self._core.engine_core.engine_core.model_executor.shutdown()
                self._vllm.distributed.destroy_model_parallel()
            else:
                self._core.engine_core.shutdown()
            self.llm = self._core = None
        self._temporary.cleanup()

    def _launch(self, settings: dict[str, Any]) -> Any:
        """vLLM seeds the global generators and takes over the number of torch's threads: both are undone."""
        set_threads, threads = torch.set_num_threads, torch.get_num_threads()
        try:
            with keeping_random_state():
                torch.cuda.empty_cache()
                return self._vllm.LLM(self._temporary.name, **settings)
        except (ValueError, TypeError) as error:
            self._temporary.cleanup()
            raise InputError(f"vLLM cannot start with this model and these options: {error}") from error
        finally:
            torch.set_num_threads = set_threads
            set_threads(threads)

    def _send_weights(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(["weights"])
        try:
            self.llm.collective_rpc(
                "rlkit_reload_weights", kwargs={"weights_iterator": weights.model_weights(self.policy)}
            )
        except (RuntimeError, ValueError) as error:
            raise RunError(f"vLLM cannot reload this model's weights: {error}. Try --engine local.") from error
        if self._asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(["kv_cache"])
            self._asleep = False

    def _start(self, attempt: Attempt) -> None:
        prompt, settings = self._remainder(attempt.stream, attempt.before)
        kinds = self._vllm.sampling_params.RequestOutputKind
        # Only stop strings need a look at each token, which costs time on the host.
        kind = kinds.CUMULATIVE if attempt.stream.request.sampling.stop else kinds.FINAL_ONLY
        settings |= {
            "ignore_eos": True,
            "logprobs": attempt.stream.request.sampling.top_log_probs,
            "detokenize": False,
            "output_kind": kind,
        }
        name = str(next(self._numbers))
        if prompt.media and (processor := self.policy.processor):
            inputs = vllm_pictures.engine_input(self._core.renderer, processor, prompt, self.stamp)
        else:
            inputs = self._vllm.inputs.tokens_input(prompt.ids, cache_salt=self.stamp)
        params = self._vllm.SamplingParams(**settings)
        attempt.handle = name, self._core.add_request(name, inputs, params)
        self._attempts[name] = attempt
        if self._routers:  # vLLM reports them only at the end, which a stop string or an update may forestall.
            attempt.experts = self._core.output_processor.request_states[attempt.handle[1]].routed_experts_chunks

    def _cancel(self, attempt: Attempt) -> None:
        if attempt.handle and self._attempts.pop(attempt.handle[0], None):
            self._core.abort_request([attempt.handle[0]])
            if self._routers and attempt.experts:  # What an earlier attempt read keeps that attempt's experts.
                generation = attempt.stream.generation
                new = slice(
                    sum(map(len, generation.experts)), len(attempt.stream.request.prompt) + len(generation.ids) - 1
                )
                generation.experts.append(self._routers.of_layers(np.concatenate(attempt.experts)[new]))

    def _poll(self) -> Iterator[Tokens]:
        with torch.cuda.stream(self._stream):
            outputs = self._core.step()
        for output in outputs:
            attempt, (completion,) = self._attempts[output.request_id], output.outputs
            yield _news(attempt, completion.token_ids, completion.logprobs)
            if output.finished and output.request_id in self._attempts:
                raise RunError(f"vLLM ended a request early ({completion.finish_reason}). See its log above.")

    def _unreported(self) -> Iterator[Tokens]:
        for attempt in list(self._attempts.values()):
            state = self._core.output_processor.request_states[attempt.handle[1]]
            yield _news(attempt, state.detokenizer.output_token_ids, state.logprobs_processor.logprobs)


def _news(attempt: Attempt, ids: list[int], log_probs: list[dict[int, Any]]) -> Tokens:
    """Of all the attempt's tokens, those that are not recorded yet."""
    seen = len(attempt.stream.generation.ids) - len(attempt.before)
    return (
        attempt,
        ids[seen:],
        [table[token].logprob for token, table in zip(ids[seen:], log_probs[seen:], strict=True)],
        list(map(_likeliest_first, log_probs[seen:])) if attempt.stream.request.sampling.top_log_probs else (),
    )


def _likeliest_first(table: dict[int, Any]) -> Top:
    return np.array(sorted(((token, x.logprob) for token, x in table.items()), key=lambda x: -x[1]), np.float32).T

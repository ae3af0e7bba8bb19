"""The published chat templates in the installed ``trl``, each with a small tokenizer that has its model's tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_TRL = importlib.util.find_spec("trl")
_FILES = sorted((Path(_TRL.origin).parent / "chat_templates").glob("*.jinja")) if _TRL else []
TEMPLATES = {file.stem: file.read_text("utf-8") for file in _FILES if "_training" not in file.stem}

# By the start of a name: the tokenizer's EOS, then the tokens that end an answer and a call.
_ENDS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>",),
    "deepseek": ("<｜end▁of▁sentence｜>",),
    "diffusion_gemma": ("<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("<eos>", "<end_of_turn>"),
    "gemma4": ("<eos>", "<turn|>", "<|tool_response>"),
    "gemma4_v2": ("<eos>", "<turn|>"),
    "gemma4_v6": ("<eos>", "<turn|>"),
    "glm": ("<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|return|>", "<|call|>"),
    "idefics": ("<end_of_utterance>",),
    "inkling": ("<|content_model_end_sampling|>",),
    "laguna": ("〈|EOS|〉", "</assistant>"),
    "llama": ("<|eot_id|>",),
    "llava": ("</s>",),
    "mistral": ("</s>",),
    "muse": ("<|end_of_text|>", "<|eot|>"),
    "olmo": ("<|endoftext|>",),
    "phi": ("<|endoftext|>", "<|end|>"),
    "phi4": ("<|im_end|>",),
    "phi4_mini": ("<|endoftext|>", "<|end|>"),
    "qwen2_5_base": ("<|endoftext|>", "<|im_end|>"),
    "qwen2_base": ("<|endoftext|>", "<|im_end|>"),
    "smolvlm": ("<end_of_utterance>",),
    "tinyllama": ("</s>",),
    "": ("<|im_end|>",),
}
_CONTROL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>")
_TAGS = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|assistant)>")


def ends(name):
    """The tokens with which the model ends an answer and a call."""
    eos, *own = _ENDS[max((start for start in _ENDS if name.startswith(start)), key=len)]
    return (own or [eos])[0], (own or [eos])[-1]


@functools.cache
def published_tokenizer(name, all_special=False):
    """A token for each byte. Control tokens are special, and tags such as ``<think>`` added tokens that are not.

    Models differ in that: DeepSeek's roles and calls are not special, and GLM's tags have been. Hence ``all_special``.
    """
    if name not in TEMPLATES:
        pytest.skip("needs trl")
    template, eos = TEMPLATES[name], _ENDS[max((start for start in _ENDS if name.startswith(start)), key=len)][0]
    bytewise = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    control, tags = set(_CONTROL.findall(template)), set(_TAGS.findall(template))
    if name.startswith("tinyllama"):
        control = set()
    if name.startswith("deepseek"):
        control, tags = set(), control | tags
    bytewise.add_special_tokens(sorted({"<s>", eos, *control, *(tags if all_special else ())}))
    bytewise.add_tokens([] if all_special else sorted(tags - {eos}))
    return PreTrainedTokenizerFast(tokenizer_object=bytewise, bos_token="<s>", eos_token=eos, chat_template=template)

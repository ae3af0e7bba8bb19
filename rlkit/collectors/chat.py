"""Between messages, text and tokens, by a model's own chat template."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from rlkit.collectors.tool_calls import CALL_TAGS, ToolFormat
from rlkit.envs import Message, Prompt
from rlkit.errors import InputError

Tools = Sequence[dict[str, Any]]
_CONTEXT = 64
"""Characters that are enough to show how a text is tokenised after them."""


class Chat:
    """A tokenizer with the settings of its chat template.

    Args:
        tokenizer: Its own chat template is used.
        raw: Give the model a string prompt as it is, and not as a user message.
        template_kwargs: For the template, such as ``enable_thinking``.

    Attributes:
        hidden: The text of each token that a reply does not show: the special ones, but for the tags of reasoning.
    """

    def __init__(self, tokenizer: Any, raw: bool = False, template_kwargs: Mapping[str, Any] | None = None) -> None:
        if tokenizer is None:
            raise InputError("Collecting needs a tokenizer. Pass one to Policy.")
        self.tokenizer, self.raw, self.template_kwargs = tokenizer, raw, dict(template_kwargs or {})
        added = tokenizer.added_tokens_decoder.items()
        self.hidden = {i: t.content for i, t in added if t.special and t.content not in ("<think>", "</think>")}
        self.hidden_from_calls = {i for i, text in self.hidden.items() if text not in CALL_TAGS}
        # A group's episodes start with the same text.
        self._rendered = "", ""
        self.encode = functools.lru_cache(16)(self._encode)

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        return ToolFormat(self.tokenizer)

    def is_plain(self, prompt: Prompt) -> bool:
        """Whether the prompt goes to the model without a template."""
        return isinstance(prompt, str) and (self.raw or not self.tokenizer.chat_template)

    def render(self, messages: Sequence[Message], tools: Tools | None = None, *, to_continue: bool = True) -> str:
        """The conversation as text. ``to_continue`` ends it where the assistant writes next."""
        key = repr((messages, tools, to_continue))
        if key != self._rendered[0]:
            self._rendered = key, self._render(messages, tools, to_continue)
        return self._rendered[1]

    def _render(self, messages: Sequence[Message], tools: Tools | None, to_continue: bool) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("The model has no chat template, so its prompts must be strings, not lists of messages.")
        options = dict(self.template_kwargs)
        if to_continue:
            begun = messages[-1]["role"] == "assistant"
            options["continue_final_message" if begun else "add_generation_prompt"] = True
        if tools:
            messages, extra = self.tool_format.present(messages, tools)
            options |= extra
        try:
            return self.tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(f"The model's chat template refuses these messages ({roles}): {error}") from error

    def decode(self, ids: Sequence[int], without: Container[int] = ()) -> str:
        shown = [token for token in ids if token not in without] if without else ids
        return self.tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    def encode_after(self, context: str, text: str) -> list[int]:
        """Tokenised in context where it can be: on its own, some tokenizers would put a space before it."""
        head, whole = self.encode(context[-_CONTEXT:]), self.encode(context[-_CONTEXT:] + text)
        return whole[len(head) :] if whole[: len(head)] == head else self.encode(text)

    def defused(self, value: Any) -> Any:
        """Break up a message's control tokens with a zero-width space, so that a tool's output cannot forge a turn."""
        if isinstance(value, dict):
            return {key: self.defused(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.defused(item) for item in value]
        if isinstance(value, str):
            for token in self.hidden.values():
                if token in value:
                    value = value.replace(token, f"{token[:1]}\u200b{token[1:]}")
        return value

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def as_messages(prompt: Prompt | Sequence[Message], system_prompt: str | None = None) -> list[Message]:
    """A string is one user message. ``system_prompt`` goes first, unless the prompt has its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
    if system_prompt and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages

"""Between messages and tokens. Sampled tokens are kept as they were drawn, never decoded and tokenised again."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from rlkit.collectors.tool_calls import ToolFormat
from rlkit.engines import Generation
from rlkit.envs import Message, Prompt
from rlkit.errors import InputError

Tools = Sequence[dict[str, Any]]
_OPEN_REASONING = re.compile(r"<think>\s*$")
_UNSAMPLED = {"sampled": False, "engine_log_prob": 0.0, "policy_version": 0, "reward": 0.0}


class Chat:
    """A tokenizer with the settings of its chat template.

    Args:
        tokenizer: Its own chat template is used.
        raw: Give the model a string prompt as it is, and not as a user message.
        template_kwargs: For the template, such as ``enable_thinking``.
    """

    def __init__(self, tokenizer: Any, raw: bool = False, template_kwargs: Mapping[str, Any] | None = None) -> None:
        if tokenizer is None:
            raise InputError("Collecting needs a tokenizer. Pass one to Policy.")
        self.tokenizer, self.raw, self.template_kwargs = tokenizer, raw, dict(template_kwargs or {})
        added = tokenizer.added_tokens_decoder.items()
        self.hidden = {i: t.content for i, t in added if t.special and t.content not in ("<think>", "</think>")}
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

    def decode(self, ids: Sequence[int], *, special: bool) -> str:
        """Without ``special``, the special tokens are left out, but for the tags of a reasoning block."""
        shown = ids if special else [token for token in ids if token not in self.hidden]
        return self.tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    def defused(self, message: Message) -> Message:
        """Break up control tokens with a zero-width space, so that a tool's output cannot forge a turn."""
        content = message.get("content")
        if isinstance(content, str):
            for token in self.hidden.values():
                content = content.replace(token, f"{token[:1]}\u200b{token[1:]}")
            return {**message, "content": content}
        return message

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def as_messages(prompt: Prompt | Sequence[Message], system_prompt: str | None = None) -> list[Message]:
    """A string is one user message. ``system_prompt`` goes first, unless the prompt has its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
    if system_prompt and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


class Transcript:
    """One episode, as messages and as token rows.

    While the template only appends, the episode is one row. When it rewrites what the model has read or
    written (it drops reasoning, say), a new row starts, so that each token stays in the context that it was
    drawn in.

    Attributes:
        rows: The token fields of each row, as lists.
        turns: The messages after the prompt.
        reply: The text of the latest turn.
    """

    def __init__(
        self, chat: Chat, prompt: Prompt, system_prompt: str | None = None, tools: Tools | None = None
    ) -> None:
        self.chat, self.prompt, self.tools = chat, prompt, tools
        self._plain = chat.is_plain(prompt)
        if self._plain and tools:
            raise InputError("Tools need a chat template, and prompts that are not raw.")
        self._opening = as_messages(prompt, system_prompt)
        self._is_begun = self._opening[-1]["role"] == "assistant"
        self._text = (
            "\n\n".join(m["content"] for m in self._opening) if self._plain else chat.render(self._opening, tools)
        )
        self.rows: list[dict[str, list[Any]]] = []
        self.turns: list[Message] = []
        self.reply = ""
        self._shown: list[Message] = []
        self._latest: list[int] = []
        self._append(chat.encode(self._text, self._plain), new_row=True)

    @property
    def ids(self) -> list[int]:
        """What the model has before it."""
        return self.rows[-1]["id"]

    def sampled_ids(self) -> list[int]:
        return [token for row in self.rows for token, drawn in zip(row["id"], row["sampled"], strict=True) if drawn]

    def add_turn(self, generation: Generation) -> Message:
        """Record what the model wrote, and return it as the assistant's message."""
        # Where the template opens the reasoning block, the reply gets the tag too: otherwise reasoning that was
        # cut off would look like an answer.
        opened = _OPEN_REASONING.search(self._text[-32:]) if self.turns or not self._is_begun else None
        self._latest = generation.ids
        start = opened[0] if opened else ""
        self.reply = start + self.chat.decode(generation.ids, special=False)
        message = {"role": "assistant", "content": self.reply}
        if self.tools:
            message = self.chat.tool_format.parse(generation.ids, self.reply, self.ids)
        drawn = [True] * len(generation.ids)
        self._append(
            generation.ids, sampled=drawn, engine_log_prob=generation.log_probs, policy_version=generation.versions
        )
        self.turns.append(message)
        # The template gets any special token from the middle of the turn too, or the episode would need a new row.
        body = generation.ids[:-1] if generation.ids[-1] in self.chat.hidden else generation.ids
        if not self.tools and self.chat.hidden.keys() & body:
            self._shown.append(message | {"content": start + self.chat.decode(body, special=True)})
        else:
            self._shown.append(message)
        return message

    def add_reward(self, reward: float) -> None:
        """Credit the last sampled token."""
        row = next(row for row in reversed(self.rows) if any(row["sampled"]))
        row["reward"][-1 - row["sampled"][::-1].index(True)] += reward

    def add_messages(self, messages: Sequence[Message] | str) -> None:
        """Extend the context by the env's answer, up to where the model writes again."""
        messages = [self.chat.defused(message) for message in as_messages(messages)]
        self.turns += messages
        self._shown += messages
        before = self._text + self.chat.decode(self._latest, special=True)
        if self._plain:
            self._text = before + "".join(message["content"] for message in messages)
        else:
            self._text = self.chat.render(self._conversation(), self.tools)
        whole = self.chat.encode(self._text, self._plain)
        if not self._text.startswith(before):
            self._append(whole, new_row=True)
            return
        # Tokenised in context where it can be: on its own, some tokenizers would put a space before it.
        head = self.chat.encode(before, self._plain)
        self._append(whole[len(head) :] if whole[: len(head)] == head else self.chat.encode(self._text[len(before) :]))

    def _conversation(self) -> list[Message]:
        if not self._is_begun:
            return [*self._opening, *self._shown]
        *earlier, last = self._opening
        first = {**self._shown[0], "content": last["content"] + self._shown[0]["content"]}
        return [*earlier, first, *self._shown[1:]]

    def _append(self, ids: list[int], *, new_row: bool = False, **fields: list[Any]) -> None:
        if new_row:
            self.rows.append({"id": [], **{name: [] for name in _UNSAMPLED}})
        self.rows[-1]["id"] += ids
        for name, blank in _UNSAMPLED.items():
            self.rows[-1][name] += fields.get(name) or [blank] * len(ids)

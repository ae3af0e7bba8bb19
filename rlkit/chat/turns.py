"""What a template writes around an assistant's turn, learnt from probes: its marks of reasoning and its end tokens."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from rlkit.chat.reasoning import CLOSE, OPEN, Marks
from rlkit.chat.template import (
    ANSWER,
    NAME,
    PROBE_TOOLS,
    QUESTION,
    RESULT,
    THOUGHT,
    USER,
    Template,
    assistant,
    hermes,
    result,
)


def end_tokens(tokenizer: Any) -> list[int]:
    """The tokens with which the chat template ends an assistant's turn. A base model's EOS is often none of them."""
    if not getattr(tokenizer, "chat_template", None):
        return []
    turns = TurnFormat(Template(tokenizer))
    return sorted({turns.added[end] for end in turns.ends})


class TurnFormat:
    """The frame of an assistant's turn.

    Attributes:
        added: The id of each of the tokenizer's added tokens.
        between: The added tokens from an answer to the next turn's start, which need not be special ones.
        closing: What the model writes after an answer, up to and with its end token.
    """

    def __init__(self, template: Template) -> None:
        self.template = template
        self.added = {text: i for text, i in template.tokenizer.get_added_vocab().items() if text.strip()}
        self._prompt = self._after_question([], add_generation_prompt=True)
        self._plain = self._after_question([assistant(ANSWER)])
        self._after_last = self._plain.partition(ANSWER)[2]
        between = self._after_question([assistant(ANSWER), USER]).partition(ANSWER)[2].partition(QUESTION)[0]
        last, earlier = self.tokens_in(self._after_last), self.tokens_in(between)
        self.between = earlier + self.tokens_in(self._prompt)
        # Some templates prompt the next turn unasked, some add EOS after the last, and GLM's has no end token:
        # there the model writes the token that starts the next message.
        shared = os.path.commonprefix([last, earlier]) if self._after_last != self._prompt else []  # type: ignore[arg-type]  # noqa: RUF071
        self._end = shared[-1] if shared else next(iter(last + earlier), "")
        if last:
            self.closing = "".join(self._after_last.partition(self._end)[:2])
        else:
            self.closing = self._end or template.tokenizer.eos_token or ""

    @property
    def shows_replies(self) -> bool:
        return ANSWER in self._plain

    @functools.cached_property
    def ends(self) -> list[str]:
        """The end token of an answer, and that of a call if it is another."""
        return [end for end in dict.fromkeys([self._end, self._call_end]) if end]

    @functools.cached_property
    def marks(self) -> Marks:
        key = self.template.reasoning_key
        text = self._after_question([assistant(ANSWER, **{key: THOUGHT})]) if key else ""
        before, _, between = text.partition(ANSWER)[0].partition(THOUGHT)
        if not between.strip() or CLOSE in between:
            return Marks(*self.template.unwritten_marks or ())
        start = self._shared(self._prompt, self._plain, text)
        answer = self._plain.partition(ANSWER)[0][start:]
        if not before[start:].strip():  # The template opens the block in every turn.
            return Marks((self.tokens_in(before) or before.split() or [OPEN])[-1], between)
        return Marks(before[start:], between.removesuffix(answer), answer)

    @functools.cached_property
    def header_after_results(self) -> str:
        """The header of a turn, if after tool results the template leaves it to the model."""
        answered = [assistant("", {}), result()]
        prompt = self._after_question(answered, PROBE_TOOLS, add_generation_prompt=True)
        header = self._after_question([*answered, assistant(ANSWER)], PROBE_TOOLS).partition(ANSWER)[0]
        return header.removeprefix(prompt) if self._prompt.endswith(header.removeprefix(prompt)) else ""

    def tokens_in(self, text: str) -> list[str]:
        """The added tokens in a text, in order."""
        found = [token for token in self.added if token in text]
        return re.findall("|".join(map(re.escape, sorted(found, key=len, reverse=True))), text) if found else []

    def ended(self, text: str, has_calls: bool = False) -> str:
        """The template's text of a last turn, with the end token in the place of what follows the turn."""
        if has_calls and self._call_end not in ("", self._end):
            return text.removesuffix(self._call_end) + self._call_end
        if text.endswith(self._after_last):
            return text.removesuffix(self._after_last) + self.closing
        return text.rstrip() if text.rstrip().endswith(self.closing) else text + self.closing

    def calls(self, calls: Sequence[dict[str, Any]]) -> str:
        """What the model writes to make these calls, after any reasoning and with its end token."""
        if not self.template.shows_calls:
            return hermes(calls) + self.closing
        text = self._after_question(self.template.with_ids([assistant() | {"tool_calls": calls}]), PROBE_TOOLS)
        return self.ended(text[self._calls_start :], has_calls=True)

    @functools.cached_property
    def _calls_start(self) -> int:
        text = self._after_question([assistant("", {})], PROBE_TOOLS)
        thought, closed, _ = text.partition(NAME)[0].rpartition(self.marks.close.strip())
        return max(self._shared(self._prompt, text), len(thought + closed))

    @functools.cached_property
    def _call_end(self) -> str:
        if not self.template.shows_calls:
            return ""
        call = assistant("", {"key": ANSWER})
        after = self._after_question([call], PROBE_TOOLS).rpartition(ANSWER)[2]
        if not self.tokens_in(self._after_last):
            answered = self._after_question([call, result()], PROBE_TOOLS).rpartition(ANSWER)[2].partition(RESULT)[0]
            return next(iter(self.tokens_in(answered.removeprefix(after))), "") if self._end else ""
        tokens = self.tokens_in(after)
        return self._end if self._end in tokens or not after.endswith(tuple(tokens)) else tokens[-1]

    def _after_question(self, messages: list[Any], tools: Any = None, **options: Any) -> str:
        return self.template.probe([USER, *messages], tools, **options).partition(QUESTION)[2]

    @staticmethod
    def _shared(*texts: str) -> int:
        """The length of their common start, short of a tag that they only begin alike."""
        return len(re.sub(r"[<\[][^<>\[\]]*$", "", os.path.commonprefix(texts)))  # noqa: RUF071

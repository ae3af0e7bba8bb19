"""From the text that a model wrote to its message."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence

from rlkit.chat.calls import BARE_FORMAT, HERMES_FORMAT, Call, CallFormat, learn_format
from rlkit.chat.messages import MALFORMED, Message, Tools, standard_call
from rlkit.chat.reasoning import CLOSE, OPEN, answer_starts
from rlkit.chat.turns import TurnFormat


class Reader:
    """Reads sampled turns in one model's format.

    Attributes:
        hidden: The text of each token that a message does not show: special ones and end tokens.
    """

    def __init__(self, turns: TurnFormat) -> None:
        self.turns, self.template, self.tokenizer = turns, turns.template, turns.template.tokenizer
        self.hidden = {
            i: token.content
            for i, token in self.tokenizer.added_tokens_decoder.items()
            if (token.special or token.content in turns.ends) and token.content not in (OPEN, CLOSE)
        }
        marks = turns.marks
        self._frame = marks.open + marks.close + marks.answer + turns.closing
        self._markup = functools.cache(self._find_markup)
        # The header of another channel than the answer's, such as gpt-oss's commentary, is no text either.
        tokens = [re.escape(token) for token in turns.tokens_in(marks.answer)]
        headers = [rf"{tokens[0]}(?:[\w =.]*{tokens[1]}|\w*)"] if len(tokens) == 2 else []
        self._headers = [*headers, re.escape(marks.close.strip())] if marks.answer else []
        self._stock = _decodes_as_its_backend(type(self.tokenizer))

    def decode(self, ids: Sequence[int]) -> str:
        if self._stock:  # The same text, without a check of each id's type that takes almost as long as decoding.
            return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def read(self, ids: Sequence[int], opened: str, tools: Tools | None, prompt_ids: Sequence[int]) -> Message:
        """The message. ``opened`` is the start of a reasoning block that the context has. Calls need ``tools``."""
        dropped, markup = self._markup(tools is not None)
        marks = self.turns.marks
        text = self.decode(list(itertools.filterfalse(dropped.__contains__, ids)))
        text = marks.read(marks.reopened(opened) + text)
        if tools is None:
            return {"role": "assistant", "content": markup.sub("", text)}
        # A call inside reasoning is only a thought, and a tag inside a call is only text.
        first, last = answer_starts(text)
        for start in dict.fromkeys([first, last]):
            try:
                prose, calls = self._calls(text[start:], tools, ids, prompt_ids)
            except Exception as error:  # A response template's parsers raise whatever their libraries do.
                if start == last:
                    return {"role": "assistant", "content": text, MALFORMED: str(error).partition("\n")[0]}
                continue
            if calls and (start == last or CLOSE not in prose):
                content = markup.sub("", text[:start] + prose).strip()
                return {"role": "assistant", "content": content, "tool_calls": calls}
        return {"role": "assistant", "content": markup.sub("", text)}

    @functools.cached_property
    def own_format(self) -> CallFormat | None:
        """The format in which the template writes calls."""

        def write(calls: Sequence[Call]) -> str:
            text = self.turns.calls(calls)
            return next((text.removesuffix(end) for end in self.turns.ends if text.endswith(end)), text)

        return learn_format(write, self._frame) if self.template.shows_calls else None

    @functools.cached_property
    def _formats(self) -> list[CallFormat]:
        """Models that write JSON also mix up its forms."""
        own = self.own_format
        if own is None:
            return [HERMES_FORMAT, BARE_FORMAT]
        return list(dict.fromkeys([own, HERMES_FORMAT, BARE_FORMAT])) if own.holds_name and own.is_json else [own]

    def _calls(self, text: str, tools: Tools, ids: Sequence[int], prompt_ids: Sequence[int]) -> tuple[str, list[Call]]:
        for form in self._formats:
            prose, calls = form.read(text, tools)
            if calls:
                break
        if not calls and text.strip() and getattr(self.tokenizer, "response_template", None):
            parsed = self.tokenizer.parse_response(list(ids), prefix=list(prompt_ids), tools=list(tools))
            found = parsed.get("tool_calls") or []
            prose = parsed.get("content") or ""
            calls = [standard_call(call) for call in (found if isinstance(found, list) else [found])]
        if not calls and ids and self.hidden.get(ids[-1]) in self.turns.ends[1:]:
            raise ValueError("The turn ends as a call does, but has no call of a listed tool")
        if len(calls) > 1 and not self.template.shows_parallel_calls:
            raise ValueError("Make one call at a time")
        return prose, calls

    def _find_markup(self, with_calls: bool) -> tuple[set[int], re.Pattern[str]]:
        """The tokens that are dropped before a turn is read, and a pattern for those that are dropped after."""
        needed = self._frame.removesuffix(self.turns.closing)
        headers = self._headers
        if with_calls:
            needed += "".join(form.markup for form in self._formats)
            if self.template.shows_calls and (header := self.turns.header_after_results).strip():
                needed, headers = needed + header, [*headers, rf"\A{re.escape(header)}"]
        kept = {i: text for i, text in self.hidden.items() if text in needed and text not in self.turns.ends}
        return self.hidden.keys() - kept, re.compile("|".join([*headers, *map(re.escape, kept.values())]) or r"\A")


def _decodes_as_its_backend(kind: type) -> bool:
    from transformers import PreTrainedTokenizerFast  # Rewards import this package, and need no transformers.

    return all(getattr(kind, name, None) is getattr(PreTrainedTokenizerFast, name) for name in ("decode", "_decode"))

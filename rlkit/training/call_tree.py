"""An episode's calls as the text that the model read and wrote, with what they share stored once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict

from rlkit.data import ROLE_STRIDE, column, row_media
from rlkit.model_input import Media

MOST_CALLS, MOST_TOKENS, MOST_CHARACTERS = 64, 1024, 8192
GROUP_PROMPT = 0
"""As a call's ``base``: the input of the first call of the group's first record."""
_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


@dataclass
class _Call:
    """``ids`` are its input and then, from ``start``, its output."""

    turn: int
    role: str
    ids: list[int]
    start: int
    log_probs: Sequence[float] = ()
    media: Sequence[Media] = ()
    trained: bool = True
    lost: bool = False

    def continues(self, other: _Call) -> bool:
        size = len(other.ids)
        same_ids = size <= self.start and self.ids[:size] == other.ids
        return same_ids and [medium for medium in self.media if medium.start < size] == list(other.media)


class CallTrees:
    """Describes the episodes of a batch. Give them in the order in which their records are written."""

    def __init__(self, batch: TensorDict, tokenizer: Any) -> None:
        self._batch, self._tokenizer = batch, tokenizer
        self._columns = {name: column(batch, name) for name in ("role", "untrained") if name in batch.keys()}  # noqa: SIM118
        # Decoding behind a letter keeps the space that SentencePiece drops at the start of a text.
        self._letter = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._letter_text = tokenizer.decode(self._letter)
        self._piece = functools.cache(self._text)
        self._media = row_media(batch)
        self._prompts: dict[int, str] = {}

    def describe(self, rows: Sequence[int]) -> dict[str, Any]:
        """``calls``, ``num_calls``, ``tokens`` and ``log_probs`` of the episode with these rows: see docs/runs.md."""
        calls = sorted((call for row in rows for call in self._calls(row)), key=lambda call: call.turn)
        group = int(self._batch["group"][rows[0]]) % ROLE_STRIDE
        texts = {GROUP_PROMPT: self._prompts[group]} if group in self._prompts else {}
        record: dict[str, Any] = {"calls": [], "num_calls": len(calls), "tokens": [], "log_probs": []}
        for number, call in enumerate(calls[:MOST_CALLS]):
            node: dict[str, Any] = {"turn": call.turn, "input_length": call.start}
            node |= {"output_length": len(call.ids) - call.start} | ({"role": call.role} if call.role else {})
            node |= {} if call.trained else {"trained": False} | ({"lost": True} if call.lost else {})
            before, place = self._input(call, calls[:number], texts)
            seen = next((len(other.media) for other in calls if other.turn == place.get("parent")), 0)
            node |= {"pictures": [medium.data for medium in call.media[seen:]]} if call.media[seen:] else {}
            self._prompts.setdefault(group, before + place["input"])

            listed = min(len(call.log_probs), MOST_TOKENS - len(record["tokens"]))
            tokens = self._pieces(call.ids[call.start : call.start + listed])
            output = cut(self._text(call.ids[call.start + listed :]), MOST_CHARACTERS)
            texts[call.turn] = before + place["input"] + "".join(tokens) + output
            record["calls"].append(node | place | {"listed": listed} | ({"output": output} if output else {}))
            record["tokens"] += tokens
            record["log_probs"] += [round(x, 3) for x in call.log_probs[:listed]]
        return record

    def _input(self, call: _Call, earlier: Sequence[_Call], texts: dict[int, str]) -> tuple[str, dict[str, Any]]:
        """The text that the call's input shares with another call's, and the fields that give the rest."""
        extended = filter(call.continues, earlier)
        if parent := max(extended, key=lambda x: (len(x.ids), x.role == call.role, x.turn), default=None):
            new = self._input_text(call, len(parent.ids))
            return texts[parent.turn], {"parent": parent.turn, "input": cut(new, MOST_CHARACTERS)}
        whole = self._input_text(call, 0)
        if texts.get(GROUP_PROMPT) == (shortened := cut(whole, MOST_CHARACTERS)):
            return shortened, {"base": GROUP_PROMPT, "shared": len(shortened), "input": ""}
        shares = {turn: _shared_lines(whole, text) for turn, text in texts.items()}
        base = max(shares, key=shares.__getitem__, default=GROUP_PROMPT)
        size = shares.get(base, 0)
        place = {"base": base, "shared": size} if size else {}
        return whole[:size], place | {"input": cut(whole[size:], MOST_CHARACTERS)}

    def _calls(self, row: int) -> list[_Call]:
        tokens, role = self._batch["tokens"], self._cell("role", row) or ""
        ids, sampled = tokens["id"][row].tolist(), tokens["sampled"][row]
        turns = tokens["turn"][row].clamp(min=1) * sampled if "turn" in tokens.keys() else sampled.int()  # noqa: SIM118
        log_probs = tokens.get("engine_log_prob", None)
        calls = []
        for turn in turns[sampled].unique().tolist():
            start, last = (turns == turn).nonzero()[[0, -1], 0].tolist()
            own = () if log_probs is None else log_probs[row, start : last + 1].tolist()
            media = [medium for medium in self._media[row] if medium.start < start]
            calls.append(_Call(turn, role, ids[: last + 1], start, own, media))
        for other in self._cell("untrained", row) or ():
            ids = [*other["input"], *other["output"]]
            calls.append(
                _Call(other["turn"], other["role"], ids, len(other["input"]), trained=False, lost="lost" in other)
            )
        return calls

    def _cell(self, name: str, row: int) -> Any:
        return self._columns[name][row] if name in self._columns else None

    def _input_text(self, call: _Call, start: int) -> str:
        """From ``start``. A picture's run of placeholders is written once, with its length."""
        parts = []
        for medium in (medium for medium in call.media if medium.start >= start):
            parts.append(self._text(call.ids[start : medium.start]))
            for token, run in itertools.groupby(call.ids[medium.start : medium.stop]):
                parts.append(self._piece((token,)) + (f"[×{count}]" if (count := len(list(run))) > 1 else ""))
            start = medium.stop
        return "".join(parts) + self._piece(tuple(call.ids[start : call.start]))

    def _text(self, ids: Sequence[int]) -> str:
        text = self._tokenizer.decode([*self._letter, *ids], clean_up_tokenization_spaces=False)
        return text.removeprefix(self._letter_text)

    def _pieces(self, ids: Sequence[int]) -> list[str]:
        """A text for each token. A character of several tokens belongs to its last."""
        pieces, start = [], 0
        for stop in range(1, len(ids) + 1):
            text = self._piece(tuple(ids[start:stop]))
            if text.endswith("\ufffd") and stop < len(ids) and stop - start < 2 * _LONGEST_CHARACTER:
                text = ""
            else:
                start = stop
            pieces.append(text)
        return pieces


def cut(text: str, most: int) -> str:
    """The two ends of a long text."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most} characters left out] {text[-most // 2 :]}"


def _shared_lines(text: str, other: str) -> int:
    """How many characters the texts have in common at their start: whole lines, or all of ``text``."""
    if other.startswith(text):
        return len(text)
    pairs = zip(text.split("\n")[:-1], other.split("\n")[:-1], strict=False)
    return sum(len(line) + 1 for line, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

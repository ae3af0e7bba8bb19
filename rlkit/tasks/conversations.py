"""Stored conversations: rows of data in the forms that TRL takes, checked and put in one shape."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rlkit.chat import pictures_in, split_reasoning
from rlkit.chat.messages import has_pictures, standard
from rlkit.errors import InputError
from rlkit.tasks.layouts import is_conversation, trl_columns
from rlkit.tasks.messages import Message, Prompt, prompt_fault
from rlkit.tasks.row_pictures import placed
from rlkit.tasks.sources import Source
from rlkit.tasks.task import Task
from rlkit.tasks.tasks import Tasks

_WEIGHT_KEYS = ("weight", "train", "training", "loss")
"""With which OpenAI's format, Axolotl's and ms-swift's mark a reply as context only."""


@dataclass(frozen=True)
class Conversation:
    """A prompt and what follows it.

    Attributes:
        task: The draw, with the row's tools, system prompt and origin.
        prompt: Context alone: assistant messages in it are not trained on.
        completions: One, or the chosen and then the rejected one. A reply with a ``weight`` of 0 is not trained.
        raw: The prompt is the start of a text, and no message.
    """

    task: Task
    prompt: Prompt
    completions: tuple[Prompt, ...]
    raw: bool

    @property
    def kinds(self) -> set[tuple[Any, ...]]:
        """What its messages ask of a chat template."""
        messages = [m for part in (self.prompt, *self.completions) if not isinstance(part, str) for m in part]
        return {(type(self.prompt), self.raw, bool(self.task.tools), bool(pictures_in(messages)))} | {
            (before["role"], m["role"], min(len(m.get("tool_calls", ())), 2), _has_reasoning(m))
            for before, m in zip([{"role": None}, *messages], messages, strict=False)
        }


class Conversations:
    """Draws conversations from rows of data, and starts again when they run out. A file's rows are checked at once.

    Args:
        source: Whatever ``read_rows`` reads. A row has ``messages``, or ``prompt`` and ``completion``; and perhaps
            ``tools``.
        pairs: A row has ``chosen`` and ``rejected`` instead. Without ``prompt``, that is the start that they share.
        columns: New names for columns, as ``{"old": "new"}``.
        options: For ``Tasks``: ``prompt_column``, ``split``, ``shuffle`` and ``seed``.

    Attributes:
        examples: For each kind of message in a file, the first conversation that has one, with blank pictures.
    """

    def __init__(
        self, source: Source, *, pairs: bool = False, columns: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        self.pairs = pairs
        self._tasks = Tasks(source, prompt_optional=True, columns=columns, **options)
        self.size = self._tasks.size
        self.examples: list[Conversation] = []
        seen: set[tuple[Any, ...]] = set()
        for conversation in map(self._read, self._tasks.outlines()):
            if new := conversation.kinds - seen:
                self.examples.append(conversation)
                seen |= new
            if self.size is None:
                break

    def __iter__(self) -> Iterator[Conversation]:
        """One pass in the data's own order. The position of ``draw`` stays where it is."""
        return map(self._read, self._tasks)

    def draw(self) -> Conversation:
        return self._read(self._tasks.draw())

    def state_dict(self) -> dict[str, Any]:
        return self._tasks.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tasks.load_state_dict(state)

    def _read(self, task: Task) -> Conversation:
        try:
            row = trl_columns(task.row)
            for name in row.keys() & {"messages", "chosen", "rejected"}:
                needs = is_conversation(whole := row[name]) and (task.pictures or has_pictures(whole))
                if needs and not prompt_fault(whole) and whole[0]["role"] != "assistant":
                    row[name] = placed(whole, task.pictures)
            prompt, completions = (_pair if self.pairs else _single)(task.prompt, row)
            if task.pictures and isinstance(prompt, str):
                raise InputError('the row has pictures, and no message to show them in. Add a "prompt".')
            if not prompt:
                raise InputError('"chosen" and "rejected" do not start alike, so they have no prompt. Add a "prompt".')
            for completion in completions:
                if not isinstance(completion, str) and not any(map(is_trained, completion)):
                    raise InputError("every reply has a weight of 0, so none is trained. Mend or remove the row.")
            raw = isinstance(prompt, str) and not task.prompt
            prompt = prompt if isinstance(prompt, str) else [standard(message) for message in prompt]
            return Conversation(task, prompt, completions, raw)
        except InputError as error:
            raise InputError(f"{task.origin}: {error}") from None


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def _has_reasoning(message: Message) -> bool:
    return isinstance(message["content"], str) and bool(split_reasoning(message)[0])


def _single(prompt: Prompt | None, row: dict[str, Any]) -> tuple[Prompt, tuple[Prompt, ...]]:
    if prompt and "completion" in row:
        return prompt, (_completion(row, "completion"),)
    if "messages" not in row:
        raise _missing('"messages", or "prompt" and "completion"', prompt, row)
    messages = _checked(row, "messages")
    roles = [] if isinstance(messages, str) else [message["role"] for message in messages]
    if "assistant" not in roles[1:]:
        raise InputError('"messages" must be a list with an assistant message after the first. Mend or remove the row.')
    start = roles.index("assistant", 1)
    return messages[:start], (messages[start:],)


def _pair(prompt: Prompt | None, row: dict[str, Any]) -> tuple[Prompt, tuple[Prompt, ...]]:
    if not {"chosen", "rejected"} <= row.keys():
        raise _missing('"chosen" and "rejected"', prompt, row)
    chosen, rejected = _checked(row, "chosen"), _checked(row, "rejected")
    if type(chosen) is not type(rejected):
        raise InputError('"chosen" and "rejected" must both be text, or both be messages. Mend or remove the row.')
    # Many datasets have a prompt column beside two whole conversations.
    if prompt and (isinstance(chosen, str) or chosen[0]["role"] == "assistant"):
        return prompt, (_completion(row, "chosen"), _completion(row, "rejected"))
    if isinstance(chosen, str):
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        # Back to where a word starts, since a token does not end in the middle of one.
        start = max(shared.rfind(" "), shared.rfind("\n") + 1, 0) or len(shared)
        return chosen[:start], (chosen[start:], rejected[start:])
    starts = [
        i
        for i in range(1, min(len(chosen), len(rejected)))
        if chosen[i]["role"] == rejected[i]["role"] == "assistant" and chosen[:i] == rejected[:i]
    ]
    if not starts:
        raise InputError('"chosen" and "rejected" do not answer the same messages. Mend the row, or add a "prompt".')
    return chosen[: starts[-1]], (chosen[starts[-1] :], rejected[starts[-1] :])


def _completion(row: dict[str, Any], name: str) -> Prompt:
    value = _checked(row, name)
    if not isinstance(value, str) and value[0]["role"] != "assistant":
        raise InputError(f'"{name}" must start with an assistant message. Move what comes before it to "prompt".')
    return value


def _checked(row: dict[str, Any], name: str) -> Any:
    value = row[name]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if fault := prompt_fault(value):
        raise InputError(f'"{name}" {fault}. Mend or remove the row.')
    return value if isinstance(value, str) else [_message(message, name) for message in value]


def _message(message: Message, name: str) -> Message:
    message = standard(message)
    weights = [message.pop(key) for key in _WEIGHT_KEYS if key in message]
    if message["role"] != "assistant":
        return message
    if any(weight not in (0, 1) for weight in weights):
        raise InputError(f'a reply in "{name}" has the weight {weights[0]!r:.20}. It must be 0 or 1.')
    return message if all(weights) else message | {"weight": 0}


def _missing(wanted: str, prompt: Prompt | None, row: dict[str, Any]) -> InputError:
    found = ", ".join([*(["prompt"] if prompt else []), *row][:30]) or "none"
    return InputError(f"the row needs {wanted} (found: {found}). Rename columns with --columns '{{old: new}}'.")

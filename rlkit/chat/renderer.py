"""Messages to token ids, and sampled ids to a message."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlkit.chat import picture_marks
from rlkit.chat.check import check_calls, check_replies, same_message
from rlkit.chat.messages import CALL_SHAPE, Message, Tools, as_messages, standard, with_pictures
from rlkit.chat.processor import Processor
from rlkit.chat.reader import Reader
from rlkit.chat.reasoning import CLOSE, OPEN, inline_reasoning, split_reasoning
from rlkit.chat.template import HERMES, NAME, Template, assistant
from rlkit.chat.turns import TurnFormat
from rlkit.errors import InputError
from rlkit.model_input import Media, ModelInput

_CONTEXT = 64
"""Characters that are enough to show how a text is tokenised after them."""


@dataclass(frozen=True)
class Context:
    """A conversation up to where the model writes. Callers share it: copy what you would change.

    Attributes:
        ids: What the model reads.
        messages: The conversation, in the standard form.
        tools: The schemas of its tools.
        text: The template's text, with a mark for each picture. ``ids`` keep the spelling in which turns were sampled.
        opened: ``<think>``, if the model starts inside its reasoning.
        plain: Whether it is text with no template.
        extends: Whether ``ids`` start with those of the context before, and of the turn that was sampled in it.
        media: Its pictures.
    """

    ids: list[int]
    messages: list[Message]
    tools: Tools | None
    text: str
    opened: str
    plain: bool
    extends: bool = False
    media: tuple[Media, ...] = ()

    @property
    def input(self) -> ModelInput:
        """``ids`` and ``media``, as the model's input."""
        return ModelInput(self.ids, self.media)


class Renderer:
    """Applies a model's chat template, and parses its replies. It is stateless, apart from caches.

    The first time that it is given messages, and tools, it writes and reads back a probe of that kind. It raises
    ``InputError`` if that is lost, and for any message that the template cannot show.

    Args:
        tokenizer: Its own chat template is used. For images, pass the processor instead.
        raw: Give the model a string prompt as it is, and not as a user message.
        template_kwargs: For the template, such as ``enable_thinking``.
    """

    def __init__(self, tokenizer: Any, raw: bool = False, template_kwargs: Mapping[str, Any] | None = None) -> None:
        if tokenizer is None:
            raise InputError("Collecting needs a tokenizer. Pass one to Policy.")
        self.processor = processor = Processor.given_as(tokenizer)
        self.tokenizer, self.raw = processor.tokenizer if processor else tokenizer, raw
        self.template = Template(self.tokenizer, template_kwargs, processor.token if processor else "")
        self.turns = TurnFormat(self.template)
        self.reader = Reader(self.turns)
        self._checked: set[Any] = set()
        # A group's episodes start with the same prompt.
        self._latest: tuple[str, Context] | None = None
        self.encode = functools.lru_cache(16)(self._encode)
        self._decode = functools.lru_cache(1)(lambda ids: self.reader.decode(list(ids)))
        self._control = sorted({*self.reader.hidden.values(), *self.turns.between} - {OPEN, CLOSE})

    def render(
        self, prompt: str | Sequence[Message], tools: Tools | None = None, system_prompt: str | None = None
    ) -> Context:
        """The context in which the model answers ``prompt``, or continues its last message if that is the
        assistant's."""
        prompt = with_pictures(prompt)
        key, latest = repr((prompt, tools, system_prompt)), self._latest
        if latest is None or latest[0] != key:
            plain = isinstance(prompt, str) and (self.raw or not self.tokenizer.chat_template)
            messages = [standard(message) for message in as_messages(prompt, system_prompt)]
            if plain and tools:
                raise InputError("Tools need a chat template, and prompts that are not raw.")
            if plain:
                text = "\n\n".join(message["content"] for message in messages)
                opened = self.turns.marks.opened_by(text)
            else:
                self._check(check_replies, *[check_calls] * bool(tools))
                text, opened = self._prompt(messages, tools)
            latest = self._latest = key, self._context(text, messages, tools or None, opened, plain, plain)
        return latest[1]

    def parse(self, context: Context, ids: Sequence[int]) -> Message:
        """The assistant's message for the ``ids`` that were sampled in ``context``. Never raises.

        Its ``content`` has any reasoning as ``<think>...</think>``, left open if truncated. Where the context has
        tools, it may have ``tool_calls``, or under ``MALFORMED`` the reason why a call could not be read.
        """
        return self.reader.read(ids, context.opened, context.tools, context.ids)

    def extend(self, context: Context, ids: Sequence[int], reply: Message, messages: Sequence[Message]) -> Context:
        """The context after a turn and the ``messages`` that answer it.

        Where the template only appends, the sampled ``ids`` are kept, and the result says that it ``extends``. Where
        it rewrites what the model read or wrote (it drops reasoning, say), the whole conversation is tokenised anew.

        Args:
            context: In which the turn was sampled.
            ids: The turn, with its end token if it has one.
            reply: The turn as a message: what ``parse`` gave, or ``write`` was given.
            messages: What the model reads next. Special tokens in them are escaped, so that they cannot forge a turn.
        """
        new = [standard(message) for message in messages]
        new = [m if m["role"] == "assistant" else self.defused(m) for m in new]
        reply = standard(reply)
        if "tool_calls" in reply and not self.template.shows_calls:
            reply["sampled_text"] = self.sampled_text(context, ids)
        history = [*self._with_reply(context, reply), *new]
        before = context.text + self._decode(tuple(ids))
        if context.plain:
            text = before + "".join(message["content"] for message in self._marked(new))
            opened = self.turns.marks.opened_by(text)
        else:
            text, opened = self._prompt(history, context.tools)
        start = len(before) if text.startswith(before) else self._end_of_same_turn(context, ids, text)
        if start is None:
            return self._context(text, history, context.tools, opened, context.plain)
        kept, more = [*context.ids, *ids], self.encode_after(before, text[start:])
        media = context.media + self._media(more, text[start:], len(kept))
        return Context(kept + more, history, context.tools, text, opened, context.plain, True, media)

    def write(self, context: Context, reply: Message) -> list[int]:
        """The ids that the model would have to sample in ``context`` to give ``reply``, with the end token."""
        reply = standard(reply)
        if context.plain:
            end = self.tokenizer.eos_token or ""
            return self.encode_after(context.text, inline_reasoning(reply).removesuffix(end) + end)
        if calls := reply.get("tool_calls"):
            if not (context.tools or self.template.shows_calls):
                name = calls[0]["function"]["name"]
                raise InputError(f'the chat template does not show the call of {name}. Is "tools" missing?')
            self._check(check_calls)
        return self.encode_after(context.text, self._as_template(context, reply) or self._composed(context, reply))

    def sampled_text(self, context: Context, ids: Sequence[int]) -> str:
        """A turn's raw text, with its special tokens but without its EOS token."""
        end = self.reader.hidden.get(ids[-1], "") if ids else ""
        return self.turns.marks.reopened(context.opened) + self._decode(tuple(ids)).removesuffix(end)

    def text(self, messages: Sequence[Message], tools: Tools | None = None) -> str:
        """The template's text of a finished conversation, as a reward model reads it."""
        return self._text([standard(message) for message in messages], tools)

    def input(self, text: str, add_special_tokens: bool = False) -> ModelInput:
        """A whole text, such as ``text`` gives, as the model's input."""
        # Unlike a tokenizer, a processor adds the BOS token that a template leaves out.
        bos = self.processor and self.tokenizer.bos_token
        ids = self.encode(text, add_special_tokens or bool(bos and not text.startswith(bos)))
        return ModelInput(ids, self._media(ids, text))

    def closes_reasoning(self, context: Context) -> bool:
        """Whether the template starts the turn after an empty thought, as it does when thinking is switched off."""
        marks = self.turns.marks  # Where the answer has a header, so has every turn, and reasoning closes with it.
        return not marks.answer and context.text.rstrip().endswith(marks.close.strip())

    def encode_after(self, context: str, text: str) -> list[int]:
        """Tokenised in context where it can be: on its own, some tokenizers would put a space before it."""
        ends = tuple(self.turns.ends)
        if text.startswith(ends):  # No token spans an added one.
            return self.encode(text)
        context = next((end for end in ends if context.endswith(end)), context[-_CONTEXT:])
        head, whole = self.encode(context), self.encode(context + text)
        return whole[len(head) :] if whole[: len(head)] == head else self.encode(text)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if processor := self.processor:
            text = "".join(
                _broken_up(piece, processor.reserved) if isinstance(piece, str) else processor.expansion(piece).text
                for piece in picture_marks.pieces(text)
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _context(
        self, text: str, messages: list[Message], tools: Tools | None, opened: str, plain: bool, special: bool = False
    ) -> Context:
        read = self.input(text, special)
        return Context(read.ids, messages, tools, text, opened, plain, media=read.media)  # type: ignore[arg-type]

    def _media(self, ids: Sequence[int], text: str, offset: int = 0) -> tuple[Media, ...]:
        return self.processor.media(ids, picture_marks.pictures(text), offset) if self.processor else ()

    def _marked(self, messages: list[Message]) -> list[Message]:
        if not self.processor and not all(isinstance(message["content"], str) for message in messages):
            raise InputError(
                "A message has a picture, but the model takes only text, or was given a tokenizer and not its "
                "processor. Use a vision-language model, or leave the pictures out: a column named image or images "
                "is shown to the model unless you rename it, as with --columns '{image: unused}'."
            )
        return list(map(picture_marks.marked, messages))

    def _check(self, *checks: Any) -> None:
        for check in checks:
            if check not in self._checked:
                self._checked.add(check)  # First, since a check renders too.
                try:
                    check(self)
                except InputError:
                    self._checked.remove(check)
                    raise

    def _text(self, messages: list[Message], tools: Tools | None, **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("The model has no chat template, so its prompts must be strings, not lists of messages.")
        messages = self._marked(messages)
        if tools and not self.template.shows_tools:
            messages = self._described(messages, tools)
        return self.template.render(messages, tools, **options)

    def _prompt(self, messages: list[Message], tools: Tools | None) -> tuple[str, str]:
        """The text up to where the model writes, and the opening of the reasoning that it is then in."""
        marks, last = self.turns.marks, messages[-1]
        if last["role"] != "assistant":
            text = self._text(messages, tools, add_generation_prompt=True)
            return text, marks.opened_by(text)
        if split_reasoning(last)[0] is None:
            return self._text(messages, tools, continue_final_message=True), ""
        # Templates close, move or drop the reasoning of a message, so this one is written as it would be sampled.
        text, opened = self._prompt(messages[:-1], tools)
        begun = inline_reasoning(last)
        if "reasoning_content" in last and not last["content"]:
            begun = begun.removesuffix(CLOSE)
        return text + self._native(begun, opened), "" if CLOSE in begun else OPEN

    def _native(self, content: str, opened: str) -> str:
        """``content`` in the model's marks, less the opening that the context has."""
        marks = self.turns.marks
        if not opened:
            return marks.write(content)
        if not (content := content.lstrip()).startswith(OPEN):  # Or an answer would be learnt as reasoning.
            content = OPEN + (content if CLOSE in content else CLOSE + content)
        return marks.write(content).removeprefix(marks.open).lstrip()

    def _with_reply(self, context: Context, reply: Message) -> list[Message]:
        *earlier, last = context.messages
        if last["role"] != "assistant":
            return [*context.messages, reply]
        begun, rest = inline_reasoning(last), inline_reasoning(reply)
        if context.opened:
            begun, rest = begun.removesuffix(CLOSE), rest.removeprefix(OPEN)
        kept = {key: value for key, value in reply.items() if key not in ("reasoning_content", "sampled_text")}
        return [*earlier, kept | {"content": begun + rest}]

    def _end_of_same_turn(self, context: Context, ids: Sequence[int], text: str) -> int | None:
        """Where the turn ends in ``text``, if the template has only spelt it in another way, as with a call's JSON."""
        start = len(context.text)
        ends = [(at, end) for end in self.turns.ends if (at := text.find(end, start)) >= 0]
        if not (ends and ids and text.startswith(context.text)):
            return None
        at, end = min(ends)
        shown = self.encode_after(context.text, text[start : at + len(end)])
        if not same_message(self.parse(context, shown), self.parse(context, ids)):
            return None
        if ids[-1] not in self.reader.hidden:  # It was cut off, so the template's end token is still to come.
            return at
        return at + len(end) if ids[-1] == shown[-1] else None

    def _as_template(self, context: Context, reply: Message) -> str | None:
        """The template's own text of the turn, unless that loses some of it or does not follow the context."""
        thought, answer = split_reasoning(reply)
        if context.messages[-1]["role"] == "assistant":
            return None
        if thought and thought.strip() and self.closes_reasoning(context):
            raise InputError(
                "the reply has reasoning, but the chat template switches that off. Switch it on, as with "
                "--chat_template_kwargs '{enable_thinking: true}', or remove the reasoning."
            )
        whole = self._text([*context.messages, reply], context.tools)
        if not whole.startswith(context.text):
            return None
        text = self.turns.ended(whole[len(context.text) :], "tool_calls" in reply)
        names = [call["function"]["name"] for call in reply.get("tool_calls", ())]
        parts = [thought or "", answer, *names, self.turns.marks.close if context.opened or thought else ""]
        squeezed = "".join(text.split())
        return text if all("".join(part.split()) in squeezed for part in parts) else None

    def _composed(self, context: Context, reply: Message) -> str:
        content, calls, marks = inline_reasoning(reply), reply.get("tool_calls"), self.turns.marks
        if context.messages[-1]["role"] == "assistant":  # The prompt has begun the reply.
            text = marks.write(OPEN + content).removeprefix(marks.open) if context.opened else content
        elif self.closes_reasoning(context):
            text = split_reasoning(reply)[1]
        else:
            text = self._native(content, context.opened)
        if not calls:
            return text + self.turns.closing
        return text.removesuffix(marks.answer) + "\n" * bool(split_reasoning(reply)[1]) + self.turns.calls(calls)

    def _described(self, messages: list[Message], tools: Tools) -> list[Message]:
        """For a template that ignores tools, they go in the system prompt."""
        example = CALL_SHAPE.join(HERMES)
        if self.template.shows_calls:
            example = self.turns.calls(assistant("", {"argument": "value"})["tool_calls"]).replace(NAME, "tool_name")
            example = example.removesuffix(self.turns.closing)
        schemas = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        text = f"Tools:\n{schemas}\nTo call one, write {example}"
        if messages[0]["role"] in ("system", "developer"):
            return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
        return [{"role": "system", "content": text}, *messages]

    def defused(self, value: Any) -> Any:
        """A copy of messages, schemas or text, with special tokens escaped so that they cannot forge a turn."""
        if isinstance(value, dict):
            return {self.defused(key): self.defused(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.defused, value))
        return _broken_up(value, self._control) if isinstance(value, str) else value


def _broken_up(text: str, tokens: Sequence[str]) -> str:
    """With a zero-width space in each of ``tokens``, which are then read as text."""
    for token in tokens:
        if token in text:
            text = text.replace(token, f"{token[:1]}\u200b{token[1:]}")
    return text

"""A chat template, and the changes that messages need before it shows them. Probes find out which those are."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rlkit.chat.messages import REASONING_KEYS, Message, Tools
from rlkit.chat.picture_marks import has_marks, render_marked
from rlkit.chat.reasoning import CLOSE, OPEN, split_reasoning
from rlkit.errors import InputError

QUESTION, ANSWER, THOUGHT, RESULT, NAME = "zqQuestion", "zqAnswer", "zqThought", "zqResult", "zqName"
"""Texts for probes, which no template has or changes."""
USER = {"role": "user", "content": QUESTION}
HERMES = "<tool_call>", "</tool_call>"


def assistant(content: str = "", *arguments: dict[str, Any], **fields: Any) -> Message:
    """A probe, with a call of ``NAME`` for each of ``arguments``."""
    calls = [
        {"id": f"probe{i:04}", "type": "function", "function": {"name": NAME, "arguments": each}}
        for i, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, **fields} | ({"tool_calls": calls} if calls else {})


def result(number: int = 0) -> Message:
    return {"role": "tool", "name": NAME, "tool_call_id": f"probe{number:04}", "content": RESULT}


def schema(**types: str) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": parameters}}


PROBE_TOOLS = [schema(key="string")]


class Template:
    """``apply_chat_template`` for messages in the standard form.

    Args:
        tokenizer: Has the template.
        options: For the template, such as ``enable_thinking``.
        image_token: What it writes for a picture. Messages and the text have marks for those.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None, image_token: str = "") -> None:
        self.tokenizer, self.options, self.image_token = tokenizer, dict(options or {}), image_token
        self._needs_parts = self._needs_json = False
        if not self._shows(QUESTION, [USER]):
            self._needs_parts = True
            self._needs_parts = self._shows(QUESTION, [USER])
        self._has_role = functools.cache(lambda role: self._shows(RESULT, [{"role": role, "content": RESULT}, USER]))
        self._known_orders: set[tuple[Any, ...]] = set()

    def render(self, messages: Sequence[Message], tools: Tools | None = None, **options: Any) -> str:
        """The text of a conversation, in which every message shows. Raises ``InputError`` otherwise."""
        shown = self._with_roles([self._with_text(m) for m in self._with_calls(messages)])
        tools = tools if tools and self.shows_tools else None
        try:
            if self.image_token and any(map(has_marks, shown)):
                text = render_marked(functools.partial(self._apply, **options), shown, tools, self.image_token)
            else:
                text = self._apply(shown, tools, **options)
        except Exception as error:  # A template raises whatever its expressions do.
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(f"The model's chat template refuses these messages ({roles}): {error}") from error
        self._check_shown(shown, bool(tools))
        return text

    def probe(self, messages: Sequence[Message], tools: Tools | None = None, **options: Any) -> str:
        """The text of messages as they are, or nothing if the template refuses them."""
        try:
            return self._apply(messages, tools, **options)
        except Exception:
            return ""

    @functools.cached_property
    def shows_tools(self) -> bool:
        return NAME in self.probe([USER], PROBE_TOOLS)

    @functools.cached_property
    def shows_calls(self) -> bool:
        for self._needs_json in (False, True):
            if ANSWER in self.probe([USER, assistant("", {"key": ANSWER})], PROBE_TOOLS):
                return True
        return False

    @functools.cached_property
    def shows_parallel_calls(self) -> bool:
        both = [USER, assistant("", {}, {"key": ANSWER}), result(0), result(1)]
        return not self.shows_calls or self._shows(ANSWER, both, PROBE_TOOLS)

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """The field of a message from which the template takes reasoning."""
        return next(
            (k for k in REASONING_KEYS if self._shows(THOUGHT, [USER, assistant(ANSWER, **{k: THOUGHT})])), None
        )

    @functools.cached_property
    def unwritten_marks(self) -> tuple[str, str] | None:
        """The marks of reasoning that a model has, although its template may never write them."""
        known = [("<|channel>thought\n", "<channel|>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")]
        source, added = str(self.tokenizer.chat_template), self.tokenizer.get_added_vocab()
        return next((pair for pair in known if CLOSE not in source and (pair[1] in source or pair[1] in added)), None)

    def one_call_a_turn(self, messages: Sequence[Message]) -> list[Message]:
        """Where the template takes one call at a time, parallel calls become turns, each before its own result."""
        if all(len(m.get("tool_calls", ())) < 2 for m in messages) or self.shows_parallel_calls:
            return list(messages)
        turns: list[Message] = []
        rest = self.with_ids(messages)
        while rest:
            message = rest.pop(0)
            if len(calls := message.get("tool_calls", ())) < 2:
                turns.append(message)
                continue
            results, rest = {m.get("tool_call_id"): m for m in rest[: len(calls)]}, rest[len(calls) :]
            for call in calls:
                if call["id"] not in results:
                    raise InputError("The model's chat template takes one tool call at a time, then its result.")
                turns += [message | {"tool_calls": [call]}, results[call["id"]]]
                message = {key: message[key] for key in message.keys() - {"reasoning_content"}} | {"content": ""}
        return turns

    def with_ids(self, messages: Sequence[Message]) -> list[Message]:
        """Copies in which each call has an id, and each result the id and the name of its call."""
        copies, waiting = [dict(message) for message in messages], []
        for i, message in enumerate(copies):
            if "tool_calls" in message:
                calls = message["tool_calls"]
                message["tool_calls"] = [c | {"id": self._id(c.get("id"), f"{i}.{j}")} for j, c in enumerate(calls)]
                waiting = list(zip(calls, message["tool_calls"], strict=True))
            elif message["role"] == "tool" and waiting:
                at = next((j for j, (c, _) in enumerate(waiting) if c.get("id") == message.get("tool_call_id")), 0)
                call = waiting.pop(at)[1]
                message |= {"tool_call_id": call["id"], "name": message.get("name", call["function"]["name"])}
        return copies

    def _apply(self, messages: Sequence[Message], tools: Tools | None, **options: Any) -> str:
        shown = [dict(message) for message in messages]
        for message in shown:
            if self._needs_parts and isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            if self._needs_json and "tool_calls" in message:
                message["tool_calls"] = [
                    call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
                    for call in message["tool_calls"]
                ]
        options = self.options | options | ({"tools": list(tools)} if tools else {})
        return self.tokenizer.apply_chat_template(shown, tokenize=False, **options)

    def _shows(self, text: str, messages: Sequence[Message], tools: Tools | None = None) -> bool:
        """Not as Python's text for a list of parts."""
        rendered = self.probe(messages, tools)
        return text in rendered and f"'text': '{text}" not in rendered

    def _check_shown(self, messages: list[Message], has_tools: bool) -> None:
        """Many templates skip a role without a word, some only in some places. Each order of roles is probed once."""
        kinds = [(message["role"], len(message.get("tool_calls", ()))) for message in messages]
        orders = {(has_tools, *three) for three in zip([None, *kinds], kinds, [*kinds[1:], None], strict=False)}
        if orders <= self._known_orders:
            return
        probes = [
            assistant("" if calls else f"{RESULT}{i}x", *[{}] * calls) | {"role": role}
            for i, (role, calls) in enumerate(kinds)
        ]
        text = self.probe(self.with_ids(probes), PROBE_TOOLS if has_tools else None)
        for number, probe in enumerate(probes, 1):
            if text and probe["content"] not in text:
                raise InputError(
                    f'The model\'s chat template does not show message {number}, whose role is "{probe["role"]}". '
                    "Give it a role that the template knows."
                )
        self._known_orders |= orders

    def _with_roles(self, messages: list[Message]) -> list[Message]:
        """A developer message becomes a system message, and that the start of a user's, where the template needs it."""
        if any(m["role"] == "developer" for m in messages) and not self._has_role("developer"):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        roles = [message["role"] for message in messages]
        if roles[:2] != ["system", "user"]:
            return messages
        if not self._has_role("system"):
            at = 1
        elif roles[-1] != "user" and not self._keeps_system:
            at = max(i for i, role in enumerate(roles) if role == "user")
        else:
            return messages
        joined = messages[at] | {"content": f"{messages[0]['content']}\n\n{messages[at]['content']}"}
        return [*messages[1:at], joined, *messages[at + 1 :]]

    @functools.cached_property
    def _keeps_system(self) -> bool:
        """Some of Mistral's show it in the last user message, and only while nothing follows that."""
        return self._shows(RESULT, [{"role": "system", "content": RESULT}, USER, assistant(ANSWER)])

    def _with_text(self, message: Message) -> Message:
        """An assistant's reasoning and answer, each where the template looks for it."""
        if message["role"] != "assistant":
            return message
        thought, answer = split_reasoning(message)
        if "tool_calls" in message and answer.strip() and self._text_beside_calls != "shown":
            if self._text_beside_calls == "reasoning":
                thought = "\n".join(filter(None, [thought, answer]))
            answer = ""
        elif thought is None or ("reasoning_content" not in message and self._takes_inline_reasoning):
            thought, answer = None, message["content"]
        shown = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": answer}
        if not answer.strip() and "tool_calls" not in message and self._needs_text:
            shown["content"] = "\u200b"
        return shown if thought is None else shown | {self.reasoning_key or "reasoning_content": thought}

    @functools.cached_property
    def _takes_inline_reasoning(self) -> bool:
        if not self.reasoning_key:
            return not self.unwritten_marks
        inline = self.probe([USER, assistant(f"{OPEN}{THOUGHT}{CLOSE}{ANSWER}")])
        apart = self.probe([USER, assistant(ANSWER, **{self.reasoning_key: THOUGHT})])
        return "".join(inline.split()) == "".join(apart.split())

    @functools.cached_property
    def _needs_text(self) -> bool:
        return not self.probe([USER, assistant(""), USER])

    @functools.cached_property
    def _text_beside_calls(self) -> str:
        """gpt-oss has only reasoning there. Gemma 4 would show the text after the results, and end the model's turn."""
        message = assistant(ANSWER, {}, **{self.reasoning_key or "reasoning_content": THOUGHT})
        text = self.probe([USER, message, result()], PROBE_TOOLS)
        return "reasoning" if not text else "dropped" if ANSWER in text.partition(RESULT)[2] else "shown"

    def _with_calls(self, messages: Sequence[Message]) -> list[Message]:
        """Calls and results that the template cannot show become text."""
        if not any(m["role"] == "tool" or "tool_calls" in m for m in messages):
            return list(messages)
        shown: list[Message] = []
        after_calls = in_results = False
        for message in self.with_ids(self.one_call_a_turn(messages)):
            as_text = message["role"] == "tool" and not (after_calls or self._shows_any_result)
            if as_text:
                # Results share one user turn, because many templates insist that roles alternate.
                earlier = shown.pop()["content"] + "\n" if in_results else ""
                content = f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"
                message = {"role": "user", "content": content}
            elif message["role"] != "tool":
                if "tool_calls" in message and not self.shows_calls:
                    text = "\n".join(filter(None, [message["content"], hermes(message.pop("tool_calls"))]))
                    message["content"] = message.get("sampled_text", text)
                after_calls = "tool_calls" in message
            in_results = as_text
            shown.append(message)
        return shown

    @functools.cached_property
    def _shows_any_result(self) -> bool:
        unasked = [USER, assistant(ANSWER), {"role": "tool", "name": NAME, "content": RESULT}]
        return self.shows_tools and self._shows(RESULT, unasked, PROBE_TOOLS)

    def _id(self, given: str | None, place: str) -> str:
        """Mistral's templates insist on nine characters."""
        if given and (len(given) == 9 or self._takes_any_id):
            return given
        return hashlib.sha256((given or place).encode()).hexdigest()[:9]

    @functools.cached_property
    def _takes_any_id(self) -> bool:
        message = assistant("", {})
        message["tool_calls"][0]["id"] = "1"
        return not self.shows_calls or bool(self.probe([USER, message], PROBE_TOOLS))


def hermes(calls: Sequence[dict[str, Any]]) -> str:
    """Calls as text, for a template that has no format of its own."""
    return "\n".join(_json(call["function"]).join(HERMES) for call in calls)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

"""What the server asks of a wire format: a request's body, which also writes its own answer."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core

from rlkit.chat import split_reasoning
from rlkit.episodes.endpoint.chat import Chat, text_part
from rlkit.errors import InputError

if TYPE_CHECKING:
    from rlkit.episodes.agents.handle import Completion, Reply

Json = dict[str, Any]

SAMPLING = frozenset(
    """temperature top_p top_k min_p seed frequency_penalty presence_penalty repetition_penalty logit_bias
    reasoning reasoning_effort verbosity chat_template_kwargs""".split()  # noqa: SIM905
)
"""The run's own settings take the place of these."""
BOOKKEEPING = frozenset(
    """user metadata client_metadata store service_tier safety_identifier stream_options prediction
    prompt_cache_key prompt_cache_retention prompt_cache_options""".split()  # noqa: SIM905
)
"""For a provider's accounts and caches. They would not change a reply."""


@dataclass
class Failure(Exception):
    """An answer with an HTTP error.

    Attributes:
        code: OpenAI's name for it.
        context: The tokens of the prompt and the most that fit, if the prompt was too long.
    """

    status: int
    code: str
    message: str
    context: tuple[int, int] | None = None


class Text(pydantic.BaseModel):
    type: Literal["text"]
    text: str

    def standard(self) -> Json:
        return text_part(self.text)


class Body(pydantic.BaseModel, ABC):
    """A field that is neither declared nor in ``without_effect`` is refused, unless it is null, false or empty."""

    model_config = pydantic.ConfigDict(extra="allow")
    without_effect: ClassVar[frozenset[str]] = SAMPLING | BOOKKEEPING
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"

    model: str = ""
    stream: bool | None = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except pydantic.ValidationError as error:
            # Each member of a union has its own complaint. The deepest is from the one that was meant.
            fault = max(error.errors(include_url=False, include_input=False), key=lambda fault: len(fault["loc"]))
            place = ".".join(key for key in map(str, fault["loc"]) if key.isidentifier() or key.isdigit())
            raise InputError(f"{place or 'The body'}: {fault['msg']}"[:500]) from None
        for name, value in (body.model_extra or {}).items():
            if value and name not in cls.without_effect:
                raise InputError(f"The endpoint does not support the parameter {name!r:.80}. Leave it out.")
        return body

    @abstractmethod
    def chat(self, stored: Json) -> Chat:
        """What to ask the model. ``stored`` lasts for the episode, for a format in which the server keeps history."""

    @abstractmethod
    def answer(self, completion: Completion, stored: Json) -> Json:
        """The body of the response."""

    @abstractmethod
    def events(self, answer: Json) -> Iterator[bytes]:
        """The same response as a stream."""

    @classmethod
    def error(cls, failure: Failure) -> Json:
        """The body of an error, in OpenAI's form."""
        message, kind = failure.message, "invalid_request_error" if failure.status < 500 else "server_error"
        if failure.context:  # Frameworks look for these words, and then compact their history.
            tokens, limit = failure.context
            message = f"This model's maximum context length is {limit} tokens. You sent {tokens} or more."
        return {"error": {"message": message, "type": kind, "param": None, "code": failure.code}}

    @classmethod
    def error_event(cls, failure: Failure) -> bytes:
        """An error after the stream has begun."""
        return b"data: %b\n\n" % pydantic_core.to_json(cls.error(failure))


def event(kind: str, **fields: Any) -> bytes:
    """A server-sent event that has its type both as its name and in its data."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), pydantic_core.to_json({"type": kind, **fields}))


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def said(reply: Reply, parallel_calls: bool | None) -> tuple[str, str, list[Json]]:
    """A reply's reasoning, its answer, and the calls that the client takes."""
    thought, answer = split_reasoning(reply.message)
    calls = reply.message.get("tool_calls", [])
    return thought if thought and thought.strip() else "", answer, calls[:1] if parallel_calls is False else calls


def arguments_text(call: Json) -> str:
    return pydantic_core.to_json(call["function"]["arguments"]).decode()

"""What an agent holds of its episode. All of it may be used from any thread and any event loop."""

from __future__ import annotations

import asyncio
import copy
import os
import secrets
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlkit.chat import Message, Tools
from rlkit.errors import InputError
from rlkit.tasks import Prompt

if TYPE_CHECKING:
    from rlkit.episodes.agents.episode import AgentEpisode

_MODEL, _UNTRAINED = "policy", "untrained"


class EpisodeEnded(Exception):
    """The episode is over, and takes no more calls."""


@dataclass(frozen=True)
class Ask:
    """One request of an agent. Equal ones may be retries of each other."""

    messages: Prompt
    tools: Tools | None
    role: str
    trained: bool
    max_tokens: int | None
    stop: tuple[str, ...]
    n: int
    force: tuple[str, ...]

    def __post_init__(self) -> None:
        for name, value in (("n", self.n), ("max_tokens", 1 if self.max_tokens is None else self.max_tokens)):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a whole number above 0, not {value!r:.40}.")
        if not all(isinstance(string, str) and string for string in self.stop):
            raise InputError(f"stop must be a list of strings that are not empty, not {self.stop!r:.80}.")


@dataclass(frozen=True)
class Reply:
    """One sample.

    Attributes:
        message: The assistant's, with any reasoning inline, and with an id on each tool call.
        finish_reason: ``"stop"``, ``"length"`` or ``"tool_calls"``.
        stop: The stop string that ended it, if one did. The message ends before that.
        tokens: How many were sampled.
    """

    message: Message
    finish_reason: str
    stop: str | None
    tokens: int


@dataclass(frozen=True)
class Completion:
    """The answer to a request: ``n`` replies to a prompt of ``prompt_tokens``."""

    replies: list[Reply]
    prompt_tokens: int


class Exchange(Future[Completion]):
    """The answer to come. It counts as delivered unless it is cancelled or ``lost``."""

    _lost = False

    def lost(self) -> None:
        """The client went away without it. It is not trained, unless an equal request picks it up."""
        self._lost = True

    @property
    def is_lost(self) -> bool:
        return self._lost or self.cancelled()


class Endpoint:
    """An agent's connection to the policy, for one role in one episode.

    Attributes:
        api_key: Names the episode and the role, until the episode ends.
        role: Each role has its own reward and its own baseline.
        trained: Whether its calls are trained on.
    """

    def __init__(self, episode: AgentEpisode, role: str = "", trained: bool = True) -> None:
        self._episode, self.role, self.trained = episode, role, trained
        self.api_key = f"sk-rlkit-{secrets.token_hex(16)}"

    @property
    def url(self) -> str:
        """The server's root. The server starts when this is first read."""
        return self._episode.host.url()

    @property
    def base_url(self) -> str:
        """For an SDK's client."""
        return f"{self.url}/v1"

    @property
    def model(self) -> str:
        """``policy``, ``policy:ROLE`` or ``policy:ROLE:untrained``."""
        return ":".join([_MODEL, self.role, "" if self.trained else _UNTRAINED]).rstrip(":")

    @property
    def environ(self) -> dict[str, str]:
        """The environment variables that point a program's OpenAI or Anthropic client here."""
        direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
        return {
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], self.base_url),
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], self.api_key),
            **dict.fromkeys(["OPENAI_MODEL", "ANTHROPIC_MODEL"], self.model),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], direct),
            "ANTHROPIC_BASE_URL": self.url,
        }

    def as_role(self, role: str, trained: bool = True) -> Endpoint:
        """The endpoint of another party of this episode. Either its ``api_key`` or its ``model`` selects the role."""
        if not isinstance(role, str) or ":" in role or len(role) > 64:
            raise InputError(f"A role's name is up to 64 characters without a colon, not {role!r:.80}.")
        return self._episode.endpoint(role, trained)

    def for_model(self, model: object) -> Endpoint:
        """The endpoint that a request's model name selects. A name that is not of the form of ``model`` keeps this."""
        name, _, rest = str(model).partition(":")
        if name != _MODEL or not rest:
            return self
        role, _, mark = rest.partition(":")
        if mark not in ("", _UNTRAINED):
            raise InputError(f"The model is policy, policy:ROLE or policy:ROLE:untrained, not {model!r:.80}.")
        return self.as_role(role, self.trained and not mark)

    def chat(self, messages: Prompt, tools: Tools | None = None, **options: Any) -> Message:
        """The assistant's next message, without HTTP. The options are ``max_tokens``, ``stop`` and ``force``."""
        return self.submit(messages, tools, n=1, **options).result().replies[0].message

    async def achat(self, messages: Prompt, tools: Tools | None = None, **options: Any) -> Message:
        """``chat``, for an async agent."""
        return (await asyncio.wrap_future(self.submit(messages, tools, n=1, **options))).replies[0].message

    def submit(
        self,
        messages: Prompt,
        tools: Tools | None = None,
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        n: int = 1,
        force: Sequence[str] = (),
        retry: bool = False,
    ) -> Exchange:
        """Ask for ``n`` replies. The result may be ``LimitReached``, ``EpisodeEnded`` or ``InputError``.

        Args:
            messages: The whole conversation.
            tools: JSON schemas.
            max_tokens: For each reply. The run's limits apply too.
            stop: Strings that end a reply.
            n: Each counts towards ``max_turns``.
            force: Names of tools, one of which each reply must call.
            retry: The client has sent this before, and is to get the same replies.
        """
        strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
        messages, tools = copy.deepcopy((messages, tools or None))
        ask = Ask(messages, tools, self.role, self.trained, max_tokens, strings, n, tuple(force))
        return self._episode.submit(ask, retry)

    def count_tokens(self, messages: Prompt, tools: Tools | None = None) -> Future[int]:
        """The length of the prompt that the model would read. It is no call, and uses up no limit."""
        return self._episode.count_tokens(*copy.deepcopy((messages, tools)))

    def run(
        self,
        args: Sequence[str | os.PathLike[str]],
        input: str = "",
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Run a program with ``environ`` and ``env`` added to the environment, and wait for it.

        It is killed with its children when the episode ends. The result has the last 1 MB of each output.
        """
        return self._episode.processes.run(args, input, cwd, {**os.environ, **self.environ, **(env or {})})

"""The client that vLLM's and SGLang's servers share."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import queue
import shutil
import socket
import tempfile
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rlkit.background import run_async
from rlkit.distributed import ranks
from rlkit.engines.engine import Request
from rlkit.engines.external import weights
from rlkit.engines.external.connection import Connection, Dropped
from rlkit.engines.external.engine import Attempt, ExternalEngine, Tokens
from rlkit.engines.external.routing import Router
from rlkit.errors import InputError, RunError
from rlkit.model_input import ModelInput
from rlkit.models import Policy
from rlkit.models.export import is_untied

T = TypeVar("T")
Call = tuple[str, dict[str, Any]]
"""A path, and the body to post to it."""
_STEP_SECONDS = 0.02
_OTHER_TOKENS = (
    "gives a prompt with pictures other tokens than the learner does. Start it with the run's processor settings, "
    "in --mm-processor-kwargs. If it has them, the model wrote the image token before a picture: use --engine vllm."
)


@dataclass(frozen=True)
class Abilities:
    """How a server was started. ``lora_rank`` is 0 if it takes no adapters."""

    context_length: int
    float32: bool
    lora_rank: int


class ServerEngine(ExternalEngine):
    """Samples on servers that serve this engine alone: it overwrites their weights.

    Under ``torchrun``, the ranks may name the same servers. Each is then updated by the first rank that names it.

    Args:
        policy: The servers must have been started with its architecture.
        urls: One server, or several.
        weights_dir: Where updates are written: a folder that the servers see under the same path. By default the
            system's temporary folder, which serves on one machine.
        timeout: The seconds that a server with work to do may stay silent.
        retries: How often a failed call is repeated. The waits double from half a second, up to 8 s.
        send_adapter: Whether to send a LoRA adapter alone, to servers that take it. That is quicker than sending the
            merged model, but in bfloat16 a server rounds a small adapter's output away. By default, only in float32.

    Attributes:
        sends_adapter: Whether an update is the LoRA adapter alone.
        updated: The servers that this rank sends the weights to.
    """

    kind: str
    pause: Call
    resume: Call
    adapter_routes: str
    """What comes before ``/load_lora_adapter``."""
    stamp_route: str
    """Answers with the ``weight_version``."""

    def __init__(
        self,
        policy: Policy,
        urls: str | Sequence[str],
        *,
        weights_dir: str | os.PathLike[str] | None = None,
        timeout: float = 300.0,
        retries: int = 5,
        send_adapter: bool | None = None,
    ) -> None:
        urls = [urls] if isinstance(urls, str) else urls
        ranks.join()
        first = ranks.index() * len(urls) // ranks.count()  # Or each rank's first prompt would go to the same server.
        self.servers = [Connection(self.kind, url, timeout, retries) for url in (*urls[first:], *urls[:first])]
        if not urls or len({server.url for server in self.servers}) < len(urls):
            raise InputError(f"Give the URL of each {self.kind} server once, not {list(urls)}.")
        if not (timeout > 0 and retries >= 0):
            raise InputError(f"timeout must be above 0 and retries 0 or more, not {timeout} and {retries}.")
        if is_untied(policy.weights.view()):
            raise InputError(
                "The adapter makes the model's tied embeddings and head differ, which a server cannot follow. "
                "Use --engine local or vllm, or leave both out of --lora_target_modules."
            )
        named = ranks.gather({_identity(server) for server in self.servers})[: ranks.index()]
        self.updated = [server for server in self.servers if not any(_identity(server) in own for own in named)]
        try:
            self._temporary = tempfile.TemporaryDirectory(prefix="rlkit-weights-", dir=weights_dir)
        except OSError as error:
            raise InputError(f"Cannot write to the weights_dir {weights_dir}: {error}") from error
        self._folder = Path(self._temporary.name).absolute()
        try:
            abilities = self._on_each(self._inspect, self.servers)
            takes_adapter = (weights.adapter_rank(policy) or math.inf) <= min(a.lora_rank for a in abilities)
            if send_adapter and not takes_adapter:
                raise InputError(
                    "The adapter cannot be sent alone. That needs LoRA of one rank on linear layers below the head, "
                    "and servers started with --enable-lora and a --max-lora-rank that is as high."
                )
        except BaseException:
            self._release()
            raise
        float32 = all(a.float32 for a in abilities)
        super().__init__(policy, [server.name for server in self.servers], float32)
        self.context_length = min(filter(None, [self.context_length, *(a.context_length for a in abilities)]))
        self.sends_adapter = (takes_adapter and float32) if send_adapter is None else send_adapter
        self._adapter: str | None = None
        self._stamps: dict[Connection, str] = {}
        self._router = Router()
        self._inbox: queue.SimpleQueue[Tokens | tuple[Attempt, Exception]] = queue.SimpleQueue()

    def close(self) -> None:
        """The servers go on running."""
        super().close()
        for server in self.servers:
            server.timeout, server.retries = min(server.timeout, 5), 0
        with contextlib.suppress(RunError):
            self._unload_adapter()
        self._release()

    def _release(self) -> None:
        self._on_each(Connection.close, self.servers)
        self._temporary.cleanup()

    def _route(self, request: Request) -> int:
        if len(self.servers) == 1:
            return 0
        loads = [0] * len(self.servers)
        for attempt in (*self._waiting.values(), *self._running.values()):
            loads[attempt.place] += 1
        return self._router(request.input, loads)

    def _start(self, attempt: Attempt) -> None:
        if not any(other.handle and other.place == attempt.place for other in self._running.values()):
            self.servers[attempt.place].heard = time.monotonic()
        attempt.handle = run_async(self._stream(attempt))

    def _cancel(self, attempt: Attempt) -> None:
        if attempt.handle:
            attempt.handle.cancel()

    def _poll(self) -> Iterator[Tokens]:
        with contextlib.suppress(queue.Empty):
            yield from self._opened(self._inbox.get(timeout=_STEP_SECONDS))
        yield from self._unreported()
        for place, server in enumerate(self.servers):
            overdue = time.monotonic() - server.heard > server.timeout
            if overdue and any(
                attempt.place == place and not attempt.handle.done() for attempt in self._running.values()
            ):
                raise server.silent()

    def _unreported(self) -> Iterator[Tokens]:
        for _ in range(self._inbox.qsize()):
            yield from self._opened(self._inbox.get())

    def _opened(self, message: Tokens | tuple[Attempt, Exception]) -> Iterator[Tokens]:
        if len(message) == 4:
            yield message
        elif self._running.get(message[0].stream.request) is message[0]:
            raise message[1]

    async def _stream(self, attempt: Attempt) -> None:
        """Runs until it is cancelled or has all its tokens. After a failure it asks for the rest."""
        server, drawn, failures = self.servers[attempt.place], list(attempt.before), 0
        try:
            while len(drawn) < attempt.stream.request.max_tokens:
                start, (prompt, settings) = len(drawn), self._remainder(attempt.stream, drawn)
                try:
                    async with contextlib.aclosing(server.events(*self._completion(prompt, settings))) as events:
                        async for event in events:
                            if prompt.media and event.get("prompt_token_ids") not in (None, prompt.ids):
                                raise RunError(f"{server.name} {_OTHER_TOKENS}")
                            ids, log_probs = self._tokens(event, len(drawn) - start)
                            drawn += ids
                            self._inbox.put((attempt, ids, [math.nan if x is None else x for x in log_probs], ()))
                    new = drawn[start:]
                    if new and (new[-1] in settings["stop_token_ids"] or len(new) >= settings["max_tokens"]):
                        return
                    raise Dropped("it ended a request early")
                except Dropped as error:
                    failures = failures + 1 if len(drawn) == start else 1
                    await server.back_off(failures, error)
                    await self._check_stamp(server)
        except Exception as error:
            unforeseen = RunError(f"{server.name} gave an answer that rlkit cannot read: {error!r}")
            self._inbox.put((attempt, error if isinstance(error, RunError) else unforeseen))

    async def _check_stamp(self, server: Connection) -> None:
        if server in self._stamps and (await server.call(self.stamp_route))["weight_version"] != self._stamps[server]:
            raise RunError(
                f"{server.name} no longer holds this run's weights. It was restarted, or something else updates it: "
                "each run and Ray worker needs servers of its own."
            )

    def _send_weights(self) -> None:
        ranks.on_each(self._update)
        self._stamps = dict.fromkeys(self.servers, self.stamp)

    def _update(self) -> None:
        # An earlier run may have left its weights under the adapter.
        whole = self._adapter is None
        model = weights.model_weights(self.policy, merged=not self.sends_adapter) if whole else iter(())
        try:
            self._on_each(self._check_stamp, self.updated)
            if whole and self.updated:
                self._replace_model(model)
        finally:
            if ranks.count() > 1:  # Gathering a weight takes every rank, also one that has nothing to send, or failed.
                deque(model, maxlen=0)
        if self.sends_adapter:
            self._unload_adapter()
            folder = self._folder / self.stamp
            if self.updated:
                weights.write_adapter(self.policy, folder)
            self._post(f"{self.adapter_routes}/load_lora_adapter", {"lora_name": self.stamp, "lora_path": str(folder)})
            self._adapter = self.stamp
        self._post("/update_weight_version", {"new_version": self.stamp})

    def _replace_model(self, model: weights.Weights) -> None:
        try:
            self._post(*self.pause)
            self._send_model(model)
        except BaseException:
            self._post_in_haste(*self.resume)  # A server must not stay paused.
            raise
        self._post(*self.resume)

    def _send_model(self, model: weights.Weights) -> None:
        folder = self._folder / "model"
        try:
            weights.write_model(self.policy, model, folder)
            try:
                self._post(*self._reload(str(folder)))
            except RunError as error:
                raise RunError(f"{error}\nIt was to read {folder}. If it cannot, set --engine_weights_dir.") from error
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _unload_adapter(self) -> None:
        name, self._adapter = self._adapter, None
        if name is not None:
            self._post(f"{self.adapter_routes}/unload_lora_adapter", {"lora_name": name})
            # This one stays until the next update: a cancelled request can make the server read it once more.
            for older in set(self._folder.iterdir()) - {self._folder / name}:
                shutil.rmtree(older)

    def _post(self, path: str, body: dict[str, Any]) -> None:
        self._on_each(lambda server: server.call(path, body), self.updated)

    def _post_in_haste(self, path: str, body: dict[str, Any]) -> None:
        """After a failure: a server that is gone is not waited for again, and does not keep the others from it."""

        async def post(server: Connection) -> None:
            with contextlib.suppress(RunError, TimeoutError):
                await asyncio.wait_for(server.call(path, body, repeat=False), 5)

        self._on_each(post, self.updated)

    def _on_each(self, call: Callable[[Connection], Awaitable[T]], servers: Sequence[Connection]) -> list[T]:
        """On all of them at once."""
        futures = [run_async(call(server)) for server in servers]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    async def _inspect(self, server: Connection) -> Abilities:
        try:
            return await self._abilities(server)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{server.name} is not a {self.kind} that rlkit can use: {error}") from error

    @abstractmethod
    async def _abilities(self, server: Connection) -> Abilities: ...

    @abstractmethod
    def _completion(self, prompt: ModelInput, settings: dict[str, Any]) -> Call:
        """The call that streams these tokens, from the current adapter and with ``stamp`` as the cache's salt."""

    @abstractmethod
    def _tokens(self, event: Any, seen: int) -> tuple[list[int], list[float | None]]:
        """The new ids and log-probs in an event. ``seen`` came before it."""

    @abstractmethod
    def _reload(self, folder: str) -> Call: ...


def _identity(server: Connection) -> tuple[str, str]:
    """A loopback URL names another server on each machine."""
    return server.url, socket.gethostname() if server.address[0] in ("127.0.0.1", "localhost", "::1") else ""

"""One session on an OpenEnv server, over its WebSocket. It runs on rlkit's own event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from rlkit import background
from rlkit.errors import RunError

if TYPE_CHECKING:
    import aiohttp

_POLL = 0.05


class Refused(RunError):
    """The server's error for one message. The session goes on."""

    def __init__(self, error: dict[str, Any]) -> None:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.get("errors", ())]
        super().__init__("; ".join(faults) or error["message"])
        self.code = error["code"]


@dataclass
class _Queue:
    """The episodes of this process that wait for one server, and how many sessions it holds there."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    held: int = 0


@functools.cache
def _queue(url: str, process: int) -> _Queue:
    return _Queue()


class OpenEnvSession:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._stack = contextlib.AsyncExitStack()

    async def open(self) -> dict[str, Any]:
        """Wait for a place on the server, and return the JSON schema of its actions."""
        import aiohttp

        client = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=10), raise_for_status=True)
        await self._stack.enter_async_context(client)
        try:
            async with client.get(f"{self.url}/schema") as response:
                schema = (await response.json())["action"]
        except (aiohttp.ClientError, KeyError) as error:
            raise RunError(f"No OpenEnv server answers at {self.url}: {error}") from None
        queue = _queue(self.url, os.getpid())
        with background.off_the_clock():
            await queue.turn.acquire()
        try:
            while not await self._connect(client):
                # A server that others keep full counts as one that does not answer.
                with background.off_the_clock() if queue.held else contextlib.nullcontext():
                    await asyncio.sleep(_POLL)
        finally:
            queue.turn.release()
        queue.held += 1
        self._stack.callback(lambda: setattr(queue, "held", queue.held - 1))
        return schema

    async def call(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send a message, and return the data of its answer."""
        with contextlib.suppress(ConnectionError):  # The server may have said why it closed.
            message = {"type": kind} | ({} if data is None else {"data": data})
            await self._socket.send_str(to_json(message, fallback=str).decode())
        if (answer := await self._answers.get()) is None:
            raise ConnectionError(f"The OpenEnv server at {self.url} closed the session.")
        if answer["type"] == "error":
            raise Refused(answer["data"])
        return answer["data"]

    async def close(self) -> None:
        await self._stack.aclose()

    async def _connect(self, client: aiohttp.ClientSession) -> bool:
        """Whether the server had room. It accepts every socket, and says only then that it is full."""
        async with contextlib.AsyncExitStack() as stack:
            self._socket = await stack.enter_async_context(client.ws_connect(f"{self.url}/ws", max_msg_size=0))
            self._answers: asyncio.Queue[Any] = asyncio.Queue()
            stack.callback(asyncio.create_task(_read(self._socket, self._answers)).cancel)
            try:
                await self.call("probe")  # Of a type that it does not know, so that the env sees nothing of it.
            except Refused as error:
                if error.code == "CAPACITY_REACHED":
                    return False
                if error.code != "UNKNOWN_TYPE":
                    raise
            self._stack.push_async_exit(stack.pop_all())
        return True


async def _read(socket: aiohttp.ClientWebSocketResponse, answers: asyncio.Queue[Any]) -> None:
    """aiohttp answers pings only while it reads. Unanswered, they would end the session during a long turn."""
    try:
        async for message in socket:
            answers.put_nowait(message.json())
    finally:
        answers.put_nowait(None)

"""HTTP to one server, with time-outs and bounded retries. Whatever goes wrong ends in a ``RunError`` that names it."""

from __future__ import annotations

import asyncio
import importlib
import json
import time
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import urlsplit

from rlkit.errors import InputError, RunError

_STREAMS = 512
"""More wait here: each takes a file descriptor."""
_PASSING = (429, 502, 503, 504)


class Dropped(Exception):
    """A failure that may pass."""


class Connection:
    """Its coroutines run on the shared event loop.

    Attributes:
        heard: When the server last sent a token, or was given work while it had none.
    """

    def __init__(self, kind: str, url: str, timeout: float, retries: int) -> None:
        try:
            parts = urlsplit(url)
            self.address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise InputError(f'"{url}" is not a server\'s URL: {error}.') from error
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError(f'"{url}" is not a server\'s URL. Give one such as http://127.0.0.1:8000.')
        self.url = url.rstrip("/").removesuffix("/v1")
        self.name = f"The {kind} server at {parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.timeout, self.retries, self.heard = timeout, retries, time.monotonic()
        self._aiohttp = importlib.import_module("aiohttp")  # Only now: it would slow every start.
        self._session: Any = None
        self._streams = asyncio.Semaphore(_STREAMS)

    async def call(self, path: str, body: dict[str, Any] | None = None, *, repeat: bool = True) -> Any:
        """POST ``body``, or GET without one. Returns the JSON answer, if it is one."""
        failures = 0 if repeat else self.retries
        while True:
            try:
                async with asyncio.timeout(self.timeout), await self._open(path, body) as response:
                    return await response.json() if response.content_type == "application/json" else None
            except (Dropped, self._aiohttp.ClientError) as error:
                failures += 1
                await self.back_off(failures, error)
            except TimeoutError:
                raise self.silent() from None

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any]:
        """The server-sent events of a POST. Closing the connection is what aborts a request."""
        try:
            async with self._streams, await self._open(path, body) as response:
                async for line in response.content:
                    if line.startswith(b"data: {") and line.endswith(b"\n"):
                        event = json.loads(line[6:])
                        if "error" in event:
                            raise Dropped(event["error"])
                        self.heard = time.monotonic()
                        yield event
        except self._aiohttp.ClientError as error:
            raise Dropped(error) from error

    async def back_off(self, failures: int, error: Exception) -> None:
        if failures > self.retries:
            raise RunError(f"{self.name} failed, with no retry left of {self.retries}: {error}") from error
        await asyncio.sleep(min(0.25 * 2**failures, 8))

    def silent(self) -> RunError:
        return RunError(
            f"{self.name} has not answered for {self.timeout:g} s. If it is only slow, raise --engine_timeout."
        )

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _open(self, path: str, body: dict[str, Any] | None) -> Any:
        if self._session is None:
            self._session = self._aiohttp.ClientSession(
                # A connection that is kept races with the server's closing it.
                connector=self._aiohttp.TCPConnector(limit=0, force_close=True),
                timeout=self._aiohttp.ClientTimeout(sock_connect=10),
                read_bufsize=2**24,  # An event is one line, and may repeat the prompt.
            )
        method = "GET" if body is None else "POST"
        response = await self._session.request(method, self.url + path, json=body, allow_redirects=False)
        if response.status == 200:
            return response
        async with response:
            problem = f"{response.status} to {path}: {(await response.text(errors='replace'))[:500]}"
        if response.status in _PASSING:
            raise Dropped(problem)
        hint = " Start it with the command in docs/engines.md." if response.status == 404 else ""
        raise RunError(f"{self.name} answered {problem}{hint}")

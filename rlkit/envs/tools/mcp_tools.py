"""The tools of an MCP server, through the official SDK."""

from __future__ import annotations

import asyncio
import atexit
import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlkit import background
from rlkit.envs.tools.tool import Tool, ToolError
from rlkit.errors import InputError, import_extra


class MCPTools:
    """Connects to a server and yields its tools: ``ToolEnv(MCPTools("python server.py"))``.

    All the episodes of a process share one connection, which is opened again if the server goes away. It ends with
    ``close()``, a ``with`` block or the process. A pickled copy opens its own.

    Args:
        server: A Streamable HTTP URL, or the command that starts a stdio server. No shell reads it.
        env: Variables for that command. The SDK passes on only a few of yours, such as ``PATH`` and ``HOME``.
        connect_timeout: Seconds for the server to start and answer.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        env: Mapping[str, str] | None = None,
        connect_timeout: float = 60.0,
    ) -> None:
        mcp = import_extra("mcp", "mcp")
        self.server, self.connect_timeout = server, connect_timeout
        if isinstance(server, str) and server.startswith(("http://", "https://")):
            if env:
                raise InputError("env applies to a server that MCPTools starts, not to a URL.")
            self._target: Any = server
        elif words := shlex.split(server) if isinstance(server, str) else [os.fspath(word) for word in server]:
            self._target = mcp.StdioServerParameters(command=words[0], args=words[1:], env=dict(env or {}))
        else:
            raise InputError("MCPTools needs a URL, or the command that starts a server.")
        self._connection: _Connection | None = None
        try:
            self._listed = background.run_async(asyncio.wait_for(self._list(), connect_timeout)).result()
        except Exception as error:
            self.close()
            raise InputError(f"Could not list the tools of the MCP server {server}: {_cause(error)}") from error

    def __iter__(self) -> Iterator[Tool]:
        return (self._tool(*listed) for listed in self._listed)

    def close(self) -> None:
        """Disconnect, and wait until a server that was started here has ended."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def __enter__(self) -> MCPTools:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_connection": None}

    def _connect(self) -> _Connection:
        if self._connection is None or self._connection.ending.is_set():
            self._connection = _Connection(self._target, self.connect_timeout)
        return self._connection

    async def _list(self) -> list[tuple[str, str, dict[str, Any]]]:
        client = await self._connect().client()
        pages = [await client.list_tools()]
        while pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        return [(tool.name, tool.description or "", tool.input_schema) for page in pages for tool in page.tools]

    def _tool(self, name: str, description: str, parameters: dict[str, Any]) -> Tool:
        async def call(**arguments: Any) -> str | list[Any]:
            return await asyncio.wrap_future(background.run_async(ask(arguments)))  # On the connection's own loop.

        async def ask(arguments: dict[str, Any]) -> str | list[Any]:
            import mcp

            connection = self._connect()
            try:
                result = await (await connection.client()).call_tool(name, arguments)
            except mcp.MCPError as error:
                if error.code == mcp.types.CONNECTION_CLOSED:
                    connection.ending.set()
                raise ToolError(error.message) from error
            pieces = list(map(_piece, result.content))
            if not (result.is_error or all(isinstance(piece, str) for piece in pieces)):
                joined = zip(pieces, [*pieces[1:], None], strict=True)
                return [x + "\n" if isinstance(x, str) and isinstance(after, str) else x for x, after in joined]
            text = "\n".join(piece for piece in pieces if isinstance(piece, str))
            if not text and result.structured_content is not None:
                text = json.dumps(result.structured_content, ensure_ascii=False)
            if result.is_error:
                raise ToolError(text)
            return text

        return Tool(name, description, parameters, call)


class _Connection:
    """One task holds the SDK's client open, because it must be entered and left by the same task."""

    def __init__(self, target: Any, timeout: float) -> None:
        self.ending = asyncio.Event()
        self._opened: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold(target, timeout))
        atexit.register(self.close)

    async def client(self) -> Any:
        opened = await asyncio.shield(self._opened)
        if isinstance(opened, Exception):
            raise ToolError(_cause(opened)) from opened
        return opened

    def close(self) -> None:
        async def end() -> None:
            self.ending.set()
            await self._holder

        background.run_async(end()).result()

    async def _hold(self, target: Any, timeout: float) -> None:
        import anyio
        import mcp

        try:
            # The SDK stops its server under anyio's cancellation, which asyncio's would cut short.
            with anyio.fail_after(timeout) as starting:
                async with mcp.Client(target) as client:
                    starting.deadline = float("inf")
                    self._opened.set_result(client)
                    await self.ending.wait()
        except Exception as error:
            if not self._opened.done():
                self._opened.set_result(error)
        finally:
            self.ending.set()
            atexit.unregister(self.close)


def _piece(block: Any) -> str | dict[str, str]:
    """A block's text, or an image part for a picture that it holds. A link to one is not followed."""
    inner = getattr(block, "resource", block)
    data, text = getattr(inner, "data", None) or getattr(inner, "blob", None), getattr(inner, "text", None)
    if data and (inner.mime_type or "").startswith("image/"):
        return {"type": "image", "data": data}
    return f"[{block.type} left out]" if text is None else text


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return "no answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__

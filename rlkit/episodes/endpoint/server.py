"""Takes HTTP requests on loopback, and passes each to the episode that its API key names."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import socket
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiohttp import web
from pydantic_core import to_json

from rlkit import background
from rlkit.episodes.agents.handle import EpisodeEnded
from rlkit.episodes.endpoint.chat_completions import ChatCompletions
from rlkit.episodes.endpoint.messages import Messages
from rlkit.episodes.endpoint.responses import Responses
from rlkit.episodes.endpoint.wire import Body, Failure, Json
from rlkit.episodes.session import ContextFull, LimitReached
from rlkit.errors import InputError

if TYPE_CHECKING:
    from rlkit.episodes.agents.handle import Endpoint

logger = logging.getLogger(__name__)

LARGEST_BODY = 32 * 2**20
KEEP_ALIVE = 5.0
"""Seconds between a stream's keep-alives. Until the first, an error can still have its HTTP status."""
_BACKLOG = 4096
_FORMATS: dict[str, type[Body]] = {
    "/chat/completions": ChatCompletions,
    "/responses": Responses,
    "/responses/input_tokens": Responses,
    "/messages": Messages,
    "/messages/count_tokens": Messages,
}
_VERSIONS = re.compile("^(/v1)+")
"""Anthropic's SDK adds one of its own to the base URL."""


class Server:
    """Serves from the moment that it is made, on rlkit's own event loop.

    Args:
        find: Gives the endpoint of an API key, or ``None`` if the key is unknown or its episode has ended.

    Attributes:
        url: Its root, without ``/v1``.
    """

    def __init__(self, find: Callable[[str], Endpoint | None]) -> None:
        self._find = find
        self._stored: weakref.WeakKeyDictionary[Endpoint, Json] = weakref.WeakKeyDictionary()
        listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._runner = background.run_async(self._start(listener)).result()

    def close(self) -> None:
        """Stop listening, and drop the open connections."""
        background.run_async(self._runner.cleanup()).result()

    async def _start(self, listener: socket.socket) -> web.BaseRunner:
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, auto_decompress=False)
        await (runner := web.ServerRunner(server, shutdown_timeout=0.1)).setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        return runner

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = _VERSIONS.sub("", request.path)
        form = _FORMATS.get(path) or (Messages if "anthropic-version" in request.headers else ChatCompletions)
        try:
            endpoint = self._endpoint(request)
            if request.method == "GET" and f"{path}/".startswith("/models/"):
                return _json(_models(endpoint.model, path))
            if request.method != "POST" or path not in _FORMATS:
                served = ", ".join(f"POST /v1{path}" for path in _FORMATS)
                raise Failure(404, "unknown_url", f"The endpoint serves only {served} and GET /v1/models.")
            body, stored = form.read(await _read(request)), self._stored.setdefault(endpoint, {})
            endpoint = endpoint.for_model(body.model)
            if not path.endswith("_tokens"):
                return await _complete(request, endpoint, body, stored)
            chat = body.chat(stored)
            count = await asyncio.wrap_future(endpoint.count_tokens(chat.messages, chat.tools or None))
            return _json({"input_tokens": count} | ({"object": "response.input_tokens"} if form is Responses else {}))
        except Exception as error:
            failure = _failure(error)
            return _json(form.error(failure), failure.status, {"x-should-retry": "false"})

    def _endpoint(self, request: web.BaseRequest) -> Endpoint:
        bearer = request.headers.get("authorization", "").rpartition(" ")[2]
        for key in (bearer, request.headers.get("x-api-key", "")):
            if key and (endpoint := self._find(key)) is not None:
                return endpoint
        raise Failure(401, "invalid_api_key", "The API key is unknown, or its episode has ended. Use endpoint.api_key.")


async def _read(request: web.BaseRequest) -> bytes:
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Failure(415, "unsupported_encoding", "Send the body without compression.")
    if (request.content_length or 0) <= LARGEST_BODY:
        with contextlib.suppress(web.HTTPRequestEntityTooLarge):
            return await request.clone(client_max_size=LARGEST_BODY + 1).read()
    raise Failure(413, "request_too_large", f"The body is larger than {LARGEST_BODY >> 20} MiB.")


async def _complete(request: web.BaseRequest, endpoint: Endpoint, body: Body, stored: Json) -> web.StreamResponse:
    """Answer a request for a reply. Unless the whole answer goes out, the episode hears that the reply was lost."""
    chat = body.chat(stored)
    exchange = endpoint.submit(
        chat.messages,
        chat.tools or None,
        max_tokens=chat.max_tokens,
        stop=chat.stop,
        n=chat.n,
        force=chat.force,
        retry=request.headers.get("x-stainless-retry-count", "0") != "0",
    )
    kind = "text/event-stream" if body.stream else "application/json"
    response, delivered = web.StreamResponse(headers={"content-type": kind}), False
    completion = asyncio.wrap_future(exchange)
    try:
        while body.stream and not (await asyncio.wait([completion], timeout=KEEP_ALIVE))[0]:
            await response.prepare(request)
            await response.write(body.keep_alive)
        answer = body.answer(await completion, stored)
        data = b"".join(body.events(answer)) if body.stream else to_json(answer)
        if not response.prepared:
            response.content_length = len(data)
            await response.prepare(request)
        await response.write_eof(data)
        delivered = True
    except ConnectionError:
        pass
    except Exception as error:
        if not response.prepared:
            raise
        with contextlib.suppress(ConnectionError):
            await response.write_eof(body.error_event(_failure(error)))
    finally:
        if not delivered:
            exchange.lost()
            completion.cancel()
    return response


def _failure(error: Exception) -> Failure:
    """A limit is a 400 and never a 429, on which clients would wait and try again."""
    match error:
        case Failure():
            return error
        case ContextFull():
            return Failure(400, "context_length_exceeded", str(error), (error.tokens, error.limit))
        case LimitReached():
            return Failure(400, "episode_limit_reached", str(error))
        case EpisodeEnded():
            return Failure(401, "invalid_api_key", "This key's episode has ended.")
        case InputError():
            return Failure(400, "invalid_request", str(error))
    logger.error("The endpoint failed to answer a request.", exc_info=error)
    return Failure(500, "server_error", f"The endpoint failed: {error!r:.300}")


def _models(name: str, path: str) -> Json:
    """With the keys of both APIs."""
    model = {"id": name, "object": "model", "created": 0, "owned_by": "rlkit"}
    model |= {"type": "model", "display_name": name, "lifecycle": "active", "created_at": "1970-01-01T00:00:00Z"}
    listing = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    return listing if path == "/models" else model


def _json(value: Json, status: int = 200, headers: Any = None) -> web.Response:
    return web.Response(body=to_json(value), status=status, headers=headers, content_type="application/json")

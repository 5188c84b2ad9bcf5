"""Talks to llama-server on its private socket: for the adapter itself, and for its clients."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

import aiohttp
from aiohttp import web
from aiohttp.connector import Connection
from multidict import CIMultiDict
from yarl import URL

from tierd_client.errors import TierdError

# These headers describe one connection, so they are not handed on.
_HOP_HEADERS = (
    "connection",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "expect",
)
_BODY_HEADERS = ("accept-encoding", "content-encoding", "content-length")
_TIMINGS = re.compile(rb'"timings":(\{[^{}]*\})')
_TIMINGS_BYTES = 1024


class ServerError(TierdError):
    """llama-server refused or did not answer a call of the adapter's own."""

    reason = "llama"


class Timings(NamedTuple):
    """What a reply says of its own work. `prompt_n` counts only the tokens that were computed."""

    prompt_n: int
    prompt_ms: float
    predicted_n: int


class _Connector(aiohttp.UnixConnector):
    """Makes one connection, and lets its user close the sending half."""

    transport: asyncio.Transport | None = None
    hung_up = False

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        connection = await super().connect(*arguments, **options)
        if self.hung_up:
            connection.close()
            raise aiohttp.ClientConnectionError("the client has hung up")
        self.transport = connection.transport
        return connection

    def hang_up(self) -> None:
        self.hung_up = True
        if self.transport and not self.transport.is_closing():
            with suppress(OSError):
                self.transport.write_eof()


def _session(connector: aiohttp.UnixConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


def _url(path: bytes, query: str = "") -> URL:
    """The server decodes more than the standard allows. Escaping every odd byte makes sure that
    it routes by the same path as the proxy."""
    return URL.build(
        scheme="http", host="llama", path=quote(path), query_string=query, encoded=True
    )


def request_path(request: web.Request) -> bytes:
    return unquote_to_bytes(request.rel_url.raw_path)


def _handed_on(headers: Mapping[str, str], *dropped: str) -> CIMultiDict[str]:
    return CIMultiDict(x for x in headers.items() if x[0].lower() not in (*_HOP_HEADERS, *dropped))


def error_response(request: web.Request, status: int, kind: str, message: str) -> web.Response:
    """Returns an error in llama-server's own form."""
    return web.json_response(
        {"error": {"code": status, "message": message, "type": kind}},
        status=status,
        headers={"Access-Control-Allow-Origin": request.headers.get("Origin", "")},
    )


class Server:
    """The adapter's own calls. Each has a connection to itself, which frees a server thread."""

    def __init__(self, socket: str) -> None:
        self.socket, self.prefix = socket, ""
        self.credentials: Mapping[str, str] = {}

    async def fetch(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> web.Response:
        """Returns the answer to a GET, or with a `body` to a POST, whatever its status."""
        route, _, query = path.partition("?")
        sent = _handed_on(self.credentials if headers is None else headers, *_BODY_HEADERS)
        sent["Content-Type"] = "application/json"
        method, url = (
            "GET" if body is None else "POST",
            _url(f"{self.prefix}{route}".encode(), query),
        )
        try:
            async with (
                _session(aiohttp.UnixConnector(self.socket)) as session,
                session.request(method, url, data=body, headers=sent) as answer,
            ):
                kept = _handed_on(answer.headers, "content-length")
                return web.Response(body=await answer.read(), status=answer.status, headers=kept)
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"llama-server did not answer {route}: {error}") from None

    async def call(self, path: str, body: bytes | Mapping[str, Any] | None = None) -> Any:
        data = json.dumps(body).encode() if isinstance(body, Mapping) else body
        answer = await self.fetch(path, data)
        assert isinstance(answer.body, bytes)
        text = answer.body.decode(errors="surrogateescape")
        if answer.status != 200:
            with suppress(ValueError, LookupError, TypeError):
                text = json.loads(text)["error"]["message"]
            raise ServerError(f"llama-server refused {path}: {text}")
        return json.loads(text)

    async def save(self, slot: int, path: Path) -> None:
        saved = await self.call(f"/slots/{slot}?action=save", {"filename": path.name})
        # The server answers 200 after a failed write too, and does not check its last one.
        if not saved["n_written"] or saved["n_written"] != path.stat().st_size:
            raise ServerError(f"llama-server could not write to {path.parent}, which may be full")

    async def restore(self, slot: int, path: Path) -> None:
        await self.call(f"/slots/{slot}?action=restore", {"filename": path.name})

    async def erase(self, slot: int) -> None:
        await self.call(f"/slots/{slot}?action=erase", {})

    async def compute(self, slot: int, tokens: Sequence[int], **fields: Any) -> None:
        """Computes these tokens in the slot, from nothing."""
        request = {"prompt": tokens, "id_slot": slot, "n_predict": 0, "cache_prompt": False}
        await self.call("/completion", request | fields)


class Exchange:
    """One client's request on its way through the server.

    A task calls `send`, while the request's handler calls `reply`. The answer waits in a queue
    between them, so that a slow client keeps no slot. When the client hangs up, the task is
    cancelled if it is `cancellable`. If not, the server sees the hang-up, and `send` returns only
    once the server has let go of the request.
    """

    def __init__(self, server: Server, request: web.Request, body: bytes) -> None:
        self.body, self.cancellable, self.sent = body, True, False
        self.status = 0
        self.last_bytes = b""
        self.timings: Timings | None = None  # It is set only if the whole answer arrived.
        self._request, self._connector = request, _Connector(server.socket)
        # The response comes first, then its chunks, and last b"", or None if it broke off.
        self._answer: asyncio.Queue[web.StreamResponse | bytes | None] = asyncio.Queue()

    @property
    def hung_up(self) -> bool:
        return self._connector.hung_up

    def hang_up(self, task: asyncio.Task[None]) -> None:
        self._connector.hang_up()
        if self.cancellable:
            task.cancel()

    async def send(self, **fields: Any) -> None:
        """`fields` are appended to the body's JSON object, where they override the client's."""
        self.cancellable, self.sent = False, True
        request, body, timings = self._request, self.body, None
        if fields:
            body = body.rstrip()[:-1] + b"," + json.dumps(fields)[1:].encode()
        url = _url(request_path(request), request.rel_url.raw_query_string)
        headers = _handed_on(request.headers, "content-length")
        try:
            async with (
                _session(self._connector) as session,
                session.request(
                    request.method, url, data=body or None, headers=headers, allow_redirects=False
                ) as answer,
            ):
                self.status, headers = answer.status, _handed_on(answer.headers)
                self._answer.put_nowait(web.StreamResponse(status=self.status, headers=headers))
                async for chunk in answer.content.iter_any():
                    self._answer.put_nowait(chunk)
                    seen = self.last_bytes + chunk
                    timings = [timings, *_TIMINGS.findall(seen)][-1]
                    self.last_bytes = seen[-_TIMINGS_BYTES:]
        except (aiohttp.ClientError, OSError):
            self.abandon()
            return
        self._answer.put_nowait(b"")
        with suppress(ValueError, LookupError):
            reported = json.loads(timings or "{}")
            self.timings = Timings(*(reported[name] for name in Timings._fields))

    def abandon(self) -> None:
        """Ends `reply`, if nothing else has."""
        self._answer.put_nowait(None)

    async def reply(self, write_seconds: float) -> web.StreamResponse:
        """A client that takes nothing for `write_seconds` counts as having hung up."""
        request, response = self._request, await self._answer.get()
        if not isinstance(response, web.StreamResponse):
            return error_response(request, 502, "server_error", "llama-server did not answer")
        with suppress(ConnectionError, TimeoutError):
            await response.prepare(request)
            while chunk := await self._answer.get():
                assert isinstance(chunk, bytes)
                async with asyncio.timeout(write_seconds):
                    await response.write(chunk)
            if chunk is not None:
                return response
        if request.transport:
            request.transport.abort()  # The client must see that the answer broke off.
        return response

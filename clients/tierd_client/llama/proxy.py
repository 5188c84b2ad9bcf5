"""Serves llama-server's HTTP API. It checks each request's API key, and then picks its route."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from aiohttp import web

from tierd_client.adapter.misses import log
from tierd_client.llama.completions import Completions
from tierd_client.llama.metrics import Metrics
from tierd_client.llama.process import Scratch
from tierd_client.llama.prompt import read_fields
from tierd_client.llama.upstream import Exchange, Server, ServerError, error_response, request_path

MAX_BODY_BYTES = 100 << 20  # This is llama-server's own limit.
_COMPLETIONS = ("/completion", "/completions", "/v1/completions")
_CHATS = ("/chat/completions", "/v1/chat/completions")
_OTHER_SLOT_USERS = re.compile("(/v1)?/(responses|messages|infill|embeddings?|rerank(ing)?)")
_NO_SLOTS = re.compile(
    "/(tokenize|detokenize|apply-template|.*/count_tokens|props|tools|cors-proxy)"
)

_Job = Callable[[Exchange], Awaitable[None]]


class Proxy:
    """Answers 503 until it is `ready`, as the server does while it loads a model.

    Without `completions`, it only hands requests on.
    """

    def __init__(self, server: Server, scratch: Scratch) -> None:
        self.ready = self.needs_key = False
        self.write_seconds = 600  # This is llama-server's default for --timeout.
        self.user_states: Path | None = None  # This is the user's own --slot-save-path.
        self.completions: Completions | None = None
        self.metrics: Metrics | None = None
        self._server, self._scratch = server, scratch
        self._jobs: set[asyncio.Task[None]] = set()

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", r"/{path:[\s\S]*}", self._handle)
        return application

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if not self.ready:
            return error_response(request, 503, "unavailable_error", "Loading model")
        try:
            return await self._route(request)
        except ServerError as error:
            return error_response(request, 502, "server_error", str(error))
        except web.HTTPRequestEntityTooLarge:
            message = f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB"
            return error_response(request, 413, "invalid_request_error", message)

    async def _route(self, request: web.Request) -> web.StreamResponse:
        path = os.fsdecode(request_path(request)).removeprefix(self._server.prefix)
        if request.method == "GET" and path == "/metrics" and self.metrics:
            return await self._metrics_page(request, self.metrics)
        is_post = request.method == "POST"
        if self.needs_key and (is_post or request.body_exists):
            # The server checks the client's headers, so that its own rules apply.
            check = await self._server.fetch("/tokenize", b"{}", request.headers)
            if check.status != 200:
                return check
        # The server reads --api-prefix as a regular expression, so a route may start otherwise.
        if is_post and "/slots/" in path:
            return await self._act_on_slot(request, path)
        if not (is_post and self.completions) or _NO_SLOTS.fullmatch(path):
            return await self._run(request, Exchange.send)
        if path.endswith("/lora-adapters"):
            return await self._run(request, self.completions.set_scales)
        if path in (*_COMPLETIONS, *_CHATS):
            return await self._run(
                request, partial(self.completions.complete, is_chat=path in _CHATS)
            )
        if _OTHER_SLOT_USERS.fullmatch(path):
            return await self._run(request, self.completions.pass_through)
        return await self._run(request, self.completions.send_unpinned)  # It may use slots too.

    async def _metrics_page(self, request: web.Request, metrics: Metrics) -> web.Response:
        page = await self._server.fetch("/metrics", headers=request.headers)
        if page.status == 200 and isinstance(page.body, bytes):
            waiting = self.completions.slots.waiting if self.completions else 0
            page.body = metrics.added_to(page.body, waiting)
        return page

    async def _act_on_slot(self, request: web.Request, path: str) -> web.StreamResponse:
        if not self.user_states:
            message = "This server does not support slots action. Start it with `--slot-save-path`"
            return error_response(request, 501, "not_supported_error", message)
        if not (id := re.fullmatch(r"/slots/([0-9]{1,9})/?", path)):
            return error_response(request, 400, "invalid_request_error", "Invalid slot ID")
        name = _file_name(await request.read())
        file = self.user_states / name if name else None
        if not file and request.query.getall("action", []) != ["erase"]:
            return error_response(request, 400, "invalid_request_error", "Invalid filename")

        async def act(exchange: Exchange) -> None:
            with ExitStack() as stack:
                if file:
                    stack.enter_context(self._scratch.linked(file))
                if self.completions:
                    await self.completions.act_on_slot(exchange, int(id[1]), file)
                else:
                    await exchange.send()

        return await self._run(request, act, fallback=False)

    async def _run(
        self, request: web.Request, job: _Job, fallback: bool = True
    ) -> web.StreamResponse:
        """Runs `job` in a task, which may go on after the reply, or after the client has gone."""
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        exchange = Exchange(self._server, request, await request.read())

        async def run() -> None:
            try:
                await job(exchange)
            except Exception:
                log.exception("tierd: unexpected error; carrying on without the cache")
                if self.completions:
                    self.completions.slots.had_inexact_kv = True
                    async with self.completions.slots.unpinned_request(lambda: False):
                        if fallback and not exchange.sent:
                            await exchange.send()
            finally:
                exchange.abandon()

        self._jobs.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._jobs.discard)
        try:
            return await exchange.reply(self.write_seconds)
        finally:
            exchange.hang_up(task)


def _file_name(body: bytes) -> str | None:
    """Returns the body's `filename` if it can name a file in a folder. The server checks more."""
    name = (read_fields(body) or {}).get("filename")
    if isinstance(name, str) and re.fullmatch(r"(?!\.+$)[^/\0\ud800-\udfff]+", name):
        return name if len(name.encode()) <= 255 else None
    return None

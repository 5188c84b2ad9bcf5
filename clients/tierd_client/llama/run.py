"""Starts the server and the proxy, sets up the cache, and ends them together."""

import asyncio
import os
import signal
import ssl
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

from aiohttp import web

from tierd_client.adapter.metrics import HealthMonitor, as_label
from tierd_client.adapter.misses import log
from tierd_client.adapter.options import EngineSettings
from tierd_client.client import Client
from tierd_client.errors import InvalidArgument, TierdError
from tierd_client.llama.cache import Cache
from tierd_client.llama.completions import Completions
from tierd_client.llama.flags import Flags
from tierd_client.llama.metrics import Metrics
from tierd_client.llama.process import Child, Scratch
from tierd_client.llama.proxy import Proxy
from tierd_client.llama.setup import examine, log_in
from tierd_client.llama.storage import KEY_SCHEMES
from tierd_client.llama.upstream import Server, ServerError
from tierd_client.llama.weights import WeightFiles

_POLL_SECONDS = 0.02
_HASH_SECONDS = 10  # If hashing the model takes longer, requests are served uncached meanwhile.
_SOCKET_SECONDS = 30
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SIGNALS = (*_STOPS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


async def run(
    words: Sequence[str],
    listen: tuple[str, int],
    scratch_parent: Path,
    client: Client,
    settings: EngineSettings,
) -> int:
    """Runs the command `words` behind the proxy until it ends, and returns its exit code."""
    flags, loop = Flags(words, os.environ), asyncio.get_running_loop()
    files = WeightFiles(flags)
    async with AsyncExitStack() as stack:
        scratch = stack.enter_context(closing(Scratch(scratch_parent)))
        server = Server(scratch.socket)
        proxy = Proxy(server, scratch)
        runner = web.AppRunner(
            proxy.application(),
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=1,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, *listen, ssl_context=_tls(flags), backlog=512).start()
        log.info("tierd: listening on %s port %d", *runner.addresses[0][:2])
        if flags.has("host", "port"):
            log.warning("tierd: --listen takes the place of llama-server's --host and --port")

        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # For nohup.
                loop.add_signal_handler(number, signals.put_nowait, number)
        child = stack.enter_context(closing(Child(words, os.environ, scratch)))
        for job in (
            _set_up(proxy, server, child, scratch, files, client, settings),
            _relay(signals, child, proxy, settings.timeout),
        ):
            stack.callback(asyncio.create_task(job).cancel)
        code = await loop.run_in_executor(ThreadPoolExecutor(1), child.wait)
        if proxy.completions:
            await _for_at_most(settings.timeout, proxy.completions.cache.finish_stores())
        return code


def _tls(flags: Flags) -> ssl.SSLContext | None:
    """The proxy takes over the server's certificate, since the socket between them is private."""
    key, certificate = flags.text("ssl-key-file"), flags.text("ssl-cert-file")
    if not (key and certificate):
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise InvalidArgument(f"cannot load {certificate} with the key {key}: {error}") from None
    return context


async def _set_up(
    proxy: Proxy,
    server: Server,
    child: Child,
    scratch: Scratch,
    files: WeightFiles,
    client: Client,
    settings: EngineSettings,
) -> None:
    try:
        await _wait_until_loaded(server)
        flags, folder, proxy.user_states = child.listener()
        server.prefix = flags.text("api-prefix")
        proxy.write_seconds = flags.number("timeout") or proxy.write_seconds
        proxy.needs_key = (await server.fetch("/props")).status == 401
        if proxy.needs_key:
            await log_in(server, flags, folder)
        model = as_label((await server.call("/props"))["model_alias"])
        proxy.metrics = Metrics(HealthMonitor(client, model, KEY_SCHEMES))
        engine = await examine(server, flags, folder, scratch)
        cache = Cache(server, engine, files, scratch, proxy.metrics, settings)
        proxy.completions = Completions(server, engine, cache)
        asyncio.get_running_loop().call_later(_HASH_SECONDS, setattr, proxy, "ready", True)
        await cache.start()
    except Exception as error:
        known = isinstance(error, TierdError | OSError)
        log.warning("tierd: caching is off, because %s", error, exc_info=not known)
        proxy.completions = None
    proxy.ready = True


async def _wait_until_loaded(server: Server) -> None:
    """While the model loads, the server answers 503 on every path, whatever its --api-prefix."""
    hint = asyncio.get_running_loop().call_later(
        _SOCKET_SECONDS,
        log.warning,
        "tierd: llama-server is not listening yet. Unless it is downloading a model, check that "
        "the command runs it on this machine, and hands it the flags that tierd adds at the end",
    )
    while True:
        with suppress(ServerError):
            status = (await server.fetch("/health")).status
            hint.cancel()
            if status != 503:
                return
        await asyncio.sleep(_POLL_SECONDS)


async def _relay(signals: asyncio.Queue[int], child: Child, proxy: Proxy, seconds: float) -> None:
    """Hands signals on. The first that stops the server waits until its last replies are saved."""
    stopping = False
    while number := await signals.get():
        if number in _STOPS and not stopping and proxy.completions:
            stopping = True
            await asyncio.sleep(_POLL_SECONDS)  # A client can see a stream end before the proxy.
            await _for_at_most(seconds, proxy.completions.slots.finish_saves())
        child.send_signal(number)


async def _for_at_most(seconds: float, work: Awaitable[None]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(work, seconds)

"""Starts the parts in order, runs until a signal, and stops them in order."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from urllib.parse import quote

import grpc
import uvloop

from tierd.core.errors import StartError
from tierd.core.units import format_size
from tierd.runtime import metrics
from tierd.runtime.files import FileThread
from tierd.runtime.health import PROGRESS
from tierd.runtime.tasks import deaths, spawn, spawn_vital
from tierd.server.attach import AttachServer
from tierd.server.build import Node, check_tiers
from tierd.server.call_socket import CallServer
from tierd.server.callers import Auth, Clients
from tierd.server.gauges import bind_gauges
from tierd.server.http import HttpServer, Probes
from tierd.server.reload import Reloader
from tierd.server.rpc import InlineBudget, RpcServer
from tierd.server.service import Service
from tierd.server.sockets import SocketPath, check_length
from tierd.server.tls import load_credentials
from tierd.settings.load import Source
from tierd.settings.memory import index_capacity
from tierd.settings.schema import DEFAULT_HTTP, Settings
from tierd.transfer.opener import Windows
from tierd.transfer.windows import Copier, default_threads
from tierd.v1 import wire

log = logging.getLogger(__name__)


def check(settings: Settings) -> None:
    """Raises StartError for what would stop a start, as far as that shows beside a live daemon."""

    async def check_files() -> None:
        await Auth().read_tokens(settings, FileThread("settings"))
        await load_credentials(settings.tls)
        await check_tiers(settings)

    index_capacity(settings)
    check_length(settings.socket)
    asyncio.run(check_files())


def run(settings: Settings, source: Source) -> None:
    max_blocks = index_capacity(settings)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with closing(SocketPath(settings.socket)) as path:
        probes = Probes(lambda: "; ".join(deaths) or path.problem)
        _serve_http(settings, probes)
        # This avoids uvloop.run, which would cancel work that threads still depend on.
        serving = _serve(settings, max_blocks, probes, path, Reloader(source))
        uvloop.new_event_loop().run_until_complete(serving)


def _serve_http(settings: Settings, probes: Probes) -> None:
    if settings.http:
        try:
            server = HttpServer(settings.http, probes)
        except OSError as error:
            problem = f"cannot listen on {settings.http} (http): {error.strerror}"
            if settings.http is not DEFAULT_HTTP:
                raise StartError(problem) from None
            log.warning("%s; set http to serve metrics and probes", problem)
        else:
            address = settings.http._replace(port=server.server_address[1])
            log.info("metrics at http://%s/metrics", address)


async def _serve(
    settings: Settings, max_blocks: int, probes: Probes, path: SocketPath, reloader: Reloader
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.ask)
    auth = Auth()
    spawn_vital(probes.loop.watch())
    opening = asyncio.create_task(_open_node(settings, max_blocks, auth, path, reloader.files))
    await asyncio.wait([opening, spawn(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
    if not opening.done():  # Recovery may end at any point, as it would in a crash.
        log.info("stopped")
        return
    node, credentials = opening.result()
    clients, arena = Clients(node.store), node.tiers.ram.arena
    threads = settings.ram.copy_threads or default_threads()
    copier = Copier(arena.address, threads, bool(settings.tenants))
    windows = Windows(copier, arena.size)
    service = Service(node, clients, windows, auth)
    rpc, tcp = RpcServer(service, InlineBudget(node.index)), settings.grpc
    await node.join_fleet(tcp and tcp._replace(port=rpc.listen("grpc", str(tcp), credentials)))
    path.remove_mark()
    await node.keeper.begin()
    attach = AttachServer(f"{settings.socket}{wire.ATTACH_SUFFIX}", clients, windows, auth)
    calls = CallServer(f"{settings.socket}{wire.CALLS_SUFFIX}", service, clients, copier.workers)
    rpc.listen("socket", unix_address := f"unix://{quote(str(settings.socket))}")
    path.open_to_all()
    binders: dict[str, Callable[[], Awaitable[None]]] = {
        "": partial(rpc.listen_again, unix_address),
        wire.ATTACH_SUFFIX: attach.listener.bind_again,
        wire.CALLS_SUFFIX: calls.listener.bind_again,
    }

    def follow_tenants() -> None:
        bind_gauges(node, clients)
        copier.has_tenants = bool(settings.tenants)

    follow_tenants()
    metrics.QUEUE_DEPTH.labels("calls").set_function(service.running.__len__)
    metrics.QUEUE_DEPTH.labels("copy").set_function(lambda: copier.workers.pending)
    gc.freeze()  # Otherwise every full collection would walk the index's list of keys.
    await rpc.start()
    keeping = spawn_vital(path.keep(binders))
    reloading = spawn_vital(reloader.run(node, auth, follow_tenants))
    PROGRESS.enter("ready")
    recovered = sum(tier.residency.blocks for tier in node.tiers.local)
    log.info(
        "tierd %s is ready on %s: %s of RAM, %d blocks on disk%s",
        *(wire.VERSION, settings.socket, format_size(arena.size), recovered),
        f", {node.tiers.ram.blocks} in RAM" if node.tiers.ram.blocks else "",
    )

    await stop.wait()
    PROGRESS.enter("stopping")
    keeping.cancel()
    reloading.cancel()
    await asyncio.gather(rpc.stop(), calls.stop(), node.leave_fleet())
    await attach.stop()
    await node.stop(path.leave_mark)
    log.info("stopped")


async def _open_node(
    settings: Settings, max_blocks: int, auth: Auth, path: SocketPath, files: FileThread
) -> tuple[Node, grpc.ServerCredentials | None]:
    auth.use(await auth.read_tokens(settings, files))
    credentials = await load_credentials(settings.tls)
    node = Node(settings, max_blocks, path.mark)
    await node.start()
    return node, credentials

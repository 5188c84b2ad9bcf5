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

import uvloop

from tierd.core.errors import StartError
from tierd.core.units import format_size
from tierd.runtime import metrics
from tierd.runtime.tasks import deaths, spawn, spawn_vital
from tierd.runtime.workers import Workers
from tierd.server.attach import AttachServer
from tierd.server.auth import Auth
from tierd.server.call_socket import CallServer
from tierd.server.calls import Calls
from tierd.server.clients import Clients
from tierd.server.http import HttpServer, Probes
from tierd.server.inline import Budget
from tierd.server.peers import PeerServer
from tierd.server.rpc import RpcServer
from tierd.server.service import Service
from tierd.server.sockets import Claim
from tierd.server.status import bind_gauges
from tierd.settings.memory import index_capacity
from tierd.settings.schema import DEFAULT_HTTP, Settings
from tierd.store.store import Store
from tierd.store.tiers import Tiers
from tierd.tiers.ram import Arena
from tierd.transfer.opener import Windows
from tierd.transfer.windows import Copier, default_threads
from tierd.v1 import wire

log = logging.getLogger(__name__)

READY_BYTES = 4 << 30  # faulting all of a large arena would take a quarter of an hour


def run(settings: Settings) -> None:
    max_blocks = index_capacity(settings)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with closing(Claim(settings.socket)) as claim:
        probes = Probes(lambda: "; ".join(deaths) or claim.problem)
        _serve_http(settings, probes)
        # Not uvloop.run, which would cancel work that threads still depend on.
        uvloop.new_event_loop().run_until_complete(_serve(settings, max_blocks, probes, claim))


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
            log.info(
                "metrics at http://%s/metrics",
                settings.http._replace(port=server.server_address[1]),
            )


async def _serve(settings: Settings, max_blocks: int, probes: Probes, claim: Claim) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    auth = Auth(settings)
    spawn_vital(auth.reload())
    spawn_vital(probes.watch_loop())
    opening = asyncio.create_task(_open_store(settings, max_blocks))
    await asyncio.wait([opening, spawn(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
    if not opening.done():  # recovery may end at any point, as in a crash
        log.info("stopped")
        return
    store = opening.result()
    tiers = store.tiers
    clients = Clients(store)
    threads = settings.ram.copy_threads or default_threads()
    copier = Copier(tiers.arena.address, threads, bool(settings.tenants))
    windows = Windows(copier, tiers.arena.size)
    calls = Calls(Service(store, clients, windows), clients, auth, tiers.changed)
    rpc = RpcServer(calls, Budget(tiers.index))
    peers = PeerServer(settings.cluster, tiers) if settings.cluster.listen else None
    if settings.grpc:
        address = settings.grpc._replace(port=rpc.listen("grpc", str(settings.grpc)))
        host = peers.address.host if peers else tiers.node.name
        tiers.node.address = str(address._replace(host=host) if address.is_wildcard else address)
    await _join_fleet(tiers, peers)
    attach = AttachServer(f"{settings.socket}{wire.ATTACH_SUFFIX}", clients, windows, auth)
    call_socket = CallServer(
        f"{settings.socket}{wire.CALLS_SUFFIX}", calls, clients, copier.workers
    )
    rpc.listen("socket", unix_address := f"unix://{quote(str(settings.socket))}")
    claim.open_to_all()
    binders: dict[str, Callable[[], Awaitable[None]]] = {
        "": partial(rpc.listen_again, unix_address),
        wire.ATTACH_SUFFIX: attach.listener.bind_again,
        wire.CALLS_SUFFIX: call_socket.listener.bind_again,
    }
    bind_gauges(tiers, clients)
    metrics.QUEUE_DEPTH.labels("calls").set_function(calls.running.__len__)
    metrics.QUEUE_DEPTH.labels("copy").set_function(lambda: copier.workers.pending)
    gc.freeze()  # or every full collection would walk the index's list of keys
    await rpc.start()
    keeping = spawn_vital(claim.keep(binders))
    probes.ready = True
    log.info(
        "tierd %s is ready on %s: %s of RAM, %d blocks on disk",
        *(wire.VERSION, settings.socket, format_size(tiers.arena.size), tiers.disk.level.blocks),
    )

    await stop.wait()
    probes.ready = False
    keeping.cancel()
    leaving = [tiers.fleet.leave()] if tiers.fleet else []
    await asyncio.gather(rpc.stop(), call_socket.stop(), *leaving)
    await attach.stop()
    await tiers.flush(settings.flush_timeout)
    log.info("stopped")


async def _join_fleet(tiers: Tiers, peers: PeerServer | None) -> None:
    tiers.node.peer_address = str(peers.address) if peers else ""
    if tiers.fleet:
        await tiers.fleet.start(tiers.disk.bays)
    if peers:
        spawn_vital(peers.run())


async def _open_store(settings: Settings, max_blocks: int) -> Store:
    arena, faulter = Arena(settings.ram.size), Workers("fault", 1)
    faulted = faulter.run(arena.fault, 0, READY_BYTES)
    faulter.run(arena.fault, READY_BYTES, arena.size)
    store = Store(Tiers(settings, arena, max_blocks))
    await store.tiers.start()
    await faulted
    return store

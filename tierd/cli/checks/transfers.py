"""What an engine needs: the socket, the driver, and a block's round trip in each mode."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial

from tierd.cli.checks.finding import Finding
from tierd.runtime import cuda
from tierd.v1 import wire
from tierd_client import Blocks, Client, TierdError
from tierd_client._transport.cuda import GpuWindows, IpcWindow, Mode

_SIZE = 64 << 10
_ADVICE = {
    "memfd": "read the daemon's log, and check that no sandbox blocks memfd_create",
    "ipc": "give the daemon the same GPU (NVIDIA_VISIBLE_DEVICES=all), the cuda extra, the "
    "engine's user id and a process id other than 1; until then, mode auto uses host",
    "host": "leave the engine room for its window in GPU memory and in its memory limit",
}


def check(client: Client, ordinal: int) -> Iterator[Finding]:
    try:
        status = client.status()
    except TierdError as error:
        advice = (
            "start `tierd serve`, mount the socket's folder (not the socket), or give --address"
        )
        yield Finding("socket", "fail", str(error), advice)
        yield _driver(ordinal)
        return
    yield Finding("socket", "ok", f"tierd {status.version} answers at {client.address}")
    for tier in status.tiers:
        if tier.error:
            advice = "RAM carries on alone until this is fixed"
            yield Finding(f"{wire.TIER_NAMES[tier.tier]} tier", "fail", tier.error, advice)
        elif tier.detail:
            yield Finding(f"{wire.TIER_NAMES[tier.tier]} tier", "ok", tier.detail)
    blocks = client.namespace(f"tierd-doctor/{client.pod}", _SIZE)
    if blocks.connection.options.socket_path:
        yield _round_trip("memfd", blocks, _through_host)
    else:
        yield Finding("mode memfd", "warn", "over TCP, bytes travel inline", "use the Unix socket")
    yield (driver := _driver(ordinal))
    if driver.state == "ok":
        yield _round_trip("ipc", blocks, partial(_through_gpu, ordinal, "ipc"))
        yield _round_trip("host", blocks, partial(_through_gpu, ordinal, "host"))


def _driver(ordinal: int) -> Finding:
    try:
        version, count = cuda.driver_version(), len(cuda.gpu_uuids())
    except cuda.CudaError as error:
        return Finding("driver", "skip", str(error), "only engines on a GPU need it")
    if not 0 <= ordinal < count:
        return Finding("driver", "fail", f"there is no GPU {ordinal} among {count}", "change --gpu")
    return Finding("driver", "ok", f"CUDA {version}; GPUs: {count}")


def _round_trip(mode: str, blocks: Blocks, trip: Callable[[Blocks, bytes], bytes]) -> Finding:
    data = secrets.token_bytes(_SIZE)
    try:
        problem = "" if trip(blocks, data) == data else "the block did not come back"
    except (TierdError, cuda.CudaError) as error:
        problem = str(error)
    with suppress(TierdError):  # another check reports a tier that cannot record it
        blocks.purge()
    if problem:
        return Finding(f"mode {mode}", "warn" if mode == "ipc" else "fail", problem, _ADVICE[mode])
    return Finding(f"mode {mode}", "ok", "a block went there and back")


def _through_host(blocks: Blocks, data: bytes) -> bytes:
    blocks.put(keys := [secrets.token_bytes(16)], data)
    blocks.get(keys, out := bytearray(_SIZE))
    return bytes(out)


def _through_gpu(ordinal: int, mode: Mode, blocks: Blocks, data: bytes) -> bytes:
    windows, session = (
        GpuWindows(blocks.connection, ordinal, mode, 2 * _SIZE, 1),
        blocks.connection.session(),
    )
    batch = blocks.batch([secrets.token_bytes(16)], None, None)
    with windows.open() as window, closing(cuda.Stream(window.gpu)) as stream:
        bounce = not isinstance(window, IpcWindow)
        stream.write(window.pointer, data + bytes(_SIZE))
        stream.copy([(window.pointer, window.address, _SIZE)] * bounce, to_gpu=False)
        batch.put(session, window)
        batch.get(session, window, _SIZE)
        stream.copy([(window.pointer + _SIZE, window.address + _SIZE, _SIZE)] * bounce, to_gpu=True)
        return stream.read(window.pointer + _SIZE, _SIZE)

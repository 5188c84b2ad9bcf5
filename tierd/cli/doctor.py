"""`tierd doctor` checks what an engine and the daemon need, and says what to change."""

import errno
import os
import resource
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import click

from tierd.cli import arguments, output
from tierd.cli.parsing import command
from tierd.core.errors import StartError
from tierd.core.units import format_size
from tierd.runtime import cuda
from tierd.settings.load import load
from tierd.settings.memory import index_capacity
from tierd.settings.schema import Settings
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire
from tierd_client import Blocks, Client, TierdError
from tierd_client._transport.cuda import GpuWindows, IpcWindow, Mode

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MIN_OPEN_FILES = 8192
_FULL_INDEX = 0.95  # Eviction frees entries in batches, so a full index is seldom at its limit.
_SIZE = 64 << 10
_ADVICE = {
    "memfd": "read the daemon's log, and check that no sandbox blocks memfd_create",
    "ipc": "give the daemon the same GPU (NVIDIA_VISIBLE_DEVICES=all), the cuda extra, the "
    "engine's user id and a process id other than 1; until then, mode auto uses host",
    "host": "leave the engine room for its window in GPU memory and in its memory limit",
}


class Finding(NamedTuple):
    """The result of one check: what was found, and what to change if that is not right."""

    check: str
    state: Literal["ok", "warn", "fail", "skip"]
    found: str
    advice: str = ""


@command(
    *arguments.connection(),
    epilog="Run it where the engine runs to check the socket and the transfer modes, and with "
    "--config where the daemon runs to check the node. It exits with 1 if a check fails.",
)
@click.option(
    "--gpu", default=0, help="the GPU to try; the daemon keeps a context on it (default: 0)"
)
def doctor(gpu: int, as_json: bool, **daemon: Any) -> int:
    warnings: list[str] = []
    try:
        settings, findings = load(daemon["config"], os.environ, {}, warnings.append), []
    except StartError as error:
        advice = "a running daemon keeps its old settings, but could not start with these"
        settings, findings = Settings(), [Finding("settings", "fail", str(error), advice)]
    findings += [Finding("settings", "warn", each) for each in warnings]
    with arguments.connect(**daemon) as client:
        findings += check_daemon(client, gpu, daemon)
    findings += check_node(settings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.state:<5} {finding.check:<13} {output.plain(finding.found)}")
        if finding.advice:
            lines.append(f"{'':<19} -> {finding.advice}")
    output.report(as_json, {"findings": [each._asdict() for each in findings]}, "\n".join(lines))
    return int(any(finding.state == "fail" for finding in findings))


def check_daemon(client: Client, ordinal: int, options: dict[str, Any]) -> Iterator[Finding]:
    """Checks the socket, what the daemon says of itself, and the transfers."""
    try:
        status = client.status(check_disk=True)
    except TierdError as error:
        found = str(error)
        advice = (
            "start `tierd serve`, mount the socket's folder (not the socket), or give --address"
        )
        if error.reason == "unauthenticated":
            advice = "set TIERD_TENANT and TIERD_TOKEN_FILE, or give --config for the admin's token"
        elif error.reason == "tls":
            advice = "check --ca-file, --cert-file, --key-file and --server-name: see docs/tls.md"
        elif state := arguments.daemon_state(client):
            found, advice = f"tierd is {state}", "run `tierd status --wait` first"
        yield Finding("socket", "fail", found, advice)
        yield _driver(ordinal)
        return
    yield Finding("socket", "ok", f"tierd {status.version} answers at {client.address}")
    yield from _check_status(status)
    tenants = [each.name for each in status.tenants]
    if client.tenant in tenants or not tenants:
        yield from check_transfers(client, ordinal)
    else:  # This is the admin, who has no blocks, but may act as any tenant.
        options = options | {"tenant": tenants[0]}
        with arguments.connect(**options) as as_tenant:
            yield from check_transfers(as_tenant, ordinal)


def _check_status(status: pb.StatusResponse) -> Iterator[Finding]:
    if status.settings_error:
        found = f"the last reload changed nothing: {status.settings_error}"
        yield Finding("settings", "warn", found, "fix them before the daemon next starts")
    if status.restart_needed:
        found = f"not applied yet: {', '.join(status.restart_needed)}"
        yield Finding("settings", "warn", found, "restart the daemon")
    found = f"{status.index_blocks:,} of {status.index_max_blocks:,} entries"
    if status.index_blocks >= _FULL_INDEX * status.index_max_blocks:
        advice = "raise index.max_blocks: a full index evicts blocks that the tiers have room for"
        yield Finding("index", "warn", f"it is full, with {found}", advice)
    else:
        yield Finding("index", "ok", found)
    if status.disk_shortfall_bytes:
        found = f"disk.size is {format_size(status.disk_shortfall_bytes)} above the free space"
        yield Finding("disk space", "warn", found, "lower disk.size, or free some space")
    for tier in status.tiers:
        if tier.error:
            advice = "RAM carries on alone until this is fixed"
            yield Finding(f"{wire.TIER_NAMES[tier.tier]} tier", "fail", tier.error, advice)
        elif tier.detail:
            yield Finding(f"{wire.TIER_NAMES[tier.tier]} tier", "ok", tier.detail)


def check_transfers(client: Client, ordinal: int) -> Iterator[Finding]:
    """Checks what an engine needs: the driver, and a round trip in each mode."""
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
    with suppress(TierdError):  # Another check reports a tier that cannot record the purge.
        blocks.purge()
    if problem:
        return Finding(f"mode {mode}", "warn" if mode == "ipc" else "fail", problem, _ADVICE[mode])
    return Finding(f"mode {mode}", "ok", "a block went there and back")


def _through_host(blocks: Blocks, data: bytes) -> bytes:
    blocks.put(keys := [secrets.token_bytes(16)], data)
    blocks.get(keys, out := bytearray(_SIZE))
    return bytes(out)


def _through_gpu(ordinal: int, mode: Mode, blocks: Blocks, data: bytes) -> bytes:
    windows = GpuWindows(blocks.connection, ordinal, mode, 2 * _SIZE, 1)
    session = blocks.connection.session()
    batch = blocks.batch([secrets.token_bytes(16)], None, None)
    with windows.open() as window, closing(cuda.Stream(window.gpu)) as stream:
        bounce = not isinstance(window, IpcWindow)
        stream.write(window.pointer, data + bytes(_SIZE))
        stream.copy([(window.pointer, window.address, _SIZE)] * bounce, to_gpu=False)
        batch.put(session, window)
        batch.get(session, window, _SIZE)
        stream.copy([(window.pointer + _SIZE, window.address + _SIZE, _SIZE)] * bounce, to_gpu=True)
        return stream.read(window.pointer + _SIZE, _SIZE)


def check_node(settings: Settings) -> Iterator[Finding]:
    """Checks what the daemon needs of the machine."""
    yield _memory(settings)
    yield _open_files()
    yield _huge_pages()
    if not (paths := settings.disk.path):
        yield Finding("O_DIRECT", "skip", "disk.path is not set here")
    else:
        yield from (_drive(path, settings.disk.size // len(paths)) for path in paths)


def _memory(settings: Settings) -> Finding:
    if settings.ram == Settings.ram:  # This may be an engine's pod, with a limit of its own.
        return Finding("memory", "skip", "ram.size is not set here")
    try:
        blocks = index_capacity(settings)
    except StartError as error:
        found, _, advice = str(error).partition(": ")
        return Finding("memory", "fail", found, advice)
    found = f"room for {format_size(settings.ram.size)} of RAM and {blocks:,} blocks"
    return Finding("memory", "ok", found)


def _open_files() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    found = f"the hard limit is {limit}"
    if 0 <= limit < _MIN_OPEN_FILES:
        advice = f"raise it to {_MIN_OPEN_FILES}: each window takes one"
        return Finding("open files", "warn", found, advice)
    return Finding("open files", "ok", found)


def _huge_pages() -> Finding:
    if _HUGE_PAGES.exists() and "[never]" not in (setting := _HUGE_PAGES.read_text().strip()):
        return Finding("huge pages", "ok", setting)
    advice = f"write madvise to {_HUGE_PAGES} on the node: start-up and copies will be faster"
    return Finding("huge pages", "warn", "transparent huge pages are off", advice)


def _drive(path: Path, size: int) -> Finding:
    folder = path if path.is_dir() else path.parent
    try:
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            os.close(os.open(file.name, os.O_RDWR | os.O_DIRECT))
    except OSError as error:
        if error.errno == errno.EINVAL:
            advice = "use ext4 or XFS on a local disk: buffered I/O works, but costs a copy"
            return Finding("O_DIRECT", "warn", f"{folder} refuses it", advice)
        advice = "mount it, and let the daemon's user write there"
        return Finding("O_DIRECT", "fail", f"cannot write in {folder}: {error.strerror}", advice)
    room = shutil.disk_usage(folder).free + sum(each.stat().st_size for each in path.glob("*"))
    if room < size:
        found = f"works, but {folder} has room for only {format_size(room)}"
        advice = f"lower disk.size, which gives this drive {format_size(size)}"
        return Finding("O_DIRECT", "warn", found, advice)
    return Finding("O_DIRECT", "ok", f"works in {folder}")

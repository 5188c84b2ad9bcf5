"""What the daemon needs of the machine."""

import errno
import os
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tierd.cli.checks.finding import Finding
from tierd.core.errors import StartError
from tierd.core.units import format_size
from tierd.settings.memory import index_capacity
from tierd.settings.schema import Settings

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_FILES = 8192


def check(settings: Settings) -> Iterator[Finding]:
    yield _memory(settings)
    yield _open_files()
    yield _huge_pages()
    if not (paths := settings.disk.path):
        yield Finding("O_DIRECT", "skip", "disk.path is not set here")
    else:
        yield from (_drive(path, settings.disk.size // len(paths)) for path in paths)


def _memory(settings: Settings) -> Finding:
    if settings.ram == Settings.ram:  # perhaps this is an engine's pod, with a limit of its own
        return Finding("memory", "skip", "ram.size is not set here")
    try:
        blocks = index_capacity(settings)
    except StartError as error:
        found, _, advice = str(error).partition(": ")
        return Finding("memory", "fail", found, advice)
    return Finding(
        "memory", "ok", f"room for {format_size(settings.ram.size)} of RAM and {blocks:,} blocks"
    )


def _open_files() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    found = f"the hard limit is {limit}"
    if 0 <= limit < _FILES:
        return Finding("open files", "warn", found, f"raise it to {_FILES}: each window takes one")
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

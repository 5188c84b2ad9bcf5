import asyncio
import os

import pytest

from tierd.tiers.shared.base import Object, load_backend
from tierd.tiers.shared.conformance import SIZE, Conformance

DATA = [memoryview(bytes(1 << 20))]


@pytest.fixture
def url(tmp_path):
    return (tmp_path / "a volume?").as_uri()


class TestFileBackend(Conformance):
    pass


def fill(url, prefix):
    async def write():
        await (backend := load_backend(url, SIZE)).open()
        for number in range(12):
            await backend.write([Object(f"{prefix}-{number}", DATA, number)])

    asyncio.run(write())


@pytest.mark.parametrize("count", [None, "garbage", "0 0", f"{1 << 40} 0"])
def test_wrong_or_lost_byte_count_is_corrected(url, tmp_path, count):
    fill(url, "a")
    usage = tmp_path / "a volume?/usage"
    usage.unlink() if count is None else usage.write_text(count)
    fill(url, "b")
    assert len(list(usage.parent.glob("blocks/*/*"))) == 6


def test_dead_writers_batch_is_cleared_and_foreign_files_stay(url, tmp_path):
    fill(url, "a")
    root = tmp_path / "a volume?"
    (abandoned := root / f"incoming/dead-{4 << 20}").mkdir()
    (foreign := next(root.glob("blocks/*")) / "notes.txt").write_text("mine")
    for path in (abandoned, foreign):
        os.utime(path, (0, 0))
    fill(url, "b")
    assert foreign.exists() and not list(root.glob("incoming/*"))

"""The tests that every backend must pass. In your own pytest suite:

class TestMyBackend(Conformance):
    @pytest.fixture
    def url(self):
        return "mine://..."  # a new, empty store
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import Any

from tierd.tiers.shared.base import Backend, Object, load_backend

SIZE = 8 << 20
_BYTES = 100_000
_EPOCH = 1_700_000_000_000_000


def _on_two_nodes(
    test: Callable[[Any, Backend, Backend], Awaitable[None]],
) -> Callable[[Any, str], None]:
    """Turns an async test into one that pytest runs with two backends on the same `url`."""

    async def run(self: Any, url: str) -> None:
        nodes = load_backend(url, SIZE), load_backend(url, SIZE)
        try:
            await asyncio.gather(*(node.open() for node in nodes))
            await test(self, *nodes)
        finally:
            await asyncio.gather(*(node.close() for node in nodes))

    return lambda self, url: asyncio.run(run(self, url))


def _content(name: str) -> bytes:
    return random.Random(name).randbytes(_BYTES)


def _names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}-{number:x}" for number in range(count)]


async def _write(node: Backend, names: list[str], stamp: int = _EPOCH) -> None:
    """Writes the objects in small batches, each with a lower stamp than the one before."""
    objects = []
    for number, name in enumerate(names):
        data = memoryview(_content(name))
        objects.append(Object(name, [data[:7], data[7:]], stamp - number * 1_000_000))
    for start in range(0, len(objects), 5):
        await node.write(objects[start : start + 5])


async def _present(node: Backend, names: list[str]) -> list[str]:
    """Returns the names of the objects that exist, and checks that each of those is whole."""
    found = []
    for name in names:
        into = memoryview(bytearray(_BYTES + 10))
        if count := await node.read(name, [into[:4096], into[4096:]]):
            assert into[:count] == _content(name), f"{name} has the wrong bytes"
            found.append(name)
    return found


class Conformance:
    """Checks the contract of `Backend`. A subclass supplies the `url` fixture."""

    @_on_two_nodes
    async def test_what_one_node_writes_another_reads(self, a: Backend, b: Backend) -> None:
        names = ["a-0", "f" * 200]
        assert await b.sizes(names) == [0, 0] and await _present(b, names) == []
        await _write(a, names)
        await b.open()  # The daemon opens a backend again after a failure.
        assert await b.sizes([*names, "a-1"]) == [_BYTES, _BYTES, 0]
        assert await _present(b, names) == names
        start = bytearray(10)
        assert await b.read("a-0", [memoryview(start)]) == 10 and start == _content("a-0")[:10]
        assert 2 * _BYTES <= await b.used_bytes() <= 3 * _BYTES

    @_on_two_nodes
    async def test_writing_replaces_a_torn_object(self, a: Backend, b: Backend) -> None:
        await a.write([Object("a-0", [memoryview(b"torn")], _EPOCH)])
        await _write(b, ["a-0"])
        assert await _present(a, ["a-0"]) == ["a-0"]

    @_on_two_nodes
    async def test_writers_may_collide_while_others_read(self, a: Backend, b: Backend) -> None:
        names = _names("a", 30)
        await asyncio.gather(
            _write(a, names), _write(b, names), _present(a, names), _present(b, names)
        )
        assert await _present(b, names) == names

    @_on_two_nodes
    async def test_size_holds_for_all_writers_together(self, a: Backend, b: Backend) -> None:
        mine, yours = _names("a", 150), _names("b", 150)
        await asyncio.gather(_write(a, mine), _write(b, yours))
        assert SIZE // 2 <= sum(await a.sizes(mine + yours)) <= SIZE
        assert await a.used_bytes() <= SIZE

    @_on_two_nodes
    async def test_lowest_stamps_are_evicted_first(self, a: Backend, b: Backend) -> None:
        old, new = _names("a", 50), _names("b", 45)
        await _write(a, old)
        await a.touch([("c-0", _EPOCH)])  # This object does not exist.
        await _write(b, new, stamp=_EPOCH + 10**9)
        kept = await _present(a, old)
        assert 0 < len(kept) < len(old) and kept == old[: len(kept)]
        assert await _present(a, new) == new

    @_on_two_nodes
    async def test_touched_objects_outlast_the_rest(self, a: Backend, b: Backend) -> None:
        old = _names("a", 50)
        await _write(a, old)
        await b.touch([(name, _EPOCH + 10**9) for name in old[-3:]])
        await _write(a, _names("b", 45), stamp=_EPOCH + 10**9)
        assert await _present(a, old[-4:]) == old[-3:]

    @_on_two_nodes
    async def test_newest_stamp_is_known_to_every_node(self, a: Backend, b: Backend) -> None:
        assert await b.newest_stamp() == 0
        await _write(a, _names("a", 3))
        is_offered = type(b).newest_stamp is not Backend.newest_stamp
        assert await b.newest_stamp() == (_EPOCH if is_offered else 0)

    @_on_two_nodes
    async def test_deleting_spares_other_names(self, a: Backend, b: Backend) -> None:
        names = ["a-0", "a-1", "aa-0", "b-0", "b-1"]
        await _write(a, names)
        await b.delete_prefix("a-")
        await b.delete("b-0")
        await b.delete("b-0")
        assert await _present(a, names) == ["aa-0", "b-1"]
        assert await a.used_bytes() < 3 * _BYTES

    @_on_two_nodes
    async def test_samples_cover_every_group_if_offered(self, a: Backend, b: Backend) -> None:
        names = ["a-0-1", "a-0-2", "a-00-1", "a-1-f"]
        await _write(a, [*names, "b-0-1"])
        if (samples := await b.samples("a-")) is not None:
            assert set(samples) <= set(names)
            assert {each.rpartition("-")[0] for each in samples} == {"a-0", "a-00", "a-1"}

    @_on_two_nodes
    async def test_all_names_are_listed_if_offered(self, a: Backend, b: Backend) -> None:
        await _write(a, names := ["0-0-1", "a-0-1", "a-0-2", "f-1-f"])
        await a.raise_generation("a-", 1)
        if (pages := b.all_names()) is not None:
            assert sorted([name async for page in pages for name in page]) == names

    @_on_two_nodes
    async def test_generations_only_rise_and_outlast_objects(self, a: Backend, b: Backend) -> None:
        assert await a.generations(["a-", "b-"]) == [0, 0]
        await a.raise_generation("a-", 1)
        await asyncio.gather(b.raise_generation("a-", _EPOCH), a.raise_generation("a-", 2))
        await _write(a, _names("a", 100), stamp=_EPOCH + 10**9)
        await a.delete_prefix("a-")
        assert await a.generations(["a-", "b-"]) == [_EPOCH, 0]

"""Any bytes in the files of a shared volume: the right block or a miss, and never a failed tier."""

import asyncio
import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.data import chain, get, put
from tests.support.fuzz import fuzz, mutated
from tierd.core.blocks import Generation, NamespaceId, tenant_scope
from tierd.core.errors import StartError
from tierd.tiers.shared.base import Object, load_backend
from tierd.tiers.shared.file import layout
from tierd.tiers.shared.objects import TRAILER_BYTES, Objects

pytestmark = pytest.mark.abuse

BLOCK = 40
NUMBER = st.integers(0, 2**70) | st.integers(0, 63).map(lambda digits: 10**digits)
NUMBERS = st.lists(NUMBER, min_size=1, max_size=2).map(lambda n: " ".join(map(str, n)).encode())
TEXT = NUMBERS | mutated(NUMBERS) | st.binary(max_size=80)
IDENTITY = st.tuples(
    st.builds(NamespaceId, st.sampled_from(["a", "ab"]), st.sampled_from(["bc", "c"]), st.just(8)),
    st.builds(Generation, st.integers(0, 2), st.integers(0, 2)),
    st.sampled_from([bytes(16), bytes(17), b"k" * 64]),
)


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def root(tmp_path):
    return tmp_path / "volume"


@pytest.fixture
def backend(root, run):
    run((backend := load_backend(root.as_uri(), layout.FOLDER_BYTES + (64 << 10))).open())
    return backend


@fuzz(100)
@given(IDENTITY, IDENTITY, st.binary(min_size=8, max_size=8), st.binary(max_size=64))
def test_object_reads_back_and_shares_its_name_with_no_other(mine, other, data, parent):
    objects, key, memory = Objects(*mine[:2]), mine[2], memoryview(data)
    stored = b"".join(objects.buffers(key, parent, [(0, 3), (3, 5)], memory))
    assert objects.parent(key, stored[8 : 8 + TRAILER_BYTES], memory, [(0, 8)]) == parent
    assert layout.OBJECT_NAME.fullmatch(*objects.names([key]))
    assert (objects.names([key]) == Objects(*other[:2]).names([other[2]])) == (mine == other)


def test_any_file_in_a_blocks_place_is_that_block_or_a_miss(volume):
    daemon, keys = volume.node(), chain("a", 2)
    blocks, others = (daemon.client().namespace(name, BLOCK) for name in "mn")
    put(blocks, keys)
    assert blocks.demote(keys) == 2
    neighbour, path = map(volume.file_of, keys)
    put(others, keys)
    assert others.demote(keys) == 2
    whole, files = path.read_bytes(), sorted(each.read_bytes() for each in volume.files())

    @fuzz(100)
    @given(mutated(st.just(whole)) | st.sampled_from(files) | st.binary(max_size=300))
    @example(whole)
    @example(neighbour.read_bytes())
    def read(data):
        path.write_bytes(data)
        count = get(blocks, keys)  # which checks the bytes
        assert count == 2 if data.startswith(whole[: BLOCK + TRAILER_BYTES]) else count >= 1
        assert blocks.demote(keys[:count]) == count

    read()
    assert not daemon.metric("tier_failed")


@fuzz(40)
@given(content=TEXT)
@example(content=b"0 999999")
@example(content=b"%d 0" % 2**64)
def test_any_usage_file_lets_writes_go_on_and_fits_a_status(backend, root, run, content):
    (root / "usage").write_bytes(content)
    assert 0 <= run(backend.used_bytes()) < 2**64
    run(backend.write([Object(name := "ab", [memoryview(b"data")], 1)]))
    assert run(backend.sizes([name])) == [4]
    assert 0 < run(backend.used_bytes()) < 2**64
    run(backend.delete(name))


@fuzz(60)
@given(content=TEXT)
@example(content=b"")
def test_any_generation_file_reads_as_a_purge_and_can_be_raised(backend, root, run, content):
    (root / "purges" / (scope := tenant_scope("a"))).write_bytes(content)
    (found,) = run(backend.generations([scope]))
    assert found > 0 or not content.strip().strip(b"0")
    assert Objects(NamespaceId("a", "m", 1), Generation(found + 1, found + 1)).names([bytes(16)])
    run(backend.raise_generation(scope, found + 1))
    assert run(backend.generations([scope])) == [found + 1]


@fuzz(40)
@given(content=mutated(st.just(f"{layout.FORMAT}\n".encode())) | st.binary())
def test_any_other_format_marker_is_refused_and_left_intact(backend, root, run, content):
    (root / "FORMAT").write_bytes(content)
    try:
        run(backend.open())
    except StartError as error:
        assert "left intact" in str(error) and str(error).isprintable()
    else:
        assert layout.FORMAT.encode() in content
    assert (root / "FORMAT").read_bytes() == content


@fuzz(40)
@given(
    name=st.text("0123456789-_+ .ax\N{ARABIC-INDIC DIGIT ONE}", max_size=12),
    folder=st.booleans(),
)
def test_stray_name_among_the_batches_does_not_break_the_count(backend, root, run, name, folder):
    stray = root / "incoming" / f"x{name}"
    stray.mkdir() if folder else stray.touch()
    try:
        (root / "usage").unlink(missing_ok=True)
        run(backend.write([Object("ab", [memoryview(b"data")], 1)]))
        assert run(backend.sizes(["ab"])) == [4]
    finally:
        shutil.rmtree(stray) if folder else stray.unlink()

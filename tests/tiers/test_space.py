import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tierd.core.blocks import PAGE, Places
from tierd.tiers.residency import Space

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def pages(extents):
    return [at for start, length in extents for at in range(start, start + length, PAGE)]


@seeded
@given(st.lists(st.integers(-20, 40), max_size=60))
def test_space_hands_out_each_page_once_and_merges_what_comes_back(steps):
    """A step takes that many pages, or else frees an earlier request."""
    size, taken = 128 * PAGE, []
    space = Space(size, [(0, size)])
    for step in steps:
        if 0 < step * PAGE <= space.free_bytes:
            taken.append(space.take(step * PAGE))
            assert len(pages(taken[-1])) == step
        elif taken:
            space.free(taken.pop(step % len(taken)))
        used = [page for extents in taken for page in pages(extents)]
        assert len(used) == len(set(used)) == (size - space.free_bytes) // PAGE
        assert set(used) <= set(range(0, size, PAGE))
    for extents in taken:
        space.free(extents)
    assert space.take(size) == [(0, size)]


@seeded
@given(st.lists(st.integers(1, 7), min_size=1, max_size=8), st.integers(1, 5), st.data())
def test_places_agree_with_a_plain_list_of_pages(lengths, block_pages, data):
    lengths[-1] += -sum(lengths) % block_pages
    starts = data.draw(st.permutations(np.cumsum([0, *lengths[:-1]]).tolist()))
    length_at = dict(zip(sorted(starts), lengths))
    extents = [(start * PAGE, length_at[start] * PAGE) for start in starts]
    blocks = np.reshape(pages(extents), (-1, block_pages))
    chosen = np.array([data.draw(st.booleans()) for _ in blocks])

    places = Places.over(extents, block_pages * PAGE)[chosen]
    assert [pages(each) for each in places.each()] == blocks[chosen].tolist()
    assert pages(places.extents()) == blocks[chosen].ravel().tolist()
    payload = places.payload(block_pages * PAGE - 7)
    assert pages(payload) == pages(places.extents())
    assert sum(length for _, length in payload) == places.size - 7 * len(places)

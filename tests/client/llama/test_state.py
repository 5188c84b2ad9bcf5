"""A state file that is not exactly what the layout says is refused."""

import struct

import pytest

from tests.client.llama.servers import text
from tierd_client.llama.state import BadState, SavedState, learn_layout


@pytest.fixture(params=["full", "hybrid_sliding"])
def saved(start_plain, tmp_path, request):
    """Returns the file of a slot with 20 tokens."""
    server = start_plain("--slot-save-path", tmp_path, kind=request.param)
    server.complete(text(20, 1), n_predict=1, id_slot=1)
    server.call("/slots/1?action=save", {"filename": "state"})
    return tmp_path / "state"


def test_damaged_structure_is_refused(saved):
    good, layout = saved.read_bytes(), learn_layout(saved, False)
    assert len(SavedState(saved, layout).tokens) == 20
    cells = 12 + 4 * 20 + 12  # They follow the header, the tokens, and the streams' counts.

    def with_word(at, word):
        return good[:at] + struct.pack("<i", word) + good[at + 4 :]

    for data in [
        *(good[:length] for length in range(0, len(good), 97)),
        good + bytes(4),
        with_word(0, 1),
        with_word(cells, 1),  # Two cells have the same position.
        with_word(cells + 12 * 19, 25),  # A position has been shifted.
        with_word(cells + 4, 2),  # A cell belongs to two sequences.
        struct.pack("<III", *struct.unpack_from("<II", good), 19) + good[16:],
    ]:
        saved.write_bytes(data)
        with pytest.raises(BadState):
            SavedState(saved, layout)
    saved.write_bytes(with_word(4, 4))
    with pytest.raises(BadState, match="has version 4, and tierd knows only version 2"):
        learn_layout(saved, False)

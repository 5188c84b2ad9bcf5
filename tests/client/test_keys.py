import os

import numpy as np
import pytest

from tests.support.daemon import python
from tierd_client import InvalidArgument, block_keys, namespace_name

# Of the tokens 0 to 7, in blocks of 4. Changing these orphans every stored block.
PLAIN = [
    "81ae579f614b4841713c91189b41154804ebaaee317a99215ab72393b6d1289a",
    "0477f0a9706017ca0ad26f497a821c93a89cec1b4e2f92cc323f7517eb476deb",
]
SALTED = [
    "b0ceaf822aed308e5b617efd2ae08e7d9035d04c84dea37aad4a81e540ee6b85",
    "c10d1f0c637f6a57c45471a650842f0e223c1f7ba6decae97e134ea17cca1e7d",
]


@pytest.mark.parametrize("seed", ["0", "1", "random"])
def test_keys_are_the_same_in_every_process(seed):
    script = """
        from tierd_client import block_keys, namespace_name
        for salt in (None, "user-1"):
            print(*(key.hex() for key in block_keys(range(9), 4, salt)))
        print(namespace_name("m", dtype="bf16", rank=0))
    """
    printed, _ = python(script, env={**os.environ, "PYTHONHASHSEED": seed}).communicate()
    assert printed.split() == [*PLAIN, *SALTED, namespace_name("m", rank=0, dtype="bf16")]


@pytest.mark.parametrize("dtype", ["u1", "<i4", ">i4", "i8"])
def test_keys_do_not_depend_on_how_tokens_are_stored(dtype):
    assert [key.hex() for key in block_keys(np.arange(8, dtype=dtype), 4)] == PLAIN


def test_a_key_covers_the_whole_prefix_and_nothing_after_it():
    first, second = block_keys([1, 2, 3, 4], 2)
    assert block_keys([9, 2, 3, 4], 2)[1] != second
    assert block_keys([1, 2, 3, 9], 2)[0] == first
    assert block_keys([1, 2, 3, 4], 4) != [second]


def test_only_full_blocks_get_keys():
    assert [len(block_keys(range(count))) for count in (0, 15, 16, 17, 32)] == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("tokens", [[[1, 2]], [1.5], "text", 7, [[1], [2, 3]]])
def test_anything_but_one_row_of_integers_is_refused(tokens):
    with pytest.raises(InvalidArgument, match="one row of integers"):
        block_keys(tokens)

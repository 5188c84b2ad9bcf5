"""What the fuzz tests share. `make fuzz` sets FUZZ_SCALE, for a long run on new examples."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_SCALE = int(os.environ.get("FUZZ_SCALE", "1"))


def fuzz(examples):
    return settings(
        max_examples=examples * _SCALE,
        derandomize=_SCALE == 1,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )


@st.composite
def mutated(draw, valid):
    """Valid bytes with a few spans overwritten, inserted or removed, and perhaps cut short."""
    data = bytearray(draw(valid))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        new = draw(st.binary(max_size=4))
        data[at : at + draw(st.just(len(new)) | st.integers(0, 4))] = new
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])

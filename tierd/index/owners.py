"""Which pod last stored or loaded each block."""

from collections.abc import Callable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from tierd.core.blocks import Handles
from tierd.core.columns import column

MAX_PODS = 4096


class Owners:
    """Pods come and go for weeks, so only the latest are remembered. Older blocks have no owner."""

    def __init__(self, length: int) -> None:
        self._number = column(np.uint32, length)
        self._numbers: dict[str, int] = {}  # least recently seen first
        self._names: dict[int, str] = {}
        self._last = 0

    def set(self, handles: Handles, pod: str) -> None:
        number = self._numbers.pop(pod, None)
        if number is None:
            number = self._last = (self._last + 1) % (1 << 32)
            self._names[number] = pod
            if len(self._numbers) >= MAX_PODS:
                del self._names[self._numbers.pop(next(iter(self._numbers)))]
        self._numbers[pod] = number
        self._number[handles] = number

    def get(self, handles: Handles) -> list[str]:
        return [self._names.get(number, "") for number in self._number[handles].tolist()]

    def numbered(self, handles: Handles, number_of: Callable[[str], int]) -> NDArray[np.int64]:
        """Like `get`, with each name turned into a number."""
        own, which = np.unique(self._number[handles], return_inverse=True)
        return np.array([number_of(self._names.get(each, "")) for each in own.tolist()], np.int64)[
            which
        ]

    def latest(self, count: int) -> list[str]:
        return list(islice(reversed(self._numbers), count))

"""The policies, by the names that `ram.policy` and `tierd replay` take."""

from collections.abc import Callable

from tierd.policy.adaptive import Adaptive
from tierd.policy.base import Facts, Policy
from tierd.policy.lru import Lru

POLICIES: dict[str, Callable[[Facts, int], Policy]] = {"lru": Lru, "adaptive": Adaptive}

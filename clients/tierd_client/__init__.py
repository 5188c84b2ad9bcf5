"""The Python client of tierd. Start with `Client`, whose `namespace` gives you `Blocks`.

The engine adapters are in the packages named after their engines, and `adapter` has what they
share. `_transport` is private: it moves calls and bytes between this process and the daemon.
"""

from tierd_client._transport.windows import Window
from tierd_client.blocks import Blocks, Found, Holder, Purged
from tierd_client.client import Client
from tierd_client.errors import (
    CudaUnavailable,
    InvalidArgument,
    OutOfResources,
    Refused,
    TierdError,
    Timeout,
    Unavailable,
    Unsupported,
    WindowRevoked,
)
from tierd_client.keys import block_keys, namespace_name

__all__ = [
    "Blocks",
    "Client",
    "CudaUnavailable",
    "Found",
    "Holder",
    "InvalidArgument",
    "OutOfResources",
    "Purged",
    "Refused",
    "TierdError",
    "Timeout",
    "Unavailable",
    "Unsupported",
    "Window",
    "WindowRevoked",
    "block_keys",
    "namespace_name",
]

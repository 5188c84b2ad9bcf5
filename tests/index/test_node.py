"""The node's index, on its own."""

import pytest

from tierd.core.blocks import NamespaceId
from tierd.core.errors import StartError
from tierd.index.node import NodeIndex


def test_namespace_cannot_be_recovered_under_another_salt():
    index, id = NodeIndex(1024), NamespaceId("default", "m", 1)
    with index.open(id, salt=1), pytest.raises(StartError, match="before the disk"):
        index.open(id, salt=2).__enter__()
    assert not index.namespaces

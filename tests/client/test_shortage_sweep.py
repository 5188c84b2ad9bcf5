"""Each shortage, of each depth, on each transport. The moments and the first calls take turns.

FUZZ_SCALE makes that many passes, each with other turns.
"""

import os
from itertools import product

import pytest

from tests.support.daemon import free_port, python
from tests.support.shortage import MOMENTS, TRANSPORTS, Engine, failed_cases, start_daemon_for_cases

pytestmark = pytest.mark.abuse

LEFT = {
    "descriptors": (0, 1, 2, 3, 4, 5, 8, 9),
    "threads": (0, 1, 2, 3, 8, 10),
    "address_space": (0, 1, 6, 13, 30, 110),  # MiB
}


@pytest.mark.parametrize("shortage", LEFT)
def test_no_shortage_aborts_hangs_or_lasts(start_daemon, shortage):
    passes = range(int(os.environ.get("FUZZ_SCALE", 1)))
    cases = [
        (
            *(shortage, left, transport),
            MOMENTS[(turn + depth + 2 * way) % len(MOMENTS)],
            Engine.CALLS[(turn // len(MOMENTS) + 5 * depth + way) % len(Engine.CALLS)],
        )
        for turn, (depth, left), (way, transport) in product(
            passes, enumerate(LEFT[shortage]), enumerate(TRANSPORTS)
        )
    ]
    assert failed_cases(start_daemon_for_cases(start_daemon), cases) == []


def test_messages_that_do_not_fit_the_address_space_are_errors(start_daemon):
    daemon = start_daemon(grpc=f"127.0.0.1:{free_port()}", ram_size="256Mi")
    script = """
        import sys
        from tests.support.data import chain
        from tests.support.shortage import address_space, works
        from tierd_client import Client
        client, data = Client(sys.argv[1]), bytearray(70 << 20)
        large, small = client.namespace("large", len(data)), client.namespace("small", 8)
        one, many = chain("a", 1), chain("b", 16384)
        calls = (
            lambda: large.put(one, data),
            lambda: large.get(one, data),
            lambda: small.lookup(many),
            lambda: small.put(many, memoryview(data)[: 8 * len(many)]),
        )
        assert works(calls[0])
        for left in (0, 1, 2, 4, 10, 40, 100, 170, 240, 300):
            with address_space(left):
                for call in calls:
                    works(call)
        assert all(map(works, calls))
    """
    for address in (daemon.address, daemon.settings["grpc"]):
        with python(script, address) as engine:
            assert engine.wait() == 0

import os
import subprocess
import sys

from tests.client.vllm.serve.engine import FORKED
from tests.support.tools import ROOT


def test_round_robin_hits_through_a_peer_and_the_prefix_aware_router_at_home(weights):
    flags = "--dtype=float32 --enforce-eager --max-model-len=1024 --kv-cache-memory-bytes=100000000"
    command = [sys.executable, "examples/two_nodes.py", weights, *flags.split()]
    path = {"PATH": f"{os.environ['PATH']}:{ROOT / '.tools/bin'}"}
    print(table := subprocess.check_output(command, text=True, env=os.environ | path | FORKED))
    _, *rows, verdict = table.splitlines()
    (rr_ram, rr_peer), (ram, peer) = ([int(cell) for cell in row.split()[1:3]] for row in rows)
    assert rr_peer > 0 == peer and ram == rr_ram + rr_peer
    assert verdict == "the replies are the same"

import os
import subprocess
import sys

from tests.client.vllm.serve.engine import ONE_RANK


def test_the_chat_example_loads_every_turn_after_the_first(weights):
    flags = "--dtype=float32 --enforce-eager --max-model-len=1024 --kv-cache-memory-bytes=100000000"
    command = [sys.executable, "examples/vllm_chat.py", weights, *flags.split()]
    table = subprocess.check_output(command, text=True, env=os.environ | ONE_RANK)
    turns = [[float(cell) for cell in row.split()[1:4]] for row in table.splitlines()[1:]]
    assert len(turns) == 4 and turns[0][1] == 0
    assert all(loaded > prompt / 2 for prompt, loaded, _ in turns[1:])

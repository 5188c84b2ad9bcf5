"""`kv_hints`, which only AsyncLLM takes."""

import asyncio
from itertools import count

import pytest
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from tests.client.vllm.serve.engine import NAME, ONE_RANK, download
from tests.client.vllm.shapes.cluster import tierd
from tests.support.daemon import eventually


@pytest.fixture
def generate(nodes, monkeypatch):
    """Runs a prompt with at most one action."""
    for variable in (ONE_RANK | {"TORCHDYNAMO_DISABLE": "1"}).items():
        monkeypatch.setenv(*variable)
    arguments = AsyncEngineArgs(
        model=str(download()),
        served_model_name=NAME,
        dtype="float32",
        enforce_eager=True,
        block_size=32,
        max_model_len=1024,
        kv_cache_memory_bytes=100_000_000,
        kv_transfer_config=KVTransferConfig(**tierd(address=nodes[0].daemon.address)),
    )
    sampling, ids = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), map(str, count())

    async def run(prompt, action, **payload):
        hints = KvHintsEnvelope("0.1", next(ids), [KvHintAction("1", action, "1.0", payload)])
        outputs = engine.generate({"prompt_token_ids": prompt}, sampling, next(ids), kv_hints=hints)
        return list([each async for each in outputs][-1].outputs[0].token_ids)

    with asyncio.Runner() as runner:
        engine = AsyncLLM.from_engine_args(arguments)
        yield lambda *given, **payload: runner.run(run(*given, **payload))
        engine.shutdown()


def test_a_retain_is_a_pin_that_expires_and_a_release_ends_it(generate, nodes, tell):
    def is_pinned():
        return node.client.status().pinned_bytes > 0

    node, (prompt, expected) = nodes[0], tell("leased")
    assert generate(prompt, "cpu.retain", lease_id="a", ttl_s=600) == expected
    eventually(is_pinned)
    ((blocks, keys),) = node.chains(prompt)
    assert blocks.demote(keys) == 0
    generate([1, 2, 3], "cpu.release", lease_id="a")  # Any request can release it.
    eventually(lambda: not is_pinned())
    node.demote(prompt)

    assert generate(prompt, "cpu.retain", lease_id="b", ttl_s=3) == expected
    eventually(is_pinned)
    assert blocks.lookup(keys).tiers == ["ram"] * 2
    eventually(lambda: not is_pinned())

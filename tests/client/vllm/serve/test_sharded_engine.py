"""One engine with three ranks, sliding-window layers between its full ones, and LoRA."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from tests.client.vllm.serve.cache import story
from tests.client.vllm.serve.engine import NAME
from tests.support.daemon import eventually
from tierd_client.router import stored_models

NAMESPACES = 6  # two KV groups on each rank
WINDOWS = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"] * 15}


@pytest.fixture(scope="module")
def engine(start_engine, weights, cache):
    cache.daemon.start()
    flags = ["--hf-overrides", json.dumps(WINDOWS), "--enable-lora"]
    options = {"chunk_bytes": 1 << 19}
    return start_engine(weights, *flags, pod="sharded", options=options, ranks=3).ready()


def test_every_rank_loads_all_of_its_full_layers_and_one_window(engine, cache):
    prompt = story(engine, "seven green herons", chunks=3)
    expected = engine.generate(prompt)
    cache.wait_for(prompt, NAMESPACES)
    assert cache.generate(engine, prompt) == (expected, 3 * (3 + 1))
    cache.demote(prompt)
    assert stored_models(cache.client, NAME)[0].promote(prompt) == 3 + 1
    assert cache.generate(engine, prompt) == (expected, 3 * (3 + 1))
    cache.replace_with_zeros(prompt)
    assert engine.generate(prompt) != expected


def test_a_lost_shard_is_a_miss_and_is_stored_again(engine, cache, prompt):
    expected = engine.generate(prompt)
    cache.wait_for(prompt, NAMESPACES)
    (lost,) = (blocks for blocks, _ in cache.chains(prompt) if blocks.name.endswith("/w0/1of3"))
    lost.purge()
    assert cache.generate(engine, prompt) == (expected, 0)
    cache.wait_for(prompt, NAMESPACES)
    assert cache.generate(engine, prompt) == (expected, 3 * (2 + 1))


def test_a_lora_overwritten_at_its_path_misses(engine, cache, prompt, tmp_path):
    def load(seed):
        write_adapter(tmp_path, seed)
        body = {"lora_name": "tuned", "lora_path": str(tmp_path), "load_inplace": True}
        engine.call("/v1/load_lora_adapter", body)

    def stored():
        lora_id = re.findall(r"lora_id (\w+)", engine.log)[-1]
        return cache.has(prompt, NAMESPACES, lora_id=lora_id)

    base = engine.generate(prompt)
    cache.wait_for(prompt, NAMESPACES)
    load(seed=1)
    first, served = cache.generate(engine, prompt, model="tuned")
    assert served == 0 and first != base
    eventually(stored)

    write_adapter(tmp_path, seed=2)  # which the workers have not loaded yet
    assert cache.generate(engine, prompt, model="tuned") == (first, 9)
    load(seed=2)
    engine.generate(prompt, model="tuned", forget=False)  # on KV that vLLM kept from the old one
    second, served = cache.generate(engine, prompt, model="tuned")
    assert served == 0 and second != first
    eventually(stored)
    assert cache.generate(engine, prompt, model="tuned") == (second, 9)
    load(seed=1)
    assert cache.generate(engine, prompt, model="tuned") == (first, 9)


def write_adapter(folder, seed):
    random, tensors = torch.Generator().manual_seed(seed), {}
    for layer in range(30):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        tensors[f"{name}.lora_A.weight"] = torch.randn(8, 576, generator=random) / 4
        tensors[f"{name}.lora_B.weight"] = torch.randn(192, 8, generator=random) / 4
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))

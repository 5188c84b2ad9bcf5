"""Each causal architecture of transformers gives the uncached tokens from a hit, or is refused."""

import copy

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.client.transformers.architectures.tiny import build
from tests.support.daemon import python
from tierd_client import Unsupported
from tierd_client.transformers import PrefixCache
from tierd_client.transformers.shapes import cache_argument

# The first needs timm, and the second's default config is invalid. Neither is a plain text model.
KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {"gemma3n", "gemma4_assistant"})
# An architecture may be refused for what it is.
NATURES = (
    "not only keys and values",
    "takes images or sound",
    "has no key-value cache",
)
# Any other refusal could hide a broken test model or a false alarm, so it is expected by name.
REFUSALS = {
    "going on from a prefix gives other keys": """camembert data2vec-text roberta xmod
        roberta-prelayernorm xlm-roberta xlm-roberta-xl""",
    "depend on later tokens": "xlm",
    "does not keep keys and values for each token": "cpmant dory",
    "does not run on a DynamicCache": "musicgen musicgen_melody prophetnet xlstm",
    "does not describe a DynamicCache": "blt",
    "sliding_window that only its cache applies": "moshi",
}
GREEDY = {"max_new_tokens": 4, "do_sample": False}
IN_FULL = {**GREEDY, "return_dict_in_generate": True, "output_logits": True}
IDS = torch.randint(3, 128, (1, 70), generator=torch.Generator().manual_seed(1))

cached = {}


def assert_same(output, expected):
    assert torch.equal(output.sequences, expected.sequences)
    ours, theirs = torch.stack(output.logits), torch.stack(expected.logits)
    assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_architecture_gives_the_uncached_tokens_or_is_refused(client, kind):
    model, cached[kind] = build(kind), False
    try:
        first = PrefixCache(client, model, 16)
    except Unsupported as error:
        causes = [cause for cause, kinds in REFUSALS.items() if kind in kinds.split()] or NATURES
        assert type(model).__name__ in str(error)
        assert any(cause in str(error) for cause in causes), error
        return
    first.generate(torch.cat([IDS[:, :50], IDS[:, :9]], 1), **GREEDY)

    # Another instance of the model starts from the blocks of that other prompt.
    model, fed = build(kind), []
    plain = copy.deepcopy(model)
    expected, prefixes = plain.generate(IDS, **IN_FULL), PrefixCache(client, model, 16)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: fed.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    for restored in (48, 64):
        fed.clear()
        assert_same(prefixes.generate(IDS, **IN_FULL), expected)
        assert fed[0] == 70 - restored

    for options in ({}, {"use_cache": False}, {"prompt_lookup_num_tokens": 3}, {"num_beams": 2}):
        cache = prefixes.restore(IDS)
        assert cache.get_seq_length() == 64
        output = model.generate(IDS, **GREEDY, **options, **{cache_argument(model): cache})
        assert torch.equal(output, plain.generate(IDS, **GREEDY, **options)), options
        if "num_beams" not in options:
            assert prefixes.save(output, cache) == 64, options
    cached[kind] = True


def test_another_process_finds_the_same_namespaces(client, roomy_daemon):
    kinds = ("llama", "gemma3_text", "gpt_oss", "deepseek_v3", "gpt2")
    script = f"""
        from tests.client.transformers.architectures.tiny import build
        from tierd_client import Client
        from tierd_client.transformers import PrefixCache
        for kind in {kinds}:
            print(PrefixCache(Client({roomy_daemon.address!r}), build(kind)).blocks.name)"""
    said, _ = python(script).communicate()
    assert said.split() == [PrefixCache(client, build(kind)).blocks.name for kind in kinds]


def test_most_architectures_were_cached():
    """It counts the results above, so run the whole file in one process."""
    assert sorted(cached) == KINDS
    assert sum(cached.values()) > 0.6 * len(KINDS) > 60
    assert all(cached[kind] for kind in ("llama", "mistral", "qwen3", "gemma3_text", "gpt_oss"))

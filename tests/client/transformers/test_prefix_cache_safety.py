"""However a model is called or changed, it gives its uncached tokens and stores no wrong KV."""

import copy
import json
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig

from tests.client.transformers.test_prefix_cache import build, prompt
from tierd_client import Unsupported, block_keys
from tierd_client.adapter.weights import WeightsHasher
from tierd_client.keys import namespace_name
from tierd_client.transformers import PrefixCache, prefix_cache, shapes
from tierd_client.transformers.shapes import cache_argument, cache_tensors, compute, forward

IDS = prompt("cpu")
NEW = {"max_new_tokens": 12}
PADDED = (torch.arange(70) >= 5).long()[None]


def llama(**settings):
    return build("llama", "cpu", **settings)


def seeded(generate, *args, **options):
    torch.manual_seed(3)
    return generate(*args, **options)


def in_three_steps(prefixes, model, ids, **options):
    cache = prefixes.restore(ids)
    return seeded(model.generate, ids, **NEW, **options, **{cache_argument(model): cache}), cache


def stored(prefixes, ids, model=None):
    """How many tokens of `ids` hit. Their KV must be what the model computes."""
    cache = prefixes.restore(ids := torch.cat([ids[:1], ids[:1, :1]], 1))
    length = cache.get_seq_length()
    for ours, right in zip(cache_tensors(cache), compute(model or llama(), ids[0].numpy())):
        torch.testing.assert_close(ours, right[:, :, :length], atol=1e-3, rtol=1e-3)
    return length


def first_feeds(model):
    fed = []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: fed.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    return fed


@pytest.fixture
def model():
    return llama()


@pytest.fixture
def prefixes(client, model):
    return PrefixCache(client, model, 16)


@pytest.fixture(params=["miss", "hit"])
def held(request, prefixes):
    """How many tokens of IDS are stored to begin with."""
    if request.param == "hit":
        prefixes.generate(IDS[:, :40], max_new_tokens=1)
    return 32 * (request.param == "hit")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2},
        {"attention_mask": torch.ones_like(IDS), "guidance_scale": 1.0},
        {"num_beams": 3},
        {"num_return_sequences": 2, "do_sample": True},
        {"generation_config": GenerationConfig(num_beams=2, num_return_sequences=2)},
        {"cache_implementation": "dynamic", cache_argument(llama()): None},
    ],
    ids=lambda options: ",".join(options),
)
def test_generate_hits_with_options_that_only_choose_tokens(prefixes, model, options, caplog):
    expected, fed = seeded(llama().generate, IDS, **NEW, **options), first_feeds(model)
    for rest in (70, 6):
        fed.clear()
        assert torch.equal(seeded(prefixes.generate, IDS, **NEW, **options), expected)
        assert fed[0] == rest
    several = options.keys() & {"num_beams", "num_return_sequences", "generation_config"}
    assert stored(prefixes, expected) == (64 if several else 80)  # of several, only the prompt
    assert "tierd" not in caplog.text


BYPASSED = {
    "use_cache": lambda: {"use_cache": False},
    "prompt_lookup_num_tokens": lambda: {
        "generation_config": GenerationConfig(prompt_lookup_num_tokens=4)
    },
    "assistant_model": lambda: {"assistant_model": llama(seed=1)},
    "prefill_chunk_size": lambda: {"prefill_chunk_size": 8},
    "attention_mask": lambda: {"attention_mask": PADDED},
    "pad token": lambda: {"pad_token_id": int(IDS[0, 3])},
    "position_ids": lambda: {"position_ids": torch.arange(70)[None] * 2},
    "inputs_embeds": lambda: {"inputs_embeds": llama().model.embed_tokens(IDS.flip(1))},
    "cache_implementation": lambda: {"cache_implementation": "static"},
    "guidance_scale": lambda: {"guidance_scale": 2.0},
    "output_hidden_states": lambda: {"output_hidden_states": True},
    "is_causal": lambda: {"is_causal": False},
    "custom_generate": lambda: {"custom_generate": lambda model, ids, **_: ids.flip(1)},
    "past_key_values": lambda: {"past_key_values": DynamicCache()},
}


@pytest.mark.filterwarnings("ignore:.*past_key_values")
@pytest.mark.parametrize("cause", BYPASSED)
def test_generate_bypasses_any_other_option_and_says_so_once(prefixes, cause, caplog):
    prefixes.generate(IDS[:, :40], max_new_tokens=1)
    expected = llama().generate(IDS, max_new_tokens=3, **BYPASSED[cause]())
    for _ in range(2):
        assert torch.equal(prefixes.generate(IDS, max_new_tokens=3, **BYPASSED[cause]()), expected)
    assert stored(prefixes, IDS) == 32
    (told,) = [line for line in caplog.messages if line.startswith("tierd")]
    assert cause in told


def test_generate_reads_the_models_own_options(prefixes, model, caplog):
    model.generation_config.prompt_lookup_num_tokens = 4
    assert torch.equal(prefixes.generate(IDS, **NEW), llama().generate(IDS, **NEW))
    assert stored(prefixes, IDS) == 0 and "prompt_lookup_num_tokens" in caplog.text


def test_generate_takes_a_batch_a_list_a_salt_and_a_streamer(prefixes, model):
    batch, streamed = torch.cat([IDS, IDS.flip(1)]), []
    expected = llama().generate(batch, **NEW)
    assert torch.equal(prefixes.generate(batch, **NEW), expected)
    assert torch.equal(prefixes.generate(IDS[0].tolist(), salt="ann", **NEW), expected[:1])
    assert [prefixes.restore(IDS, salt).get_seq_length() for salt in (None, "ann")] == [0, 64]
    streamer = SimpleNamespace(put=lambda ids: streamed.append(ids.flatten()), end=lambda: None)
    prefixes.generate(IDS, salt="ann", streamer=streamer, **NEW)
    assert torch.equal(torch.cat(streamed), expected[0])


def test_checkpoint_saved_without_use_cache_hits_in_either_way(client, tmp_path):
    llama(use_cache=False).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    prefixes, expected = PrefixCache(client, model, 16), llama().generate(IDS, **NEW)
    for _ in range(2):
        output, cache = in_three_steps(prefixes, model, IDS)
        assert torch.equal(output, expected) and prefixes.save(output, cache) == 80
        assert stored(prefixes, output) == 80
    fed = first_feeds(model)
    assert torch.equal(prefixes.generate(IDS, **NEW), expected) and fed[:2] == [6, 1]


@pytest.mark.parametrize(
    "name", ["use_cache", "prompt_lookup_num_tokens", "assistant_model", "prefill_chunk_size"]
)
def test_restored_cache_is_right_when_fed_drafts_or_tokens_again(prefixes, model, held, name):
    output, cache = in_three_steps(prefixes, model, IDS, **BYPASSED[name]())
    assert torch.equal(output, llama().generate(IDS, **NEW))
    assert prefixes.save(output, cache) == stored(prefixes, output) == 80


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"num_return_sequences": 2, "do_sample": True}], ids=str
)
def test_restored_cache_serves_several_sequences_but_is_not_saved(prefixes, model, held, options):
    output, cache = in_three_steps(prefixes, model, IDS, **options)
    assert torch.equal(output, seeded(llama().generate, IDS, **NEW, **options))
    with pytest.raises(Unsupported, match="more than one sequence"):
        prefixes.save(output[0], cache)
    assert stored(prefixes, output) == held


@pytest.mark.parametrize("cause", ["attention_mask", "position_ids", "inputs_embeds", "is_causal"])
def test_call_that_is_not_plain_refuses_a_hit_and_is_not_saved(
    prefixes, model, held, cause, caplog
):
    if held:
        with pytest.raises(Unsupported, match=cause):
            in_three_steps(prefixes, model, IDS, **BYPASSED[cause]())
    else:
        output, cache = in_three_steps(prefixes, model, IDS, **BYPASSED[cause]())
        assert prefixes.save(output, cache) == 0 and cause in caplog.text
    assert stored(prefixes, IDS) == held


def test_padded_conversation_goes_on_in_a_restored_cache_that_missed(prefixes, model):
    output, cache = in_three_steps(prefixes, model, IDS, attention_mask=PADDED)
    ids = torch.cat([output, IDS[:, :9]], 1)
    options = {"attention_mask": (torch.arange(91) >= 5).long()[None], **NEW}
    output = model.generate(ids, **options, **{cache_argument(model): cache})
    assert torch.equal(output, llama().generate(ids, **options))


def test_blocks_of_the_first_release_miss(client, prefixes, model):
    settings = model.config.to_dict() | {"attention": "sdpa", "_name_or_path": ""}
    name = namespace_name(
        "llama",
        layout=[(2, 16, "torch.float32")] * 4,
        weights=WeightsHasher(model).digest(),
        config=json.dumps(settings, sort_keys=True, default=str),
        training=False,
        transformers=transformers.__version__,
    )
    old = client.namespace(name, prefixes.blocks.block_bytes)
    assert old.put(block_keys(IDS[0], 16), bytes(4 * old.block_bytes)) == 4
    assert stored(prefixes, IDS) == 0


@pytest.mark.parametrize("origin", ["restore", "copy", "caller"])
def test_save_takes_only_the_tokens_that_made_the_cache(prefixes, model, origin, caplog):
    cache = DynamicCache() if origin == "caller" else prefixes.restore(IDS)
    forward(model, IDS, cache)
    cache = copy.deepcopy(cache) if origin == "copy" else cache
    other = IDS.clone()
    other[0, 20] += 1
    assert [prefixes.save(ids, cache) for ids in (IDS[:, :40], IDS[:, :50], other)] == [0, 0, 0]
    assert stored(prefixes, IDS) == stored(prefixes, other) == 0
    assert caplog.text.count("holds more tokens") == caplog.text.count("is not the KV of") == 1
    assert prefixes.save(IDS, cache) == stored(prefixes, IDS) == 64


@pytest.mark.parametrize("inference", [False, True])
def test_cache_changed_out_of_sight_is_not_saved(prefixes, model, inference):
    edited, other_model, embedded = (prefixes.restore(IDS) for _ in range(3))
    with torch.inference_mode(inference):
        forward(model, IDS, edited)
        edited.layers[1].values[:, :, 3] = 0
    forward(llama(seed=1), IDS, other_model)
    model.model(inputs_embeds=torch.rand(1, 70, 64), **{cache_argument(model): embedded})
    assert [prefixes.save(IDS, each) for each in (edited, other_model, embedded)] == [0, 0, 0]


@contextmanager
def scaled(model):
    model.model.layers[0].self_attn.scaling *= 2
    yield
    model.model.layers[0].self_attn.scaling /= 2


@contextmanager
def replaced_forward(model):
    model.model.layers[0].mlp.forward = torch.tanh
    yield
    del model.model.layers[0].mlp.forward


@contextmanager
def dropout(model):
    model.train()
    yield
    model.eval()


def steered(model):
    return model.model.layers[0].mlp.register_forward_hook(lambda *call: call[2] + 1)


def autocast(_):
    return torch.autocast("cpu", torch.bfloat16)


@pytest.mark.parametrize("change", [scaled, replaced_forward, dropout, steered, autocast])
def test_passing_change_neither_uses_nor_poisons_the_plain_blocks(client, change):
    model, other = llama(attention_dropout=0.5), IDS.flip(1)
    prefixes = PrefixCache(client, model, 16)
    prefixes.generate(IDS, **NEW)
    hit, miss = prefixes.restore(IDS), prefixes.restore(other)
    with change(model):
        with pytest.raises(Unsupported, match="does not fit this call"):
            model.generate(IDS, **NEW, **{cache_argument(model): hit})
        forward(model, other, miss)
        assert prefixes.restore(IDS).get_seq_length() == 0
        output = seeded(prefixes.generate, other, **NEW)
        assert torch.equal(output, seeded(model.generate, other, **NEW))
    assert prefixes.save(other, miss) == 0
    assert [stored(prefixes, IDS), stored(prefixes, other)] == [64, 0]


def test_hook_that_is_there_for_one_step_keeps_the_cache_from_being_saved(prefixes, model):
    forward(model, IDS[:, :63], cache := prefixes.restore(IDS))
    with steered(model):
        forward(model, IDS[:, 63:64], cache)
    assert prefixes.save(IDS, cache) == 0


def rewriting(model):
    return model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"input_ids": kwargs["input_ids"] // 2}),
        with_kwargs=True,
    )


def test_hook_that_rewrites_the_prompt_gets_no_hit(prefixes, model):
    prefixes.generate(IDS, **NEW)
    rewriting(model)
    with pytest.raises(Unsupported, match="hook on the model changes its input_ids"):
        in_three_steps(prefixes, model, IDS)
    assert torch.equal(prefixes.generate(IDS, **NEW), model.generate(IDS, **NEW))


def test_hook_that_rewrites_the_inputs_after_restore_poisons_nothing(prefixes, model, held):
    cache, own = prefixes.restore(IDS), DynamicCache()
    with rewriting(model):
        with pytest.raises(Unsupported, match="after restore") if held else nullcontext():
            forward(model, IDS[:, held:], cache)
        forward(model, IDS, own)
        assert prefixes.save(IDS, cache) == prefixes.save(IDS, own) == 0
    assert stored(prefixes, IDS) == held


def test_generate_that_someone_has_wrapped_is_bypassed(prefixes, model, held):
    def wrapper(ids, plain=model.generate, **options):
        with steered(model):
            return plain(torch.cat([IDS[:, -9:], ids], 1), **options)

    model.generate = wrapper
    assert torch.equal(prefixes.generate(IDS, **NEW), wrapper(IDS, **NEW))
    assert stored(prefixes, IDS) == held


def test_processor_that_changes_the_model_for_some_steps_poisons_nothing(prefixes, model):
    def processor(ids, scores):
        if ids.shape[1] == 70:
            hooks.append(steered(model))
        elif ids.shape[1] == 78:
            hooks[0].remove()
        return scores

    hooks = []
    assert stored(prefixes, prefixes.generate(IDS, logits_processor=[processor], **NEW)) == 64


def test_text_that_repeats_goes_on_from_its_prefix(prefixes, model):
    ids = IDS[:, :16].repeat(1, 5)
    prefixes.generate(ids[:, :33], max_new_tokens=1)
    logits = forward(model, ids[:, 32:], cache := prefixes.restore(ids[:, :33])).logits
    assert cache.get_seq_length() == 80
    torch.testing.assert_close(logits, llama()(ids).logits[:, 32:], atol=1e-3, rtol=1e-3)


def test_caller_may_copy_a_prefix_for_a_batch_that_shares_it(prefixes, model, held):
    batch = torch.cat([IDS, torch.cat([IDS[:, :40], IDS[:, :30]], 1)])
    (cache := prefixes.restore(IDS[:, :40])).batch_repeat_interleave(2)
    output = model.generate(batch, **NEW, **{cache_argument(model): cache})
    assert torch.equal(output, llama().generate(batch, **NEW))


def test_generate_takes_transformers_names_and_a_checkpoints_own_entries(prefixes, model):
    config, fed = model.generation_config, first_feeds(model)
    config.chat_format, config.use_cache, config.max_new_tokens = "chatml", False, 2
    expected = llama().generate(IDS, max_new_tokens=2)
    assert torch.equal(prefixes.generate(inputs=IDS), expected)
    assert torch.equal(prefixes.generate(IDS, config), expected) and fed == [70, 1, 6, 1]


def test_random_draws_of_another_thread_are_not_blamed_on_the_model(client, monkeypatch):
    def compute_beside_a_sampler(*arguments, **options):
        draws.append(torch.rand(1).item())
        return compute(*arguments, **options)

    draws = []
    monkeypatch.setattr(shapes, "compute", compute_beside_a_sampler)
    (prefixes := PrefixCache(client, llama(), 16)).generate(IDS, **NEW)
    assert stored(prefixes, IDS) == 64 and len(set(draws)) == len(draws)


def test_call_keeps_its_namespace_when_another_thread_moves_on(prefixes, model, monkeypatch):
    def then_under_autocast(cache):
        with autocast(model):
            prefixes.restore(IDS)
        return cache_tensors(cache)

    with monkeypatch.context() as patch:
        patch.setattr(prefix_cache, "cache_tensors", then_under_autocast)
        prefixes.generate(IDS, **NEW)
    assert stored(prefixes, IDS) == 64


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_model_that_was_just_trained_with_checkpointing_hits(prefixes, model):
    model.gradient_checkpointing_enable()
    assert torch.equal(prefixes.generate(IDS, **NEW), llama().generate(IDS, **NEW))
    assert stored(prefixes, IDS) == 64


def test_model_with_hub_kernels_hits_in_a_namespace_of_its_own(prefixes, model):
    kernels = pytest.importorskip("kernels")

    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            return torch.nn.functional.rms_norm(hidden_states, (64,), self.weight, 1e-6)

    class StandInRepository:
        def load(self):
            return Norm

    prefixes.generate(IDS, **NEW)
    with kernels.use_kernel_mapping(
        {"RMSNorm": {"cpu": StandInRepository()}}, inherit_mapping=False
    ):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
    assert model.model.norm.forward.__func__ is Norm.forward
    assert stored(prefixes, IDS) == 0
    prefixes.generate(IDS, **NEW)
    assert stored(prefixes, IDS) == 64


def test_collecting_hidden_states_once_does_not_end_the_hits(prefixes, model):
    prefixes.generate(IDS, **NEW)
    model(IDS, output_hidden_states=True)
    assert stored(prefixes, IDS) == 64


class Slotted:
    __slots__ = ("weight",)

    def __init__(self, weight):
        self.weight = weight


HIDING_PLACES = {
    "attribute": lambda layer, tensor: setattr(layer, "packed", tensor),
    "buffer": lambda layer, tensor: layer.register_buffer("packed", tensor, persistent=False),
    "containers": lambda layer, tensor: setattr(layer, "packed", {"a": [(tensor,)]}),
    "array": lambda layer, tensor: setattr(layer, "packed", tensor.numpy()),
    "kernel": lambda layer, tensor: setattr(layer, "kernel", Slotted(tensor)),
    "closure": lambda layer, tensor: setattr(layer, "kernel", lambda x: x @ tensor),
    "on a parameter": lambda layer, tensor: setattr(layer.weight, "scales", tensor),
    "transposed": lambda layer, tensor: setattr(layer, "packed", tensor.t()),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_weights_outside_the_parameters_count(client, place):
    def holding(tensor):
        HIDING_PLACES[place]((model := llama()).model.layers[0].self_attn.k_proj, tensor)
        return PrefixCache(client, model, 16)

    holding(torch.ones(4, 4)).generate(IDS, max_new_tokens=1)
    prefixes = holding(tensor := torch.ones(4, 4))
    assert stored(prefixes, IDS) == 64
    tensor.data.mul_(2)
    assert stored(prefixes, IDS) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.scales["a"].append(2.0),
        lambda layer: layer.scales.update(b=layer.scales.pop("a")),
        lambda layer: setattr(layer.kernel, "scale", 2.0),
        lambda layer: setattr(layer, "bias", torch.nn.Parameter(torch.ones(32))),
        lambda layer: setattr(layer, "__class__", type("Other", (torch.nn.Linear,), {})),
    ],
    ids=["list", "dict", "object", "parameter", "class"],
)
def test_state_changed_in_place_misses(client, change):
    model = with_k_proj(scales={"a": [1.0]}, kernel=SimpleNamespace(scale=1.0))
    (prefixes := PrefixCache(client, model, 16)).generate(IDS, **NEW)
    assert stored(prefixes, IDS) == 64
    change(model.model.layers[0].self_attn.k_proj)
    assert prefixes.restore(IDS).get_seq_length() == 0


def with_k_proj(**attributes):
    model = llama()
    for name, value in attributes.items():
        setattr(model.model.layers[0].self_attn.k_proj, name, value)
    return model


def with_weight(tensor):
    return with_k_proj(weight=torch.nn.Parameter(tensor, requires_grad=False))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ao.quantization.quantize_dynamic(llama()), "quantize_dynamic"),
        (lambda: with_weight(torch.empty(0)), "k_proj.weight is empty"),
        (lambda: with_weight(torch.empty(32, 64, device="meta")), "k_proj.weight on meta"),
        (lambda: with_weight(torch.ones(32, 64).to_sparse()), "k_proj.weight: .* sparse"),
        (lambda: with_k_proj(kernel=memoryview(b"weights")), "k_proj.kernel is a memoryview"),
        (lambda: with_k_proj(adapter_layer_names=("lora_A",)), "PEFT"),
        (lambda: llama(is_causal=False), "depend on later tokens"),
        (lambda: llama(sliding_window=24), "sliding_window"),
    ],
)
def test_model_whose_kv_cannot_be_vouched_for_is_refused_by_name(client, make, cause):
    with pytest.raises(Unsupported, match=f"LlamaForCausalLM .*{cause}"):
        PrefixCache(client, make())


def test_generate_bypasses_a_model_that_has_become_uncacheable(prefixes, model, caplog):
    prefixes.generate(IDS, **NEW)
    model.model.layers[0].kernel = memoryview(b"weights")
    fed = first_feeds(model)
    assert torch.equal(prefixes.generate(IDS, **NEW), llama().generate(IDS, **NEW))
    assert fed[0] == 70 and "may hide weights" in caplog.text

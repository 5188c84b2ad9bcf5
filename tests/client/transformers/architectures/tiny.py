"""Builds any of transformers' causal architectures at a tiny size, with random weights."""

from functools import cache

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
)

LAYERS = 4
# A config takes each of these that it has.
_SIZES = {
    128: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len",
    64: """hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim embedding_size
        intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff d_inner
        dense_intermediate_size intermediate_size_mlp shared_intermediate_size
        prefix_dense_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size""",
    24: "sliding_window attention_chunk_size window_size sliding_window_size",
    16: """head_dim kv_channels kv_lora_rank q_lora_rank v_head_dim global_head_dim swa_head_dim
        hidden_size_per_layer_input""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads
        decoder_attention_heads encoder_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts zero_expert_num""",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    None: "eos_token_id forced_eos_token_id",
    0.2: "initializer_range init_std",
}
_FLAGS = {"is_decoder": True, "tie_word_embeddings": False, "use_cache": True}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_LATENT = {"head_dim": 8}  # the part of a head that RoPE turns
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
# What else a config needs to be consistent at that size.
_SPECIAL = {
    "axk1": _LATENT,
    "big_bird": {"attention_type": "original_full"},
    "blenderbot": {"encoder_layers": LAYERS},
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v3": _LATENT,
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": _LATENT,
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "youtu": _LATENT,
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def build(kind):
    if kind.startswith("dots3_note"):  # It does not shrink, and is refused before it would run.
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(CONFIG_MAPPING[kind]())
    config = _shrunk(CONFIG_MAPPING[kind])
    if kind.startswith("musicgen"):  # Its causal model takes only the decoder's config.
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config.decoder).eval()
    _check_size(kind)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


@cache
def _check_size(kind):
    """A new architecture with sizes of its own could fill the memory."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(_shrunk(CONFIG_MAPPING[kind])).num_parameters()
    assert size < 20_000_000, f"{kind} still has {size:,} parameters: add its sizes here"


def _shrunk(kind):
    defaults = vars(kind())
    settings = {name: LAYERS for name in _DEPTHS if name in defaults}
    settings |= {name: flag for name, flag in _FLAGS.items() if name in defaults}
    for size, names in _SIZES.items():
        settings |= {name: size for name in names.split() if name in defaults}
    for name, value in defaults.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(type(value))
    return kind(**settings | _SPECIAL.get(kind.model_type, {}))

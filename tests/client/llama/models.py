"""Writes tiny GGUF files with random weights, one for each kind of state that llama.cpp keeps."""

import string

import gguf
import numpy as np

WIDTH, HEAD, HEADS, FEED, LAYERS = 128, 64, 2, 128, 2
WINDOW = 32
# A token is one character, so that a reply is tokenised just as it was generated.
LETTERS = [*string.ascii_letters, *string.digits, *string.punctuation, "Ġ", "Ċ"]
TOKENS = ["<|endoftext|>", *LETTERS, "<call>"]
TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}{{ message.role }}:{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    '<call>{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}</call>'
    "{% endfor %}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

# Each table gives the shapes of one layer's tensors.
_FEED_FORWARD = {
    "attn_norm.weight": (WIDTH,),
    "ffn_norm.weight": (WIDTH,),
    "ffn_gate.weight": (FEED, WIDTH),
    "ffn_up.weight": (FEED, WIDTH),
    "ffn_down.weight": (WIDTH, FEED),
}
_ATTENTION = _FEED_FORWARD | {
    "attn_q.weight": (WIDTH, WIDTH),
    "attn_k.weight": (HEAD, WIDTH),
    "attn_v.weight": (HEAD, WIDTH),
    "attn_output.weight": (WIDTH, WIDTH),
}
_NORMED = _ATTENTION | {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}
_GEMMA = _NORMED | {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
_CONVOLUTION = _FEED_FORWARD | {
    "shortconv.conv.weight": (WIDTH, 3),
    "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
    "shortconv.out_proj.weight": (WIDTH, WIDTH),
}
_MAMBA = {
    "attn_norm.weight": (WIDTH,),
    "ssm_in.weight": (4 * WIDTH, WIDTH),
    "ssm_conv1d.weight": (2 * WIDTH, 4),
    "ssm_conv1d.bias": (2 * WIDTH,),
    "ssm_x.weight": (8 + 2 * 48, 2 * WIDTH),
    "ssm_dt.weight": (2 * WIDTH, 8),
    "ssm_dt.bias": (2 * WIDTH,),
    "ssm_a": (2 * WIDTH, 48),
    "ssm_d": (2 * WIDTH,),
    "ssm_out.weight": (WIDTH, 2 * WIDTH),
}
_LATENT = _FEED_FORWARD | {
    "attn_q.weight": (HEADS * 96, WIDTH),
    "attn_kv_a_mqa.weight": (64 + 32, WIDTH),
    "attn_kv_a_norm.weight": (64,),
    "attn_k_b.weight": (HEADS, 64, 64),
    "attn_v_b.weight": (HEADS, 64, 64),
    "attn_output.weight": (WIDTH, WIDTH),
}
_SLIDING = {"attention.sliding_window": WINDOW}
_HYBRID = {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 1]}
_SSM = {"conv_kernel": 4, "inner_size": 2 * WIDTH, "state_size": 48, "time_step_rank": 8}
_MLA = {
    "leading_dense_block_count": LAYERS,
    "expert_feed_forward_length": FEED,
    "expert_shared_count": 0,
    "rope.dimension_count": 32,
    "attention.q_lora_rank": 0,
    "attention.kv_lora_rank": 64,
    "attention.key_length": 96,
    "attention.value_length": 64,
    "attention.key_length_mla": 96,
    "attention.value_length_mla": 64,
}
# Each kind has an architecture, its layers, and its own metadata.
KINDS = {
    "full": ("llama", [_ATTENTION] * 2, {}),
    "mrope": ("qwen2vl", [_ATTENTION] * 2, {"rope.dimension_sections": [8, 12, 12, 0]}),
    "latent": ("deepseek2", [_LATENT] * 2, _MLA),
    "sliding": ("gemma3", [_GEMMA] * 2, _SLIDING | {"attention.sliding_window_pattern": 2}),
    "recurrent": ("mamba", [_MAMBA] * 2, {f"ssm.{name}": size for name, size in _SSM.items()}),
    "hybrid": ("lfm2", [_CONVOLUTION, _NORMED], _HYBRID),
    "hybrid_sliding": ("lfm2", [_CONVOLUTION, _NORMED], _HYBRID | _SLIDING),
}


def write_model(path, kind="full", seed=0, **options):
    """`options` go to the writer: `split_max_tensors` makes a model of several files."""
    architecture, layers, metadata = KINDS[kind]
    writer, random = gguf.GGUFWriter(path, architecture, **options), np.random.default_rng(seed)
    common = {
        "block_count": LAYERS,
        "context_length": 1 << 16,
        "embedding_length": WIDTH,
        "feed_forward_length": FEED,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
    }
    for name, value in (common | metadata).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{name}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL, *[kinds.NORMAL] * len(LETTERS), kinds.USER_DEFINED])
    writer.add_token_merges(["ÿ ÿ"])  # llama.cpp needs one, and no text here has this pair.
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_chat_template(TEMPLATE)

    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {f"{name}.weight": (len(TOKENS), WIDTH) for name in ("token_embd", "output")}
    shapes[f"{last_norm}.weight"] = (WIDTH,)
    for number, layer in enumerate(layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        writer.add_tensor(name, _weights(random, name, shape))
    return _finish(writer, path)


def write_lora(path, seed=1, invocation=()):
    """An adapter for the kind `full`, which changes its keys and values."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 4.0)
    if invocation:
        key, kinds = gguf.Keys.Adapter.ALORA_INVOCATION_TOKENS, gguf.GGUFValueType
        writer.add_key_value(key, invocation, kinds.ARRAY, kinds.UINT32)
    for name in (f"blk.{layer}.attn_{part}.weight" for layer in range(LAYERS) for part in "kv"):
        writer.add_tensor(f"{name}.lora_a", _weights(random, name, (4, WIDTH)))
        writer.add_tensor(f"{name}.lora_b", _weights(random, name, (HEAD, 4)))
    return _finish(writer, path)


def write_control_vector(path, seed=2):
    writer, random = gguf.GGUFWriter(path, "controlvector"), np.random.default_rng(seed)
    writer.add_tensor("direction.1", random.normal(size=WIDTH).astype(np.float32))
    return _finish(writer, path)


def write_projector(path):
    """An image encoder with no layers. The server can load it, but nothing here runs it."""
    writer, random = gguf.GGUFWriter(path, "clip"), np.random.default_rng(3)
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "gemma3")
    sizes = {"embedding_length": 32, "feed_forward_length": 32, "projection_dim": WIDTH}
    sizes |= {"block_count": 0, "attention.head_count": 1, "image_size": 32, "patch_size": 8}
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    for name in "mean", "std":
        writer.add_array(f"clip.vision.image_{name}", [0.5] * 3)
    for name, shape in {
        "v.patch_embd.weight": (32, 3, 8, 8),
        "v.position_embd.weight": (16, 32),
        "mm.input_projection.weight": (32, WIDTH),
        "mm.soft_emb_norm.weight": (32,),
    }.items():
        writer.add_tensor(name, _weights(random, name, shape))
    return _finish(writer, path)


def _weights(random, name, shape):
    """They are large enough that every earlier token moves the logprobs."""
    if "norm" in name:
        return np.full(shape, 2 if "attn_q_norm" in name else 1, np.float32)
    if name.endswith("ssm_a"):
        return -random.uniform(0.001, 0.02, shape).astype(np.float32)
    weights = random.normal(0, 1.5 / np.sqrt(shape[-1]), shape).astype(np.float32)
    if "shortconv.out_proj" in name:
        weights /= 8  # The convolution multiplies three inputs, and would drown the attention.
    if name == "output.weight":
        weights[-1] = 0  # The model starts a tool call only if a logit bias makes it.
    return weights


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

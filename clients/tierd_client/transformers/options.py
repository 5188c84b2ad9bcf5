"""Decides whether a call of `generate` may use stored KV. An option that is not listed may not."""

from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

# These choose tokens, stop, report, or only tune a way of decoding that another option turns on.
_SAFE = frozenset(
    """
    max_length max_new_tokens min_length min_new_tokens max_time early_stopping stop_strings
    stopping_criteria tokenizer streamer bos_token_id eos_token_id pad_token_id
    decoder_start_token_id do_sample num_beams num_return_sequences length_penalty temperature
    top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff repetition_penalty
    encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
    sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id
    exponential_decay_length_penalty renormalize_logits remove_invalid_values watermarking_config
    logits_processor prefix_allowed_tokens_fn return_dict_in_generate output_scores output_logits
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_lookbehind target_lookbehind disable_compile transformers_version
    _from_model_config _commit_hash _original_object_hash attention_mask use_cache
    """.split()  # noqa: SIM905
)
# These do nothing at these values.
_OFF: dict[str, tuple[Any, ...]] = {
    "cache_implementation": ("dynamic", "hybrid"),  # Old checkpoints name the second.
    "diversity_penalty": (0,),
    "guidance_scale": (1,),
    "is_assistant": (False,),
    "low_memory": (False,),
    "num_beam_groups": (1,),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "synced_gpus": (False,),
    "token_healing": (False,),
    "use_mtp": (False,),
}
_DECLARED = frozenset(vars(GenerationConfig()))
# Through these the caller's own code runs between two steps, and could change the model.
CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria", "streamer")


def why_bypass(model: Any, input_ids: torch.Tensor | None, options: dict[str, Any]) -> str:
    if getattr(model.generate, "__func__", None) is not GenerationMixin.generate:
        return "the model has a generate of its own"
    given = options.get("generation_config")
    is_own = given is None or given is model.generation_config
    asked = ({} if is_own else _read(given)) | options
    settings = _read(model.generation_config) | asked | {"generation_config": None}
    for name, value in settings.items():
        is_off = isinstance(value, int | float | str) and value in _OFF.get(name, ())
        if not (value is None or is_off or name in _SAFE):
            return f"generate has the option {name}"
    if not asked.get("use_cache", True):
        return "generate has use_cache=False"
    if input_ids is None or input_ids.dim() != 2 or len(input_ids) != 1 or not input_ids.numel():
        return "input_ids is not one sequence"
    if (mask := settings.get("attention_mask")) is not None:
        whole = mask.shape == input_ids.shape and (mask == 1).all()
        return "" if whole else "attention_mask hides tokens"
    pads = _ids(settings.get("pad_token_id")) - _ids(settings.get("eos_token_id"))
    if any((input_ids == pad).any() for pad in pads):
        return "the prompt has the pad token, which generate hides unless it is given a mask"
    return ""


def _read(config: Any) -> dict[str, Any]:
    """Checkpoints add entries of their own, which transformers' `generate` never looks at."""
    return {name: it for name, it in vars(config).items() if name in _DECLARED and it is not None}


def _ids(tokens: Any) -> set[int]:
    return set() if tokens is None else set(torch.as_tensor(tokens).flatten().tolist())

"""The settings that decide what KV an image, a video or a sound turns into."""

import json

from vllm.config import VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

_OPTIONS = (
    "media_io_kwargs",
    "mm_device_do_normalize",
    "mm_encoder_attn_backend",
    "mm_encoder_attn_dtype",
    "mm_encoder_tp_mode",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)
_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def media_settings(engine: VllmConfig) -> str:
    model, lora = engine.model_config, engine.lora_config
    if not model.multimodal_config:
        return ""
    settings = [
        [getattr(model.multimodal_config, name) for name in _OPTIONS],
        [get_hf_file_to_dict(name, model.model, model.revision) for name in _FILES],
        bool(lora and lora.enable_tower_connector_lora),
    ]
    return json.dumps(settings, sort_keys=True, default=str)

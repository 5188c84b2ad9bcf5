"""Loads the model, and steps it."""

from typing import Any, NamedTuple

import torch
import transformers

from tierd.cli.model.options import RANDOM_8B
from tierd.core.errors import StartError
from tierd_client.transformers.shapes import forward


class Model(NamedTuple):
    label: str
    network: Any
    tokenizer: Any  # None with random weights

    def next_token(self, tokens: list[int], cache: Any) -> int:
        """Greedy. It returns once the device has the answer."""
        batch = torch.tensor([tokens], device=self.network.device)
        return int(forward(self.network, batch, cache, logits_to_keep=1).logits[0, -1].argmax())

    def random_tokens(self, count: int, seed: int) -> list[int]:
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(self.network.config.vocab_size, (count,), generator=generator).tolist()


def load(name: str, device: str) -> Model:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name == RANDOM_8B:
        return _random_8b(device)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    try:
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return Model(
            name, network.to(device).eval(), transformers.AutoTokenizer.from_pretrained(name)
        )
    except (OSError, ValueError) as error:
        raise StartError(f"cannot load the model {name}: {error}") from None


def _random_8b(device: str) -> Model:
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=1 << 18,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
    )
    torch.manual_seed(0)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return Model("a randomly initialised model of Llama-3-8B's shape", network.eval(), None)

"""Long conversations for the demo."""

import random

from tierd.cli.model.load import Model

_GOODS = ("apples", "bolts", "candles", "dates", "envelopes", "figs", "gloves", "hinges")


def conversation(model: Model, length: int, seed: int) -> list[int]:
    """A prompt of exactly `length` tokens. Another seed shares no more than its first few."""
    if not getattr(model.tokenizer, "chat_template", None):
        return model.random_tokens(length, seed)
    chance = random.Random(seed)
    turns = [{"role": "system", "content": f"Warehouse {seed}: you keep its stock list."}]
    for crate in range(length // 16):
        stock = f"{chance.randrange(2, 100)} {chance.choice(_GOODS)}"
        turns.append({"role": "user", "content": f"Crate {crate} has just arrived with {stock}."})
        turns.append({"role": "assistant", "content": f"Noted: crate {crate} holds {stock}."})
    turns.append({"role": "user", "content": "Thank you. What was in the last crate?"})
    text = model.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    tokens: list[int] = model.tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return tokens[: length // 2] + tokens[length // 2 - length :]

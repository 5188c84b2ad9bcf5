"""A stand-in for SGLang's package of native ops, whose wheel needs CUDA.

SGLang's CPU engine imports some ops by name, but calls none of them for a plain Llama model.
"""

from collections.abc import Callable
from typing import NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def absent(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return absent

"""Makes tierd a storage backend of SGLang's HiCache."""

from tierd_client.adapter.options import require

require("sglang", "1.0")

from tierd_client.sglang.storage import TierdStorage  # noqa: E402

__all__ = ["TierdStorage"]

"""tierd behind vLLM's offloading connector."""

from tierd_client.adapter.options import require

require("vllm", "0.35")

from tierd_client.vllm.connector import TierdConnector  # noqa: E402

__all__ = ["TierdConnector"]

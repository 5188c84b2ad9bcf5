"""Puts tierd behind vLLM's offloading connector.

vLLM makes one `TierdConnector` in its scheduler and one in each worker. `scheduler` decides what
each request loads and stores, `worker` moves the bytes, and `events` tells a router which chunks
tierd has. The modules beside them are shared. A chunk is a few of vLLM's blocks in one KV group,
which tierd stores as one block.
"""

from tierd_client.adapter.options import require

require("vllm", "0.35", "0.36")

from tierd_client.vllm.connector import TierdConnector  # noqa: E402

__all__ = ["TierdConnector"]

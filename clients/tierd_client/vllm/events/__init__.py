"""Adds the chunks in this node's tierd to vLLM's KV events, which llm-d's router reads.

It runs in the scheduler's process. The `announcer` follows the daemon, and keeps a `table` of what
the router has been told. An event needs `metadata` that tierd's keys do not give away.
"""

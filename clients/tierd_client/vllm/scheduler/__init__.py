"""The connector's half in vLLM's scheduler. Start with `manager`."""

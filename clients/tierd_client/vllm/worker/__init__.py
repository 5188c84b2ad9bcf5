"""The connector's half in each of vLLM's workers. Start with `jobs`."""

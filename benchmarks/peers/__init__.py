"""tierd beside Mooncake Store and LMCache, on the same work in one run."""

"""A per-node daemon that keeps LLM KV-cache blocks in RAM, on disk, on peers and on a shared tier.

docs/architecture.md is the guide to the packages.
"""

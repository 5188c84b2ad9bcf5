"""Caches the prompt prefixes of a Hugging Face transformers model in tierd."""

from tierd_client.transformers.prefix_cache import PrefixCache

__all__ = ["PrefixCache"]

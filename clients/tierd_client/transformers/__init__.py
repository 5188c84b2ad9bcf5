"""tierd for Hugging Face transformers."""

from tierd_client.transformers.prefix_cache import PrefixCache

__all__ = ["PrefixCache"]

"""The adapters' own tests, on CUDA tensors."""

from tests.client.torch.test_block_pool import *  # noqa: F403
from tests.client.torch.test_paged_cache import *  # noqa: F403
from tests.client.transformers.test_prefix_cache import *  # noqa: F403

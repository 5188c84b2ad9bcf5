"""The adapters' own tests, on CUDA tensors."""

from tests.test_block_pool import *  # noqa: F403
from tests.test_paged_cache import *  # noqa: F403
from tests.test_prefix_cache import *  # noqa: F403

"""These tests need an NVIDIA GPU. Without one they fail: a skip would look like a pass."""

import pytest
import torch

if not torch.cuda.is_available():
    raise pytest.UsageError(
        f"the GPU tests need an NVIDIA GPU, and torch {torch.__version__} finds none"
    )


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture(params=["ipc", "host"])
def mode(request):
    return request.param

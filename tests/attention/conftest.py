import pytest
import torch


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def half(device):
    """The 16-bit type to test with. bf16 is the common one, but the interpreter only widens it."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16

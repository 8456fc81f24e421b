import sys
import warnings
from typing import NamedTuple

import pytest
import torch

from pagedkv.attention import available_backends, backends
from pagedkv.attention.backends import adapting, flash_attn_backend, flashinfer_backend
from tests.attention.backends import mocks

MOCKS = {
    "fa2": ("flash_attn", mocks.FlashAttention2, ["flash_attn"]),
    "fa3": ("flash_attn", mocks.FlashAttention3, ["flash_attn_interface", "flash_attn_3"]),
    "vllm": ("flash_attn", mocks.VllmFlashAttention, ["vllm.vllm_flash_attn", "vllm"]),
    "flashinfer": ("flashinfer", mocks.FlashInfer, ["flashinfer"]),
}


class Library(NamedTuple):
    backend: str
    device: torch.device


def forget_libraries():
    for cached in (backends.load, flash_attn_backend._variant, flashinfer_backend._wrapper):
        cached.cache_clear()


@pytest.fixture
def install(monkeypatch):
    """A function that makes the CPU pass for a card on which only the named mocks are installed."""

    def install(*names, capability=90, version=None):
        monkeypatch.setattr(adapting, "capability", lambda device: capability)
        monkeypatch.setattr(flashinfer_backend, "WORKSPACE_BYTES", 16)
        for name, (_, mock, modules) in MOCKS.items():
            library = mock() if name in names else None
            if library and version:
                library.__version__ = version
            for module in modules:
                monkeypatch.setitem(sys.modules, module, library)
        forget_libraries()
        return Library(MOCKS[names[0]][0], torch.device("cpu")) if names else None

    yield install
    forget_libraries()


@pytest.fixture(
    params=[
        *(f"mock {name}" for name in MOCKS),
        *(
            pytest.param(f"real {name}", marks=pytest.mark.gpu)
            for name in ("flash_attn", "flashinfer")
        ),
    ]
)
def library(request, install, device):
    kind, name = request.param.split()
    if kind == "real" and not (info := available_backends()[name]).available:
        pytest.skip(info.reason)
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if kind == "mock" else "ignore", "pagedkv is tested with")
        yield install(name) if kind == "mock" else Library(name, device)

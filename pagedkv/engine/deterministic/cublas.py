"""cuBLAS for many tokens, at the sizes for which it has been seen to give our kernels' bits."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine.deterministic.probe import cancelling


class Settings(NamedTuple):
    """What torch's choice of a kernel depends on, beside the operands."""

    library: str
    may_split: bool


# The first is torch's default, and so as fast as without the mode.
CANDIDATES = (Settings("cublas", may_split=True), Settings("cublaslt", may_split=False))
ALIGNMENT = 256  # bytes, up to which the choice depends on an address

_lock = threading.Lock()


def linear(x: Tensor, weight: Tensor, settings: Settings) -> Tensor:
    if x.data_ptr() % ALIGNMENT or not x.is_contiguous():
        x = x.clone(memory_format=torch.contiguous_format)
    with _lock, _applied(settings, weight.dtype):
        return functional.linear(x, weight)


def approve(
    weight: Tensor, sizes: Iterable[int], ours: Callable[[Tensor, Tensor], Tensor]
) -> dict[int, Settings]:
    """For each number of tokens, the first settings that agree with `ours`, if any. It syncs."""
    approved, sizes = {}, sorted(sizes)
    if sizes:
        x, weight = cancelling(sizes[-1], weight)
        expected = ours(x, weight)
    for size in sizes:
        for settings in CANDIDATES:
            if torch.equal(linear(x[:size], weight, settings), expected[:size]):
                approved[size] = settings
                break
    return approved


@contextlib.contextmanager
def _applied(settings: Settings, dtype: torch.dtype) -> Iterator[None]:
    """They belong to the process, so the host program gets its own back."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    name = f"allow_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    library, in_fp16 = cuda.preferred_blas_library(), matmul.allow_fp16_accumulation
    reduction = getattr(matmul, name), getattr(matmul, f"{name}_split_k")
    try:
        cuda.preferred_blas_library(settings.library)
        setattr(matmul, name, (settings.may_split, settings.may_split))
        matmul.allow_fp16_accumulation = False
        yield
    finally:
        matmul.allow_fp16_accumulation = in_fp16
        setattr(matmul, name, reduction)
        cuda.preferred_blas_library(library)

"""A short run of a back end against the definition of attention, for `pagedkv info --check`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.attention import fmha
from pagedkv.tuning import calls
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import TOLERANCE, Inputs

# Sizes that every back end takes: FlashAttention-2 has no smaller block.
HEADS = (4, 2, 128)
BLOCK_SIZE = 256


class Trial(NamedTuple):
    operator: str
    passed: bool
    finding: str


def try_operators(backend: str) -> Iterator[Trial]:
    """Each operator on this machine's GPU, or on its CPU if it has none."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for operator, (case, attend) in _OPERATORS.items():
        try:
            inputs = Inputs(case, device, num_copies=1)
            error = inputs.error(attend(inputs, backend))
        except Exception as fault:  # whatever another library raises is the finding
            yield Trial(operator, False, f"{type(fault).__name__}: {fault}")
        else:
            yield Trial(operator, error <= TOLERANCE, f"relative error {error:.2g}")


def _decode(inputs: Inputs, backend: str) -> Tensor:
    return calls.decode_with(inputs, backend=backend)(*inputs.caches[0])


def _prefill(inputs: Inputs, backend: str) -> Tensor:
    return calls.prefill(inputs, backend=backend)(*inputs.caches[0])


def _dense(inputs: Inputs, backend: str) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q[None], *inputs.caches[0]))
    return fmha(q, k, v, causal=True, backend=backend).transpose(1, 2)


_OPERATORS: dict[str, tuple[Case, Callable[[Inputs, str], Tensor]]] = {
    "paged_decode": (Case(*HEADS, seq_lens=(600, 17, 1), block_size=BLOCK_SIZE), _decode),
    "paged_prefill": (
        Case(*HEADS, seq_lens=(300, 17), query_lens=(50, 1), block_size=BLOCK_SIZE),
        _prefill,
    ),
    "fmha": (Case(*HEADS, seq_lens=(70,), query_lens=(70,), block_size=None), _dense),
}

"""A small call of each Hopper kernel beside the portable one, for an unknown Triton release."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.attention.call import Call, Splitting
from pagedkv.attention.launch import prefill, split_kv

BLOCK_SIZE = 16
SCALE = 0.5  # scores so far apart that the output is often rescaled
TOLERANCE = 0.02  # of an output vector, relative to its length


class _Case(NamedTuple):
    heads: tuple[int, int]  # of queries, and of keys
    dims: tuple[int, int]  # of keys, and of values
    seq_lens: tuple[int, ...]
    query_starts: tuple[int, ...] | None


# Whole and partial tiles and pages, and in each case a row that is split over its keys
CASES = {
    "prefill": _Case((8, 2), (128, 128), seq_lens=(300, 5001), query_starts=(0, 300, 340)),
    "MLA": _Case((16, 1), (576, 512), seq_lens=(700, 17), query_starts=None),
    "decode": _Case((8, 2), (128, 128), seq_lens=(700, 17), query_starts=None),
}


def find_fault(device: torch.device) -> str | None:
    """What is wrong with the Hopper kernels; None if they agree with the portable ones."""
    for name, case in CASES.items():
        call = _make_call(case, device)
        expected = _attend(call, hopper=False)
        try:
            errors = (_attend(call, hopper=True) - expected).norm(dim=-1) / expected.norm(dim=-1)
            error = float(errors.nan_to_num(torch.inf, torch.inf).max())
        except Exception as fault:  # a changed compiler may raise anything
            return f"the one for {name} fails with {_summarize(fault)}"
        if error > TOLERANCE:
            return f"the one for {name} differs from the portable one by {error:.2g}"
    return None


def _make_call(case: _Case, device: torch.device) -> Call:
    (num_heads, num_kv_heads), (head_dim, v_head_dim), seq_lens, query_starts = case
    generator = torch.Generator().manual_seed(0)
    width = -(-max(seq_lens) // BLOCK_SIZE)
    blocks = torch.randperm(len(seq_lens) * width, generator=generator, device="cpu")

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, torch.bfloat16)

    def integers(values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=device)

    q = random(query_starts[-1] if query_starts else len(seq_lens), num_heads, head_dim)
    k_cache = random(len(blocks), BLOCK_SIZE, num_kv_heads, head_dim)
    v_cache = random(*k_cache.shape) if v_head_dim == head_dim else k_cache[..., :v_head_dim]
    rows = integers(blocks.view(-1, width)), integers(seq_lens)
    starts = integers(query_starts) if query_starts else None
    out = q.new_empty(*q.shape[:2], v_head_dim)
    return Call(q, k_cache, v_cache, *rows, starts, out, None, SCALE)


def _attend(call: Call, *, hopper: bool) -> Tensor:
    call.out.fill_(torch.nan)  # so that a kernel that writes nothing does not pass
    if call.query_starts is None:
        split_kv.decode(call, Splitting(), hopper=hopper)
    else:
        prefill.prefill(call, hopper=hopper)
    return call.out.float()


def _summarize(fault: BaseException) -> str:
    """The last line of the first cause. Triton's errors begin with pages of source."""
    while fault.__cause__ is not None:
        fault = fault.__cause__
    last_line = str(fault).strip().rpartition("\n")[2]
    return f"{type(fault).__name__}: {last_line}"

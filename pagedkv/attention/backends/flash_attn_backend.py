"""Attention by the best FlashAttention that is installed. It never syncs."""

import contextlib
import functools
import math

import torch
from torch import Tensor

from pagedkv.attention.backends import adapting
from pagedkv.attention.backends.flash_attn_variants import PREFERRED_FIRST, Keys, Variant
from pagedkv.attention.call import Call, Splitting, Write

NAME = "flash_attn"
MAX_HEAD_DIM = 256
HOPPER = 90

SUPPORTS = (
    f"decode, prefill and fmha in float16 and bfloat16, with window and soft cap; heads up to "
    f"{MAX_HEAD_DIM}, equal for K and V; FlashAttention-2 needs blocks in multiples of 256"
)


def version() -> str | None:
    with contextlib.suppress(ImportError):
        variant = _find(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        return f"{variant.title} {variant.version}"
    return None


def why_unavailable(device: torch.device) -> str | None:
    try:
        _find(device)
    except ImportError as error:
        return str(error)
    return None


def decode(call: Call, splitting: Splitting) -> None:
    if splitting.batch_invariant:
        adapting.refuse(NAME, "does not promise batch_invariant results")
    _attend(call, splitting.num_splits or 0)


def prefill(call: Call) -> None:
    _attend(call, num_splits=0)


def write_kv(write: Write) -> None:
    adapting.refuse(NAME, "only attends, and has no write_kv")


def merge_states(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    adapting.refuse(NAME, "only attends, and has no merge_states")


def _find(device: torch.device) -> Variant:
    if reason := adapting.why_no_card(device):
        raise ImportError(reason)
    faults = []
    for variant in PREFERRED_FIRST:
        if adapting.capability(device) == HOPPER or not variant.needs_hopper:
            try:
                return variant()
            except ImportError as error:
                faults.append(str(error))
    raise ImportError(
        f"{', '.join(faults)}; run `pip install --no-build-isolation flash-attn`, "
        "or use the default back end"
    )


@functools.cache
def _variant(device: torch.device) -> Variant:
    variant = _find(device)
    adapting.warn_if_untested(variant.title, variant.version, variant.tested_series)
    return variant


@torch.no_grad()
def _attend(call: Call, num_splits: int) -> None:
    adapting.require_plain(NAME, call)
    if call.q.shape[-1] > MAX_HEAD_DIM:
        adapting.refuse(NAME, f"takes head sizes up to {MAX_HEAD_DIM}, not {call.q.shape[-1]}")
    variant, q, keys = _variant(call.q.device), adapting.aligned(call.q), _keys(call)
    options = {
        "softmax_scale": call.scale,
        "causal": call.causal,
        "window_size": (_or_open(call.window and call.window - 1), _or_open(call.reach)),
        "softcap": call.soft_cap or 0.0,
    }
    if call.query_starts is None:
        out, lse = variant.even(q if q.ndim == 4 else q[:, None], keys, num_splits, **options)
    else:
        # Our hint may be too low, which would skip queries. And 1 would mean one in every row.
        longest, starts = max(len(q), 2), call.query_starts.int()
        out, lse = variant.ragged(q, keys, starts, longest, **options)
        padding = torch.arange(len(q), device=q.device) >= starts[-1]
        out.masked_fill_(padding[:, None, None], 0)
        lse.masked_fill_(padding, -math.inf)
    call.out.copy_(out.reshape(call.out.shape))
    if call.lse is not None:  # FlashAttention-2 marks a query that sees no key with +inf
        call.lse.copy_(lse.mT.masked_fill(lse.mT == math.inf, -math.inf).reshape(call.lse.shape))


def _keys(call: Call) -> Keys:
    seq_lens = call.seq_lens
    if seq_lens is None:
        seq_lens = call.q.new_full((call.batch_size,), call.capacity, dtype=torch.int32)
    tables = None if call.block_tables is None else call.block_tables.int()
    return Keys(call.k_cache, call.v_cache, seq_lens.int(), tables)


def _or_open(side: int | None) -> int:
    return -1 if side is None else side

"""The gated delta rule for long entries, in chunks on tensor cores, as in `reference._advance`.

A chunk's updates solve a triangular system that does not depend on the state. So one kernel inverts
the systems of all chunks at once, and the other carries each state through its chunks. Both find
the long entries themselves, so that their grids depend on shapes alone.
"""

import triton
import triton.language as tl

from pagedkv.engine.recurrent.kernels.delta import load, load_gates
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

LOG_CHUNK = tl.constexpr(6)
CHUNK = tl.constexpr(64)
NUM_FACTORS = tl.constexpr(4)
MIN_LOG_DECAY = tl.constexpr(-30.0)  # as good as all forgotten; more would cost a sum its digits


@triton.jit
def _long_counts(
    starts_ptr: tl.tensor, num_entries: int, MAX_COUNT: tl.constexpr, MAX_ENTRIES: tl.constexpr
) -> tl.tensor:
    """Each entry's number of tokens, or zero if it is short."""
    entries = tl.arange(0, MAX_ENTRIES)
    starts = tl.load(starts_ptr + entries, entries < num_entries, other=0)
    counts = tl.load(starts_ptr + entries + 1, entries < num_entries, other=0) - starts
    return tl.where(counts > MAX_COUNT, counts, 0).to(tl.int32)


@triton.jit
def _inverse_length(x: tl.tensor, eps: float) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, axis=1) + eps)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """(I + `lower`)^-1. Each round joins the inverses of diagonal blocks in pairs."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in range(1, LOG_CHUNK):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@triton.jit(do_not_specialize=["num_entries"])
def chunk_systems_kernel(
    q: tl.tuple,
    k: tl.tuple,
    log_decay: tl.tuple,
    beta: tl.tuple,
    log_rate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    max_beta: float,
    matrices_ptr: tl.tensor,  # [tokens, heads, 2, CHUNK]: rows of the solver and of the scores
    factors_ptr: tl.tensor,  # [tokens, heads, NUM_FACTORS]
    starts_ptr: tl.tensor,
    num_entries: int,
    scale: float,
    eps: float,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MAX_COUNT: tl.constexpr,
    MAX_ENTRIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A head's programs take turns at the chunks."""
    release_successor(PDL)
    head, chunk = tl.program_id(0), tl.program_id(1)
    lanes, dims = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    i, j = lanes[:, None], lanes[None, :]
    keys = head // (HEADS // KEY_HEADS) * KEY_DIM + dims

    wait_for_predecessor(PDL)
    sizes = tl.cdiv(_long_counts(starts_ptr, num_entries, MAX_COUNT, MAX_ENTRIES), CHUNK)
    ends, num_chunks = tl.cumsum(sizes, 0), tl.sum(sizes)
    while chunk < num_chunks:
        entry = tl.sum((ends <= chunk).to(tl.int32))
        place = chunk - tl.sum(tl.where(ends <= chunk, sizes, 0))
        tokens = tl.load(starts_ptr + entry).to(tl.int64) + place * CHUNK + lanes
        is_real = tokens < tl.load(starts_ptr + entry + 1)
        inside = is_real[:, None] & (dims < KEY_DIM)
        query, key = load(q, tokens[:, None], keys, inside), load(k, tokens[:, None], keys, inside)
        query_scale, key_scale = scale * _inverse_length(query, eps), _inverse_length(key, eps)
        forgetting, strength = load_gates(
            log_decay, beta, log_rate_ptr, bias_ptr, max_beta, tokens, head, is_real
        )
        forgetting = tl.maximum(forgetting, MIN_LOG_DECAY)
        totals, total = tl.cumsum(forgetting, 0), tl.sum(forgetting)
        rows = tokens * HEADS + head
        factor_ptrs = factors_ptr + rows * NUM_FACTORS
        tl.store(factor_ptrs, query_scale * tl.exp(totals), is_real)
        tl.store(factor_ptrs + 1, key_scale * tl.exp(totals), is_real)
        tl.store(factor_ptrs + 2, key_scale * tl.exp(total - totals), is_real)
        tl.store(factor_ptrs + 3, tl.exp(total), lanes == 0)

        between = tl.exp(tl.minimum(totals[:, None] - totals[None, :], 0.0)) * key_scale[None, :]
        row_ptrs = matrices_ptr + rows[:, None] * (2 * CHUNK) + j
        scores = tl.dot(query, key.T) * query_scale[:, None] * between
        tl.store(row_ptrs + CHUNK, tl.where(i >= j, scores, 0.0), is_real[:, None])
        overlaps = tl.dot(key, key.T) * (strength * key_scale)[:, None] * between
        solver = _invert(tl.where(i > j, overlaps, 0.0)) * strength[None, :]
        tl.store(row_ptrs, solver, is_real[:, None])
        chunk += tl.num_programs(1)


@triton.jit(do_not_specialize=["num_entries"])
def chunk_scan_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    matrices_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    slot_stride: int,
    num_entries: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    MAX_COUNT: tl.constexpr,
    MAX_ENTRIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The programs for a block of columns of a head's state take turns at the long entries."""
    release_successor(PDL)
    NUM_BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    head, turn = tl.program_id(0) // NUM_BLOCKS, tl.program_id(1)
    lanes, dims = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    columns = tl.program_id(0) % NUM_BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    keys = head // (HEADS // KEY_HEADS) * KEY_DIM + dims[None, :]
    values = head * VALUE_DIM + columns
    in_state = (dims[:, None] < KEY_DIM) & (columns < VALUE_DIM)
    dtype: tl.constexpr = matrices_ptr.dtype.element_ty

    wait_for_predecessor(PDL)
    is_long = (_long_counts(starts_ptr, num_entries, MAX_COUNT, MAX_ENTRIES) > 0).to(tl.int32)
    ranks, num_long = tl.cumsum(is_long, 0), tl.sum(is_long)
    while turn < num_long:
        entry = tl.sum((ranks <= turn).to(tl.int32))
        start, stop = tl.load(starts_ptr + entry), tl.load(starts_ptr + entry + 1)
        state_ptrs = state_ptr + tl.load(indices_ptr + entry).to(tl.int64) * slot_stride
        state_ptrs += (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns
        state = tl.load(state_ptrs, in_state, other=0.0)
        for offset in range(0, stop - start, CHUNK):
            first = start.to(tl.int64) + offset
            tokens = first + lanes[:, None]
            is_real, rows = tokens < stop, tokens * HEADS + head
            is_key, is_value = is_real & (dims[None, :] < KEY_DIM), is_real & (columns < VALUE_DIM)
            query, key = load(q, tokens, keys, is_key), load(k, tokens, keys, is_key)
            value = load(v, tokens, values, is_value).to(tl.float32)
            row_ptrs = matrices_ptr + rows * (2 * CHUNK) + lanes[None, :]
            solver = tl.load(row_ptrs, is_real, other=0.0)
            scores = tl.load(row_ptrs + CHUNK, is_real, other=0.0)
            factor_ptrs = factors_ptr + rows * NUM_FACTORS
            query_from_start = tl.load(factor_ptrs, is_real, other=0.0)
            key_from_start = tl.load(factor_ptrs + 1, is_real, other=0.0)
            key_to_end = tl.load(factor_ptrs + 2, is_real, other=0.0)
            decay = tl.load(factors_ptr + (first * HEADS + head) * NUM_FACTORS + 3)

            rounded = state.to(dtype)
            errors = value - key_from_start * tl.dot(key, rounded)
            updates = tl.dot(solver, errors.to(dtype))
            out = tl.dot(scores, updates.to(dtype), query_from_start * tl.dot(query, rounded))
            tl.store(out_ptr + tokens * (HEADS * VALUE_DIM) + values, out, is_value)
            state = tl.dot(key.T, (key_to_end * updates).to(dtype), decay * state)
        tl.store(state_ptrs, state, in_state)
        turn += tl.num_programs(1)

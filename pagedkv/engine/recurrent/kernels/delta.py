"""The gated delta rule, token by token. Each input is a pointer and its stride between tokens."""

import triton
import triton.language as tl

from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit
def load(source: tl.tuple, tokens: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(source[0] + tokens * source[1] + offsets, mask, other=0.0)


@triton.jit
def load_gates(
    decays: tl.tuple,
    betas: tl.tuple,
    log_rate_ptr: tl.tensor,  # these three are a `Gating`, if there is one
    bias_ptr: tl.tensor,
    max_beta: float,
    tokens: tl.tensor,
    head: tl.tensor,
    mask: tl.tensor,
) -> tl.tuple:
    """`log_decay` and `beta`, both zero outside `mask`."""
    log_decay = load(decays, tokens, head, mask).to(tl.float32)
    beta = load(betas, tokens, head, mask).to(tl.float32)
    if log_rate_ptr is not None:
        x = log_decay + tl.load(bias_ptr + head).to(tl.float32)
        small = tl.exp(-tl.abs(x))
        series = small * (1 - small * (0.5 - small / 3))  # 1 + small would lose its digits
        softplus = tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
        rate = tl.exp(tl.load(log_rate_ptr + head).to(tl.float32))
        log_decay = tl.where(mask, -rate * softplus, 0.0)
        beta = tl.where(mask, max_beta * tl.sigmoid(beta), 0.0)
    return log_decay, beta


@triton.jit
def _unit(x: tl.tensor, eps: float) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + eps)


@triton.jit(do_not_specialize=["num_tokens"])
def delta_rule_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    log_decay: tl.tuple,
    beta: tl.tuple,
    log_rate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    max_beta: float,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    slot_stride: int,
    num_tokens: int,
    scale: float,
    eps: float,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    MAX_COUNT: tl.constexpr,  # longer entries are left to the chunked kernels
    PDL: tl.constexpr,
) -> None:
    """One program for each block of columns of each head's state, which it keeps in registers.

    The programs of one more entry give the padding tokens their zeros.
    """
    release_successor(PDL)
    NUM_BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    head, entry = tl.program_id(0) // NUM_BLOCKS, tl.program_id(1)
    rows = tl.arange(0, BLOCK_K)
    columns = tl.program_id(0) % NUM_BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    is_row, is_column = rows < KEY_DIM, columns < VALUE_DIM
    keys, values = head // (HEADS // KEY_HEADS) * KEY_DIM + rows, head * VALUE_DIM + columns

    wait_for_predecessor(PDL)
    token = tl.load(starts_ptr + entry).to(tl.int64)
    if entry == tl.num_programs(1) - 1:
        while token < num_tokens:
            padding = token + rows[:, None]
            out_ptrs = out_ptr + padding * (HEADS * VALUE_DIM) + values[None, :]
            tl.store(out_ptrs, 0.0, (padding < num_tokens) & is_column[None, :])
            token += BLOCK_K
    else:
        stop = tl.load(starts_ptr + entry + 1)
        slot = tl.load(indices_ptr + entry).to(tl.int64)
        if (token < stop) & (stop - token <= MAX_COUNT):
            state_ptrs = state_ptr + slot * slot_stride
            state_ptrs += (head * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
            inside = is_row[:, None] & is_column[None, :]
            state = tl.load(state_ptrs, inside, other=0.0)
            while token < stop:
                query, key = load(q, token, keys, is_row), load(k, token, keys, is_row)
                value = load(v, token, values, is_column).to(tl.float32)
                forgetting, strength = load_gates(
                    log_decay, beta, log_rate_ptr, bias_ptr, max_beta, token, head, token < stop
                )
                unit_query, unit_key = _unit(query, eps)[:, None], _unit(key, eps)[:, None]

                state *= tl.exp(forgetting)
                update = strength * (value - tl.sum(state * unit_key, axis=0))
                state += unit_key * update[None, :]
                out = scale * tl.sum(state * unit_query, axis=0)
                tl.store(out_ptr + token * (HEADS * VALUE_DIM) + values, out, is_column)
                token += 1
            tl.store(state_ptrs, state, inside)

"""A causal convolution and the gated delta rule, over states that lie in slots of a pool.

Activations and the state within a slot are contiguous. The stride between slots is free.
"""

import triton
import triton.language as tl


@triton.jit
def _load_input(
    x_ptrs: tl.tensor,
    state_ptrs: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The input at `offset` from an entry's first token. Those before it are in the state."""
    new = tl.load(x_ptrs + offset * CHANNELS, mask & (offset >= 0), other=0.0)
    old = tl.load(state_ptrs + (WIDTH - 1 + offset) * CHANNELS, mask & (offset < 0), other=0.0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit(do_not_specialize=["num_entries"])
def conv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    entries_ptr: tl.tensor,  # [tokens]: each token's entry, or `num_entries` for padding
    num_entries: int,
    slot_stride: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each block of each token's channels. It leaves the state as it is."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    total = tl.zeros([BLOCK], tl.float32)
    entry = tl.load(entries_ptr + token)
    if entry < num_entries:
        start = tl.load(starts_ptr + entry).to(tl.int64)
        x_ptrs = x_ptr + start * CHANNELS + channels
        state_ptrs = state_ptr + tl.load(indices_ptr + entry).to(tl.int64) * slot_stride + channels
        for tap in tl.static_range(WIDTH):
            offset = token - start - (WIDTH - 1 - tap)
            weight = tl.load(weight_ptr + channels * WIDTH + tap, inside, other=0.0).to(tl.float32)
            total += weight * _load_input(x_ptrs, state_ptrs, offset, inside, CHANNELS, WIDTH)
        if bias_ptr is not None:
            total += tl.load(bias_ptr + channels, inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * CHANNELS + channels, total, inside)


@triton.jit
def conv_state_kernel(
    x_ptr: tl.tensor,
    state_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    slot_stride: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each block of each entry's channels. It keeps their last inputs."""
    entry = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    start = tl.load(starts_ptr + entry).to(tl.int64)
    count = tl.load(starts_ptr + entry + 1) - start
    if count > 0:
        x_ptrs = x_ptr + start * CHANNELS + channels
        state_ptrs = state_ptr + tl.load(indices_ptr + entry).to(tl.int64) * slot_stride + channels
        for row in tl.static_range(WIDTH - 1):  # a row takes its value from a later one
            offset = count - (WIDTH - 1 - row)
            kept = _load_input(x_ptrs, state_ptrs, offset, inside, CHANNELS, WIDTH)
            tl.debug_barrier()  # another thread may hold the channel for the load than the store
            tl.store(state_ptrs + row * CHANNELS, kept, inside)


@triton.jit
def _load_unit(ptrs: tl.tensor, mask: tl.tensor, eps: float) -> tl.tensor:
    x = tl.load(ptrs, mask, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + eps)


@triton.jit
def delta_rule_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    slot_stride: int,
    scale: float,
    eps: float,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program for each block of columns of each head's state, which it keeps in registers."""
    entry, head = tl.program_id(0), tl.program_id(1)
    rows = tl.arange(0, BLOCK_K)
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_row, is_column = rows < KEY_DIM, columns < VALUE_DIM
    token = tl.load(starts_ptr + entry).to(tl.int64)
    stop = tl.load(starts_ptr + entry + 1)
    if token < stop:
        state_ptrs = state_ptr + tl.load(indices_ptr + entry).to(tl.int64) * slot_stride
        state_ptrs += (head * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
        inside = is_row[:, None] & is_column[None, :]
        state = tl.load(state_ptrs, inside, other=0.0)
        while token < stop:
            key_offsets = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + rows
            gate_offset = token * HEADS + head
            value_offsets = gate_offset * VALUE_DIM + columns
            q = _load_unit(q_ptr + key_offsets, is_row, eps) * scale
            k = _load_unit(k_ptr + key_offsets, is_row, eps)
            v = tl.load(v_ptr + value_offsets, is_column, other=0.0).to(tl.float32)
            beta = tl.load(beta_ptr + gate_offset).to(tl.float32)

            state *= tl.exp(tl.load(log_decay_ptr + gate_offset).to(tl.float32))
            update = beta * (v - tl.sum(state * k[:, None], axis=0))
            state += k[:, None] * update[None, :]
            tl.store(out_ptr + value_offsets, tl.sum(state * q[:, None], axis=0), is_column)
            token += 1
        tl.store(state_ptrs, state, inside)

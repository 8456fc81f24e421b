"""A causal convolution of each channel, whose first inputs come from the state."""

import triton
import triton.language as tl

from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit
def _load_input(
    source: tl.tuple,
    offset: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The input at `offset` from an entry's first token. Those before it are in the state."""
    x_ptrs, token_stride, state_ptrs = source
    new = tl.load(x_ptrs + offset * token_stride, mask & (offset >= 0), other=0.0)
    old = tl.load(state_ptrs + (WIDTH - 1 + offset) * CHANNELS, mask & (offset < 0), other=0.0)
    return tl.where(offset >= 0, new, old).to(tl.float32)


@triton.jit
def _convolve(
    source: tl.tuple,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    offset: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
) -> tl.tensor:
    """The output at `offset` from an entry's first token, and zero outside `mask`."""
    inside = channels < CHANNELS
    weights, inputs = (), ()
    for tap in tl.static_range(WIDTH):  # all loads first, or each would wait for the one before
        weight = tl.load(weight_ptr + channels * WIDTH + tap, inside, other=0.0)
        x = _load_input(source, offset - (WIDTH - 1 - tap), mask, CHANNELS, WIDTH)
        weights += (weight,)  # type: ignore[assignment]
        inputs += (x,)  # type: ignore[assignment]
    total = tl.zeros(mask.shape, tl.float32)
    for tap in tl.static_range(WIDTH):
        total += weights[tap].to(tl.float32) * inputs[tap]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channels, inside, other=0.0).to(tl.float32)
    if SILU:
        total *= tl.sigmoid(total)
    return tl.where(mask, total, 0.0)


@triton.jit(do_not_specialize=["num_tokens", "num_entries"])
def conv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    token_stride: int,
    slot_stride: int,
    num_tokens: int,
    num_entries: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    MAX_ENTRIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each tile of tokens and channels. It leaves the state as it is."""
    release_successor(PDL)
    tokens = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    others = tl.arange(0, MAX_ENTRIES)[None, :]

    wait_for_predecessor(PDL)
    stops = tl.load(starts_ptr + 1 + others, others < num_entries, other=num_tokens)
    entries = tl.sum((stops <= tokens).to(tl.int32), axis=1, keep_dims=True)
    is_real = entries < num_entries
    starts = tl.load(starts_ptr + entries, is_real, other=0).to(tl.int64)
    slots = tl.load(indices_ptr + entries, is_real, other=0).to(tl.int64)
    x_ptrs = x_ptr + starts * token_stride + channels
    source = x_ptrs, token_stride, state_ptr + slots * slot_stride + channels
    mask = is_real & (channels < CHANNELS)
    out = _convolve(
        source, weight_ptr, bias_ptr, tokens - starts, channels, mask, CHANNELS, WIDTH, SILU
    )
    out_ptrs = out_ptr + tokens.to(tl.int64) * CHANNELS + channels
    tl.store(out_ptrs, out, (tokens < num_tokens) & (channels < CHANNELS))


@triton.jit
def conv_state_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    token_stride: int,
    slot_stride: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_DECODE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each block of each entry's channels. It keeps their last inputs.

    In a decoding step, where token i is entry i's only one, it computes the output too.
    """
    release_successor(PDL)
    entry = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)

    wait_for_predecessor(PDL)
    start = tl.load(starts_ptr + entry).to(tl.int64)
    count = tl.load(starts_ptr + entry + 1) - start
    state_ptrs = state_ptr + tl.load(indices_ptr + entry).to(tl.int64) * slot_stride + channels
    source = x_ptr + start * token_stride + channels, token_stride, state_ptrs
    mask = (channels < CHANNELS) & (count > 0)
    if IS_DECODE:
        out = _convolve(
            source, weight_ptr, bias_ptr, count - 1, channels, mask, CHANNELS, WIDTH, SILU
        )
        tl.store(out_ptr + entry * CHANNELS + channels, out, channels < CHANNELS)
    for row in tl.static_range(WIDTH - 1):  # a row takes its value from a later one
        kept = _load_input(source, count - (WIDTH - 1 - row), mask, CHANNELS, WIDTH)
        tl.debug_barrier()  # another thread may hold the channel for the load than the store
        tl.store(state_ptrs + row * CHANNELS, kept, mask)

"""Choose experts, sort the choices by expert, and multiply by the experts' weights.

A pair is a token and one of its choices, numbered `token * CHOICES + choice`. A product has N
outputs. With the GATE "silu" their N gates come first and then their values, with "clamped" gates
and values take turns, and with `None` there are no gates.
"""

import triton
import triton.language as tl

from pagedkv.engine.layers.kernels.scaled import rows_times_tokens, rows_times_vector
from pagedkv.engine.layers.kernels.skinny import gate_pairs, gate_runs, weight_rows
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def choose_kernel(
    logits_ptr: tl.tensor,  # [NUM_PARTS, tokens, EXPERTS]
    slots_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    NUM_PARTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    NORMALISES: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each token. Of equal experts it takes the first."""
    release_successor(PDL)
    token = tl.program_id(0).to(tl.int64)
    experts, choices = tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_CHOICES)
    inside = experts < EXPERTS

    wait_for_predecessor(PDL)
    is_padding = False if slots_ptr is None else tl.load(slots_ptr + token) < 0
    logits = tl.zeros((BLOCK_EXPERTS,), tl.float32)
    for part in tl.static_range(NUM_PARTS):
        ptrs = logits_ptr + (part * tl.num_programs(0) + token) * EXPERTS + experts
        logits += tl.load(ptrs, inside, other=-float("inf")).to(tl.float32)
    shares = tl.exp(logits - tl.max(logits))
    # Positive floats are ordered as their bits are, and a warp finds the largest integer at once.
    # NaN counts as 0, so that whatever the logits, the choices are experts and all differ.
    keys = tl.where(shares > 0, shares, 0.0).to(tl.int32, bitcast=True)
    keys = tl.where(inside, keys, -1)

    chosen, chosen_keys = tl.zeros_like(choices), tl.zeros_like(choices)
    for choice in tl.static_range(CHOICES):
        key = tl.max(keys)
        expert = tl.min(tl.where(keys == key, experts, BLOCK_EXPERTS))
        keys = tl.where(experts == expert, -1, keys)
        chosen = tl.where(choices == choice, expert, chosen)
        chosen_keys = tl.where(choices == choice, key, chosen_keys)
    weights = chosen_keys.to(tl.float32, bitcast=True)
    weights /= tl.sum(weights if NORMALISES else shares)
    pairs = token * CHOICES + choices
    tl.store(experts_ptr + pairs, tl.where(is_padding, -1, chosen), choices < CHOICES)
    tl.store(weights_ptr + pairs, weights, choices < CHOICES)


@triton.jit(do_not_specialize_on_alignment=["chosen_ptr", "shares_ptr", "slots_ptr"])
def adopt_kernel(
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Another router's choices. One program for each token.

    An expert that is chosen twice runs once, with both weights. transformers gives a choice that
    is out of range no weight, so any expert will do for it.
    """
    release_successor(PDL)
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHOICES)
    pairs, inside = token * CHOICES + choices, choices < CHOICES

    wait_for_predecessor(PDL)
    is_padding = False if slots_ptr is None else tl.load(slots_ptr + token) < 0
    chosen = tl.load(chosen_ptr + pairs, inside, other=0).to(tl.int32)
    chosen = tl.minimum(tl.maximum(chosen, 0), EXPERTS - 1)
    shares = tl.load(shares_ptr + pairs, inside, other=0.0).to(tl.float32)
    are_same = chosen[:, None] == chosen[None, :]
    first = tl.min(tl.where(are_same, choices[None, :], BLOCK_CHOICES), axis=1)
    chosen = tl.where(first == choices, chosen, -1)
    tl.store(experts_ptr + pairs, tl.where(is_padding, -1, chosen), inside)
    tl.store(weights_ptr + pairs, tl.sum(tl.where(are_same, shares[None, :], 0.0), axis=1), inside)


@triton.jit
def gate_clamped(
    gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    gate = tl.minimum(gate, LIMIT)
    return gate * tl.sigmoid(gate * ALPHA) * (tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1)


@triton.jit
def expert_up_kernel(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: float,
    experts_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [choices, N]
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token's activations. A program for each block of rows, and each choice."""
    NUM_ROWS: tl.constexpr = N if GATE is None else 2 * N
    release_successor(PDL)
    block, choice = tl.program_id(0), tl.program_id(1)
    wait_for_predecessor(PDL)
    expert = tl.load(experts_ptr + choice)
    if expert >= 0:
        rows = weight_rows(block, N if GATE == "silu" else NUM_ROWS, BLOCK_N, GATE == "silu", 1)
        rows += expert.to(tl.int64) * NUM_ROWS
        out = rows_times_vector(
            weight_ptr,
            scale_ptr,
            rows,
            x_ptr,
            None,
            None,
            norm_ptr,
            eps,
            K,
            SCALE_ROWS,
            SCALE_BLOCKS,
            BLOCK_K,
            False,
        )
        if bias_ptr is not None:
            out += tl.load(bias_ptr + rows).to(tl.float32)
        if GATE == "silu":
            activations = gate_pairs(out)
        elif GATE == "clamped":
            gate, up = tl.split(out.reshape(BLOCK_N // 2, 2))
            activations = gate_clamped(gate, up, ALPHA, LIMIT)
        else:
            activations = out
        outputs = block * activations.shape[0] + tl.arange(0, activations.shape[0])
        tl.store(out_ptr + choice * N + outputs, activations, outputs < N)


@triton.jit
def expert_down_kernel(
    x_ptr: tl.tensor,  # [CHOICES, K]
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    CHOICES: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token's output. A program takes the same few rows of all its experts, and adds them."""
    release_successor(PDL)
    first = tl.program_id(0) * BLOCK_N
    lanes = tl.arange(0, BLOCK_N * BLOCK_CHOICES)
    choices = tl.minimum(lanes % BLOCK_CHOICES, CHOICES - 1)

    wait_for_predecessor(PDL)
    experts = tl.load(experts_ptr + choices).to(tl.int64)
    weights = tl.load(weights_ptr + choices, lanes % BLOCK_CHOICES < CHOICES, other=0.0)
    total = tl.zeros((BLOCK_N,), tl.float32)
    if tl.load(experts_ptr) >= 0:
        rows = tl.maximum(experts, 0) * N + tl.minimum(first + lanes // BLOCK_CHOICES, N - 1)
        out = rows_times_vector(
            weight_ptr,
            scale_ptr,
            rows,
            x_ptr + choices[:, None] * K,
            None,
            None,
            None,
            0.0,
            K,
            SCALE_ROWS,
            SCALE_BLOCKS,
            BLOCK_K,
            False,
        )
        if bias_ptr is not None:
            out += tl.load(bias_ptr + rows).to(tl.float32)
        out = tl.where(experts >= 0, out * weights, 0.0)  # no activations were written for none
        total = tl.sum(out.reshape(BLOCK_N, BLOCK_CHOICES), axis=1)
    outputs = first + tl.arange(0, BLOCK_N)
    tl.store(out_ptr + outputs, total, outputs < N)


@triton.jit(do_not_specialize=["num_tokens"])
def sort_kernel(
    experts_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    pairs_ptr: tl.tensor,  # [EXPERTS, num_tokens], since a token takes an expert once at most
    out_ptr: tl.tensor,  # [CHOICES, num_tokens, WIDTH]
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each expert lists its pairs. One for each token zeroes it if it has a -1."""
    release_successor(PDL)
    lanes = tl.arange(0, BLOCK)
    wait_for_predecessor(PDL)
    if tl.program_id(0) < EXPERTS:
        expert, count = tl.program_id(0), 0
        list_ptr = pairs_ptr + expert.to(tl.int64) * num_tokens
        choices = tl.arange(0, BLOCK_CHOICES)[None, :]
        for start in range(0, num_tokens, BLOCK):
            tokens = start + lanes[:, None]
            pairs, inside = tokens * CHOICES + choices, (tokens < num_tokens) & (choices < CHOICES)
            chosen = tl.load(experts_ptr + pairs, inside, other=-1)
            own = tl.max(tl.where(chosen == expert, pairs, -1), axis=1)
            found = (own >= 0).to(tl.int32)
            tl.store(list_ptr + count + tl.cumsum(found) - 1, own, own >= 0)
            count += tl.sum(found)
        tl.store(counts_ptr + expert, count)
    else:
        token = (tl.program_id(0) - EXPERTS).to(tl.int64)
        ranks = tl.arange(0, BLOCK_CHOICES)
        if tl.min(tl.load(experts_ptr + token * CHOICES + ranks, ranks < CHOICES, other=0)) < 0:
            for choice in range(CHOICES):
                for column in tl.static_range(0, WIDTH, BLOCK):
                    ptrs = out_ptr + (choice * num_tokens + token) * WIDTH + column + lanes
                    tl.store(ptrs, 0.0, column + lanes < WIDTH)


@triton.jit
def find_tile(
    counts_ptr: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """A tile's expert, and its place in that one's list. Past the last tile, there is none."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    sizes = tl.cdiv(tl.load(counts_ptr + experts, experts < EXPERTS, other=0), BLOCK_M)
    is_earlier = tl.cumsum(sizes) <= tile
    return tl.sum(is_earlier.to(tl.int32)), (
        tile - tl.sum(tl.where(is_earlier, sizes, 0))
    ) * BLOCK_M


@triton.jit(do_not_specialize=["num_tokens"])
def grouped_matmul_kernel(
    x_ptr: tl.tensor,  # a row for each token if IS_UP, else for each pair
    x_scale_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [pairs, N] if IS_UP, else [CHOICES, num_tokens, N] and weighted
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    IS_UP: tl.constexpr,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each block of rows, in each tile of one expert's pairs that there could be."""
    NUM_ROWS: tl.constexpr = N if GATE is None else 2 * N
    NUM_BLOCKS: tl.constexpr = (NUM_ROWS + BLOCK_N - 1) // BLOCK_N
    tile, block = tl.program_id(0) // NUM_BLOCKS, tl.program_id(0) % NUM_BLOCKS

    wait_for_predecessor(PDL)
    expert, first = find_tile(counts_ptr, tile, EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        return
    expert, places = expert.to(tl.int64), first + tl.arange(0, BLOCK_M)
    is_pair = places < tl.load(counts_ptr + expert)
    pairs = tl.load(pairs_ptr + expert * num_tokens + places, is_pair, other=0)
    if TRANSPOSED:  # the compiler sees that these rows are neighbours, and so loads several at once
        rows = (block * BLOCK_N + tl.arange(0, BLOCK_N)) % NUM_ROWS
    else:
        rows = weight_rows(block, N if GATE == "silu" else NUM_ROWS, BLOCK_N, GATE == "silu", 8)
    out = rows_times_tokens(
        weight_ptr,
        scale_ptr,
        expert * (NUM_ROWS * K if TRANSPOSED else NUM_ROWS) + rows,
        x_ptr,
        x_scale_ptr,
        pairs // CHOICES if IS_UP else pairs,
        is_pair,
        0,
        K,
        K,
        SCALE_ROWS,
        SCALE_BLOCKS,
        BLOCK_K,
        NUM_ROWS if TRANSPOSED else None,
    )
    release_successor(PDL)

    if bias_ptr is not None:
        out += tl.load(bias_ptr + expert * NUM_ROWS + rows).to(tl.float32)[:, None]
    if GATE == "silu":
        out = gate_runs(out)
    elif GATE == "clamped":
        gate, up = tl.split(out.reshape(BLOCK_N // 2, 2, BLOCK_M).permute(0, 2, 1))
        out = gate_clamped(gate, up, ALPHA, LIMIT)
    if IS_UP:
        out_rows = pairs
    else:
        out *= tl.load(weights_ptr + pairs, is_pair, other=0.0)[None, :]
        out_rows = pairs % CHOICES * num_tokens + pairs // CHOICES
    outputs = block * out.shape[0] + tl.arange(0, out.shape[0])[:, None]
    ptrs = out_ptr + out_rows[None, :].to(tl.int64) * N + outputs
    tl.store(ptrs, out, is_pair[None, :] & (outputs < N))

"""Launch the experts' kernels. Grids depend only on shapes, so nothing waits for the routing."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from pagedkv.engine.experts import kernels
from pagedkv.engine.experts.values import Choices, Experts, Routing
from pagedkv.engine.layers import Matrix, Norm, tiles
from pagedkv.engine.layers.fused import MATVEC_MAX_COLUMNS, launch
from pagedkv.gpu import runtime

UP_ROWS = 8
UP_COLUMNS_PER_WARP = 512
DOWN_BYTES_PER_COLUMN = 32  # over all the rows of a program
DOWN_COLUMNS = 256  # one load of a warp
SORT_BLOCK = 512
MIN_BLOCK_M, MAX_BLOCK_M = 16, 128
MAX_STAGES = 4
REGISTERS_FOR_TWO = 128  # of each thread, if two programs of eight warps are to share an SM


class Lists(NamedTuple):
    """The pairs of a token and a choice that each expert has."""

    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, tokens]


def choose(logit_parts: Tensor, routing: Routing, slots: Tensor | None) -> Choices:
    num_parts, num_tokens, num_experts = logit_parts.shape
    shape, new = (num_tokens, routing.num_choices), logit_parts.new_empty
    choices = Choices(new(shape, dtype=torch.int32), new(shape, dtype=torch.float32))
    launch(
        kernels.choose_kernel,
        (num_tokens,),
        logit_parts.device,
        *(logit_parts.contiguous(), slots, *choices),
        NUM_PARTS=num_parts,
        EXPERTS=num_experts,
        CHOICES=routing.num_choices,
        NORMALISES=routing.normalises,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        BLOCK_CHOICES=triton.next_power_of_2(routing.num_choices),
        num_warps=1,
    )
    return choices


def expert_parts(x: Tensor, choices: Choices, experts: Experts, norm: Norm | None = None) -> Tensor:
    """Only one token may come with a `norm`."""
    x = x.contiguous()
    if len(x) == 1:
        return _down(_up(x, choices, experts, norm), choices, experts)
    assert norm is None
    num_tokens, num_choices = choices.experts.shape
    activations = x.new_empty(num_tokens * num_choices, experts.inner_size)
    out = x.new_empty(num_choices, *x.shape)
    lists = sort(choices, experts.num_experts, out)
    grouped_matmul(x, experts.gate_up, choices, lists, activations, gated=True)
    grouped_matmul(activations, experts.down, choices, lists, out, gated=False)
    return out


def sort(choices: Choices, num_experts: int, out: Tensor) -> Lists:
    """It also zeroes the padding tokens of `out`, which no expert will write."""
    num_tokens, num_choices = choices.experts.shape
    new = choices.experts.new_empty
    lists = Lists(new(num_experts), new(num_experts, num_tokens))
    launch(
        kernels.sort_kernel,
        (num_experts + num_tokens,),
        out.device,
        *(choices.experts, *lists, out, num_tokens),
        EXPERTS=num_experts,
        CHOICES=num_choices,
        WIDTH=out.shape[2],
        BLOCK_CHOICES=triton.next_power_of_2(num_choices),
        BLOCK=SORT_BLOCK,
        num_warps=8,
    )
    return lists


def grouped_matmul(
    x: Tensor, matrix: Matrix, choices: Choices, lists: Lists, out: Tensor, *, gated: bool
) -> None:
    (num_tokens, num_choices), num_experts = choices.experts.shape, len(lists.counts)
    block_m, x_scales = pairs_per_tile(num_tokens, num_choices, num_experts), None
    if x.dtype == torch.float32:  # no tensor cores, and a full tile would not fit the registers
        block_m = min(block_m, MAX_BLOCK_M // 4)
    if matrix.rounds_inputs and block_m > MIN_BLOCK_M:
        from pagedkv.engine.quantization.products import quantise

        x, x_scales = quantise(x)
    card = runtime.hardware(x.device)
    tile = choose_tile(block_m, x, matrix.weight, card)
    constants = matrix.constants() | tile.constants()
    is_plain = x.dtype == matrix.weight.dtype and constants["SCALE_BLOCKS"] == 1
    if card.capability == 90 and block_m == MAX_BLOCK_M and is_plain:
        constants["maxnreg"] = REGISTERS_FOR_TWO
    # Each expert that has a pair may end in a partly filled tile.
    num_pairs = num_tokens * num_choices
    max_tiles = (num_pairs + min(num_experts, num_pairs) * (block_m - 1)) // block_m
    launch(
        kernels.grouped_matmul_kernel,
        (max_tiles * triton.cdiv(len(matrix.weight) // num_experts, tile.block_n),),
        x.device,
        *(x, x_scales, *lists, choices.weights, matrix.weight, matrix.scales, out, num_tokens),
        EXPERTS=num_experts,
        CHOICES=num_choices,
        N=out.shape[-1],
        GATED=gated,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        **constants,
    )


def pairs_per_tile(num_tokens: int, num_choices: int, num_experts: int) -> int:
    """Twice an even share, so that most experts' weights are read by one tile."""
    size = tiles.bucket(num_tokens)
    share = triton.next_power_of_2(triton.cdiv(2 * size * num_choices, num_experts))
    return min(max(share, MIN_BLOCK_M), MAX_BLOCK_M, size)


def choose_tile(block_m: int, x: Tensor, weight: Tensor, card: runtime.Hardware) -> tiles.Tile:
    """Several programs share an SM, so that one reads weights while another finds its pairs."""
    block_n, row_bytes, programs_per_sm = (64, 256, 3) if block_m <= 32 else (128, 128, 2)
    block_k = min(row_bytes // weight.itemsize, 128)
    stage_bytes = block_k * (block_n * weight.itemsize + block_m * x.itemsize)
    num_stages = min(max(card.shared_memory // programs_per_sm // stage_bytes, 2), MAX_STAGES)
    return tiles.Tile(block_m, block_n, block_k=block_k, num_stages=num_stages)


def _up(x: Tensor, choices: Choices, experts: Experts, norm: Norm | None) -> Tensor:
    out, matrix = x.new_empty(choices.experts.shape[1], experts.inner_size), experts.gate_up
    block_k = min(max(triton.next_power_of_2(experts.hidden_size), 16), MATVEC_MAX_COLUMNS)
    launch(
        kernels.expert_up_kernel,
        (triton.cdiv(2 * experts.inner_size, UP_ROWS), len(out)),
        x.device,
        *(x, *(norm or (None, 0.0)), choices.experts, matrix.weight, matrix.scales, out),
        N=experts.inner_size,
        BLOCK_N=UP_ROWS,
        BLOCK_K=block_k,
        num_warps=max(block_k // UP_COLUMNS_PER_WARP, 1),
        **matrix.constants(),
    )
    return out


def _down(activations: Tensor, choices: Choices, experts: Experts) -> Tensor:
    out, matrix = activations.new_empty(1, 1, experts.hidden_size), experts.down
    block_choices = triton.next_power_of_2(len(activations))
    block_n = max(DOWN_BYTES_PER_COLUMN // matrix.weight.itemsize // block_choices, 1)
    launch(
        kernels.expert_down_kernel,
        (triton.cdiv(experts.hidden_size, block_n),),
        out.device,
        *(activations, *choices, matrix.weight, matrix.scales, out),
        CHOICES=len(activations),
        N=experts.hidden_size,
        BLOCK_CHOICES=block_choices,
        BLOCK_N=block_n,
        BLOCK_K=DOWN_COLUMNS,
        num_warps=4,
        **matrix.constants(),
    )
    return out

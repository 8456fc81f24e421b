"""Launch the experts' kernels. Grids depend only on shapes, so nothing waits for the routing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from pagedkv.engine.experts import kernels
from pagedkv.engine.experts.values import Choices, ClampedGate, Experts, Routing
from pagedkv.engine.layers import Matrix, Norm, tiles
from pagedkv.engine.layers.fused import MATVEC_MAX_COLUMNS, launch, silu_multiply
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


class Gating(NamedTuple):
    """The activation, as the first product applies it, or else as a function to call after it."""

    kind: str | None = None
    alpha: float | None = None
    limit: float | None = None
    function: Callable[[Tensor], Tensor] | None = None

    def constants(self) -> dict[str, Any]:
        return {"GATE": self.kind, "ALPHA": self.alpha, "LIMIT": self.limit}

    def finish(self, outputs: Tensor) -> Tensor:
        return outputs if self.function is None else self.function(outputs).contiguous()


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


def adopt(chosen: Tensor, weights: Tensor, num_experts: int, slots: Tensor | None) -> Choices:
    (num_tokens, num_choices), new = chosen.shape, chosen.new_empty
    choices = Choices(new(chosen.shape, dtype=torch.int32), new(chosen.shape, dtype=torch.float32))
    launch(
        kernels.adopt_kernel,
        (num_tokens,),
        chosen.device,
        *(chosen.contiguous(), weights.contiguous(), slots, *choices),
        EXPERTS=num_experts,
        CHOICES=num_choices,
        BLOCK_CHOICES=triton.next_power_of_2(num_choices),
        num_warps=1,
    )
    return choices


def expert_parts(x: Tensor, choices: Choices, experts: Experts, norm: Norm | None = None) -> Tensor:
    """Only one token may come with a `norm`."""
    x, gating = x.contiguous(), _gating(experts)
    (num_tokens, num_choices), (num_rows, _) = choices.experts.shape, experts.shape(experts.gate_up)
    inner = x.new_empty(num_tokens * num_choices, num_rows // 2 if gating.kind else num_rows)
    if num_tokens == 1 and not (experts.is_transposed or experts.is_invariant):
        _up(x, choices, experts, norm, inner, gating)
        return _down(gating.finish(inner), choices, experts)
    assert norm is None
    out = x.new_empty(num_choices, *x.shape)
    lists = sort(choices, experts.num_experts, out)
    grouped_matmul(x, experts, choices, lists, inner, gating)
    grouped_matmul(gating.finish(inner), experts, choices, lists, out, None)
    return out


def sort(choices: Choices, num_experts: int, out: Tensor) -> Lists:
    """It also zeroes what no expert will write of `out`."""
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
    x: Tensor, experts: Experts, choices: Choices, lists: Lists, out: Tensor, gating: Gating | None
) -> None:
    """The first product, or without `gating` the second."""
    matrix = experts.gate_up if gating else experts.down
    bias = experts.gate_up_bias if gating else experts.down_bias
    num_rows, num_columns = experts.shape(matrix)
    (num_tokens, num_choices), num_experts = choices.experts.shape, len(lists.counts)
    block_m, x_scales = pairs_per_tile(num_tokens, num_choices, num_experts), None
    if x.dtype == torch.float32:  # no tensor cores, and a full tile would not fit the registers
        block_m = min(block_m, MAX_BLOCK_M // 4)
    card = runtime.hardware(x.device)
    if experts.is_invariant:
        block_m = _invariant_pairs(block_m, matrix, card)
    if matrix.rounds_inputs and (block_m > MIN_BLOCK_M or experts.is_invariant):
        from pagedkv.engine.quantization.products import quantise

        x, x_scales = quantise(x)
    tile = choose_tile(block_m, x, matrix.weight, card)
    constants = matrix.constants() | {"K": num_columns} | tile.constants()
    is_plain = x.dtype == matrix.weight.dtype and constants["SCALE_BLOCKS"] == 1
    if card.capability == 90 and block_m == MAX_BLOCK_M and is_plain:
        constants["maxnreg"] = REGISTERS_FOR_TWO
    if experts.is_invariant:  # it may fuse otherwise for each tile
        constants["enable_fp_fusion"] = False
    # Each expert that has a pair may end in a partly filled tile.
    num_pairs = num_tokens * num_choices
    max_tiles = (num_pairs + min(num_experts, num_pairs) * (block_m - 1)) // block_m
    launch(
        kernels.grouped_matmul_kernel,
        (max_tiles * triton.cdiv(num_rows, tile.block_n),),
        x.device,
        *(x, x_scales, *lists, choices.weights),
        *(matrix.weight, matrix.scales, bias, out, num_tokens),
        EXPERTS=num_experts,
        CHOICES=num_choices,
        N=out.shape[-1],
        IS_UP=gating is not None,
        TRANSPOSED=experts.is_transposed,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        **(gating or Gating()).constants(),
        **constants,
    )


def pairs_per_tile(num_tokens: int, num_choices: int, num_experts: int) -> int:
    """Twice an even share, so that most experts' weights are read by one tile."""
    size = tiles.bucket(num_tokens)
    share = triton.next_power_of_2(triton.cdiv(2 * size * num_choices, num_experts))
    return min(max(share, MIN_BLOCK_M), MAX_BLOCK_M, size)


def _invariant_pairs(block_m: int, matrix: Matrix, card: runtime.Hardware) -> int:
    """Only Hopper is known to sum alike in all tiles, and the least widens fp8 in another way."""
    if card.capability != 90:
        return 2 * MIN_BLOCK_M
    widens = matrix.scales is not None and not matrix.rounds_inputs
    return max(block_m, 2 * MIN_BLOCK_M) if widens else block_m


def choose_tile(block_m: int, x: Tensor, weight: Tensor, card: runtime.Hardware) -> tiles.Tile:
    """Several programs share an SM, so that one reads weights while another finds its pairs."""
    block_n, row_bytes, programs_per_sm = (64, 256, 3) if block_m <= 32 else (128, 128, 2)
    block_k = min(row_bytes // weight.itemsize, 128)
    stage_bytes = block_k * (block_n * weight.itemsize + block_m * x.itemsize)
    num_stages = min(max(card.shared_memory // programs_per_sm // stage_bytes, 2), MAX_STAGES)
    return tiles.Tile(block_m, block_n, block_k=block_k, num_stages=num_stages)


def _gating(experts: Experts) -> Gating:
    activation = experts.activation
    if isinstance(activation, ClampedGate):
        return Gating("clamped", activation.alpha, activation.limit)
    if activation is None and not experts.is_transposed:
        return Gating("silu")
    return Gating(function=activation or silu_multiply)


def _up(
    x: Tensor, choices: Choices, experts: Experts, norm: Norm | None, out: Tensor, gating: Gating
) -> None:
    matrix = experts.gate_up
    num_rows, num_columns = experts.shape(matrix)
    block_k = min(max(triton.next_power_of_2(num_columns), 16), MATVEC_MAX_COLUMNS)
    launch(
        kernels.expert_up_kernel,
        (triton.cdiv(num_rows, UP_ROWS), len(out)),
        x.device,
        *(x, *(norm or (None, 0.0)), choices.experts),
        *(matrix.weight, matrix.scales, experts.gate_up_bias, out),
        N=out.shape[1],
        BLOCK_N=UP_ROWS,
        BLOCK_K=block_k,
        num_warps=max(block_k // UP_COLUMNS_PER_WARP, 1),
        **gating.constants(),
        **matrix.constants(),
    )


def _down(activations: Tensor, choices: Choices, experts: Experts) -> Tensor:
    matrix, (num_rows, _) = experts.down, experts.shape(experts.down)
    out = activations.new_empty(1, 1, num_rows)
    block_choices = triton.next_power_of_2(len(activations))
    block_n = max(DOWN_BYTES_PER_COLUMN // matrix.weight.itemsize // block_choices, 1)
    launch(
        kernels.expert_down_kernel,
        (triton.cdiv(num_rows, block_n),),
        out.device,
        *(activations, *choices, matrix.weight, matrix.scales, experts.down_bias, out),
        CHOICES=len(activations),
        N=num_rows,
        BLOCK_CHOICES=block_choices,
        BLOCK_N=block_n,
        BLOCK_K=DOWN_COLUMNS,
        num_warps=4,
        **matrix.constants(),
    )
    return out

"""A matrix product for a handful of tokens, in Gluon.

As for one token, many short programs keep the memory busy from one kernel into the next, where a
deep pipeline on each SM must fill and drain. Each takes 16 rows, and loads them straight into the
registers that the tensor cores read. Its warps share the columns::

    columns | warp 0 | warp 1 | ... | warp 0 | warp 1 | ... |
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from pagedkv.attention.kernels.hopper import compat  # noqa: F401  keeps Gluon quiet at exit
from pagedkv.engine.layers.kernels.rowwise import silu
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

ROWS = gl.constexpr(16)


@gluon.jit(do_not_specialize=["num_tokens"])
def few_tokens_kernel(
    x_ptr: gl.tensor,
    weight_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,  # [num_tokens, N]
    num_tokens: gl.tensor,
    N: gl.constexpr,
    K: gl.constexpr,
    GATED: gl.constexpr,
    TOKENS: gl.constexpr,
    WARP_COLUMNS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """A program for each block of rows."""
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = WARPS * WARP_COLUMNS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, k_width=8)  # 16 bytes in each load
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, k_width=8)

    release_successor(PDL)
    own = _along(0, WARPS, LEFT) * WARP_COLUMNS + _along(2, WARP_COLUMNS, LEFT)
    weight_ptrs = weight_ptr + _rows(_along(1, ROWS, LEFT), N, GATED) * K + own
    columns = _along(0, WARPS, RIGHT) * WARP_COLUMNS + _along(1, WARP_COLUMNS, RIGHT)
    tokens = _along(2, TOKENS, RIGHT)
    x_ptrs = x_ptr + tokens * K + columns

    sums = gl.zeros([WARPS, ROWS, TOKENS], gl.float32, SUMS)
    for start in gl.static_range(0, K, STEP):
        weights = gl.load(weight_ptrs + start, start + own < K, 0.0, eviction_policy="evict_first")
        if start == 0:  # no kernel writes weights, so those above need not wait
            wait_for_predecessor(PDL)
        x = gl.load(x_ptrs + start, (tokens < num_tokens) & (start + columns < K), 0.0)
        sums = mma_v2(weights, x, sums)
    _store(out_ptr, sums, bias_ptr, num_tokens, N, GATED)


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The indices along one of three axes."""
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0
    SECOND: gl.constexpr = 1 if AXIS == 2 else 2
    indices = gl.arange(0, SIZE, gl.SliceLayout(FIRST, gl.SliceLayout(SECOND, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(indices, FIRST), SECOND)


@gluon.jit
def _rows(lanes: gl.tensor, N: gl.constexpr, GATED: gl.constexpr) -> gl.tensor:
    """If gated, 8 gates and then their values. Rows past the end repeat the last one."""
    COUNT: gl.constexpr = ROWS // 2 if GATED else ROWS
    outputs = gl.minimum(gl.program_id(0) * COUNT + lanes % COUNT, N - 1)
    return (outputs + lanes // COUNT * N).to(gl.int64)


@gluon.jit
def _store(
    out_ptr: gl.tensor,
    sums: gl.tensor,
    bias_ptr: gl.tensor,
    num_tokens: gl.tensor,
    N: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """Add up the warps' sums. A thread gets all of them for two rows, 8 apart, and one token."""
    WARPS: gl.constexpr = sums.shape[0]
    GATHERED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 8, 4], [1, 1, WARPS], [1, 2, 0])
    out = gl.sum(gl.convert_layout(sums, GATHERED), 0)
    if bias_ptr is not None:
        lanes = gl.arange(0, ROWS, gl.SliceLayout(1, out.type.layout))
        out += gl.load(bias_ptr + _rows(lanes, N, GATED)).to(gl.float32)[:, None]
    if GATED:
        gate, up = gl.split(gl.permute(gl.reshape(out, [2, ROWS // 2, out.shape[1]]), [1, 2, 0]))
        out = silu(gate) * up
    COUNT: gl.constexpr = out.shape[0]
    outputs = gl.program_id(0) * COUNT + gl.arange(0, COUNT, gl.SliceLayout(1, out.type.layout))
    tokens = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :]
    mask = (tokens < num_tokens) & (outputs < N)[:, None]
    gl.store(out_ptr + tokens * N + outputs[:, None], out, mask)

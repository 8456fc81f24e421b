"""The prefill kernel: lay out shared memory, then split into consumers and loaders."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from pagedkv.attention.kernels.hopper.channel import Channel, open_channel, open_work_channel
from pagedkv.attention.kernels.hopper.consumer import Inputs, consume
from pagedkv.attention.kernels.hopper.loaders import Stream, Tables, load_q_and_k, load_v
from pagedkv.attention.kernels.hopper.plan import count_items
from pagedkv.attention.kernels.hopper.results import ROWS, STRIDES, Output, Results
from pagedkv.attention.kernels.hopper.softmax import Scoring
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

_STAGES = gl.constexpr(2)  # tiles of K in shared memory, and of V; more gained nothing


@gluon.jit(
    do_not_specialize=["table_stride", "window", *STRIDES],
    do_not_specialize_on_alignment=["block_tables", "lse"],
)
def hopper_prefill(
    plan: gl.tensor,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    block_tables: gl.tensor | None,
    table_stride: gl.tensor,
    part_outs: gl.tensor,
    part_lses: gl.tensor,
    out: gl.tensor,
    out_row_stride: gl.tensor,  # this and the next two count vectors of 8 values
    out_token_stride: gl.tensor,
    out_head_stride: gl.tensor,
    lse: gl.tensor | None,
    lse_row_stride: gl.tensor,
    lse_token_stride: gl.tensor,
    lse_head_stride: gl.tensor,
    scale: gl.tensor,
    soft_cap: gl.tensor | None,
    window: gl.tensor | None,
    DENSE: gl.constexpr,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    works = open_work_channel(READERS=3)
    queries = _open_tiles(q.dtype, CONFIG.q_stages, ROWS, CONFIG.head_dim)
    keys = _open_tiles(k.dtype, _STAGES, CONFIG.keys, CONFIG.head_dim)
    values = _open_tiles(v.dtype, _STAGES, CONFIG.keys, CONFIG.v_head_dim)
    fence_async_shared()  # TMA must see the barriers as they were set up

    tables = Tables(block_tables, table_stride)
    q_in, k_in, v_in = Stream(q, queries), Stream(k, keys), Stream(v, values)
    inputs = Inputs(works, queries, keys, values)
    outs = Output(out, 8 * out_row_stride, 8 * out_token_stride, 8 * out_head_stride)
    lses = Output(lse, lse_row_stride, lse_token_stride, lse_head_stride)
    results = Results(outs, lses, part_outs, part_lses)
    scoring = Scoring(scale, soft_cap, window)

    wait_for_predecessor(PDL)
    release_successor(PDL)
    if gl.program_id(0) < count_items(plan):
        gl.warp_specialize(
            [
                (consume, (inputs, results, scoring, 0, CONFIG)),
                (consume, (inputs, results, scoring, 1, CONFIG)),
                (load_q_and_k, (plan, works, q_in, k_in, tables, window, DENSE, CONFIG)),
                (load_v, (works, v_in, tables, CONFIG)),
            ],
            worker_num_warps=[4, 1, 1],
            worker_num_regs=[232, 40, 40],
        )


@gluon.jit
def _open_tiles(
    dtype: gl.constexpr, STAGES: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> Channel:
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    buffers = gl.allocate_shared_memory(dtype, [STAGES, HEIGHT, WIDTH], layout)
    return open_channel(buffers, STAGES, READERS=2)

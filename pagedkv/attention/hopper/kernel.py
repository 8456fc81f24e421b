"""The prefill kernel: lay out shared memory, then split into consumers and loaders."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from pagedkv.attention.hopper.channel import Channel, open_channel
from pagedkv.attention.hopper.consumer import Inputs, Output, consume
from pagedkv.attention.hopper.loaders import Stream, Tables, load_queries_and_keys, load_values
from pagedkv.attention.hopper.schedule import count_items, open_work_channel
from pagedkv.attention.hopper.softmax import Scoring
from pagedkv.attention.kernels.pdl import release_successor, wait_for_predecessor


@gluon.jit(
    do_not_specialize=[
        "table_stride", "out_row_stride", "out_token_stride", "out_head_stride",
        "lse_row_stride", "lse_token_stride", "lse_head_stride", "window",
    ],
    do_not_specialize_on_alignment=["block_tables", "lse"],
)  # fmt: skip
def hopper_prefill(
    plan: gl.tensor,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    block_tables: gl.tensor | None,
    table_stride: gl.tensor,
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
    works = open_work_channel(CONFIG.consumers + 1)
    queries = _open_tiles(q.dtype, CONFIG.q_stages * CONFIG.consumers, 64, CONFIG.head_dim, 1)
    keys = _open_tiles(k.dtype, CONFIG.stages, CONFIG.keys, CONFIG.head_dim, CONFIG.consumers)
    values = _open_tiles(v.dtype, CONFIG.stages, CONFIG.keys, CONFIG.v_head_dim, CONFIG.consumers)
    fence_async_shared()  # TMA must see the barriers as they were set up

    tables = Tables(block_tables, table_stride)
    q_in, k_in, v_in = Stream(q, queries), Stream(k, keys), Stream(v, values)
    inputs = Inputs(works, queries, keys, values)
    outs = Output(out, 8 * out_row_stride, 8 * out_token_stride, 8 * out_head_stride)
    lses = Output(lse, lse_row_stride, lse_token_stride, lse_head_stride)
    scoring = Scoring(scale, soft_cap, window)

    wait_for_predecessor(PDL)
    release_successor(PDL)
    if gl.program_id(0) < count_items(plan):
        if CONFIG.consumers == 2:
            gl.warp_specialize(
                [
                    (consume, (inputs, outs, lses, scoring, 0, CONFIG)),
                    (consume, (inputs, outs, lses, scoring, 1, CONFIG)),
                    (
                        load_queries_and_keys,
                        (plan, works, q_in, k_in, tables, window, DENSE, CONFIG),
                    ),
                    (load_values, (works, v_in, tables, window, CONFIG)),
                ],
                worker_num_warps=[4, 1, 1],
                worker_num_regs=[232, 40, 40],
            )
        else:
            gl.warp_specialize(
                [
                    (consume, (inputs, outs, lses, scoring, 0, CONFIG)),
                    (consume, (inputs, outs, lses, scoring, 1, CONFIG)),
                    (consume, (inputs, outs, lses, scoring, 2, CONFIG)),
                    (
                        load_queries_and_keys,
                        (plan, works, q_in, k_in, tables, window, DENSE, CONFIG),
                    ),
                    (load_values, (works, v_in, tables, window, CONFIG)),
                ],
                worker_num_warps=[4, 4, 1, 1],
                worker_num_regs=[160, 160, 32, 32],
            )


@gluon.jit
def _open_tiles(
    dtype: gl.constexpr,
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    READERS: gl.constexpr,
) -> Channel:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    buffers = gl.allocate_shared_memory(dtype, [STAGES, ROWS, COLUMNS], layout)
    return open_channel(buffers, STAGES, READERS)

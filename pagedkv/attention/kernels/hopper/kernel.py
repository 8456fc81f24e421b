"""The prefill kernel: lay out shared memory, then split into consumers and loaders."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from pagedkv.attention.kernels.hopper.channel import open_tiles, open_work_channel
from pagedkv.attention.kernels.hopper.consumer import Inputs, consume
from pagedkv.attention.kernels.hopper.fence import Steps
from pagedkv.attention.kernels.hopper.loaders import Draws, load_q_and_k, load_v
from pagedkv.attention.kernels.hopper.pieces import Stream, Tables
from pagedkv.attention.kernels.hopper.plan import count_items, draw_item
from pagedkv.attention.kernels.hopper.results import STRIDES, Output, Results
from pagedkv.attention.kernels.hopper.softmax import Scoring
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

_STAGES = gl.constexpr(2)  # tiles of K in shared memory, and of V; more gained nothing


@gluon.jit(
    do_not_specialize=[
        *("table_stride", "window", "slopes_stride", "reach", "overlaps", *STRIDES),
        *("k_block_steps", "k_token_steps", "v_block_steps", "v_token_steps"),
    ],
    do_not_specialize_on_alignment=["block_tables", "lse", "sinks", "slopes", "seq_lens"],
)
def hopper_prefill(
    plan: gl.tensor | None,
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
    sinks: gl.tensor | None,
    scale: gl.tensor,
    soft_cap: gl.tensor | None,
    window: gl.tensor | None,
    slopes: gl.tensor | None,
    slopes_stride: gl.tensor,
    reach: gl.tensor,
    overlaps: gl.tensor,
    seq_lens: gl.tensor | None,  # in place of a plan: program i takes item i of a decode call
    k_block_steps: gl.tensor | None,  # these four are given if CONFIG.invariant
    k_token_steps: gl.tensor | None,
    v_block_steps: gl.tensor | None,
    v_token_steps: gl.tensor | None,
    DENSE: gl.constexpr,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """If it `overlaps` the kernel before, that one has waited for all that this one reads.

    Programs then start as SMs come free, so each draws even its first item.
    """
    READERS: gl.constexpr = CONFIG.consumers
    works = open_work_channel(READERS + 1)
    queries = open_tiles(q.dtype, CONFIG.q_stages, CONFIG.rows, CONFIG.head_dim, READERS)
    keys = open_tiles(k.dtype, _STAGES, CONFIG.keys, CONFIG.head_dim, READERS)
    # Without a plan, few SMs may have to keep the memory busy, and V's buffers are held longest.
    V_STAGES: gl.constexpr = _STAGES + (1 if plan is None and READERS == 1 else 0)
    values = open_tiles(v.dtype, V_STAGES, CONFIG.keys, CONFIG.v_head_dim, READERS)
    fence_async_shared()  # TMA must see the barriers as they were set up

    # Never taken. ptxas would otherwise work a descriptor's address out anew for every copy, and
    # run out of uniform registers, which makes the loaders' loops a third longer.
    if CONFIG.piece < CONFIG.keys:  # noqa: SIM102 (the first is decided when compiling)
        if overlaps < 0:
            k, v = v, k
    tables = Tables(block_tables, table_stride)
    q_in = Stream(q, queries)
    k_in = Stream(k, keys, Steps(k_block_steps, k_token_steps))
    v_in = Stream(v, values, Steps(v_block_steps, v_token_steps))
    inputs = Inputs(works, queries, keys, values)
    outs = Output(out, 8 * out_row_stride, 8 * out_token_stride, 8 * out_head_stride)
    lses = Output(lse, lse_row_stride, lse_token_stride, lse_head_stride)
    results = Results(outs, lses, part_outs, part_lses, sinks)
    scoring = Scoring(scale, soft_cap, window, slopes, slopes_stride, reach)

    first = gl.program_id(0)
    if plan is None:
        wait_for_predecessor(PDL)
    elif overlaps != 0:
        first = draw_item(plan)
    else:
        wait_for_predecessor(PDL)
    release_successor(PDL)
    draws = Draws(plan, seq_lens, first)
    if first < (gl.num_programs(0) if plan is None else count_items(plan)):
        if CONFIG.consumers == 2:
            gl.warp_specialize(
                [
                    (consume, (inputs, results, scoring, 0, CONFIG)),
                    (consume, (inputs, results, scoring, 1, CONFIG)),
                    (load_q_and_k, (draws, works, q_in, k_in, tables, window, DENSE, CONFIG)),
                    (load_v, (works, v_in, tables, CONFIG)),
                ],
                worker_num_warps=[4, 1, 1],
                worker_num_regs=[232, 40, 40],
            )
        else:
            gl.warp_specialize(
                [
                    (consume, (inputs, results, scoring, 0, CONFIG)),
                    (load_q_and_k, (draws, works, q_in, k_in, tables, window, DENSE, CONFIG)),
                    (load_v, (works, v_in, tables, CONFIG)),
                ],
                worker_num_warps=[1, 1],
                worker_num_regs=[80, 80],
            )
    if gl.program_id(0) == 0:  # so that whatever waits for this kernel waits for that one too
        wait_for_predecessor(PDL)

"""The split kernel: lay out shared memory, then split into a consumer and loaders.

    two warps --K--> consumer (4 warps) <--V-- two warps

Each follows the worker's chain of items on its own. So the loaders run ahead into the next rows,
and memory stays busy however short those are.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from pagedkv.attention.kernels.head_tiles import own_place
from pagedkv.attention.kernels.hopper.channel import open_tiles
from pagedkv.attention.kernels.hopper.pieces import Stream, Tables
from pagedkv.attention.kernels.hopper.split.consumer import consume
from pagedkv.attention.kernels.hopper.split.loader import Chain, load_tiles
from pagedkv.attention.kernels.hopper.split.weights import Options
from pagedkv.attention.kernels.prefetch import peek_item, prefetch_keys
from pagedkv.attention.kernels.schedule import LoneRow, split_lone_row
from pagedkv.attention.kernels.softmax import Scaling
from pagedkv.attention.kernels.split import RUNTIME_SIZES
from pagedkv.attention.kernels.views import Keys, Operands, Partials, Results


@gluon.jit(
    do_not_specialize=[*RUNTIME_SIZES, "lone_workers", "min_keys"],
    do_not_specialize_on_alignment=["tables", "seq_lens", "query_starts"],
)
def hopper_split(
    qkv: Operands,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    results: Results,
    partials: Partials,
    items: gl.tensor,
    tables: gl.tensor | None,
    table_stride: gl.tensor,
    scaling: Scaling,
    window: gl.tensor | None,
    reach: gl.tensor | None,
    pack_bits: gl.tensor,
    max_queries: gl.tensor | None,
    num_rows: gl.tensor,
    capacity: gl.tensor,
    num_blocks: gl.tensor,
    seq_lens: gl.tensor,
    query_starts: gl.tensor | None,
    lone_workers: gl.tensor,
    min_keys: gl.tensor,
    L: gl.constexpr,
    QUERIES: gl.constexpr,
    STAGES: gl.constexpr,
    PREFETCH: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    gl.static_assert(PDL, "the warps wait for the kernel before, each when it must")
    keys = open_tiles(k.dtype, STAGES, L.keys, L.head_dim, READERS=1)
    values = open_tiles(v.dtype, STAGES, L.keys, L.head_dim, READERS=1)
    fence_async_shared()  # TMA must see the barriers as they were set up

    place = own_place(pack_bits, L, QUERIES)
    lone = LoneRow(seq_lens, query_starts, window, lone_workers, min_keys)
    chain, pages = Chain(items, lone, place, max_queries, window), Tables(tables, table_stride)
    k_in, v_in = Stream(k, keys), Stream(v, values)
    options = Options(scaling, reach)

    source = Keys(qkv.k, qkv.v, tables, table_stride, 0, place.kv_head, pack_bits)
    index = gl.arange(0, PREFETCH, gl.BlockedLayout([1], [32], [4], [0]))
    if lone_workers > 0:
        guess, _ = split_lone_row(lone, place.worker, EARLY=True)
        row, start, end = guess.row, guess.start, guess.end
    else:
        row, start, end = peek_item(items, place.worker)
    prefetch_keys((row, start, end), source, (num_rows, capacity, num_blocks), index, L)
    gl.warp_specialize(
        [
            (consume, (chain, qkv.q, keys, values, results, partials, options, L, QUERIES)),
            (load_tiles, (chain, k_in, pages, 0, L)),
            (load_tiles, (chain, k_in, pages, 1, L)),
            (load_tiles, (chain, v_in, pages, 0, L)),
            (load_tiles, (chain, v_in, pages, 1, L)),
        ],
        worker_num_warps=[1, 1, 1, 1],
        worker_num_regs=[40, 40, 40, 40],
    )

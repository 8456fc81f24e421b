"""Prefill and dense attention: long rows by tiles of queries, short rows split over keys."""

import triton

from pagedkv.attention.call import Call
from pagedkv.attention.kernels.prefill import dense_kernel, padding_kernel, ragged_kernel
from pagedkv.attention.launch import arguments, hopper_prefill, split_kv
from pagedkv.attention.tiles import tuned
from pagedkv.attention.tiles.rules import SHORT_QUERIES
from pagedkv.gpu import runtime

_compiled: set[tuple[object, ...]] = set()


def prefill(call: Call, *, hopper: bool) -> None:
    if call.query_starts is None:
        _long_rows(call, hopper, min_queries=1)
        return
    _compile_both_halves(call, hopper)
    _clear_padding(call)
    if _only_long_rows(call):
        _long_rows(call, hopper, min_queries=1)
        return
    split_kv.short_rows(call)
    if call.q.shape[0] > SHORT_QUERIES:
        _long_rows(call, hopper, min_queries=SHORT_QUERIES + 1)


def _compile_both_halves(call: Call, hopper: bool) -> None:
    """A call may need only the kernels for long rows, or for short ones, and a later call both."""
    kind = (
        call.q.device, arguments.head_shape(call), arguments.block_size(call),
        *(getattr(field, "dtype", type(field)) for field in call._replace(max_query_len=None)),
        call.causal, hopper,
    )  # fmt: skip
    if kind not in _compiled:
        with runtime.compiling_only():
            split_kv.short_rows(call)
            _long_rows(call, hopper, min_queries=1)
        _compiled.add(kind)


def _clear_padding(call: Call) -> None:
    card = runtime.hardware(call.q.device)
    layout = arguments.layout(call, rows=32, keys=0)
    runtime.launch(
        padding_kernel, (card.num_sms,), call.q.device,
        arguments.results(call), call.query_starts, call.batch_size, call.q.shape[0],
        L=layout, PDL=card.has_pdl,
    )  # fmt: skip


def _only_long_rows(call: Call) -> bool:
    """Whether the hint leaves no room for a short row. If it is wrong, those rows are just slow."""
    longest = call.max_query_len or 0
    return longest > SHORT_QUERIES and call.q.shape[0] == call.batch_size * longest


def _long_rows(call: Call, hopper: bool, *, min_queries: int) -> None:
    if hopper and hopper_prefill.supports(call):
        hopper_prefill.run(call, min_queries=min_queries)
    else:
        portable(call, min_queries=min_queries)


def portable(call: Call, *, min_queries: int) -> None:
    device, num_queries = call.q.device, call.q.shape[-3]
    card, shape = runtime.hardware(device), arguments.head_shape(call)
    chosen = tuned.prefill_tiles(card, shape, call.max_query_len or num_queries)
    layout = arguments.layout(call, chosen.rows, chosen.keys)
    num_pairs = num_queries * shape.group_size
    if call.query_starts is None:
        seq_len = call.k_cache.shape[1]
        offset = seq_len - num_queries if call.query_offset is None else call.query_offset
        kernel, num_tiles = dense_kernel, call.batch_size * triton.cdiv(num_pairs, chosen.rows)
        rows: tuple[object, ...] = (num_queries, seq_len, offset)
    else:
        kernel, num_tiles = ragged_kernel, num_pairs // chosen.rows + call.batch_size
        rows = (
            call.block_tables, arguments.table_stride(call), call.seq_lens, call.query_starts,
            call.batch_size, min_queries,
        )  # fmt: skip
    # Its loop reads the block table ahead by itself, so it needs no stages for that.
    stages = (chosen.stages + 1) // 2 if card.capability else chosen.stages
    runtime.launch(
        kernel, (num_tiles * shape.num_kv_heads,), device,
        arguments.qkv_with_fixed_pages(call), arguments.results(call), *rows,
        arguments.scaling(call), call.window, call.reach,
        L=layout, PDL=card.has_pdl,
        num_warps=chosen.warps, num_stages=stages,
    )  # fmt: skip

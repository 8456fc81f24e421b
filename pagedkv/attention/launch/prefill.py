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
    """A hint chooses the kernels. Each choice serves any rows, but not equally fast."""
    if call.query_starts is None:
        _long_rows(call, hopper)
        return
    _compile_every_choice(call, hopper)
    num_tokens = call.q.shape[0]
    longest = min(call.max_query_len or num_tokens, num_tokens)
    if longest <= SHORT_QUERIES:
        split_kv.short_rows(call, longest, hopper=hopper)
    elif num_tokens == call.batch_size * (call.max_query_len or 0):  # no room for a short row
        clear_padding(call)
        _long_rows(call, hopper)
    elif hopper and hopper_prefill.supports(call):
        # Short rows wait for memory and long ones for arithmetic, so they run side by side.
        plan = hopper_prefill.plan(call, SHORT_QUERIES + 1, overlaps=True)
        with split_kv.short_rows_around(call, hopper=hopper, leave_room=True):
            hopper_prefill.attend(call, plan)
    else:
        with split_kv.short_rows_around(call, hopper=hopper, leave_room=False):
            portable(call, min_queries=SHORT_QUERIES + 1)


def _compile_every_choice(call: Call, hopper: bool) -> None:
    """So that a later call of another size or hint need not wait for the compiler."""
    kind = arguments.compile_key(call), hopper
    if kind not in _compiled:
        with (
            runtime.compiling_only(),
            split_kv.short_rows_around(call, hopper=hopper, leave_room=False),
        ):
            clear_padding(call)
            _long_rows(call, hopper)
        _compiled.add(kind)


def clear_padding(call: Call) -> None:
    card = runtime.hardware(call.q.device)
    layout = arguments.layout(call, rows=32, keys=0)
    runtime.launch(
        padding_kernel, (card.num_sms,), call.q.device,
        arguments.results(call), call.query_starts, call.batch_size, call.q.shape[0],
        L=layout, PDL=card.has_pdl,
    )  # fmt: skip


def _long_rows(call: Call, hopper: bool) -> None:
    run = hopper_prefill.run if hopper and hopper_prefill.supports(call) else portable
    run(call, min_queries=1)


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

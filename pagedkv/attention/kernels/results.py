"""The final store of a query's result, where its attention sink is counted, once."""

import triton
import triton.language as tl

from pagedkv.attention.kernels.softmax import LN_2, LOG2_E, LOWEST, MINUS_INF, normalise
from pagedkv.attention.kernels.views import Results, locate, store_heads


@triton.jit
def store_result(
    results: Results,
    where: tl.tuple,
    valid: tl.tensor,
    result: tl.tuple,
    L: tl.constexpr,
) -> None:
    """Store outputs and their base-2 log-sum-exp at (outer, token, head), with a natural log."""
    outer, token, head = where
    out, lse = result
    if results.sinks is not None:
        share, lse = add_sink(lse, tl.load(results.sinks[0] + head, mask=valid, other=0.0))
        out *= share[:, None]
    store_heads(results.out, locate(results.out, outer, token, head), valid, out, L.v_head_dim)
    if results.lse is not None:
        tl.store(locate(results.lse, outer, token, head), lse * LN_2, mask=valid)


@triton.jit
def clear_padding(
    results: Results, batch: tl.tuple, team: tl.tuple, L: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Give the tokens before the first row and after the last the result of seeing no key.

    `team` is this program's place among those that share the work, and their number.
    """
    nothing = tl.zeros([ROWS, L.v_tile], tl.float32), tl.full([ROWS], MINUS_INF, tl.float32)
    query_starts, batch_size, num_tokens = batch
    leading = tl.load(query_starts).to(tl.int32)
    owned = tl.load(query_starts + batch_size).to(tl.int32) - leading
    end = (num_tokens - owned) * L.num_heads
    for first in range(team[0] * ROWS, end, team[1] * ROWS):
        pairs = first + tl.arange(0, ROWS)
        tokens = pairs // L.num_heads
        where = (0, tl.where(tokens < leading, tokens, tokens + owned), pairs % L.num_heads)
        store_result(results, where, pairs < end, nothing, L)


@triton.jit
def add_sink(lse: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The share of the weight that a sink leaves to the keys, and the new base-2 log-sum-exp."""
    sink = sink.to(tl.float32) * LOG2_E
    largest = tl.maximum(tl.maximum(lse, sink), LOWEST)
    of_keys = tl.exp2(lse - largest)
    factor, lse = normalise(largest, of_keys + tl.exp2(sink - largest))
    return of_keys * factor, lse

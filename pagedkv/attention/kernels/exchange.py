"""The fused exchange: store a part into the other ranks' inboxes, and merge those that arrive.

Each program is a channel to the same program on every other rank, and shares nothing with its
neighbours. It numbers its own calls, and uses the two sides of an inbox in turn. Two are enough,
since a rank cannot finish a call until all the others have begun it:

    rank 0  | send 1 | merge 1 | send 2 | waits . . . . . . . . | merge 2 | send 3 |
    rank 1  | send 1 | is slow . . . . . . . | merge 1 | send 2 | merge 2 | send 3 |

A program is one warp, so its threads read the same clock and leave a wait together.
"""

import dataclasses
import time
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import cuda

from pagedkv.attention.kernels.merge import add_part, finish, no_parts
from pagedkv.attention.kernels.results import store_result
from pagedkv.attention.kernels.softmax import LOG2_E, MINUS_INF, State
from pagedkv.attention.kernels.views import Results
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

MAX_CHANNELS = tl.constexpr(512)  # all are resident at once on 64 SMs, whatever their registers
ROW_BITS = tl.constexpr(21)  # a flag holds a call's number, and below it the batch size


class Slot(NamedTuple):
    """What an inbox holds for one side and one sender."""

    flags: Any  # int64 [MAX_CHANNELS]
    out: Any  # float32 [max_pairs, dims]
    lse: Any  # float32 [max_pairs]


@dataclasses.dataclass(frozen=True, eq=False)
class Shape:
    """What the kernel is compiled for, made once for each. A pair is a row and a head."""

    num_ranks: tl.constexpr
    ranks: tl.constexpr  # `num_ranks`, padded to a power of two
    num_heads: tl.constexpr
    v_head_dim: tl.constexpr
    dims: tl.constexpr  # `v_head_dim`, likewise
    pairs: tl.constexpr  # in a tile
    max_pairs: tl.constexpr
    slot_size: tl.constexpr  # in float32 elements


@triton.jit(
    do_not_specialize=["rank", "batch_size", "timeout_ms"],
    do_not_specialize_on_alignment=["part_lse"],
)
def exchange_kernel(
    part_out: tl.tensor,
    part_lse: tl.tensor,
    results: Results,
    inboxes: tl.tuple,
    own_inbox: tl.tensor,
    counters: tl.tensor,
    rank: tl.tensor,
    batch_size: tl.tensor,
    timeout_ms: tl.tensor,
    S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A channel's counter is its number of calls so far, or -1 - r once it has lost rank r."""
    channel, num_pairs = tl.program_id(0), batch_size * S.num_heads
    start, step = channel * S.pairs, tl.num_programs(0) * S.pairs
    release_successor(PDL)
    wait_for_predecessor(PDL)
    count = tl.load(counters + channel)
    own_tile = _load_tile(part_out, part_lse, start, num_pairs, S)  # early, to hide its latency
    side = (count & 1) * S.num_ranks

    # A channel that has given up stays silent: it could overwrite what a slow rank has yet to read.
    if count >= 0:
        tile = own_tile
        for first in range(start, num_pairs, step):
            _send(tile, inboxes, side, rank, first, num_pairs, S)
            tile = _load_tile(part_out, part_lse, first + step, num_pairs, S)
        flag = ((count + 1) << ROW_BITS) + batch_size
        _raise_flags(inboxes, side + rank, flag, S)
        missing = _await_flags(own_inbox, side, flag, timeout_ms, S)
        count = tl.where(missing < 0, count + 1, -1 - missing)
        tl.store(counters + channel, count)

    for first in range(start, num_pairs, step):
        _merge(results, own_tile, own_inbox, side, rank, first, num_pairs, count < 0, S)
        own_tile = _load_tile(part_out, part_lse, first + step, num_pairs, S)


@triton.jit
def _slot(inbox: tl.tensor, index: tl.tensor, S: tl.constexpr) -> Slot:
    start = inbox + index * S.slot_size
    out = start + 2 * MAX_CHANNELS
    return Slot(start.to(tl.pointer_type(tl.int64)), out, out + S.max_pairs * S.dims)


@triton.jit
def _is_remote(other: tl.constexpr, rank: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """For each pair, since Triton's interpreter broadcasts a scalar comparison as an integer."""
    return tl.full([S.pairs], rank, tl.int32) != other


@triton.jit
def _load_tile(
    out: tl.tensor, lse: tl.tensor, first: tl.tensor, num_pairs: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pairs, dims = first + tl.arange(0, S.pairs), tl.arange(0, S.dims)[None, :]
    valid = pairs < num_pairs
    mask = valid[:, None] & (dims < S.v_head_dim)
    tile = tl.load(out + pairs[:, None] * S.v_head_dim + dims, mask=mask, other=0.0)
    return tile, tl.load(lse + pairs, mask=valid, other=MINUS_INF)


@triton.jit
def _send(
    tile: tl.tuple,
    inboxes: tl.tuple,
    side: tl.tensor,
    rank: tl.tensor,
    first: tl.tensor,
    num_pairs: tl.tensor,
    S: tl.constexpr,
) -> None:
    pairs, dims = first + tl.arange(0, S.pairs), tl.arange(0, S.dims)[None, :]
    for receiver in tl.static_range(S.num_ranks):
        slot = _slot(inboxes[receiver], side + rank, S)
        valid = (pairs < num_pairs) & _is_remote(receiver, rank, S)
        tl.store(slot.out + pairs[:, None] * S.dims + dims, tile[0], mask=valid[:, None])
        tl.store(slot.lse + pairs, tile[1], mask=valid)


@triton.jit
def _raise_flags(inboxes: tl.tuple, index: tl.tensor, flag: tl.tensor, S: tl.constexpr) -> None:
    """For all receivers in one instruction, since each release waits for the stores before it."""
    receivers = tl.arange(0, S.ranks)
    inbox = inboxes[0] + tl.zeros_like(receivers)
    for receiver in tl.static_range(1, S.num_ranks):
        inbox = tl.where(receivers == receiver, inboxes[receiver], inbox)
    flags = _slot(inbox, index, S).flags + tl.program_id(0)
    tl.debug_barrier()  # a release covers other threads' stores only across a barrier
    tl.atomic_xchg(flags, flag, mask=receivers < S.num_ranks, sem="release", scope="sys")


@triton.jit
def _await_flags(
    own_inbox: tl.tensor, side: tl.tensor, flag: tl.tensor, timeout_ms: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Give -1 once every sender's flag is `flag`; or, when the time is up, a late sender."""
    senders = tl.minimum(tl.arange(0, S.ranks), S.num_ranks - 1)
    flags = _slot(own_inbox, side + senders, S).flags + tl.program_id(0)
    deadline = _nanoseconds() + tl.cast(timeout_ms, tl.int64) * 1_000_000
    missing, in_time = tl.zeros([], tl.int32), tl.full([], True, tl.int1)
    while (missing >= 0) & in_time:
        in_time = _nanoseconds() < deadline  # first, so that the last look follows the deadline
        seen = tl.atomic_add(flags, 0, sem="acquire", scope="sys")
        missing = tl.max(tl.where(seen == flag, -1, senders))
    tl.debug_barrier()
    return missing


@triton.jit
def _merge(
    results: Results,
    own_tile: tl.tuple,
    own_inbox: tl.tensor,
    side: tl.tensor,
    rank: tl.tensor,
    first: tl.tensor,
    num_pairs: tl.tensor,
    failed: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Every rank adds the same numbers in the same order, and so gets the same bits."""
    pairs, dims = first + tl.arange(0, S.pairs), tl.arange(0, S.dims)[None, :]
    valid = pairs < num_pairs
    state = no_parts(S.pairs, S.dims)
    for sender in tl.static_range(S.num_ranks):
        slot = _slot(own_inbox, side + sender, S)
        sent = valid & _is_remote(sender, rank, S)
        out = tl.load(slot.out + pairs[:, None] * S.dims + dims, sent[:, None], other=own_tile[0])
        lse = tl.load(slot.lse + pairs, sent, other=own_tile[1]) * LOG2_E
        state = add_part(state, out, lse)
    result = finish(State(state.acc, state.largest, tl.where(failed, float("nan"), state.total)))
    where = (0, pairs // S.num_heads, pairs % S.num_heads)
    store_result(results, where, valid, result, S)


if triton.knobs.runtime.interpret:

    def _nanoseconds() -> tl.tensor:
        return tl.full([], time.monotonic_ns(), tl.int64)

else:

    @triton.jit
    def _nanoseconds() -> tl.tensor:
        return cuda.globaltimer()

"""How workers share a batch: its tiles are laid end to end, and each takes an equal run.

    tiles     |  row 0  | row 2 |              row 3              |
    workers   |      0      |      1      |      2      |    3    |

Every program works this out from the lengths, so there is no schedule to make or keep. A row's
tiles start at its first visible key wherever the runs are cut, so the batch never moves a draw.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

CHUNK = tl.constexpr(256)  # rows


class Lengths(NamedTuple):
    """What decides which keys of each row are sampled."""

    seq_lens: Any
    batch_size: Any
    capacity: Any
    window: Any  # the capacity, if there is none
    min_length: Any


class Span(NamedTuple):
    """The keys that a row sees."""

    first: Any
    end: Any
    num_tiles: Any  # 0 unless it is sampled
    is_sampled: Any


@triton.jit
def span_of(lengths: Lengths, rows: tl.tensor, KEYS: tl.constexpr) -> Span:
    seq_len = tl.load(lengths.seq_lens + rows, mask=rows < lengths.batch_size, other=0)
    # Whatever the length says, nothing is written outside the workspace.
    end = tl.minimum(tl.maximum(seq_len, 0), lengths.capacity).to(tl.int32)
    num_keys = tl.minimum(end, lengths.window)
    is_sampled = num_keys >= lengths.min_length
    return Span(end - num_keys, end, tl.where(is_sampled, tl.cdiv(num_keys, KEYS), 0), is_sampled)


@triton.jit
def tiles_before(lengths: Lengths, row: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    counts = tl.zeros([CHUNK], tl.int32)
    for first in range(0, row, CHUNK):
        rows = first + tl.arange(0, CHUNK)
        counts += tl.where(rows < row, span_of(lengths, rows, KEYS).num_tiles, 0)
    return tl.sum(counts)


@triton.jit
def run_of(
    lengths: Lengths, worker: tl.tensor, num_workers: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row in which a worker starts, its first tile there, and how many tiles it has."""
    total = tiles_before(lengths, lengths.batch_size, KEYS)
    share = tl.cdiv(total, num_workers)
    low = worker * share
    row, row_low, passed = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, lengths.batch_size, CHUNK):
        counts = span_of(lengths, first + tl.arange(0, CHUNK), KEYS).num_tiles
        is_before = passed + tl.cumsum(counts) <= low
        row += tl.sum(is_before.to(tl.int32))
        row_low += tl.sum(tl.where(is_before, counts, 0))
        passed += tl.sum(counts)
    return row, low - row_low, tl.minimum(share, total - low)

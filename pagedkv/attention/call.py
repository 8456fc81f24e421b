"""A checked attention call, as the public operators hand it to a back end."""

import math
from typing import NamedTuple

from torch import Tensor

Scale = float | Tensor | None


class Call(NamedTuple):
    """One of three forms, which differ in how queries are assigned to rows of keys.

    | Form    | q, out                       | seq_lens | query_starts |
    | ------- | ---------------------------- | -------- | ------------ |
    | decode  | [batch, heads, dim]          | [batch]  | None         |
    | prefill | [tokens, heads, dim]         | [batch]  | [batch + 1]  |
    | dense   | [batch, queries, heads, dim] | None     | None         |

    Any tensor may be a strided view, but the integer ones are contiguous in their last axis.
    """

    q: Tensor
    k_cache: Tensor  # [blocks, block_size, kv_heads, dim]
    v_cache: Tensor
    block_tables: Tensor | None  # None: row i is block i
    seq_lens: Tensor | None
    query_starts: Tensor | None
    out: Tensor
    lse: Tensor | None  # float32, natural log, of shape q.shape[:-1]
    scale: float
    causal: bool = True
    query_offset: int | None = None  # the first query's position; None ends on the last key
    window: int | None = None  # the query at position p sees no key before p + 1 - window
    lookahead: int | None = None  # when not causal, it sees no key after p + lookahead
    soft_cap: float | None = None
    k_scale: Scale = None
    v_scale: Scale = None
    max_query_len: int | None = None  # a hint, which may cost speed but never changes a result
    sinks: Tensor | None = None  # [heads]: the logit of one more key, whose value is zero
    alibi_slopes: Tensor | None = None  # [batch, heads], perhaps expanded
    batch_invariant: bool = False  # each query's keys are summed in one order, in every form

    @property
    def batch_size(self) -> int:
        return (self.q if self.seq_lens is None else self.seq_lens).shape[0]

    @property
    def capacity(self) -> int:
        """The most keys that a row can have."""
        width = 1 if self.block_tables is None else self.block_tables.shape[1]
        return width * self.k_cache.shape[1]

    @property
    def value_scale(self) -> Scale:
        """Values that lie in the keys were stored with the keys' scale."""
        inherits = self.v_scale is None and self.k_scale is not None
        in_keys = inherits and values_in_keys(self.k_cache, self.v_cache)
        return self.k_scale if in_keys else self.v_scale

    @property
    def reach(self) -> int | None:
        """How far past its own position a query sees; None if to the last key."""
        return 0 if self.causal else self.lookahead

    def see_no_keys(self) -> None:
        """Give every query the result of attending to nothing."""
        self.out.zero_()
        if self.lse is not None:
            self.lse[...] = -math.inf if self.sinks is None else self.sinks


class Cascades(NamedTuple):
    """The device buffers that say which rows attend to which shared keys together."""

    segments: Tensor  # [segments, record]: keys of a row that another row has too
    cascade_of: (
        Tensor  # [segments]: the cascade that serves it, which is named by its first segment
    )
    first_slots: Tensor  # [segments]: where its partial results go
    wholes: Tensor  # [names, record]: each cascade as one item
    members: Tensor  # [names, cascade size]: its segments
    num_parts: Tensor  # [names]: into which it is split
    items: Tensor  # [workers + names, record]: the key ranges that each worker attends to
    row_parts: Tensor  # [rows, record]: the slots of each row that is in a cascade
    partial_out: Tensor  # [slots, heads, v_dim]
    partial_lse: Tensor  # [slots, heads], base 2


class Workspace(NamedTuple):
    """The device buffers of a split-KV call."""

    items: Tensor  # [workers + batch, ITEM_SIZE]: the key ranges that each worker attends to
    merges: Tensor  # [workers, MERGE_SIZE]: the rows whose parts must be merged
    partial_out: Tensor  # [slots, queries * heads, v_dim]
    partial_lse: Tensor  # [slots, queries * heads], base 2
    cascades: Cascades | None = None  # if given, `items` leave out the keys that these cover

    @property
    def splits_rows(self) -> bool:
        """If not, each worker has one whole row, and nothing is left to merge."""
        return len(self.partial_out) > 1

    @property
    def buffers(self) -> list[Tensor]:
        return [*self[:4], *(self.cascades or ())]

    @staticmethod
    def of(buffers: list[Tensor]) -> "Workspace":
        items, merges, partial_out, partial_lse, *rest = buffers
        return Workspace(items, merges, partial_out, partial_lse, Cascades(*rest) if rest else None)


class Schedule(NamedTuple):
    """Where and how a plan schedules batches of up to some size."""

    max_batch_size: int
    workspace: Workspace
    row_cost: int
    min_keys: int


class Splitting(NamedTuple):
    """How a decode call's keys are to be split."""

    num_splits: int | None = None
    batch_invariant: bool = False  # split each row by its own length alone
    max_seq_len: int | None = None  # a hint
    planned: Workspace | None = None  # holds this batch's schedule already


class Sampling(NamedTuple):
    """The checked arguments that a sampled call has beyond those of a decode `Call`."""

    method: str
    num_samples: int
    seeds: Tensor  # [batch]
    layer: int
    min_length: int  # the output of a row that sees fewer keys is left as it is


class Write(NamedTuple):
    """A checked call of `write_kv`."""

    k: Tensor  # [tokens, kv_heads, dim]
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    k_scale: Scale
    v_scale: Scale


class Rotary(NamedTuple):
    """How new queries and keys are rotated."""

    cos: Tensor  # [positions, rotary_dim / 2], contiguous
    sin: Tensor
    interleaved: bool  # whether pairs are neighbours, or lie rotary_dim / 2 apart
    query_step: int  # with no mask it is 0: all queries take the first new key's position


class Pages(NamedTuple):
    """Packed keys and values, copied into a paged cache."""

    k_cache: Tensor
    v_cache: Tensor
    block_tables: Tensor
    seq_lens: Tensor


def values_in_keys(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Whether V is the leading part of K, as in MLA."""
    return (
        v_cache.data_ptr() == k_cache.data_ptr()
        and v_cache.stride() == k_cache.stride()
        and v_cache.shape[-1] <= k_cache.shape[-1]
    )

"""What the scheduler hands to a runner, and what it reports when the tokens come back."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, repeat
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pagedkv.cache.checks import as_integer

if TYPE_CHECKING:
    from pagedkv.scheduler.request import Epoch

PENDING_TOKEN = -1
"""Stands in `Step.token_ids` for the token that an uncommitted step samples for the same row."""
NO_TOKEN = -2
"""The `token_id` of the only `Update` that a sample with `max_tokens=0` gets."""


class Admission(NamedTuple):
    """A sequence takes over a row, for the first time or after a preemption.

    It holds all that is needed to rebuild the row, and the same step runs its first chunk.
    """

    row: int
    request_id: Hashable
    sample: int
    """Which of the request's `n` samples this is."""
    token_ids: Sequence[int]
    """The prompt, then the output committed so far. A read-only buffer, which NumPy can wrap."""
    num_prompt_tokens: int
    num_cached_tokens: int
    """The leading tokens whose K and V are in the cache already."""
    block_table: tuple[int, ...]
    """Of the first group. Later entries arrive in `Step.new_blocks`.

    It covers all of `token_ids`, unless a group has a window: then at least the first chunk.
    """


class NewBlock(NamedTuple):
    """The block table of `row` grows: `table[row][column] = block`."""

    row: int
    column: int
    block: int


class GroupBlock(NamedTuple):
    """An entry of a table other than the first: `tables[group][row][column] = block`."""

    group: int
    row: int
    column: int
    block: int


class Snapshot(NamedTuple):
    """The recurrent state of `row`, and the blocks that hold a copy of it."""

    row: int
    blocks: tuple[int, ...]


class Update(NamedTuple):
    """One token that a request gained, or the end of a sample that asked for none."""

    request_id: Hashable
    sample: int
    """Which of the request's `n` samples gained it."""
    token_id: int
    finish_reason: Literal["stop", "length"] | None
    """Why this sample ends with this token, if it does."""
    entry: int
    """Where the token stood among those given to `commit`: its logprobs are in that place."""


class Updates(Sequence[Update]):
    """A read-only list that makes each `Update` when it is asked for.

    Thousands of them alive at once would set off the garbage collector several times a step, and
    grow old enough to bring on collections of the whole heap.
    """

    def __init__(self) -> None:
        self._fields: list[Any] = []  # of one update after another

    def __len__(self) -> int:
        return len(self._fields) // len(Update._fields)

    def __iter__(self) -> Iterator[Update]:
        return map(Update, *repeat(iter(self._fields), len(Update._fields)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        start = range(len(self))[index] * len(Update._fields)
        return Update._make(self._fields[start : start + len(Update._fields)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Updates | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


@dataclass(frozen=True, eq=False)
class Step:
    """One forward pass: a batch of entries, each a run of consecutive tokens of one sequence.

    Entries are sorted into three groups::

        | decodes: one token each | last chunks of prompts | other chunks |
        0                    num_decodes              num_samples     len(rows)
        |<------- each samples from its last token ------->|

    A runner runs steps in the order they were scheduled. It makes `copies`, computes the
    entries, and gives `num_samples` tokens to `Scheduler.commit`. One that keeps its rows on the
    device needs only the fields. The properties spell the batch out, and cost nothing until read.
    """

    rows: tuple[int, ...]
    """Per entry: a number below `max_num_seqs` that the sequence keeps while it runs."""
    start_positions: tuple[int, ...]
    """Per entry: the position of its first token."""
    query_lens: tuple[int, ...]
    """Per entry: how many tokens it computes."""
    num_tokens: int
    num_decodes: int
    num_samples: int
    admissions: tuple[Admission, ...]
    new_blocks: tuple[NewBlock, ...]
    """Never names a row that this step admits."""
    copies: tuple[tuple[int, int], ...]
    """(source, destination) blocks, for `KVCache.copy_blocks` before the forward pass."""
    block_size: int
    num_shared_blocks: int
    """At least this many entries of the running sequences' tables repeat another's block."""
    _epochs: tuple[Epoch, ...] = field(repr=False)
    _sampling_earlier: tuple[tuple[Epoch, ...], ...] = field(repr=False)
    """The sampling entries of each step that was in flight when this one was scheduled."""
    group_blocks: tuple[GroupBlock, ...] = ()
    """The new entries of the other groups' tables, those of admitted rows included."""
    loads: tuple[Snapshot, ...] = ()
    """States to restore before the forward pass. Any other admitted row starts from zeros."""
    saves: tuple[Snapshot, ...] = ()
    """States to save after the forward pass."""
    num_lookahead: int = 0
    """If not 0, all entries decode, and each has up to so many guessed tokens after its own."""
    has_bounds: bool = False
    """Whether this step or one in flight looks ahead.

    The decodes' `start_positions` then count every guess in flight as right. The runner knows the
    true ones, which may be lower, and cannot use the properties that follow from them.
    """

    @cached_property
    def request_ids(self) -> tuple[Hashable, ...]:
        """Per entry: its request. One with `n > 1` can appear several times."""
        return tuple(epoch.sequence.request.id for epoch in self._epochs)

    @cached_property
    def samples(self) -> tuple[int, ...]:
        """Per entry: which of its request's `n` samples it is."""
        return tuple(epoch.sequence.sample for epoch in self._epochs)

    @cached_property
    def seq_lens(self) -> tuple[int, ...]:
        """Per entry: how many keys it attends to, the new ones included."""
        pairs = zip(self.start_positions, self.query_lens, strict=True)
        return tuple(start + count for start, count in pairs)

    @cached_property
    def block_tables(self) -> tuple[tuple[int, ...], ...]:
        """Per entry: the blocks that hold those keys in the first group. Not padded."""
        return self.group_tables(0)

    @cached_property
    def query_starts(self) -> tuple[int, ...]:
        """Where each entry's tokens begin in the flat batch, and then `num_tokens`."""
        return tuple(accumulate(self.query_lens, initial=0))

    @cached_property
    def sample_indices(self) -> tuple[int, ...]:
        """Per sampling entry: where its last token is in the flat batch."""
        return tuple(end - 1 for end in self.query_starts[1 : self.num_samples + 1])

    @cached_property
    def token_ids(self) -> tuple[int, ...]:
        """Per token: its id, or `PENDING_TOKEN` for a guess or a token that was in flight."""
        pending = set(chain.from_iterable(self._sampling_earlier))
        tokens: list[int] = []
        for epoch, span in zip(self._epochs, self._spans, strict=True):
            count = 0 if epoch in pending else 1 if self.num_lookahead else len(span)
            tokens += epoch.sequence.tokens(span.start, span.start + count)
            tokens += repeat(PENDING_TOKEN, len(span) - count)
        return tuple(tokens)

    @cached_property
    def positions(self) -> tuple[int, ...]:
        """Per token: its position in its sequence."""
        return tuple(position for span in self._spans for position in span)

    @cached_property
    def slots(self) -> tuple[int, ...]:
        """Per token: where its K and V go in the first group."""
        return self.group_slots(0)

    def group_tables(self, group: int) -> tuple[tuple[int, ...], ...]:
        """`block_tables` for any group. An entry behind a window may be anything."""
        group = self._checked(group)
        return tuple(
            tuple(epoch.blocks[group][: -(-length // self.block_size)])
            for epoch, length in zip(self._epochs, self.seq_lens, strict=True)
        )

    def group_slots(self, group: int) -> tuple[int, ...]:
        """`slots` for any group."""
        size, group = self.block_size, self._checked(group)
        return tuple(
            epoch.blocks[group][position // size] * size + position % size
            for epoch, span in zip(self._epochs, self._spans, strict=True)
            for position in span
        )

    def _checked(self, group: int) -> int:
        return as_integer("group", group, high=len(self._epochs[0].blocks) - 1)

    @cached_property
    def _spans(self) -> tuple[range, ...]:
        return tuple(map(range, self.start_positions, self.seq_lens))

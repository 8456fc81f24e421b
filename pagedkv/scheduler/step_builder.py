"""A step in the making, and how its token budget is shared."""

from collections.abc import Callable, Iterable
from typing import cast

from pagedkv.scheduler.request import Epoch
from pagedkv.scheduler.rows import Rows
from pagedkv.scheduler.step import Admission, GroupBlock, NewBlock, Snapshot, Step

MANY_DECODES = 32
"""So many gain from short steps even if nobody streams them: each step is a free token for all."""


class StepBuilder:
    """Collects one step's decodes, then its chunks in order of rank."""

    def __init__(self, rows: Rows, max_num_tokens: int, max_beside_streams: int) -> None:
        self.admissions: list[Admission] = []
        self.new_blocks: list[NewBlock] = []
        self.group_blocks: list[GroupBlock] = []
        self.loads: list[Snapshot] = []
        self.saves: list[Snapshot] = []
        self.copies: list[tuple[int, int]] = []
        self._max_num_tokens = max_num_tokens
        self._max_beside_streams = max_beside_streams
        self._rows = rows
        self._entries: list[int] = []  # their rows
        self._start_positions: list[int] = []
        self._chunks: dict[Epoch, int] = {}
        self._num_chunk_tokens = 0
        self._held_back: list[Epoch] = []
        self._num_lookahead = 0
        self._decode_lens: tuple[int, ...] = ()  # with their guesses

    @property
    def num_tokens_left(self) -> int:
        return self._max_num_tokens - len(self._entries) - self._num_chunk_tokens

    def has_room_for(self, priority: int) -> bool:
        """Whether a sequence of `priority` would get a chunk, after more urgent ones had theirs."""
        if self._held_back and self._held_back[0].sequence.request.priority < priority:
            self._top_up()
        return self.num_tokens_left > 0

    def add_entry(self, row: int, num_tokens: int = 1) -> None:
        """Append an entry, by default a decode, and move the scheduled cursor past it."""
        position = self._rows.num_scheduled[row]
        self._entries.append(row)
        self._start_positions.append(position)
        self._rows.num_scheduled[row] = position + num_tokens

    def end_decodes(self) -> None:
        """Choose the budget, now that it is known who would wait for a long step."""
        rows, are_streamed = self._entries, self._rows.are_streamed
        if len(rows) >= MANY_DECODES or any(map(are_streamed.__getitem__, rows)):
            self._max_num_tokens = self._max_beside_streams

    def add_chunk(self, epoch: Epoch) -> None:
        """Let `epoch` catch up.

        One that needs several steps anyway takes only half of what is left, so that it does not
        hold up those behind it. It gets whatever they leave.
        """
        if self._rows.num_behind(epoch) > self._max_num_tokens - len(self._entries):
            self._grant(epoch, (self.num_tokens_left + 1) // 2)
            self._held_back.append(epoch)
        else:
            self._grant(epoch, self.num_tokens_left)

    def look_ahead(self, most: int, make_room: Callable[[int, int], int]) -> None:
        """Lengthen the decodes of a step that has nothing else, by up to `most` tokens each.

        `make_room(row, count)` says for how many of `count` more tokens the row has slots.
        """
        if self._chunks or not self._entries:
            return
        share = min(most, self.num_tokens_left // len(self._entries))
        counts = [make_room(row, share) for row in self._entries]
        for row, count in zip(self._entries, counts, strict=True):
            self._rows.num_scheduled[row] += count
        if any(counts):
            self._num_lookahead, self._num_chunk_tokens = most, sum(counts)
            self._decode_lens = tuple(1 + count for count in counts)

    def chunk_ends(self) -> list[tuple[Epoch, int]]:
        """Share out what is left of the budget, and say where each chunk then ends."""
        self._top_up()
        starts = self._rows.num_scheduled
        return [(epoch, starts[epoch.row] + count) for epoch, count in self._chunks.items()]

    def finish(
        self, block_size: int, num_shared_blocks: int, in_flight: Iterable[Step], has_bounds: bool
    ) -> Step | None:
        """Put the chunks after the decodes, and freeze the step.

        `has_bounds` says that a step in flight looks ahead.
        """
        self._top_up()
        num_tokens = self._max_num_tokens - self.num_tokens_left
        if not num_tokens:
            return None
        last_chunks: list[tuple[Epoch, int]] = []
        other_chunks: list[tuple[Epoch, int]] = []
        for epoch, count in self._chunks.items():
            if count < self._rows.num_behind(epoch) or not epoch.sequence.request.wants_output:
                other_chunks.append((epoch, count))
            elif count > 1:
                last_chunks.append((epoch, count))
            else:
                self.add_entry(epoch.row)
        num_decodes = len(self._entries)
        chunks = last_chunks + other_chunks
        for epoch, count in chunks:
            self.add_entry(epoch.row, count)
        epochs = cast(list[Epoch], self._rows.epochs)
        return Step(
            rows=tuple(self._entries),
            start_positions=tuple(self._start_positions),
            query_lens=self._decode_lens
            or (1,) * num_decodes + tuple(count for _, count in chunks),
            num_tokens=num_tokens,
            num_decodes=num_decodes,
            num_samples=num_decodes + len(last_chunks),
            admissions=tuple(self.admissions),
            new_blocks=tuple(self.new_blocks),
            copies=tuple(self.copies),
            block_size=block_size,
            num_shared_blocks=num_shared_blocks,
            _epochs=tuple(map(epochs.__getitem__, self._entries)),
            _sampling_earlier=tuple(step._epochs[: step.num_samples] for step in in_flight),
            group_blocks=tuple(self.group_blocks),
            loads=tuple(self.loads),
            saves=tuple(self.saves),
            num_lookahead=self._num_lookahead,
            has_bounds=has_bounds or self._num_lookahead > 0,
        )

    def _grant(self, epoch: Epoch, limit: int) -> None:
        granted = self._chunks.get(epoch, 0)
        count = min(limit, self._rows.num_ready(epoch) - granted)
        self._chunks[epoch] = granted + count
        self._num_chunk_tokens += count

    def _top_up(self) -> None:
        for epoch in self._held_back:
            self._grant(epoch, self.num_tokens_left)
        self._held_back.clear()

"""Moves sequences between the queue and the rows, and gives them their blocks."""

import bisect
from collections.abc import Iterable

from pagedkv.cache import BlockTableManager
from pagedkv.cache.prefix import Prefix
from pagedkv.scheduler.request import Epoch, Sequence
from pagedkv.scheduler.rows import Rows
from pagedkv.scheduler.sharing import HeldPrompts, Leaders, next_work
from pagedkv.scheduler.step import Admission, NewBlock
from pagedkv.scheduler.step_builder import StepBuilder
from pagedkv.scheduler.waiting import WaitingQueue

HEADROOM = 0.01
"""The share of the pool that admission leaves free, so that a newcomer is not preempted at once."""


class Batcher:
    """Everything that can be rebuilt from the requests alone: the queue, the rows, the blocks.

    A sequence gets blocks for all its tokens when it is admitted, and after that one block at a
    time. So chunks never run out of memory, and most decodes never call the block tables.
    """

    def __init__(self, tables: BlockTableManager, num_rows: int) -> None:
        self.rows = Rows(num_rows)
        self.running: list[int] = []  # rows, by rank
        self.waiting = WaitingQueue()
        self.num_preemptions = 0
        self._tables = tables
        self._num_table_entries = 0  # of all running sequences
        self._leaders = Leaders()
        self._held_prompts = HeldPrompts(tables)
        # A sequence that did not fit. Looking a long prompt up is slow, so it is not tried again
        # until blocks return or a prompt is cached.
        self._blocked: Sequence | None = None

    @property
    def num_shared_blocks(self) -> int:
        num_in_use = self._tables.num_blocks - self._tables.num_free_blocks
        return max(0, self._num_table_entries - num_in_use)

    def fill(self, builder: StepBuilder) -> None:
        """Give a token to each sequence that has caught up, and the rest to those that have not."""
        behind = []
        positions, limits = self.rows.num_scheduled, self.rows.position_limits
        for row in self.running:  # preemption shortens the list, but only beyond `row`
            if positions[row] < limits[row]:
                builder.add_entry(row)
                continue
            epoch = self._epoch(row)
            if positions[row] < epoch.num_admitted:
                behind.append(epoch)
            elif positions[row] < epoch.num_to_compute and (
                positions[row] < epoch.num_reserved or self._grow(epoch, builder)
            ):
                limits[row] = min(epoch.num_reserved, epoch.num_to_compute)
                builder.add_entry(row)
        for epoch in behind:
            priority = epoch.sequence.request.priority
            self._admit_while_room(builder, more_urgent_than=priority)
            if builder.has_room_for(priority):
                builder.add_chunk(epoch)
        self._admit_while_room(builder, more_urgent_than=float("inf"))

    def commit(self, epoch: Epoch, end: int) -> None:
        """Note that the K and V of the first `end` tokens are written."""
        start = epoch.num_committed
        self._tables.commit(epoch, epoch.sequence.tokens(start, end), start=start)
        epoch.num_committed = end
        if end <= epoch.num_admitted:
            self._requeue(self._leaders.advance(epoch))
        if end == epoch.num_admitted:
            self._held_prompts.hold(epoch)
            self._blocked = None

    def remove(self, sequence: Sequence) -> None:
        """Take out a sequence that has finished."""
        if sequence.epoch is None:
            self._note_started(sequence)
            self.waiting.note_finished()
        else:
            self._vacate(sequence.epoch)

    def _epoch(self, row: int) -> Epoch:
        epoch = self.rows.epochs[row]
        assert epoch is not None
        return epoch

    def _rank(self, row: int) -> tuple[int, int]:
        return self._epoch(row).sequence.rank

    def _grow(self, epoch: Epoch, builder: StepBuilder) -> bool:
        """Add a block, preempting lower ranks if need be. Without one, `epoch` sits a step out."""
        tables = self._tables
        while not tables.num_free_blocks:
            if self._held_prompts.release_one():
                continue
            victim = self._epoch(self.running[-1])
            if victim is epoch or self.rows.is_fully_scheduled(victim):
                return False  # in the second case, the victim's last token is in flight
            self._vacate(victim)
            self.waiting.push(victim.sequence)
            self.num_preemptions += 1
        column = tables.extend(epoch, tables.block_size).first_changed
        (block,) = tables.block_table(epoch, start=column)
        epoch.blocks.append(block)
        self._num_table_entries += 1
        epoch.num_reserved += tables.block_size
        builder.new_blocks.append(NewBlock(epoch.row, column, block))
        return True

    def _admit_while_room(self, builder: StepBuilder, more_urgent_than: float) -> None:
        """Admit in order of rank. Nobody passes a sequence that does not fit, or it could starve.

        A row is kept for each follower, which also bounds the work done here.
        """
        while len(self.rows.free) > self._leaders.num_followers:
            sequence = self.waiting.first()
            if sequence is None or sequence.request.priority >= more_urgent_than:
                return
            if sequence is self._blocked or not builder.has_room_for(sequence.request.priority):
                return
            if self._place(sequence, builder):
                self.waiting.pop()
            elif self.running:
                self._blocked = sequence
            elif not self._held_prompts.release_one():
                return

    def _place(self, sequence: Sequence, builder: StepBuilder) -> bool:
        """Admit `sequence`, or set it aside behind a leader. False if it does not fit."""
        tables, request = self._tables, sequence.request
        if sequence.may_reuse and not sequence.output and request in self._held_prompts:
            if not self._fits(1):  # for its last token: a new block, or a copy of a shared one
                return False
            epoch = self._new_epoch(sequence)
            tables.fork(request, epoch)
            self._admit(epoch, None, builder)
            return True

        prefix = sequence.prefix()
        shareable = prefix if tables.prefix_caching else None
        num_needed = -(-sequence.length // tables.block_size)
        if sequence.may_reuse:
            lookup = tables.lookup(prefix)
            num_needed = lookup.num_blocks_needed
            if self._follows(sequence, shareable, lookup.num_cached_tokens):
                return True
        if not self._fits(num_needed):
            return False
        epoch = self._new_epoch(sequence)
        tables.add(epoch, prefix if sequence.may_reuse else prefix.head(0))
        self._admit(epoch, shareable, builder)
        return True

    def _follows(self, sequence: Sequence, prefix: Prefix | None, num_cached: int) -> bool:
        can_hit_more = num_cached + self._tables.block_size < sequence.length
        work = next_work(sequence, prefix if can_hit_more else None, num_cached)
        return self._leaders.follow(sequence, prefix, work)

    def _fits(self, num_blocks: int) -> bool:
        headroom = int(HEADROOM * self._tables.num_blocks) if self.running else 0
        return num_blocks + headroom <= self._tables.num_free_blocks

    def _new_epoch(self, sequence: Sequence) -> Epoch:
        size = self._tables.block_size
        return Epoch(
            sequence,
            row=self.rows.free.pop(),
            num_admitted=sequence.length,
            num_to_compute=max(sequence.length, sequence.request.max_length - 1),
            num_reserved=-(-sequence.length // size) * size,
        )

    def _admit(self, epoch: Epoch, prefix: Prefix | None, builder: StepBuilder) -> None:
        """Start `epoch`, which has its cached tokens in the block tables and nothing more."""
        tables, sequence = self._tables, epoch.sequence
        num_cached = epoch.num_committed = tables.length(epoch)
        builder.copies += tables.extend(epoch, epoch.num_reserved - num_cached).copies
        epoch.blocks = tables.block_table(epoch)
        self._num_table_entries += len(epoch.blocks)
        self.rows.occupy(epoch)
        bisect.insort(self.running, epoch.row, key=self._rank)
        self._leaders.lead(epoch, prefix)
        self._note_started(sequence)
        builder.add_chunk(epoch)
        builder.admissions.append(
            Admission(
                row=epoch.row,
                request_id=sequence.request.id,
                sample=sequence.sample,
                token_ids=memoryview(sequence.all_tokens()).toreadonly(),
                num_prompt_tokens=len(sequence.request.prompt),
                num_cached_tokens=num_cached,
                block_table=tuple(epoch.blocks),
            )
        )

    def _note_started(self, sequence: Sequence) -> None:
        request = sequence.request
        request.unstarted.discard(sequence.sample)
        if not request.unstarted:
            self._held_prompts.release(request)

    def _vacate(self, epoch: Epoch) -> None:
        del self.running[bisect.bisect_left(self.running, epoch.sequence.rank, key=self._rank)]
        self.rows.vacate(epoch)
        self._tables.free(epoch)
        self._num_table_entries -= len(epoch.blocks)
        self._requeue(self._leaders.retire(epoch))
        self._blocked = None

    def _requeue(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self.waiting.push(sequence)

"""Moves sequences between the queue and the rows, and gives them their blocks."""

import bisect
from collections.abc import Iterable

from pagedkv.cache import NO_BLOCK, BlockTableManager
from pagedkv.cache.prefix import Prefix
from pagedkv.scheduler.parking import Parking, Supplier
from pagedkv.scheduler.request import Epoch, Sequence
from pagedkv.scheduler.rows import Rows
from pagedkv.scheduler.sharing import HeldPrompts, Leaders, next_work
from pagedkv.scheduler.step import Admission, GroupBlock, NewBlock, Snapshot
from pagedkv.scheduler.step_builder import StepBuilder
from pagedkv.scheduler.waiting import WaitingQueue

HEADROOM = 0.01
"""The share of the pool that admission leaves free, so that a newcomer is not preempted at once."""
CHUNK_SHARE = 0.25
"""The most of the pool that one chunk takes, where windows make it grow chunk by chunk."""


class Batcher:
    """Everything that can be rebuilt from the requests alone: the queue, the rows, the blocks.

    A sequence gets blocks for all its tokens when it is admitted, and after that one block at a
    time. So chunks never run out of memory, and most decodes never call the block tables.

    With windows, a prompt may need far fewer blocks at any one time than in all. So it gets them a
    chunk ahead, gives back those behind as its chunks are committed, and admission leaves free what
    the running prompts are still owed.
    """

    def __init__(
        self,
        tables: BlockTableManager,
        num_rows: int,
        max_chunk: int,
        waiting: WaitingQueue,
        supplier: Supplier | None,
    ) -> None:
        self.rows = Rows(num_rows)
        self.running: list[int] = []  # rows, by rank
        self.waiting = waiting
        self.num_preemptions = 0
        self._tables = tables
        self._num_table_entries = 0  # of all running sequences
        self._ahead: int | None = None  # tokens for which a prompt gets blocks at a time
        if tables.has_windows:
            num_columns = max(1, int(CHUNK_SHARE * tables.num_blocks) // tables.num_tables)
            self._ahead = min(max_chunk, num_columns * tables.block_size)
        self._peaks: dict[Epoch, int] = {}  # of those that lack blocks for some admitted tokens
        self._leaders = Leaders()
        self._held_prompts = HeldPrompts(tables)
        self._parking = Parking(tables, supplier)
        # A sequence that did not fit. Looking a long prompt up is slow, so it is not tried again
        # until blocks return or a prompt is cached.
        self._blocked: Sequence | None = None
        self._num_holds_ended = tables.num_holds_ended

    @property
    def num_shared_blocks(self) -> int:
        num_in_use = self._tables.num_blocks - self._tables.num_free_blocks
        return max(0, self._num_table_entries - num_in_use)

    def fill(self, builder: StepBuilder) -> None:
        """Give a token to each sequence that has caught up, and the rest to those that have not."""
        if (ready := self._parking.take_ready()) or self._has_hold_ended():
            self._requeue(ready)
            self._blocked = None
        behind = []
        positions, limits = self.rows.num_scheduled, self.rows.position_limits
        for row in self.running:  # preemption shortens the list, but only beyond `row`
            if positions[row] < limits[row]:
                builder.add_entry(row)
                continue
            epoch = self._epoch(row)
            if positions[row] < epoch.num_admitted:
                if epoch not in self._peaks or self._grow_for_chunk(epoch, builder):
                    behind.append(epoch)
            elif positions[row] < epoch.num_to_compute and (
                positions[row] < epoch.num_reserved or self._grow(epoch, builder)
            ):
                limits[row] = min(epoch.num_reserved, epoch.num_to_compute)
                builder.add_entry(row)
        builder.end_decodes()
        for epoch in behind:
            priority = epoch.sequence.request.priority
            self._admit_while_room(builder, more_urgent_than=priority)
            if builder.has_room_for(priority):
                builder.add_chunk(epoch)
        self._admit_while_room(builder, more_urgent_than=float("inf"))
        if self._tables.has_state:
            self._save_states(builder)

    def look_ahead(self, builder: StepBuilder, most: int) -> None:
        """Give the decodes room for guesses, from blocks that nobody else is waiting for."""
        size, num_tables = self._tables.block_size, self._tables.num_tables

        def make_room(row: int, count: int) -> int:
            epoch, position = self._epoch(row), self.rows.num_scheduled[row]
            end = min(position + count, epoch.num_to_compute)
            while epoch.num_reserved < end and self._fits(num_tables):
                self._reserve(epoch, epoch.num_reserved + size, builder)
            return min(end, epoch.num_reserved) - position

        builder.look_ahead(most, make_room)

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
        if self._tables.has_windows:  # last, since a held prompt needs the window a token earlier
            num_released = self._tables.release(epoch)
            epoch.num_held -= num_released
            self._num_table_entries -= num_released
            if num_released > self._tables.num_tables:  # more than its next blocks will take
                self._blocked = None

    def remove(self, sequence: Sequence) -> None:
        """Take out a sequence that has finished."""
        if sequence.epoch is None:
            self._note_started(sequence)
            self.waiting.note_finished()
        else:
            self._vacate(sequence.epoch)

    def _has_hold_ended(self) -> bool:
        before, self._num_holds_ended = self._num_holds_ended, self._tables.num_holds_ended
        return before != self._num_holds_ended

    def _epoch(self, row: int) -> Epoch:
        epoch = self.rows.epochs[row]
        assert epoch is not None
        return epoch

    def _rank(self, row: int) -> tuple[int, int]:
        return self._epoch(row).sequence.rank

    def _grow(self, epoch: Epoch, builder: StepBuilder) -> bool:
        """Add a block, preempting lower ranks if need be. Without one, `epoch` sits a step out."""
        while not self._reserve(epoch, epoch.num_reserved + self._tables.block_size, builder):
            if self._held_prompts.release_one():
                continue
            victim = self._epoch(self.running[-1])
            if victim is epoch or self.rows.is_fully_scheduled(victim):
                return False  # in the second case, the victim's last token is in flight
            self._vacate(victim)
            self.waiting.push(victim.sequence)
            self.num_preemptions += 1
        return True

    def _grow_for_chunk(self, epoch: Epoch, builder: StepBuilder) -> bool:
        """Take free blocks for the next chunk, and say whether there is room for a token.

        It preempts only with no chunk in flight, whose commit would give blocks back.
        """
        position = self.rows.num_scheduled[epoch.row]
        if epoch.num_committed == epoch.num_reserved and not self._grow(epoch, builder):
            return False
        self._reserve(epoch, self._reach(epoch, position), builder)
        if epoch.num_reserved >= epoch.num_admitted:
            del self._peaks[epoch]
        return position < epoch.num_reserved

    def _reach(self, epoch: Epoch, position: int) -> int:
        """The block boundary up to which `epoch` gets blocks now, for a chunk from `position`."""
        tables, size = self._tables, self._tables.block_size
        end = min(epoch.num_admitted, position + (self._ahead or epoch.num_admitted))
        num_held = -(-tables.length(epoch) // size)
        num_affordable = num_held + tables.num_free_blocks // tables.num_tables
        return size * max(num_held, min(-(-end // size), num_affordable))

    def _reserve(self, epoch: Epoch, length: int, builder: StepBuilder) -> bool:
        """Extend a running sequence from one block boundary to another, if the blocks are free."""
        changes = self._tables.reserve(epoch, length)
        if changes is None:
            return False
        epoch.num_reserved = length
        for group, blocks in enumerate(changes.blocks):
            table = epoch.blocks[group]
            for block in blocks:
                if group:
                    builder.group_blocks.append(GroupBlock(group, epoch.row, len(table), block))
                else:
                    builder.new_blocks.append(NewBlock(epoch.row, len(table), block))
                table.append(block)
            epoch.num_held += len(blocks)
            self._num_table_entries += len(blocks)
        return True

    def _save_states(self, builder: StepBuilder) -> None:
        """Take a snapshot after each chunk that was cut for one, if the pool has room."""
        for epoch, end in builder.chunk_ends():
            if epoch.snapshot_lengths[:1] == [end]:
                del epoch.snapshot_lengths[0]
                if blocks := self._tables.reserve_snapshot(epoch, end):
                    builder.saves.append(Snapshot(epoch.row, tuple(blocks)))

    def _admit_while_room(self, builder: StepBuilder, more_urgent_than: float) -> None:
        """Admit in order of rank. Nobody passes a sequence that does not fit, or it could starve.

        A row is kept for each that is set aside, which also bounds the work done here.
        """
        while len(self.rows.free) > self._leaders.num_followers + len(self._parking):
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
        """Admit `sequence`, or set it aside to wait for a longer hit. False if it does not fit."""
        tables, request = self._tables, sequence.request
        if sequence.may_reuse and not sequence.output and request in self._held_prompts:
            if not self._fits(tables.num_tables):  # for its last token: new blocks, or copies
                return False
            epoch = self._new_epoch(sequence)
            tables.fork(request, epoch)
            self._admit(epoch, None, builder)
            return True

        prefix = sequence.prefix()
        shareable = prefix if tables.prefix_caching else None
        # A lone sequence has nobody to wait for, and makes do with chunks of a block.
        ahead = self._ahead if self.running else 1
        lookup = tables.lookup(prefix, ahead=ahead)
        if prefix.max_hit != 0 and self._follows(sequence, shareable, lookup.num_cached_tokens):
            return True
        if not self._fits(lookup.num_blocks_needed):
            return False
        if self._parking.park(sequence, prefix, lookup.num_blocks_needed):
            return True
        epoch = self._new_epoch(sequence)
        tables.add(epoch, prefix if prefix.max_hit != 0 else prefix.head(0))
        self._admit(epoch, shareable, builder)
        return True

    def _follows(self, sequence: Sequence, prefix: Prefix | None, num_cached: int) -> bool:
        can_hit_more = prefix is not None and num_cached < prefix.num_findable * prefix.block_size
        work = next_work(sequence, prefix if can_hit_more else None, num_cached)
        return self._leaders.follow(sequence, prefix, work)

    def _fits(self, num_blocks: int) -> bool:
        headroom = int(HEADROOM * self._tables.num_blocks) if self.running else 0
        num_owed = sum(max(0, peak - epoch.num_held) for epoch, peak in self._peaks.items())
        num_owed += self._parking.num_owed
        return num_blocks + headroom + num_owed <= self._tables.num_free_blocks

    def _new_epoch(self, sequence: Sequence) -> Epoch:
        return Epoch(
            sequence,
            row=self.rows.free.pop(),
            num_admitted=sequence.length,
            num_to_compute=max(sequence.length, sequence.request.max_length - 1),
        )

    def _admit(self, epoch: Epoch, prefix: Prefix | None, builder: StepBuilder) -> None:
        """Start `epoch`, which has its cached tokens in the block tables and nothing more."""
        tables, sequence = self._tables, epoch.sequence
        num_cached = epoch.num_committed = tables.length(epoch)
        self._give_first_blocks(epoch, builder)
        if tables.has_state and prefix is not None:
            epoch.snapshot_lengths = [n for n in tables.snapshot_lengths(prefix) if n > num_cached]
            if num_cached:
                builder.loads.append(Snapshot(epoch.row, tuple(tables.snapshot_to_load(epoch))))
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
                block_table=tuple(epoch.blocks[0]),
            )
        )

    def _give_first_blocks(self, epoch: Epoch, builder: StepBuilder) -> None:
        tables = self._tables
        epoch.num_reserved = self._reach(epoch, epoch.num_committed)
        changes = tables.reserve(epoch, epoch.num_reserved)
        assert changes is not None
        builder.copies += changes.copies
        epoch.blocks = [tables.block_table(epoch, group=g) for g in range(tables.num_tables)]
        epoch.num_held = sum(len(blocks) - blocks.count(NO_BLOCK) for blocks in epoch.blocks)
        self._num_table_entries += epoch.num_held
        builder.group_blocks += (
            GroupBlock(group, epoch.row, column, block)
            for group in range(1, tables.num_tables)
            for column, block in enumerate(epoch.blocks[group])
            if block != NO_BLOCK
        )
        if epoch.num_reserved < epoch.num_admitted:
            self._peaks[epoch] = tables.peak_blocks(epoch.num_admitted, ahead=self._ahead)

    def _note_started(self, sequence: Sequence) -> None:
        request = sequence.request
        self._parking.leave(sequence)
        request.unstarted.discard(sequence.sample)
        if not request.unstarted:
            self._held_prompts.release(request)

    def _vacate(self, epoch: Epoch) -> None:
        del self.running[bisect.bisect_left(self.running, epoch.sequence.rank, key=self._rank)]
        self.rows.vacate(epoch)
        self._tables.free(epoch)
        self._num_table_entries -= epoch.num_held
        self._peaks.pop(epoch, None)
        self._requeue(self._leaders.retire(epoch))
        self._blocked = None

    def _requeue(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self.waiting.push(sequence)

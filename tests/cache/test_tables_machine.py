"""Random calls on the block tables, beside a memory in which each slot records what wrote it."""

import pickle
from dataclasses import dataclass, replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pagedkv.cache import NO_BLOCK, BlockTableManager, Full
from pagedkv.errors import InvalidArgumentError, OutOfBlocksError
from tests.cache.kinds import MIXES, seen

picks = st.integers(0, 11)
# Few different texts, so that hits are common.
texts = st.sampled_from([(), (0,), (1,), (0, 0), (0, 1, 0), (0, 0, 0, 0), (0, 0, 0, 0, 1, 0, 0)])
some_sequence = precondition(lambda self: self.sequences)


@dataclass
class Model:
    salt: str | None
    tokens: tuple[int, ...]
    num_committed: int
    released_at: int  # its tables have what the tokens from here on see


class TablesMachine(RuleBasedStateMachine):
    mixes = ((Full(),),)

    @initialize(
        mix=picks,
        num_blocks=st.integers(2, 12),
        block_size=st.integers(1, 4),
        prefix_caching=st.sampled_from([True, True, True, False]),
    )
    def create(self, mix, num_blocks, block_size, prefix_caching):
        groups = self.mixes[mix % len(self.mixes)]
        num_blocks *= len(groups)
        self.tables = BlockTableManager(
            num_blocks, block_size, prefix_caching=prefix_caching, groups=groups
        )
        self.groups = dict(enumerate(groups[: self.tables.num_tables]))
        self.size = block_size
        self.memory = [None] * (num_blocks * block_size)
        self.sequences = {}
        self.history = [()]

    def pick(self, number):
        return list(self.sequences.items())[number % len(self.sequences)]

    @rule(old=picks, text=texts, salt=st.sampled_from([None, None, None, "salt"]))
    def add(self, old, text, salt):
        tokens = self.history[-1 - old % len(self.history)] + text
        before, num_free = pickle.dumps(self.tables), self.tables.num_free_blocks
        lookup = self.tables.lookup(tokens, salt=salt)
        assert pickle.dumps(self.tables) == before

        seq_id = len(self.history)
        self.history.append(tokens)
        cached = self.tables.add(seq_id, tokens, salt=salt)
        assert cached == lookup.num_cached_tokens
        assert cached % self.size == 0
        assert cached == 0 or (cached < len(tokens) and self.tables.prefix_caching)
        self.sequences[seq_id] = Model(salt, tokens[:cached], cached, cached)
        fitted = self.write(seq_id, tokens[cached:])
        assert fitted == (lookup.num_blocks_needed <= num_free)
        if fitted:
            assert num_free - self.tables.num_free_blocks == lookup.num_blocks_needed

    @some_sequence
    @rule(number=picks, text=texts)
    def extend(self, number, text):
        self.write(self.pick(number)[0], text)

    def write(self, seq_id, text):
        tables, size, model = self.tables, self.size, self.sequences[seq_id]
        num_left = tables.num_free_blocks - tables.num_blocks_needed(seq_id, len(text))
        if num_left < 0:
            before = pickle.dumps(tables)
            with pytest.raises(OutOfBlocksError):
                tables.extend(seq_id, len(text))
            assert pickle.dumps(tables) == before
            return False
        old = [tables.block_table(seq_id, group=group) for group in self.groups]
        extension = tables.extend(seq_id, len(text))
        assert tables.num_free_blocks == num_left
        first = extension.first_changed
        for group in self.groups:
            changed = tables.block_table(seq_id, start=first, group=group)
            assert old[group][:first] + changed == tables.block_table(seq_id, group=group)
        for source, destination in extension.copies:
            for offset in range(size):
                self.memory[destination * size + offset] = self.memory[source * size + offset]
        span = len(model.tokens), len(model.tokens) + len(text)
        model.tokens += text
        assert extension.slots == tables.slots(seq_id, *span)
        for group in self.groups:
            for at, slot in zip(
                range(*span), tables.slots(seq_id, *span, group=group), strict=True
            ):
                self.memory[slot] = (group, model.salt, model.tokens[: at + 1])
        return True

    @some_sequence
    @rule(number=picks, held_back=st.sampled_from([0, 0, 1, 3]))
    def commit(self, number, held_back):
        seq_id, model = self.pick(number)
        start = model.num_committed
        model.num_committed = max(start, len(model.tokens) - held_back)
        if self.tables.has_state:
            self.save_state(seq_id, model, start)
        self.tables.commit(seq_id, model.tokens[start : model.num_committed], start=start)
        self.history.append(model.tokens)

    def save_state(self, seq_id, model, start):
        length = model.num_committed // self.size * self.size
        blocks = self.tables.reserve_snapshot(seq_id, length) if length > start else None
        for part, block in enumerate(blocks or ()):
            state = (f"part {part}", model.salt, model.tokens[:length])
            self.memory[block * self.size : (block + 1) * self.size] = [state] * self.size

    @precondition(lambda self: self.sequences and self.tables.has_windows)
    @rule(number=picks)
    def release(self, number):
        seq_id, model = self.pick(number)
        before = self.held(seq_id)
        assert self.tables.release(seq_id) == len(before - self.held(seq_id))
        model.released_at = max(model.released_at, model.num_committed)
        for group, kind in self.groups.items():
            first = self.first_column(kind, model.num_committed)
            assert self.tables.block_table(seq_id, group=group)[:first] == [NO_BLOCK] * first

    def first_column(self, kind, position):
        return seen(kind, position, position + 1)[0] // self.size

    def held(self, seq_id):
        tables = [self.tables.block_table(seq_id, group=group) for group in self.groups]
        return set().union(*tables, self.tables.snapshot_to_load(seq_id)) - {NO_BLOCK}

    @some_sequence
    @rule(number=picks)
    def fork(self, number):
        seq_id, model = self.pick(number)
        self.tables.fork(seq_id, len(self.history))
        self.sequences[len(self.history)] = replace(model)
        self.history.append(model.tokens)

    @some_sequence
    @rule(number=picks, count=st.integers(0, 5))
    def truncate(self, number, count):
        seq_id, model = self.pick(number)
        length = max(len(model.tokens) - count, 0)
        is_gone = any(
            self.first_column(kind, length) < self.first_column(kind, model.released_at)
            for kind in self.groups.values()
        )
        if is_gone or (self.tables.has_state and length < model.num_committed):
            before = pickle.dumps(self.tables)
            with pytest.raises(InvalidArgumentError, match="length"):
                self.tables.truncate(seq_id, length)
            assert pickle.dumps(self.tables) == before
            return
        self.tables.truncate(seq_id, length)
        model.tokens = model.tokens[:length]
        model.num_committed = min(model.num_committed, length)

    @some_sequence
    @rule(number=picks)
    def free(self, number):
        seq_id, _ = self.pick(number)
        self.tables.free(seq_id)
        del self.sequences[seq_id]
        assert seq_id not in self.tables

    @precondition(lambda self: len(self.history) % 8 == 0)
    @rule()
    def reset_prefix_cache(self):
        self.tables.reset_prefix_cache()
        assert self.tables.stats().num_cached_blocks == 0

    def assert_holds(self, tables, seq_id, salt, tokens):
        num_committed = tables.num_committed(seq_id)
        for group, kind in self.groups.items():
            blocks = tables.block_table(seq_id, group=group)
            for position in seen(kind, num_committed, len(tokens)):
                block = blocks[position // self.size]
                assert block != NO_BLOCK
                slot = block * self.size + position % self.size
                assert self.memory[slot] == (group, salt, tokens[: position + 1])
        for part, block in enumerate(tables.snapshot_to_load(seq_id)):
            assert self.memory[block * self.size] == (f"part {part}", salt, tokens[:num_committed])

    @invariant()
    def every_sequence_reads_its_own_tokens(self):
        self.tables.check()
        held = set()
        for seq_id, model in self.sequences.items():
            assert self.tables.length(seq_id) == len(model.tokens)
            assert self.tables.num_committed(seq_id) == model.num_committed
            self.assert_holds(self.tables, seq_id, model.salt, model.tokens)
            held |= self.held(seq_id)
        assert self.tables.num_free_blocks == self.tables.num_blocks - len(held)

    @invariant()
    def no_earlier_text_would_hit_wrongly(self):
        scratch = pickle.loads(pickle.dumps(self.tables))
        for tokens in set(self.history):
            cached = scratch.add(tokens, (*tokens, 0))
            self.assert_holds(scratch, tokens, None, tokens[:cached])
            assert bool(scratch.snapshot_to_load(tokens)) == (scratch.has_state and cached > 0)


TestTables = TablesMachine.TestCase
TestTables.settings = settings(max_examples=80, stateful_step_count=40)


class GroupsMachine(TablesMachine):
    mixes = MIXES


TestGroups = GroupsMachine.TestCase
TestGroups.settings = settings(max_examples=80, stateful_step_count=40)

"""A runner without tensors, which checks that every key it reads is the right one.

In place of K and V, a slot holds a digest of the salt and of all tokens up to its own. The next
token is a function of that digest, so each request has one right output however it is scheduled.
A recurrent state is such a digest too, and its snapshots overwrite the slots of their blocks.
"""

from collections import deque
from dataclasses import dataclass, field

from pagedkv.cache import BlockTableManager, Full
from pagedkv.scheduler import NO_TOKEN, PENDING_TOKEN, Scheduler
from tests.cache.kinds import seen

VOCAB_SIZE = 5


def digests(salt, tokens):
    chain = [salt or 0]
    for token in tokens:
        chain.append(hash((chain[-1], token)))
    return chain[1:]


def next_token(digest, sample):
    return hash((digest, sample)) % VOCAB_SIZE


@dataclass
class Job:
    """A request as the user sees it."""

    prompt: list[int]
    options: dict
    outputs: list[list[int]]
    reasons: list[str | None]
    finish_step: int | None = None


@dataclass
class Row:
    owner: tuple
    options: dict
    tokens: list[int]
    blocks: list[dict[int, int]]  # by group, then by column
    num_computed: int
    state: int | None = None

    @property
    def salt(self):
        return self.options.get("salt")


@dataclass
class FakeRunner:
    """Keeps its rows from a step's fields alone, and holds the step's properties to them."""

    tables: BlockTableManager  # only for its sizes and groups
    memory: dict = field(default_factory=dict)
    rows: dict = field(default_factory=dict)

    def __post_init__(self):
        self.block_size = self.tables.block_size
        self.groups = self.tables.groups[: self.tables.num_tables]

    def run(self, step, options):
        self.apply_changes(step, options)
        spans = [
            (self.rows[row], range(start, start + count))
            for row, start, count in zip(
                step.rows, step.start_positions, step.query_lens, strict=True
            )
        ]
        self.check_properties(step, spans)
        # Keys from earlier steps are checked before any write, and all keys after every write. So
        # the order of the entries cannot matter.
        for row, span in spans:
            assert span.start == row.num_computed
            self.read(row, span.start, span.start)
        for row, span in spans:
            self.write(row, span)
        sampled = []
        for entry, (row, span) in enumerate(spans):
            digest = self.read(row, span.start, span.stop)[-1]
            samples = span.stop == len(row.tokens) and row.options["max_tokens"] != 0
            assert (entry < step.num_samples) == samples
            if entry < step.num_samples:
                sampled.append(next_token(digest, row.owner[1]))
                row.tokens.append(sampled[-1])
        for row, blocks in step.saves:
            assert row in step.rows
            for part, block in enumerate(blocks):
                self.memory.update(
                    dict.fromkeys(self.slots(block), (part, self.rows[row].state, 0))
                )
        return sampled

    def apply_changes(self, step, options):
        for new in step.admissions:
            assert new.row in step.rows
            self.rows[new.row] = Row(
                (new.request_id, new.sample),
                options[new.request_id],
                list(new.token_ids),
                [dict(enumerate(new.block_table)), *({} for _ in self.groups[1:])],
                new.num_cached_tokens,
            )
        for row, column, block in step.new_blocks:
            assert column == len(self.rows[row].blocks[0])
            self.rows[row].blocks[0][column] = block
        for group, row, column, block in step.group_blocks:
            assert column not in self.rows[row].blocks[group]
            self.rows[row].blocks[group][column] = block
        for source, destination in step.copies:
            for old, new in zip(self.slots(source), self.slots(destination), strict=True):
                self.memory[new] = self.memory.get(old)
        for row, blocks in step.loads:
            state = self.rows[row].state = self.memory[self.slots(blocks[0])[0]][1]
            assert len(blocks) == self.tables.groups[-1].num_blocks
            for part, block in enumerate(blocks):
                assert {self.memory[slot] for slot in self.slots(block)} == {(part, state, 0)}

    def slots(self, block):
        return range(block * self.block_size, (block + 1) * self.block_size)

    def slot(self, row, position, group):
        column, offset = divmod(position, self.block_size)
        return row.blocks[group][column] * self.block_size + offset

    def write(self, row, span):
        row.num_computed = span.stop
        keys = digests(row.salt, row.tokens[: span.stop])
        if self.tables.has_state:
            assert row.state == (keys[span.start - 1] if span.start else None)
            row.state = keys[-1]
        for group in range(len(self.groups)):
            self.memory.update((self.slot(row, at, group), (group, keys[at])) for at in span)

    def read(self, row, start, stop):
        keys = digests(row.salt, row.tokens[:stop])
        for group, kind in enumerate(self.groups):
            for position in seen(kind, start, stop):
                assert self.memory.get(self.slot(row, position, group)) == (group, keys[position])
        return keys

    def check_properties(self, step, spans):
        flat = [(row, position) for row, span in spans for position in span]
        assert len(set(step.rows)) == len(step.rows)
        assert step.query_lens[: step.num_decodes] == (1,) * step.num_decodes
        assert min(step.query_lens) > 0
        assert step.num_decodes <= step.num_samples
        assert step.num_tokens == len(flat) == step.query_starts[-1] == len(set(step.slots))
        assert step.positions == tuple(position for _, position in flat)
        assert (step.slots, step.block_tables) == (step.group_slots(0), step.group_tables(0))
        for group, kind in enumerate(self.groups):
            assert step.group_slots(group) == tuple(self.slot(*item, group) for item in flat)
            for table, (row, span) in zip(step.group_tables(group), spans, strict=True):
                assert len(table) == -(-span.stop // self.block_size)
                columns = {at // self.block_size for at in seen(kind, span.start, span.stop)}
                assert all(table[column] == row.blocks[group][column] for column in columns)
        for token, (row, position) in zip(step.token_ids, flat, strict=True):
            assert token in (row.tokens[position], PENDING_TOKEN)
        for entry, (row, span) in enumerate(spans):
            assert (step.request_ids[entry], step.samples[entry]) == row.owner
            assert step.seq_lens[entry] == span.stop
            assert step.positions[step.query_starts[entry]] == span.start
        last_positions = [step.positions[index] for index in step.sample_indices]
        assert last_positions == [span[-1] for _, span in spans[: step.num_samples]]


class Loop:
    """A scheduler, a fake runner, and the outputs so far. A step runs just before its commit."""

    def __init__(self, *, num_blocks=64, block_size=4, prefix_caching=True, groups=None, **limits):
        self.tables = BlockTableManager(
            num_blocks, block_size, prefix_caching=prefix_caching, groups=groups or [Full()]
        )
        limits = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "max_model_len": 512} | limits
        self.scheduler = Scheduler(self.tables, **limits)
        self.runner = FakeRunner(self.tables)
        self.unread = None
        self.in_flight = deque()
        self.steps = []
        self.jobs = {}

    @property
    def num_computed_tokens(self):
        return sum(step.num_tokens for step in self.steps)

    def add(self, request_id, prompt, **options):
        self.scheduler.add(request_id, prompt, **options)
        n = options.get("n", 1)
        job = self.jobs[request_id] = Job(list(prompt), options, [[] for _ in range(n)], [None] * n)
        return job

    def launch(self):
        step = self.scheduler.schedule()
        if step is not None:
            assert step.num_tokens <= self.scheduler.max_num_batched_tokens
            assert max(step.rows) < self.scheduler.max_num_seqs
            assert self.in_flight or PENDING_TOKEN not in step.token_ids
            options = {new.request_id: self.jobs[new.request_id].options for new in step.admissions}
            self.in_flight.append((step, options))
            self.steps.append(step)
        return step

    def land(self):
        step, options = self.in_flight.popleft()
        tokens = self.runner.run(step, options)
        self.unread = step, tokens, self.scheduler.commit(step, tokens)
        return self.read_updates()

    def read_updates(self):
        step, tokens, updates = self.unread
        for update in updates:
            job = self.jobs[update.request_id]
            assert job.reasons[update.sample] is None
            assert step.request_ids[update.entry // (1 + step.num_lookahead)] == update.request_id
            if update.token_id != NO_TOKEN:
                assert tokens[update.entry] == update.token_id
                job.outputs[update.sample].append(update.token_id)
            job.reasons[update.sample] = update.finish_reason
            if all(job.reasons):
                job.finish_step = len(self.steps)
        self.unread = None
        return updates

    def check_steps_in_flight(self):
        """A running sequence still holds every block that a step in flight reads or writes."""
        tables = self.tables
        for step, _ in self.in_flight:
            for entry, epoch in enumerate(step._epochs):
                if epoch not in tables:
                    continue
                span = step.start_positions[entry], step.seq_lens[entry]
                for group, kind in enumerate(self.runner.groups):
                    held = tables.block_table(epoch, group=group)
                    used = step.group_tables(group)[entry]
                    columns = {position // tables.block_size for position in seen(kind, *span)}
                    assert all(held[column] == used[column] for column in columns)
                for row, blocks in (*step.loads, *step.saves):
                    assert row != epoch.row or all(map(tables._allocator.ref_count, blocks))

    def step(self):
        self.launch()
        return self.land()

    def abort(self, request_id):
        self.scheduler.abort(request_id)
        job = self.jobs[request_id]
        job.reasons = [reason or "ended" for reason in job.reasons]

    def finish(self, request_id, sample):
        self.scheduler.finish(request_id, sample=sample)
        reasons = self.jobs[request_id].reasons
        reasons[sample] = reasons[sample] or "ended"

    def recover(self):
        if self.unread:  # interrupted after the commit had returned
            self.read_updates()
        self.in_flight.clear()
        self.runner = FakeRunner(self.tables)
        for request_id in self.scheduler.recover():
            self.abort(request_id)

    def drain(self, *, depth=1):
        """Run to the end with up to `depth` steps in flight, then check outputs and blocks."""
        while self.scheduler.has_unfinished_requests() or self.in_flight:
            assert len(self.steps) < 20_000, "no progress"
            if self.launch() is None or len(self.in_flight) >= depth:
                self.land()
            if self.tables.has_windows or self.tables.has_state:
                self.check_steps_in_flight()
        self.tables.check()
        assert self.tables.num_free_blocks == self.tables.num_blocks
        stats = self.scheduler.stats()
        assert stats.num_running == stats.num_waiting == 0
        for job in self.jobs.values():
            for sample, (output, reason) in enumerate(zip(job.outputs, job.reasons, strict=True)):
                right_output, right_reason = self.right_answer(job, sample)
                if reason == "ended":
                    assert output == right_output[: len(output)]
                else:
                    assert (output, reason) == (right_output, right_reason)

    def right_answer(self, job, sample):
        """What the sample gives when it is generated alone, with no cache."""
        options, output = job.options, []
        num_slots = self.tables.max_length or self.scheduler.max_model_len
        room = min(self.scheduler.max_model_len, num_slots + 1) - len(job.prompt)
        if options["max_tokens"] is not None:
            room = min(room, options["max_tokens"])
        while len(output) < room:
            output.append(next_token(digests(options.get("salt"), job.prompt + output)[-1], sample))
            may_stop = len(output) > options.get("min_tokens", 0)
            if may_stop and output[-1] in options.get("stop_token_ids", ()):
                return output, "stop"
        return output, "length"

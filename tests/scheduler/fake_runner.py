"""A runner without tensors, which checks that every key it reads is the right one.

In place of K and V, a slot holds a digest of the salt and of all tokens up to its own. The next
token is a function of that digest, so each request has one right output however it is scheduled.
"""

from collections import deque
from dataclasses import dataclass, field

from pagedkv.cache import BlockTableManager
from pagedkv.scheduler import NO_TOKEN, PENDING_TOKEN, Scheduler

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
    blocks: list[int]
    num_computed: int

    @property
    def salt(self):
        return self.options.get("salt")


@dataclass
class FakeRunner:
    """Keeps its rows from a step's fields alone, and holds the step's properties to them."""

    block_size: int
    memory: dict = field(default_factory=dict)
    rows: dict = field(default_factory=dict)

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
            self.read(row, span.start)
        for row, span in spans:
            self.write(row, span)
        sampled = []
        for entry, (row, span) in enumerate(spans):
            digest = self.read(row, span.stop)[-1]
            samples = span.stop == len(row.tokens) and row.options["max_tokens"] != 0
            assert (entry < step.num_samples) == samples
            if entry < step.num_samples:
                sampled.append(next_token(digest, row.owner[1]))
                row.tokens.append(sampled[-1])
        return sampled

    def apply_changes(self, step, options):
        size = self.block_size
        for new in step.admissions:
            assert new.row in step.rows
            self.rows[new.row] = Row(
                (new.request_id, new.sample),
                options[new.request_id],
                list(new.token_ids),
                list(new.block_table),
                new.num_cached_tokens,
            )
        for row, column, block in step.new_blocks:
            assert column == len(self.rows[row].blocks)
            self.rows[row].blocks.append(block)
        for source, destination in step.copies:
            for offset in range(size):
                self.memory[destination * size + offset] = self.memory.get(source * size + offset)

    def slot(self, row, position):
        column, offset = divmod(position, self.block_size)
        return row.blocks[column] * self.block_size + offset

    def write(self, row, span):
        row.num_computed = span.stop
        keys = digests(row.salt, row.tokens[: span.stop])
        self.memory.update((self.slot(row, position), keys[position]) for position in span)

    def read(self, row, length):
        keys = [self.memory.get(self.slot(row, position)) for position in range(length)]
        assert keys == digests(row.salt, row.tokens[:length])
        return keys

    def check_properties(self, step, spans):
        flat = [(row, position) for row, span in spans for position in span]
        assert len(set(step.rows)) == len(step.rows)
        assert step.query_lens[: step.num_decodes] == (1,) * step.num_decodes
        assert min(step.query_lens) > 0
        assert step.num_decodes <= step.num_samples
        assert step.num_tokens == len(flat) == step.query_starts[-1] == len(set(step.slots))
        assert step.positions == tuple(position for _, position in flat)
        assert step.slots == tuple(self.slot(*item) for item in flat)
        for token, (row, position) in zip(step.token_ids, flat, strict=True):
            assert token in (row.tokens[position], PENDING_TOKEN)
        for entry, (row, span) in enumerate(spans):
            assert (step.request_ids[entry], step.samples[entry]) == row.owner
            assert step.seq_lens[entry] == span.stop
            assert step.positions[step.query_starts[entry]] == span.start
            assert step.block_tables[entry] == tuple(row.blocks[: -(-span.stop // self.block_size)])
        last_positions = [step.positions[index] for index in step.sample_indices]
        assert last_positions == [span[-1] for _, span in spans[: step.num_samples]]


class Loop:
    """A scheduler, a fake runner, and the outputs so far. A step runs just before its commit."""

    def __init__(self, *, num_blocks=64, block_size=4, prefix_caching=True, **limits):
        self.tables = BlockTableManager(num_blocks, block_size, prefix_caching=prefix_caching)
        limits = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "max_model_len": 512} | limits
        self.scheduler = Scheduler(self.tables, **limits)
        self.runner = FakeRunner(block_size)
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
        updates = self.scheduler.commit(step, tokens)
        for update in updates:
            job = self.jobs[update.request_id]
            assert job.reasons[update.sample] is None
            assert step.request_ids[update.entry] == update.request_id
            if update.token_id != NO_TOKEN:
                assert tokens[update.entry] == update.token_id
                job.outputs[update.sample].append(update.token_id)
            job.reasons[update.sample] = update.finish_reason
            if all(job.reasons):
                job.finish_step = len(self.steps)
        return updates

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
        self.in_flight.clear()
        self.runner = FakeRunner(self.tables.block_size)
        for request_id in self.scheduler.recover():
            self.abort(request_id)

    def drain(self, *, depth=1):
        """Run to the end with up to `depth` steps in flight, then check outputs and blocks."""
        while self.scheduler.has_unfinished_requests() or self.in_flight:
            assert len(self.steps) < 20_000, "no progress"
            if self.launch() is None or len(self.in_flight) >= depth:
                self.land()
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
        num_slots = self.tables.num_blocks * self.tables.block_size
        room = min(self.scheduler.max_model_len, num_slots + 1) - len(job.prompt)
        if options["max_tokens"] is not None:
            room = min(room, options["max_tokens"])
        while len(output) < room:
            output.append(next_token(digests(options.get("salt"), job.prompt + output)[-1], sample))
            may_stop = len(output) > options.get("min_tokens", 0)
            if may_stop and output[-1] in options.get("stop_token_ids", ()):
                return output, "stop"
        return output, "length"

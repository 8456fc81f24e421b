"""Random operations over the scheduler, the tiers, pins, policies and a store that fails.

python -m tests.cache.random_tiers --operations 1000000

The fake runner checks every key that a step reads, and each output is held to the right one. Steps,
copies and the store's calls run as late as they may, in any order that their rules allow.
"""

import argparse
import functools
import pickle
import random
import warnings
from collections import Counter, deque

from pagedkv.cache import BlockTableManager, EventLog, Full, Pins, set_eviction_policy
from pagedkv.cache.tiers import StoreLink, Tiers
from pagedkv.errors import OutOfBlocksError, PinLimitError
from pagedkv.scheduler import Scheduler
from pagedkv.scheduler.admission import RankedQueue
from tests.cache.kinds import MIXES
from tests.scheduler.fake_runner import Loop

BLOCK_BYTES = 256
OPERATIONS_A_WORLD = 400


class Copy:
    """A ticket, whose copies happen when it is waited for, or when chance has it."""

    def __init__(self, work):
        self.work = work

    def done(self):
        return self.work is None

    def wait(self):
        work, self.work = self.work, None
        if work:
            work()


class LateCopier:
    block_bytes = BLOCK_BYTES

    def __init__(self, world, num_slots):
        self.world, self.num_slots = world, num_slots
        self.host = [bytearray(BLOCK_BYTES) for _ in range(num_slots)]
        self.saves, self.loads, self.fences = deque(), [], []

    def save(self, pairs):
        def work():
            while self.saves[0] is not copy:  # one stream, so the earlier ones come first
                self.saves[0].wait()
            self.saves.popleft()
            runner = self.world.runner
            for block, slot in pairs:
                values = [runner.memory.get(at) for at in runner.slots(block)]
                self.host[slot][:] = pickle.dumps(values).ljust(BLOCK_BYTES)

        self.saves.append(copy := Copy(work))
        return copy

    def load(self, pairs):
        earlier = [step for step, _ in self.world.in_flight]

        def work():
            for step in earlier:
                self.world.run_step(step)
            runner = self.world.runner
            for block, slot in pairs:
                values = pickle.loads(self.host[slot])
                runner.memory.update(zip(runner.slots(block), values, strict=True))
            self.loads.remove(copy)

        self.loads.append(copy := Copy(work))
        if self.world.slowest == "steps" and self.world.rng.random() < 0.7:
            copy.wait()
        return copy

    def fence(self, ticket):
        self.fences.append(ticket)

    def wait(self):
        for copy in [*self.saves, *self.loads]:
            copy.wait()

    def view(self, slot):
        return memoryview(self.host[slot])


class BadStore(dict):
    """It raises, forgets, lies, damages and mixes up, in a share of its calls."""

    def __init__(self, rng, share):
        self.rng, self.share = rng, share

    def fails(self):
        if self.rng.random() < self.share / 10:
            raise OSError("no space left")
        return self.rng.random() < self.share

    def __contains__(self, name):
        return super().__contains__(name) != (self.fails() and self.rng.random() < 0.2)

    def get(self, name):
        data = super().get(name)
        if data is None or not self.fails():
            return data
        at = self.rng.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        return self.rng.choice([None, data[:at], flipped, self.rng.choice([*self.values()]), "?"])

    def put(self, name, data):
        self[name] = data[: len(data) // 2] if self.fails() else data


class RandomPolicy:
    def __init__(self, rng):
        self.rank = lambda _: rng.randrange(3)


class World(Loop):
    def __init__(self, seed, counts):
        self.rng, self.counts, self.now = random.Random(seed), counts, 0.0
        rng, groups = self.rng, self.rng.choice([[Full()]] * 6 + MIXES)
        size = rng.choice([1, 2, 3, 4])
        least = BlockTableManager(1, size, groups=groups).peak_blocks(16, ahead=1)
        num_blocks = least + rng.choice([0, 2, least, 3 * least])
        super().__init__(num_blocks=num_blocks, block_size=size, groups=groups)
        tables, limits = self.tables, {"max_model_len": 24}
        if rng.random() < 0.25:
            set_eviction_policy(tables, RandomPolicy(rng))
        if rng.random() < 0.25:
            limits["queue"] = functools.partial(RankedQueue, tables, RandomPolicy(rng))
        self.events = EventLog(tables, max_events=rng.choice([5, 10_000]))
        self.pins = Pins(tables, share=rng.choice([0.5, 1]), clock=lambda: self.now)
        self.copier = LateCopier(self, rng.choice([1, 3, least, 3 * least, 8 * least]))
        self.reads, self.writes, link = [], deque(), None
        if rng.random() < 0.6:
            store = BadStore(rng, rng.choice([0, 0.05, 0.3]))
            run = self.reads.append, self.writes.append
            link = StoreLink(store, run=run, clock=lambda: self.now)
        self.tiers = Tiers(tables, self.copier, store=link, events=self.events)
        self.scheduler = Scheduler(
            tables,
            max_num_seqs=rng.choice([1, 2, 4, 6]),
            max_num_batched_tokens=rng.choice([3, 6, 16, 64]),
            supplier=self.tiers,
            **limits,
        )
        self.stems = [rng.choices(range(3), k=15) for _ in range(rng.choice([2, 3, 6]))]
        self.slowest = rng.choice(["saves", "steps", None])
        self.fences, self.results, self.held = {}, {}, []
        self.picture = {"device": set(), "host": set(), "store": set()}

    def prompt(self):
        rng = self.rng
        return [
            *rng.choice(self.stems)[: rng.choice([rng.randint(0, 15), 12, 15])],
            rng.randrange(2),
        ]

    def launch(self):
        self.pins.expire()
        self.tiers.advance()
        try:
            step = super().launch()
        except OutOfBlocksError:
            assert self.pins.give_way(), "no request can run, and no pin is to blame"
            self.counts["displaced pins"] += 1
            step = None
        self.tiers.protect()
        if step is not None:
            self.fences[step], self.copier.fences = self.copier.fences, []
            for new in step.admissions:
                most = self.jobs[new.request_id].options["max_cached_tokens"]
                if (
                    most is not None
                    and not new.sample
                    and len(new.token_ids) == new.num_prompt_tokens
                ):
                    assert new.num_cached_tokens <= most
                host, store = self.tiers.credit((new.request_id, new.sample), new.num_cached_tokens)
                assert 0 <= host <= host + store <= new.num_cached_tokens
                self.counts.update({"tokens from the host": host, "tokens from the store": store})
        return step

    def run_step(self, wanted):
        """Run the steps in flight up to this one, if it has not run."""
        for step, options in self.in_flight if wanted in self.fences else ():
            for ticket in self.fences.pop(step, ()):
                ticket.wait()
            if step not in self.results:
                self.results[step] = self.runner.run(step, options)
            if step is wanted:
                return

    def land(self):
        self.run_step(self.in_flight[0][0])
        step, _ = self.in_flight.popleft()
        tokens = self.results.pop(step)
        self.unread = step, tokens, self.scheduler.commit(step, tokens)
        self.steps.clear()
        return self.read_updates()

    def background(self):
        """Let one thing happen that nobody waits for."""
        rng, copier = self.rng, self.copier
        choices = [copy.wait for copy in copier.loads]
        if self.slowest != "saves" or rng.random() < 0.05:
            choices += [copy.wait for copy in copier.saves]
        if self.slowest != "steps":
            choices += [functools.partial(self.run_step, step) for step in self.fences]
        if self.reads:
            choices.append(lambda: self.reads.pop(rng.randrange(len(self.reads)))())
        if self.writes:
            choices.append(lambda: self.writes.popleft()())
        if choices:
            rng.choice(choices)()

    def do_add(self):
        rng, request_id = self.rng, self.rng.randrange(6)
        if request_id in self.scheduler:
            return self.do_step()
        if request_id in self.jobs:  # keep the earlier job, to check its output
            self.jobs[object()] = self.jobs[request_id]
        return self.add(
            request_id,
            self.prompt(),
            max_tokens=rng.choice([0, 1, 2, 8]),
            stop_token_ids=rng.choice([(), (0,)]),
            n=rng.choice([1, 1, 1, 3]),
            priority=rng.choice([0, 0, 0, 1]),
            salt=rng.choice([None, None, None, 7]),
            max_cached_tokens=rng.choice([None] * 6 + [0, 5]),
        )

    def do_step(self):
        if (
            self.launch() is None or len(self.in_flight) > self.rng.randrange(3)
        ) and self.in_flight:
            self.land()

    def do_background(self):
        for _ in range(self.rng.choice([1, 3, 20])):
            self.background()
        self.tiers.advance()

    def do_abort(self):
        if (request_id := self.rng.randrange(6)) in self.jobs:
            self.abort(request_id)

    def do_pin(self):
        prompt = self.prompt()
        try:
            self.held.append((self.pins.pin(prompt, ttl=self.rng.choice([None, 5])), prompt))
        except PinLimitError:
            self.counts["refused pins"] += 1

    def do_release(self):
        if self.held:
            self.held.pop(self.rng.randrange(len(self.held)))[0].release()

    def do_tick(self):
        self.now += self.rng.choice([1, 1, 1, 4, 4, 11, 40])

    def do_reset(self):
        self.tables.reset_prefix_cache()

    def do_recover(self):
        for step, _ in list(self.in_flight):
            self.run_step(step)
        self.in_flight.clear()
        self.results.clear()
        assert not self.scheduler.recover()

    def do_sleep(self):
        with self.tiers.keeping_host():
            self.do_recover()
        self.runner.memory.clear()

    def do_read_events(self):
        for kind, tier, block_hash, group in self.events.take():
            if kind == "cleared":
                self.picture[tier].clear()
            else:
                key = bytes.fromhex(block_hash) + (b"%d" % group if group else b"")
                (self.picture[tier].add if kind == "stored" else self.picture[tier].discard)(key)
        assert self.picture["device"] == self.tables._index.blocks.keys()
        assert self.picture["host"] == self.tiers.host.slots.keys()

    def check(self):
        self.tables.check()
        self.tiers.check()
        assert self.pins.num_blocks <= self.pins.max_blocks
        pool = self.pins._pool
        for pin, prompt in self.held:
            count = pin.num_tokens // self.tables.block_size
            assert not pin.active or pool.has(pool.prefix(prompt), count)

    def end(self):
        for _ in range(20_000):
            if not (
                self.scheduler.has_unfinished_requests() or self.in_flight or self.tiers.has_work
            ):
                break
            self.do_step()
            self.do_background()
        else:
            raise AssertionError("no progress")
        for pin, _ in self.held:
            pin.release()
        self.pins.sweep()
        while self.reads:
            self.reads.pop()()
        self.copier.wait()
        self.tiers.advance()
        self.tiers.take_ready()
        self.drain()  # it checks every output, and that all blocks are free
        self.check()
        assert not self.tiers._visits
        self.counts["preemptions"] += self.scheduler.stats().num_preemptions
        self.counts["store errors"] += self.tiers.store.num_errors if self.tiers.store else 0


WEIGHTS = {
    "add": 60,
    "step": 150,
    "background": 120,
    "abort": 14,
    "pin": 8,
    "release": 6,
    "tick": 3,
    "read_events": 6,
    "reset": 1,
    "recover": 1,
    "sleep": 1,
}


def run(num_operations, first_seed=0):
    counts = Counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "kv_store could not")
        for seed in range(first_seed, first_seed + num_operations // OPERATIONS_A_WORLD):
            world = World(seed, counts)
            try:
                for name in world.rng.choices(
                    [*WEIGHTS], [*WEIGHTS.values()], k=OPERATIONS_A_WORLD
                ):
                    getattr(world, f"do_{name}")()
                    world.check()
                    counts["operations"] += 1
                world.end()
            except Exception as error:
                raise AssertionError(f"the world of seed {seed} failed") from error
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.cache.random_tiers", description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    for name, count in sorted(run(arguments.operations, arguments.first_seed).items()):
        print(f"{count:>10,} {name}")
    print("no block was lost, and no wrong one was served")

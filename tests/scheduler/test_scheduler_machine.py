"""Random use of the scheduler, with any number of steps in flight, against the fake runner."""

import itertools
import linecache
import random
import re
import sys

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pagedkv.cache import BlockTableManager, Full, Recurrent, SlidingWindow
from pagedkv.errors import InvalidArgumentError
from tests.cache.kinds import MIXES
from tests.scheduler.fake_runner import Loop

seeds = st.integers(0, 2**16)


def random_loop(rng, groups=None):
    """Small enough for chunking, waves and preemption to be common."""
    block_size = rng.choice([1, 2, 3, 4])
    num_blocks = rng.choice([12, 20, 40]) // block_size
    if groups:  # from the least in which the longest prompt runs
        least = BlockTableManager(1, block_size, groups=groups).peak_blocks(12, ahead=1)
        num_blocks = least + rng.choice([0, 1, 3, least, 4 * least])
    return Loop(
        num_blocks=num_blocks,
        groups=groups,
        block_size=block_size,
        prefix_caching=rng.random() < 0.75,
        max_num_seqs=rng.choice([1, 2, 4, 6]),
        max_num_batched_tokens=(budget := rng.choice([1, 3, 6, 16, 64])),
        max_tokens_beside_streams=7 if budget == 16 else None,
        max_model_len=rng.choice([14, 24]),
    )


def random_request(rng):
    """A prompt that often shares a prefix with others, and options for it."""
    prompt = [rng.randrange(2)] * rng.randrange(10) + rng.choices(range(3), k=rng.randint(1, 3))
    max_tokens = rng.choice([0, 1, 2, 6, 12, None])
    return prompt, {
        "max_tokens": max_tokens,
        "min_tokens": 0 if max_tokens == 0 else rng.randrange(2),
        "stop_token_ids": rng.choice([(), (), (0,), (1, 2)]),
        "n": rng.choice([1, 1, 2, 5]),
        "priority": rng.choice([0, 0, 0, -1, 1]),
        "salt": rng.choice([None, None, None, 7]),
        "reuse_prefix": rng.random() < 0.85,
        "is_streamed": len(prompt) % 2 == 0,
    }


class SchedulerMachine(RuleBasedStateMachine):
    loop = None
    mixes = (None,)

    @initialize(seed=seeds)
    def create(self, seed):
        self.loop = random_loop(random.Random(seed), self.mixes[seed % len(self.mixes)])

    @rule(seed=seeds, request_id=st.integers(0, 7))
    def add(self, seed, request_id):
        prompt, options = random_request(random.Random(seed))
        scheduler = self.loop.scheduler
        if request_id in scheduler:
            before = scheduler.stats(), self.loop.tables.stats()
            with pytest.raises(InvalidArgumentError, match="request_id"):
                scheduler.add(request_id, prompt, **options)
            assert (scheduler.stats(), self.loop.tables.stats()) == before
        else:
            if request_id in self.loop.jobs:  # keep the earlier job, to check its output
                self.loop.jobs[object()] = self.loop.jobs[request_id]
            self.loop.add(request_id, prompt, **options)

    @rule(count=st.integers(1, 5), depth=st.integers(1, 3))
    def run(self, count, depth):
        for _ in range(count):
            self.loop.launch()
            while len(self.loop.in_flight) >= depth:
                self.loop.land()

    @rule()
    def launch(self):
        self.loop.launch()

    @precondition(lambda self: self.loop.in_flight)
    @rule()
    def land(self):
        self.loop.land()

    @precondition(lambda self: self.loop.jobs)
    @rule(seed=seeds)
    def disturb(self, seed):
        rng, loop = random.Random(seed), self.loop
        request_id = rng.choice(list(loop.jobs))
        sample = rng.randrange(len(loop.jobs[request_id].outputs))
        actions = [
            lambda: loop.abort(request_id),
            lambda: loop.finish(request_id, sample),
            loop.tables.reset_prefix_cache,
            loop.recover,
        ]
        rng.choices(actions, weights=[3, 3, 1, 1])[0]()

    @invariant()
    def agrees_with_the_user(self):
        self.loop.tables.check()
        self.loop.check_steps_in_flight()
        jobs, stats = self.loop.jobs, self.loop.scheduler.stats()
        for request_id, job in jobs.items():
            assert (request_id in self.loop.scheduler) == (None in job.reasons)
        num_unfinished = sum(job.reasons.count(None) for job in jobs.values())
        assert stats.num_running + stats.num_waiting == num_unfinished

    def teardown(self):
        if self.loop is not None:
            self.loop.drain(depth=2)


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=100, stateful_step_count=40)


class GroupsMachine(SchedulerMachine):
    mixes = MIXES


TestGroups = GroupsMachine.TestCase
TestGroups.settings = settings(max_examples=60, stateful_step_count=40)


@pytest.mark.parametrize("num_seeds", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("groups", MIXES, ids=str)
def test_groups_give_the_right_outputs_under_pressure(groups, num_seeds):
    num_preemptions = num_cached = 0
    for seed in range(num_seeds):
        rng = random.Random(seed)
        loop = random_loop(rng, groups)
        for request_id in range(8):
            prompt, options = random_request(rng)
            loop.add(request_id, prompt, **options)
            if rng.random() < 0.5 and loop.launch():
                loop.land()
        loop.drain(depth=1 + seed % 3)
        num_preemptions += loop.scheduler.stats().num_preemptions
        num_cached += loop.scheduler.stats().num_cached_tokens
    assert min(num_preemptions, num_cached) > 0, "the runs no longer reach the hard paths"


def test_overlapped_and_synchronous_runs_give_the_same_outputs():
    num_preemptions = num_copies = 0
    for seed in range(80):
        results = []
        for depth in (1, 2, 4):
            rng = random.Random(seed)
            loop = random_loop(rng)
            for request_id in range(6):
                prompt, options = random_request(rng)
                loop.add(request_id, prompt, **options)
            for _ in range(depth):
                loop.launch()
            loop.land()
            loop.abort(0)
            loop.drain(depth=depth)
            results.append([(job.outputs, job.reasons) for job in loop.jobs.values()][1:])
            num_preemptions += loop.scheduler.stats().num_preemptions
            num_copies += sum(len(step.copies) for step in loop.steps)
        assert results[0] == results[1] == results[2]
    assert min(num_preemptions, num_copies) > 100, "the runs no longer reach the hard paths"


def interrupted(function, line_number):
    """Call `function` with a Ctrl-C at the n-th line of pagedkv. Says whether it got that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("pagedkv."):
            return None
        # Python does not look for signals on a line that only returns a variable.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        can_be_hit = event == "line" and not re.fullmatch(r"return \w+", source)
        if can_be_hit and next(lines) == line_number:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize(
    ("groups", "num_blocks", "stride"),
    [(None, 5, 11), ([Full(), SlidingWindow(2), Recurrent()], 10, 53)],
)
def test_recover_repairs_an_interrupt_wherever_it_lands(groups, num_blocks, stride):
    for line_number in itertools.count(step=stride):
        loop = Loop(num_blocks=num_blocks, block_size=2, max_num_batched_tokens=6, groups=groups)

        def work(loop=loop):
            loop.launch()
            for _ in range(5):
                loop.launch()
                loop.land()

        loop.add("a", [1, 2, 3, 4], max_tokens=3, n=2)
        loop.add("b", [1, 2, 4], max_tokens=4)
        loop.add("c", [1, 2, 5], max_tokens=0)
        if not interrupted(work, line_number):
            break
        loop.recover()
        loop.drain(depth=2)
    assert line_number > 1000

"""The tuner on a simulated device, where times and acceptance are known."""

import collections
import random
import statistics
import types

import pytest

from pagedkv.engine.limits import Limits
from pagedkv.engine.speculation.backlog import Backlog
from pagedkv.engine.speculation.shapes import MAX_TOKENS, DraftShapes
from pagedkv.engine.speculation.tuner import Tuner

COSTS = {  # of a step with so many drafts
    "nearly free": lambda count: 1 + (0.06 + 0.005 * count) * bool(count),
    "a third more": lambda count: 1 + (0.3 + 0.01 * count) * bool(count),
    "dear": lambda count: 1 + 0.4 * count,
}


def new_tuner():
    return Tuner(DraftShapes(Limits(16, 64, 256, 4096), 7), Backlog())


def speed(tuner, cost, chance, *, num_steps=512, num_entries=1):
    """Relative to plain steps. A step is heard of one step late, and its time is noisy."""
    rng, in_flight, tokens, seconds = random.Random(0), collections.deque(), 0, 0
    for _ in range(num_steps):
        drafts = tuner.choose(num_entries)
        counts = [
            1 + next((index for index in range(drafts) if rng.random() >= chance), drafts)
            for _ in range(num_entries)
        ]
        tokens, seconds = tokens + sum(counts), seconds + cost(drafts)
        lens = (1 + drafts,) * num_entries
        step = types.SimpleNamespace(rows=lens, query_lens=lens, num_lookahead=drafts)
        noise = rng.choice([1, 1, 1.01, 1.02, 1.02, 3])
        in_flight.append((step, counts if drafts else None, cost(drafts) * noise))
        if len(in_flight) == 2:
            tuner.observe(*in_flight.popleft())
    return tokens / num_entries / seconds * cost(0)


@pytest.mark.parametrize("num_entries", [1, 20])
@pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)
def test_little_is_lost_when_nothing_is_accepted(cost, num_entries):
    assert speed(new_tuner(), cost, 0, num_entries=num_entries) > 0.97


@pytest.mark.parametrize("chance", [0.1, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)
def test_it_comes_near_the_best_fixed_number(cost, chance):
    best = max(sum(chance**n for n in range(1 + count)) / cost(count) for count in range(8))
    assert speed(new_tuner(), cost, chance, num_steps=1500) > max(0.95 * best, 0.97)


def test_it_starts_again_when_drafts_begin_to_hold():
    tuner, cost = new_tuner(), COSTS["nearly free"]
    speed(tuner, cost, 0, num_steps=2000)
    assert speed(tuner, cost, 0.9, num_steps=60) > 3


def test_times_from_a_longer_context_do_not_keep_drafts_on():
    tuner, cost = new_tuner(), COSTS["a third more"]
    speed(tuner, lambda count: 3 * cost(count), 0.9)
    speed(tuner, cost, 0.9, num_steps=50)
    assert speed(tuner, cost, 0, num_steps=1000) > 0.97


def speed_with_draft_model(tuner, chance, *, prompt, output, num_entries=1):
    """Of some requests that start together. The draft model is a sixth of the main one's cost."""
    rng, backlog, rows = random.Random(output), tuner._backlog, range(num_entries)
    in_flight, position, seconds = collections.deque(), prompt, 0
    admissions = [types.SimpleNamespace(row=row, num_cached_tokens=prompt) for row in rows]
    while position < prompt + output:
        drafts = 0 if admissions else tuner.choose(num_entries)
        step = types.SimpleNamespace(
            rows=rows,
            start_positions=[position] * num_entries,
            query_lens=[1 + drafts] * num_entries,
            num_lookahead=drafts,
            admissions=admissions,
        )
        gaps = backlog.take(step) if drafts else backlog.add(step) or []
        work = sum((stop - start) * (1 + (start + stop) / 5000) for _, start, stop in gaps)
        catching_up = bool(gaps) / 6 + work / 2000
        count = 1 + next((index for index in range(drafts) if rng.random() >= chance), drafts)
        cost = 1 + (0.05 + (1 + drafts) / 6) * bool(drafts)
        position, seconds, admissions = position + count, seconds + cost + catching_up, ()
        in_flight.append((step, [count] * num_entries if drafts else None, cost, gaps, catching_up))
        while len(in_flight) > (position < prompt + output):
            *observed, gaps, catching_up = in_flight.popleft()
            if gaps:
                backlog.note_time(gaps, catching_up)
            tuner.observe(*observed)
    return (position - prompt) / seconds


@pytest.mark.parametrize(("prompt", "num_entries"), [(128, 1), (6000, 1), (30_000, 1), (600, 30)])
def test_a_draft_model_that_is_never_right_costs_little(prompt, num_entries):
    tuner, sizes = new_tuner(), {"prompt": prompt, "num_entries": num_entries}
    speeds = [speed_with_draft_model(tuner, 0, output=512, **sizes) for _ in range(12)]
    assert speeds[0] > 0.97
    assert statistics.harmonic_mean(speeds) > 0.987


@pytest.mark.parametrize("prompt", [128, 4000])
def test_a_stream_that_gains_from_a_draft_model_gets_going_at_once(prompt):
    assert speed_with_draft_model(new_tuner(), 0.9, prompt=prompt, output=100) > 1.7


def test_earlier_gains_pay_for_catching_up_on_a_long_prompt():
    tuner = new_tuner()
    assert speed_with_draft_model(tuner, 0.9, prompt=20_000, output=500) == 1
    speed_with_draft_model(tuner, 0.9, prompt=128, output=200)
    assert speed_with_draft_model(tuner, 0.9, prompt=20_000, output=500) > 1.7


@pytest.mark.parametrize("prompt", [12_000, 16_000, 20_000])
def test_a_long_stream_saves_up_for_catching_up_only_once(prompt):
    assert speed_with_draft_model(new_tuner(), 0.9, prompt=prompt, output=20_000) > 1.7


def test_right_drafts_do_not_slow_outputs_too_short_to_repay_catching_up():
    tuner = new_tuner()
    speeds = [speed_with_draft_model(tuner, 1, prompt=6000, output=6) for _ in range(300)]
    assert statistics.harmonic_mean(speeds) > 0.98


@pytest.mark.parametrize(("num_seqs", "budget"), [(1, 2), (3, 12), (50, 100), (256, 4096)])
def test_a_larger_batch_gets_fewer_drafts_and_at_last_none(num_seqs, budget):
    shapes = DraftShapes(Limits(16, 64, num_seqs, budget), 7)
    assert 0 < len(shapes.all()) < 25
    for shape in shapes.all():
        assert shape.num_tokens <= min(budget, MAX_TOKENS)
        assert shape.num_entries <= num_seqs
    assert Tuner(shapes, Backlog()).choose(65) == 0

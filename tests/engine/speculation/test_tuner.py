"""The tuner on a simulated device, where times and acceptance are known."""

import collections
import random
import types

import pytest

from pagedkv.engine.limits import Limits
from pagedkv.engine.speculation.shapes import MAX_TOKENS, DraftShapes
from pagedkv.engine.speculation.tuner import Tuner

COSTS = {  # of a step with so many drafts
    "nearly free": lambda count: 1 + (0.06 + 0.005 * count) * bool(count),
    "a third more": lambda count: 1 + (0.3 + 0.01 * count) * bool(count),
    "dear": lambda count: 1 + 0.4 * count,
}


def new_tuner():
    return Tuner(DraftShapes(Limits(16, 64, 256, 4096), 7))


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


@pytest.mark.parametrize(("num_seqs", "budget"), [(1, 2), (3, 12), (50, 100), (256, 4096)])
def test_a_larger_batch_gets_fewer_drafts_and_at_last_none(num_seqs, budget):
    shapes = DraftShapes(Limits(16, 64, num_seqs, budget), 7)
    assert 0 < len(shapes.all()) < 25
    for shape in shapes.all():
        assert shape.num_tokens <= min(budget, MAX_TOKENS)
        assert shape.num_entries <= num_seqs
    assert Tuner(shapes).choose(65) == 0

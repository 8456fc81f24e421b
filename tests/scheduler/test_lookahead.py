"""Steps that look ahead, against a runner whose wrong guesses leave wrong keys behind."""

import random

import pytest

from pagedkv.cache import BlockTableManager, Full, Recurrent
from pagedkv.errors import InvalidArgumentError
from pagedkv.scheduler import PENDING_TOKEN, Scheduler
from tests.cache.kinds import MIXES
from tests.scheduler.fake_runner import next_token
from tests.scheduler.test_scheduler_machine import random_loop, random_request

WITHOUT_STATE = [None, *(mix for mix in MIXES if not isinstance(mix[-1], Recurrent))]


def land(loop, rng):
    """Run and commit the oldest step. Each guess is right by chance."""
    step, options = loop.in_flight.popleft()
    runner, tokens, counts = loop.runner, [], []
    runner.apply_changes(step, options)
    for entry, length in enumerate(step.query_lens):
        row = runner.rows[step.rows[entry]]
        start, bound = row.num_computed, step.start_positions[entry]
        assert start <= bound if step.has_bounds and entry < step.num_decodes else start == bound
        runner.read(row, start, start)
        if not step.num_lookahead:
            runner.write(row, range(start, start + length))
            digest = runner.read(row, start, start + length)[-1]
            if entry < step.num_samples:
                row.tokens.append(next_token(digest, row.owner[1]))
                tokens.append(row.tokens[-1])
            continue
        assert start + length < loop.scheduler.max_model_len
        for group in range(len(runner.groups)):
            for position in range(start, start + length):
                runner.memory[runner.slot(row, position, group)] = "a wrong guess"
        counts.append(rng.choice([1, length, rng.randint(1, length)]))
        for position in range(start, start + counts[-1]):
            runner.write(row, range(position, position + 1))
            digest = runner.read(row, position, position + 1)[-1]
            row.tokens.append(next_token(digest, row.owner[1]))
        tokens += row.tokens[-counts[-1] :] + [0] * (1 + step.num_lookahead - counts[-1])
    loop.unread = step, tokens, loop.scheduler.commit(step, tokens, counts=counts or None)
    loop.read_updates()


def run_at_random(seed):
    rng = random.Random(seed)
    loop = random_loop(rng, WITHOUT_STATE[seed % len(WITHOUT_STATE)])
    scheduler, depth = loop.scheduler, rng.randint(1, 3)
    for turn in range(2000):
        if turn < 30 and rng.random() < 0.25:
            prompt, options = random_request(rng)
            loop.add(turn, prompt, **options)
        if turn < 40 and loop.jobs and rng.random() < 0.06:
            request_id = rng.choice(list(loop.jobs))
            rng.choice([loop.abort, lambda each: loop.finish(each, 0)])(request_id)
        if turn < 40 and rng.random() < 0.01:
            loop.recover()
        scheduler.num_lookahead = rng.choice([0, 1, 3, 7])
        if (step := scheduler.schedule()) is not None:
            assert step.num_tokens == sum(step.query_lens) <= scheduler.max_num_batched_tokens
            options = {new.request_id: loop.jobs[new.request_id].options for new in step.admissions}
            loop.in_flight.append((step, options))
        if loop.in_flight and (step is None or len(loop.in_flight) >= depth):
            land(loop, rng)
        if turn > 40 and not loop.in_flight and not scheduler.has_unfinished_requests():
            break
    assert not scheduler.has_unfinished_requests()
    loop.drain()
    return scheduler.stats()


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 500), marks=pytest.mark.slow)]
)
def test_any_guesses_give_the_plain_tokens_and_every_block_returns(seeds):
    totals = [run_at_random(seed) for seed in seeds]
    assert sum(each.num_preemptions for each in totals) > 20
    num_accepted = sum(each.num_accepted_tokens for each in totals)
    assert 200 < num_accepted < sum(each.num_guessed_tokens for each in totals)


def make_scheduler(groups, num_lookahead):
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64}
    return Scheduler(BlockTableManager(8, 4, groups=groups), **limits, num_lookahead=num_lookahead)


def test_a_run_ends_at_its_stop_token_and_bad_counts_change_nothing():
    scheduler = make_scheduler([Full()], 3)
    scheduler.add("a", [1, 2], max_tokens=20, stop_token_ids=[9])
    scheduler.commit(scheduler.schedule(), [3])
    step, later = scheduler.schedule(), scheduler.schedule()
    assert step.token_ids == (3, *[PENDING_TOKEN] * 3)
    assert (step.start_positions, later.start_positions) == ((2,), (6,))
    for counts in None, [0], [5], [1, 1]:
        with pytest.raises(InvalidArgumentError, match="counts"):
            scheduler.commit(step, [4, 9, 5, 6], counts=counts)
    updates = scheduler.commit(step, [4, 9, 5, 6], counts=[4])
    assert updates == [("a", 0, 4, None, 0), ("a", 0, 9, "stop", 1)]
    assert scheduler.commit(later, [0] * 4, counts=[2]) == []
    stats = scheduler.stats()
    assert (stats.num_guessed_tokens, stats.num_accepted_tokens) == (3, 1)


def test_recurrent_state_is_refused():
    with pytest.raises(InvalidArgumentError, match="recurrent"):
        make_scheduler([Full(), Recurrent()], 1)

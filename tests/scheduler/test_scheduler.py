"""`Loop.drain` checks every output against the right one, and that every block has returned."""

import dataclasses
import gc
import sys

import numpy as np
import pytest

from pagedkv.errors import ContextLengthError, InvalidArgumentError, OutOfBlocksError
from pagedkv.scheduler import NO_TOKEN, PENDING_TOKEN
from tests.scheduler.fake_runner import VOCAB_SIZE, Loop

depths = pytest.mark.parametrize("depth", [1, 2, 3])


def text(length, first=100):
    return list(range(first, first + length))


def chunks(step):
    return dict(zip(step.request_ids, step.query_lens, strict=True))


class TestSteps:
    def test_decodes_come_first_then_chunks_that_sample(self):
        loop = Loop(max_num_batched_tokens=9)
        loop.add("decode", text(2), max_tokens=5)
        loop.step()
        loop.add("long", text(20, 200), max_tokens=5)
        loop.add("short", text(3, 300), max_tokens=5)
        step = loop.launch()
        assert step.request_ids == ("decode", "short", "long")
        assert (step.num_decodes, step.num_samples, step.num_tokens) == (1, 2, 9)
        assert step.token_ids == (*loop.jobs["decode"].outputs[0], *text(3, 300), *text(5, 200))
        assert (step.query_starts, step.sample_indices) == ((0, 1, 4, 9), (0, 3))
        loop.drain()

    @pytest.mark.parametrize(
        ("num_decodes", "is_streamed", "num_tokens"),
        [(0, True, 90), (1, True, 40), (31, False, 90), (32, False, 40)],
    )
    def test_the_budget_depends_on_who_decodes(self, num_decodes, is_streamed, num_tokens):
        budgets = {"max_num_batched_tokens": 90, "max_tokens_beside_streams": 40}
        loop = Loop(num_blocks=128, max_num_seqs=40, max_model_len=128, **budgets)
        for index in range(num_decodes):
            loop.add(index, [index], max_tokens=3, is_streamed=is_streamed)
        loop.launch()
        loop.add("long", text(100), max_tokens=1)
        assert loop.launch().num_tokens == num_tokens
        loop.drain()

    @pytest.mark.parametrize("budget", [3, 17, 4.0])
    def test_the_smaller_budget_holds_every_row(self, budget):
        with pytest.raises(InvalidArgumentError, match="max_tokens_beside_streams"):
            Loop(max_num_seqs=4, max_num_batched_tokens=16, max_tokens_beside_streams=budget)

    def test_a_step_reads_the_same_after_the_scheduler_has_moved_on(self):
        loop = Loop()
        loop.add("a", text(3), max_tokens=20)
        loop.launch()
        step = loop.launch()
        unread = dataclasses.replace(step)
        loop.drain()
        assert unread.token_ids == (PENDING_TOKEN,)
        assert (unread.slots, unread.block_tables) == ((3,), ((0,),))
        with pytest.raises(dataclasses.FrozenInstanceError):
            step.slots = ()

    def test_only_changes_are_sent(self):
        loop = Loop()
        loop.add("a", text(3), max_tokens=8)
        loop.drain()
        assert [len(step.admissions) for step in loop.steps] == [1, 0, 0, 0, 0, 0, 0, 0]
        assert [len(step.new_blocks) for step in loop.steps] == [0, 0, 1, 0, 0, 0, 1, 0]

    def test_a_refused_commit_can_be_repeated(self):
        loop = Loop()
        loop.add("a", text(3), max_tokens=2)
        first, second = loop.launch(), loop.launch()
        with pytest.raises(InvalidArgumentError, match="oldest"):
            loop.scheduler.commit(second, [1])
        for tokens in ([], [1, 1], [-1], [1.0], None):
            with pytest.raises(InvalidArgumentError, match="tokens"):
                loop.scheduler.commit(first, tokens)
        assert loop.scheduler.commit(first, np.array([7])) == [("a", 0, 7, None, 0)]
        assert loop.scheduler.commit(second, [8]) == [("a", 0, 8, "length", 0)]
        with pytest.raises(InvalidArgumentError, match="oldest"):
            loop.scheduler.commit(second, [8])


class TestLimits:
    @pytest.mark.parametrize(
        ("prompt", "options", "message"),
        [
            ([], {}, "token_ids.*empty"),
            ([1, -1], {}, "token_ids"),
            ([[1]], {}, "token_ids"),
            ("text", {}, "token_ids"),
            (text(17), {}, "whole KV cache holds 16"),
            (text(32), {}, "max_model_len=32"),
            ([1], {"max_tokens": -1}, "max_tokens"),
            ([1], {"min_tokens": 5}, "min_tokens"),
            ([1], {"stop_token_ids": 2}, "stop_token_ids"),
            ([1], {"n": 0}, "n must"),
            ([1], {"n": 10**9}, "n must"),
            ([1], {"priority": float("nan")}, "priority"),
            ([1], {"salt": []}, "salt"),
        ],
    )
    def test_a_bad_request_is_refused_and_harms_no_other(self, prompt, options, message):
        loop = Loop(num_blocks=4, max_model_len=32)
        loop.add("good", text(5), max_tokens=3)
        options = {"max_tokens": 4} | options
        with pytest.raises(InvalidArgumentError, match=message):
            loop.scheduler.validate(prompt, **options)
        with pytest.raises(InvalidArgumentError, match=message):
            loop.scheduler.add("bad", prompt, **options)
        assert "bad" not in loop.scheduler
        loop.drain()

    @pytest.mark.parametrize(
        ("limits", "max_tokens", "longest"),
        [({"max_model_len": 9}, 1, 8), ({"max_model_len": 9}, 0, 9), ({"num_blocks": 4}, 0, 16)],
    )
    def test_the_longest_prompt(self, limits, max_tokens, longest):
        loop = Loop(**limits)
        with pytest.raises(ContextLengthError, match=f"has {longest + 1} tokens"):
            loop.add("a", text(longest + 1), max_tokens=max_tokens)
        loop.add("a", text(longest), max_tokens=max_tokens)
        loop.drain()
        assert loop.num_computed_tokens == longest

    def test_a_request_for_no_tokens_computes_its_prompt_and_samples_nothing(self):
        loop = Loop(max_num_batched_tokens=7)
        loop.add("a", text(8), max_tokens=0)
        assert loop.step() == []
        assert loop.step() == [("a", 0, NO_TOKEN, "length", 0)]
        assert [(step.query_lens, step.num_samples) for step in loop.steps] == [
            ((7,), 0),
            ((1,), 0),
        ]
        assert "a" not in loop.scheduler
        assert loop.scheduler.stats().num_generated_tokens == 0
        assert loop.tables.lookup(text(9)).num_cached_tokens == 8

    def test_validate_adds_nothing(self):
        scheduler = Loop().scheduler
        scheduler.validate(text(3), max_tokens=1)
        assert scheduler.schedule() is None

    @depths
    @pytest.mark.parametrize(
        ("limits", "prompt_length", "output_length"),
        [({"num_blocks": 4}, 5, 12), ({"num_blocks": 4}, 16, 1), ({"max_model_len": 9}, 5, 4)],
    )
    def test_outgrowing_a_limit_finishes_with_length(
        self, depth, limits, prompt_length, output_length
    ):
        loop = Loop(**limits)
        job = loop.add("a", text(prompt_length), max_tokens=100)
        loop.drain(depth=depth)
        assert (len(job.outputs[0]), job.reasons) == (output_length, ["length"])
        assert loop.num_computed_tokens == prompt_length + output_length - 1

    @depths
    def test_stop_tokens_wait_for_min_tokens(self, depth):
        loop = Loop()
        job = loop.add("a", [1], max_tokens=9, min_tokens=3, stop_token_ids=range(VOCAB_SIZE))
        loop.drain(depth=depth)
        assert (len(job.outputs[0]), job.reasons) == (4, ["stop"])

    def test_a_batch_never_exceeds_max_num_seqs(self):
        loop = Loop(num_blocks=200, max_num_seqs=50, max_num_batched_tokens=999)
        for request_id in range(70):
            loop.add(request_id, [request_id], max_tokens=2)
        loop.drain(depth=2)
        assert sorted(loop.steps[0].rows) == list(range(50))

    def test_tables_filled_from_outside_raise_and_do_not_hang(self):
        loop = Loop(num_blocks=2)
        loop.tables.add("outsider")
        loop.tables.extend("outsider", 8)
        loop.add("a", text(3), max_tokens=2)
        with pytest.raises(OutOfBlocksError):
            loop.launch()
        loop.tables.free("outsider")
        loop.drain()


class TestPreemption:
    @depths
    @pytest.mark.parametrize("prefix_caching", [True, False])
    def test_a_preempted_request_keeps_its_output_and_budget(self, depth, prefix_caching):
        loop = Loop(num_blocks=6, prefix_caching=prefix_caching)
        loop.add("old", text(4), max_tokens=16)
        young = loop.add("young", text(4, 200), max_tokens=16)
        loop.drain(depth=depth)
        admissions = [new for step in loop.steps for new in step.admissions]
        assert [new.request_id for new in admissions] == ["old", "young", "young"]
        assert loop.scheduler.stats().num_preemptions == 1
        again = admissions[-1]
        assert again.num_prompt_tokens == 4 < len(again.token_ids)
        assert list(again.token_ids[4:]) == young.outputs[0][: len(again.token_ids) - 4]

    def test_the_least_urgent_is_preempted(self):
        loop = Loop(num_blocks=6)
        loop.add("idle", text(4), max_tokens=16, priority=1)
        loop.step()
        loop.add("urgent", text(4, 200), max_tokens=16)
        loop.drain()
        admitted = [new.request_id for step in loop.steps for new in step.admissions]
        assert admitted == ["idle", "urgent", "idle"]


class TestEnding:
    @pytest.mark.parametrize("num_landed", [0, 1, 3])
    @pytest.mark.parametrize("num_in_flight", [0, 1, 2])
    def test_abort_twice_at_any_point_then_use_the_id_again(self, num_landed, num_in_flight):
        loop = Loop(max_num_batched_tokens=4)
        loop.add("a", text(10), max_tokens=2)  # three chunks, then the finishing step
        for _ in range(num_landed):
            loop.step()
        for _ in range(num_in_flight):
            loop.launch()
        with pytest.raises(InvalidArgumentError, match="request_id 'a' is already in use"):
            loop.scheduler.add("a", [1], max_tokens=1)
        loop.abort("a")
        loop.abort("a")
        assert loop.tables.num_free_blocks == loop.tables.num_blocks
        job = loop.add("a", text(6, 200), max_tokens=5)
        loop.drain(depth=2)
        assert len(job.outputs[0]) == 5

    def test_finish_ends_one_sample_and_drops_its_token_in_flight(self):
        loop = Loop()
        job = loop.add("a", text(5), max_tokens=6, n=2)
        loop.step()
        loop.step()
        loop.launch()
        loop.finish("a", 0)
        with pytest.raises(InvalidArgumentError, match="sample"):
            loop.scheduler.finish("a", sample=2)
        loop.drain()
        assert [len(output) for output in job.outputs] == [2, 6]

    def test_recover_goes_on_from_the_committed_tokens(self):
        loop = Loop()
        job = loop.add("a", text(9), max_tokens=6, n=3)
        loop.step()
        loop.launch()
        loop.recover()
        assert loop.tables.num_free_blocks == loop.tables.num_blocks
        loop.drain()
        assert job.reasons == ["length"] * 3

    def test_aborted_prompts_do_not_pile_up_in_the_queue(self):
        scheduler = Loop().scheduler
        scheduler.add("first", [1], max_tokens=1)
        for request_id in range(100):
            scheduler.add(request_id, [1], max_tokens=1)
            scheduler.abort(request_id)
        assert len(scheduler._batcher.waiting._heap) < 5


class TestSharing:
    @depths
    @pytest.mark.parametrize("budget", [16, 200])
    def test_prompts_that_arrive_together_compute_their_prefix_once(self, depth, budget):
        loop = Loop(max_num_batched_tokens=budget)
        for request_id in range(12):
            loop.add(request_id, [*text(40), request_id, 0], max_tokens=1)
        loop.drain(depth=depth)
        assert loop.num_computed_tokens == 40 + 12 * 2
        stats = loop.scheduler.stats()
        assert (stats.num_prompt_tokens, stats.num_cached_tokens) == (12 * 42, 11 * 40)
        assert stats.num_generated_tokens == 12

    def test_waiting_for_a_prefix_holds_nobody_else_back(self):
        loop = Loop()
        for request_id, first in enumerate([100, 100, 200]):
            loop.add(request_id, text(9, first), max_tokens=1)
        assert loop.launch().request_ids == (0, 2)

    def test_a_follower_starts_as_soon_as_the_common_part_is_written(self):
        loop = Loop(max_num_batched_tokens=8)
        loop.add("long", text(80), max_tokens=1)
        loop.add("branch", text(24) + text(9, 500), max_tokens=1)
        loop.drain()
        admitted = {
            new.request_id: (number, new.num_cached_tokens)
            for number, step in enumerate(loop.steps)
            for new in step.admissions
        }
        assert admitted == {"long": (0, 0), "branch": (3, 24)}

    @pytest.mark.parametrize("num_landed", [0, 1])
    def test_cancelling_the_first_of_two_equal_prompts(self, num_landed):
        loop = Loop(max_num_batched_tokens=6)
        loop.add("first", text(20), max_tokens=3)
        second = loop.add("second", text(20), max_tokens=3)
        for _ in range(num_landed):
            loop.step()
        loop.launch()
        loop.abort("first")
        loop.drain(depth=2)
        assert second.reasons == ["length"]

    @depths
    @pytest.mark.parametrize(("max_tokens", "num_cached"), [(3, 4), (4, 8)])
    def test_the_last_token_is_not_cached(self, depth, max_tokens, num_cached):
        loop = Loop()
        job = loop.add("a", text(5), max_tokens=max_tokens)
        loop.drain(depth=depth)
        conversation = [*job.prompt, *job.outputs[0], 0]
        assert loop.tables.lookup(conversation).num_cached_tokens == num_cached

    @depths
    @pytest.mark.parametrize("prefix_caching", [True, False])
    @pytest.mark.parametrize("max_tokens", [1, 3])
    def test_samples_share_one_prompt_over_several_waves(self, depth, prefix_caching, max_tokens):
        loop = Loop(max_num_seqs=4, prefix_caching=prefix_caching)
        loop.add("a", text(22), max_tokens=max_tokens, n=10)
        loop.drain(depth=depth)
        assert loop.num_computed_tokens == 21 + 10 * max_tokens
        assert max(len(step.rows) for step in loop.steps) == 4
        admissions = [new for step in loop.steps for new in step.admissions]
        assert len({new.block_table[:5] for new in admissions}) == 1

    @depths
    def test_samples_of_a_prompt_that_fills_the_pool(self, depth):
        loop = Loop(num_blocks=3)
        job = loop.add("a", text(11), max_tokens=5, n=3)
        loop.drain(depth=depth)
        assert [len(output) for output in job.outputs] == [2, 2, 2]

    @pytest.mark.parametrize(
        ("options", "num_cached"), [({}, 8), ({"salt": 1}, 0), ({"reuse_prefix": False}, 0)]
    )
    def test_opting_out_of_hits(self, options, num_cached):
        loop = Loop()
        loop.add("a", text(10), max_tokens=1)
        loop.drain()
        loop.add("b", text(10), max_tokens=1, **options)
        assert loop.launch().start_positions == (num_cached,)


class TestFairness:
    def test_lower_priority_values_run_first_then_earlier_arrivals(self):
        loop = Loop(max_num_seqs=1)
        for request_id, priority in enumerate([1, 0, -5, 0]):
            loop.add(request_id, [request_id], max_tokens=1, priority=priority)
        loop.drain()
        assert [step.request_ids for step in loop.steps] == [(2,), (1,), (3,), (0,)]

    @pytest.mark.parametrize(
        ("priority", "expected"),
        [(0, {"long": 8, "new": 8}), (-1, {"long": 6, "new": 10}), (1, {"long": 16})],
    )
    def test_a_long_prompt_shares_the_budget_with_its_equals(self, priority, expected):
        loop = Loop(max_num_batched_tokens=16)
        loop.add("long", text(200), max_tokens=1)
        assert chunks(loop.launch()) == {"long": 16}
        loop.add("new", text(10, 400), max_tokens=1, priority=priority)
        assert chunks(loop.launch()) == expected

    def test_an_urgent_request_does_not_wait_for_an_idle_one_to_compute_its_prefix(self):
        loop = Loop(max_num_batched_tokens=8)
        loop.add("idle", text(40), max_tokens=1, priority=1)
        loop.launch()
        loop.add("urgent", text(40), max_tokens=1)
        assert chunks(loop.launch()) == {"urgent": 8}

    @pytest.mark.parametrize("length", [10, 56])
    def test_a_stream_of_small_requests_starves_nobody(self, length):
        loop = Loop(num_blocks=16, max_num_batched_tokens=8)
        for tick in range(100):
            loop.add(tick, text(3, tick), max_tokens=6)
            if tick == 10:
                big = loop.add("big", text(length, 500), max_tokens=8)
            loop.step()
        assert big.reasons == ["length"]


def test_a_step_counts_the_blocks_that_its_rows_share():
    loop = Loop(block_size=4)
    for request_id in range(3):
        loop.add(request_id, [*text(8), request_id], max_tokens=6 + 6 * request_id)
    loop.drain()
    for step in loop.steps:
        blocks = [block for table in step.block_tables for block in table]
        assert step.num_shared_blocks == len(blocks) - len(set(blocks))
    assert {step.num_shared_blocks for step in loop.steps} == {0, 2, 4}


def count_lines(function):
    """The lines of Python that `function` executes: a clock without noise."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def lines_in_one_step(*, num_running, num_waiting=0, num_blocks=4000):
    loop = Loop(num_blocks=num_blocks, max_num_seqs=num_running, max_num_batched_tokens=9999)
    scheduler = loop.scheduler
    for request_id in range(num_running + num_waiting):
        scheduler.add(request_id, [request_id] * 4, max_tokens=9)
    scheduler.commit(scheduler.schedule(), [0] * num_running)
    return count_lines(lambda: scheduler.commit(scheduler.schedule(), [0] * num_running))


def lines_to_finish(prompts, *, n, prefix_caching):
    scheduler = Loop(num_blocks=9999, max_model_len=9999, prefix_caching=prefix_caching).scheduler
    for request_id, prompt in enumerate(prompts):
        scheduler.add(request_id, prompt, max_tokens=2, n=n)

    def finish():
        while step := scheduler.schedule():
            scheduler.commit(step, [0] * step.num_samples)

    return count_lines(finish)


@pytest.mark.parametrize(
    ("make_prompts", "n", "prefix_caching"),
    [
        (lambda length: [text(length)], 6, True),
        (lambda length: [text(length)], 6, False),
        (lambda length: [text(length)] * 6, 1, True),
        (lambda length: [text(length) + text(length // 4, i) for i in range(6)], 1, True),
        (lambda length: [text(length * i // 6) for i in range(1, 7)], 2, True),
    ],
    ids=["samples", "samples uncached", "equal", "own endings", "nested"],
)
def test_sharing_a_prompt_costs_in_proportion_to_its_length(make_prompts, n, prefix_caching):
    short, long = (
        lines_to_finish(make_prompts(length), n=n, prefix_caching=prefix_caching)
        for length in (300, 3000)
    )
    assert long < 11 * short


def test_a_step_costs_in_proportion_to_the_batch_alone():
    base = lines_in_one_step(num_running=20)
    assert lines_in_one_step(num_running=200) <= 10 * base
    assert lines_in_one_step(num_running=20, num_blocks=100_000) == base
    assert lines_in_one_step(num_running=20, num_waiting=2000) == base


def test_a_large_step_gives_the_garbage_collector_nothing_to_do():
    scheduler = Loop(num_blocks=4000, max_num_seqs=1000, max_num_batched_tokens=9999).scheduler
    for request_id in range(1000):
        scheduler.add(request_id, [request_id], max_tokens=9)
    scheduler.commit(scheduler.schedule(), [0] * 1000)
    before = len(gc.get_objects())
    step = scheduler.schedule()
    updates = scheduler.commit(step, range(1000))
    assert len(gc.get_objects()) - before < 50
    expected = [(index, 0, index, None, index) for index in range(1000)]
    assert updates == expected
    assert (len(updates), updates[-1], updates[3:5]) == (1000, expected[-1], expected[3:5])
    assert updates[7].token_id == 7
    with pytest.raises(IndexError):
        updates[1000]

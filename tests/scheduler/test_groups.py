"""How the scheduler treats windows and recurrent state."""

import pytest

from bench import capacity
from pagedkv.cache import Full, Recurrent, SlidingWindow
from pagedkv.errors import ContextLengthError, InvalidArgumentError
from tests.scheduler.fake_runner import Loop

HYBRID = [Full(), Recurrent(2)]
TEXT = list(range(200))


def test_five_windows_to_each_full_layer_fit_four_times_the_sequences():
    num_blocks = 3200
    assert capacity.capacity(capacity.KEEPING_ALL, num_blocks) == 2
    assert capacity.runs_at_once(capacity.WINDOWED, num_blocks, 8)


@pytest.mark.parametrize("depth", [1, 3])
def test_a_window_runs_any_length_in_the_least_pool(depth):
    loop = Loop(num_blocks=3, groups=[SlidingWindow(8)])
    job = loop.add("a", TEXT[:99], max_tokens=50, n=2)
    loop.drain(depth=depth)
    assert [len(output) for output in job.outputs] == [50, 50]


def test_the_full_group_limits_the_length():
    loop = Loop(num_blocks=10, groups=[Full(), SlidingWindow(5)])
    with pytest.raises(ContextLengthError, match="holds 32"):
        loop.add("a", TEXT[:33], max_tokens=1)
    job = loop.add("a", TEXT[:30], max_tokens=None)
    loop.drain(depth=2)
    assert (len(job.outputs[0]), job.reasons) == (3, ["length"])


def test_admission_leaves_a_running_prompt_the_blocks_that_it_has_yet_to_take():
    loop = Loop(num_blocks=80, groups=[Full(), SlidingWindow(5)], max_num_batched_tokens=16)
    for name in range(3):
        loop.add(name, [name] * 160, max_tokens=1)
    assert len(loop.launch().admissions) == 1  # it holds 8 blocks, and will hold 45
    loop.drain(depth=2)
    assert loop.scheduler.stats().num_preemptions == 0
    assert len(loop.steps) <= 3 * 160 // 16 + 3


def test_samples_fork_a_prompt_whose_window_has_moved_on():
    loop = Loop(groups=[Full(), SlidingWindow(5)], prefix_caching=False, max_num_batched_tokens=8)
    loop.add("a", TEXT[:40], max_tokens=1, n=3)
    loop.drain(depth=2)
    assert loop.num_computed_tokens == 40 + 2


def test_samples_and_later_prompts_start_from_the_snapshot_at_a_prompts_end():
    loop = Loop(groups=HYBRID)
    loop.add("a", TEXT[:22], max_tokens=1, n=3)
    loop.drain(depth=2)
    assert [step.query_lens for step in loop.steps] == [(20,), (2,), (2, 2)]
    loop.add("b", TEXT[:27], max_tokens=1)
    loop.drain()
    assert loop.scheduler.stats().num_cached_tokens == 20


def test_the_second_prompt_with_a_common_start_saves_the_state_where_they_part():
    loop = Loop(groups=HYBRID)
    for name in range(5):
        loop.add(name, TEXT[:16] + [name] * 9, max_tokens=1)
    loop.drain(depth=2)
    assert loop.scheduler.stats().num_cached_tokens == 3 * 16


def test_without_prefix_caching_no_chunk_is_cut_for_a_snapshot():
    loop = Loop(groups=HYBRID, prefix_caching=False)
    loop.add("a", TEXT[:22], max_tokens=1, n=2)
    loop.drain()
    assert [(step.query_lens, step.saves) for step in loop.steps] == [((22, 22), ())]
    with pytest.raises(InvalidArgumentError, match="group"):
        loop.steps[0].group_slots(1)


def test_a_prompt_that_fills_the_pool_does_without_its_snapshot():
    loop = Loop(num_blocks=5, groups=HYBRID)
    for name, length in enumerate([5, 20]):
        loop.add(name, TEXT[:length], max_tokens=1)
        loop.drain()
    assert [len(step.saves) for step in loop.steps[:2]] == [1, 0]
    assert loop.scheduler.stats().num_cached_tokens == 0

"""`share_prefixes` and `sampled_attention`, as the engine switches them on."""

import random

import pytest

from pagedkv import LLM, SampledAttention, SamplingParams
from pagedkv.attention import backends
from pagedkv.attention.tiles import prefixes as tiles
from pagedkv.engine.runner import Runner
from pagedkv.errors import BackendError
from tests.attention.sharing.families import found_cascades

SMALL = {"block_size": 16, "num_blocks": 40, "max_model_len": 96, "max_num_batched_tokens": 64}


def text(length, seed):
    return random.Random(seed).choices(range(256), k=length)


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0, **options)


def run(llm, prompts, params):
    """For each completion, its tokens and the sum of their logprobs."""
    return [
        (completion.token_ids, completion.cumulative_logprob)
        for output in llm.generate(prompts, params, use_tqdm=False)
        for completion in output.outputs
    ]


def about(results):
    return [(token_ids, pytest.approx(logprob, abs=1e-4)) for token_ids, logprob in results]


@pytest.fixture
def sharing_steps(monkeypatch):
    """Sharing pays from one block up. The list gets each step that looks, and what it found."""
    monkeypatch.setattr(tiles, "MIN_GAIN_BYTES", 0)
    monkeypatch.setattr(tiles, "CASCADE_COST", 1)
    monkeypatch.setattr(tiles, "MEMBER_COST", 0)
    monkeypatch.setattr(tiles, "pass_cost", lambda shape: 1.25)
    steps, run_step = [], Runner._run

    def recording(runner, step):
        results = run_step(runner, step)
        if runner._policy.shares(step):
            steps.append((step, found_cascades(runner._policy.plan(None, share_prefixes=True))))
        return results

    monkeypatch.setattr(Runner, "_run", recording)
    return steps


def test_sharing_changes_no_result_in_decode_steps_or_beside_a_prompt(device, sharing_steps):
    prompts = [text(48, 0) + text(2, seed) for seed in (1, 2, 3)] + [text(9, 4)]
    params = [greedy(4), greedy(4), greedy(2), greedy(2)]
    expected = run(LLM("toy", device="cpu", max_num_seqs=3, **SMALL), prompts, params)
    assert not sharing_steps  # the torch back end has no plans
    llm = LLM("toy", device=device, attention_backend="triton", max_num_seqs=3, **SMALL)
    run(llm, prompts[:1], greedy(1))  # caches the prefix, so that the last prompt must wait
    assert run(llm, prompts, params) == about(expected)
    cascaded = [step for step, cascades in sharing_steps if cascades]
    assert {step.num_decodes == len(step.rows) for step in cascaded} == {True, False}


@pytest.mark.parametrize(("share_prefixes", "n"), [(False, 2), (True, 1)])
def test_sharing_is_left_out_if_switched_off_or_of_no_use(device, sharing_steps, share_prefixes, n):
    options = {"attention_backend": "triton", "max_num_seqs": 2, "share_prefixes": share_prefixes}
    llm = LLM("toy", device=device, **options, **SMALL)
    run(llm, [text(17, seed) for seed in range(2 // n)], SamplingParams(max_tokens=2, n=n))
    assert not sharing_steps


def sampled(min_length, num_samples=8, method="prop", **options):
    settings = SampledAttention(method, num_samples, min_length)
    return LLM("toy", sampled_attention=settings, **{"device": "cpu", **SMALL, **options})


@pytest.mark.parametrize("method", ["prop", "flash"])
def test_sampled_attention_is_exact_below_its_length_and_nears_it_with_samples(method):
    prompts, params = [text(5, 0), text(39, 1), text(70, 2)], greedy(2, seed=1)
    exact = run(LLM("toy", device="cpu", **SMALL), prompts, params)
    assert run(sampled(72, method=method), prompts, params) == about(exact)
    few, many = (run(sampled(40, count, method), prompts, params) for count in (4, 16384))
    assert few[:1] == about(exact[:1])
    for index in (1, 2):
        assert abs(many[index][1] - exact[index][1]) < abs(few[index][1] - exact[index][1]) / 10


def test_sampled_attention_follows_the_seed_and_not_the_neighbours():
    llm, prompt = sampled(10, enable_prefix_caching=False, max_num_seqs=2), text(30, 0)
    alone = run(llm, [prompt], greedy(8, seed=1))
    assert run(llm, [prompt], greedy(8, seed=2)) != about(alone)
    others = [text(20, seed) for seed in range(1, 5)]  # one is prefilled in every other step
    assert run(llm, [*others, prompt], [greedy(2)] * 4 + [greedy(8, seed=1)])[-1:] == about(alone)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["prop", "flash"])
def test_sampled_attention_in_graphs_is_near_exact_with_many_samples(method):
    prompts, params = [text(5, 0), text(39, 1), text(70, 2)], greedy(2, seed=1)
    exact = run(LLM("toy", device="cpu", **SMALL), prompts, params)
    results = run(sampled(40, 16384, method, device="cuda", max_num_seqs=4), prompts, params)
    assert results[:1] == about(exact[:1])
    assert results[1:] != exact[1:]
    assert [sum_ for _, sum_ in results] == pytest.approx([sum_ for _, sum_ in exact], abs=0.02)


def test_sampled_attention_refuses_a_back_end_that_lacks_it(monkeypatch):
    monkeypatch.setattr(backends, "resolve", lambda name, device: name)
    with pytest.raises(BackendError, match="sampled_attention"):
        sampled(10, attention_backend="flashinfer")

"""`logprobs_mode="processed_logprobs"`: the distribution that a token was drawn from."""

import math

import pytest
import torch

from pagedkv import LLM, SamplingParams
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.errors import InvalidArgumentError
from tests.engine.sampling.test_sampler import (
    OPTIONS,
    VOCAB,
    expected_probabilities,
    peaked_logits,
    sample,
    setup,
)


@pytest.mark.parametrize("use_triton", [False, True])
def test_the_sampler_keeps_the_scores_that_it_drew_from(device, use_triton):
    if use_triton:
        pytest.importorskip("triton")
    options = [OPTIONS[1], OPTIONS[6], OPTIONS[15], {"top_k": 1}, {"temperature": 0}]
    settings = {"use_triton": use_triton, "keeps_scores": True, "batch_invariant": True}
    sampler, logits = Sampler(len(options), VOCAB, device=device, **settings), peaked_logits()
    sampler.admit([setup(row, **each) for row, each in enumerate(options)])
    tokens = sample(sampler, logits, range(len(options))[::-1], device)
    for token, scores, each in zip(tokens, sampler.scores.cpu(), options[::-1], strict=True):
        drawn_by = SamplingParams(**each | {"temperature": each.get("temperature") or 1})
        expected = expected_probabilities(logits, drawn_by).log()
        torch.testing.assert_close(scores.double().log_softmax(0), expected, rtol=0, atol=1e-4)
        assert scores[token] > -math.inf


def test_the_engine_reports_them_for_generated_tokens_alone():
    def generate(**mode):
        params = SamplingParams(
            temperature=0.5, top_k=3, seed=0, max_tokens=3, logprobs=4, prompt_logprobs=0
        )
        llm = LLM("toy", num_blocks=8, max_num_seqs=2, async_scheduling=True, **mode)
        return llm.generate(["hello", "there"], params, use_tqdm=False)[1]

    raw, processed = generate(), generate(logprobs_mode="processed_logprobs")
    assert processed.outputs[0].token_ids == raw.outputs[0].token_ids
    assert processed.prompt_logprobs == raw.prompt_logprobs
    for ours, theirs in zip(*(x.outputs[0].logprobs for x in (processed, raw)), strict=True):
        kept = [token for token, each in theirs.items() if each.rank <= 3]
        expected = torch.tensor([2 * theirs[token].logprob for token in kept]).log_softmax(0)
        assert [ours.pop(token).logprob for token in kept] == pytest.approx(expected, abs=1e-5)
        assert [each.logprob for each in ours.values()] == [-math.inf]


def test_logits_are_refused_by_name():
    with pytest.raises(InvalidArgumentError, match="logprobs_mode"):
        LLM("toy", logprobs_mode="raw_logits")

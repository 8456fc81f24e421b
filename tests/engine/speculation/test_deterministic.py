"""With `deterministic=True`, drafts change no bit."""

import pytest
import torch

from pagedkv import LLM
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.gpu import runtime
from tests.engine.test_graphs import run

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 256, "num_blocks": 64}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_tokens_and_logprobs_are_equal(device, mode):
    options = {"device": device, "dtype": "bfloat16", "deterministic": True, "logprobs_mode": mode}
    asked = {"logprobs": 1, "top_p": 0.9, "frequency_penalty": 0.2, "logit_bias": {1: 8, 2: 8}}
    expected = [output.outputs for output in run(LLM("toy", **options, **LIMITS), 3, **asked)]
    for config in {"method": "ngram"}, {"model": "toy", "num_speculative_tokens": 2}:
        llm = LLM("toy", speculative_config=config | {"adaptive": False}, **options, **LIMITS)
        assert [output.outputs for output in run(llm, 3, **asked)] == expected
        assert llm.stats().num_accepted_tokens > 0


def test_the_sampler_runs_one_compilation_with_and_without_drafts(device, monkeypatch):
    """Triton compiles for what 16 divides, and lays its sums out to match."""
    pytest.importorskip("triton")
    vocab_size, width, kinds = 1000, 2, set()

    def launch(kernel, grid, device, logits, stride, *others, **constants):
        kinds.add((logits.data_ptr() % 16 == 0, stride % 16 == 0))

    monkeypatch.setattr(runtime, "launch", launch)
    sampler = Sampler(2, vocab_size, device=device, use_triton=True, batch_invariant=True)
    for size in 1, 2:
        rows = torch.arange(size, device=device)
        runs = torch.zeros(size, width, vocab_size, device=device)
        for logits in torch.zeros(size, vocab_size, device=device), *runs.unbind(1):
            sampler.sample(logits, rows)
    assert len(kinds) == 1

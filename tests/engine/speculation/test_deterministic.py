"""With `deterministic=True`, drafts change no bit."""

import pytest

from pagedkv import LLM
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

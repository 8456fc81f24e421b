"""Drafting and verifying inside CUDA graphs."""

import itertools
import json

import pytest
import torch

from pagedkv import LLM, SamplingParams
from tests.engine.test_graphs import run, tokens

pytestmark = pytest.mark.gpu
SMALL = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "max_model_len": 256, "block_size": 16}


class Repeater:
    def propose(self, batch, hidden):
        return batch.last_token_ids[:, None].expand(-1, batch.num_drafts)


def take_turns(llm):
    """Plain steps and steps with drafts alternate, and the tuner still reads their times."""
    tuner, turns = llm.llm_engine._loop._pacer, itertools.cycle([0, 0, 2, 4, 0, 1])
    choose = tuner.choose

    def overrule(num_running):
        choose(num_running)
        return next(turns)

    tuner.choose = overrule


@pytest.mark.parametrize(
    "config",
    [
        {"method": "ngram"},
        {"model": "toy", "adaptive": False},
        {"model": "toy"},
        {"proposer": Repeater(), "adaptive": False},
    ],
    ids=["ngram", "model", "tuned-model", "proposer"],
)
def test_the_cpus_tokens_with_no_sync_and_no_late_compile(monkeypatch, config):
    import triton

    asked = {"temperature": 0.5, "logit_bias": {1: 9, 2: 9}, "frequency_penalty": 0.1}
    expected = run(LLM("toy", device="cpu", **SMALL), 12, **asked)
    llm = LLM("toy", speculative_config=config, num_blocks=14, **SMALL)
    if config == {"model": "toy"}:
        take_turns(llm)
    compiled = []
    hook = lambda **facts: compiled.append(facts["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = run(llm, 12, logprobs=1, **asked)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens(outputs) == tokens(expected)
    assert compiled == []
    assert llm.stats().num_accepted_tokens > 0


@pytest.mark.parametrize("pauses", [False, True], ids=["always", "pauses"])
@pytest.mark.parametrize("count", [1, 3])
def test_the_16_bit_kernels_score_a_run_as_they_score_a_prompt(tmp_path, count, pauses):
    from bench.engine import models

    sizes = {"head_dim": 128, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(models.CONFIGS["tiny"] | sizes))
    config = {"model": tmp_path, "adaptive": pauses, "num_speculative_tokens": 4}
    llm = LLM(tmp_path, load_format="dummy", speculative_config=config, num_blocks=32, **SMALL)
    if pauses:
        take_turns(llm)
    prompts = [list(range(index, 30)) for index in range(count)]
    params = SamplingParams(max_tokens=40, logprobs=0, seed=0, ignore_eos=True)
    for output in llm.generate(prompts, params, use_tqdm=False):
        [ours], scoring = output.outputs, SamplingParams(max_tokens=0, prompt_logprobs=0)
        [scored] = llm.generate(output.prompt_token_ids + ours.token_ids, scoring, use_tqdm=False)
        entries = zip(ours.token_ids, ours.logprobs, scored.prompt_logprobs[-40:], strict=True)
        for token, left, right in entries:
            assert left[token].logprob == pytest.approx(right[token].logprob, abs=0.15)
    assert llm.stats().num_accepted_tokens > 0.7 * llm.stats().num_draft_tokens > 0

"""A draft model rests in plain steps, and afterwards drafts as if it had read every token."""

import itertools
import random

import pytest
import torch
from safetensors.torch import load_file

from pagedkv import LLM, LLMEngine, SamplingParams
from pagedkv.engine.graphs import Buckets
from pagedkv.engine.model import KVSpec
from tests.engine.layered import Layered, text
from tests.engine.speculation.test_same_tokens import MODELS, assert_same, plain

FULL = KVSpec(2, 1, 8)


class Counting(Layered):
    """Notes the positions of each pass."""

    def __init__(self, *specs):
        super().__init__(*specs)
        self.passes = []

    def forward(self, token_ids, positions, attend):
        self.passes.append(positions.tolist())
        return super().forward(token_ids, positions, attend)


def test_it_rests_in_plain_steps_and_then_reads_each_token_once():
    draft, choices = Counting(FULL), iter([0] * 7 + [1, 1, 0, 0, 1])
    config = {"model": draft}
    engine = LLMEngine(Layered(FULL), speculative_config=config, max_num_batched_tokens=8)
    engine._loop._pacer.choose = lambda _: next(choices)
    engine.add_request("a", text(14), SamplingParams(max_tokens=30))

    def passes(num_steps):
        draft.passes.clear()
        for _ in range(num_steps):
            engine.step()
        return draft.passes

    assert passes(7) == []
    assert passes(1) == [[*range(8)], [*range(8, 16)], [16, 17, 18], [19], [19, 20]]
    assert passes(1) == [[21], [21, 22]]
    assert passes(2) == []
    assert passes(1) == [[23, 24], [25], [25, 26]]


def test_a_batch_that_is_too_large_for_drafts_never_runs_it():
    draft = Counting(FULL)
    llm = LLM(Layered(FULL), speculative_config={"model": draft}, max_num_seqs=65)
    draft.passes.clear()  # those that checked it
    prompts = [text(2, seed) for seed in range(65)]
    llm.generate(prompts, SamplingParams(max_tokens=5), use_tqdm=False)
    assert (llm.stats().num_generated_tokens, draft.passes) == (65 * 5, [])


def run_with_pauses(kind, seed):
    """The model drafts for itself, so a draft is wrong only if some K or V was."""
    rng = random.Random(seed)
    model, prompts, params, expected = plain(kind)
    engine = LLMEngine(
        model,
        speculative_config={"model": model},
        block_size=2,
        num_blocks=22,
        max_num_seqs=4,
        max_num_batched_tokens=12,
        max_model_len=40,
        async_scheduling=bool(seed % 2),
        kv_offloading_size=0.001,
    )
    engine._loop._pacer.choose = lambda _: rng.choice([0, 2])
    if seed % 2:
        engine._runner._buckets = Buckets(engine._limits)  # pads as a GPU does
    for index in 0, 1, 3:  # they have no stop tokens, which would cut a run of right drafts short
        engine.add_request(str(index), prompts[index], params[index])
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    engine.add_request("0", prompts[0], params[0])
    while engine.has_unfinished_requests():
        outputs += engine.step()
    for output in filter(lambda output: output.finished, outputs):
        assert_same(output, expected[int(output.request_id)])
    stats = engine.stats()
    engine.shutdown()
    return stats


@pytest.mark.parametrize("kind", list(MODELS)[:3])
def test_every_right_draft_holds_after_pauses_hits_forks_and_preemption(kind):
    totals = [run_with_pauses(kind, seed) for seed in range(2)]
    for stats in totals:
        assert stats.num_accepted_tokens == stats.num_draft_tokens > 10
        assert stats.num_cached_tokens > 0
    assert sum(stats.num_preemptions for stats in totals) > 0


@pytest.mark.parametrize("overlaps", [False, True])
def test_its_drafts_are_those_of_a_model_that_has_read_everything(overlaps):
    """Some are wrong, so that a plain step also follows one whose length the host lacks."""
    model, draft = Layered(FULL, FULL), Layered(KVSpec(2, 1, 8, window=6), FULL)
    llm = LLM(model, speculative_config={"model": draft}, block_size=2, async_scheduling=overlaps)
    engine, choices, proposed = llm.llm_engine, itertools.cycle([0, 0, 2, 0, 1, 2]), []
    engine._loop._pacer.choose = lambda _: next(choices)
    propose = engine._runner._propose

    def note(batch, batches):
        drafts = propose(batch, batches)
        proposed.append((batch.token_ids[batch.rows[0], : batch.lengths[0]].tolist(), drafts[0, 0]))
        return drafts

    engine._runner._propose = note
    params = SamplingParams(max_tokens=30, temperature=0)
    llm.generate(text(9), SamplingParams(max_tokens=1), use_tqdm=False)  # cached, and not read
    for store in engine._runner.blocks.layers[2] + engine._runner.blocks.layers[3]:
        store.data.fill_(torch.nan)
    [output] = llm.generate(text(9), params, use_tqdm=False)
    assert output.num_cached_tokens == 8
    assert 0 < llm.stats().num_accepted_tokens < llm.stats().num_draft_tokens
    assert len(proposed) > 8
    for known, first in proposed:
        assert first == draft.logprobs(known)[-1].argmax()


def test_an_exported_file_has_nothing_of_the_request_that_had_its_blocks(tmp_path):
    config = {"model": Layered(FULL), "adaptive": False}
    files = []
    for seed in 1, 2:
        llm = LLM(Layered(FULL), speculative_config=config, block_size=4, num_blocks=3)
        llm.generate(text(9, seed), SamplingParams(max_tokens=4, seed=0), use_tqdm=False)
        assert llm.export_kv(text(9), tmp_path / str(seed)) == 8
        files.append(load_file(tmp_path / str(seed)))
    torch.testing.assert_close(*files)

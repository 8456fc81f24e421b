"""Whatever is drafted, the outputs are those of plain decoding."""

import functools
import random

import pytest
import torch

from pagedkv import LLM, LLMEngine, RequestOutputKind, SamplingParams, StructuredOutputsParams
from pagedkv.engine.graphs import Buckets
from pagedkv.engine.model import KVSpec
from tests.engine.layered import VOCAB, Layered, text

MODELS = {
    "full": [KVSpec(2, 1, 8)],
    "window": [KVSpec(2, 1, 8, window=3), KVSpec(2, 1, 8)],
    "windows alone": [KVSpec(2, 1, 8, window=5)],
    "chunks and a latent": [KVSpec(2, 2, 8, chunk=8), KVSpec(2, 1, 8, 4, latent=True)],
}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 1.5, "logprobs": 2, "n": 2},
    {"top_k": 4, "top_p": 0.9, "min_p": 0.05, "prompt_logprobs": 1},
    {"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.3},
    {"stop_token_ids": [3, 4], "min_tokens": 6, "logit_bias": {3: 4.0}},
    {"stop_token_ids": [5], "n": 3},
]
NGRAM = {"method": "ngram", "adaptive": False}
LOOSE = {"atol": 1e-3, "rtol": 0}


class Oracle:
    """Knows the right outputs, and spoils some of its drafts. It also checks what it is given."""

    def __init__(self, model, texts, rng):
        self.model, self.texts, self.rng = model, texts, rng

    def propose(self, batch, hidden):
        drafts = torch.zeros(len(batch.rows), batch.num_drafts, dtype=torch.int64)
        for entry, (row, length) in enumerate(zip(batch.rows, batch.lengths, strict=True)):
            known = batch.token_ids[row, :length].tolist()
            if length and self.rng.random() < 0.1:
                scores = self.model.compute_logits(hidden[entry]).log_softmax(0)
                torch.testing.assert_close(scores, self.model.logprobs(known[:-1])[-1], **LOOSE)
                assert batch.last_token_ids[entry] == known[-1]
            right = next((each for each in self.texts if each[:length] == known), [])[length:]
            for index in range(batch.num_drafts):
                is_right = index < len(right) and self.rng.random() < 0.8
                wrong = self.rng.choice([-1, 2**40, self.rng.randrange(VOCAB)])
                drafts[entry, index] = right[index] if is_right else wrong
        return drafts


@functools.cache
def plain(kind):
    """A model, some requests, and their outputs."""
    model, rng = Layered(*MODELS[kind]), random.Random(0)
    prompts = [text(9)[: rng.choice([0, 9])] + text(rng.randint(1, 5), i) for i in range(6)]
    params = [
        SamplingParams(max_tokens=rng.randint(12, 20), seed=seed, **options)
        for seed, options in enumerate(OPTIONS)
    ]
    return model, prompts, params, LLM(model).generate(prompts, params, use_tqdm=False)


def assert_same(ours, theirs):
    for left, right in zip(ours.outputs, theirs.outputs, strict=True):
        for name in "token_ids", "text", "finish_reason", "stop_reason":
            assert getattr(left, name) == getattr(right, name)
        for one, other in zip(left.logprobs or (), right.logprobs or (), strict=True):
            scores = [{token: each[token].logprob for token in each} for each in (one, other)]
            assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert len(ours.prompt_logprobs or ()) == len(theirs.prompt_logprobs or ())


def run_at_random(seed):
    rng = random.Random(seed)
    model, prompts, params, expected = plain(list(MODELS)[seed % len(MODELS)])
    texts = [each.prompt_token_ids + one.token_ids for each in expected for one in each.outputs]
    configs = [
        {"proposer": Oracle(model, texts, rng)},
        {"method": "ngram"},
        {"model": rng.choice([model, Layered(KVSpec(2, 1, 8), KVSpec(2, 1, 8, shares=0))])},
    ]
    engine = LLMEngine(
        model,
        speculative_config=configs[seed % len(configs)],
        block_size=rng.choice([2, 4]),
        num_blocks=rng.choice([20, 24]),
        max_num_seqs=rng.choice([3, 5]),
        max_num_batched_tokens=rng.choice([12, 64]),
        max_model_len=40,
        async_scheduling=rng.random() < 0.75,
        kv_offloading_size=rng.choice([None, 0.001]),
    )
    shapes = engine._runner._draft_shapes
    engine._loop._pacer.choose = lambda n: rng.choice([0, *shapes.choices[shapes.size_for(n)] * 3])
    if rng.random() < 0.5:
        engine._runner._buckets = Buckets(engine._limits)  # pads as a GPU does
    waiting, outputs = rng.sample(range(len(prompts)), len(prompts)), {}
    num_aborts = 2
    while waiting or engine.has_unfinished_requests():
        if waiting and rng.random() < 0.6:
            index = waiting.pop()
            engine.add_request(str(index), prompts[index], params[index])
        if num_aborts and rng.random() < 0.1 and (running := sorted(engine._loop.unfinished())):
            num_aborts -= 1
            waiting.append(int(rng.choice(running)))  # it comes again, and finds its own blocks
            engine.abort_request(str(waiting[-1]))
        outputs |= {int(output.request_id): output for output in engine.step()}
    for index, right in enumerate(expected):
        assert_same(outputs[index], right)
    stats = engine.stats()
    engine._keeper.flush()
    engine._tables.check()
    assert engine._tables.num_free_blocks == engine._tables.num_blocks
    engine.shutdown()
    return stats


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 30), marks=pytest.mark.slow)])
def test_random_drafts_aborts_preemption_and_overlap_change_nothing(seeds):
    totals = [run_at_random(seed) for seed in seeds]
    assert sum(each.num_preemptions for each in totals) > 0
    num_accepted = sum(each.num_accepted_tokens for each in totals)
    assert 10 * len(seeds) < num_accepted < sum(each.num_draft_tokens for each in totals)


@pytest.fixture(scope="module")
def toy():
    return LLM("toy", device="cpu")


@pytest.fixture(scope="module")
def twin():
    """The toy with itself as its draft model, so that every draft is right."""
    config = {"model": "toy", "adaptive": False}
    return LLM("toy", device="cpu", speculative_config=config, async_scheduling=True)


def compare(llm, plain_llm, prompt="To be", **options):
    """The output, and by how much the drafts, the accepted and the generated tokens have grown."""
    params, before = SamplingParams(seed=1, ignore_eos=True, **options), llm.stats()
    [output] = llm.generate(prompt, params, use_tqdm=False)
    assert_same(output, *plain_llm.generate(prompt, params, use_tqdm=False))
    after = llm.stats()
    assert after.num_free_blocks == after.num_blocks
    names = "num_draft_tokens", "num_accepted_tokens", "num_generated_tokens"
    return output.outputs[0], [getattr(after, name) - getattr(before, name) for name in names]


def test_a_draft_model_shares_the_noise_and_the_penalties(twin, toy):
    options = {"temperature": 1.5, "top_k": 50, "frequency_penalty": 1, "max_tokens": 20}
    for _ in range(2):  # the second finds its prompt in the prefix cache
        assert compare(twin, toy, "abc" * 7, **options)[1] == [16, 16, 20]


def test_a_stop_string_ends_a_run_in_the_middle(twin, toy):
    options = {"max_tokens": 20, "logit_bias": dict.fromkeys(range(97, 123), 30)}
    whole = compare(twin, toy, **options)[0].text
    output, (_, num_accepted, num_generated) = compare(twin, toy, stop=whole[2:5], **options)
    assert (output.text, len(output.token_ids)) == (whole[:2], 5)
    assert (num_accepted, num_generated) == (3, 5)


def test_a_grammar_holds_when_it_joins_steps_with_wrong_drafts(toy):
    free = SamplingParams(max_tokens=40, seed=0, ignore_eos=True)
    digits = StructuredOutputsParams(regex="[0-9]{5}")
    held = SamplingParams(max_tokens=9, seed=0, structured_outputs=digits)
    engine = LLMEngine("toy", device="cpu", speculative_config=NGRAM, async_scheduling=True)
    outputs = {}
    engine.add_request("free", "a", free)
    engine.step(), engine.step()
    engine.add_request("held", "b", held)
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    expected = toy.generate(["a", "b"], [free, held], use_tqdm=False)
    assert_same(outputs["free"], expected[0])
    assert_same(outputs["held"], expected[1])


def test_deltas_join_and_a_sleep_loses_nothing(twin, toy):
    params = {"max_tokens": 24, "seed": 2, "ignore_eos": True}
    engine, deltas = twin.llm_engine, []
    engine.add_request("a", "x", SamplingParams(**params, output_kind=RequestOutputKind.DELTA))
    while engine.has_unfinished_requests():
        deltas += [output.outputs[0].token_ids for output in engine.step()]
        if len(deltas) == 2:
            engine.sleep()
            engine.wake_up()
    [expected] = toy.generate("x", SamplingParams(**params), use_tqdm=False)
    assert [token for delta in deltas for token in delta] == expected.outputs[0].token_ids
    assert list(map(len, deltas)) == [1, 8, 1, 8, 6]


def test_ngram_finds_a_match_among_cached_tokens(toy):
    llm = LLM("toy", device="cpu", block_size=4, speculative_config=NGRAM)
    prompt = [1, 2, *[7] * 10, 3, 1, 2]  # all that repeats is in the first three blocks
    llm.generate([[9] * 20, prompt], SamplingParams(max_tokens=1), use_tqdm=False)
    llm.llm_engine._runner._rows.all_tokens.data.zero_()
    output, counts = compare(llm, toy, prompt, max_tokens=9, logit_bias={7: 100})
    assert (output.token_ids, counts) == ([7] * 9, [7, 7, 9])


def test_an_fp8_cache_and_exported_blocks(tmp_path):
    options = {"device": "cpu", "kv_cache_dtype": "fp8", "block_size": 4, "num_blocks": 16}
    llm = LLM("toy", speculative_config={"model": "toy", "adaptive": False}, **options)
    assert llm.export_kv("abcdefghi", tmp_path / "kv") == 8
    llm.reset_prefix_cache()
    assert llm.import_kv(tmp_path / "kv") == 8
    assert compare(llm, LLM("toy", **options), "abcdefghi", max_tokens=9)[1] == [7, 7, 9]


@pytest.mark.slow
def test_the_triton_kernels_give_the_same_tokens(toy):
    config = {"model": "toy", "adaptive": False, "num_speculative_tokens": 2}
    limits = {"max_num_seqs": 2, "max_model_len": 32, "num_blocks": 4, "async_scheduling": True}
    llm = LLM("toy", attention_backend="triton", speculative_config=config, **limits)
    bias = {"logit_bias": {1: 20, 2: 20}}
    assert compare(llm, toy, [1, 1, 2, 1, 2, 2], max_tokens=5, **bias)[1] == [2, 2, 5]


@pytest.mark.slow
def test_a_model_in_transformers_code():
    from transformers import AutoModelForCausalLM, GPT2Config

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, n_positions=64)
    model = AutoModelForCausalLM.from_config(config).eval()
    llm = LLM(model, speculative_config={"model": model, "adaptive": False})
    assert compare(llm, LLM(model), [1, 2, 3], max_tokens=9)[1] == [7, 7, 9]


@pytest.mark.slow
def test_the_servers_metrics_show_the_acceptance():
    from tests.server.live import serve

    with serve("toy", engine_options={"speculative_config": NGRAM}) as live:
        live.fetch("/v1/completions", {"prompt": "a", "max_tokens": 9, "logit_bias": {"97": 100}})
        names = (f"spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted"))
        assert [live.metrics()[name, "toy"] for name in names] == [7, 7]

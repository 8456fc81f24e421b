"""Padding to fixed shapes, and all that only a GPU has: graphs, its stream and its memory."""

import gc
import random
import types

import pytest
import torch

from pagedkv import LLM, LLMEngine, RequestOutputKind, SamplingParams
from pagedkv.engine import pool
from pagedkv.engine.graphs import Buckets
from pagedkv.engine.limits import Limits
from pagedkv.engine.logprobs import LogprobTensors
from pagedkv.engine.model import load_model
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import InvalidArgumentError

SMALL = {"max_num_seqs": 50, "max_num_batched_tokens": 100, "max_model_len": 256, "block_size": 16}


def requests(count=60, **options):
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=rng.choice([1, 3, 16, 40, 130])) for _ in range(count)]
    params = [
        SamplingParams(max_tokens=rng.randint(1, 40), seed=index, n=1 + index % 2, **options)
        for index in range(count)
    ]
    return prompts, params


def run(llm, count=60, **options):
    return llm.generate(*requests(count, **options), use_tqdm=False)


def tokens(outputs):
    return [[completion.token_ids for completion in output.outputs] for output in outputs]


@pytest.mark.parametrize(("num_seqs", "budget"), [(1, 1), (50, 50), (50, 777), (256, 4096)])
def test_every_step_has_a_shape_with_little_padding(num_seqs, budget):
    shapes = Buckets(Limits(16, 64, num_seqs, budget)).largest_first()
    assert len(shapes) < 50
    for is_decode, largest in [(True, num_seqs), (False, budget)]:
        sizes = [shape.num_tokens for shape in shapes if shape.is_decode == is_decode]
        assert max(sizes) == largest
        for count in range(1, largest + 1):
            assert min(size for size in sizes if size >= count) <= max(
                min(2 * count + 30, count + 63), 1.25 * count
            )


@pytest.mark.parametrize(("num_heads", "budget"), [(16, None), (32, 1024)])
def test_a_wide_model_gets_a_smaller_token_budget_beside_streams(num_heads, budget):
    sizes = {"num_layers": 1, "num_kv_heads": 8, "head_dim": 128, "max_model_len": 64}
    model = types.SimpleNamespace(num_heads=num_heads, **sizes)
    for options, expected in [({}, (4096, budget)), ({"max_num_batched_tokens": 99}, (99, None))]:
        limits = Limits.choose(EngineOptions(**options), torch.device("cuda"), model)
        assert (limits.max_num_batched_tokens, limits.max_tokens_beside_streams) == expected


@pytest.mark.parametrize(("kind", "num_steps"), [("FINAL_ONLY", 1), ("DELTA", 4)])
def test_a_prompt_takes_short_steps_only_beside_a_stream(kind, num_steps, monkeypatch):
    limits = Limits(16, 256, 4, 128, max_tokens_beside_streams=26)
    monkeypatch.setattr(Limits, "choose", lambda *_: limits)
    engine = LLM("toy", device="cpu", num_blocks=32).llm_engine
    params = SamplingParams(max_tokens=9, ignore_eos=True, output_kind=RequestOutputKind[kind])
    engine.add_request("running", [1], params)
    engine.step()
    engine.add_request("long", [2] * 100, SamplingParams(max_tokens=1))
    seen = ["long" in [output.request_id for output in engine.step()] for _ in range(5)]
    assert seen.index(True) + 1 == num_steps


def test_padding_changes_no_token():
    plain, padded = (LLM("toy", device="cpu", num_blocks=24, **SMALL) for _ in range(2))
    padded.llm_engine._runner._buckets = Buckets(padded.llm_engine._limits)
    assert tokens(run(padded, 12)) == tokens(run(plain, 12))


def test_sampling_apart_from_the_forward_pass_changes_no_result(device):
    fused, apart = (LLM("toy", device=device, num_blocks=24, **SMALL) for _ in range(2))
    runner = apart.llm_engine._runner
    runner.launch = lambda step: runner.sample(runner.forward(step))
    asked = {"logprobs": 2, "prompt_logprobs": 1, "frequency_penalty": 1}
    assert run(apart, 6, **asked) == run(fused, 6, **asked)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"num_blocks": 40}, {"enforce_eager": True}, {"attention_backend": "torch"}],
    ids=str,
)
def test_the_gpu_gives_the_tokens_and_logprobs_of_the_cpu(options):
    asked = {"logprobs": 20, "prompt_logprobs": 2, "temperature": 0, "presence_penalty": 0.5}
    expected = run(LLM("toy", device="cpu", **SMALL), **asked)
    outputs = run(LLM("toy", **SMALL, **options), **asked)
    assert tokens(outputs) == tokens(expected)
    for ours, theirs in zip(outputs, expected, strict=True):
        assert scores(ours) == pytest.approx(scores(theirs), abs=1e-3)


def scores(output):
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [output.outputs[0].cumulative_logprob, *(entry[token].logprob for token, entry in pairs)]


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_nothing_compiles_or_syncs_after_start_up(monkeypatch, enforce_eager):
    import triton

    llm = LLM("toy", dtype="bfloat16", num_blocks=100, enforce_eager=enforce_eager, **SMALL)
    compiled = []
    hook = lambda **facts: compiled.append(facts["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(llm, top_p=0.9, repetition_penalty=1.2, logprobs=2, prompt_logprobs=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


@pytest.mark.gpu
def test_two_engines_take_turns():
    expected = tokens(run(LLM("toy", **SMALL), 8))
    engines = [LLMEngine("toy", **SMALL) for _ in range(2)]
    results = [{}, {}]
    for engine in engines:
        for index, (prompt, params) in enumerate(zip(*requests(8), strict=True)):
            engine.add_request(str(index), prompt, params)
    while any(engine.has_unfinished_requests() for engine in engines):
        for engine, latest in zip(engines, results, strict=True):
            latest.update((int(output.request_id), output) for output in engine.step())
    for latest in results:
        assert tokens(latest[index] for index in range(8)) == expected


@pytest.mark.gpu
def test_shutdown_returns_the_memory():
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    llm = LLM("toy", kv_cache_memory_bytes=2**30, **SMALL)
    run(llm, 4)
    assert torch.cuda.memory_reserved() > before + 2**30
    llm.shutdown()
    assert torch.cuda.memory_reserved() < before + 2**27  # torch keeps a stream's cuBLAS workspace


@pytest.mark.gpu
def test_too_little_memory_is_refused():
    with pytest.raises(InvalidArgumentError, match="gpu_memory_utilization"):
        LLM("toy", gpu_memory_utilization=1e-6, **SMALL)


def toy_with_vocabulary(vocab_size, device):
    """The toy's layers, whose kernels are compiled already, under a head in plain torch."""
    model = load_model("toy", device=device).model
    table = torch.randn(vocab_size, 64, generator=torch.Generator().manual_seed(0)).to(device)
    model.vocab_size, model.weights = vocab_size, model.weights._replace(embedding=table)
    model.compute_logits = lambda hidden: hidden @ table.T
    return model


def run_worst_steps(llm, count):
    """Every row and every token of a step scored, and then a step of one prompt's tokens."""
    params = SamplingParams(max_tokens=2, ignore_eos=True, logprobs=count, prompt_logprobs=count)
    for prompts in ([[index, 1] for index in range(SMALL["max_num_seqs"])], [list(range(101))]):
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert [len(output.outputs[0].logprobs) for output in outputs] == [2] * len(prompts)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [20, -1])
def test_the_pool_leaves_room_for_the_worst_step(monkeypatch, count):
    monkeypatch.setattr(pool, "GPU_POOL_SEQUENCES", 2**20)  # only memory limits the pool
    entry = LogprobTensors.entry  # the host need not make an object for each of 38 million scores
    monkeypatch.setattr(LogprobTensors, "entry", lambda self, line, _: entry(self, line, 1))
    model, budget = toy_with_vocabulary(151_936, "cuda"), 6 * 2**30
    gc.collect()
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    # Beyond this, torch raises as it would on a card that is full.
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + budget) / total)
    try:
        llm = LLM(model, gpu_memory_utilization=budget / total, max_logprobs=count, **SMALL)
        assert llm.llm_engine._runner._cache.nbytes > budget / 6
        run_worst_steps(llm, count)
        llm.shutdown()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

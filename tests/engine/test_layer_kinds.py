"""Every kind of layer gives the logprobs that it gives with no cache."""

import pytest
import torch

from pagedkv import LLM, SampledAttention
from pagedkv.engine.graphs import Buckets
from pagedkv.engine.model import KVSpec, StateSpec
from pagedkv.errors import InvalidArgumentError
from tests.engine.layered import STATE, Layered, generate_and_check, text

FULL, WINDOW, CHUNK = KVSpec(2, 1, 16), KVSpec(2, 1, 16, window=6), KVSpec(2, 1, 16, chunk=8)
LATENT = KVSpec(4, 1, 48, 32, latent=True)
MODELS = {
    "shapes": [FULL, KVSpec(6, 2, 8), KVSpec(2, 2, 24, 16)],
    "window": [WINDOW, WINDOW],
    "chunk": [CHUNK, FULL],
    "windows and full": [WINDOW, WINDOW, FULL, KVSpec(2, 2, 16, window=11)],
    "shares": [WINDOW, FULL, KVSpec(4, 1, 16, window=9, shares=0), KVSpec(2, 1, 16, shares=1)],
    "latent": [LATENT, LATENT],
    "hybrid": [STATE, FULL, STATE],
    "state alone": [STATE, STATE],
    "everything": [STATE, WINDOW, LATENT, CHUNK, KVSpec(2, 1, 16, chunk=4, shares=1)],
}
SMALL = {"block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 14, "max_model_len": 64}
PROMPTS = [text(21), text(1), text(16, 1), text(21) + text(9, 2), text(7, 3)]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_chunked_prompts_and_decodes(name, padded):
    model = Layered(*MODELS[name])
    llm = LLM(model, num_blocks=200, async_scheduling=padded, **SMALL)
    if padded:  # as for CUDA graphs
        llm.llm_engine._runner._buckets = Buckets(llm.llm_engine._limits)
    generate_and_check(llm, model, PROMPTS)


@pytest.mark.parametrize("option", ["sinks", "alibi_slopes"])
def test_options_for_each_head(option):
    model = Layered(FULL, WINDOW, CHUNK, per_head=[option])
    generate_and_check(LLM(model, **SMALL), model, PROMPTS)
    llm = LLM(model, sampled_attention=SampledAttention("prop", 8, 64), **SMALL)
    with pytest.raises(InvalidArgumentError, match=f"sampled_attention does not support {option}"):
        generate_and_check(llm, model, PROMPTS)


def test_decodes_apart_from_prompts():
    model = Layered(*MODELS["everything"])
    llm = LLM(model, sampled_attention=SampledAttention("prop", 8, 64), **SMALL)
    generate_and_check(llm, model, PROMPTS)


def test_a_latent_is_cached_alone():
    llm = LLM(Layered(LATENT, LATENT), kv_cache_memory_bytes=10 * 2 * 4 * 48 * 4, **SMALL)
    assert llm.llm_engine.stats().num_blocks == 10


def test_the_block_size_divides_a_chunk():
    model = Layered(KVSpec(1, 1, 8, chunk=12))
    assert LLM(model).llm_engine.stats().block_size == 4
    assert LLM(model, block_size=5, max_model_len=12).llm_engine.stats().block_size == 5
    with pytest.raises(InvalidArgumentError, match="block_size must divide 12"):
        LLM(model, block_size=5)


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: KVSpec(3, 2, 8), "multiple"),
        (lambda: KVSpec(2, 2, None), "head_dim"),
        (lambda: KVSpec(2, 2, 8, window=0), "window"),
        (lambda: KVSpec(2, 2, 8, window=4, chunk=4), "not both"),
        (lambda: KVSpec(2, 1, 8, latent=True), "v_head_dim"),
        (lambda: KVSpec(2, 2, 8, 4, latent=True), "num_kv_heads=1"),
        (lambda: StateSpec((3, 4), torch.float32), "tuple of shapes"),
        (lambda: StateSpec(((3,), (4,)), (torch.float32,)), "one for each"),
        (lambda: LLM(Layered(FULL, "full")), "layer_specs"),
        (lambda: LLM(Layered(KVSpec(2, 1, 16, shares=1), FULL)), "earlier layer"),
        (lambda: LLM(Layered(STATE, KVSpec(2, 1, 16, shares=0))), "earlier layer"),
        (lambda: LLM(Layered(FULL, KVSpec(2, 1, 8, shares=0))), "must agree"),
    ],
)
def test_a_bad_spec_is_refused(make, fault):
    with pytest.raises(InvalidArgumentError, match=fault):
        make()


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda attend, x: attend(0, x, x, x), "window must be at most 6"),
        (lambda attend, x: attend(0, x, x, x, window=7), "window must be at most 6"),
        (lambda attend, x: attend(0, x, x, None, window=6), "v must be a tensor"),
        (lambda attend, x: attend(0, x, x, x, window=6, sinks=x[0]), "sinks must be a tensor"),
        (lambda attend, x: attend(1, x, x, x), "v must be None"),
        (lambda attend, x: attend(1, x, x, None, rope=()), "rope"),
        (lambda attend, x: attend(2, x, x, None), "k must be None"),
        (lambda attend, x: attend(3, x, x, x), "attention layers"),
        (lambda attend, x: attend(-1, x, x, x), "attention layers"),
        (lambda attend, x: attend.state(0), "no StateSpec"),
    ],
)
def test_a_call_that_breaks_its_spec_is_refused(call, fault):
    model = Layered(WINDOW, LATENT, KVSpec(2, 1, 16, shares=0), STATE)
    model.forward = lambda tokens, _, attend: call(attend, torch.zeros(len(tokens), 1, 16))
    with pytest.raises(InvalidArgumentError, match=fault):
        generate_and_check(LLM(model, **SMALL), model, PROMPTS)

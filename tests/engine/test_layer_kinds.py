"""Every kind of layer gives the logprobs that it gives with no cache."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from pagedkv import LLM, SampledAttention, SamplingParams
from pagedkv.attention import backends
from pagedkv.attention.tiles import prefixes as tiles
from pagedkv.cache import host_memory
from pagedkv.engine import limits, pool
from pagedkv.engine.graphs import Buckets
from pagedkv.engine.inputs import Shape
from pagedkv.engine.keys import own_chunks
from pagedkv.engine.layout import Layout
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import KVSpec, StateSpec
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.rows import DeviceRows
from pagedkv.engine.states import RowStates
from pagedkv.errors import BackendError, InvalidArgumentError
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


def poisoned(llm):
    """Old bytes of a snapshot can read as NaN, so no slot that was not written may count."""
    with torch.inference_mode():
        for caches in llm.llm_engine._runner._cache.layers.values():
            for cache in caches:
                cache.fill_(torch.nan)
    return llm


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_chunked_prompts_and_decodes(name, padded):
    model = Layered(*MODELS[name])
    llm = LLM(model, num_blocks=200, async_scheduling=padded, **SMALL)
    if padded:  # as for CUDA graphs
        llm.llm_engine._runner._buckets = Buckets(llm.llm_engine._limits)
    generate_and_check(llm, model, PROMPTS)


@pytest.mark.parametrize("name", MODELS)
def test_hits_and_samples(name):
    model = Layered(*MODELS[name])
    llm = poisoned(LLM(model, num_blocks=300, async_scheduling=True, **SMALL))
    generate_and_check(llm, model, [text(21)], n=3)
    assert llm.llm_engine._tables.stats().num_cached_blocks
    outputs = generate_and_check(llm, model, [text(21), text(21) + text(9, 2)], n=2)
    assert [output.num_cached_tokens for output in outputs] == [20, 20]


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_preemption(name, prefix_caching):
    model = Layered(*MODELS[name])
    tables = LLM(model, num_blocks=1, **SMALL).llm_engine._tables
    llm = LLM(
        model,
        num_blocks=tables.peak_blocks(24, ahead=1) // tables.num_tables + 2,
        enable_prefix_caching=prefix_caching,
        async_scheduling=True,
        **SMALL,
    )
    generate_and_check(llm, model, [text(3, seed) for seed in range(3)], max_tokens=20, n=2)
    assert llm.llm_engine.stats().num_preemptions or name == "state alone"  # it never grows


@pytest.mark.parametrize("name", MODELS)
def test_an_fp8_cache_only_rounds_k_and_v(name):
    class Rounding(Layered):
        def forward(self, token_ids, positions, attend):
            def rounded(layer, q, *kv, **options):
                kv = (x if x is None else x.to(torch.float8_e4m3fn).to(x.dtype) for x in kv)
                return attend(layer, q, *kv, **options)

            rounded.state = attend.state
            return super().forward(token_ids, positions, rounded)

    def logprobs(model, **options):
        params = SamplingParams(max_tokens=6, logprobs=0, seed=0)
        outputs = LLM(model, **SMALL, **options).generate(PROMPTS, params, use_tqdm=False)
        return [output.outputs[0].cumulative_logprob for output in outputs]

    ours = logprobs(Layered(*MODELS[name]), kv_cache_dtype="fp8")
    assert ours == pytest.approx(logprobs(Rounding(*MODELS[name])), abs=1e-3)


def run_on_triton(monkeypatch, device, specs, prompts, **options):
    """Sharing prefixes pays from one block up, so steps with and without it both run."""
    monkeypatch.setattr(tiles, "MIN_GAIN_BYTES", 0)
    monkeypatch.setattr(tiles, "CASCADE_COST", 1)
    monkeypatch.setattr(tiles, "MEMBER_COST", 0)
    monkeypatch.setattr(tiles, "pass_cost", lambda shape: 1.25)
    model = Layered(*specs, per_head=["sinks"], device=device)
    llm = poisoned(LLM(model, attention_backend="triton", num_blocks=60, **SMALL | options))
    generate_and_check(llm, model, prompts, max_tokens=3, n=2)
    return llm


@pytest.mark.slow
def test_the_triton_kernels_serve_every_kind(monkeypatch, device):
    specs = [STATE, KVSpec(2, 1, 16, window=20), LATENT, KVSpec(2, 1, 16, chunk=32), FULL]
    prompts = [text(37), text(15, 1)]
    options = {"block_size": 16, "max_num_seqs": 3, "max_num_batched_tokens": 24}
    llm = run_on_triton(monkeypatch, device, specs, prompts, **options)
    plans = llm.llm_engine._runner._policy._plans.values()
    assert {plan.share_prefixes for plan in plans if plan._shape.head_dim == 48} == {False, True}


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_in_cuda_graphs(monkeypatch, device, name):
    llm = run_on_triton(monkeypatch, device, MODELS[name], PROMPTS * 2)
    assert llm.llm_engine._runner._graphs is not None


def test_a_snapshot_is_no_key_to_another_librarys_kernels(monkeypatch):
    monkeypatch.setattr(backends, "resolve", lambda name, device: name)
    with pytest.raises(BackendError, match="enable_prefix_caching=False"):
        LLM(Layered(STATE, FULL), attention_backend="flashinfer")


def test_large_states_get_fewer_rows(monkeypatch):
    monkeypatch.setattr(limits, "CPU_BYTES_FOR_STATES", 5 * STATE.nbytes)
    for options, num_rows in [({}, 2), ({"max_num_seqs": 7}, 7)]:
        assert LLM(Layered(STATE, STATE), **options).llm_engine._limits.max_num_seqs == num_rows
    with pytest.raises(InvalidArgumentError, match="recurrent state of max_num_seqs=7"):
        LLM(Layered(StateSpec(((2**40,),), torch.float32), FULL), max_num_seqs=7)


def test_a_mistral_with_a_window_of_16_runs_in_a_pool_of_128_tokens(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 31}
    config = transformers.MistralConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=1, sliding_window=16
    )
    config.initializer_range = 0.3
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.MistralForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    llm = LLM(tmp_path, device="cpu", block_size=16, num_blocks=8, max_model_len=512)
    prompts = [text(300), text(10, 1), text(140, 2)]
    params = SamplingParams(max_tokens=130, ignore_eos=True, logprobs=0, seed=0)
    for prompt, output in zip(prompts, llm.generate(prompts, params, use_tqdm=False), strict=True):
        (ours,) = output.outputs
        tokens = torch.tensor([*prompt, *ours.token_ids])
        logprobs = model(tokens[None]).logits[0, -131:-1].log_softmax(-1)
        assert len(ours.token_ids) == 130
        expected = logprobs.gather(1, tokens[-130:, None]).sum().item()
        assert ours.cumulative_logprob == pytest.approx(expected, abs=1e-2)


def test_num_blocks_counts_the_tokens_of_all_layers():
    model = Layered(FULL, FULL, WINDOW)
    llm = LLM(model, num_blocks=6, **SMALL)
    assert llm.llm_engine._tables.num_tables == 3
    generate_and_check(llm, model, [text(21)], max_tokens=3)
    stats = llm.llm_engine.stats()
    assert stats.num_blocks == stats.num_free_blocks == 6
    assert stats.num_blocks_at_peak == 5  # the window gave some back
    with pytest.raises(InvalidArgumentError, match=r"\(num_blocks=6 for each group of layers\)"):
        llm.generate([text(40)], use_tqdm=False)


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


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", ["prop", "flash"])
def test_sampled_attention_reads_nothing_behind_a_window(device, backend, method):
    model = Layered(WINDOW, CHUNK, STATE, device=device)
    sampled = SampledAttention(method, 16, 2)
    llm = LLM(model, num_blocks=99, attention_backend=backend, sampled_attention=sampled, **SMALL)
    params = SamplingParams(max_tokens=2, logprobs=0)
    llm.generate([text(21)], params, use_tqdm=False)
    with torch.inference_mode():  # a hit has block 0 in place of those behind its windows
        llm.llm_engine._runner._cache.data[0].fill_(255)
    (output,) = llm.generate([text(21)], params, use_tqdm=False)
    assert output.num_cached_tokens == 20
    assert output.outputs[0].cumulative_logprob > -100


def test_what_a_graph_captures_reads_no_value_on_the_host():
    """Tensors on the meta device have no values, so a sync would raise."""
    sizes, meta = Limits(4, 64, 4, 14), torch.device("meta")
    shape = Shape(14, 4, is_decode=False)
    batch = DeviceRows(sizes, meta, use_triton=False, num_groups=2).gather(shape, 1)
    assert own_chunks(batch, shape, 8, 4).block_tables.shape == (9, 2)
    assert RowStates(Layout([STATE], sizes, torch.float32), 4, meta).indices(batch).shape == (4,)


def test_a_latent_is_cached_alone():
    llm = LLM(Layered(LATENT, LATENT), kv_cache_memory_bytes=10 * 2 * 4 * 48 * 4, **SMALL)
    assert llm.llm_engine.stats().num_blocks == 10


@pytest.mark.parametrize("limit", ["option", "host", "gpu"])
def test_memory_for_less_than_a_block_of_each_group_is_refused(monkeypatch, limit):
    layout = Layout([FULL, WINDOW], Limits(**SMALL), torch.float32)
    monkeypatch.setattr(pool, "_step_bytes", lambda *_: 0)
    for name in "LOGPROB_BYTES", "GRAPH_BYTES_PER_LAYER":
        monkeypatch.setattr(pool, name, 0)
    for name in "SHARE_OF_FREE_MEMORY", "CPU_SHARE_OF_FREE_MEMORY":
        monkeypatch.setattr(pool, name, 1)

    def choose(num_bytes):
        monkeypatch.setattr(host_memory, "free_bytes", lambda: num_bytes)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (num_bytes, 2**30))
        options = EngineOptions(kv_cache_memory_bytes=num_bytes if limit == "option" else None)
        device = torch.device("cpu" if limit == "host" else "cuda")
        loaded = SimpleNamespace(device=device, model=Layered(FULL, WINDOW))
        runner = SimpleNamespace(layout=layout)
        return pool.choose_num_blocks(runner, loaded, options, Limits(**SMALL), 0)

    with pytest.warns(RuntimeWarning) if limit == "host" else contextlib.nullcontext():
        assert choose(2 * layout.block_bytes) == layout.num_tables == 2
    with pytest.raises(InvalidArgumentError, match=r"no memory is left|a pool has 2 to"):
        choose(2 * layout.block_bytes - 1)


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
    llm = LLM(model, **SMALL)  # first, or the check at start-up would refuse the model
    model.forward = lambda tokens, _, attend: call(attend, torch.zeros(len(tokens), 1, 16))
    with pytest.raises(InvalidArgumentError, match=fault):
        generate_and_check(llm, model, PROMPTS)

"""The operators under `torch.compile`, and the custom ops that it sees."""

from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from pagedkv.attention import dispatch, fmha, merge_states, paged_decode, paged_prefill, write_kv
from pagedkv.attention.flash_attn import flash_attn_with_kvcache
from pagedkv.cache import KVCache
from tests.attention.reference import make_batch, make_plan


def step_of(batch, backend, **sizes):
    plan = make_plan(batch, **sizes)
    options = {"backend": backend, "return_lse": True}

    def step(q, k_cache, v_cache, tables, seq_lens, query_starts):
        slots = tables[:, 0] * 16
        write_kv(q[:, :1], q[:, 1:], k_cache, v_cache, slots, k_scale=2.0, backend=backend)
        plan.update(tables, seq_lens)
        paged = (q * 2, k_cache, v_cache, tables, seq_lens)
        parts = [
            paged_decode(*paged, plan=plan, k_scale=2.0, **options),
            paged_prefill(*paged, query_starts, window=5, **options),
        ]
        outs, lses = (torch.stack(results) for results in zip(*parts, strict=True))
        dense = fmha(q[None], q[None], q[None], causal=True, backend=backend)
        return *merge_states(outs, lses, backend=backend), dense

    return step


def new_batch(device):
    batch = make_batch(device, [40, 7], heads=(2, 1))
    batch.k_cache.nan_to_num_()
    batch.v_cache.nan_to_num_()
    return batch


@pytest.mark.parametrize("sizes", [{}, {"max_seq_len": 40}], ids=["split", "whole rows"])
def test_a_full_graph_gives_the_eager_results(device, backend, sizes):
    eager, traced = new_batch(device), new_batch(device)
    compiler = "inductor" if device.type == "cuda" else "aot_eager"  # which needs no C++ compiler
    torch.compiler.reset()
    step = torch.compile(step_of(traced, backend, **sizes), fullgraph=True, backend=compiler)
    torch.testing.assert_close(step(*traced.prefill), step_of(eager, backend)(*eager.prefill))
    assert torch.equal(traced.k_cache, eager.k_cache)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_compiled_function_serves_each_layer_of_an_mla_cache(device, dynamic):
    tables, seq_lens = torch.tensor([[2]], device=device), torch.tensor([1], device=device)

    def step(k, k_cache, v_cache):
        write_kv(k, k[..., :32], k_cache, v_cache, tables[0] * 16, backend="torch")
        return paged_decode(k, k_cache, v_cache, tables, seq_lens, backend="torch")

    torch.compiler.reset()
    step = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    cache = KVCache(3, 4, 16, 1, 48, v_head_dim=32, mla=True, device=device)
    keys = [torch.randn(1, 1, 48, device=device) for _ in range(3)]
    for layer, k in enumerate(keys):
        torch.testing.assert_close(step(k, *cache.layer(layer)), k[..., :32])
    assert all(torch.equal(cache.layer(layer)[0][2, 0], k[0]) for layer, k in enumerate(keys))


def test_the_custom_ops_pass_opcheck(device):
    pytest.importorskip("triton")
    batch, calls = new_batch(device), []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("pagedkv."):
                calls.append((target, args, kwargs))
            return super().call_function(target, args, kwargs)

    step = step_of(batch, "triton" if device.type == "cuda" else "torch")
    graph = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(*batch.prefill)
    Recorder(graph).run(*batch.prefill)
    names = {target.name().split("::")[1] for target, _, _ in calls}
    assert names >= {"_attend", "_merge_states", "_schedule", "_write_kv"}
    for target, args, kwargs in calls:
        torch.library.opcheck(target, args, kwargs)


NEEDS_NEW_TORCH = pytest.mark.xfail(
    torch.__version__ < "2.14",
    reason="torch 2.11 cannot trace writes to these two inputs of one storage, and says so",
    raises=RuntimeError,
)
LAYOUTS = {
    "halves": ((2, 4, 16, 3, 8), lambda kv: (kv[0], kv[1])),
    "interleaved": ((4, 2, 16, 3, 8), lambda kv: (kv[:, 0], kv[:, 1])),
    "head-major": ((2, 4, 3, 16, 8), lambda kv: (kv[0].transpose(1, 2), kv[1].transpose(1, 2))),
}


def write_then_decode(q, k_cache, v_cache, tables, seq_lens):
    write_kv(q + 1, q * 2, k_cache, v_cache, tables[:, 0] * 16 + seq_lens - 1)
    return paged_decode(q, k_cache, v_cache, tables, seq_lens)


def drop_in(q, k_cache, v_cache, tables, seq_lens):
    q = q[:, None]
    return flash_attn_with_kvcache(
        q, k_cache, v_cache, q + 1, q * 2, cache_seqlens=seq_lens, block_table=tables
    )


def two_rows(device):
    tables = torch.tensor([[0, 1], [2, 3]], dtype=torch.int32, device=device)
    return tables, torch.tensor([3, 5], dtype=torch.int32, device=device)


def with_inductor(function, dynamic=True):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="inductor")


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("step", [write_then_decode, drop_in])
@pytest.mark.parametrize(
    ("layout", "sliced"),
    [
        ("halves", "outside"),
        ("halves", "inside"),
        ("interleaved", "inside"),
        ("head-major", "inside"),
    ],
)
def test_inductor_writes_to_views_of_one_tensor(device, layout, sliced, step, mode):
    shape, split = LAYOUTS[layout]
    rows, q = two_rows(device), torch.randn(2, 3, 8, device=device)
    eager = torch.randn(3, *shape, device=device)
    traced = eager.clone()
    whole = with_inductor(lambda q, kv, *rows: step(q, *split(kv), *rows))
    parts = with_inductor(step)
    with mode():
        for layer in (1, 2, 0):
            expected = step(q, *split(eager[layer]), *rows)
            kv = traced[layer]
            out = whole(q, kv, *rows) if sliced == "inside" else parts(q, *split(kv), *rows)
            assert torch.equal(traced, eager)
            torch.testing.assert_close(out, expected)


@pytest.mark.slow
@pytest.mark.parametrize("one_tensor", [False, True])
def test_inductor_neither_copies_a_layer_nor_compiles_for_each(device, one_tensor):
    layers = torch.randn(12, 2, 4, 16, 3, 8, device=device)
    values = (layers if one_tensor else layers.clone())[:, int(one_tensor)]
    k, slots = torch.randn(5, 3, 8, device=device), torch.arange(5, device=device)
    write = with_inductor(lambda k_cache, v_cache: write_kv(k, k, k_cache, v_cache, slots))
    with mock.patch.object(dispatch, "_run_write", wraps=dispatch._run_write) as run:
        for k_cache, v_cache in zip(layers[:, 0], values, strict=True):
            write(k_cache, v_cache)
            assert run.call_args.args[0].v_cache.data_ptr() == v_cache.data_ptr()
            assert torch.equal(k_cache[0, :5], k)
            assert torch.equal(v_cache[0, :5], k)


@pytest.mark.slow
@pytest.mark.parametrize("part", [0, 1])
def test_inductor_fills_a_view_of_an_output_for_any_batch_size(device, part):
    def step(q, k_cache, v_cache, seq_lens, outs):
        paged_decode(q, k_cache, v_cache, None, seq_lens, out=outs[1])

    compiled = with_inductor(step)
    for size in range(2, 14):
        q, seq_lens = torch.randn(size, 3, 8, device=device), torch.full((size,), 5, device=device)
        caches = [torch.randn(size, 16, 3, 8, device=device) for _ in "kv"]
        eager, traced = (torch.ones(2, 2, *q.shape, device=device) for _ in range(2))
        step(q, *caches, seq_lens, eager[part])
        compiled(q, *caches, seq_lens, traced[part])
        torch.testing.assert_close(traced, eager)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_writes_to_a_cache_that_is_kept_as_bytes(device, dynamic):
    def write(k, kv):
        write_kv(k, k * 2, *kv.view(torch.float16), torch.arange(5, device=device))

    k = torch.randn(5, 3, 8, device=device).half()
    eager, traced = (torch.zeros(3, 2, 4, 16, 3, 16, device=device).byte() for _ in range(2))
    compiled = with_inductor(write, dynamic=dynamic)
    for layer in (1, 2, 0):
        write(k, eager[layer])
        compiled(k, traced[layer])
        assert torch.equal(traced, eager)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "outside", "inside"),
    [
        ((2, 4, 3, 16, 8), torch.unbind, lambda cache: cache.transpose(1, 2)),
        ((4, 2, 16, 3, 8), lambda kv: kv.unbind(1), lambda cache: cache),
        pytest.param(
            (4, 16, 3, 16), lambda kv: kv.chunk(2, -1), lambda x: x, marks=NEEDS_NEW_TORCH
        ),
    ],
    ids=["head-major", "interleaved", "side by side"],
)
def test_inductor_follows_an_offset_that_comes_with_an_input(device, shape, outside, inside):
    def write(k, k_cache, v_cache):
        write_kv(k, k * 2, inside(k_cache), inside(v_cache), torch.arange(5, device=device))

    k, eager = torch.randn(5, 3, 8, device=device), torch.randn(12, *shape, device=device)
    traced, compiled = eager.clone(), with_inductor(write)
    for layer in range(12):
        write(k, *outside(eager[layer]))
        compiled(k, *outside(traced[layer]))
        assert torch.equal(traced, eager)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "given", [lambda all_kv: all_kv[1], lambda all_kv: all_kv[:, 1]], ids=["dense", "gaps"]
)
@pytest.mark.parametrize("compiler", ["inductor", "aot_eager"])
@pytest.mark.parametrize("changes_after", [False, True])
def test_a_graph_may_also_change_the_cache_itself(device, given, mode, compiler, changes_after):
    def step(k, kv):
        kv[0, 3].zero_()
        write_kv(k, k * 2, kv[0], kv[1], torch.arange(5, device=device))
        if changes_after:
            kv[1, 0] += 1

    k, eager = torch.randn(5, 3, 8, device=device), torch.randn(2, 2, 4, 16, 3, 8, device=device)
    traced = eager.clone()
    torch.compiler.reset()
    with mode():
        step(k, given(eager))
        torch.compile(step, fullgraph=True, backend=compiler, dynamic=True)(k, given(traced))
    assert torch.equal(traced, eager)

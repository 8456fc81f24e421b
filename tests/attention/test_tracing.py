"""The operators under `torch.compile`, and the custom ops that it sees."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from pagedkv.attention import fmha, merge_states, paged_decode, paged_prefill, write_kv
from pagedkv.cache import KVCache
from tests.attention.reference import make_batch, make_plan


def step_of(batch, backend):
    plan = make_plan(batch)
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


def test_a_full_graph_gives_the_eager_results(device, backend):
    eager, traced = new_batch(device), new_batch(device)
    compiler = "inductor" if device.type == "cuda" else "aot_eager"  # which needs no C++ compiler
    torch.compiler.reset()
    step = torch.compile(step_of(traced, backend), fullgraph=True, backend=compiler)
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

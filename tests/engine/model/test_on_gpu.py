"""Two layers of Qwen3-0.6B's size, as the engine runs them on a GPU."""

import pytest
import torch

from pagedkv.engine.layers import ops, reference, rope_and_write_kv
from pagedkv.engine.model import load_model

pytestmark = pytest.mark.gpu


@pytest.fixture
def run(write_config, device):
    """A function from a number of tokens to their logits, with queries in place of attention."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 20_001}
    folder = write_config("qwen3", num_attention_heads=16, num_key_value_heads=8, **sizes)
    model = load_model(folder, device=device, dtype="bfloat16", load_format="dummy").model
    k_cache, v_cache = torch.zeros(2, 64, 16, 8, 128, device=device, dtype=torch.bfloat16)

    def logits(num_tokens):
        steps = torch.arange(num_tokens, device=device)

        def attend(layer, q, k, v, *, rope, window):
            return rope_and_write_kv(q, k, v, k_cache, v_cache, steps, rope)

        return model.compute_logits(model.forward(steps, steps, attend)).float()

    return logits


@pytest.mark.parametrize("num_tokens", [1, 5, 40, 200, 600])
def test_graph_replays_match_the_reference(run, monkeypatch, num_tokens):
    eager = run(num_tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run(num_tokens)
    for _ in range(50):  # overlapping kernels that raced would differ now and then
        graph.replay()
        assert torch.equal(replayed, eager)

    monkeypatch.setattr(ops, "implementation", lambda device: reference)
    assert (eager - run(num_tokens)).norm() < 0.02 * eager.norm()


def test_nothing_compiles_after_the_powers_of_two(run, monkeypatch):
    triton = pytest.importorskip("triton")
    for power in range(10):
        run(2**power)
    compiled = []
    hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
    for num_tokens in [*range(1, 300), 1000]:
        run(num_tokens)
    assert not compiled

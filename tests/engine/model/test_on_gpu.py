"""Two layers of Qwen3-0.6B's size, as the engine runs them on a GPU."""

import pytest
import torch

from pagedkv import LLM, SamplingParams
from pagedkv.engine.layers import ops, reference, rope_and_write_kv
from pagedkv.engine.model import load_model
from tests.engine.model.dense import TOKENS, dense_logits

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


def test_fp8_experts_in_the_engines_graphs(write_config, device):
    """Its logprobs are those of the same weights dequantised, in float32 with no graphs."""
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_experts": 4, "moe_intermediate_size": 128, "num_experts_per_tok": 4}
    folder = write_config(
        "qwen2_moe",
        shared_expert_intermediate_size=128,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
        **sizes | experts,
    )
    options = {"device": device, "load_format": "dummy"}
    llm = LLM(folder, num_blocks=8, max_num_seqs=2, max_num_batched_tokens=32, **options)
    with pytest.warns(RuntimeWarning, match="dequantised"):
        exact = load_model(folder, dtype="float32", **options)

    params = [SamplingParams(max_tokens=count, logprobs=0, ignore_eos=True) for count in (3, 6)]
    for output in llm.generate([TOKENS[:5].tolist(), TOKENS.tolist()], params):
        prompt, [completion] = list(output.prompt_token_ids), output.outputs
        tokens = list(completion.token_ids)
        logprobs = dense_logits(exact, torch.tensor(prompt + tokens)).log_softmax(1)
        for row, token, found in zip(
            logprobs[len(prompt) - 1 :], tokens, completion.logprobs, strict=False
        ):
            assert found[token].logprob == pytest.approx(row[token].item(), abs=0.3)

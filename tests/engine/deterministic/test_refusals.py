"""What cannot keep the promise is refused by name, and what is replaced is still right."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from bench.architectures.tiny import tiny_model
from pagedkv import LLM, SampledAttention, SamplingParams
from pagedkv.engine.deterministic.guarded import Guard
from pagedkv.engine.logprobs import invariant_score, token_logprobs
from pagedkv.errors import InvalidArgumentError, KVFileError

SMALL = {"num_blocks": 8, "max_num_seqs": 2, "max_model_len": 64, "block_size": 8}


class Smoothing(nn.Module):
    def forward(self, x):
        return x.cumsum(-1)


class Own(nn.Module):
    num_layers, num_heads, num_kv_heads, head_dim, vocab_size, max_model_len = 1, 1, 1, 16, 32, 64

    def __init__(self, last):
        super().__init__()
        self.embedding, self.last = nn.Embedding(32, 16), last

    def forward(self, token_ids, positions, attend):
        x = self.embedding(token_ids)[:, None]
        return self.last(attend(0, x, x, x)[:, 0])

    def compute_logits(self, hidden):
        return hidden @ self.embedding.weight.T


def test_sampled_attention():
    with pytest.raises(InvalidArgumentError, match=r"deterministic.*sampled_attention"):
        LLM("toy", deterministic=True, sampled_attention=SampledAttention())


def test_an_unknown_operation_and_its_layer(device):
    with pytest.raises(InvalidArgumentError, match=r"Smoothing calls aten\.cumsum"):
        LLM(Own(Smoothing()).to(device), deterministic=True, **SMALL)


def test_a_model_that_rounds_by_the_size_of_its_batch(device):
    model = Own(lambda x: x * (1 + 1e-6 * (len(x) == 1))).to(device)
    with pytest.raises(InvalidArgumentError, match="other states in a step of 1 tokens"):
        LLM(model, deterministic=True, **SMALL)


@pytest.mark.slow
def test_a_recurrent_layer():
    with pytest.raises(InvalidArgumentError, match="layer 0 is recurrent"):
        LLM(tiny_model("lfm2"), deterministic=True, **SMALL)


def test_k_and_v_from_an_engine_without_the_mode(tmp_path):
    LLM("toy", **SMALL).export_kv(list(range(20)), tmp_path / "kv")
    with pytest.raises(KVFileError, match="made with deterministic off"):
        LLM("toy", deterministic=True, **SMALL).import_kv(tmp_path / "kv")


def test_the_mode_outlasts_sleep_and_new_weights():
    def generate(prompts):
        params = SamplingParams(seed=0, max_tokens=3, logprobs=2)
        return llm.generate(prompts, params, use_tqdm=False)[0].outputs[0].logprobs

    llm = LLM("toy", deterministic=True, **SMALL)
    before = generate(["hello"])
    llm.sleep(level=2)
    llm.wake_up()
    assert generate(["hello", "a longer one"]) == before
    llm.load_weights({"model.norm.weight": torch.full((64,), 2.0)})
    assert generate(["hello"]) == generate(["hello", "a longer one"]) != before


@pytest.mark.slow
def test_off_it_is_not_imported():
    program = (
        "import sys, pagedkv; pagedkv.LLM('toy', num_blocks=8).generate('a');"
        "assert 'pagedkv.engine.deterministic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


OPERATIONS = {
    "linear": lambda x, w: functional.linear(x, w, w[:, 0]),
    "addmm": lambda x, w: torch.addmm(w[:, 0], x, w.T.contiguous(), beta=2, alpha=3),
    "einsum": lambda x, w: torch.einsum("thd,ohd->tho", x.view(-1, 2, 25), w.view(-1, 2, 25)),
    "mean": lambda x, w: x.view(-1, 5, 10).mean((1, -1), keepdim=True),
    "sum": lambda x, w: x.view(-1, 5, 10).sum(1),
    "softmax": lambda x, w: x.softmax(-1),
    "rms_norm": lambda x, w: functional.rms_norm(x, [50], w[0]),
    "layer_norm": lambda x, w: functional.layer_norm(x, [50], w[0], w[1]),
    "a vector": lambda x, w: x @ w[0],
    "baddbmm": lambda x, w: torch.baddbmm(w[:, 0], x[None], w.T[None], beta=2, alpha=3)[0],
    "no columns": lambda x, w: functional.linear(x[:, :0], w[:, :0], w[:, 0]),
    "a sum of one": lambda x, w: x * w[0, 0].sum(0),
    "a new constant": lambda x, w: x * torch.tensor(3.0),
    "a view in place": lambda x, w: x.clone().unsqueeze_(1),
    "any": lambda x, w: x.relu().any(-1),
    "topk": lambda x, w: x.topk(3).values,
    "silu in place": lambda x, w: functional.silu(x.clone(), inplace=True),
    "gelu": lambda x, w: functional.gelu(x),
    "complex": lambda x, w: torch.view_as_real(torch.polar(x, x) * torch.complex(w[0], w[1])),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_under_the_guard_an_operation_is_right_and_takes_each_row_alone(name, device):
    torch.manual_seed(0)
    x, weight, operation = (
        torch.randn(19, 50).to(device),
        torch.randn(9, 50).to(device),
        OPERATIONS[name],
    )
    with torch.inference_mode(), Guard():
        together = operation(x, weight)
        alone = torch.cat([operation(row, weight) for row in x.split(1)])
    assert torch.equal(together, alone)
    torch.testing.assert_close(together, operation(x, weight), rtol=1e-4, atol=1e-4)


def test_under_the_guard_only_an_operation_in_place_changes_its_input(device):
    packed = torch.tensor([0x12, 0x34], device=device)  # as a model might keep 4-bit weights
    with torch.inference_mode(), Guard():
        high, doubled, changed = packed >> 4, packed << 1, packed.clone()
        changed >>= 4
    assert packed.tolist() == [0x12, 0x34]
    assert (high.tolist(), doubled.tolist(), changed.tolist()) == ([1, 3], [0x24, 0x68], [1, 3])


def test_logprobs_are_right_and_ties_go_to_the_lowest_id(device):
    torch.manual_seed(0)
    logits = (4 * torch.randn(3, 50_257)).round().to(device, torch.bfloat16)
    logits[0], logits[1, 9:] = -logits[0].abs() - 1, -torch.inf
    own = torch.tensor([5, 6, 7], device=device)
    found = invariant_score(logits, own, 12)
    expected = logits.sort(descending=True, stable=True).indices[:, :12]
    assert torch.equal(found.token_ids[:, 1:], expected)
    exact = logits.double().log_softmax(1).gather(1, found.token_ids)
    torch.testing.assert_close(found.values, exact.float(), rtol=2e-7, atol=2e-7)
    assert torch.equal(found.ranks, token_logprobs(logits, own, 12).ranks)

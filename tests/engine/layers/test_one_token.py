"""The kernels for one token's attention, against its definition in float64."""

import json
import random

import pytest
import torch

from bench.engine.models import CONFIGS
from pagedkv import LLM, SamplingParams
from pagedkv.attention.call import Call
from pagedkv.engine.layers import Norm, Rope
from pagedkv.gpu import runtime
from tests.engine.layers.test_rope import rotated

one_token = pytest.importorskip("pagedkv.engine.layers.one_token")

BLOCK_SIZE = 16


def make_step(device, length, heads, kv_heads, dim, dtype, normed):
    """A shuffled cache that has NaN wherever the row has no key yet, and the new token."""
    generator = torch.Generator().manual_seed(length)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    num_blocks = length // BLOCK_SIZE + 2
    table = torch.randperm(num_blocks, generator=generator).to(device)
    slots = (table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)).flatten()
    caches = draw(num_blocks * BLOCK_SIZE, 2, kv_heads, dim).to(dtype)
    caches[slots[max(length - 1, 0) :]] = torch.nan
    table[-(-length // BLOCK_SIZE) :] = 2**30
    q, k, v = draw(1, heads + 2 * kv_heads, dim).to(dtype).split([heads, kv_heads, kv_heads], 1)
    angles = 100 * draw(1, dim // 2)
    norms = [Norm(draw(dim).to(dtype), 0.01) if normed else None for _ in "qk"]
    pages = caches.unflatten(0, (num_blocks, BLOCK_SIZE)).unbind(2)
    rows = table[None].int(), torch.tensor([length], dtype=torch.int32, device=device)
    call = Call(q, *pages, *rows, None, torch.full_like(q, torch.nan), None, dim**-0.5)
    return call, k, v, Rope(angles.cos(), angles.sin(), *norms), caches, slots[:length]


@pytest.mark.parametrize(
    ("length", "window", "heads", "kv_heads", "dim", "dtype", "normed"),
    [
        (1, None, 4, 2, 64, torch.float16, True),
        (2, None, 16, 8, 128, torch.bfloat16, True),
        (65, None, 9, 3, 64, torch.bfloat16, False),
        (66, 1, 7, 1, 128, torch.float16, False),
        (300, 4, 2, 2, 64, torch.float16, True),
        (451, None, 16, 1, 128, torch.float16, True),
        (700, 650, 4, 2, 64, torch.float16, False),
        pytest.param(962, None, 32, 8, 128, torch.bfloat16, True, marks=pytest.mark.gpu),
        pytest.param(40_001, None, 32, 4, 128, torch.bfloat16, True, marks=pytest.mark.gpu),
    ],
)
def test_it_writes_the_token_and_attends(
    device, length, window, heads, kv_heads, dim, dtype, normed
):
    call, k, v, rope, caches, slots = make_step(device, length, heads, kv_heads, dim, dtype, normed)
    expected_caches = caches.double()
    expected_caches[slots[-1]] = torch.cat([rotated(k, rope, rope.k_norm), v])
    keys, values = expected_caches[slots[-(window or length) :]].permute(1, 2, 0, 3)
    queries = rotated(call.q, rope, rope.q_norm).view(kv_heads, -1, dim)
    expected = ((queries @ keys.mT * call.scale).softmax(-1) @ values).view(1, heads, dim)

    one_token.attend(call._replace(window=window), k, v, rope)

    eps = torch.finfo(dtype).eps
    assert ((call.out - expected).norm(dim=-1) <= 4 * eps * expected.norm(dim=-1)).all()
    close = {"rtol": 2 * eps, "atol": 1e-5, "equal_nan": True}
    torch.testing.assert_close(caches.double(), expected_caches, **close)


def test_padding_writes_nothing_and_gives_zeros(device):
    call, k, v, rope, caches, _ = make_step(device, 0, 4, 2, 64, torch.float16, True)
    one_token.attend(call, k, v, rope)
    assert caches.isnan().all()
    assert not call.out.any()


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_one_stream_gets_the_logprobs_of_a_prompt(device, tmp_path, monkeypatch, enforce_eager):
    if runtime.hardware(device).capability != 90:
        pytest.skip("only Hopper takes these kernels")
    config = CONFIGS["Qwen3-0.6B"] | {"num_hidden_layers": 3, "vocab_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    attend, calls = one_token.attend, []
    monkeypatch.setattr(one_token, "attend", lambda *args: calls.append(attend(*args)))
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "num_blocks": 16}
    llm = LLM(tmp_path, load_format="dummy", enforce_eager=enforce_eager, **limits)
    for length in 1, 900:  # the second outgrows the first tiles
        prompt = random.Random(length).choices(range(512), k=length)
        params = SamplingParams(max_tokens=300, ignore_eos=True, seed=0, logprobs=0)
        [made] = llm.generate(prompt, params, use_tqdm=False)[0].outputs
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [scored] = llm.generate(prompt + list(made.token_ids), scoring, use_tqdm=False)
        both = zip(made.token_ids, made.logprobs, scored.prompt_logprobs[length:], strict=True)
        assert max(abs(a[token].logprob - b[token].logprob) for token, a, b in both) < 0.1
    assert calls

"""The kernels for one row's attention, against its definition in float64."""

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

one_row = pytest.importorskip("pagedkv.engine.layers.one_row")

BLOCK_SIZE = 16


def make_step(device, length, heads, kv_heads, dim, dtype, normed, new=1, padded=1):
    """A shuffled cache that has NaN wherever the row has no key yet, and the new tokens."""
    generator = torch.Generator().manual_seed(length)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    num_blocks = length // BLOCK_SIZE + 2
    table = torch.randperm(num_blocks, generator=generator).to(device)
    slots = (table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)).flatten()
    caches = draw(num_blocks * BLOCK_SIZE, 2, kv_heads, dim).to(dtype)
    caches[slots[max(length - new, 0) :]] = torch.nan
    table[-(-length // BLOCK_SIZE) :] = 2**30
    qkv = draw(padded, heads + 2 * kv_heads, dim).to(dtype)
    qkv[new:] = torch.nan
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    angles = 100 * draw(padded, dim // 2)
    norms = [Norm(draw(dim).to(dtype), 0.01) if normed else None for _ in "qk"]
    pages = caches.unflatten(0, (num_blocks, BLOCK_SIZE)).unbind(2)
    rows = table[None].int(), torch.tensor([length], dtype=torch.int32, device=device)
    starts = None if padded == 1 else torch.tensor([0, new], dtype=torch.int32, device=device)
    call = Call(q, *pages, *rows, starts, q.new_full(q.shape, torch.nan), None, dim**-0.5)
    return call, k, v, Rope(angles.cos(), angles.sin(), *norms), caches, slots[:length]


@pytest.mark.parametrize(
    ("length", "window", "heads", "kv_heads", "dim", "dtype", "normed", "new", "padded"),
    [
        (1, None, 4, 2, 64, torch.float16, True, 1, 1),
        (2, None, 16, 8, 128, torch.bfloat16, True, 1, 1),
        (65, None, 9, 3, 64, torch.bfloat16, False, 1, 1),
        (66, 1, 7, 1, 128, torch.float16, False, 1, 1),
        (300, 4, 2, 2, 64, torch.float16, True, 1, 1),
        (451, None, 16, 1, 128, torch.float16, True, 1, 1),
        (700, 650, 4, 2, 64, torch.float16, False, 1, 1),
        (3, None, 4, 2, 64, torch.float16, True, 3, 3),
        (66, None, 9, 3, 64, torch.bfloat16, False, 8, 8),
        (82, 3, 4, 1, 128, torch.float16, True, 4, 5),
        (130, 1, 2, 2, 64, torch.float16, False, 16, 16),
        (451, None, 16, 1, 128, torch.float16, True, 1, 2),
        (700, 650, 4, 2, 64, torch.float16, False, 7, 8),
        *(
            pytest.param(
                length, None, 32, 8, 128, torch.bfloat16, True, n, n, marks=pytest.mark.gpu
            )
            for length in (962, 40_001)
            for n in (1, 5)
        ),
    ],
)
def test_it_writes_the_tokens_and_attends(
    device, length, window, heads, kv_heads, dim, dtype, normed, new, padded
):
    sizes = heads, kv_heads, dim, dtype, normed, new, padded
    call, k, v, rope, caches, slots = make_step(device, length, *sizes)
    expected_caches = caches.double()
    expected_caches[slots[-new:]] = torch.stack([rotated(k, rope, rope.k_norm), v], 1)[:new]
    expected = torch.zeros_like(call.out, dtype=torch.float64)
    for token, query in enumerate(rotated(call.q, rope, rope.q_norm)[:new]):
        seen = slots[: length - new + token + 1][-(window or length) :]
        keys, values = expected_caches[seen].permute(1, 2, 0, 3)
        weights = (query.view(kv_heads, -1, dim) @ keys.mT * call.scale).softmax(-1)
        expected[token] = (weights @ values).flatten(0, 1)

    one_row.attend(call._replace(window=window), k, v, rope)

    eps = torch.finfo(dtype).eps
    assert ((call.out - expected).norm(dim=-1) <= 4 * eps * expected.norm(dim=-1)).all()
    close = {"rtol": 2 * eps, "atol": 1e-5, "equal_nan": True}
    torch.testing.assert_close(caches.double(), expected_caches, **close)


@pytest.mark.parametrize("padded", [1, 3])
def test_padding_writes_nothing_and_gives_zeros(device, padded):
    call, k, v, rope, caches, _ = make_step(device, 0, 4, 2, 64, torch.float16, True, 0, padded)
    one_row.attend(call, k, v, rope)
    assert caches.isnan().all()
    assert not call.out.any()


@pytest.mark.gpu
@pytest.mark.parametrize(("enforce_eager", "num_drafts"), [(False, 0), (True, 0), (False, 4)])
def test_one_stream_gets_the_logprobs_of_a_prompt(
    device, tmp_path, monkeypatch, enforce_eager, num_drafts
):
    if runtime.hardware(device).capability != 90:
        pytest.skip("only Hopper takes these kernels")
    config = CONFIGS["Qwen3-0.6B"] | {"num_hidden_layers": 3, "vocab_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    attend, sizes = one_row.attend, set()
    monkeypatch.setattr(one_row, "attend", lambda *args: sizes.add(len(args[1])) or attend(*args))
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "num_blocks": 32}
    if num_drafts:  # the same weights, so that most drafts are accepted
        fixed = {"num_speculative_tokens": num_drafts, "adaptive": False}
        limits["speculative_config"] = {"model": str(tmp_path), **fixed}
    llm = LLM(tmp_path, load_format="dummy", enforce_eager=enforce_eager, **limits)
    for length in 1, 900:  # the second outgrows the first tiles
        prompt = random.Random(length).choices(range(512), k=length)
        params = SamplingParams(max_tokens=300, ignore_eos=True, seed=0, logprobs=0)
        [made] = llm.generate(prompt, params, use_tqdm=False)[0].outputs
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [scored] = llm.generate(prompt + list(made.token_ids), scoring, use_tqdm=False)
        both = zip(made.token_ids, made.logprobs, scored.prompt_logprobs[length:], strict=True)
        assert max(abs(a[token].logprob - b[token].logprob) for token, a, b in both) < 0.1
    assert 1 + num_drafts in sizes
    assert llm.stats().num_accepted_tokens >= 50 * num_drafts


def test_steps_with_drafts_take_these_kernels(device, tmp_path, monkeypatch):
    """In float32, which they do not otherwise serve, so that the tokens are the same."""
    config = CONFIGS["tiny"] | {"head_dim": 64, "vocab_size": 64, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"load_format": "dummy", "device": device, "dtype": "float32", "num_blocks": 4}
    options |= {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 32}
    params = SamplingParams(max_tokens=6, seed=0, logprobs=0)

    def generate(**more):
        llm = LLM(tmp_path, **options, **more)
        [made] = llm.generate([1, 2, 3], params, use_tqdm=False)[0].outputs
        return made.token_ids, made.cumulative_logprob

    tokens, logprob = generate(attention_backend="torch")
    attend, sizes = one_row.attend, set()
    monkeypatch.setattr(one_row, "attend", lambda *args: sizes.add(len(args[1])) or attend(*args))
    monkeypatch.setattr(one_row, "serves", lambda *args: True)
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False}
    found = generate(attention_backend="triton", speculative_config=drafts)
    assert found == (tokens, pytest.approx(logprob, abs=1e-4))
    assert 3 in sizes

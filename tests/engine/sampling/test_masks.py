"""A mask works as if the other tokens' logits were -inf, and a masked token never wins."""

import math

import numpy as np
import pytest
import torch

from pagedkv.engine.sampling.rows import Masks
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.errors import InvalidArgumentError
from tests.engine.sampling.test_sampler import OPTIONS, VOCAB, peaked_logits, setup, start
from tests.offline import PORTABLE, compiled_kernels

both_ways = pytest.mark.parametrize("use_triton", [False, True], ids=["torch", "triton"])


def pack(allowed, indices, device):
    """The bits past the vocabulary are set, and must not count."""
    padded = np.pad(allowed.numpy(), ((0, 0), (0, -VOCAB % 32)), constant_values=True)
    bits = np.packbits(padded, axis=1, bitorder="little").view(np.int32)
    return Masks(torch.tensor(bits, device=device), torch.tensor(indices).int().to(device))


def random_masks(seed):
    shares = torch.tensor([[0.5], [0.02], [0.9]])
    return torch.rand(3, VOCAB, generator=torch.Generator().manual_seed(seed)) < shares


@both_ways
def test_a_mask_is_the_same_as_lowering_the_other_logits(device, use_triton):
    if use_triton:
        pytest.importorskip("triton")
    count = len(OPTIONS)
    setups = [setup(row, seed=row, **options) for row, options in enumerate(OPTIONS)]
    masked, plain = start(setups, device, use_triton), start(setups, "cpu", False)
    logits, rows = torch.stack([peaked_logits(row) for row in range(count)]), torch.arange(count)
    for step in range(1 if use_triton and device.type == "cpu" else 4):  # the interpreter is slow
        allowed = random_masks(step)
        indices = [(line + step) % 4 - 1 for line in range(count)]
        rows = rows.roll(1)
        rows_now = torch.where(rows == step, -1, rows)
        is_kept = torch.cat([allowed, torch.ones(1, VOCAB, dtype=torch.bool)])[indices]
        masks = pack(allowed, indices, device)
        tokens = masked.sample(logits.to(device), rows_now.to(device), masks=masks)
        expected = plain.sample(logits.masked_fill(~is_kept, -math.inf), rows_now)
        assert tokens.tolist() == expected.tolist()


@both_ways
@pytest.mark.parametrize(
    ("others", "own", "token"),
    [(math.inf, -math.inf, 31), (math.nan, math.nan, VOCAB - 1), (1e30, -3e38, 2048), (9, 0, 3000)],
)
def test_the_only_allowed_token_wins_whatever_rules_it_out(device, use_triton, others, own, token):
    if use_triton:
        pytest.importorskip("triton")
    options = [
        {"temperature": 0},
        {"temperature": 1e-4, "logit_bias": {token: -math.inf, 0: 1e30}},
        {"temperature": 1e6, "min_tokens": 9},  # 3000 is an ending token
        {"top_p": 0.5},
        {"top_k": 3, "min_p": 0.5, "repetition_penalty": 2.0},
    ]
    sampler = start([setup(row, **each) for row, each in enumerate(options)], device, use_triton)
    logits = torch.full((5, VOCAB), float(others), device=device)
    logits[:, token] = own
    masks = pack(torch.arange(VOCAB)[None] == token, [0] * 5, device)
    with np.errstate(over="ignore"):  # the interpreter's
        tokens = sampler.sample(logits, torch.arange(5, device=device), masks=masks)
    assert tokens.tolist() == [token] * 5


def test_bad_masks_are_refused():
    sampler, bits, indices = (
        Sampler(2, 33, device="cpu"),
        torch.ones(1, 2).int(),
        torch.zeros(1).int(),
    )
    for masks in [
        (bits[:, :1], indices),
        (bits, bits[0]),
        (bits[:0], indices),
        (bits.long(), indices),
    ]:
        with pytest.raises(InvalidArgumentError, match="masks must"):
            sampler.sample(torch.zeros(1, 33), torch.tensor([0]), masks=Masks(*masks))


@pytest.mark.gpu
def test_one_graph_serves_any_masks_with_no_sync(device):
    setups = [setup(row, seed=row, **options) for row, options in enumerate(OPTIONS)]
    sampler, plain = start(setups, device, True), start(setups, "cpu", False)
    count = len(setups)
    logits, rows = torch.stack([peaked_logits(row) for row in range(count)]), torch.arange(count)
    static_logits, static_rows = logits.to(device), torch.full((count,), -1, device=device)
    static_masks = pack(random_masks(0), [-1] * count, device)
    sampler.sample(static_logits, static_rows, masks=static_masks)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a sync would fail the capture
        tokens = sampler.sample(static_logits, static_rows, masks=static_masks)
    static_rows.copy_(rows)
    for step in range(4):
        masks = pack(random_masks(step), [(line + step) % 4 - 1 for line in range(count)], "cpu")
        for static, new in zip(static_masks, masks, strict=True):
            static.copy_(new)
        graph.replay()
        assert tokens.tolist() == plain.sample(logits, rows, masks=masks).tolist()


@pytest.mark.parametrize("target", PORTABLE)
def test_kernels_compile(target):
    pytest.importorskip("triton")
    names = compiled_kernels(target, "tests.engine.sampling.launches:sample_with_masks")
    assert names == {"summarise_tiles", "choose_tokens"}

"""The statistics: what is drawn, that it is unbiased, and what a seed fixes."""

import itertools
import math

import pytest
import torch

from tests.attention.reference import make_batch
from tests.attention.sampled.draws import relative_error, sample, seeds_for

TILE = 32  # of `flash`, for float32 values of size 256


def revealing(device, length):
    """A row whose value n is the n-th unit vector, so that the output is each key's weight."""
    batch = make_batch(device, [length], heads=(2, 1), dims=(16, 256), block_size=None)
    batch.q *= 2
    batch.v_cache[0, :length, 0] = torch.eye(256)[:length]
    batch.rows = [(batch.rows[0][0], batch.v_cache[0, :length])]
    return batch


def repeated(batch, count):
    """`count` rows that are all the batch's first."""
    batch.q = batch.q[:1].expand(count, -1, -1)
    batch.block_tables = batch.block_tables[:1].expand(count, -1)
    batch.seq_lens = batch.seq_lens[:1].repeat(count)
    return batch


@pytest.mark.parametrize("num_samples", [1, 200])
def test_prop_gives_each_key_its_share_rounded_up_or_down(device, backend, num_samples):
    batch = revealing(device, 250)
    counts = sample(batch, "prop", backend, num_samples).double() * num_samples
    torch.testing.assert_close(counts, counts.round(), atol=1e-4, rtol=0)
    assert counts.round().sum(-1).tolist() == [[num_samples] * 2]
    assert (counts - batch.expected()[0] * num_samples).abs().max() < 1.01


@pytest.mark.parametrize(("num_samples", "budget"), [(3, 1), (47, 5)])
def test_flash_spreads_each_tiles_mass_over_its_budget(device, backend, num_samples, budget):
    batch = revealing(device, 250)
    weights = sample(batch, "flash", backend, num_samples).double().unflatten(-1, (8, TILE))
    exact = batch.expected()[0].unflatten(-1, (8, TILE))
    per_sample = exact.sum(-1, keepdim=True) / budget
    counts = weights / per_sample
    torch.testing.assert_close(counts, counts.round(), atol=1e-3, rtol=0)
    assert (counts.round().sum(-1) == budget).all()
    assert (counts - exact / per_sample).abs().max() < 1.01


def test_the_kernels_read_only_values_that_some_head_drew(device, method):
    pytest.importorskip("triton")
    batch = revealing(device, 250)
    weights = sample(batch, method, "triton", 16)
    unread = (weights[0, :, :250] == 0).all(0)
    assert unread.sum() >= 250 - 2 * 16
    batch.v_cache[0, :250][unread] = math.nan
    assert torch.equal(sample(batch, method, "triton", 16), weights)


def test_the_mean_over_seeds_converges_to_exact_attention(device, backend, method):
    """The error of a mean of n unbiased draws is that of one over the root of n."""
    count = 32 if backend == "triton" and device.type == "cpu" else 4096
    batch = make_batch(device, [200], heads=(1, 1), dims=(64, 64))
    batch.q *= 2
    exact = batch.expected()[0][0]
    outs = sample(repeated(batch, count), method, backend, 4, seeds=torch.arange(count).to(device))
    single = relative_error(outs, exact.expand_as(outs))
    assert single > 0.5
    for n in (count // 4, count):
        assert relative_error(outs[:n].mean(0), exact) < 1.6 * single / math.sqrt(n)


def test_the_error_falls_as_samples_grow(device, backend, method):
    batch = make_batch(device, [500], heads=(2, 1))
    exact = batch.expected()[0]
    errors = [relative_error(sample(batch, method, backend, 4**n), exact) for n in range(2, 6)]
    assert all(after < 0.7 * before for before, after in itertools.pairwise(errors))
    assert errors[-1] < 0.25


def test_a_rows_draws_do_not_depend_on_the_batch(device, backend, method):
    batch = make_batch(device, [130, 300, 20], heads=(2, 1))
    seeds = seeds_for(batch)
    together = sample(batch, method, backend, 8)
    assert torch.equal(sample(batch, method, backend, 8), together)
    batch.q, batch.block_tables, batch.seq_lens, seeds = (
        each[1:2] for each in (batch.q, batch.block_tables, batch.seq_lens, seeds)
    )
    torch.testing.assert_close(sample(batch, method, backend, 8, seeds=seeds), together[1:2])


def test_seed_layer_head_and_position_each_change_the_draw(device, backend, method):
    """All scores are equal, so the key that one sample picks shows its offset."""
    batch = revealing(device, 250)
    batch.q.zero_()

    def picks(seed=5, length=100, layer=0):
        batch.seq_lens.fill_(length)
        seeds = torch.tensor([seed], device=device)
        weights = sample(batch, method, backend, 1, seeds=seeds, layer=layer, window=100)
        return [tuple((head.nonzero()[:, 0] - length).tolist()) for head in weights[0]]

    draws = [picks(), picks(seed=5 + 2**32), picks(length=101), picks(layer=1)]
    assert len({tuple(heads) for heads in draws}) == len(draws)
    assert draws[0][0] != draws[0][1]

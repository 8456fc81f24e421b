"""Ways to look at what sampled decode drew."""

import torch

from pagedkv.attention import sampled_decode
from tests.attention.reference import assert_lse_close


def seeds_for(batch):
    """Large and negative ones too."""
    return (torch.arange(len(batch.q), device=batch.q.device) - 1) * (2**53 + 12345)


def sample(batch, method, backend, num_samples=64, **options):
    options.setdefault("seeds", seeds_for(batch))
    return sampled_decode(
        *batch.decode, num_samples=num_samples, method=method, backend=backend, **options
    )


def relative_error(out, exact):
    return float((out.double() - exact).norm() / exact.norm())


def assert_draws_like_torch(result, batch, method, num_samples=64, **options):
    """Rounding may move a rare sample to the next key; another draw would give a ratio of 1.4."""
    out, lse = result
    twin = sample(batch, method, "torch", num_samples, **options).double()
    exact, exact_lse = batch.expected(**options)
    assert (out - twin).norm() <= 0.5 * (twin - exact).norm()
    assert not out[batch.seq_lens == 0].any()
    assert_lse_close(lse, exact_lse, out.dtype)

"""The same calls to the drop-in and to a real FlashAttention-2, where that is installed."""

import functools

import pytest
import torch

from pagedkv.attention import flash_attn as drop_in
from tests.attention.flash_attn.definition import angles, random

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(
        "names", ["", "causal", "window_size softcap", "alibi_slopes", "causal alibi_slopes"]
    ),
]


@pytest.fixture
def draw(device):
    return functools.partial(random, torch.empty(0, dtype=torch.bfloat16, device=device))


@pytest.fixture
def integers(device):
    return functools.partial(torch.tensor, dtype=torch.int32, device=device)


@pytest.fixture
def compare(names, device):
    real = pytest.importorskip("flash_attn", minversion="2.8")
    values = {
        "causal": True,
        "window_size": (70, 9),
        "softcap": 5.0,
        "alibi_slopes": 2 ** -torch.linspace(2, 9, 8, device=device),
    }
    scoring = {name: values[name] for name in names.split()}

    def compare(function, *args, **options):
        """The results, and what the call has written to its arguments."""
        outcomes = []
        for library in (drop_in, real):
            own = [each.clone() if isinstance(each, torch.Tensor) else each for each in args]
            out, lse = getattr(library, function)(*own, **options, **scoring)[:2]
            shifted = names == "causal alibi_slopes"  # FlashAttention-2's is, as the docs say
            outcomes.append((out, None if shifted else lse, own))
        torch.testing.assert_close(*outcomes, atol=2e-2, rtol=1e-2)
        ours, theirs = (outcome[0].float() for outcome in outcomes)
        assert ((ours - theirs).norm(dim=-1) <= 0.02 * theirs.norm(dim=-1)).all()

    return compare


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("cache", ["paged", "indexed", "padded"])
def test_kvcache(compare, draw, integers, queries, cache):
    q = draw(3, queries, 8, 128)
    options = {
        "paged": {"block_table": integers([[5, 1, 3], [0, 6, 2], [8, 4, 7]])},
        "indexed": {"cache_batch_idx": integers([4, 0, 7])},
        "padded": {"cache_leftpad": integers([33, 0, 7]), "cache_batch_idx": integers([2, 1, 0])},
    }[cache]
    caches = draw(2, 9, 256 if cache == "paged" else 700, 2, 128)
    compare(
        "flash_attn_with_kvcache",
        *(q, *caches, *draw(2, 3, queries, 2, 128), *angles(q, 768, 32), integers([600, 0, 17])),
        rotary_interleaved=queries > 1,
        return_softmax_lse=True,
        **options,
    )


def test_varlen(compare, draw, integers):
    starts = integers([0, 150, 151, 155]), integers([0, 400, 477, 490])
    lse = {"return_attn_probs": True}
    q, kv, qkv = draw(155, 8, 128), draw(490, 2, 2, 128), draw(155, 3, 8, 128)
    compare("flash_attn_varlen_func", q, *kv.unbind(1), *starts, 150, 400, **lse)
    compare("flash_attn_varlen_kvpacked_func", q, kv, *starts, 150, 400, **lse)
    compare("flash_attn_varlen_qkvpacked_func", qkv, starts[0], 150, **lse)
    paged = {"block_table": integers([[3, 1], [0, 2], [4, 5]]), **lse}
    compare("flash_attn_varlen_func", q, *draw(2, 6, 256, 2, 128), *starts, 150, 400, **paged)


def test_dense(compare, draw):
    q, kv = draw(2, 130, 8, 128), draw(2, 300, 2, 2, 128)
    compare("flash_attn_func", q, *kv.unbind(2), return_attn_probs=True)
    compare("flash_attn_kvpacked_func", q, kv, return_attn_probs=True)
    compare("flash_attn_qkvpacked_func", draw(2, 130, 3, 8, 128), return_attn_probs=True)

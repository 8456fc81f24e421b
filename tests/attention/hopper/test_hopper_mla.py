"""The Hopper MLA kernel, through `paged_decode`."""

import functools
import gc
import weakref

import pytest
import torch

from pagedkv.attention import paged_decode
from tests.attention.reference import assert_close, make_batch

pytest.importorskip("triton")
from pagedkv.attention.backends import hopper_choice
from pagedkv.attention.launch import hopper_mla

pytestmark = pytest.mark.gpu

# No keys, parts of a piece and of a tile, whole ones, and rows that are split
RAGGED = [1, 0, 15, 16, 17, 63, 64, 65, 129, 700, 3001]


@pytest.fixture(autouse=True)
def through_the_kernel(device, monkeypatch):
    if reason := hopper_choice.why_not(device):
        pytest.skip(reason)
    run, runs = hopper_mla.run, []
    monkeypatch.setattr(hopper_mla, "run", lambda *args: runs.append(run(*args)))
    yield
    assert runs


@pytest.fixture
def make(device):
    def make(seq_lens, num_heads=128, **options):
        options = {"dims": (576, 512), "mla": True, "dtype": torch.bfloat16, **options}
        return make_batch(device, seq_lens, heads=(num_heads, 1), **options)

    return make


decode = functools.partial(paged_decode, return_lse=True)


@pytest.mark.parametrize(
    ("num_heads", "block_size", "dtype"),
    [
        (128, 16, torch.bfloat16),
        (4, 64, torch.bfloat16),
        (80, 48, torch.float16),
        (16, None, torch.float16),
    ],
)
def test_ragged_rows(make, num_heads, block_size, dtype):
    batch = make(RAGGED, num_heads, block_size=block_size, dtype=dtype)
    assert_close(decode(*batch.decode), batch.expected())


@pytest.mark.parametrize("num_splits", [1, 8])
def test_whole_rows_and_empty_parts(make, num_splits):
    batch = make(RAGGED)
    assert_close(decode(*batch.decode, num_splits=num_splits), batch.expected())


def test_long_chains_of_items(make):
    batch = make([0, 0, 1, 37, 130] * 100)
    assert_close(decode(*batch.decode), batch.expected())


@pytest.mark.parametrize("num_splits", [1, None])
def test_sinks_and_alibi(make, device, num_splits):
    batch = make(RAGGED, 80)
    options = {
        "sinks": torch.linspace(-3, 9, 80, device=device),
        "alibi_slopes": 2 ** -torch.linspace(0, 12, 80 * len(RAGGED), device=device).view(-1, 80),
    }
    assert_close(decode(*batch.decode, num_splits=num_splits, **options), batch.expected(**options))


def test_sharp_scores(make):
    batch = make(RAGGED)
    assert_close(decode(*batch.decode, scale=2.0), batch.expected(scale=2.0))


def test_views_and_wide_integers(make):
    batch = make(RAGGED)
    q = batch.q.transpose(0, 1).contiguous().transpose(0, 1)
    k_cache = torch.cat([batch.k_cache, torch.full_like(batch.k_cache, torch.nan)], -1)[..., :576]
    whole = batch.q.new_zeros(len(RAGGED), 128, 1024)
    integers = batch.block_tables.long(), batch.seq_lens.long()
    result = decode(q, k_cache, k_cache[..., :512], *integers, out=whole[..., 1::2])
    assert_close(result, batch.expected())
    assert not whole[..., ::2].any()


def test_blocks_past_2_to_the_31_elements(make):
    batch = make([700, 5])
    first = 2**31 // (16 * 576) + 1
    k_cache = batch.k_cache.new_empty(first + len(batch.k_cache), 16, 1, 576)
    k_cache[first:] = batch.k_cache
    tables = batch.block_tables + first
    result = decode(batch.q, k_cache, k_cache[..., :512], tables, batch.seq_lens)
    assert_close(result, batch.expected())


def test_a_row_does_not_depend_on_its_batch(make):
    q, k, v, tables, seq_lens = make(RAGGED).decode
    options = {"batch_invariant": True, "num_splits": 8}  # unsplit, it takes the portable kernel
    together = decode(q, k, v, tables, seq_lens, **options)
    alone = decode(q[-1:], k, v, tables[-1:], seq_lens[-1:], **options)
    assert all(torch.equal(x[-1:], y) for x, y in zip(together, alone, strict=True))


def test_one_graph_serves_any_lengths_and_always_gives_the_same_bits(make):
    batch = make(RAGGED * 8)
    *tensors, seq_lens = batch.decode
    eager = decode(*batch.decode)
    lengths, graph = torch.zeros_like(seq_lens), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [decode(*tensors, lengths) for _ in range(20)]
    lengths.copy_(seq_lens)
    graph.replay()
    assert_close(eager, batch.expected())
    assert all(torch.equal(out, eager[0]) and torch.equal(lse, eager[1]) for out, lse in results)


def test_new_batch_sizes_and_table_widths_compile_nothing(make, monkeypatch):
    from triton import knobs

    decode(*make(RAGGED).decode)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **x: compiled.append(x))
    for seq_lens in [1], [224] * 16, [40] * 3:
        decode(*make(seq_lens).decode)
    assert not [facts["repr"] for facts in compiled if "mla" in facts["repr"]]


def test_a_cached_descriptor_does_not_keep_the_cache_alive(make):
    batch = make(RAGGED)
    decode(*batch.decode)
    cache = weakref.ref(batch.k_cache)
    del batch
    gc.collect()
    assert cache() is None

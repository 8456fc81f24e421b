"""The Hopper split kernel, through `paged_decode` and the short rows of `paged_prefill`."""

import functools

import pytest
import torch

from pagedkv.attention import paged_decode, paged_prefill
from tests.attention.reference import assert_close, make_batch

pytest.importorskip("triton")
from pagedkv.attention.backends import hopper_choice
from pagedkv.attention.launch import hopper_split
from pagedkv.attention.tiles import rules

pytestmark = pytest.mark.gpu

# No keys, parts of a piece and of a tile, whole ones, and rows that are split
RAGGED = [1, 0, 15, 16, 17, 31, 33, 64, 65, 129, 700, 3001]
decode = functools.partial(paged_decode, return_lse=True)


@pytest.fixture(autouse=True)
def through_the_kernel(device, monkeypatch):
    if reason := hopper_choice.why_not(device):
        pytest.skip(reason)
    monkeypatch.setattr(rules, "may_prefer_hopper", lambda shape: True)
    monkeypatch.setattr(rules, "prefers_hopper", lambda *size: True)
    run, runs = hopper_split.run, []
    monkeypatch.setattr(hopper_split, "run", lambda *args: runs.append(run(*args)))
    yield
    assert runs


@pytest.fixture
def make(device):
    return functools.partial(make_batch, device, heads=(32, 8), dims=(128, 128), dtype=torch.half)


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": (28, 4), "dtype": torch.bfloat16},
        {"heads": (8, 8), "block_size": 48},
        {"heads": (9, 3), "dims": (64, 64), "block_size": 128},
        {"heads": (80, 1), "block_size": None},
    ],
    ids=str,
)
def test_ragged_rows(make, shape):
    for seq_lens in (RAGGED, [700], [0, 0, 1, 37, 130] * 60):
        batch = make(seq_lens, **shape)
        assert_close(decode(*batch.decode), batch.expected())
    for hint, seq_len, queries in [(4, 3001, 4), (2, 700, 21), (1, 0, 1)]:  # a lone row
        batch = make([seq_len], [queries], **shape)
        result = paged_prefill(*batch.prefill, return_lse=True, max_query_len=hint)
        assert_close(result, batch.expected())
    query_lens = [1, 3, 0, 8, 2, 2, 1, 5, 8, 7, 4, 8]
    batch = make(RAGGED, query_lens, **shape)
    for hint in (1, 2, 8):
        result = paged_prefill(*batch.prefill, return_lse=True, max_query_len=hint)
        assert_close(result, batch.expected())


@pytest.mark.parametrize("num_splits", [1, 8])
def test_whole_rows_empty_parts_and_sharp_scores(make, num_splits):
    batch = make(RAGGED)
    result = decode(*batch.decode, num_splits=num_splits, scale=2.0)
    assert_close(result, batch.expected(scale=2.0))


@pytest.mark.parametrize("window", [1, 5, 37, 1000])
def test_every_option_and_freed_blocks_before_the_window(make, device, window):
    options = {
        "window": window,
        "soft_cap": 30.0,
        "sinks": torch.linspace(-3, 6, 32, device=device),
        "alibi_slopes": 2 ** -torch.linspace(1, 12, 32 * len(RAGGED), device=device).view(-1, 32),
    }
    for queries in (1, 4):
        batch = make(RAGGED, [queries] * len(RAGGED))
        batch.block_tables[-1, : (RAGGED[-1] - queries + 1 - window) // 16] = 2**30
        if queries == 1:
            result = decode(*batch.decode, **options)
        else:
            result = paged_prefill(*batch.prefill, return_lse=True, max_query_len=4, **options)
        assert_close(result, batch.expected(**options))


def test_a_row_of_infinite_values_harms_no_other(make):
    batch = make([130, 3, 20] * 100)
    expected = batch.expected()
    batch.v_cache[batch.block_tables[::3, :9].long()] = torch.inf
    others = torch.arange(300) % 3 > 0
    assert_close([x[others] for x in decode(*batch.decode)], [x[others] for x in expected])


def test_a_busy_card_gives_the_same_bits_each_time(make):
    batch = make([row * 37 % 400 for row in range(300)])
    first = decode(*batch.decode)
    assert_close(first, batch.expected())
    assert all(torch.equal(decode(*batch.decode)[0], first[0]) for _ in range(100))

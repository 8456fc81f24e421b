"""Bad arguments raise a typed error that names them."""

import re

import pytest
import torch

from pagedkv.attention import fmha, merge_states, paged_decode, paged_prefill, write_kv
from pagedkv.errors import BackendError, InvalidArgumentError
from tests.attention.reference import make_batch

NAMES = ("q", "k_cache", "v_cache", "block_tables", "seq_lens", "query_starts")
BATCH = make_batch("cpu", [20, 5])


def raises(name):
    return pytest.raises(InvalidArgumentError, match=rf"\b{re.escape(name)}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", [1.0]),
        ("q", BATCH.q[0]),
        ("q", BATCH.q.double()),
        ("q", BATCH.q.half()),
        ("q", BATCH.q[:, :3]),
        ("q", BATCH.q[..., :16]),
        ("k_cache", BATCH.k_cache.to("meta")),
        ("v_cache", BATCH.v_cache[1:]),
        ("v_cache", BATCH.v_cache.half()),
        ("block_tables", BATCH.block_tables[:1]),
        ("block_tables", BATCH.block_tables.float()),
        ("seq_lens", [20, 5]),
        ("scale", float("nan")),
        ("window", 0),
        ("window", 2.0),
        ("window", True),
        ("soft_cap", 0.0),
        ("k_scale", -1.0),
        ("v_scale", torch.ones(2)),
        ("out", torch.empty(2, 4, 16)),
        ("out", torch.empty(1, 4, 32).expand(2, 4, 32)),
        ("backend", "cuda"),
        ("backend", ["torch"]),
    ],
)
def test_shared_arguments(name, value):
    for operator, count in ((paged_decode, 5), (paged_prefill, 6)):
        with raises(name):
            operator(**dict(zip(NAMES[:count], BATCH.prefill, strict=False)) | {name: value})


def test_each_operators_own_arguments():
    for name, value in [("num_splits", 0), ("num_splits", 257), ("plan", 1), ("max_seq_len", -1)]:
        with raises(name):
            paged_decode(*BATCH.decode, **{name: value})
    with raises("seq_lens"):
        paged_decode(BATCH.q[:1], *BATCH.decode[1:])
    with raises("k_cache"):
        paged_decode(BATCH.q, BATCH.k_cache[:1], BATCH.v_cache[:1], None, BATCH.seq_lens)
    with raises("query_starts"):
        paged_prefill(*BATCH.decode, BATCH.query_starts[:2])
    with raises("window"):
        paged_prefill(*BATCH.prefill, causal=False, window=3)
    dense = torch.zeros(2, 2, 3, 8)
    with raises("query_offset"):
        fmha(dense, dense, dense, query_offset=0)
    with raises("k"):
        fmha(dense, dense[:1], dense[:1])
    with raises("v"):
        fmha(dense, dense, dense[:, :, :2])
    with raises("slots"):
        write_kv(*BATCH.rows[1], BATCH.k_cache, BATCH.v_cache, torch.arange(4))
    with raises("lses"):
        merge_states(dense, torch.zeros(2, 2))


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("seq_lens", 0, -1),
        ("seq_lens", 1, 10_000),
        ("block_tables", (0, 1), -1),
        ("block_tables", (1, 0), 10_000),
        ("query_starts", 1, 3),
        ("query_starts", 2, 0),
    ],
)
def test_validate_finds_bad_lengths_and_blocks(device, backend, name, index, value):
    batch = make_batch(device, [20, 5])
    getattr(batch, name)[index] = value
    with raises(name):
        paged_prefill(*batch.prefill, backend=backend, validate=True)
    with raises(name):
        paged_prefill(*batch.prefill, backend="torch")


def test_validate_ignores_entries_that_are_not_read():
    batch = make_batch("cpu", [40, 5])
    batch.block_tables[0, 0] = -1
    assert paged_decode(*batch.decode, window=24, validate=True).isfinite().all()
    with raises("block_tables[0, 0]"):
        paged_decode(*batch.decode, window=25, validate=True)


@pytest.mark.parametrize("slot", [-2, 10_000])
def test_a_bad_slot_writes_nothing(device, backend, slot):
    k, cache = torch.ones(2, 1, 8, device=device), torch.zeros(2, 2, 4, 1, 8, device=device)
    slots = torch.tensor([0, slot], device=device)
    with raises("slots[1]"):
        write_kv(k, k, *cache, slots, backend=backend, validate=True)
    assert not cache.any()


def test_a_back_end_says_what_it_cannot_do(device):
    pytest.importorskip("triton")
    with pytest.raises(BackendError, match="head sizes up to"):
        paged_decode(*make_batch(device, [1], dims=(640, 64)).decode, backend="triton")

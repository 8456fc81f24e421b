"""With `batch_invariant`, a query has the same bits in decode, in any chunk, and in any batch."""

import pytest
import torch

from pagedkv.attention import fmha, paged_decode, paged_prefill
from tests.attention.reference import FP8, assert_close, make_batch
from tests.offline import compiled_kernels

CASES = {
    "plain": ({"heads": (4, 1)}, {}),
    "window and sinks": ({"heads": (3, 1)}, {"window": 37, "sinks": True, "soft_cap": 9.0}),
    "float32": ({"heads": (2, 2), "dtype": torch.float32}, {"alibi_slopes": True}),
    "fp8": ({"heads": (2, 1), "kv_dtype": FP8}, {"k_scale": 0.5, "v_scale": 2.0}),
}
REST = ("plain", "float32", "fp8")
LARGE = {
    "pages of 128": ({"heads": (32, 8), "dims": (128, 128), "block_size": 128}, {}),
    "pages of 16": ({"heads": (16, 8), "dims": (128, 128), "dtype": torch.float16}, {}),
    "heads of 64": ({"heads": (9, 3), "dims": (64, 64)}, {"window": 300, "sinks": True}),
    "MLA": ({"heads": (16, 1), "dims": (576, 512), "mla": True}, {}),
    "fp8": ({"heads": (8, 2), "dims": (128, 128), "kv_dtype": FP8}, {}),
}


def compare(device, backend, length, chunks, shape, options, *, batch_invariant=True):
    """Whether each (first, end) of a row's queries gets the bits that it has in the whole row."""
    batch = make_batch(device, [length], [length], **shape)
    per_head = torch.linspace(0.01, 0.2, batch.q.shape[1], device=device)
    options = {name: per_head if value is True else value for name, value in options.items()}
    expected = batch.expected(**options)
    options |= {"backend": backend, "return_lse": True, "batch_invariant": batch_invariant}
    whole = paged_prefill(*batch.prefill, **options)
    assert_close(whole, expected)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    caches, tables = (batch.k_cache, batch.v_cache), batch.block_tables.repeat(len(chunks), 1)
    ends = integers([end for _, end in chunks])
    starts = integers([0, *(end - first for first, end in chunks)]).cumsum(0, dtype=torch.int32)
    tokens = torch.cat([torch.arange(*chunk, device=device) for chunk in chunks])
    results = [(tokens, paged_prefill(batch.q[tokens], *caches, tables, ends, starts, **options))]
    for rows in slice(None), slice(1):
        last = ends[rows].long() - 1
        decoded = paged_decode(batch.q[last], *caches, tables[rows], ends[rows], **options)
        results.append((last, decoded))
    return all(
        torch.equal(part, full[where])
        for where, result in results
        for part, full in zip(result, whole, strict=True)
    )


@pytest.mark.parametrize(
    "case", ["window and sinks", *(pytest.param(name, marks=pytest.mark.slow) for name in REST)]
)
def test_a_query_has_the_same_bits_however_it_is_reached(device, backend, half, case):
    shape, options = CASES[case]
    chunks = [(68, 75), (0, 1), (45, 66)]
    assert compare(device, backend, 75, chunks, {"dtype": half} | shape, options)


def test_it_has_not_by_default(device):
    shape = CASES["float32"][0]
    assert not compare(device, "torch", 75, [(68, 75), (45, 66)], shape, {}, batch_invariant=False)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE)
def test_at_real_sizes(device, case):
    shape, options = LARGE[case]
    ends = [1301, *range(1, 1300, 27)]  # more items than SMs, and every place in a page
    chunks = [(end - min(end, (1, 5, 16, 17, 200)[end % 5]), end) for end in ends]
    assert compare(device, "triton", 1301, chunks, {"dtype": torch.bfloat16} | shape, options)


@pytest.mark.gpu
def test_a_cache_among_other_layers_gives_the_same_bits(device):
    batch = make_batch(device, [300, 37], heads=(6, 3), dims=(64, 64), dtype=torch.bfloat16)
    q, *caches, tables, seq_lens = batch.decode
    size = caches[0][0].numel()
    moved = [x.new_zeros(len(x), size + 64)[:, :size].view(x.shape).copy_(x) for x in caches]
    results = (paged_decode(q, *x, tables, seq_lens, batch_invariant=True) for x in (caches, moved))
    assert torch.equal(*results)


def test_dense_attention_gives_the_bits_of_decode(device, backend, half):
    batch = make_batch(device, [70], heads=(2, 1), dtype=half)
    options = {"backend": backend, "batch_invariant": True, "return_lse": True}
    q = torch.cat([batch.q.repeat(9, 1, 1) * 2, batch.q])
    dense = fmha(*(x.transpose(0, 1)[None] for x in (q, *batch.rows[0])), causal=True, **options)
    for ours, theirs in zip(dense, paged_decode(*batch.decode, **options), strict=True):
        assert torch.equal(ours[:, :, -1], theirs)


def test_blocks_behind_a_window_are_not_read_and_padding_is_zero(device, backend, half):
    batch = make_batch(device, [90, 0], [3, 1], heads=(2, 1), dtype=half)
    expected = batch.expected(window=5)
    batch.block_tables[0, :5] = 2**30
    q = torch.cat([batch.q, batch.q])
    options = {"backend": backend, "batch_invariant": True, "return_lse": True, "window": 5}
    out, lse = paged_prefill(q, *batch.prefill[1:], **options)
    assert_close((out[:4], lse[:4]), expected)
    assert not out[4:].any()


@pytest.mark.slow
def test_it_reaches_the_back_end_under_torch_compile(device):
    batch = make_batch(device, [40], [20])

    def attend(*inputs):
        return paged_prefill(*inputs, batch_invariant=True)

    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    assert torch.equal(compiled(*batch.prefill), attend(*batch.prefill))


@pytest.mark.sm_90
def test_the_portable_kernel_compiles():
    names = compiled_kernels("sm_90", "tests.attention.invariant_launches:portable")
    assert names == {"invariant_kernel", "padding_kernel"}


@pytest.mark.sm_90
def test_the_hopper_kernels_compile():
    names = compiled_kernels("sm_90", "tests.attention.invariant_launches:hopper")
    assert names == {"hopper_prefill", "plan_prefill", "padding_kernel"}

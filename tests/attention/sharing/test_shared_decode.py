"""Decode with `share_prefixes=True`, against float64. Each test also checks the cascades found."""

import pytest
import torch

from pagedkv.attention import paged_decode
from pagedkv.errors import InvalidArgumentError
from tests.attention.reference import FP8, assert_close, make_batch, make_plan
from tests.attention.sharing.families import found_cascades, make_family, spoil

pytestmark = pytest.mark.usefixtures("eager_to_cascade")

TRITON = {"backend": "triton", "return_lse": True}


def decode(batch, plan=None, **options):
    """Check the result, and return the cascades."""
    plan = plan or make_plan(batch, share_prefixes=True, window=options.get("window"))
    plan.update(batch.block_tables, batch.seq_lens)
    for each in (plan._workspace, plan._workspace.cascades):
        each.partial_lse.fill_(torch.nan)  # a slot that is merged must have been written
    result = paged_decode(*batch.decode, plan=plan, **TRITON, **options)
    assert_close(result, batch.expected(**options))
    return found_cascades(plan)


def test_groups_under_a_system_prompt_among_strangers_and_empty_rows(device, half):
    rows = [300, 0, (230, 0, 208), 500, (330, 2, 224), (310, 0, 288), 0, (209, 0, 208)]
    cascades = decode(make_family(device, rows, dtype=half))
    assert cascades == [(0, 208, [0, 2, 4, 5, 7]), (208, 224, [2, 4]), (208, 288, [0, 5])]


@pytest.mark.parametrize("block_size", [1, 24, 128])
def test_rows_that_share_all_their_keys(device, half, block_size):
    rows = [150, (150, 0, 150), (147, 0, 147)]
    assert decode(make_family(device, rows, dtype=half, block_size=block_size)) == [
        (0, 144, [0, 1, 2])
    ]


def test_members_have_their_own_alibi_and_count_their_sink_once(device):
    batch = make_family(device, [70, (90, 0, 64), 5], heads=(2, 1), dtype=torch.float32)
    slopes = torch.linspace(0.01, 0.1, 6, device=device).view(3, 2)
    sinks = torch.tensor([2.0, -1.0], device=device)
    assert decode(batch, sinks=sinks, alibi_slopes=slopes) == [(0, 64, [0, 1])]


def test_a_group_too_large_for_one_cascade(device):
    rows = [64] + [(64 + i, 0, 64) for i in range(6)]
    batch = make_family(device, rows, heads=(6, 1), dims=(80, 48), dtype=torch.float32)
    assert decode(batch, scale=0.3) == [(0, 64, [0, 1, 2, 3, 4]), (0, 64, [5, 6])]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"kv_dtype": FP8}, {"k_scale": 0.5, "v_scale": 2.0, "soft_cap": 1.5}),
        ({"heads": (3, 1), "dims": (576, 512), "mla": True}, {}),
    ],
    ids=["fp8", "mla"],
)
def test_other_shapes_and_options(device, half, shape, options):
    batch = make_family(device, [90, (100, 0, 80), (80, 0, 80)], dtype=half, **shape)
    assert decode(batch, **options) == [(0, 80, [0, 1, 2])]


def test_a_window_hides_shared_keys_from_each_row_in_its_own_way(device, half):
    rows = [330, (325, 0, 320), (370, 0, 320), (520, 0, 320)]
    batch = make_family(device, rows, dtype=half)
    spoil(batch, batch.block_tables[0, :7])
    batch.block_tables[:, :7] = 2**30  # given back, as blocks before a window may be
    assert decode(batch, window=200) == [(125, 320, [0, 1, 2])]


def test_tables_that_part_and_meet_again_are_not_taken_for_equal(device, half):
    batch = make_family(device, [256, (256, 0, 256), (256, 0, 256), 16], dtype=half)
    batch.block_tables[2, 3] = batch.block_tables[3, 0]
    for ours, theirs in zip(batch.rows[2], batch.rows[3], strict=True):
        ours[48:64] = theirs
    assert decode(batch) == [(0, 256, [0, 1])]


def test_one_plan_serves_changing_batches(device, half):
    shared = make_family(device, [70, (90, 0, 64), 20], dtype=half)
    plan = make_plan(shared, share_prefixes=True)
    assert decode(shared, plan) == [(0, 64, [0, 1])]
    shared.seq_lens[1], shared.rows[1] = 0, [x[:0] for x in shared.rows[1]]  # keeps its old table
    assert decode(shared, plan) == []

    contiguous = make_batch(device, [40, 50, 3], dtype=half, block_size=None)
    with pytest.raises(InvalidArgumentError, match="updated with block_tables"):
        paged_decode(*contiguous.decode, plan=plan, **TRITON)
    plan.update(None, contiguous.seq_lens)
    assert_close(paged_decode(*contiguous.decode, plan=plan, **TRITON), contiguous.expected())
    plan.update(shared.block_tables[:0], shared.seq_lens[:0])
    assert found_cascades(plan) == []


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([300, 20], {}),
        ([70, (90, 0, 64)], {"batch_invariant": True}),
        ([70, (90, 0, 64)], {"num_splits": 2}),
    ],
    ids=["nothing shared", "batch_invariant", "num_splits"],
)
def test_these_calls_give_the_same_bits_as_without_sharing(device, half, rows, options):
    batch, results = make_family(device, rows, dtype=half), []
    for share in (True, False):
        plan = make_plan(batch, share_prefixes=share)
        plan.update(batch.block_tables, batch.seq_lens)
        results.append(paged_decode(*batch.decode, plan=plan, **TRITON, **options))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_under_torch_compile(device, half):
    batch = make_family(device, [70, (90, 0, 64)], dtype=half)
    plan = make_plan(batch, share_prefixes=True)

    def step(q, k_cache, v_cache, tables, seq_lens):
        plan.update(tables, seq_lens)
        return paged_decode(q, k_cache, v_cache, tables.long(), seq_lens, plan=plan, **TRITON)

    compiler = "inductor" if device.type == "cuda" else "aot_eager"  # which needs no C++ compiler
    torch.compiler.reset()
    result = torch.compile(step, fullgraph=True, backend=compiler)(*batch.decode)
    assert_close(result, batch.expected())
    assert found_cascades(plan) == [(0, 64, [0, 1])]

"""The comparison that the other tests rely on rejects the faults that kernels really have."""

import math

import pytest
import torch

from pagedkv.attention import paged_decode
from tests.attention.reference import assert_close, make_batch


@pytest.mark.parametrize("part", ["out", "lse"])
@pytest.mark.parametrize(("length", "lost"), [(3000, 16), (900, 1)], ids=["page", "key"])
def test_lost_keys_show_in_each_part_of_a_result(device, length, lost, part):
    batch = make_batch(device, [length], heads=(32, 8), dims=(128, 128), dtype=torch.bfloat16)
    expected = batch.expected()
    out, lse = paged_decode(*batch.decode, return_lse=True)
    assert_close((out, lse), expected)

    batch.seq_lens -= lost
    short_out, short_lse = paged_decode(*batch.decode, return_lse=True)
    with pytest.raises(AssertionError):
        assert_close((short_out, lse) if part == "out" else (out, short_lse), expected)


@pytest.mark.parametrize(
    ("part", "row", "value"), [(0, 0, math.nan), (0, 1, 1e-6), (1, 0, math.nan), (1, 1, -1e38)]
)
def test_nan_and_nearly_empty_results_are_rejected(part, row, value):
    batch = make_batch("cpu", [5, 0], dtype=torch.bfloat16)
    result = paged_decode(*batch.decode, return_lse=True)
    assert_close(result, batch.expected())
    result[part][row, 0] = value
    with pytest.raises(AssertionError):
        assert_close(result, batch.expected())

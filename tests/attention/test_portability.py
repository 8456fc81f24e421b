"""Kernels compile for cards that are not here, and fit their shared memory."""

import pytest

from tests.offline import PORTABLE, compiled_kernels

pytest.importorskip("triton")

KERNELS = "balance cut_evenly split reduce ragged dense padding write merge"
KERNELS += " claim group balance_stacks balance_rest stack reduce_stacked"


@pytest.mark.parametrize("target", PORTABLE)
def test_every_kernel_compiles(target):
    compiled = compiled_kernels(target, "tests.attention.launches:every_kernel")
    assert compiled == {f"{name}_kernel" for name in KERNELS.split()}


@pytest.mark.parametrize("target", ["sm_86", "gfx942"])
def test_large_heads_fit_a_card_with_little_shared_memory(target):
    compiled = compiled_kernels(target, "tests.attention.launches:large_heads")
    assert compiled >= {"split_kernel", "dense_kernel"}

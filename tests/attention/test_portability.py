"""Kernels compile for cards that are not here, and fit their shared memory."""

import pytest
import torch

from pagedkv.gpu import runtime
from tests.offline import PORTABLE, TARGETS, compiled_kernels

triton = pytest.importorskip("triton")

KERNELS = "balance split_evenly split reduce ragged dense padding write merge"
KERNELS += " segment group balance_cascades balance_rest cascade reduce_cascaded"


@pytest.mark.parametrize("target", PORTABLE)
def test_every_kernel_compiles(target):
    compiled = compiled_kernels(target, "tests.attention.launches:every_kernel")
    assert compiled == {f"{name}_kernel" for name in KERNELS.split()}


@pytest.mark.sm_90
def test_sinks_and_alibi_compile():
    compiled = compiled_kernels("sm_90", "tests.attention.launches:sinks_and_alibi")
    assert compiled >= {f"{name}_kernel" for name in ("split", "reduce", "cascade", "ragged")}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shapes", ["common_heads", "large_heads", "large_groups", "other_types"])
def test_the_rules_tiles_fit_shared_memory(target, shapes):
    assert "split_kernel" in compiled_kernels(target, f"tests.attention.launches:{shapes}")


class TightKernel:
    __name__ = "kernel"

    def __init__(self, limit):
        self.limit, self.tried = limit, []

    def __getitem__(self, grid):
        def run(num_stages, enable_fp_fusion):
            assert enable_fp_fusion
            self.tried.append(num_stages)
            if num_stages > self.limit:
                raise triton.OutOfResources(num_stages, self.limit, "shared memory")

        return run


@pytest.mark.filterwarnings("error")
def test_a_kernel_that_outgrows_the_estimate_gets_fewer_stages_and_a_warning():
    kernel, cpu = TightKernel(2), torch.device("cpu")
    with pytest.warns(RuntimeWarning, match="kernel does not fit"):
        runtime.launch(kernel, (1,), cpu, num_stages=4)
    assert kernel.tried == [4, 3, 2]
    with pytest.raises(triton.OutOfResources):
        runtime.launch(TightKernel(0), (1,), cpu, num_stages=1)

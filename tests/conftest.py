"""Kernels run on the GPU where there is one, and in Triton's interpreter elsewhere."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from pagedkv.gpu import prepared

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import
os.environ["PAGEDKV_TUNING_DIR"] = os.devnull  # the tests never see a developer's own tuning
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def no_prepared_calls():
    """An earlier test's would not see what this one patches."""
    prepared.forget()


@pytest.fixture
def device():
    """Where kernels run."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

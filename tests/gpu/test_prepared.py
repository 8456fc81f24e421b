"""What is prepared and what is not, seen through a kernel that only notes its arguments."""

import gc
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from pagedkv.errors import BackendError
from pagedkv.gpu import launchers, prepared, runtime


class Kernel:
    arg_names = ("x", "scratch", "out", "option")

    def __init__(self):
        self.launches = []
        self.decisions = 0

    def __getitem__(self, grid):
        def run(*args, **constants):
            self.launches.append([each.data_ptr() for each in args[:3]])
            return self

        return run


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(prepared, "_is_on_current_gpu", lambda value: True)
    monkeypatch.setattr(launchers, "_wanted", lambda: "triton")
    return Kernel()


def make_operator(kernel, before=lambda x: x, after=lambda out: out):
    @prepared.prepared
    def operator(x, option=None, other=None):
        kernel.decisions += 1
        x, scratch, out = before(x), x.new_empty(3), x.new_empty(x.shape)
        runtime.launch(kernel, (1,), x.device, x, scratch, out, option=option)
        return after(out)

    return operator


def test_later_calls_decide_nothing_and_use_their_own_tensors(kernel):
    operator, inputs = make_operator(kernel), [torch.zeros(4, 8) for _ in range(5)]
    results = [operator(x, (1, 2)) for x in inputs]
    assert kernel.decisions == 2
    for x, out, (read, scratch, written) in zip(inputs, results, kernel.launches, strict=True):
        assert (read, written, out.shape) == (x.data_ptr(), out.data_ptr(), x.shape)
        assert scratch not in (read, written)


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


CHANGES = {
    "value": lambda f, x: f(x, 2, x),
    "type": lambda f, x: f(x, True, x),
    "keyword": lambda f, x: f(x, other=1, option=x),
    "shape": lambda f, x: f(x[:3], 1, x),
    "strides": lambda f, x: f(x.T, 1, x),
    "dtype": lambda f, x: f(x.view(torch.int32), 1, x),
    "alignment": lambda f, x: f(y := torch.zeros(17)[1:].view(4, 4), 1, y),
    "aliasing": lambda f, x: f(x, 1, x.clone()),
    "gradient": lambda f, x: f(x.requires_grad_(), 1, x),
    "grad mode": torch.no_grad()(lambda f, x: f(x, 1, x)),
    "thread": lambda f, x: in_a_thread(lambda: f(x, 1, x)),
    "forgetting": lambda f, x: (prepared.forget(), f(x, 1, x)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_difference_decides_again(kernel, change):
    operator, x = make_operator(kernel), torch.zeros(4, 4)
    for _ in range(3):
        operator(x, 1, x)
    assert kernel.decisions == 2
    CHANGES[change](operator, x)
    assert kernel.decisions == 3


def test_a_new_thread_does_not_inherit_the_calls_of_one_that_ended(kernel):
    """It may get the same id, but has no CUDA context until Triton launches something in it."""
    operator, x = make_operator(kernel), torch.zeros(4)
    for _ in range(8):
        in_a_thread(lambda: operator(x))
    assert kernel.decisions == 8


def test_a_list_that_was_edited_decides_again(kernel):
    operator, x, option = make_operator(kernel), torch.zeros(4), [1, 2]
    for option[1] in (2, 2, 2, 3, 2.0):
        operator(x, option)
    assert kernel.decisions == 4


UNREPEATABLE = {
    "a copy": ({"before": lambda x: x.T.contiguous()}, None),
    "a slice": ({"before": lambda x: x[1:]}, None),
    "a write": ({"before": lambda x: x.zero_()}, None),
    "a read": ({"before": lambda x: (x.tolist(), x)[1]}, None),
    "a branch": ({"before": lambda x: (bool(x[0, 0]), x)[1]}, None),
    "a view as the result": ({"after": lambda out: out.transpose(0, 1)}, None),
    "a number as the result": ({"after": lambda out: (out, 1)}, None),
    "an array as an option": ({}, np.ones(1)),
    "a tensor in a pair": ({}, (torch.ones(()), 1)),
}


@pytest.mark.parametrize("case", UNREPEATABLE)
def test_a_call_that_does_more_than_launch_is_never_repeated(kernel, case):
    steps, option = UNREPEATABLE[case]
    operator = make_operator(kernel, **steps)
    for _ in range(4):
        operator(torch.zeros(4, 4), option)
    assert kernel.decisions == len(kernel.launches) == 4


def test_a_call_that_cannot_be_watched_is_never_repeated(kernel):
    @prepared.prepared
    def count(x):
        x.add_(1)
        runtime.launch(kernel, (1,), x.device, x, x, x, option=None)

    x = torch.zeros(())
    with torch._C.DisableTorchFunction():
        for _ in range(4):
            count(x)
    assert x == 4


def test_a_prepared_call_inside_another_is_repeated_with_it(kernel):
    inner, x = make_operator(kernel), torch.zeros(4)
    outer = make_operator(kernel, before=inner)
    for function in (inner, inner, outer, outer, outer):
        function(x)
    first, second = kernel.launches[-2:]
    assert (kernel.decisions, len(kernel.launches)) == (5, 8)
    assert (first[0], second[0]) == (x.data_ptr(), first[2])


def test_no_tensor_is_kept_alive_and_signatures_are_bounded(kernel, monkeypatch):
    monkeypatch.setattr(prepared, "MAX_SIGNATURES", 4)
    operator, x = make_operator(kernel), torch.zeros(4)
    references = [weakref.ref(x), *(weakref.ref(operator(x)) for _ in range(3))]
    del x
    gc.collect()
    assert [each() for each in references] == [None] * 4
    for option in range(9):
        operator(torch.zeros(4), option)
    assert len(prepared._calls) <= 4


def test_an_unknown_launcher_is_refused(monkeypatch):
    monkeypatch.setenv(launchers.VARIABLE, "fast")
    with pytest.raises(BackendError, match="PAGEDKV_LAUNCHER must be 'auto', 'triton' or 'driver'"):
        launchers._wanted.__wrapped__()


def test_a_kernel_that_was_cached_without_its_ptx_is_refused_by_the_driver():
    kernel = mock.Mock(asm={"cubin": b""})
    with pytest.raises(BackendError, match="TRITON_STORE_BINARY_ONLY"):
        launchers.cuda_driver.declared_sizes(kernel)


def test_what_the_driver_refuses_goes_through_triton_with_a_warning(kernel, monkeypatch):
    def refuse(launches, device):
        raise BackendError("an unknown parameter")

    monkeypatch.setattr(launchers.cuda_driver, "Launches", refuse)
    monkeypatch.setattr(launchers, "_wanted", lambda: "auto")
    operator, x = make_operator(kernel), torch.zeros(4)
    operator(x)
    with pytest.warns(RuntimeWarning, match="an unknown parameter"):
        operator(x)
    operator(x)
    assert (kernel.decisions, len(kernel.launches)) == (2, 3)

    monkeypatch.setattr(launchers, "_wanted", lambda: "driver")
    operator(x, 1)
    with pytest.raises(BackendError, match="an unknown parameter"):
        operator(x, 1)

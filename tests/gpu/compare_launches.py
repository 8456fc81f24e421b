"""Check that a prepared call gives the driver the same bytes as a call that decides anew."""

import itertools
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from pagedkv.gpu import prepared
from pagedkv.gpu.recording import PreparedCall
from tests.gpu import calls, fake_cuda


class Allocations(TorchFunctionMode):
    def __init__(self):
        self.tensors = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__:
            self.tensors.append(result)
        return result


def observe(function, args, options):
    """The launches, with each address in a new tensor replaced by the order of its first use."""
    with fake_cuda.listening() as launches, Allocations() as allocations:
        result = function(*args, **options)
    spans = [range(t.data_ptr(), t.data_ptr() + t.nbytes) for t in allocations.tensors]
    new = {}

    def rename(parameter):
        address = int.from_bytes(parameter[:8], sys.byteorder)
        if len(parameter) < 8 or not any(address in span for span in spans):
            return parameter
        return new.setdefault(address, len(new)), parameter[8:]

    launches = [each._replace(parameters=[*map(rename, each.parameters)]) for each in launches]
    results = [
        (new.get(each.data_ptr(), id(each)), each.shape, each.stride(), each.dtype)
        for each in (result if isinstance(result, tuple) else [result])
        if each is not None
    ]
    ends = sorted({*new, *(span.stop for span in spans)})
    room = dict(itertools.pairwise(ends))
    needed = {span.start: len(span) for span in spans}
    sizes = [(room[address] - address, needed.get(address)) for address in new]
    assert all(address % prepared.ALIGNMENT == 0 for address in new)
    return (launches, results), sizes


def compare(make):
    prepared.forget()
    alive = [make("cpu", seed) for seed in range(4)]
    for function, args, options in alive[:2]:
        function(*args, **options)
    assert [type(each) for each in prepared._calls.values()] == [PreparedCall]
    for fake_cuda.stream, (function, args, options) in zip((5 << 32, 0), alive[2:], strict=True):
        expected, needed = observe(function.__wrapped__, args, options)
        seen, given = observe(function, args, options)
        assert expected[0]
        assert seen == expected
        assert all(room >= need for (room, _), (_, need) in zip(given, needed, strict=True))
    assert len(prepared._calls) == 1
    fake_cuda.stream = fake_cuda.BAD_STREAM
    with pytest.raises(RuntimeError, match="a fake error"):
        function(*args, **options)
    fake_cuda.stream = 0
    return [launch.name for launch in expected[0]]


if __name__ == "__main__":
    fake_cuda.install()
    for make, mode in itertools.product(calls.EVERY, (torch.enable_grad, torch.inference_mode)):
        with mode():
            print(make.__name__, *compare(make), flush=True)

"""Watch a call, and repeat it if all that it did was to allocate and to launch kernels."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pagedkv.gpu import launchers, runtime

SCRATCH_ALIGNMENT = 512  # bytes, as torch's own allocations have

_ALLOCATIONS = frozenset(("empty", "new_empty"))
# These read no value and change none. Those that may copy give an address that no argument or
# allocation has, and a call that uses it is not repeated.
_DESCRIPTIONS = ("__get__", "__len__", "data_ptr", "dim", "numel", "size", "stride")
_VIEWS = ("__getitem__", "contiguous", "expand", "flatten", "reshape", "transpose", "view")
_HARMLESS = frozenset((*_DESCRIPTIONS, *_VIEWS))


class PreparedCall:
    """The allocations and launches of one call.

    Kernels find their memory in a list of addresses: the arguments', the results', and those of
    the scratch tensors, which are parts of one allocation.
    """

    def __init__(
        self,
        launch: Callable[[list[int]], None],
        new_results: Sequence[Tensor],
        scratch: Sequence[Tensor],
        returned: int | tuple[int, ...] | None,
    ) -> None:
        """`returned` counts through the arguments, and on through `new_results`."""
        self._launch, self._returned = launch, returned
        self._results = [(each.shape, each.dtype) for each in new_results]
        sizes = (each.nbytes + -each.nbytes % SCRATCH_ALIGNMENT for each in scratch)
        *self._offsets, self._scratch_bytes = itertools.accumulate(sizes, initial=0)

    def __call__(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        allocate = tensors[0].new_empty
        for shape, dtype in self._results:
            tensors.append(result := allocate(shape, dtype=dtype))
            addresses.append(result.data_ptr())
        if self._offsets:
            scratch = allocate(self._scratch_bytes, dtype=torch.uint8)
            start = scratch.data_ptr()
            addresses += [start + offset for offset in self._offsets]
        self._launch(addresses)
        if isinstance(self._returned, tuple):
            return tuple([tensors[index] for index in self._returned])
        return None if self._returned is None else tensors[self._returned]


class Recording(TorchFunctionMode):
    """Sees this thread's launches, and all that it asks of torch."""

    def __enter__(self) -> "Recording":
        self._allocated: list[Tensor] = []  # alive, so that no two have one address
        self._saw_torch = self._did_more = False
        self._watch = runtime.recording()
        self._launches = self._watch.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._watch.__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", None)
        self._saw_torch = True
        if name in _ALLOCATIONS:
            self._allocated.append(result)
        elif name not in _HARMLESS:
            self._did_more = True
        return result

    def prepare(
        self, arguments: Sequence[Tensor], kept: Sequence[Tensor], result: Any
    ) -> PreparedCall | None:
        """The call, if it can be repeated. `kept` are buffers that stay where they are."""
        if not self._saw_torch:
            return None  # the caller has switched torch's function modes off
        launches = [launch for launch in self._launches if 0 not in launch.grid]
        if self._did_more or not launches or any(launch.kernel is None for launch in launches):
            return None  # the interpreter has no compiled kernel
        results = result if isinstance(result, tuple) else () if result is None else (result,)
        new_results = [each for each in self._allocated if any(each is r for r in results)]
        scratch = [each for each in self._allocated if not any(each is r for r in results)]
        places = {id(each): index for index, each in enumerate([*arguments, *new_results])}
        if not all(id(each) in places for each in results):
            return None
        indices = tuple(places[id(each)] for each in results)
        returned = indices if isinstance(result, tuple) else indices[0] if indices else None
        try:
            launch = launchers.bind(launches, [*arguments, *new_results, *scratch], kept)
        except launchers.UnknownAddressError:
            return None
        return PreparedCall(launch, new_results, scratch, returned)

"""What a forward pass exchanges with the other ranks: by NCCL between GPUs, and else by gloo.

NCCL's kernels go on the current stream, with no wait on the host, so CUDA graphs capture them.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from pagedkv.engine.ranks import gloo
from pagedkv.engine.ranks.place import Place
from pagedkv.errors import RankLostError

ABORT_SECONDS = 5
WARM_UP_SIZES = [2**power for power in range(8, 27)]  # of 16-bit values
# Defaults for torch's side. NCCL's own stay as they are: it reads each once in a process, so an
# earlier user in rank 0's could leave the ranks at odds.
_NCCL_DEFAULTS = {
    "TORCH_NCCL_CUDA_EVENT_CACHE": "0",  # no event passes from a capture to torch's watchdog
    # A lost rank is an error for the callers, and torch would end their process over it.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # it would poll a store that may be gone
}


class Collectives:
    """All ranks must make the same calls in the same order, on contiguous tensors."""

    def __init__(
        self, store: dist.Store, place: Place, device: torch.device, *, uses_nccl: bool
    ) -> None:
        self.rank, self.size = place.rank, place.size
        self._exit = contextlib.ExitStack()
        self._aborting: threading.Thread | None = None
        self._uses_nccl = uses_nccl
        store = dist.PrefixStore("collectives", store)
        self._group: Any
        if uses_nccl:
            self._exit.enter_context(_nccl_environment(place))
            self._group = _nccl_group(store, place)
        else:
            self._group = gloo.connect(store, place)
        self._device = device

    def __deepcopy__(self, memo: dict[int, Any]) -> "Collectives":
        return self  # copies of a transformers model share it, as they do its weights

    def warm_up(self) -> None:
        """NCCL picks an algorithm by size, and connects and takes its buffers at the first use.

        That must come before the pool is sized, and outside any capture.
        """
        for size in WARM_UP_SIZES if self._uses_nccl else ():
            x = torch.zeros(size, device=self._device, dtype=torch.float16)
            self.gather(self.sum(x)[: size // self.size])
        ones = torch.ones(1, 1, device=self._device, dtype=torch.float32)
        if self.gather(self.sum(self.from_first(ones))).sum().item() != self.size**2:
            raise RankLostError("the ranks' first exchange gave a wrong result")

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        self._run(self._group.allreduce, dist.AllreduceOptions(), [x])
        return x

    def from_first(self, x: Tensor) -> Tensor:
        """Overwrite `x` with rank 0's."""
        options = dist.BroadcastOptions()
        options.rootRank = options.rootTensor = 0
        self._run(self._group.broadcast, options, [x])
        return x

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]."""
        with torch.inference_mode(False):  # gloo fills it from a thread of its own
            out = torch.empty(self._group.size() * x.numel(), dtype=x.dtype, device=x.device)
        self._run(self._group._allgather_base, AllgatherOptions(), out, x.view(-1))
        return out.view(self._group.size(), *x.shape)

    def abort(self) -> None:
        """From any thread: end what is waiting for other ranks. On a GPU its results are noise."""
        if not self._uses_nccl:
            gloo.sever(self._group)
        elif self._aborting is None:
            # NCCL's kernels end at once, but the call returns only when no graph holds one.
            thread = threading.Thread(target=self._abort_nccl, name="pagedkv-abort", daemon=True)
            thread.start()
            self._aborting = thread

    def close(self) -> None:
        """After the graphs are gone. An orderly end would wait for ranks that may be lost."""
        self.abort()
        if self._aborting is not None:
            self._aborting.join(ABORT_SECONDS)
        self._exit.close()

    def _abort_nccl(self) -> None:
        with torch.cuda.device(self._device):
            self._group.abort()

    def _run(self, collective: Any, options: Any, *tensors: Any) -> None:
        options.asyncOp, options.timeout = False, gloo.NEVER
        try:
            if (work := collective(*tensors, options)) is not None:
                work.wait()
        except RuntimeError as error:
            if self._uses_nccl:  # a lost rank makes it wait, so this is a fault of our own
                raise
            raise RankLostError("a rank has closed its connection") from error


def _nccl_group(store: dist.Store, place: Place) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = gloo.NEVER
    options.global_ranks_in_group = list(range(place.size))
    return dist.ProcessGroupNCCL(store, place.rank, place.size, options)


@contextlib.contextmanager
def _nccl_environment(place: Place) -> Iterator[None]:
    """There is no other way to give these."""
    wanted = {name: value for name, value in _NCCL_DEFAULTS.items() if name not in os.environ}
    if place.is_one_machine:
        wanted["NCCL_SOCKET_IFNAME"] = "=lo"
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)

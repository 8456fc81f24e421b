"""The portable exchange: one all-gather, then `merge_states`."""

import datetime
import time
import weakref

import torch
import torch.distributed as dist
from torch import Tensor

from pagedkv.attention.operators import merge_states
from pagedkv.attention.sharded.part import Part, unpack
from pagedkv.errors import RankLostError

POLL_SECONDS = 1e-4


class CollectiveExchange:
    """Gloo blocks the host, so the call itself fails. NCCL only queues, so `check` finds out."""

    def __init__(self, group: "dist.ProcessGroup", timeout: float) -> None:
        # Gloo's threads end only with the last reference to their group. If they outlived
        # `destroy_process_group`, they could abort the process as it exits.
        self._group, self._timeout = weakref.ref(group), timeout
        self._has_nccl = "cuda:nccl" in dist.get_backend_config(group)
        self._queued_on: torch.device | None = None
        self._gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed

    def merge(self, part: Part, out: Tensor, lse: Tensor | None, backend: str | None) -> None:
        if (group := self._group()) is None:
            raise RankLostError("the process group has been destroyed")
        messages = part.message.new_empty(group.size(), len(part.message))
        try:
            self._all_gather(messages.view(-1), part.message, group)
        except RuntimeError as error:
            raise RankLostError(f"the ranks' parts could not be gathered: {error}") from error
        merged, merged_lse = merge_states(*unpack(messages, out.shape), backend=backend)
        out.copy_(merged)
        if lse is not None:
            lse.copy_(merged_lse)

    def check(self) -> None:
        if self._queued_on is None:
            return
        done = torch.cuda.current_stream(self._queued_on).record_event()
        deadline = time.monotonic() + self._timeout
        while not done.query():  # `synchronize` would wait for as long as NCCL does
            if time.monotonic() > deadline:
                raise RankLostError(f"the ranks' parts did not arrive within {self._timeout:g} s")
            time.sleep(POLL_SECONDS)

    def _all_gather(self, messages: Tensor, message: Tensor, group: "dist.ProcessGroup") -> None:
        if self._has_nccl and message.is_cuda:
            self._gather(messages, message, group)
            self._queued_on = message.device
        else:
            work = self._gather(messages, message, group, async_op=True)
            assert work is not None  # this rank is in the group
            work.wait(datetime.timedelta(seconds=self._timeout))

"""Memory that every rank of a group can write to."""

import torch
import torch.distributed as dist
from torch import Tensor

from pagedkv.attention import backends
from pagedkv.errors import BackendError, InvalidArgumentError


def fused_device() -> torch.device:
    """The current GPU, if the fused exchange can run on it."""
    if not torch.cuda.is_available() or torch.version.hip:
        raise BackendError("fused=True needs an NVIDIA GPU; fused=False runs anywhere")
    device = torch.device("cuda", torch.cuda.current_device())
    backends.load("triton", device)
    return device


def require_agreement(group: "dist.ProcessGroup", settings: dict[str, int]) -> None:
    """Raise on every rank unless all have the same `settings`, which lay out their memory."""
    gathered: list[object] = [None] * group.size()
    dist.all_gather_object(gathered, settings, group)
    for rank, theirs in enumerate(gathered):
        if theirs != gathered[0]:
            raise InvalidArgumentError(f"rank 0 has {gathered[0]}, but rank {rank} has {theirs}")


def share_zeros(group: "dist.ProcessGroup", size: int, device: torch.device) -> list[Tensor]:
    """A new float32 buffer on each rank, all mapped into this process. Every rank must call it."""
    if group.size() == 1:
        return [torch.zeros(size, dtype=torch.float32, device=device)]
    from torch.distributed import _symmetric_memory

    try:
        ours = _symmetric_memory.empty(size, dtype=torch.float32, device=device)
        handle = _symmetric_memory.rendezvous(ours, group)
    except RuntimeError as error:
        raise BackendError(
            f"fused=True needs GPUs that can map each other's memory; fused=False does not: {error}"
        ) from error
    ours.zero_()
    torch.cuda.synchronize(device)
    dist.barrier(group)  # nobody may send before everybody's zeros are written
    return [
        ours if rank == group.rank() else handle.get_buffer(rank, ours.shape, ours.dtype)
        for rank in range(group.size())
    ]

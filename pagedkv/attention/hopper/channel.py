"""A ring of shared-memory buffers through which one warp feeds others.

Both sides count the messages that they have handled. Message n lies in stage n % stages, and is
that stage's (n // stages)-th, whose parity is the phase of its barriers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Channel(NamedTuple):
    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # a barrier per stage: the message has arrived
    empty: gl.shared_memory_descriptor  # a barrier per stage: every reader is done with it


@gluon.jit
def open_channel(
    buffers: gl.shared_memory_descriptor, STAGES: gl.constexpr, READERS: gl.constexpr
) -> Channel:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=READERS)
    return Channel(buffers, full, empty)


@gluon.jit
def _place(channel: Channel, count: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    STAGES: gl.constexpr = channel.full.shape[0]
    count = gl.cast(count, gl.uint32)  # divides in fewer instructions
    return (count % STAGES).to(gl.int32), (count // STAGES % 2).to(gl.int32)


@gluon.jit
def reserve(channel: Channel, count: gl.tensor) -> gl.tensor:
    """Wait until a message may be written, and return its stage."""
    stage, phase = _place(channel, count)
    mbarrier.wait(channel.empty.index(stage), phase ^ 1)  # passes at once on a new barrier
    return stage


@gluon.jit
def receive(channel: Channel, count: gl.tensor) -> gl.tensor:
    """Wait until a message may be read, and return its stage."""
    stage, phase = _place(channel, count)
    mbarrier.wait(channel.full.index(stage), phase)
    return stage


@gluon.jit
def release(channel: Channel, count: gl.tensor) -> None:
    """Tell the writer that this reader is done with a message."""
    stage, _ = _place(channel, count)
    mbarrier.arrive(channel.empty.index(stage))

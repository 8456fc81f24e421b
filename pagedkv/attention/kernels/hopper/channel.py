"""A ring of shared-memory buffers through which one warp feeds others.

Both sides count the messages that they have handled. Message n lies in stage n % stages, and is
that stage's (n // stages)-th, whose parity is the phase of its barriers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from pagedkv.attention.kernels.hopper import releases
from pagedkv.attention.kernels.hopper.compat import barrier
from pagedkv.attention.kernels.hopper.plan import Work

_FIELDS = gl.constexpr(len(Work._fields))
# These releases put a barrier before each arrival themselves, and a second one costs time.
_ARRIVAL_SYNCS = gl.constexpr(releases.installed() in ("3.7", "3.8", "3.9"))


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
def open_tiles(
    dtype: gl.constexpr,
    STAGES: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    READERS: gl.constexpr,
) -> Channel:
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    buffers = gl.allocate_shared_memory(dtype, [STAGES, HEIGHT, WIDTH], layout)
    return open_channel(buffers, STAGES, READERS)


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
    """Tell the writer that this reader is done with a message.

    A reader that loaded a TMA's message into registers must call `fence_async_shared` first, or
    the next copy can overtake its loads.
    """
    stage, _ = _place(channel, count)
    if not _ARRIVAL_SYNCS:
        barrier()  # one thread arrives, for all the reader's warps
    mbarrier.arrive(channel.empty.index(stage))


@gluon.jit
def open_work_channel(READERS: gl.constexpr) -> Channel:
    STAGES: gl.constexpr = 2
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    cells = gl.allocate_shared_memory(gl.int32, [STAGES * _FIELDS, 1], layout)
    return open_channel(cells, STAGES, READERS)


@gluon.jit
def send_work(channel: Channel, count: gl.tensor, work: Work) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    stage = reserve(channel, count)
    for field in gl.static_range(_FIELDS):
        cell = channel.buffers.index(stage * _FIELDS + field)
        cell.store(gl.full([1], work[field], gl.int32, layout))
    barrier()
    mbarrier.arrive(channel.full.index(stage))


@gluon.jit
def receive_work(channel: Channel, count: gl.tensor) -> Work:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    stage = receive(channel, count)
    fields = []
    for field in gl.static_range(_FIELDS):
        fields += [gl.sum(channel.buffers.index(stage * _FIELDS + field).load(layout), 0)]
    release(channel, count)
    return Work(*fields)

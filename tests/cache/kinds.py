"""Groups to test with, and which keys each kind of layer sees, by its definition."""

from pagedkv.cache import ChunkedWindow, Full, Recurrent, SlidingWindow

MIXES = [
    (SlidingWindow(1),),
    (SlidingWindow(4),),
    (ChunkedWindow(4),),
    (Full(), SlidingWindow(3)),
    (SlidingWindow(2), ChunkedWindow(6), Full()),
    (SlidingWindow(5), SlidingWindow(2)),
    (Full(), Recurrent()),
    (Full(), Full(), Recurrent(2)),
    (SlidingWindow(3), Recurrent(2)),
]


def seen(group, start, stop):
    """The positions that the tokens from `start` up to `stop` see."""
    if isinstance(group, SlidingWindow):
        return [key for key in range(stop) if start - key < group.size]
    if isinstance(group, ChunkedWindow):
        return [key for key in range(stop) if key // group.size >= start // group.size]
    return list(range(stop))

"""How many long sequences run at once in a pool, with and without windows. Needs no GPU.

python -m bench.capacity
"""

import argparse
from collections import deque
from collections.abc import Sequence

from pagedkv.cache import BlockTableManager, Full, Retention, SlidingWindow
from pagedkv.scheduler import Scheduler

LENGTH, OUTPUT = 32_768, 768  # of a whole sequence, and of its output
BLOCK_SIZE, TOKEN_BUDGET = 128, 4096
WINDOWED = [Full(), *[SlidingWindow(1024)] * 5]
KEEPING_ALL = [Full()] * 6


def runs_at_once(groups: Sequence[Retention], num_blocks: int, count: int) -> bool:
    """Whether `count` distinct sequences all decode together, and end with none preempted."""
    scheduler = Scheduler(
        BlockTableManager(num_blocks, BLOCK_SIZE, groups=groups),
        max_num_seqs=count,
        max_num_batched_tokens=TOKEN_BUDGET,
        max_model_len=LENGTH,
    )
    for index in range(count):
        scheduler.add(index, [index] * (LENGTH - OUTPUT), max_tokens=OUTPUT)
    in_flight, most = deque(), 0
    while scheduler.has_unfinished_requests():
        while len(in_flight) < 2 and (step := scheduler.schedule()):  # as on a GPU
            in_flight.append(step)
            most = max(most, step.num_decodes)
        step = in_flight.popleft()
        scheduler.commit(step, [0] * step.num_samples)
    return most == count and not scheduler.stats().num_preemptions


def capacity(groups: Sequence[Retention], num_blocks: int) -> int:
    count = num_blocks // BlockTableManager(1, BLOCK_SIZE, groups=groups).peak_blocks(
        LENGTH, ahead=1
    )
    count += 1  # more than can fit
    while count and not runs_at_once(groups, num_blocks, count):
        count -= 1
    return count


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.capacity", description=__doc__)
    parser.add_argument("--num-blocks", type=int, default=15_600)
    num_blocks = parser.parse_args().num_blocks
    without, with_release = (capacity(groups, num_blocks) for groups in (KEEPING_ALL, WINDOWED))
    print(f"{num_blocks:,} blocks: {without} sequences without release, {with_release} with it")


if __name__ == "__main__":
    main()

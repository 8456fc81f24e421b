"""Host time to schedule and commit one step. Needs no GPU.

python -m bench.scheduler [--output results.json]
"""

import argparse
import gc
import json
import platform
import random
import statistics
import time
from pathlib import Path

from pagedkv.cache import BlockTableManager
from pagedkv.scheduler import Scheduler

FORMAT_VERSION = 2
CASES = [(256, 0), (256, 100_000), (2_560, 0)]  # (running, waiting)
MAX_PROMPT_LENGTH = 1_024
STEPS_PER_ROUND = 128  # so that every row fills the same number of blocks


class Loop:
    """A scheduler in which every row decodes, with a step in flight as in the engine."""

    def __init__(self, num_running: int, num_waiting: int, block_size: int, num_steps: int) -> None:
        max_length = MAX_PROMPT_LENGTH + num_steps + 3
        self._scheduler = Scheduler(
            BlockTableManager(num_running * (max_length // block_size + 1), block_size),
            max_num_seqs=num_running,
            max_num_batched_tokens=num_running * MAX_PROMPT_LENGTH,
            max_model_len=max_length,
        )
        rng = random.Random(0)
        for index in range(num_running + num_waiting):
            length = rng.randint(100, MAX_PROMPT_LENGTH) if index < num_running else 100
            self._scheduler.add(index, [index] * length, max_tokens=None, stop_token_ids=[0])
        self._tokens = rng.choices(range(1, 150_000), k=num_running)
        self._in_flight = self._scheduler.schedule()
        self._step()  # the prompts

    def time_round(self) -> float:
        """The mean microseconds of a step, with any garbage collection that the steps bring on."""
        start = time.thread_time()
        for _ in range(STEPS_PER_ROUND):
            self._step()
        return (time.thread_time() - start) * 1e6 / STEPS_PER_ROUND

    def _step(self) -> None:
        step, self._in_flight = self._in_flight, self._scheduler.schedule()
        assert step is not None
        for update in self._scheduler.commit(step, self._tokens):  # made only as they are read
            assert update.finish_reason is None


def measure(block_size: int, num_rounds: int) -> list[dict[str, float]]:
    """The cases take turns, since a shared machine's speed drifts from second to second."""
    loops = [Loop(*case, block_size, num_rounds * STEPS_PER_ROUND) for case in CASES]
    gc.collect()
    rounds = [[loop.time_round() for loop in loops] for _ in range(num_rounds)]
    return [
        {
            "block_size": block_size,
            "running": num_running,
            "waiting": num_waiting,
            "median_us": round(statistics.median(times[index] for times in rounds)),
            "least_us": round(min(times[index] for times in rounds)),
            "ratio": round(statistics.median(times[index] / times[0] for times in rounds), 2),
        }
        for index, (num_running, num_waiting) in enumerate(CASES)
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.scheduler", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--block-sizes", type=int, nargs="+", default=[128, 16])
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    results = [result for size in args.block_sizes for result in measure(size, args.rounds)]
    for result in results:
        print("  ".join(f"{key} {value:>7,}" for key, value in result.items()))
    if args.output:
        report = {"format": FORMAT_VERSION, "python": platform.python_version(), "results": results}
        args.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()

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

CASES = [(256, 0), (256, 100_000), (2_560, 0)]  # (running, waiting)
MAX_PROMPT_LENGTH = 1_024


def full_scheduler(num_running: int, num_waiting: int, block_size: int, steps: int) -> Scheduler:
    """A scheduler in which every row decodes, and will for `steps` more steps."""
    max_length = MAX_PROMPT_LENGTH + steps + 3
    scheduler = Scheduler(
        BlockTableManager(num_running * (max_length // block_size + 1), block_size),
        max_num_seqs=num_running,
        max_num_batched_tokens=num_running * MAX_PROMPT_LENGTH,
        max_model_len=max_length,
    )
    rng = random.Random(0)
    for request_id in range(num_running + num_waiting):
        length = rng.randint(100, MAX_PROMPT_LENGTH) if request_id < num_running else 100
        scheduler.add(request_id, [request_id] * length, max_tokens=None, stop_token_ids=[0])
    step = scheduler.schedule()
    assert step is not None
    scheduler.commit(step, [1] * num_running)
    return scheduler


def measure(num_running: int, num_waiting: int, block_size: int, steps: int) -> dict[str, float]:
    """Time `steps` steps, each scheduled before the last is committed, as the engine does."""
    scheduler = full_scheduler(num_running, num_waiting, block_size, steps)
    tokens = [1] * num_running
    in_flight = scheduler.schedule()
    gc.collect()  # of the previous case. The collector stays on, as it is in real use.
    times = []
    for _ in range(steps):
        assert in_flight is not None
        start = time.thread_time()  # other programs' load does not count
        step = scheduler.schedule()
        updates = scheduler.commit(in_flight, tokens)
        times.append((time.thread_time() - start) * 1e6)
        assert len(updates) == num_running
        in_flight = step
    return {
        "running": num_running,
        "waiting": num_waiting,
        "block_size": block_size,
        "median_us": round(statistics.median(times)),
        "mean_us": round(statistics.mean(times)),
        "max_us": round(max(times)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--block-sizes", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    results = []
    for block_size in args.block_sizes:
        for num_running, num_waiting in CASES:
            results.append(measure(num_running, num_waiting, block_size, args.steps))
            print("  ".join(f"{key} {value:>7,}" for key, value in results[-1].items()))
    if args.output:
        report = {"format_version": 1, "python": platform.python_version(), "results": results}
        args.output.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()

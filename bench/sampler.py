"""Time the sampler on a vocabulary of Qwen3's size. Needs a GPU.

python -m bench.sampler

Each figure is the median microseconds for one call in a CUDA graph. The calls share their logits,
so one row's stay in L2, as they do when the model has just written them.
"""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedkv import SamplingParams
from pagedkv.engine.sampling.rows import RowSetup
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.tuning.timing import time_calls

VOCAB_SIZE = 151_936
ROWS = (1, 256)
TOKENS_SEEN = 600  # at first; each call adds one
CALLS = 64  # in a graph, so that its launch weighs little


def peaked(shape: tuple[int, int], device: str) -> Tensor:
    """Probabilities that fall as rank^-1.5, in random places."""
    ranks = torch.rand(shape, device=device).argsort() + 1
    return -1.5 * ranks.log()


def normal(shape: tuple[int, int], device: str) -> Tensor:
    return torch.randn(shape, device=device)


class Case(NamedTuple):
    options: dict[str, Any]
    draw_logits: Callable[[tuple[int, int], str], Tensor] = peaked


CASES = {
    "Greedy": Case({"temperature": 0}),
    "`temperature` alone": Case({"temperature": 0.6}),
    f"`repetition_penalty`, {TOKENS_SEEN} tokens seen": Case({"repetition_penalty": 1.1}),
    "`min_p=0.05`": Case({"min_p": 0.05}),
    "`temperature=0.6, top_k=20, top_p=0.95`": Case(
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    ),
    "`top_k=50`": Case({"top_k": 50}),
    "`top_p=0.9`": Case({"top_p": 0.9}),
    "`top_p=0.9` on standard normal logits, where most tokens pass": Case({"top_p": 0.9}, normal),
}


def make_call(case: Case, num_rows: int, device: str) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    sampler, params = Sampler(num_rows, VOCAB_SIZE, device=device), SamplingParams(**case.options)
    prompts = torch.randint(VOCAB_SIZE, (num_rows, TOKENS_SEEN)).tolist()
    sampler.admit([RowSetup(row, params, row, 0, ids, len(ids)) for row, ids in enumerate(prompts)])
    logits = case.draw_logits((num_rows, VOCAB_SIZE), device).bfloat16()
    rows = torch.arange(num_rows, dtype=torch.int32, device=device)
    return functools.partial(sampler.sample, logits, rows)


def main() -> None:
    versions = f"torch {torch.__version__}, Triton {importlib.metadata.version('triton')}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n")
    print("| Options | {} row | {} rows |\n| --- | --- | --- |".format(*ROWS))
    for name, case in CASES.items():
        calls = (make_call(case, num_rows, "cuda") for num_rows in ROWS)
        times = (time_calls([call], rounds=3, min_calls=CALLS) for call in calls)
        print(f"| {name} |", " | ".join(f"{us:,.1f}" for us in times), "|", flush=True)


if __name__ == "__main__":
    main()

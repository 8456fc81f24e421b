"""Measure speculative decoding. docs/speculation.md describes the method.

    python -m bench.speculation speed         # on a GPU: a step's cost, the losses, and an edit
    python -m bench.speculation acceptance    # anywhere: real checkpoints on three tasks

Each figure is printed as a line of JSON as soon as it is known.
"""

import argparse
import contextlib
import gc
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from bench.engine import models, workloads
from pagedkv import LLM, SamplingParams

NGRAM = {"method": "ngram"}
SHAPES = ("Qwen3-8B", "Qwen3-0.6B", "tiny")
STORY = (
    "The lighthouse on Skarra Point was built in 1871, after three ships were lost on the reef in "
    "a single winter. Its first keeper, a retired sailor, climbed the 142 steps every evening for "
    "thirty years to light the oil lamp. In 1923 the lamp was replaced by an electric one, and a "
    "foghorn was added on the northern side of the tower. During the great storm of 1953 the "
    "waves broke the windows of the lantern room, but the light did not go out. The last keeper "
    "left in 1988, when the station was automated. Today the cottage beside the tower is a small "
    "museum, which is open from May to September. Visitors can see the original lens, the logbooks "
    "of the keepers, and a bell that was saved from one of the wrecks."
)
CODE = '''def summarise(data):
    """Return the count, the mean and the range of some numbers."""
    if not data:
        raise ValueError("there are no numbers")
    count = len(data)
    total = 0
    for value in data:
        total += value
    mean = total / count
    smallest = min(data)
    largest = max(data)
    return {"count": count, "mean": mean, "range": largest - smallest}
'''
TASKS = {
    "edit a text": "Correct the spelling in this text, and write it out in full.\n\n"
    + STORY.replace("winter", "wintr").replace("electric", "electrik").replace("museum", "musem"),
    "edit code": f"Rename `data` to `numbers` in this function.\n\n```python\n{CODE}```",
    "summarise": f"Summarise this text in three sentences.\n\n{STORY}",
    "chat": "What should I think about when I choose my first bicycle?",
}


def report(**figures: Any) -> None:
    rounded = {name: round(x, 3) if isinstance(x, float) else x for name, x in figures.items()}
    print(json.dumps(rounded), flush=True)


@contextlib.contextmanager
def engine(model: Any, config: dict[str, Any] | None, **options: Any) -> Iterator[LLM]:
    llm = LLM(model, speculative_config=config, use_tqdm_on_load=False, **options)
    try:
        yield llm
    finally:
        llm.shutdown()
        gc.collect()


def run(llm: LLM, prompts: list[Any], params: Any, repeats: int = 1) -> dict[str, Any]:
    """The median speed, prefill included, and the counts and tokens of the last repeat."""
    rates = []
    for _ in range(repeats):
        llm.reset_prefix_cache()
        before, start = llm.stats(), time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds, after = time.perf_counter() - start, llm.stats()
        tokens = [output.outputs[0].token_ids for output in outputs]
        rates.append(sum(map(len, tokens)) / seconds)
    return {
        "rate": statistics.median(rates),
        "tokens": tokens,
        "drafts": after.num_draft_tokens - before.num_draft_tokens,
        "accepted": after.num_accepted_tokens - before.num_accepted_tokens,
    }


def compare(ours: dict[str, Any], plain: dict[str, Any]) -> dict[str, Any]:
    count = sum(map(len, ours["tokens"]))
    return {
        "tokens": count,
        "drafts": ours["drafts"],
        "accepted": ours["accepted"],
        "tokens_per_step": count / (count - ours["accepted"]),
        "same_tokens": ours["tokens"] == plain["tokens"],
        "plain_tokens_per_s": plain["rate"],
        "speed": ours["rate"] / plain["rate"],
    }


def step_ms(llm: LLM, num_drafts: int, context: int, length: int) -> float:
    """The median time from one step's end to the next one's, for one stream."""
    inner, ends = llm.llm_engine, []
    params = SamplingParams(temperature=workloads.TEMPERATURE, max_tokens=length, ignore_eos=True)
    with mock.patch.object(inner._loop._pacer, "choose", return_value=num_drafts):
        inner.add_request("timed", workloads.alike(1, context, length).prompts[0], params)
        while inner.has_unfinished_requests():
            inner.step()
            ends.append(time.perf_counter())
    return 1000 * statistics.median(late - early for early, late in itertools.pairwise(ends))


def random_weights(name: str, scale: float) -> None:
    """What drafts cost. At a high temperature the tokens are noise, so that none is accepted."""
    cases = {
        "nothing accepted": (workloads.OFFLINE["single"]().scaled(scale), 100.0, 3),
        "batch": (workloads.batch().scaled(scale), workloads.TEMPERATURE, 1),
    }
    results: dict[str, list[dict[str, Any]]] = {case: [] for case in cases}
    with tempfile.TemporaryDirectory() as folder:
        models.write_folder(name, Path(folder))
        for config in None, NGRAM:
            with engine(folder, config, load_format="dummy", **workloads.LIMITS) as llm:
                run(llm, workloads.warm_up().scaled(scale).prompts, SamplingParams(max_tokens=4))
                for case, (workload, temperature, repeats) in cases.items():
                    options = {"temperature": temperature, "ignore_eos": True}
                    lengths = enumerate(workload.output_lens)
                    params = [SamplingParams(max_tokens=n, seed=i, **options) for i, n in lengths]
                    results[case].append(run(llm, workload.prompts, params, repeats))
                for context in (128, 8192) if config else ():
                    sizes = max(1, int(context * scale)), max(24, int(96 * scale))
                    times = {count: step_ms(llm, count, *sizes) for count in (0, 1, 2, 4, 7)}
                    ratios = {f"{n}_drafts": ms / times[0] for n, ms in times.items() if n}
                    report(model=name, context=sizes[0], plain_step_ms=times[0], **ratios)
    for case, (plain, ours) in results.items():
        report(model=name, case=case, **compare(ours, plain))


def real_weights(
    arguments: argparse.Namespace, configs: dict[str, Any], repeats: int, **options: Any
) -> None:
    plain = {}
    for method, config in {"plain": None, **configs}.items():
        with engine(arguments.checkpoint, config, max_model_len=1024, **options) as llm:
            run(llm, ["Hello"], SamplingParams(max_tokens=2))
            for temperature, task in itertools.product(arguments.temperatures, TASKS):
                prompt = llm.llm_engine.chat_prompt([{"role": "user", "content": TASKS[task]}])
                params = SamplingParams(
                    temperature=temperature, max_tokens=arguments.max_tokens, seed=0
                )
                result = run(llm, [prompt], params, repeats)
                if config is None:
                    plain[temperature, task] = result
                else:
                    figures = compare(result, plain[temperature, task])
                    report(method=method, task=task, temperature=temperature, **figures)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["speed", "acceptance"])
    parser.add_argument("--models", nargs="*", choices=SHAPES, default=["Qwen3-8B"])
    parser.add_argument("--scale", type=float, default=1.0, help="share of the random workloads")
    parser.add_argument(
        "--checkpoint", default="HuggingFaceTB/SmolLM2-360M-Instruct", help='"" skips the tasks'
    )
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0.0])
    parser.add_argument("--max-tokens", type=int, default=200)
    arguments = parser.parse_args(argv)
    if arguments.part == "acceptance":
        configs = {
            "ngram, 7 drafts": NGRAM | {"adaptive": False},
            "model, 4 drafts": {
                "model": arguments.draft,
                "adaptive": False,
                "num_speculative_tokens": 4,
            },
        }
        real_weights(arguments, configs, 1, dtype="float32", max_num_seqs=1, num_blocks=64)
        return
    for name in arguments.models:
        random_weights(name, arguments.scale)
    if arguments.checkpoint:
        real_weights(arguments, {"ngram": NGRAM}, 5, max_num_seqs=8)


if __name__ == "__main__":
    main()

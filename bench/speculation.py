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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from bench.engine import models, workloads
from pagedkv import LLM, SamplingParams

NGRAM = {"method": "ngram"}
METHODS = ("ngram", "model")
SHAPES = ("Qwen3-8B", "Qwen3-0.6B", "tiny")
# At a high temperature the tokens are noise, which ngram cannot find. A draft model shares that
# noise, so it meets greedy decoding instead, which a penalty keeps from repeating itself.
UNGUESSABLE: dict[str, dict[str, float]] = {
    "ngram": {"temperature": 100.0},
    "model": {"temperature": 0.0, "frequency_penalty": 2.0},
}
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
        "preemptions": after.num_preemptions - before.num_preemptions,
        "pool_tokens": after.num_blocks * after.block_size,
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


def configs_of(methods: Sequence[str], draft: Any) -> dict[str, dict[str, Any]]:
    return {method: NGRAM if method == "ngram" else {"model": draft} for method in methods}


def draft_shape(name: str) -> dict[str, Any]:
    """Qwen3-0.6B for the 8B. The small shapes get a narrower and shallower one of their own."""
    if name == "Qwen3-8B":
        return models.CONFIGS["Qwen3-0.6B"]
    shape = models.CONFIGS[name]
    layers, width = max(1, shape["num_hidden_layers"] // 4), shape["hidden_size"] // 2
    return shape | {"num_hidden_layers": layers, "hidden_size": width}


def run_workload(
    llm: LLM, workload: workloads.Workload, repeats: int, **options: Any
) -> dict[str, Any]:
    lengths = enumerate(workload.output_lens)
    params = [SamplingParams(max_tokens=n, seed=i, ignore_eos=True, **options) for i, n in lengths]
    return run(llm, workload.prompts, params, repeats)


def random_weights(name: str, scale: float, methods: Sequence[str]) -> None:
    """What drafts cost."""
    single, batch = workloads.OFFLINE["single"]().scaled(scale), workloads.batch().scaled(scale)

    def cases(llm: LLM, methods: Sequence[str]) -> dict[tuple[str, str], dict[str, Any]]:
        run(llm, workloads.warm_up().scaled(scale).prompts, SamplingParams(max_tokens=4))
        results = {
            (method, "nothing accepted"): run_workload(llm, single, 3, **UNGUESSABLE[method])
            for method in methods
        }
        together = run_workload(llm, batch, 1, temperature=workloads.TEMPERATURE)
        return results | {(method, "batch"): together for method in methods}

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as draft:
        models.write_folder(name, Path(folder))
        Path(draft, "config.json").write_text(json.dumps(draft_shape(name)))
        with engine(folder, None, load_format="dummy", **workloads.LIMITS) as llm:
            plain = cases(llm, methods)
        for method, config in configs_of(methods, draft).items():
            with engine(folder, config, load_format="dummy", **workloads.LIMITS) as llm:
                for (_, case), ours in cases(llm, [method]).items():
                    pool = {key: ours[key] for key in ("pool_tokens", "preemptions")}
                    figures = compare(ours, plain[method, case])
                    report(model=name, method=method, case=case, **figures, **pool)
                for context in 128, 8192:
                    sizes = max(1, int(context * scale)), max(24, int(96 * scale))
                    times = {count: step_ms(llm, count, *sizes) for count in (0, 1, 2, 4, 7)}
                    ratios = {f"{n}_drafts": ms / times[0] for n, ms in times.items() if n}
                    what = {"model": name, "method": method, "context": sizes[0]}
                    report(**what, plain_step_ms=times[0], **ratios)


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
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=METHODS, help="plain decoding always runs"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="share of the random workloads")
    parser.add_argument(
        "--checkpoint", default="HuggingFaceTB/SmolLM2-360M-Instruct", help='"" skips the tasks'
    )
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0.0])
    parser.add_argument("--max-tokens", type=int, default=200)
    arguments = parser.parse_args(argv)
    configs = configs_of(arguments.methods, arguments.draft)
    if arguments.part == "acceptance":
        counts = {"ngram": 7, "model": 4}
        fixed = {
            f"{method}, {counts[method]} drafts": config
            | {"adaptive": False, "num_speculative_tokens": counts[method]}
            for method, config in configs.items()
        }
        real_weights(arguments, fixed, 1, dtype="float32", max_num_seqs=1, num_blocks=64)
        return
    for name in arguments.models:
        random_weights(name, arguments.scale, arguments.methods)
    if arguments.checkpoint:
        real_weights(arguments, configs, 5, max_num_seqs=8)


if __name__ == "__main__":
    main()

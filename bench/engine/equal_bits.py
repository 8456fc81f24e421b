"""Count the requests whose bits change with the batch, the budget, the pool or the cache.

python -m bench.engine.equal_bits
python -m bench.engine.equal_bits --models HuggingFaceTB/SmolLM2-135M-Instruct --requests 40
"""

import argparse
import collections
import json
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.engine import models
from pagedkv import LLM, SamplingParams

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen3-8B"]
SAMPLINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.2, "top_k": 20, "repetition_penalty": 1.2},
    {"temperature": 0.8, "n": 2},
    {"temperature": 1, "allowed_token_ids": list(range(3, 40))},
]


class Sizes(NamedTuple):
    """The most tokens in and out of a request, and what engines choose from."""

    tokens_in: int = 1500
    tokens_out: int = 48
    budgets: Sequence[int] = (200, 333, 2048)
    num_seqs: Sequence[int] = (24, 100, 200)
    block_sizes: Sequence[int] = (16, 64, 128)
    pool_lengths: int = 6  # of the longest request


class Case(NamedTuple):
    prompt: list[int]
    sampling: dict[str, Any]


def draw_cases(rng: random.Random, count: int, vocab_size: int, sizes: Sizes) -> list[Case]:
    """Half of the prompts begin with a part of one of a few texts, and so hit the cache."""

    def text(length: int) -> list[int]:
        return rng.choices(range(vocab_size), k=length)

    stems, cases = [text(sizes.tokens_in) for _ in range(1 + count // 100)], []
    for index in range(count):
        length = round(sizes.tokens_in ** rng.uniform(0.1, 1)) if index else sizes.tokens_in
        shared = rng.choice(stems)[: rng.randint(length // 2, length) * (index % 2 == 0)]
        sampling = SAMPLINGS[index % len(SAMPLINGS)] | {
            "seed": index,
            "logprobs": rng.choice([0, 1, 5]),
            "max_tokens": rng.randint(sizes.tokens_out // 2, sizes.tokens_out),
        }
        cases.append(Case(shared + text(length - len(shared)), sampling))
    return cases


def draw_options(rng: random.Random, index: int, sizes: Sizes) -> dict[str, Any]:
    """A pool so small that requests are preempted. Engines take turns at offloading and graphs."""
    block_size = rng.choice(sizes.block_sizes)
    longest = sizes.tokens_in + sizes.tokens_out + 1
    return {
        "max_num_batched_tokens": sizes.budgets[index % len(sizes.budgets)],
        "max_num_seqs": rng.choice(sizes.num_seqs),
        "block_size": block_size,
        "num_blocks": sizes.pool_lengths * -(-longest // block_size),
        "kv_offloading_size": 1 if index % 2 == 0 else None,
        "enforce_eager": index % 3 == 2,
        "async_scheduling": index % 3 != 1,
    }


def run(llm: LLM, rng: random.Random, requests: dict[int, Case]) -> dict[int, Any]:
    """Requests arrive in a random order and in bursts. The first runs alone."""
    engine, outputs = llm.llm_engine, {}
    waiting = rng.sample(sorted(requests), len(requests))
    while waiting or engine.has_unfinished_requests():
        is_due = not engine.has_unfinished_requests() or (outputs and rng.random() < 0.3)
        for _ in range(min(len(waiting), rng.randint(1, 64) if outputs else 1) if is_due else 0):
            prompt, sampling = requests[index := waiting.pop()]
            engine.add_request(str(index), prompt, SamplingParams(ignore_eos=True, **sampling))
        outputs |= {int(each.request_id): each for each in engine.step() if each.finished}
    return outputs


def compare(
    start: Callable[..., LLM], cases: list[Case], rng: random.Random, sizes: Sizes, engines: int
) -> collections.Counter[str]:
    """A roomy engine generates for all cases. Each of the others does so again for its share.

    It also scores those texts, and first imports some of their prompts from the roomy engine.
    """
    counts = collections.Counter(requests=len(cases), differing=0, scored_differently=0)
    shares = [dict(list(enumerate(cases))[first::engines]) for first in range(engines)]
    longest = {"max_model_len": sizes.tokens_in + sizes.tokens_out + 1}
    with tempfile.TemporaryDirectory() as folder:
        llm = start(**longest)
        expected = run(llm, rng, dict(enumerate(cases)))
        files = [Path(folder, f"{index}.safetensors") for index in range(engines)]
        for share, file in zip(shares, files, strict=True):
            llm.export_kv(max((case.prompt for case in share.values()), key=len), file)
        llm.shutdown()
        for index, (share, file) in enumerate(zip(shares, files, strict=True)):
            llm = start(**longest | draw_options(rng, index, sizes))
            counts["imported_tokens"] += llm.import_kv(file)
            texts = {-1 - key: _scoring(case, expected[key]) for key, case in share.items()}
            found = run(llm, rng, share | texts)
            for key, case in share.items():
                counts["differing"] += _bits(found[key]) != _bits(expected[key])
                scored = found[-1 - key].prompt_logprobs[len(case.prompt) :]
                generated = expected[key].outputs[0].logprobs
                counts["scored_differently"] += _entries(scored) != _entries(generated)
                counts["offloaded_tokens"] += found[key].num_host_cached_tokens
            counts["preemptions"] += llm.stats().num_preemptions
            counts["cached_tokens"] += llm.stats().num_cached_tokens
            llm.shutdown()
    return counts


def _scoring(case: Case, output: Any) -> Case:
    sampling = {"max_tokens": 1, "prompt_logprobs": case.sampling["logprobs"]}
    return Case(case.prompt + list(output.outputs[0].token_ids), sampling)


def _bits(output: Any) -> list[Any]:
    return [(list(each.token_ids), _entries(each.logprobs)) for each in output.outputs]


def _entries(logprobs: Any) -> list[list[Any]]:
    return [[(token, x.logprob.hex(), x.rank) for token, x in each.items()] for each in logprobs]


def check(name: str, args: argparse.Namespace, *, deterministic: bool) -> collections.Counter[str]:
    """With the mode off, a tenth of the requests and one engine are enough to show a difference."""
    with tempfile.TemporaryDirectory() as folder:
        model, options = name, {"dtype": "bfloat16", "deterministic": deterministic} | args.options
        if name in models.CONFIGS:
            models.write_folder(name, Path(folder))
            model, options = folder, options | {"load_format": "dummy"}
        rng, sizes = random.Random(args.seed), Sizes(args.tokens_in, args.tokens_out)
        count = args.requests if deterministic else max(args.requests // 10, len(SAMPLINGS))
        cases = draw_cases(rng, count, args.vocab_size, sizes)
        engines = args.engines if deterministic else 1
        return compare(lambda **more: LLM(model, **options | more), cases, rng, sizes, engines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.engine.equal_bits", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help="checkpoints, or shapes of bench.engine")
    add("--requests", type=int, default=1000)
    add("--engines", type=int, default=3, help="with other options than the first")
    add("--tokens-in", type=int, default=Sizes().tokens_in)
    add("--tokens-out", type=int, default=Sizes().tokens_out)
    add("--vocab-size", type=int, default=10_000, help="prompts have ids below this")
    add("--seed", type=int, default=0)
    add("--options", type=json.loads, default={}, help="for all engines, as JSON")
    args = parser.parse_args()
    faults = []
    for name in args.models:
        for deterministic in True, False:
            began = time.time()
            counts = check(name, args, deterministic=deterministic)
            facts = {"model": name, "deterministic": deterministic, **counts}
            print(json.dumps(facts | {"seconds": round(time.time() - began)}), flush=True)
            if bool(counts["differing"] + counts["scored_differently"]) == deterministic:
                faults.append(f"{name} {'differs' if deterministic else 'does not with it off'}")
    if faults:
        raise SystemExit("; ".join(faults))


if __name__ == "__main__":
    main()

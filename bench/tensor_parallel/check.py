"""Crowded traffic, which an engine must answer alike with any number of ranks."""

import itertools
import random
from pathlib import Path
from typing import Any

from pagedkv import LLM, SamplingParams

TOLERANCE = 2e-4  # of a logprob, in float32
VOCAB_SIZE = 101  # which no number of ranks divides
ENGINE: dict[str, Any] = {
    "dtype": "float32",
    "block_size": 16,
    "num_blocks": 10,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
    "async_scheduling": True,
}
MODELS = {"dense": "qwen3", "experts": "qwen2_moe", "mla": "deepseek_v3"}

Answers = dict[str, Any]


def save_model(kind: str, folder: Path) -> Path:
    from bench.architectures.tiny import tiny_model

    heads = {"num_attention_heads": 8, "num_key_value_heads": 8 if kind == "mla" else 2}
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 128, "num_hidden_layers": 2}
    tiny_model(MODELS[kind], **sizes, **heads).save_pretrained(folder / kind)
    return folder / kind


def answers(llm: LLM) -> Answers:
    """Tokens and logprobs, through chunks, preemption, aborts, prefix hits, forks and masks."""
    engine, draw = llm.llm_engine, random.Random(0)
    prefix = draw.choices(range(VOCAB_SIZE), k=35)
    variants: list[dict[str, Any]] = [
        {},
        {"prompt_logprobs": 1},
        {"temperature": 0.8, "top_p": 0.9, "n": 2},
        {"allowed_token_ids": range(50, VOCAB_SIZE), "prompt_logprobs": 0},
        {"repetition_penalty": 1.5},
        {"max_tokens": 60},
        {"prompt_logprobs": 0, "prompt_logprobs_start": 36},
    ]
    for index, variant in enumerate(variants):
        usual = {"temperature": 0, "max_tokens": 14, "logprobs": 2, "seed": index}
        prompt = prefix + draw.choices(range(VOCAB_SIZE), k=3 + 4 * index)
        engine.add_request(str(index), prompt, SamplingParams(**usual | variant, ignore_eos=True))
    outputs = {}
    while engine.has_unfinished_requests():
        for output in engine.step():
            outputs[output.request_id] = output
            if output.request_id == "5" and len(output.outputs[0].token_ids) == 5:
                engine.abort_request("5")
    ordered = [outputs[name] for name in sorted(outputs)]
    completions = [each for output in ordered for each in output.outputs]
    lines = [each.logprobs for each in completions] + [each.prompt_logprobs for each in ordered]
    entries = filter(None, itertools.chain.from_iterable(filter(None, lines)))
    stats = engine.stats()
    return {
        "tokens": [list(each.token_ids) for each in completions],
        "logprobs": [each.logprob for entry in entries for each in entry.values()],
        "num_aborted": sum(not output.finished for output in ordered),
        "num_preemptions": stats.num_preemptions,
        "num_cached_tokens": stats.num_cached_tokens,
        "num_leaked_blocks": stats.num_blocks - stats.num_free_blocks,
    }


def run(model: Any, **options: Any) -> Answers:
    llm = LLM(model, **ENGINE | options)
    try:
        return answers(llm)
    finally:
        llm.shutdown()


def compare(found: Answers, expected: Answers) -> float:
    """The largest difference of a logprob. It raises if that is too large, or more differs."""
    if not all(expected[name] for name in ("num_aborted", "num_preemptions", "num_cached_tokens")):
        raise AssertionError("the traffic was too light to show anything")
    for name in expected.keys() - {"logprobs"}:
        if found[name] != expected[name]:
            raise AssertionError(f"{name}: {found[name]}, but one rank has {expected[name]}")
    errors = [abs(a - b) for a, b in zip(found["logprobs"], expected["logprobs"], strict=True)]
    if not all(error < TOLERANCE for error in errors):
        raise AssertionError(f"a logprob is off by {max(errors):.2g}")
    return max(errors)

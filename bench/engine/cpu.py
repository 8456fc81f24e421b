"""Time 16 prompts of mixed lengths on the CPU, beside transformers' batched `generate`.

python -m bench.engine.cpu
"""

import argparse
import json
import os
import platform
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from pagedkv import LLM, SamplingParams

FORMAT_VERSION = 1
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_PROMPTS = 16
NEW_TOKENS = 32

Generate = Callable[[list[list[int]]], list[list[int]]]


def with_pagedkv() -> Generate:
    llm = LLM(MODEL, device="cpu", enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    return generate


def with_transformers() -> Generate:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        return tokens[:, -NEW_TOKENS:].tolist()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.engine.cpu", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "results" / "engine-cpu.json"
    )
    args = parser.parse_args()
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 10_000), k=rng.randint(8, 200)) for _ in range(NUM_PROMPTS)]
    engines = {"pagedkv": with_pagedkv(), "transformers": with_transformers()}
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    tokens = {name: generate([prompts[0][:8]]) for name, generate in engines.items()}  # warms up
    for _ in range(args.rounds):
        for name, generate in engines.items():
            start = time.perf_counter()
            tokens[name] = generate(prompts)
            seconds[name].append(round(time.perf_counter() - start, 2))
    results = {
        "format": FORMAT_VERSION,
        "model": MODEL,
        "cpu": f"{platform.machine()}, {torch.get_num_threads()} of {os.cpu_count()} threads",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "prompt_tokens": sum(map(len, prompts)),
        "output_tokens": NUM_PROMPTS * NEW_TOKENS,
        "same_tokens": tokens["pagedkv"] == tokens["transformers"],
        "seconds": seconds,
    }
    text = json.dumps(results, indent=1) + "\n"
    args.output.write_text(text)
    print(text, end="")


if __name__ == "__main__":
    main()

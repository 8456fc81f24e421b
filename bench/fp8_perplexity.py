"""SmolLM2's perplexity with fp8 weights and a scaled fp8 cache, on Python's manual. Runs on a CPU.

python -m bench.fp8_perplexity

A CPU dequantises the weights and leaves their inputs alone. So that a GPU's prompts are measured
too, one case rounds each token's inputs as the kernels do.
"""

import json
import math
import platform
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

from torch import Tensor
from torch.nn import functional

from bench.manual import LENGTH, MODEL, TOPICS
from pagedkv import LLM, SamplingParams
from pagedkv.engine import assembly
from pagedkv.engine.layers import reference
from pagedkv.engine.model import load_model
from pagedkv.engine.quantization.scales import Block, dequantise, quantise

FORMAT_VERSION = 1
OUTPUT = Path(__file__).parent / "results" / "fp8-perplexity.json"
CASES: dict[str, dict[str, Any]] = {
    "exact": {},
    "weights": {"quantization": "fp8"},
    "weights and inputs": {"quantization": "fp8", "rounds_inputs": True},
    "cache, scale 1": {"kv_cache_dtype": "fp8"},
    "cache, calibrated": {"kv_cache_dtype": "fp8", "calculate_kv_scales": True},
    "all": {
        "quantization": "fp8",
        "rounds_inputs": True,
        "kv_cache_dtype": "fp8",
        "calculate_kv_scales": True,
    },
}


def perplexity(
    *, kv_cache_dtype: str = "auto", rounds_inputs: bool = False, **loading: Any
) -> float:
    def linear(x: Tensor, projection: Any) -> Tensor:
        if rounds_inputs and projection is not loaded.model.weights.head:
            token = Block(1, x.shape[1])
            x = dequantise(*quantise(x, token), token)
        return functional.linear(x, *projection)

    loaded: Any = load_model(MODEL, device="cpu", **loading)
    with mock.patch.object(assembly, "load_model", return_value=loaded):
        llm = LLM(MODEL, device="cpu", kv_cache_dtype=kv_cache_dtype)
    prompts = [loaded.tokenizer.encode(topics[name])[:LENGTH] for name in TOPICS]
    with mock.patch.object(reference, "linear", linear):
        outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [
        entry[token].logprob
        for output in outputs
        for token, entry in zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=True)
        if entry is not None
    ]
    return math.exp(-statistics.fmean(logprobs))


def main() -> None:
    results = {
        "format": FORMAT_VERSION,
        "model": MODEL,
        "text": f"{len(TOPICS)} x {LENGTH} tokens of Python {platform.python_version()}'s manual",
        "perplexity": {name: round(perplexity(**case), 3) for name, case in CASES.items()},
    }
    text = json.dumps(results, indent=1) + "\n"
    OUTPUT.write_text(text)
    print(text, end="")


if __name__ == "__main__":
    main()

"""SmolLM2's perplexity with an exact and an fp8 KV cache, on Python's own reference manual.

python -m bench.engine.perplexity
"""

import json
import math
import platform
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from pagedkv import LLM, SamplingParams

FORMAT_VERSION = 1
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["assignment", "calls", "comparisons", "execmodel", "import", "naming", "try", "types"]
LENGTH = 512
OUTPUT = Path(__file__).parents[1] / "results" / "engine-perplexity.json"


def perplexity(kv_cache_dtype: str) -> float:
    llm = LLM(MODEL, device="cpu", kv_cache_dtype=kv_cache_dtype)
    prompts = [llm.get_tokenizer().encode(topics[name])[:LENGTH] for name in TOPICS]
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
        "perplexity": {name: round(perplexity(name), 3) for name in ("auto", "fp8")},
    }
    text = json.dumps(results, indent=1) + "\n"
    OUTPUT.write_text(text)
    print(text, end="")


if __name__ == "__main__":
    main()

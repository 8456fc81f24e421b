"""The batch case with a JSON schema on every request, against the same batch without one.

    python -m bench.structured --model Qwen3-8B

The weights are random, and no schema can be met within a request's length. So all runs make the
same number of tokens. The runs take turns, and each kind's best is shown.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bench.engine import models, ours, workloads
from pagedkv import LLM, StructuredOutputsParams

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "kind": {"enum": ["person", "place", "thing"]},
        "year": {"type": "integer", "minimum": 1000, "maximum": 2100},
        "is_known": {"type": "boolean"},
    },
    "required": ["name", "kind", "year", "is_known"],
    "additionalProperties": False,
}
SCHEMAS: dict[str, Any] = {
    "no schema": None,
    "records": {"type": "array", "items": RECORD, "minItems": 100},
    "free text": {"type": "array", "items": {"type": "string"}, "minItems": 1000},
}


def write_folder(name: str, folder: Path) -> None:
    """A grammar needs an EOS, which the engine benchmark's models lack."""
    models.write_folder(name, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    last = tokenizer.get_vocab_size() - 1
    tokenizer.add_special_tokens([tokenizer.id_to_token(last)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": last}))


def tokens_per_second(llm: LLM, workload: workloads.Workload, schema: Any) -> float:
    llm.reset_prefix_cache()
    grammar = None if schema is None else StructuredOutputsParams(json=schema)
    params = [ours.params(length, structured_outputs=grammar) for length in workload.output_lens]
    start = time.perf_counter()
    outputs = llm.generate(workload.prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if schema is not None and not all(each.outputs[0].text.startswith("[") for each in outputs):
        raise RuntimeError("the schema was not applied")
    return workload.rate(outputs, seconds)["tokens_per_s"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen3-8B", choices=models.CONFIGS)
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the batch case")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    workload, rates = workloads.batch().scaled(arguments.scale), dict.fromkeys(SCHEMAS, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        write_folder(arguments.model, Path(folder))
        llm = ours.start(Path(folder), {})
    for name, schema in SCHEMAS.items():  # compiles the grammars, and the sampler for masks
        start = time.perf_counter()
        tokens_per_second(llm, workloads.warm_up().scaled(arguments.scale), schema)
        print(f"{name}: the first call took {time.perf_counter() - start:.1f} s", flush=True)
    for _ in range(arguments.rounds):
        for name, schema in SCHEMAS.items():
            rates[name] = max(rates[name], tokens_per_second(llm, workload, schema))
    for name, rate in rates.items():
        print(f"{name}: {rate:,.0f} tokens/s, {rate / rates['no schema']:.1%}")
    llm.shutdown()
    return 0


if __name__ == "__main__":
    sys.exit(main())

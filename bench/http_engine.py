"""The rate that `bench.http_load` could reach: the same requests through `LLM`, with no HTTP.

    python -m bench.http_engine --model Qwen3-0.6B --streams 1 32 256

It leaves the model's folder in build/models, for the servers to load with `--load-format dummy`.
"""

import argparse
import json

from bench.engine import models, ours, workloads
from bench.engine.__main__ import MODELS
from bench.http_load import Load, parse_loads
from pagedkv import LLM


def measure(llm: LLM, load: Load) -> float:
    """Tokens per second in the best round. All streams start a round together."""
    workload = workloads.alike(load.streams, load.tokens_in, load.tokens_out)
    seconds = min(ours.offline(llm, workload)["seconds"] for _ in range(load.rounds))
    return workload.num_output_tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models.CONFIGS, default="Qwen3-0.6B")
    parser.add_argument("--options", type=json.loads, default={}, help="the engine's, as JSON")
    arguments, loads = parse_loads(parser, has_clients=False)
    folder = MODELS / arguments.model
    models.write_folder(arguments.model, folder)
    llm = ours.start(folder, arguments.options)
    for load in loads:
        print(f"{load.streams} streams: {measure(llm, load):,.0f} tokens/s", flush=True)
    llm.shutdown()


if __name__ == "__main__":
    main()

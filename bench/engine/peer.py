"""Measure transformers' continuous batching, with its default settings.

This drives the manager behind `generate_batch`, which itself takes only one output length.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.engine.workloads import TEMPERATURE, Workload

VERSION = transformers.__version__


@contextlib.contextmanager
def start(folder: Path, device: str) -> Iterator[Any]:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    generation = transformers.GenerationConfig(
        do_sample=True, temperature=TEMPERATURE, top_k=0, eos_token_id=-1
    )
    # On a CPU it would take most of the machine's memory.
    sizes: Any = {"num_blocks": 64, "max_batch_tokens": 512} if device == "cpu" else {}
    manager = model.init_continuous_batching(
        generation_config=generation,
        continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
    )
    manager.warmup()
    manager.start()
    try:
        offline(manager, Workload([[1] * 100], [4]), limit=60)
        yield manager
    finally:
        manager.stop(hard_stop=True)


def offline(manager: Any, workload: Workload, *, limit: float) -> dict[str, Any]:
    """Run until done, or for `limit` seconds. Then the rate is that of the tokens so far."""
    begin = time.perf_counter()
    counts = {
        manager.add_request(prompt, max_new_tokens=length, streaming=True): 0
        for prompt, length in zip(*workload, strict=True)
    }
    unfinished = set(counts)
    while unfinished and time.perf_counter() - begin < limit:
        result = manager.get_result(timeout=0.1)
        if not manager.is_running() or (result and result.error):
            raise RuntimeError(f"transformers failed: {result and result.error}")
        if result is not None and result.request_id in counts:
            counts[result.request_id] = len(result.generated_tokens)
            if result.is_finished():
                unfinished.discard(result.request_id)
    seconds = time.perf_counter() - begin
    for request_id in unfinished:
        manager.cancel_request(request_id)
    return {
        "seconds": seconds,
        "tokens_per_s": sum(counts.values()) / seconds,
        "share_done": sum(counts.values()) / workload.num_output_tokens,
        "attention": manager.model.config._attn_implementation,
    }

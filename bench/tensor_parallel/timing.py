"""The time of a step: of a whole model over real ranks, or of one rank's share on one card."""

import contextlib
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from bench.engine.models import CONFIGS
from pagedkv import LLM, RequestOutputKind, SamplingParams
from pagedkv.engine import assembly
from pagedkv.engine.ranks.collectives import Collectives
from pagedkv.engine.ranks.place import Place
from pagedkv.engine.ranks.sharding.part import Part

MODELS = {
    "Llama-3-70B": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 8192,
        "intermediate_size": 28_672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rope_theta": 500_000.0,
        "dtype": "bfloat16",
    },
    "Qwen3-8B": CONFIGS["Qwen3-8B"],
    "tiny": CONFIGS["tiny"],  # for trying the benchmark itself
}
BATCHES = (1, 16, 128)
CONTEXT, PROMPT, STEPS = 1024, 4096, 64
# Assumptions for H100s on NVLink. Neither has been measured here.
COLLECTIVE_US, LINK_GB_PER_S = 15.0, 300.0
_draw = random.Random(0)


class _Alone(Collectives):
    """Rank 0 of `size`, in a group of one: every call is made and captured, and moves nothing."""

    def __init__(self, size: int, device: torch.device) -> None:
        place = Place(0, 1, 0, 1)
        super().__init__(dist.HashStore(), place, device, uses_nccl=device.type == "cuda")
        self.warm_up()
        self.size = size

    def gather(self, x: Tensor) -> Tensor:
        return super().gather(x).expand(self.size, *x.shape)


@contextlib.contextmanager
def engine(name: str, folder: Path, device: str, **options: Any) -> Iterator[LLM]:
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
    limits = {"max_model_len": 2 * PROMPT, "max_num_seqs": max(BATCHES)}
    limits |= {"max_num_batched_tokens": PROMPT}
    if device == "cpu":  # whose default pool is too small for the largest batch
        limits |= {"block_size": 16, "num_blocks": max(BATCHES) * 2 * CONTEXT // 16}
    llm = LLM(folder, load_format="dummy", device=device, **limits, **options)
    try:
        yield llm
    finally:
        llm.shutdown()


@contextlib.contextmanager
def as_one_of(size: int, device: str) -> Iterator[None]:
    """An engine that starts in this block loads rank 0's share. Its text is noise."""
    ranks = _Alone(size, torch.device(device, 0) if device == "cuda" else torch.device(device))
    load = assembly.load_model

    def load_share(model: Any, **options: Any) -> Any:
        return load(model, **options | {"shard": Part(ranks)})

    with contextlib.closing(ranks), mock.patch.object(assembly, "load_model", load_share):
        yield


def step_ms(llm: LLM) -> dict[str, float]:
    times = {f"decode {batch}": _decode_ms(llm, batch) for batch in BATCHES}
    return times | {"prefill": min(_prefill_ms(llm) for _ in range(3))}


def collectives_ms(name: str, size: int) -> dict[str, float]:
    """What they would add to each figure of `step_ms`, by the assumptions above."""
    config = MODELS[name]
    num_sums = 2 * config["num_hidden_layers"] + 1

    def cost(num_tokens: int, num_rows: int) -> float:
        # A ring sends each byte of a sum twice, and of the logits once. A value has two bytes.
        values = 2 * num_sums * num_tokens * config["hidden_size"] + num_rows * config["vocab_size"]
        sent = 2 * values * (size - 1) / size
        return (num_sums + 2) * COLLECTIVE_US / 1e3 + sent / LINK_GB_PER_S / 1e6

    costs = {f"decode {batch}": cost(batch, batch) for batch in BATCHES}
    return costs | {"prefill": cost(PROMPT, max(BATCHES))}


def _decode_ms(llm: LLM, batch: int) -> float:
    engine, names = llm.llm_engine, [str(index) for index in range(batch)]
    params = SamplingParams(
        max_tokens=None, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY
    )
    for name in names:
        engine.add_request(name, _prompt(CONTEXT), params)
    for _ in range(batch * CONTEXT // PROMPT + 8):
        engine.step()
    before, start = engine.stats().num_generated_tokens, time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    seconds = time.perf_counter() - start
    if engine.stats().num_generated_tokens - before != batch * STEPS:
        raise RuntimeError(f"the pool is too small for {batch} sequences to decode together")
    engine.abort_request(names)
    engine.step()  # the one that was in flight
    return 1e3 * seconds / STEPS


def _prefill_ms(llm: LLM) -> float:
    prompt, start = _prompt(PROMPT), time.perf_counter()
    llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
    return 1e3 * (time.perf_counter() - start)


def _prompt(length: int) -> list[int]:
    return _draw.choices(range(10_000), k=length)

"""The requests of each case, and the least time that the hardware allows for them."""

import itertools
import random
from typing import Any, NamedTuple

TEMPERATURE = 0.6


class Workload(NamedTuple):
    prompts: list[list[int]]
    output_lens: list[int]

    @property
    def num_output_tokens(self) -> int:
        return sum(self.output_lens)

    def scaled(self, share: float) -> "Workload":
        """The first requests, with shorter outputs."""
        count = max(1, round(share * len(self.prompts)))
        lens = [max(2, round(share * length)) for length in self.output_lens[:count]]
        return Workload(self.prompts[:count], lens)


def batch() -> Workload:
    """nano-vllm's benchmark: 142,827 tokens in and 133,966 out."""
    rng = random.Random(0)
    prompts = [_ids(rng, rng.randint(100, 1024)) for _ in range(256)]
    return Workload(prompts, [rng.randint(100, 1024) for _ in prompts])


def single() -> Workload:
    return Workload([_ids(random.Random(1), 128)], [512])


def shared(scale: float = 1) -> Workload:
    """128 short questions after one long prompt."""
    rng = random.Random(2)
    prefix = _ids(rng, round(8192 * scale))
    return Workload([prefix + _ids(rng, 16) for _ in range(128)], [256] * 128).scaled(scale)


def online(rate: float, seconds: float) -> tuple[Workload, list[float]]:
    """Requests, and their times of arrival from a Poisson process of `rate` a second."""
    rng = random.Random(3)
    count = max(1, round(rate * seconds))
    prompts = [_ids(rng, rng.randint(100, 1024)) for _ in range(count)]
    arrivals = list(itertools.accumulate(rng.expovariate(rate) for _ in prompts))
    return Workload(prompts, [rng.randint(32, 128) for _ in prompts]), arrivals


def floor_seconds(workload: Workload, config: dict[str, Any], machine: dict[str, Any]) -> float:
    """Decoding's KV and weight bytes at the read ceiling, plus prefill at the matmul ceiling."""
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    q_width = config["num_attention_heads"] * config["head_dim"]
    kv_width = 2 * config["num_key_value_heads"] * config["head_dim"]
    layer_weights = layers * width * (2 * q_width + kv_width + 3 * config["intermediate_size"])
    lens = [(len(prompt), out) for prompt, out in zip(*workload, strict=True)]
    keys_read = sum((out - 1) * (prompt + out / 2) for prompt, out in lens)
    weights_read = max(workload.output_lens) * (layer_weights + config["vocab_size"] * width)
    num_bytes = 2 * (keys_read * layers * kv_width + weights_read)
    flops = sum(2 * prompt * (layer_weights + layers * q_width * prompt) for prompt, _ in lens)
    return (num_bytes / machine["read_tb_per_s"] + flops / machine["matmul_tflop_per_s"]) / 1e12


def _ids(rng: random.Random, count: int) -> list[int]:
    return [rng.randint(0, 10_000) for _ in range(count)]

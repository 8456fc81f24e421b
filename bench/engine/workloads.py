"""The requests of each case, and the least time that the hardware allows for them."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

TEMPERATURE = 0.6
LIMITS = {"max_num_seqs": 256, "max_model_len": 32_768}  # of both engines


class Workload(NamedTuple):
    prompts: list[list[int]]
    output_lens: list[int]
    counts_prompts: bool = False  # whether its rate is of the tokens in, not of those out

    @property
    def num_output_tokens(self) -> int:
        return sum(self.output_lens)

    def scaled(self, share: float) -> "Workload":
        """The first requests, with shorter prompts and outputs."""
        count = math.ceil(share * len(self.prompts))
        return self._replace(
            prompts=[prompt[: math.ceil(share * len(prompt))] for prompt in self.prompts[:count]],
            output_lens=[math.ceil(share * length) for length in self.output_lens[:count]],
        )

    def rate(self, outputs: Sequence[Any], seconds: float) -> dict[str, float]:
        """The figures of a `generate` call that gave `outputs`."""
        if [len(output.outputs[0].token_ids) for output in outputs] != self.output_lens:
            raise RuntimeError("the outputs do not have the lengths that were asked for")
        tokens = sum(map(len, self.prompts)) if self.counts_prompts else self.num_output_tokens
        return {"seconds": seconds, "tokens_per_s": tokens / seconds}


def batch() -> Workload:
    """nano-vllm's benchmark: 142,827 tokens in and 133,966 out."""
    rng = random.Random(0)
    prompts = [_ids(rng, rng.randint(100, 1024)) for _ in range(256)]
    return Workload(prompts, [rng.randint(100, 1024) for _ in prompts])


def alike(count: int, tokens_in: int, tokens_out: int) -> Workload:
    """Requests of one size. One that asks for a single token measures how fast a prompt is read."""
    rng = random.Random(1)
    prompts = [_ids(rng, tokens_in) for _ in range(count)]
    return Workload(prompts, [tokens_out] * count, counts_prompts=tokens_out == 1)


OFFLINE: dict[str, Callable[[], Workload]] = {
    "single": lambda: alike(1, 128, 512),
    "batch": batch,
    "16-streams": lambda: alike(16, 1024, 256),
    "32k-prompt": lambda: alike(1, 32_000, 1),
    "8x16k": lambda: alike(8, 16_000, 128),
}


def warm_up() -> Workload:
    return Workload(batch().prompts[:16], [4] * 16)


def shared() -> Workload:
    """128 short questions after one long prompt."""
    rng = random.Random(2)
    prefix = _ids(rng, 8192)
    return Workload([prefix + _ids(rng, 16) for _ in range(128)], [256] * 128)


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
    lens = list(zip(map(len, workload.prompts), workload.output_lens, strict=True))
    keys_read = sum((out - 1) * (prompt + out / 2) for prompt, out in lens)
    weights_read = max(workload.output_lens) * (layer_weights + config["vocab_size"] * width)
    num_bytes = 2 * (keys_read * layers * kv_width + weights_read)
    flops = sum(2 * prompt * (layer_weights + layers * q_width * prompt) for prompt, _ in lens)
    return (num_bytes / machine["read_tb_per_s"] + flops / machine["matmul_tflop_per_s"]) / 1e12


def _ids(rng: random.Random, count: int) -> list[int]:
    return [rng.randint(0, 10_000) for _ in range(count)]

"""Choose the scales of an fp8 cache from one fixed sequence, so that no request bears on them."""

import dataclasses
import math
import random
from typing import Any

import torch
from torch import Tensor

from pagedkv.engine.layers import rope_and_write_kv
from pagedkv.engine.model.check.dense import DenseRunner, Piece
from pagedkv.engine.model.protocols import Model
from pagedkv.engine.model.settings import warn
from pagedkv.engine.model.specs import read_layer_specs
from pagedkv.engine.quantization.scales import LARGEST
from pagedkv.errors import CheckpointError

NUM_TOKENS = 128
SEED = 0
HEADROOM = 4  # fp8 keeps its precision over a range of 2^14, so this costs next to nothing
MIN_USE = 2.0**-8  # of that range; below it, typical values are subnormal


class _Watcher(DenseRunner):
    """Notes the largest K and V that each layer would cache."""

    def __init__(self, model: Model, device: torch.device) -> None:
        super().__init__(model, device)
        self.largest: dict[int, list[float]] = {}

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, **options: Any
    ) -> Tensor:
        if k is not None:
            keys, values = k, k if v is None else v
            if (rope := options.get("rope")) is not None:
                keys, spare = k.new_empty(1, *k.shape), values.new_empty(1, *values.shape)
                slots = torch.arange(len(k), device=k.device)
                rope_and_write_kv(q, k, values, keys, spare, slots, rope)
            self.largest[layer] = [each.abs().max().item() for each in (keys, values)]
        return super().__call__(layer, q, k, v, **options)


def calibrate(model: Any, device: torch.device, tokenizer: Any) -> None:
    """Put new scales into `model.layer_specs`."""
    specs: list[Any] = list(read_layer_specs(model))
    for layer, largest in _largest(model, device, tokenizer).items():
        if not all(map(math.isfinite, largest)):
            raise CheckpointError(f"calculate_kv_scales: K or V of layer {layer} is not finite")
        k_scale, v_scale = map(_scale, largest)
        specs[layer] = dataclasses.replace(specs[layer], k_scale=k_scale, v_scale=v_scale)
    model.layer_specs = tuple(specs)


def warn_of_stale_scales(model: Any, device: torch.device, tokenizer: Any) -> None:
    """The graphs hold the scales, so new weights keep the old ones."""
    for layer, largest in _largest(model, device, tokenizer).items():
        spec = model.layer_specs[layer]
        for value, scale in zip(largest, (spec.k_scale, spec.v_scale), strict=True):
            if value and not MIN_USE <= value / scale / LARGEST <= 1:
                warn(
                    "the scales that calculate_kv_scales chose at the start do not fit K or V of "
                    f"layer {layer} under the new weights, so the fp8 cache loses precision. Start "
                    "another engine from these weights"
                )
                return


@torch.inference_mode()
def _largest(model: Any, device: torch.device, tokenizer: Any) -> dict[int, list[float]]:
    length = min(NUM_TOKENS, model.max_model_len)
    token_ids = random.Random(SEED).choices(range(model.vocab_size), k=length)
    first = getattr(tokenizer, "bos_token_id", None)  # its K and V may be unlike any other's
    if first is not None and 0 <= first < model.vocab_size:
        token_ids[0] = first
    watcher = _Watcher(model, device)
    watcher.step([Piece(0, 0, token_ids)])
    return watcher.largest


def _scale(largest: float) -> float:
    """A power of two, which only moves the range, and seldom differs between devices."""
    return 2.0 ** math.ceil(math.log2(largest * HEADROOM / LARGEST)) if largest else 1.0

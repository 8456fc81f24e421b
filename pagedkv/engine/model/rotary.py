"""The frequencies of rotary position embeddings, and the ways that checkpoints stretch them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.model.rope_keys import ORIGINAL, THETA, TYPE, gather_rope_keys
from pagedkv.engine.model.settings import Settings


class Rotary(NamedTuple):
    """Pair i of a head at position p turns by p * frequencies[i], and grows by `amplitude`."""

    frequencies: Tensor  # [head_dim / 2], float32
    num_positions: int
    amplitude: float = 1.0

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        # Float32 whatever the model's dtype: bfloat16 cannot tell position 256 from 257.
        angles = positions[:, None] * self.frequencies
        if self.amplitude == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


def read_rotary(config: Settings, head_dim: int) -> Rotary:
    """Read `rope_parameters`, or the `rope_theta` and `rope_scaling` of older checkpoints."""
    settings = gather_rope_keys(config, {kind: each.keys for kind, each in _VARIANTS.items()})
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
    plain = Rotary(1 / settings.number(THETA) ** exponents, config.count("max_position_embeddings"))
    return _VARIANTS[settings.get(TYPE)].stretch(plain, settings)


def _unchanged(plain: Rotary, settings: Settings) -> Rotary:
    return plain


def _linear(plain: Rotary, settings: Settings) -> Rotary:
    factor = settings.number("factor")
    return Rotary(plain.frequencies / factor, int(plain.num_positions * max(factor, 1)))


def _llama3(plain: Rotary, settings: Settings) -> Rotary:
    """Slow down the pairs that made few turns over the original context."""
    original = settings.count(ORIGINAL, plain.num_positions)
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = plain.frequencies * original / (2 * math.pi)
    slowing = 1 - _ramp(turns, few, many)
    return plain._replace(frequencies=_slow_down(plain, settings.number("factor"), slowing))


def _yarn(plain: Rotary, settings: Settings) -> Rotary:
    """As llama3, but blended by pair index, and with sharper attention (arXiv 2309.00071)."""
    original = settings.count(ORIGINAL, plain.num_positions)
    factor = settings.number("factor", plain.num_positions / original)
    num_pairs = len(plain.frequencies)

    def pair_that_makes(turns: float) -> float:
        return num_pairs * math.log(original / (2 * math.pi * turns), settings.number(THETA))

    first = pair_that_makes(settings.number("beta_fast", 32))
    last = pair_that_makes(settings.number("beta_slow", 1))
    if settings.flag("truncate", "truncate" not in settings.values):  # null is false
        first, last = math.floor(first), math.ceil(last)
    pairs = torch.arange(num_pairs, dtype=torch.float32, device="cpu")
    slowing = _ramp(pairs, max(first, 0), min(last, 2 * num_pairs - 1))
    return Rotary(
        _slow_down(plain, factor, slowing),
        num_positions=max(plain.num_positions, int(original * factor)),
        amplitude=settings.number("attention_factor", _yarn_amplitude(factor, settings)),
    )


def _yarn_amplitude(factor: float, settings: Settings) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        above, below = settings.number("mscale"), settings.number("mscale_all_dim")
        return (1 + growth * above) / (1 + growth * below)
    return 1 + growth


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start`, 1 from `end` on, and a straight line between."""
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)


def _slow_down(plain: Rotary, factor: float, shares: Tensor) -> Tensor:
    return torch.lerp(plain.frequencies, plain.frequencies / factor, shares)


class _Variant(NamedTuple):
    stretch: Callable[[Rotary, Settings], Rotary]
    keys: tuple[str, ...]


_YARN_KEYS = ("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim")
_VARIANTS = {
    "default": _Variant(_unchanged, ()),
    "linear": _Variant(_linear, ("factor",)),
    # It only differs past max_position_embeddings, which stays the limit.
    "dynamic": _Variant(_unchanged, ("factor",)),
    "llama3": _Variant(_llama3, ("factor", ORIGINAL, "low_freq_factor", "high_freq_factor")),
    "yarn": _Variant(_yarn, ("factor", ORIGINAL, *_YARN_KEYS)),
}

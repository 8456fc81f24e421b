"""What a caller chooses, and what else decides which keys a seed draws."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from pagedkv.attention import checks
from pagedkv.attention.call import Call
from pagedkv.attention.tiles import padded
from pagedkv.errors import InvalidArgumentError

METHODS = ("prop", "flash")
MAX_SAMPLES = 2**16  # counts come from float32 sums, which must resolve far less than one sample

# The constants of the SplitMix64 generator, which both back ends use as a hash.
MIX_STEP = 0x9E3779B97F4A7C15
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB


@dataclass(frozen=True)
class SampledAttention:
    """Approximate attention for decoding rows that see at least `min_length` keys.

    Shorter rows stay exact. `method` and `num_samples` are those of `sampled_decode`.
    """

    method: str = "prop"
    num_samples: int = 128
    min_length: int = 4096

    def __post_init__(self) -> None:
        check_method(self.method)
        check_num_samples(self.num_samples)
        checks.integer("min_length", self.min_length, low=0)


class Sampling(NamedTuple):
    """The checked arguments that a sampled call has beyond those of a decode `Call`."""

    method: str
    num_samples: int
    seeds: Tensor  # [batch]
    layer: int
    min_length: int  # the output of a row that sees fewer keys is left as it is


def check_method(method: Any) -> str:
    if not isinstance(method, str) or method not in METHODS:
        raise InvalidArgumentError(f"method must be 'prop' or 'flash', not {method!r}")
    return method


def check_num_samples(num_samples: Any) -> int:
    return checks.integer("num_samples", num_samples, high=MAX_SAMPLES)


def flash_tile(call: Call) -> int:
    """The keys in each of `flash`'s tiles. They steer the draws, so the card has no say."""
    head_dim = max(call.k_cache.shape[3], call.v_cache.shape[3])
    return max(16, min(128, 32768 // (padded(head_dim) * call.q.dtype.itemsize)))

"""Attention in Triton: on a GPU, or on the CPU in Triton's interpreter. It never syncs.

Kernels are imported at the first call, so that this module loads without Triton.
"""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from pagedkv.attention.backends import hopper_choice
from pagedkv.attention.call import Call, Sampling, Splitting, Write
from pagedkv.attention.checks import FP8
from pagedkv.errors import BackendError
from pagedkv.gpu import runtime

MAX_HEAD_DIM = 576
MAX_V_HEAD_DIM = 512

SUPPORTS = (
    f"every operator and option, in CUDA graphs too; heads up to {MAX_HEAD_DIM} for K and "
    f"{MAX_V_HEAD_DIM} for V; fp8 from compute capability 8.9"
)


def version() -> str | None:
    try:
        import triton
    except ImportError:
        return None
    return triton.__version__


def why_unavailable(device: torch.device) -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"{error}; run `pip install triton` (Linux only), or use backend 'torch'"
    if device.type == "cuda" or (device.type == "cpu" and triton.knobs.runtime.interpret):
        return None
    return "it needs a GPU, or TRITON_INTERPRET=1 to run slowly on the CPU"


def decode(call: Call, splitting: Splitting) -> None:
    if call.batch_invariant:
        prefill(call)
        return
    _require_support(call)
    _launches("split_kv").decode(call, splitting, hopper=hopper_choice.is_chosen(call.q.device))


def prefill(call: Call) -> None:
    _require_support(call)
    attend = _launches("invariant").attend if call.batch_invariant else _launches("prefill").prefill
    attend(call, hopper=hopper_choice.is_chosen(call.q.device))


def sample(call: Call, sampling: Sampling) -> None:
    _require_support(call)
    _launches("sampled").decode(call, sampling)


def write_kv(write: Write) -> None:
    _require_cache_type(write.k_cache)
    _launches("store").write_kv(write)


def merge_states(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    _launches("store").merge_states(outs, lses, out, lse)


@functools.cache
def _launches(module: str) -> ModuleType:
    return importlib.import_module(f"pagedkv.attention.launch.{module}")


def _require_support(call: Call) -> None:
    _require_cache_type(call.k_cache)
    head_dim, v_head_dim = call.k_cache.shape[3], call.v_cache.shape[3]
    if head_dim > MAX_HEAD_DIM or v_head_dim > MAX_V_HEAD_DIM:
        raise BackendError(
            f"backend 'triton' takes head sizes up to {MAX_HEAD_DIM} for K and {MAX_V_HEAD_DIM} "
            f"for V, not {head_dim} and {v_head_dim}; backend 'torch' takes any"
        )


def _require_cache_type(cache: Tensor) -> None:
    if cache.dtype == FP8 and 0 < (card := runtime.hardware(cache.device)).capability < 89:
        raise BackendError(
            f"backend 'triton' needs compute capability 8.9 for an fp8 cache, and {card.name} has "
            f"{card.capability / 10}; use a 16-bit cache, or backend 'torch'"
        )

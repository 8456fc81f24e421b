"""What the back ends over other libraries share."""

import importlib
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor

from pagedkv.attention.call import Call
from pagedkv.errors import BackendError
from pagedkv.gpu import runtime

VECTOR = 8  # 16-bit elements in the 16 bytes that CUDA kernels load at once


def capability(device: torch.device) -> int:
    return runtime.hardware(device).capability


def why_no_card(device: torch.device) -> str | None:
    if capability(device) >= 80:
        return None
    return "it needs an NVIDIA GPU of compute capability 8.0 or later; use the default back end"


def import_library(module: str, entry_point: str) -> Any:
    """The module, or else ImportError. A library built for another torch fails in many ways."""
    try:
        library = importlib.import_module(module)
        getattr(library, entry_point)
    except Exception as error:
        raise ImportError(f"{module} does not import ({error})") from error
    return library


def warn_if_untested(library: str, version: str, series: str) -> None:
    if not f"{version}.".startswith(f"{series}."):
        warnings.warn(
            f"pagedkv is tested with {library} {series}, and this is version {version}; "
            "run `pagedkv info --check` to compare it with the reference",
            stacklevel=2,
        )


def refuse(backend: str, what: str) -> NoReturn:
    raise BackendError(f"backend {backend!r} {what}; backends 'triton' and 'torch' can do this")


def require_plain(backend: str, call: Call) -> None:
    """Refuse what neither library is asked to do."""
    head_dim, v_head_dim = call.k_cache.shape[3], call.v_cache.shape[3]
    if call.k_cache.dtype not in (torch.float16, torch.bfloat16):
        refuse(backend, f"takes float16 and bfloat16, not {call.k_cache.dtype}")
    if call.k_scale is not None or call.v_scale is not None:
        refuse(backend, "takes no k_scale or v_scale")
    if call.sinks is not None or call.alibi_slopes is not None:
        refuse(backend, "takes no sinks or alibi_slopes")
    if call.batch_invariant:
        refuse(backend, "does not promise batch_invariant results")
    if call.scale <= 0:
        refuse(backend, f"needs a scale above 0, not {call.scale}")
    if head_dim != v_head_dim:
        refuse(backend, f"needs K and V of one head size, not {head_dim} and {v_head_dim}")
    if call.query_offset not in (None, call.capacity - call.q.shape[1]):
        refuse(backend, "lines the last query up with the last key, and takes no query_offset")
    if head_dim % VECTOR or not (_is_aligned(call.k_cache) and _is_aligned(call.v_cache)):
        refuse(backend, "needs heads of K and V that are contiguous and aligned to 16 bytes")


def aligned(q: Tensor) -> Tensor:
    return q if _is_aligned(q) else q.clone(memory_format=torch.contiguous_format)


def tables_or_rows(block_tables: Tensor | None, seq_lens: Tensor) -> Tensor:
    """The block tables, where a contiguous cache has one block for each row."""
    if block_tables is not None:
        return block_tables
    return torch.arange(len(seq_lens), dtype=torch.int32, device=seq_lens.device)[:, None]


def _is_aligned(tensor: Tensor) -> bool:
    *strides, last = tensor.stride()
    return last == 1 and tensor.data_ptr() % 16 == 0 and not any(s % VECTOR for s in strides)

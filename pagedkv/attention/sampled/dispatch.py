"""The way from a checked call to its back end, through a private custom op for tracers."""

import torch
from torch import Tensor

from pagedkv.attention import backends
from pagedkv.attention.backends import triton_backend
from pagedkv.attention.call import Call
from pagedkv.attention.dispatch import _as_tensor, is_traced
from pagedkv.attention.sampled import twin
from pagedkv.attention.sampled.settings import Sampling
from pagedkv.attention.validation import validate_call
from pagedkv.errors import BackendError


def sample(call: Call, sampling: Sampling, backend: str | None, *, validate: bool) -> None:
    """Fill `call.out` and `call.lse`, for the rows that see at least `min_length` keys."""
    backend = backends.canonical_name(backend, call.q.device)
    if backend not in ("triton", "torch"):
        raise BackendError(f"backend {backend!r} has no sampled decode; use 'triton' or 'torch'")
    if not is_traced(call.q):
        _run(call, sampling, backend, validate)
        return
    _sample_op(
        [call.q, call.k_cache, call.v_cache], [call.block_tables, call.seq_lens],
        [_as_tensor(call.k_scale, call.q), _as_tensor(call.v_scale, call.q)],
        call.out, call.lse, call.scale, call.window, call.soft_cap, *sampling, backend, validate,
    )  # fmt: skip


def _run(call: Call, sampling: Sampling, backend: str, validate: bool) -> None:
    backends.load(backend, call.q.device)
    if validate:
        validate_call(call)
    if call.batch_size == 0 or call.capacity == 0 or call.k_cache.shape[0] == 0:
        _fill_as_empty(call, sampling)
    elif backend == "torch":
        _fill_as_empty(call, sampling)
        twin.decode(call, sampling)
    else:
        from pagedkv.attention.sampled import launch  # needs Triton

        triton_backend._require_support(call)
        launch.decode(call, sampling)


def _fill_as_empty(call: Call, sampling: Sampling) -> None:
    if sampling.min_length == 0:
        call.out.zero_()
        if call.lse is not None:
            call.lse.fill_(-torch.inf)


@torch.library.custom_op("pagedkv::_sample", mutates_args=("out", "lse"))
def _sample_op(
    qkv: list[Tensor], rows: list[Tensor | None], scales: list[Tensor | None],
    out: Tensor, lse: Tensor | None, scale: float, window: int | None, soft_cap: float | None,
    method: str, num_samples: int, seeds: Tensor, layer: int, min_length: int,
    backend: str, validate: bool,
) -> None:  # fmt: skip
    (q, k_cache, v_cache), (block_tables, seq_lens) = qkv, rows
    call = Call(
        q, k_cache, v_cache, block_tables, seq_lens, None, out, lse, scale,
        window=window, soft_cap=soft_cap, k_scale=scales[0], v_scale=scales[1],
    )  # fmt: skip
    _run(call, Sampling(method, num_samples, seeds, layer, min_length), backend, validate)

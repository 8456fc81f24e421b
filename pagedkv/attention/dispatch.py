"""The way from a checked call to its back end.

Tracers such as `torch.compile` see the private, tensor-only custom ops below. An eager call goes
straight to the back end, since the dispatcher would cost as much host time as the launches.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.library import infer_schema

from pagedkv.attention import backends, checks, traced_views
from pagedkv.attention.call import Call, Sampling, Scale, Splitting, Workspace, Write
from pagedkv.attention.validation import validate_call, validate_slots


def attend(
    call: Call,
    backend: str | None,
    *,
    validate: bool,
    splitting: Splitting | None = None,
    sampling: Sampling | None = None,
) -> None:
    """Fill `call.out` and `call.lse`. A decode call comes with its `splitting` or `sampling`."""
    backend = backends.canonical_name(backend, call.q.device)
    if not is_traced(call.q):
        _run_attend(call, sampling or splitting, backend, validate)
        return
    num_splits, splits_alone, max_seq_len, planned = splitting or Splitting()
    method, num_samples, seeds, layer, min_length = sampling or (None, 0, None, 0, 0)
    torch.ops.pagedkv._attend_to_view(
        [call.q, call.k_cache, call.v_cache],
        [call.block_tables, call.seq_lens, call.query_starts],
        [_as_tensor(call.k_scale, call.q), _as_tensor(call.v_scale, call.q)],
        call.out, call.lse, planned.buffers if planned else [],
        call.scale, call.causal, call.query_offset, call.window, call.lookahead, call.soft_cap,
        call.max_query_len, num_splits, splits_alone, max_seq_len,
        call.sinks, call.alibi_slopes, call.batch_invariant,
        method, num_samples, seeds, layer, min_length,
        backend, validate,
    )  # fmt: skip


def write_kv(write: Write, backend: str | None, *, validate: bool) -> None:
    k, v, k_cache, v_cache, slots, k_scale, v_scale = write
    backend = backends.canonical_name(backend, k.device)
    if is_traced(k):
        scales = [_as_tensor(k_scale, k), _as_tensor(v_scale, k)]
        torch.ops.pagedkv._write_to_caches(k, v, k_cache, v_cache, slots, scales, backend, validate)
    else:
        _run_write(write, backend, validate)


def merge_states(outs: Tensor, lses: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    backend = backends.canonical_name(backend, outs.device)
    return (_merge_op if is_traced(outs) else _run_merge)(outs, lses, backend)


def is_traced(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(tensor) is not Tensor


def _as_tensor(scale: Scale, like: Tensor) -> Tensor | None:
    if scale is None or isinstance(scale, Tensor):
        return scale
    return like.new_full((), scale, dtype=torch.float32)


def _run_attend(call: Call, how: Splitting | Sampling | None, name: str, validate: bool) -> None:
    backend = backends.load(name, call.q.device)
    if validate:
        validate_call(call)
    if call.out.numel() == 0:
        return
    if call.batch_size == 0 or call.capacity == 0 or call.k_cache.shape[0] == 0:
        if not isinstance(how, Sampling) or how.min_length == 0:
            call.see_no_keys()
    elif how is None:
        backend.prefill(call)
    elif isinstance(how, Splitting):
        backend.decode(call, how)
    else:
        cast(backends.SamplingBackend, backend).sample(call, how)


def _run_write(write: Write, name: str, validate: bool) -> None:
    backend = backends.load(name, write.k.device)
    checks.one_scale_for_mla(write)
    if validate:
        validate_slots(write.slots, write.k_cache.shape[0] * write.k_cache.shape[1])
    if write.k.numel():
        backend.write_kv(write)


def _run_merge(outs: Tensor, lses: Tensor, name: str) -> tuple[Tensor, Tensor]:
    backend = backends.load(name, outs.device)
    out, lse = _empty_states(outs, lses, name)
    if lse.numel():
        backend.merge_states(outs, lses, out, lse)
    return out, lse


def _empty_states(outs: Tensor, lses: Tensor, name: str) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


def _attend(
    qkv: list[Tensor], rows: list[Tensor | None], scales: list[Tensor | None],
    out: Tensor, lse: Tensor | None, workspace: list[Tensor],
    scale: float, causal: bool, query_offset: int | None, window: int | None,
    lookahead: int | None, soft_cap: float | None, max_query_len: int | None,
    num_splits: int | None, splits_alone: bool, max_seq_len: int | None,
    sinks: Tensor | None, alibi_slopes: Tensor | None, batch_invariant: bool,
    method: str | None, num_samples: int, seeds: Tensor | None, layer: int, min_length: int,
    backend: str, validate: bool,
) -> None:  # fmt: skip
    (q, k_cache, v_cache), (block_tables, seq_lens, query_starts) = qkv, rows
    call = Call(
        q, k_cache, v_cache, block_tables, seq_lens, query_starts, out, lse, scale, causal,
        query_offset, window, lookahead, soft_cap, scales[0], scales[1], max_query_len,
        sinks, alibi_slopes, batch_invariant,
    )  # fmt: skip
    planned = Workspace.of(workspace) if workspace else None
    is_decode = seq_lens is not None and query_starts is None
    how: Splitting | Sampling | None = None
    if method is not None and seeds is not None:
        how = Sampling(method, num_samples, seeds, layer, min_length)
    elif is_decode:
        how = Splitting(num_splits, splits_alone, max_seq_len, planned)
    _run_attend(call, how, backend, validate)


_ATTEND_WRITES = ("out", "lse", "workspace")
_attend_op = torch.library.custom_op("pagedkv::_attend", _attend, mutates_args=_ATTEND_WRITES)


def _write(
    k: Tensor, v: Tensor, k_base: Tensor, v_base: Tensor, k_place: list[int], v_place: list[int],
    dtype: torch.dtype, slots: Tensor, scales: list[Tensor | None], backend: str, validate: bool,
) -> None:  # fmt: skip
    caches = (
        traced_views.rebuild(k_base, k_place, dtype),
        traced_views.rebuild(v_base, v_place, dtype),
    )
    _run_write(Write(k, v, *caches, slots, scales[0], scales[1]), backend, validate)


_write_op = torch.library.custom_op("pagedkv::_write_kv", _write, mutates_args=("k_base", "v_base"))


@torch.library.custom_op("pagedkv::_write_both", mutates_args=("base",))
def _write_both_op(
    k: Tensor, v: Tensor, base: Tensor, k_place: list[int], v_place: list[int],
    dtype: torch.dtype, slots: Tensor, scales: list[Tensor | None], backend: str, validate: bool,
) -> None:  # fmt: skip
    """Given one base twice, Inductor may make two copies of it and keep only the second."""
    _write(k, v, base, base, k_place, v_place, dtype, slots, scales, backend, validate)


@torch.library.custom_op("pagedkv::_write_one", mutates_args=("base",))
def _write_one_op(
    new: Tensor, base: Tensor, place: list[int], dtype: torch.dtype, slots: Tensor,
    scale: Tensor | None, backend: str, validate: bool,
) -> None:  # fmt: skip
    """Back ends store V only if its cache is not K's."""
    cache = traced_views.rebuild(base, place, dtype)
    _run_write(Write(new, new, cache, cache, slots, scale, scale), backend, validate)


_merge_op = torch.library.custom_op("pagedkv::_merge_states", _run_merge, mutates_args=())
_merge_op.register_fake(_empty_states)


# The two ops below keep views from the ones above, which write. Being composite, they run while the
# graph is built, where a view can be told from an input, and are not in the result.
# torch caches that result on disk by the call alone, so a change in what one does needs a new name.


def _attend_to_view(qkv: Any, rows: Any, scales: Any, out: Tensor, *rest: Any) -> None:
    """An output is small enough to copy."""
    target = out.clone() if traced_views.may_be_misplaced(out) else out
    _attend_op(qkv, rows, scales, target, *rest)
    if target is not out:
        out.copy_(target)


def _write_to_caches(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    scales: list[Tensor | None], backend: str, validate: bool,
) -> None:  # fmt: skip
    """Inputs at different offsets may share a storage, and Inductor would copy the second one."""
    if traced_views.has_moved(k_cache) or traced_views.has_moved(v_cache):
        for new, cache, scale in zip((v, k), (v_cache, k_cache), scales[::-1], strict=True):
            copy = cache.clone()  # its place is not known
            _write_one_op(new, copy, [], copy.dtype, slots, scale, backend, validate)
            cache.copy_(copy)
        return
    (k_base, k_place), (v_base, v_place) = (
        traced_views.describe(k_cache),
        traced_views.describe(v_cache),
    )
    gap = v_cache.storage_offset() - k_cache.storage_offset()
    # An offset of 0 is compiled in with no guard. This one tells the layers that follow from the
    # first, where K and V are interleaved in one tensor for all of them.
    bool(abs(cast(int, gap)) < k_cache.stride(0))
    dtype, how = k_cache.dtype, (backend, validate)
    if k_base is v_base:
        _write_both_op(k, v, k_base, k_place, v_place, dtype, slots, scales, *how)
    elif gap == 0:
        _write_op(k, v, k_base, v_base, k_place, v_place, dtype, slots, scales, *how)
    else:
        _write_one_op(k, k_base, k_place, dtype, slots, scales[0], *how)
        _write_one_op(v, v_base, v_place, dtype, slots, scales[1], *how)


def _define_composite(function: Callable[..., None], schema: str) -> None:
    name = f"pagedkv::{function.__name__}"
    torch.library.define(name, schema)
    torch.library.impl(name, "CompositeImplicitAutograd", function)


_define_composite(_attend_to_view, infer_schema(_attend, mutates_args=_ATTEND_WRITES))
_define_composite(
    _write_to_caches, infer_schema(_write_to_caches, mutates_args=("k_cache", "v_cache"))
)

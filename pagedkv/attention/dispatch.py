"""The way from a checked call to its back end.

Tracers such as `torch.compile` see the private, tensor-only custom ops below. An eager call goes
straight to the back end, since the dispatcher would cost as much host time as the launches.
"""

import torch
from torch import Tensor

from pagedkv.attention import backends, checks
from pagedkv.attention.call import Call, Scale, Splitting, Workspace, Write
from pagedkv.attention.validation import validate_call, validate_slots


def attend(
    call: Call, backend: str | None, *, validate: bool, splitting: Splitting | None = None
) -> None:
    """Fill `call.out` and `call.lse`. A decode call comes with its `splitting`."""
    backend = backends.canonical_name(backend, call.q.device)
    if not is_traced(call.q):
        _run_attend(call, splitting, backend, validate)
        return
    num_splits, batch_invariant, max_seq_len, planned = splitting or Splitting()
    _attend_op(
        [call.q, call.k_cache, call.v_cache],
        [call.block_tables, call.seq_lens, call.query_starts],
        [_as_tensor(call.k_scale, call.q), _as_tensor(call.v_scale, call.q)],
        call.out, call.lse, planned.buffers if planned else [],
        call.scale, call.causal, call.query_offset, call.window, call.lookahead, call.soft_cap,
        call.max_query_len, num_splits, batch_invariant, max_seq_len, backend, validate,
    )  # fmt: skip


def write_kv(write: Write, backend: str | None, *, validate: bool) -> None:
    k, v, k_cache, v_cache, slots, k_scale, v_scale = write
    backend = backends.canonical_name(backend, k.device)
    if is_traced(k):
        scales = [_as_tensor(k_scale, k), _as_tensor(v_scale, k)]
        _write_op(k, v, k_cache, v_cache, slots, scales, backend, validate)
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


def _run_attend(call: Call, splitting: Splitting | None, name: str, validate: bool) -> None:
    backend = backends.load(name, call.q.device)
    if validate:
        validate_call(call)
    if call.out.numel() == 0:
        return
    if call.batch_size == 0 or call.capacity == 0 or call.k_cache.shape[0] == 0:
        call.out.zero_()
        if call.lse is not None:
            call.lse.fill_(-torch.inf)
    elif splitting is None:
        backend.prefill(call)
    else:
        backend.decode(call, splitting)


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


@torch.library.custom_op("pagedkv::_attend", mutates_args=("out", "lse", "workspace"))
def _attend_op(
    qkv: list[Tensor], rows: list[Tensor | None], scales: list[Tensor | None],
    out: Tensor, lse: Tensor | None, workspace: list[Tensor],
    scale: float, causal: bool, query_offset: int | None, window: int | None,
    lookahead: int | None, soft_cap: float | None, max_query_len: int | None,
    num_splits: int | None, batch_invariant: bool, max_seq_len: int | None,
    backend: str, validate: bool,
) -> None:  # fmt: skip
    (q, k_cache, v_cache), (block_tables, seq_lens, query_starts) = qkv, rows
    call = Call(
        q, k_cache, v_cache, block_tables, seq_lens, query_starts, out, lse, scale, causal,
        query_offset, window, lookahead, soft_cap, scales[0], scales[1], max_query_len,
    )  # fmt: skip
    planned = Workspace.of(workspace) if workspace else None
    is_decode = seq_lens is not None and query_starts is None
    splitting = Splitting(num_splits, batch_invariant, max_seq_len, planned) if is_decode else None
    _run_attend(call, splitting, backend, validate)


@torch.library.custom_op("pagedkv::_write_kv", mutates_args=("k_cache", "v_cache"))
def _write_op(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    scales: list[Tensor | None], backend: str, validate: bool,
) -> None:  # fmt: skip
    _run_write(Write(k, v, k_cache, v_cache, slots, scales[0], scales[1]), backend, validate)


_merge_op = torch.library.custom_op("pagedkv::_merge_states", _run_merge, mutates_args=())
_merge_op.register_fake(_empty_states)

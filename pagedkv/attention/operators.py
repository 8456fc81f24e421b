"""The public operators. docs/attention.md describes the options that they share."""

from typing import Any

import torch
from torch import Tensor

from pagedkv.attention import checks, dispatch
from pagedkv.attention.call import Call, Scale, Splitting, Write
from pagedkv.attention.plan import DecodePlan
from pagedkv.attention.validation import validate_plan
from pagedkv.errors import InvalidArgumentError
from pagedkv.gpu.prepared import prepared

# The output, or with `return_lse` the pair (output, log-sum-exp). A union would make every typed
# caller narrow it.
Result = Tensor | Any


@prepared
def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor | None,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    validate: bool = False,
    num_splits: int | None = None,
    plan: DecodePlan | None = None,
    batch_invariant: bool = False,
    max_seq_len: int | None = None,
) -> Result:
    """Attend with one query a row, `q` [batch, heads, dim], to that row's `seq_lens` keys.

    Returns [batch, heads, v_dim], and with `return_lse` the log-sum-exp [batch, heads] too.
    """
    _check_plan(plan)
    checks.paged(q, k_cache, v_cache, block_tables, seq_lens)
    checks.shape("seq_lens", seq_lens, q.shape[:1], "to match q")
    call = _call(
        q, k_cache, v_cache, block_tables, seq_lens, None, out, return_lse,
        scale, True, window, soft_cap, k_scale, v_scale, sinks, alibi_slopes,
    )  # fmt: skip
    splitting = _splitting(call, plan, num_splits, batch_invariant, max_seq_len, validate)
    dispatch.attend(call, backend, validate=validate, splitting=splitting)
    return _result(call.out, call.lse)


@prepared
def paged_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor | None,
    seq_lens: Tensor,
    query_starts: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    validate: bool = False,
    max_query_len: int | None = None,
) -> Result:
    """Attend with a ragged batch of queries, `q` [tokens, heads, dim], to cached keys.

    Row i owns the tokens from `query_starts[i]` up to `query_starts[i + 1]`, and their own keys
    are the last of its `seq_lens[i]`. Tokens after the last row are padding, and give zeros.
    """
    checks.paged(q, k_cache, v_cache, block_tables, seq_lens)
    checks.tensor("query_starts", query_starts, ("batch + 1",), checks.INDEX_TYPES, q.device)
    checks.shape("query_starts", query_starts, (seq_lens.shape[0] + 1,), "to match seq_lens")
    call = _call(
        q, k_cache, v_cache, block_tables, seq_lens, query_starts, out, return_lse,
        scale, causal, window, soft_cap, k_scale, v_scale, sinks, alibi_slopes,
        max_query_len=checks.optional_integer("max_query_len", max_query_len, low=0),
    )  # fmt: skip
    dispatch.attend(call, backend, validate=validate)
    return _result(call.out, call.lse)


@prepared
def fmha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    query_offset: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    validate: bool = False,
) -> Result:
    """Dense flash attention over tensors of shape [batch, heads, length, dim].

    A causal mask lines the last query up with the last key, unless `query_offset` gives the
    position of the first query.
    """
    axes = ("batch", "heads", "length", "head_dim")
    checks.tensor("q", q, axes, checks.FLOAT_TYPES)
    checks.tensor("k", k, axes, checks.CACHE_TYPES, q.device)
    checks.tensor("v", v, axes, (k.dtype,), q.device)
    checks.shape("k", k, (q.shape[0], *k.shape[1:]), "to match q")
    checks.shape("v", v, (*k.shape[:3], v.shape[3]), "to match k")
    if query_offset is not None and not causal:
        raise InvalidArgumentError("query_offset needs causal=True")
    out = checks.output(out, q, v.shape[3])
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    checks.heads(q, k, v, k_name="k")
    call = _call(
        q, k, v, None, None, None, out.transpose(1, 2), False,
        scale, causal, window, soft_cap, k_scale, v_scale, sinks, alibi_slopes,
    )._replace(
        lse=None if lse is None else lse.transpose(1, 2),
        query_offset=checks.optional_integer("query_offset", query_offset, -checks.MAX_POSITION),
    )  # fmt: skip
    dispatch.attend(call, backend, validate=validate)
    return _result(out, lse)


@prepared
def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    backend: str | None = None,
    validate: bool = False,
) -> None:
    """Store `k` / `k_scale` and `v` / `v_scale`, each [tokens, kv_heads, dim], at `slots`.

    A slot is `block * block_size + offset`, and slot -1 writes nothing. In an fp8 cache, values
    out of range saturate. Where `v_cache` is a view of `k_cache`, as in MLA, only `k` is stored.
    """
    axes = ("tokens", "num_kv_heads", "head_dim")
    checks.tensor("k", k, axes, checks.FLOAT_TYPES)
    device = k.device
    checks.tensor("v", v, axes, (k.dtype,), device)
    checks.caches(k_cache, v_cache, device)
    checks.tensor("slots", slots, ("tokens",), checks.INDEX_TYPES, device)
    checks.shape("k", k, (slots.shape[0], *k_cache.shape[2:]), "to match slots and k_cache")
    checks.shape("v", v, (slots.shape[0], *v_cache.shape[2:]), "to match slots and v_cache")
    if k_cache.dtype not in (k.dtype, checks.FP8):
        raise InvalidArgumentError(f"k is {k.dtype}, but k_cache is {k_cache.dtype}")
    k_scale = checks.cache_scale("k_scale", k_scale, device)
    v_scale = checks.cache_scale("v_scale", v_scale, device)
    write = Write(k, v, k_cache, v_cache, checks.unit_stride(slots), k_scale, v_scale)
    dispatch.write_kv(write, backend, validate=validate)


@prepared
def merge_states(
    outs: Tensor, lses: Tensor, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Merge results over disjoint keys, stacked on axis 0, into the result over all those keys.

    `outs` is [parts, ..., v_dim] and `lses` is [parts, ...]. A part whose log-sum-exp is -inf
    weighs nothing, whatever its output holds.
    """
    rank = max(outs.ndim, 2) if isinstance(outs, Tensor) else 2
    axes = ("parts", *["..."] * (rank - 2))
    checks.tensor("outs", outs, (*axes, "v_head_dim"), checks.FLOAT_TYPES)
    checks.tensor("lses", lses, axes, (torch.float32,), outs.device)
    checks.shape("lses", lses, outs.shape[:-1], "to match outs")
    if outs.shape[0] == 0 or outs.shape[-1] == 0:
        raise InvalidArgumentError("outs needs at least one part, of a head size above 0")
    return dispatch.merge_states(outs, lses, backend)


def _call(
    q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_tables: Tensor | None, seq_lens: Tensor | None, query_starts: Tensor | None,
    out: Tensor | None, return_lse: bool,
    scale: float | None, causal: bool, window: int | None, soft_cap: float | None,
    k_scale: Scale, v_scale: Scale, sinks: Tensor | None = None, alibi_slopes: Tensor | None = None,
    max_query_len: int | None = None,
) -> Call:  # fmt: skip
    """Check the options that all attention operators share, and make room for the results."""
    batch_size = (q if seq_lens is None else seq_lens).shape[0]
    return Call(
        q,
        k_cache,
        v_cache,
        None if block_tables is None else checks.unit_stride(block_tables),
        None if seq_lens is None else checks.unit_stride(seq_lens),
        None if query_starts is None else checks.unit_stride(query_starts),
        checks.output(out, q, v_cache.shape[-1]),
        q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None,
        checks.softmax_scale(scale, q.shape[-1]),
        causal=bool(causal),
        window=checks.window(window, causal),
        soft_cap=checks.soft_cap(soft_cap),
        k_scale=checks.cache_scale("k_scale", k_scale, q.device),
        v_scale=checks.cache_scale("v_scale", v_scale, q.device),
        max_query_len=max_query_len,
        sinks=checks.sinks(sinks, q),
        alibi_slopes=checks.alibi_slopes(alibi_slopes, q, batch_size),
    )


def _check_plan(plan: object) -> None:
    if plan is not None and not isinstance(plan, DecodePlan):
        raise InvalidArgumentError(f"plan must be a DecodePlan, not {type(plan).__name__}")


def _splitting(
    call: Call,
    plan: DecodePlan | None,
    num_splits: int | None,
    batch_invariant: bool,
    max_seq_len: int | None,
    validate: bool,
) -> Splitting:
    """Check the options that say how a decode call's keys are split."""
    max_seq_len = checks.optional_integer("max_seq_len", max_seq_len, low=0)
    splitting = Splitting(
        checks.optional_integer("num_splits", num_splits, high=checks.MAX_SPLITS),
        bool(batch_invariant),
        max_seq_len if plan is None else plan.max_seq_len,
        None if plan is None else plan._workspace_for(call),
    )
    if validate and plan is not None and not dispatch.is_traced(call.q):
        assert call.seq_lens is not None
        validate_plan(plan._scheduled_lengths, call.seq_lens)
    return splitting


def _result(out: Tensor, lse: Tensor | None) -> Result:
    return out if lse is None else (out, lse)

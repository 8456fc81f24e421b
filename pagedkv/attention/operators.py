"""The public operators. docs/attention.md describes the options that they share."""

import torch
from torch import Tensor

from pagedkv.attention import checks, dispatch, making
from pagedkv.attention.call import Scale, Splitting, Write
from pagedkv.attention.making import Keys, Result, Scoring
from pagedkv.attention.plan import DecodePlan
from pagedkv.errors import InvalidArgumentError
from pagedkv.gpu.prepared import prepared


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
    scoring = Scoring(scale, window, soft_cap, k_scale, v_scale, sinks, alibi_slopes)
    keys = Keys(k_cache, v_cache, block_tables, seq_lens)
    call = making.decode_call(q, keys, scoring, out, return_lse)
    asked = Splitting(num_splits, batch_invariant, max_seq_len)
    splitting = making.splitting(call, asked, plan, validate)
    if batch_invariant and num_splits is None:
        call = call._replace(batch_invariant=True)
    dispatch.attend(call, backend, validate=validate, splitting=splitting)
    return making.result(call.out, call.lse)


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
    batch_invariant: bool = False,
) -> Result:
    """Attend with a ragged batch of queries, `q` [tokens, heads, dim], to cached keys.

    Row i owns the tokens from `query_starts[i]` up to `query_starts[i + 1]`, and their own keys
    are the last of its `seq_lens[i]`. Tokens after the last row are padding, and give zeros.
    """
    checks.paged(q, k_cache, v_cache, block_tables, seq_lens)
    checks.tensor("query_starts", query_starts, ("batch + 1",), checks.INDEX_TYPES, q.device)
    checks.shape("query_starts", query_starts, (seq_lens.shape[0] + 1,), "to match seq_lens")
    scoring = Scoring(scale, window, soft_cap, k_scale, v_scale, sinks, alibi_slopes, causal)
    keys = Keys(k_cache, v_cache, block_tables, seq_lens)
    call = making.call(q, keys, scoring, out, return_lse)._replace(
        query_starts=checks.unit_stride(query_starts),
        max_query_len=checks.optional_integer("max_query_len", max_query_len, low=0),
        batch_invariant=bool(batch_invariant),
    )
    dispatch.attend(call, backend, validate=validate)
    return making.result(call.out, call.lse)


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
    batch_invariant: bool = False,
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
    scoring = Scoring(scale, window, soft_cap, k_scale, v_scale, sinks, alibi_slopes, causal)
    call = making.call(q, Keys(k, v), scoring, out.transpose(1, 2), False)._replace(
        lse=None if lse is None else lse.transpose(1, 2),
        query_offset=checks.optional_integer("query_offset", query_offset, -checks.MAX_POSITION),
        batch_invariant=bool(batch_invariant),
    )
    dispatch.attend(call, backend, validate=validate)
    return making.result(out, lse)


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

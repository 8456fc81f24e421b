"""The three main functions. Names, order and defaults of their arguments are flash-attn's."""

import math
from typing import Any

import torch
from torch import Tensor

from pagedkv.attention import checks, dispatch
from pagedkv.attention.call import Call, Pages, Splitting
from pagedkv.attention.flash_attn import arguments, scalars
from pagedkv.attention.flash_attn.append import append
from pagedkv.attention.flash_attn.arguments import BATCHED, PACKED
from pagedkv.attention.flash_attn.left_padding import skip_padding
from pagedkv.attention.flash_attn.packed import to_pages
from pagedkv.attention.flash_attn.scalars import Integer, Number, Pair
from pagedkv.attention.making import Result
from pagedkv.gpu.prepared import prepared


@prepared
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Integer | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: Number | None = None,
    causal: bool = False,
    window_size: Pair = (-1, -1),
    softcap: Number = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: Integer = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Store `k` and `v` after each row's `cache_seqlens` keys, then attend to all of them.

    `q` is [batch, queries, heads, dim]. With `return_softmax_lse` the result is a pair, whose
    second part is [batch, heads, queries].
    """
    arguments.operands(q, BATCHED, {"k_cache": k_cache, "v_cache": v_cache}, checks.CACHE_AXES)
    arguments.refuse_gradients(q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    tables = arguments.cache_rows(q, k_cache, block_table, cache_batch_idx)
    options = arguments.options(q, softmax_scale, causal, window_size, softcap)
    options["alibi_slopes"] = checks.alibi_slopes(alibi_slopes, q, q.shape[0])
    call = _call(q, k_cache, v_cache, tables, return_softmax_lse, options)
    new = arguments.new_keys(call, k, v, cache_seqlens)
    rotary = arguments.rotary(call, new, rotary_cos, rotary_sin, rotary_interleaved)
    splits = scalars.integer("num_splits", num_splits, low=-1, high=checks.MAX_SPLITS)
    call = call._replace(seq_lens=arguments.cache_lengths(call, cache_seqlens, new))
    padding = arguments.left_padding(call, cache_leftpad, block_table)
    if new is not None:
        call = append(call, *new, rotary)
    if padding is not None:
        call = skip_padding(call, padding)
    _attend_to_rows(call, splits if splits > 0 else None)
    return call.out if call.lse is None else (call.out, _their_lse(call.lse))


@prepared
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: Integer,
    max_seqlen_k: Integer,
    dropout_p: Number = 0.0,
    softmax_scale: Number | None = None,
    causal: bool = False,
    window_size: Pair = (-1, -1),
    softcap: Number = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
) -> Result:
    """Attend with a ragged batch, `q` [tokens, heads, dim].

    `k` and `v` are packed like `q`, or with `block_table` they are paged caches. With
    `return_attn_probs` the result is (output, log-sum-exp [heads, tokens], an empty tensor).

    Row i uses only its first `seqused_k[i]` keys. Paged caches then need no `cu_seqlens_k`.
    """
    key_axes = PACKED if block_table is None else checks.CACHE_AXES
    arguments.operands(q, PACKED, {"k": k, "v": v}, key_axes)
    arguments.refuse_dropout(dropout_p)
    arguments.refuse_gradients(q=q, k=k, v=v)
    query_starts = arguments.starts("cu_seqlens_q", cu_seqlens_q, q.device)
    max_query_len = scalars.length_hint("max_seqlen_q", max_seqlen_q)
    scalars.length_hint("max_seqlen_k", max_seqlen_k)
    options = arguments.options(q, softmax_scale, causal, window_size, softcap)
    options["alibi_slopes"] = checks.alibi_slopes(alibi_slopes, q, query_starts.shape[0] - 1)
    if block_table is None:
        k, v, tables, seq_lens = _packed_keys(k, v, query_starts, cu_seqlens_k, seqused_k)
    else:
        tables = arguments.table(block_table, query_starts.shape[0] - 1, q.device)
        seq_lens = _paged_lengths(k, tables, query_starts, cu_seqlens_k, seqused_k)
    call = _call(q, k, v, tables, return_attn_probs, options)._replace(
        seq_lens=seq_lens, query_starts=query_starts, max_query_len=max_query_len
    )
    dispatch.attend(call, None, validate=False)
    return _with_probabilities(call)


@prepared
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: Number = 0.0,
    softmax_scale: Number | None = None,
    causal: bool = False,
    window_size: Pair = (-1, -1),
    softcap: Number = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Dense attention over tensors of shape [batch, length, heads, dim].

    With `return_attn_probs` the result is (output, log-sum-exp [batch, heads, queries], an empty
    tensor).
    """
    arguments.operands(q, BATCHED, {"k": k, "v": v}, BATCHED)
    checks.shape("k", k, (q.shape[0], *k.shape[1:]), "to match q")
    arguments.refuse_dropout(dropout_p)
    arguments.refuse_gradients(q=q, k=k, v=v)
    options = arguments.options(q, softmax_scale, causal, window_size, softcap)
    options["alibi_slopes"] = checks.alibi_slopes(alibi_slopes, q, q.shape[0])
    call = _call(q, k, v, None, return_attn_probs, options)
    if q.shape[1] == 1:  # a decode step, which needs its keys split to fill the card
        _attend_to_rows(call._replace(seq_lens=arguments.cache_lengths(call, None, None)), None)
    else:
        dispatch.attend(call, None, validate=False)
    return _with_probabilities(call)


def _packed_keys(
    k: Tensor, v: Tensor, query_starts: Tensor, cu_seqlens_k: Tensor | None, used: Tensor | None
) -> Pages:
    pages = to_pages(k, v, arguments.key_starts(cu_seqlens_k, query_starts))
    if used is None:
        return pages
    used = arguments.used_keys(used, query_starts, pages.seq_lens)
    # On a GPU it is unchecked, and past a row's own keys the copy is uninitialised.
    return pages._replace(seq_lens=used.clamp(min=0).minimum(pages.seq_lens))


def _paged_lengths(
    k: Tensor,
    tables: Tensor,
    query_starts: Tensor,
    cu_seqlens_k: Tensor | None,
    used: Tensor | None,
) -> Tensor:
    if used is None:
        return arguments.key_starts(cu_seqlens_k, query_starts).diff()
    if cu_seqlens_k is not None:  # its values play no part
        arguments.key_starts(cu_seqlens_k, query_starts)
    return arguments.used_keys(used, query_starts, tables.shape[1] * k.shape[1])


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: Tensor | None,
    wants_lse: bool,
    options: dict[str, Any],
) -> Call:
    """A call with room for its results, and as yet without lengths."""
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if wants_lse else None
    return Call(q, k, v, tables, None, None, checks.output(None, q, v.shape[-1]), lse, **options)


def _attend_to_rows(call: Call, num_splits: int | None) -> None:
    """Run a call that has `seq_lens`, and queries of shape [batch, queries, heads, dim]."""
    batch_size, num_queries = call.q.shape[:2]
    call = call._replace(
        q=call.q.flatten(0, 1),
        out=call.out.flatten(0, 1),
        lse=None if call.lse is None else call.lse.flatten(0, 1),
    )
    if num_queries == 1:  # the query stands on the last key, so nothing lies to its right
        call = call._replace(causal=True, lookahead=None)
        dispatch.attend(call, None, validate=False, splitting=Splitting(num_splits))
    elif num_queries > 1:
        end = batch_size * num_queries + 1
        starts = torch.arange(0, end, num_queries, dtype=torch.int32, device=call.q.device)
        call = call._replace(query_starts=starts, max_query_len=num_queries)
        dispatch.attend(call, None, validate=False)


def _their_lse(lse: Tensor) -> Tensor:
    """flash-attn puts the heads before the queries, and +inf where a query sees no key."""
    return lse.mT.contiguous().nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)


def _with_probabilities(call: Call) -> Result:
    """Without dropout, flash-attn too returns an empty tensor for the probabilities."""
    if call.lse is None:
        return call.out
    return call.out, _their_lse(call.lse), call.out.new_empty(0)

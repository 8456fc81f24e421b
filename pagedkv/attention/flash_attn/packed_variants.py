"""The functions that take Q, K and V, or K and V, in one tensor. They pass on views of it."""

from torch import Tensor

from pagedkv.attention import checks
from pagedkv.attention.flash_attn import arguments, scalars
from pagedkv.attention.flash_attn.arguments import BATCHED, PACKED
from pagedkv.attention.flash_attn.functions import flash_attn_func, flash_attn_varlen_func
from pagedkv.attention.flash_attn.scalars import Integer, Number, Pair
from pagedkv.attention.making import Result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: Number = 0.0,
    softmax_scale: Number | None = None,
    causal: bool = False,
    window_size: Pair = (-1, -1),
    softcap: Number = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` for `qkv` [batch, length, 3, heads, dim]."""
    q, k, v = _split("qkv", qkv, 3, BATCHED)
    scoring = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *scoring, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: Number = 0.0,
    softmax_scale: Number | None = None,
    causal: bool = False,
    window_size: Pair = (-1, -1),
    softcap: Number = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` for `kv` [batch, length, 2, kv_heads, dim]."""
    k, v = _split_kv(q, kv, BATCHED)
    checks.shape("kv", kv, (q.shape[0], *kv.shape[1:]), "to match q")
    scoring = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *scoring, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: Integer,
    dropout_p: Number = 0.0,
    softmax_scale: Number | None = None,
    causal: bool = False,
    window_size: Pair = (-1, -1),
    softcap: Number = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` for `qkv` [tokens, 3, heads, dim]."""
    q, k, v = _split("qkv", qkv, 3, PACKED)
    starts = arguments.starts("cu_seqlens", cu_seqlens, q.device)
    scalars.length_hint("max_seqlen", max_seqlen)
    scoring = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(
        q, k, v, starts, starts, max_seqlen, max_seqlen, *scoring, deterministic, return_attn_probs
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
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
) -> Result:
    """`flash_attn_varlen_func` for `kv` [tokens, 2, kv_heads, dim]."""
    k, v = _split_kv(q, kv, PACKED)
    scoring = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        *scoring, deterministic, return_attn_probs,
    )  # fmt: skip


def _split(name: str, parts: Tensor, count: int, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """`axes` are those of one part. The checks are here so that errors name the caller's tensor."""
    checks.tensor(name, parts, (*axes[:-2], str(count), *axes[-2:]), checks.FLOAT_TYPES)
    checks.shape(name, parts, (*parts.shape[:-3], count, *parts.shape[-2:]), "to hold its parts")
    arguments.refuse_gradients(**{name: parts})
    return parts.unbind(-3)


def _split_kv(q: Tensor, kv: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    checks.tensor("q", q, axes, checks.FLOAT_TYPES)
    k, v = _split("kv", kv, 2, axes)
    checks.tensor("kv", k, axes, (q.dtype,), q.device)
    checks.heads(q, k, v, "kv")
    return k, v

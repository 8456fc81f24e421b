"""Checks of flash-attn's arguments, and their translation into ours."""

from typing import Any

import torch
from torch import Tensor

from pagedkv.attention import checks
from pagedkv.attention.call import Call, Rotary
from pagedkv.attention.flash_attn import paths, scalars
from pagedkv.errors import InvalidArgumentError

BATCHED = ("batch", "seqlen", "num_heads", "head_dim")
PACKED = ("tokens", "num_heads", "head_dim")

NewKeys = tuple[Tensor, Tensor] | None


def operands(
    q: Tensor, q_axes: tuple[str, ...], keys: dict[str, Tensor], key_axes: tuple[str, ...]
) -> None:
    """Check `q` and `keys`, which holds K and V by name."""
    checks.tensor("q", q, q_axes, checks.FLOAT_TYPES)
    (k_name, k), (v_name, v) = keys.items()
    checks.tensor(k_name, k, key_axes, (q.dtype,), q.device)
    checks.tensor(v_name, v, key_axes, (q.dtype,), q.device)
    checks.shape(v_name, v, (*k.shape[:-1], v.shape[-1]), f"to match {k_name}")
    checks.heads(q, k, v, k_name)


def refuse_dropout(dropout_p: Any) -> None:
    if scalars.number("dropout_p", dropout_p) != 0:
        raise InvalidArgumentError(
            f"dropout_p must be 0, not {dropout_p}: pagedkv is for inference, and has no dropout"
        )


def refuse_gradients(**tensors: Tensor | None) -> None:
    if not torch.is_grad_enabled():
        return
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise InvalidArgumentError(
                f"{name} requires a gradient, but pagedkv has no backward pass; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )


def options(
    q: Tensor, softmax_scale: Any, causal: bool, window_size: Any, softcap: Any
) -> dict[str, Any]:
    """The fields of a `Call` that shape the scores."""
    sides = scalars.pair("window_size", window_size)
    left, right = _side(sides[0]), _side(sides[1])
    causal = bool(causal) or right == 0
    soft_cap = scalars.number("softcap", softcap)
    if softmax_scale is None:
        softmax_scale = q.shape[-1] ** -0.5
    return {
        "scale": scalars.number("softmax_scale", softmax_scale),
        "causal": causal,
        "window": None if left is None else left + 1,  # ours counts the query's own key
        "lookahead": None if causal else right,
        "soft_cap": soft_cap if soft_cap > 0 else None,
    }


def table(block_table: Tensor, batch_size: int, device: torch.device) -> Tensor:
    checks.tensor("block_table", block_table, ("batch", "max_blocks"), checks.INDEX_TYPES, device)
    checks.shape("block_table", block_table, (batch_size, block_table.shape[1]), "for this batch")
    return checks.unit_stride(block_table)


def cache_rows(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None
) -> Tensor | None:
    """The block tables. A contiguous cache has one block for each row."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise InvalidArgumentError("cache_batch_idx cannot be used with block_table")
        return table(block_table, q.shape[0], q.device)
    if cache_batch_idx is not None:
        return _per_row("cache_batch_idx", cache_batch_idx, q)[:, None]
    if k_cache.shape[0] < q.shape[0]:
        raise InvalidArgumentError(
            f"without block_table or cache_batch_idx, k_cache needs a row for each of the "
            f"{q.shape[0]} rows of q, but has {k_cache.shape[0]}"
        )
    return None


def new_keys(call: Call, k: Any, v: Any, cache_seqlens: Any) -> NewKeys:
    if k is None and v is None:
        return None
    q = call.q
    checks.tensor("k", k, BATCHED, (q.dtype,), q.device)
    checks.tensor("v", v, BATCHED, (q.dtype,), q.device)
    tokens = (q.shape[0], k.shape[1])
    checks.shape("k", k, (*tokens, *call.k_cache.shape[2:]), "to match q and k_cache")
    checks.shape("v", v, (*tokens, *call.v_cache.shape[2:]), "to match k and v_cache")
    if cache_seqlens is None:
        raise InvalidArgumentError("k and v need cache_seqlens, which says where they go")
    if k.shape[1] > call.capacity:
        raise InvalidArgumentError(
            f"k has {k.shape[1]} tokens a row, but a row of the cache holds {call.capacity}"
        )
    return k, v


def cache_lengths(call: Call, cache_seqlens: Any, new: NewKeys) -> Tensor:
    """The keys that each row has before the call; None means that the rows are full."""
    if isinstance(cache_seqlens, Tensor):
        if cache_seqlens.ndim:
            return _per_row("cache_seqlens", cache_seqlens, call.q)
        if cache_seqlens.device == call.q.device:  # one length for all, which need not be read
            return _per_row("cache_seqlens", cache_seqlens.repeat(call.q.shape[0]), call.q)
    length = call.capacity
    if cache_seqlens is not None:
        room = length if new is None else length - new[0].shape[1]
        length = scalars.integer("cache_seqlens", cache_seqlens, low=0, high=room)
    return call.q.new_full(call.q.shape[:1], length, dtype=torch.int32)


def rotary(call: Call, new: NewKeys, cos: Any, sin: Any, interleaved: bool) -> Rotary | None:
    if cos is None and sin is None:
        return None
    if new is None:
        raise InvalidArgumentError("rotary_cos and rotary_sin need k and v")
    axes, head_dim = ("positions", "rotary_dim / 2"), call.q.shape[-1]
    checks.tensor("rotary_cos", cos, axes, checks.FLOAT_TYPES, call.q.device)
    checks.tensor("rotary_sin", sin, axes, (cos.dtype,), call.q.device)
    checks.shape("rotary_sin", sin, cos.shape, "to match rotary_cos")
    if cos.shape[0] < max(call.capacity, 1) or not 0 < 2 * cos.shape[1] <= head_dim:
        raise InvalidArgumentError(
            f"rotary_cos needs at least {call.capacity} rows, one for each place in a row of the "
            f"cache, and 1 to {head_dim // 2} columns, but has shape {list(cos.shape)}"
        )
    is_masked = call.reach is not None or call.window is not None
    return Rotary(cos.contiguous(), sin.contiguous(), bool(interleaved), int(is_masked))


def starts(name: str, value: Tensor, device: torch.device) -> Tensor:
    checks.tensor(name, value, ("batch + 1",), checks.INDEX_TYPES, device)
    if value.shape[0] == 0:
        raise InvalidArgumentError(f"{name} must have batch + 1 entries, but has none")
    return checks.unit_stride(value)


def key_starts(cu_seqlens_k: Tensor | None, query_starts: Tensor) -> Tensor:
    if cu_seqlens_k is None:
        raise InvalidArgumentError("cu_seqlens_k may be None only with block_table and seqused_k")
    checked = starts("cu_seqlens_k", cu_seqlens_k, query_starts.device)
    checks.shape("cu_seqlens_k", checked, query_starts.shape, "to match cu_seqlens_q")
    return checked


def used_keys(seqused_k: Tensor, query_starts: Tensor, held: Tensor | int) -> Tensor:
    """`held` is how many keys there are in each row, or in every row."""
    checks.tensor("seqused_k", seqused_k, ("batch",), checks.INDEX_TYPES, query_starts.device)
    checks.shape("seqused_k", seqused_k, (query_starts.shape[0] - 1,), "to match cu_seqlens_q")
    _check_within_rows("seqused_k", seqused_k, held)
    return checks.unit_stride(seqused_k)


def left_padding(call: Call, cache_leftpad: Any, block_table: Tensor | None) -> Tensor | None:
    if cache_leftpad is None:
        return None
    if block_table is not None:
        raise InvalidArgumentError("cache_leftpad cannot be used with block_table")
    assert call.seq_lens is not None
    padding = _per_row("cache_leftpad", cache_leftpad, call.q)
    _check_within_rows("cache_leftpad", padding, call.seq_lens)
    return padding


def _check_within_rows(name: str, counts: Tensor, held: Tensor | int) -> None:
    if paths.can_read(counts) and len(outside := ((counts < 0) | (counts > held)).nonzero()):
        row = int(outside[0])
        limit = held[row] if isinstance(held, Tensor) else held
        raise InvalidArgumentError(
            f"{name}[{row}] is {int(counts[row]):,}, "
            f"outside 0 to {int(limit):,} (the keys that the row holds)"
        )


def _side(value: Any) -> int | None:
    """One side of a window; None if it is open."""
    size = scalars.integer("each side of window_size", value, low=-(2**63), high=2**63)
    return size if 0 <= size < checks.MAX_POSITION else None


def _per_row(name: str, value: Tensor, q: Tensor) -> Tensor:
    checks.tensor(name, value, ("batch",), checks.INDEX_TYPES, q.device)
    checks.shape(name, value, q.shape[:1], "to match q")
    return checks.unit_stride(value)

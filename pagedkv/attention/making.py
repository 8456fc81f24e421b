"""From an operator's arguments to a checked `Call`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedkv.attention import checks, dispatch
from pagedkv.attention.call import Call, Scale, Splitting
from pagedkv.attention.plan import DecodePlan
from pagedkv.attention.validation import validate_plan
from pagedkv.errors import InvalidArgumentError

# The output, or with `return_lse` the pair (output, log-sum-exp). A union would make every typed
# caller narrow it.
Result = Tensor | Any


class Keys(NamedTuple):
    """The caches, and which of their keys each row has."""

    k_cache: Tensor
    v_cache: Tensor
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None  # None for dense tensors


class Scoring(NamedTuple):
    """The options that all attention operators share, as the caller gave them."""

    scale: float | None
    window: int | None
    soft_cap: float | None
    k_scale: Scale
    v_scale: Scale
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    causal: bool = True


def call(q: Tensor, keys: Keys, scoring: Scoring, out: Tensor | None, return_lse: bool) -> Call:
    """Check `scoring`, and make room for the results. The caller has checked `q` and `keys`."""
    k_cache, v_cache, block_tables, seq_lens = keys
    batch_size = (q if seq_lens is None else seq_lens).shape[0]
    return Call(
        q,
        k_cache,
        v_cache,
        None if block_tables is None else checks.unit_stride(block_tables),
        None if seq_lens is None else checks.unit_stride(seq_lens),
        query_starts=None,
        out=checks.output(out, q, v_cache.shape[-1]),
        lse=q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None,
        scale=checks.softmax_scale(scoring.scale, q.shape[-1]),
        causal=bool(scoring.causal),
        window=checks.window(scoring.window, scoring.causal),
        soft_cap=checks.soft_cap(scoring.soft_cap),
        k_scale=checks.cache_scale("k_scale", scoring.k_scale, q.device),
        v_scale=checks.cache_scale("v_scale", scoring.v_scale, q.device),
        sinks=checks.sinks(scoring.sinks, q),
        alibi_slopes=checks.alibi_slopes(scoring.alibi_slopes, q, batch_size),
    )


def decode_call(
    q: Tensor, keys: Keys, scoring: Scoring, out: Tensor | None, return_lse: bool
) -> Call:
    """Check all of a call that has one query a row."""
    checks.paged(q, *keys)
    assert keys.seq_lens is not None
    checks.shape("seq_lens", keys.seq_lens, q.shape[:1], "to match q")
    return call(q, keys, scoring, out, return_lse)


def splitting(call: Call, asked: Splitting, plan: DecodePlan | None, validate: bool) -> Splitting:
    """Check the options that say how a decode call's keys are split."""
    checked = Splitting(
        checks.optional_integer("num_splits", asked.num_splits, high=checks.MAX_SPLITS),
        bool(asked.batch_invariant),
        checks.optional_integer("max_seq_len", asked.max_seq_len, low=0),
    )
    if plan is None:
        return checked
    if not isinstance(plan, DecodePlan):
        raise InvalidArgumentError(f"plan must be a DecodePlan, not {type(plan).__name__}")
    workspace = plan._workspace_for(call)
    if validate and not dispatch.is_traced(call.q):
        assert call.seq_lens is not None
        validate_plan(plan._scheduled_lengths, call.seq_lens)
    return checked._replace(max_seq_len=plan.max_seq_len, planned=workspace)


def result(out: Tensor, lse: Tensor | None) -> Result:
    return out if lse is None else (out, lse)

"""pagedkv's operators as contestants, through the public API and with default settings."""

import dataclasses
from typing import Any

from torch import Tensor

from bench.kernels.contestant import Attend
from pagedkv import attention
from pagedkv.attention.tuning.cases import Case
from pagedkv.attention.tuning.inputs import Inputs


def decode(inputs: Inputs, *, share_prefixes: bool = False, **options: Any) -> Attend:
    plan = _make_plan(inputs.case, inputs, share_prefixes=share_prefixes)
    plan.update(inputs.block_tables, inputs.seq_lens)
    return decode_without_plan(inputs, plan=plan, **options)


def decode_without_plan(inputs: Inputs, **options: Any) -> Attend:
    q, tables, seq_lens = inputs.q, inputs.block_tables, inputs.seq_lens
    options |= _scales(inputs.case)
    return lambda k, v: attention.paged_decode(q, k, v, tables, seq_lens, **options)


def update_plan(inputs: Inputs, *, share_prefixes: bool = False) -> Attend:
    plan = _make_plan(inputs.case, inputs, share_prefixes=share_prefixes)

    def update(k: Tensor, v: Tensor) -> None:
        plan.update(inputs.block_tables, inputs.seq_lens)

    return update


def prefill(inputs: Inputs, **options: Any) -> Attend:
    case = inputs.case
    rows = inputs.block_tables, inputs.seq_lens, inputs.query_starts
    longest = max(queries for queries, _ in case.rows)
    options |= {"causal": case.causal, "max_query_len": longest, **_scales(case)}
    return lambda k, v: attention.paged_prefill(inputs.q, k, v, *rows, **options)


def chunk_and_decode_apart(inputs: Inputs) -> Attend:
    """The first row through `paged_prefill`, then the others through `paged_decode`."""
    case, length = inputs.case, inputs.case.rows[0][0]
    assert inputs.block_tables is not None
    chunk = inputs.block_tables[:1], inputs.seq_lens[:1], inputs.query_starts[:2]
    others = inputs.block_tables[1:].clone(), inputs.seq_lens[1:].clone()  # to align them
    plan = _make_plan(dataclasses.replace(case, seq_lens=case.seq_lens[1:]), inputs)
    plan.update(*others)
    return lambda k, v: (
        attention.paged_prefill(inputs.q[:length], k, v, *chunk, max_query_len=length),
        attention.paged_decode(inputs.q[length:], k, v, *others, plan=plan),
    )


def fmha(inputs: Inputs, **options: Any) -> Attend:
    q = dense_queries(inputs)
    return lambda k, v: attention.fmha(
        q, k.transpose(1, 2), v.transpose(1, 2), causal=inputs.case.causal, **options
    ).transpose(1, 2)


def dense_queries(inputs: Inputs) -> Tensor:
    """The queries as a contiguous `[batch, heads, len, dim]`."""
    return inputs.q.unflatten(0, (inputs.case.batch_size, -1)).transpose(1, 2).contiguous()


def _make_plan(
    case: Case, inputs: Inputs, *, share_prefixes: bool = False
) -> "attention.DecodePlan":
    return attention.DecodePlan(
        max_batch_size=case.batch_size,
        max_seq_len=max(case.seq_lens),
        num_heads=case.num_heads,
        num_kv_heads=case.num_kv_heads,
        head_dim=case.head_dim,
        v_head_dim=case.v_head_dim,
        block_size=inputs.caches[0][0].shape[1],
        dtype=case.dtype,
        kv_dtype=case.kv_dtype,
        device=inputs.q.device,
        share_prefixes=share_prefixes,
    )


def _scales(case: Case) -> dict[str, float]:
    return {"k_scale": 1.0, "v_scale": 1.0} if case.kv_dtype else {}

"""The operators bound to a case's inputs, as functions of one copy of the K and V caches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pagedkv.attention import DecodePlan, paged_decode, paged_prefill
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import Inputs

Attend = Callable[[Tensor, Tensor], Tensor]


def decode(inputs: Inputs, **plan_options: Any) -> Attend:
    """`paged_decode` as a model's layers call it, with a plan that is up to date."""
    plan = make_plan(inputs, **plan_options)
    plan.update(inputs.block_tables, inputs.seq_lens)
    return decode_with(inputs, plan=plan)


def decode_with(inputs: Inputs, **options: Any) -> Attend:
    q, tables, seq_lens = inputs.q, inputs.block_tables, inputs.seq_lens
    options |= _scales(inputs.case)
    return lambda k, v: paged_decode(q, k, v, tables, seq_lens, **options)


def prefill(inputs: Inputs, **options: Any) -> Attend:
    case = inputs.case
    rows = inputs.block_tables, inputs.seq_lens, inputs.query_starts
    longest = max(queries for queries, _ in case.rows)
    options |= {"causal": case.causal, "max_query_len": longest, **_scales(case)}
    return lambda k, v: paged_prefill(inputs.q, k, v, *rows, **options)


def make_plan(inputs: Inputs, **options: Any) -> DecodePlan:
    case = inputs.case
    return DecodePlan(
        max_batch_size=case.batch_size,
        max_seq_len=max(case.seq_lens),
        num_heads=case.num_heads,
        num_kv_heads=case.num_kv_heads,
        head_dim=case.head_dim,
        v_head_dim=case.v_head_dim,
        block_size=case.block_size or max(case.seq_lens),
        dtype=case.dtype,
        kv_dtype=case.kv_dtype,
        device=inputs.q.device,
        **options,
    )


def _scales(case: Case) -> dict[str, float]:
    return {"k_scale": 1.0, "v_scale": 1.0} if case.cache_dtype != case.dtype else {}

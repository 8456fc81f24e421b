"""Uses of pagedkv that only the benchmark makes. The plain ones are in `tuning.calls`."""

from typing import Any

from torch import Tensor

from bench.kernels.contestant import Attend
from pagedkv import attention
from pagedkv.attention.backends import hopper_choice
from pagedkv.tuning import calls
from pagedkv.tuning.calls import make_plan
from pagedkv.tuning.inputs import Inputs


def portable(inputs: Inputs) -> Attend:
    """Prefill or planned decode as any other card would run it."""
    as_portable = hopper_choice.forced(hopper=False)  # as a decorator, it can be entered again
    bind = calls.prefill if inputs.case.query_lens else calls.decode
    return as_portable(as_portable(bind)(inputs))


def with_sinks(inputs: Inputs) -> Attend:
    """The sinks are too low to change the result, which can so be checked like the others."""
    sinks = inputs.q.new_full((inputs.case.num_heads,), -30.0)
    if inputs.case.query_lens:
        return calls.prefill(inputs, sinks=sinks)
    plan = make_plan(inputs)
    plan.update(inputs.block_tables, inputs.seq_lens)
    return calls.decode_with(inputs, plan=plan, sinks=sinks)


def update_plan(inputs: Inputs, **plan_options: Any) -> Attend:
    plan = make_plan(inputs, **plan_options)
    return lambda k, v: plan.update(inputs.block_tables, inputs.seq_lens)


def chunk_and_decode_apart(inputs: Inputs) -> Attend:
    """The first row through `paged_prefill`, then the others through `paged_decode`."""
    assert inputs.block_tables is not None
    length = inputs.case.rows[0][0]
    chunk = inputs.block_tables[:1], inputs.seq_lens[:1], inputs.query_starts[:2]
    others = inputs.block_tables[1:].clone(), inputs.seq_lens[1:].clone()  # to align them
    plan = make_plan(inputs)
    plan.update(*others)
    return lambda k, v: (
        attention.paged_prefill(inputs.q[:length], k, v, *chunk, max_query_len=length),
        attention.paged_decode(inputs.q[length:], k, v, *others, plan=plan),
    )


def fmha(inputs: Inputs) -> Attend:
    q = dense_queries(inputs)
    return lambda k, v: attention.fmha(
        q, k.transpose(1, 2), v.transpose(1, 2), causal=inputs.case.causal
    ).transpose(1, 2)


def dense_queries(inputs: Inputs) -> Tensor:
    """The queries as a contiguous `[batch, heads, len, dim]`."""
    return inputs.q.unflatten(0, (inputs.case.batch_size, -1)).transpose(1, 2).contiguous()

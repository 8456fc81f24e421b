"""Attention of the usual form: project, normalise Q and K, rotate them, attend, gate, project.

All but the projections and the attention may be absent.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pagedkv.engine.layers import Norm, Rope
from pagedkv.engine.model.from_transformers import passes
from pagedkv.engine.model.from_transformers.fused import ops
from pagedkv.engine.model.from_transformers.fused.norms import FusedNorm, Norms
from pagedkv.engine.model.from_transformers.fused.probe import (
    Call,
    Probe,
    UnknownFormError,
    require,
    require_close,
    tensors_in,
)
from pagedkv.engine.model.from_transformers.fused.projections import Projections

HIDDEN, ANGLES = "hidden_states", "position_embeddings"


class _Heads(NamedTuple):
    """Q, K and V, each [tokens, heads, dim], and what is still to be done to Q and K."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None
    norms: Sequence[Norm | None]


class _Form(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    is_gated: bool  # each query head is followed by a gate for its output
    num_angles: int  # the first 2 * num_angles values of a head are rotated

    @property
    def widths(self) -> list[int]:
        counts = self.num_heads * (1 + self.is_gated), self.num_kv_heads, self.num_kv_heads
        return [count * self.head_dim for count in counts]

    def heads(self, projected: Sequence[Tensor], norms: Sequence[Norm]) -> _Heads:
        q, k, v = projected if len(projected) == 3 else projected[0].split(self.widths, dim=1)
        if norms and len(norms[0].weight) != self.head_dim:  # over all heads at once
            q, k, norms = ops.rms_norm(q, norms[0]), ops.rms_norm(k, norms[1]), ()
        q, gate = q.unflatten(1, (self.num_heads, -1)), None
        if self.is_gated:
            q, gate = q.chunk(2, dim=2)
        k, v = (x.unflatten(1, (self.num_kv_heads, -1)) for x in (k, v))
        return _Heads(q, k, v, gate, norms or (None, None))


class FusedAttention(NamedTuple):
    names: list[str]  # of the arguments of the module's `forward`
    form: _Form
    qkv: Projections
    norms: list[FusedNorm]
    options: dict[str, Any]
    output: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        given, this = dict(zip(self.names, args, strict=False)) | kwargs, passes.engine_pass()
        heads = self.form.heads(self.qkv(given[HIDDEN]), [each.norm() for each in self.norms])
        angles = [_angles(this, table, self.form) for table in _tables(given, self.form)]
        if 2 * self.form.num_angles == self.form.head_dim:
            rope = Rope(angles[0], angles[1], *heads.norms)
            out = this.attend(heads.q, heads.k, heads.v, rope=rope, **self.options)
        else:
            out = this.attend(*_turn(heads, angles), heads.v, **self.options)
        return self.output(_finish(out, heads)), None


def prove_attention(module: nn.Module, calls: list[Call], norms: Norms) -> FusedAttention:
    require(len(calls) == 1)
    [(args, kwargs, output)] = calls
    names = list(inspect.signature(module.forward).parameters)
    given = dict(zip(names, args, strict=False)) | kwargs
    hidden: Any = given.get(HIDDEN)
    require(isinstance(hidden, Tensor) and isinstance(output, tuple) and len(output) == 2)
    # Through a dict or a cache, it could leave something for a later layer.
    require(all(isinstance(x, Tensor | tuple | int | None) for x in given.values()))
    linears = [child for child in module.children() if isinstance(child, nn.Linear)]
    require(all(each.weight.dtype == hidden.dtype for each in linears))

    probe = Probe(module, hidden.dtype, norms)
    x = given[HIDDEN] = probe.random(*hidden.shape)
    angles: list[Tensor] = []
    if given.get(ANGLES) is not None:
        angles, given[ANGLES] = _draw_angles(probe, given[ANGLES], hidden)
    with passes.running(seen := _Watcher(probe)):
        result, weights = probe.run(**given)
    require(len(seen.calls) == 1 and weights is None)
    [(call, attended)] = seen.calls
    first, last = probe.ends(x, result)
    own = set(map(id, module.parameters()))
    require(all(id(option) in own for option in tensors_in(call.options.values())))

    (_, num_heads, _, head_dim), num_kv_heads = call.q.shape, call.k.shape[1]
    projected = [use.output[0] for use in first]
    widths = [each.shape[1] for each in projected]
    is_gated = sum(widths) > (num_heads + 2 * num_kv_heads) * head_dim
    form = _Form(num_heads, num_kv_heads, head_dim, is_gated, 0)
    require(widths in (form.widths, [sum(form.widths)]))
    drawn = [norm for _, norm in probe.norms]
    require([len(norm.weight) for norm in drawn] in ([], [head_dim] * 2, form.widths[:2]))
    heads = form.heads(projected, drawn)
    found = [each[0].transpose(0, 1) for each in (call.q, call.k, call.v)]
    try:
        require_close(found[1], _turn(heads, [])[1])
        angles = []  # some models give angles to layers that have no use for them
    except UnknownFormError:
        require(angles and 2 * angles[0].shape[1] <= head_dim)
        form = form._replace(num_angles=angles[0].shape[1])
    for theirs, ours in zip(found, (*_turn(heads, angles), heads.v), strict=True):
        require_close(theirs, ours)
    require_close(last.input, _finish(attended, heads))

    qkv = Projections([use.module for use in first])
    fused_norms = [norms[each] for each, _ in probe.norms]
    return FusedAttention(names, form, qkv, fused_norms, call.options, last.module)


def _turn(heads: _Heads, angles: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    def turn(x: Tensor, norm: Norm | None) -> Tensor:
        if angles:
            return ops.rotate(x, norm, *angles)
        return x if norm is None else ops.rms_norm(x, norm)

    return turn(heads.q, heads.norms[0]), turn(heads.k, heads.norms[1])


def _finish(attended: Tensor, heads: _Heads) -> Tensor:
    if heads.gate is not None:
        attended = ops.apply_gate(heads.gate, attended, "sigmoid")
    return attended.flatten(1)[None]


def _tables(given: dict[str, Any], form: _Form) -> Sequence[Tensor]:
    return given[ANGLES] if form.num_angles else ()


def _angles(this: passes.EnginePass, table: Tensor, form: _Form) -> Tensor:
    """The model's cosines or sines as `Rope` takes them, converted once for all layers."""
    key = id(table), form.num_angles
    if key not in this.derived:  # the table is kept too, so that no other gets its id
        this.derived[key] = table[0, :, : form.num_angles].float().contiguous(), table
    return this.derived[key][0]


def _draw_angles(probe: Probe, tables: Any, hidden: Tensor) -> tuple[list[Tensor], Any]:
    """Random cosines and sines, and the same in the model's layout, which most repeat."""
    require(isinstance(tables, tuple) and len(list(tensors_in(tables))) == len(tables) == 2)
    shape = tables[0].shape
    require(tables[1].shape == shape and shape[:-1] == hidden.shape[:-1] and shape[-1] > 1)
    repeats = 2 if all(torch.equal(*table.chunk(2, dim=2)) for table in tables) else 1
    angles = [probe.random(shape[1], shape[2] // repeats) for _ in tables]
    return angles, tuple(probe.know(each.repeat(1, 1, repeats)) for each in angles)


class _Watcher:
    """A pass whose attention gives random numbers."""

    is_decode = False

    def __init__(self, probe: Probe) -> None:
        self.calls: list[tuple[passes.AttentionCall, Tensor]] = []
        self.positions = torch.zeros(0)  # which the probe does not know
        self._probe = probe

    def attention(self, call: passes.AttentionCall) -> Tensor:
        _, num_heads, num_tokens, _ = call.q.shape
        self.calls.append((call, self._probe.random(num_tokens, num_heads, call.v.shape[-1])))
        return self.calls[-1][1]

    def state(self, spec: Any) -> passes.States:
        raise UnknownFormError

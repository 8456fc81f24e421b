"""Steps over a few short sequences, with textbook attention in place of the engine's."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.checks import is_integer
from pagedkv.engine.layers import Rope, rope_and_write_kv
from pagedkv.engine.model.protocols import Model
from pagedkv.engine.model.specs import KVSpec, StateSpec, read_layer_specs
from pagedkv.errors import InvalidArgumentError

NUM_SEQUENCES = 3
OPTIONS = {"rope", "scale", "window", "soft_cap", "sinks", "alibi_slopes"}


class Piece(NamedTuple):
    """The next tokens of a sequence."""

    sequence: int
    start: int
    token_ids: list[int]


def state_tensors(spec: StateSpec, num_slots: int, device: torch.device) -> tuple[Tensor, ...]:
    pairs = zip(spec.shapes, spec.dtypes, strict=True)
    return tuple(torch.zeros(num_slots, *shape, dtype=kind, device=device) for shape, kind in pairs)


class DenseRunner:
    """Runs a model's steps, and is their `Attend`. `jitter` is a relative error that it adds."""

    is_decode = False

    def __init__(self, model: Model, device: torch.device, *, jitter: float = 0.0) -> None:
        self._model, self._device, self._jitter = model, device, jitter
        self._specs = read_layer_specs(model)
        self._kv: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # by layer and sequence
        self._states: dict[int, tuple[Tensor, ...]] = {}
        self._pieces: Sequence[Piece] = ()
        self._starts = [0]
        self._called: set[int] = set()

    def step(self, pieces: Sequence[Piece], *, padding: int = 0) -> list[Tensor]:
        """The logits of each piece, in float32 on the CPU."""
        self._pieces, self._called = pieces, set()
        lengths = [len(piece.token_ids) for piece in pieces]
        self._starts = [0, *itertools.accumulate(lengths)]
        pairs = [pair for piece in pieces for pair in enumerate(piece.token_ids, piece.start)]
        columns = zip(*pairs, *[(0, 0)] * padding, strict=True)
        positions, token_ids = (torch.tensor(column, device=self._device) for column in columns)
        self.slots = torch.tensor([0] * len(pairs) + [-1] * padding, device=self._device)
        hidden = self._model.forward(token_ids, positions, self)
        if not isinstance(hidden, Tensor) or hidden.shape[:1] != token_ids.shape:
            raise InvalidArgumentError("model.forward must return a tensor [tokens, hidden]")
        for layer, spec in enumerate(self._specs):
            if layer not in self._called:
                call = "attend" if isinstance(spec, KVSpec) else "attend.state"
                raise InvalidArgumentError(
                    f"layer {layer} never calls {call}. Count only the layers that do, in "
                    "num_layers or layer_specs, and let no other layer mix tokens"
                )
        logits = self._model.compute_logits(hidden[: len(pairs)])
        if not isinstance(logits, Tensor) or logits.shape[:-1] != (len(pairs),):
            raise InvalidArgumentError("model.compute_logits must return a tensor [rows, vocab]")
        return list(logits.float().cpu().split_with_sizes(lengths))

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, **options: Any
    ) -> Tensor:
        spec = self._enter(layer, KVSpec)
        if unknown := options.keys() - OPTIONS:
            raise InvalidArgumentError(f"the attend option {min(unknown)!r} is not supported")
        rope = options.pop("rope", None)
        if spec.shares is None:
            k, v = _checked(layer, spec, q, k, v)
            if rope is not None:
                q, k = _rotate(q, k, v, rope)
        elif spec.shares not in self._called:
            raise InvalidArgumentError(f"layer {layer} runs before layer {spec.shares}, its source")

        out = q.new_zeros(*q.shape[:2], spec.value_dim)
        for piece, span in zip(self._pieces, itertools.pairwise(self._starts), strict=True):
            rows = slice(*span)
            if k is not None and v is not None:
                self._write(layer, piece, k[rows], v[rows])
            kv = self._kv[layer if spec.shares is None else spec.shares, piece.sequence]
            out[rows] = _attention(q[rows], *kv, piece.start, spec.chunk, **options)
        if self._jitter:
            signs = torch.arange(out.numel(), device=out.device).view(out.shape) % 3 - 1
            out = (out.float() * (1 + self._jitter * signs)).to(out.dtype)
        return out

    def state(self, layer: int) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """As in the engine, the last entry is padding."""
        spec = self._enter(layer, StateSpec)
        if layer not in self._states:
            self._states[layer] = state_tensors(spec, NUM_SEQUENCES + 1, self._device)
        slots = [*(piece.sequence for piece in self._pieces), NUM_SEQUENCES]
        starts = [*self._starts, self._starts[-1]]
        return (
            self._states[layer],
            torch.tensor(slots, device=self._device),
            torch.tensor(starts, dtype=torch.int32, device=self._device),
        )

    def _enter(self, layer: int, kind: type) -> Any:
        is_known = is_integer(layer) and 0 <= layer < len(self._specs)
        if not is_known or not isinstance(self._specs[layer], kind):
            what = "attention" if kind is KVSpec else "StateSpec"
            raise InvalidArgumentError(f"layer {layer!r} is not one of the model's {what} layers")
        self._called.add(layer)
        return self._specs[layer]

    def _write(self, layer: int, piece: Piece, k: Tensor, v: Tensor) -> None:
        """By position, as in the engine: a layer's second call overwrites its first."""
        old_k, old_v = self._kv.get((layer, piece.sequence), (k, v))
        kept = slice(piece.start)
        self._kv[layer, piece.sequence] = torch.cat([old_k[kept], k]), torch.cat([old_v[kept], v])


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    start: int,
    chunk: int | None,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k)
    scores *= q.shape[2] ** -0.5 if scale is None else scale
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    keys = torch.arange(len(k), device=q.device)
    queries = keys[start : start + len(q), None]
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * (queries - keys)
    hidden = (keys > queries) | (queries - keys >= (window or len(k)))
    if chunk is not None:
        hidden |= keys // chunk != queries // chunk
    scores.masked_fill_(hidden, -torch.inf)
    total = scores.logsumexp(2, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), v)


def _checked(layer: int, spec: KVSpec, q: Tensor, k: Any, v: Any) -> tuple[Tensor, Tensor]:
    for name, given, sizes in zip("kv", (k, v), spec.stored, strict=False):
        if not isinstance(given, Tensor) or given.shape != (len(q), *sizes):
            found = list(given.shape) if isinstance(given, Tensor) else given
            raise InvalidArgumentError(
                f"{name} of layer {layer} must have shape {[len(q), *sizes]}, not {found}"
            )
    if q.ndim != 3 or q.shape[2] != spec.head_dim or q.shape[1] % spec.num_kv_heads:
        expected = [len(q), spec.num_heads, spec.head_dim]
        raise InvalidArgumentError(
            f"q of layer {layer} must have shape {expected}, not {list(q.shape)}"
        )
    return k, k[..., : spec.value_dim] if spec.latent else v


def _rotate(q: Tensor, k: Tensor, v: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
    keys, values = k.new_empty(1, *k.shape), v.new_empty(1, *v.shape)
    slots = torch.arange(len(q), device=q.device)
    return rope_and_write_kv(q, k, v, keys, values, slots, rope), keys[0]

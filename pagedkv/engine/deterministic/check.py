"""At start-up, see that a token has the same bits in steps of every size, and in every phase."""

from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor

from pagedkv.attention import paged_decode, paged_prefill
from pagedkv.engine.logprobs import PROMPT_CHUNK_TOKENS
from pagedkv.engine.model import Model
from pagedkv.engine.model.specs import KVSpec, read_layer_specs
from pagedkv.errors import InvalidArgumentError

NUM_DISTINCT = 7  # tokens, which repeat; a prime, so that each comes to every place in a tile
NUM_QUERIES, NUM_KEYS = 70, 300  # more queries than a short row has, across a tile's edge
TOLERANCE = 0.05  # of an output vector, relative to its length


class _OwnTokenOnly:
    """An `Attend` whose output for a token depends on all of its inputs, and on no other's."""

    def __init__(self, model: Model, num_tokens: int) -> None:
        self.is_decode = num_tokens == 1
        self._specs: Any = read_layer_specs(model)

    def __call__(self, layer: int, q: Tensor, *kv: Tensor | None, **_options: Any) -> Tensor:
        spec = self._specs[layer]
        inputs = [each for each in (q, *kv) if each is not None]
        heads = (each.repeat_interleave(spec.num_heads // each.shape[1], 1) for each in inputs)
        columns = torch.arange(spec.value_dim, device=q.device)
        parts = (each[..., columns % each.shape[2]] / 4 for each in heads)
        return sum(parts, q.new_zeros(())).contiguous()


@torch.inference_mode()
def check_sizes(model: Model, device: torch.device, sizes: Collection[int]) -> None:
    """A difference anywhere grows from layer to layer, so the last one shows it."""

    def run(num_tokens: int) -> tuple[Tensor, Tensor]:
        index = torch.arange(num_tokens, device=device) % NUM_DISTINCT
        token_ids, positions = (1 + 37 * index) % model.vocab_size, index % model.max_model_len
        attend: Any = _OwnTokenOnly(model, num_tokens)
        hidden = model.forward(token_ids, positions, attend)
        return hidden, model.compute_logits(hidden[:PROMPT_CHUNK_TOKENS])

    expected = run(NUM_DISTINCT)
    for size in sorted(sizes):
        for name, found, wanted in zip(("states", "logits"), run(size), expected, strict=True):
            wanted = wanted[torch.arange(len(found), device=device) % NUM_DISTINCT]
            if not torch.allclose(found, wanted, rtol=0, atol=0, equal_nan=True):
                refuse(
                    f"on {device}, the model gives a token other {name} in a step of {size} "
                    f"tokens than in one of {NUM_DISTINCT}"
                )


@torch.inference_mode()
def check_attention(spec: KVSpec, like: Tensor, kv_dtype: torch.dtype, block_size: int) -> None:
    """A GPU's kernels for decode and for prefill are compiled apart. `like` is as the queries."""
    generator = torch.Generator(like.device).manual_seed(0)
    num_blocks = -(-NUM_KEYS // block_size)

    def random(*shape: int) -> Tensor:
        return like.new_empty(shape).normal_(generator=generator)

    def integers(*bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.int32, device=like.device)

    q = random(NUM_QUERIES, spec.num_heads, spec.head_dim)
    stored = [random(num_blocks, block_size, *head).to(kv_dtype) for head in spec.stored]
    caches = stored[0], stored[-1][..., : spec.value_dim]
    tables = integers(num_blocks).repeat(NUM_QUERIES, 1)
    ends = integers(NUM_KEYS - NUM_QUERIES + 1, NUM_KEYS + 1)
    prompt = q, *caches, tables[:1], ends[-1:], integers(2) * NUM_QUERIES
    options: dict[str, Any] = {"window": spec.window, "batch_invariant": True, "backend": "triton"}
    whole = paged_prefill(*prompt, **options)
    expected = paged_prefill(*prompt, window=spec.window, backend="torch").float()
    errors = (whole - expected).norm(dim=-1) / expected.norm(dim=-1)
    if not errors.max() <= TOLERANCE:
        refuse(f"its attention kernel is off by {errors.max():.2g} for {spec}")
    for rows in slice(None), slice(1):
        decoded = paged_decode(q[rows], *caches, tables[rows], ends[rows], **options)
        if not torch.equal(decoded, whole[rows]):
            refuse(f"attention gives other bits in decode than in prefill for {spec}")


def refuse(reason: str) -> NoReturn:
    raise InvalidArgumentError(f"deterministic=True is not possible: {reason}")

"""The seam between the engine and a model, whether the built-in decoder or a user's own."""

from typing import Any, Protocol

from torch import Tensor


class Attend(Protocol):
    """What the engine gives a model in place of attention and a cache."""

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Write `k` and `v` to the cache of `layer`, then attend causally over it.

        `q` and the result are [tokens, num_heads, head_dim]; `k` and `v` are [tokens,
        num_kv_heads, head_dim]. The options are `scale`, `window` and `soft_cap`, as in
        `paged_prefill`, and `rope`: a `Rope` that is applied to `q` and `k` first.
        """
        ...


class Model(Protocol):
    """A decoder whose tokens meet only inside `attend`.

    The tokens of all sequences in a step come as one flat batch, which may end in padding. On a
    GPU both methods are captured in CUDA graphs, so they must not sync with the host.
    """

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_model_len: int

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Turn `token_ids` and `positions`, both [tokens], into states [tokens, hidden]."""
        ...

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Turn some rows of `forward`'s result into logits [rows, vocab_size]."""
        ...

"""The seam between the engine and a model, whether the built-in decoder or a user's own."""

from typing import Any, Protocol

from torch import Tensor


class Attend(Protocol):
    """What the engine gives a model in place of attention and a cache."""

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, **options: Any
    ) -> Tensor:
        """Write `k` and `v` to the cache of `layer`, then attend causally over it.

        `q` is [tokens, num_heads, head_dim], `k` and `v` are [tokens, num_kv_heads, their size],
        and the result is [tokens, num_heads, v_head_dim]. A latent layer gives no `v`, and one that
        shares another's gives neither. The options are `scale`, `window`, `soft_cap`, `sinks` and
        `alibi_slopes`, as in `paged_prefill`, and `rope`: a `Rope` that is applied to `q` and `k`
        first.
        """
        ...

    @property
    def is_decode(self) -> bool:
        """Whether token i is the only token of entry i, or both are padding."""
        ...

    def state(self, layer: int) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """`states`, `indices` and `query_starts` for a layer with a `StateSpec`.

        `states` has a contiguous tensor [slots, *shape] for each shape. `states[k][indices[i]]` is
        the state of entry i, zeroed or restored before the step, and the layer updates it in place
        over the tokens `query_starts[i]:query_starts[i + 1]`. `indices` is int64 and `query_starts`
        int32. Padding entries have no tokens, and all point at one slot that no sequence has.
        """
        ...


class Model(Protocol):
    """A decoder whose tokens meet only inside `attend`, or through `attend.state`.

    It may have `layer_specs`, a `KVSpec` or `StateSpec` for each `layer` that it names to `attend`.
    Without them it has `num_layers` layers of full attention, of the sizes below.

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

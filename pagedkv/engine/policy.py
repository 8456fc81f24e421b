"""How an engine attends: its back end, its plans, and when it reads fewer bytes."""

from typing import Any

import torch

from pagedkv.attention import DecodePlan, backends
from pagedkv.attention.tiles import prefixes as tiles
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import BackendError
from pagedkv.scheduler import Step


class AttentionPolicy:
    """All about attention that lasts from step to step."""

    def __init__(self, loaded: LoadedModel, limits: Limits, options: EngineOptions) -> None:
        model = loaded.model
        self.backend = _resolve_backend(options, loaded.device)
        self.kv_dtype = options.kv_dtype(loaded.dtype)
        self.sampled = options.sampled_attention

        token_bytes = 2 * model.num_kv_heads * model.head_dim * self.kv_dtype.itemsize
        # With fewer, a sharing plan would search, launch its extra kernels, and share nothing.
        self._min_shared_blocks = max(1, tiles.MIN_GAIN_BYTES // (limits.block_size * token_bytes))
        most_shared_blocks = (limits.max_num_seqs - 1) * limits.max_blocks_per_seq
        self.may_share = (
            options.share_prefixes
            and self.backend == "triton"
            and most_shared_blocks >= self._min_shared_blocks
        )
        self._plans: dict[tuple[int | None, bool], DecodePlan] = {}
        self._plan_settings: dict[str, Any] = {
            "max_batch_size": limits.max_num_seqs,
            "max_seq_len": limits.max_model_len,
            "num_heads": model.num_heads,
            "num_kv_heads": model.num_kv_heads,
            "head_dim": model.head_dim,
            "block_size": limits.block_size,
            "dtype": loaded.dtype,
            "kv_dtype": self.kv_dtype,
            "device": loaded.device,
        }

    def shares(self, step: Step) -> bool:
        """Whether the plan should look for common prefixes. A wrong guess costs only time."""
        is_worth_it = step.num_decodes > 1 and step.num_shared_blocks >= self._min_shared_blocks
        return self.may_share and is_worth_it

    def plan(self, window: int | None, *, share_prefixes: bool) -> DecodePlan | None:
        """Made when first asked for, since only the model knows its windows."""
        if self.backend != "triton":
            return None
        if (window, share_prefixes) not in self._plans:
            self._plans[window, share_prefixes] = DecodePlan(
                **self._plan_settings, window=window, share_prefixes=share_prefixes
            )
        return self._plans[window, share_prefixes]


def _resolve_backend(options: EngineOptions, device: torch.device) -> str:
    try:
        backend = backends.resolve(options.attention_backend, device)
    except BackendError as error:
        raise BackendError(f"attention_backend: {error}") from None
    if options.sampled_attention is not None and backend not in ("triton", "torch"):
        raise BackendError(
            f"sampled_attention needs attention_backend 'triton' or 'torch', not {backend!r}"
        )
    return backend

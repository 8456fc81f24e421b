"""A decode schedule that is made once a step and serves every layer."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pagedkv.attention import backends, checks, dispatch
from pagedkv.attention.backends import triton_planning
from pagedkv.attention.call import Call, Workspace
from pagedkv.attention.tiles.rules import HeadShape
from pagedkv.errors import InvalidArgumentError
from pagedkv.gpu.prepared import BufferOwner

MAX_BATCH_SIZE = 2**20


class DecodePlan(BufferOwner):
    """The split schedule of a batch, and the workspace of the calls that use it.

    Call `update` whenever the lengths change, then pass the plan to each layer's `paged_decode`.
    Nothing is allocated after construction, so captured graphs stay valid. A plan serves one
    stream at a time.

    With `share_prefixes`, rows whose tables begin with the same blocks read those blocks together.
    The schedule then depends on the tables too, so each call must have the ones last given to
    `update`.
    """

    def __init__(
        self,
        *,
        max_batch_size: int,
        max_seq_len: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device | str,
        v_head_dim: int | None = None,
        kv_dtype: torch.dtype | None = None,
        window: int | None = None,
        share_prefixes: bool = False,
    ) -> None:
        if not isinstance(share_prefixes, bool):
            raise InvalidArgumentError(f"share_prefixes must be a bool, not {share_prefixes!r}")
        self.share_prefixes = share_prefixes
        self.max_batch_size = checks.integer("max_batch_size", max_batch_size, high=MAX_BATCH_SIZE)
        self.max_seq_len = checks.integer("max_seq_len", max_seq_len)
        self.block_size = checks.integer("block_size", block_size)
        self.window = checks.optional_integer("window", window)
        self.device = _resolve_device(device)
        self._shape = _head_shape(num_heads, num_kv_heads, head_dim, v_head_dim, dtype, kv_dtype)
        self._batch_size: int | None = None
        self._identity = object()  # outlives the plan in a prepared call, which its id would not
        self._planner: triton_planning.Planner | None = None
        self._workspace: Workspace | None = None
        self._seq_lens: Tensor | None = None  # where there is no schedule to read them from
        if backends.runs_on("triton", self.device):
            self._planner = triton_planning.Planner(
                self._shape,
                self.device,
                max_batch_size=self.max_batch_size,
                max_seq_len=self.max_seq_len,
                block_size=self.block_size,
                window=self.window,
                share_prefixes=share_prefixes,
            )

    def update(self, block_tables: Tensor | None, seq_lens: Tensor) -> None:
        """Schedule a batch: on the device, in place, and with no sync, so it can be captured."""
        checks.rows(block_tables, seq_lens, self.device)
        if seq_lens.shape[0] > self.max_batch_size:
            raise InvalidArgumentError(
                f"seq_lens has {seq_lens.shape[0]} rows, but the plan's max_batch_size is "
                f"{self.max_batch_size}"
            )
        self._batch_size, traced = seq_lens.shape[0], dispatch.is_traced(seq_lens)
        if self._planner is None:
            self._seq_lens = None if traced else seq_lens.clone()
            return
        if block_tables is not None and self.share_prefixes:
            block_tables = checks.unit_stride(block_tables)
        seq_lens = checks.unit_stride(seq_lens)
        self._workspace = self._planner.update(block_tables, seq_lens, traced=traced)

    @property
    def _state(self) -> Hashable:
        return self._identity, self._batch_size, self._cascades

    @property
    def _buffers(self) -> list[Tensor]:
        return [] if self._workspace is None else self._workspace.buffers

    @property
    def _cascades(self) -> bool:
        """Whether the last update looked for shared prefixes."""
        return self._workspace is not None and self._workspace.cascades is not None

    def _scheduled_lengths(self) -> dict[int, int]:
        """Each row's length at the last update. This syncs."""
        if self._workspace is None:
            return {} if self._seq_lens is None else dict(enumerate(self._seq_lens.tolist()))
        return triton_planning.scheduled_lengths(self._workspace)

    def _workspace_for(self, call: Call) -> Workspace | None:
        """The workspace, if `call` is one that the plan was made and updated for."""
        if self._batch_size is None:
            raise InvalidArgumentError("plan has no schedule yet: call plan.update() first")
        batch_size, num_heads, head_dim = call.q.shape
        _, block_size, num_kv_heads, v_head_dim = call.v_cache.shape
        if call.block_tables is None:
            block_size = self.block_size
        given = (
            num_heads, num_kv_heads, head_dim, v_head_dim, call.q.dtype, call.k_cache.dtype,
            block_size, call.window, call.q.device, batch_size,
        )  # fmt: skip
        planned = (*self._shape[:6], self.block_size, self.window, self.device, self._batch_size)
        if given != planned:
            names = (*HeadShape._fields[:6], "block_size", "window", "device", "batch size")
            name, ours, theirs = next(
                facts for facts in zip(names, planned, given, strict=True) if facts[1] != facts[2]
            )
            raise InvalidArgumentError(f"plan is for {name} {ours}, but the call has {theirs}")
        if call.block_tables is None and self._cascades:
            raise InvalidArgumentError("plan was updated with block_tables, but the call has none")
        return self._workspace


def _head_shape(
    num_heads: Any, num_kv_heads: Any, head_dim: Any, v_head_dim: Any, dtype: Any, kv_dtype: Any
) -> HeadShape:
    num_heads = checks.integer("num_heads", num_heads, high=2**16)
    num_kv_heads = checks.integer("num_kv_heads", num_kv_heads, high=num_heads)
    head_dim = checks.integer("head_dim", head_dim, high=2**16)
    v_head_dim = checks.optional_integer("v_head_dim", v_head_dim, high=2**16) or head_dim
    if num_heads % num_kv_heads:
        raise InvalidArgumentError("num_heads must be a multiple of num_kv_heads")
    if dtype not in checks.FLOAT_TYPES:
        raise InvalidArgumentError(f"dtype must be one of {checks.FLOAT_TYPES}, not {dtype!r}")
    if kv_dtype not in (None, dtype, checks.FP8):
        raise InvalidArgumentError(f"kv_dtype must be {dtype} or {checks.FP8}, not {kv_dtype!r}")
    # A plan never sees the caches. The guess only steers the number of workers, and estimates.
    is_mla = num_kv_heads == 1 and v_head_dim < head_dim
    return HeadShape(
        num_heads, num_kv_heads, head_dim, v_head_dim, dtype, kv_dtype or dtype, is_mla
    )


def _resolve_device(device: Any) -> torch.device:
    """The device as its tensors report it, so that "cuda" becomes "cuda:0"."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"device {device!r} cannot be used: {error}") from None

"""The three packagings of FlashAttention, each behind the same two methods."""

import abc
import importlib.metadata
import sys
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pagedkv.attention.backends import adapting
from pagedkv.errors import BackendError

FA2_PAGE_SIZE = 256
FA2_MAX_SPLITS = 128


class Keys(NamedTuple):
    """The keys of a batch. The integers are int32."""

    k: Tensor
    v: Tensor
    seq_lens: Tensor
    block_tables: Tensor | None

    @property
    def tables(self) -> Tensor:
        return adapting.tables_or_rows(self.block_tables, self.seq_lens)


class Variant(abc.ABC):
    """`options` are softmax_scale, causal, window_size and softcap, which all three share."""

    title: ClassVar[str]
    module: ClassVar[str]
    distribution: ClassVar[str]
    tested_series: ClassVar[str]
    needs_hopper: ClassVar[bool] = True

    def __init__(self) -> None:
        self.library = adapting.import_library(self.module, "flash_attn_varlen_func")

    @property
    def version(self) -> str:
        if version := getattr(sys.modules.get(self.distribution), "__version__", None):
            return version
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return "unknown"

    @abc.abstractmethod
    def even(self, q: Tensor, keys: Keys, num_splits: int, **options: Any) -> tuple[Tensor, Tensor]:
        """For `q` [batch, queries, heads, dim]; the log-sum-exp is [batch, heads, queries]."""

    @abc.abstractmethod
    def ragged(
        self, q: Tensor, keys: Keys, starts: Tensor, longest: int, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """For `q` [tokens, heads, dim]; the log-sum-exp is [heads, tokens]."""


class FlashAttention2(Variant):
    title = "FlashAttention-2"
    module = distribution = "flash_attn"
    tested_series = "2.8"
    needs_hopper = False

    def even(self, q: Tensor, keys: Keys, num_splits: int, **options: Any) -> tuple[Tensor, Tensor]:
        if keys.block_tables is not None:
            self._require_large_pages(keys)
        if num_splits > FA2_MAX_SPLITS:
            adapting.refuse("flash_attn", f"takes num_splits up to {FA2_MAX_SPLITS}")
        return self.library.flash_attn_with_kvcache(
            q, keys.k, keys.v, cache_seqlens=keys.seq_lens, block_table=keys.block_tables,
            num_splits=num_splits, return_softmax_lse=True, **options,
        )  # fmt: skip

    def ragged(
        self, q: Tensor, keys: Keys, starts: Tensor, longest: int, **options: Any
    ) -> tuple[Tensor, Tensor]:
        self._require_large_pages(keys)
        # It writes the log-sum-exp of a row without keys to the wrong place. So such a row attends
        # to block 0, and its result is replaced.
        is_empty, capacity = keys.seq_lens == 0, keys.tables.shape[1] * keys.k.shape[1]
        seq_lens = torch.where(is_empty, starts.diff().clamp(max=capacity), keys.seq_lens)
        key_starts = F.pad(seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        out, lse = self.library.flash_attn_varlen_func(
            q, keys.k, keys.v, starts, key_starts, longest, capacity, return_attn_probs=True,
            block_table=keys.tables.masked_fill(is_empty[:, None], 0), **options,
        )[:2]  # fmt: skip
        rows = torch.searchsorted(starts[1:], torch.arange(len(q), device=q.device), right=True)
        is_blind = F.pad(is_empty, (0, 1))[rows]
        return out.masked_fill_(is_blind[:, None, None], 0), lse.masked_fill_(is_blind, torch.inf)

    def _require_large_pages(self, keys: Keys) -> None:
        if keys.k.shape[1] % FA2_PAGE_SIZE:
            raise BackendError(
                f"backend 'flash_attn' is {self.title} here, which needs a block_size that is a "
                f"multiple of {FA2_PAGE_SIZE}, not {keys.k.shape[1]}; change it, or use 'triton'"
            )


class FlashAttention3(Variant):
    title = "FlashAttention-3"
    module = "flash_attn_interface"
    distribution = "flash_attn_3"
    tested_series = "3.0"

    def even(self, q: Tensor, keys: Keys, num_splits: int, **options: Any) -> tuple[Tensor, Tensor]:
        if keys.block_tables is None:  # it wants no more rows of cache than of queries
            keys = keys._replace(k=keys.k[: len(q)], v=keys.v[: len(q)])
        return self._attend(q, keys, page_table=keys.block_tables, num_splits=num_splits, **options)

    def ragged(
        self, q: Tensor, keys: Keys, starts: Tensor, longest: int, **options: Any
    ) -> tuple[Tensor, Tensor]:
        return self._attend(
            q, keys, page_table=keys.tables, cu_seqlens_q=starts, max_seqlen_q=longest, **options
        )

    def _attend(self, q: Tensor, keys: Keys, **options: Any) -> tuple[Tensor, Tensor]:
        return self.library.flash_attn_with_kvcache(
            q, keys.k, keys.v, cache_seqlens=keys.seq_lens, return_softmax_lse=True, **options
        )[:2]


class VllmFlashAttention3(Variant):
    title = "FlashAttention-3 from vLLM"
    module = "vllm.vllm_flash_attn"
    distribution = "vllm"
    tested_series = "0.22"

    def __init__(self) -> None:
        super().__init__()
        if not getattr(self.library, "FA3_AVAILABLE", True):
            raise ImportError(f"{self.module} was built without FlashAttention-3")

    def even(self, q: Tensor, keys: Keys, num_splits: int, **options: Any) -> tuple[Tensor, Tensor]:
        sizes = batch_size, length = q.shape[:2]
        starts = torch.arange(
            0, batch_size * length + 1, length, dtype=torch.int32, device=q.device
        )
        out, lse = self.ragged(
            q.flatten(0, 1), keys, starts, length, num_splits=num_splits, **options
        )
        return out.unflatten(0, sizes), lse.unflatten(1, sizes).transpose(0, 1)

    def ragged(
        self, q: Tensor, keys: Keys, starts: Tensor, longest: int, **options: Any
    ) -> tuple[Tensor, Tensor]:
        tables = keys.tables
        return self.library.flash_attn_varlen_func(
            q, keys.k, keys.v, max_seqlen_q=longest, cu_seqlens_q=starts,
            max_seqlen_k=tables.shape[1] * keys.k.shape[1], seqused_k=keys.seq_lens,
            block_table=tables, return_softmax_lse=True, fa_version=3, **options,
        )  # fmt: skip


PREFERRED_FIRST = (FlashAttention3, VllmFlashAttention3, FlashAttention2)

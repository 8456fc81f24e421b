"""`ShardedDecoder`: attend to this rank's keys, then merge with the other ranks' results."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from pagedkv.attention import checks, dispatch, making
from pagedkv.attention.call import Call, Scale, Splitting
from pagedkv.attention.making import Keys, Scoring
from pagedkv.attention.plan import MAX_BATCH_SIZE, DecodePlan
from pagedkv.attention.sharded import peers
from pagedkv.attention.sharded.collective import CollectiveExchange
from pagedkv.attention.sharded.part import Part, empty_part
from pagedkv.errors import InvalidArgumentError, RankLostError

MIN_TIMEOUT, MAX_TIMEOUT = 0.001, 86_400  # seconds; torch takes 0 ms to mean no limit
MAX_ELEMENTS = 2**28  # of a result, so that int32 can index it with padded heads


class Exchange(Protocol):
    """A way to merge all ranks' parts. Either method may raise `RankLostError`."""

    def merge(self, part: Part, out: Tensor, lse: Tensor | None, backend: str | None) -> None: ...
    def check(self) -> None: ...


class ShardedDecoder:
    """Decode attention over sequences whose keys are spread over the ranks of `group`.

    Every rank makes the same calls in the same order, with the same queries and its own part of
    each sequence, and gets the result over all keys. `fused=True` exchanges through the current
    GPU's peer memory in place of a collective; all ranks must then construct it together.
    `timeout` is how many seconds a rank waits for the others. A decoder serves one stream at a
    time.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        *,
        max_batch_size: int,
        num_heads: int,
        v_head_dim: int,
        fused: bool = False,
        timeout: float = 30.0,
    ) -> None:
        self.max_batch_size = checks.integer("max_batch_size", max_batch_size, high=MAX_BATCH_SIZE)
        self.num_heads = checks.integer("num_heads", num_heads, high=2**16)
        self.v_head_dim = checks.integer("v_head_dim", v_head_dim, high=2**10)
        num_elements = self.max_batch_size * self.num_heads * self.v_head_dim
        checks.integer("max_batch_size * num_heads * v_head_dim", num_elements, high=MAX_ELEMENTS)
        timeout = checks.number("timeout", timeout, positive=True)
        if not MIN_TIMEOUT <= timeout <= MAX_TIMEOUT:
            raise InvalidArgumentError(
                f"timeout must be from {MIN_TIMEOUT} to {MAX_TIMEOUT:,} seconds, not {timeout}"
            )
        group = _resolve_group(group)
        self._has_peers = group.size() > 1
        self._failure: str | None = None
        self._device = peers.fused_device() if fused else None
        self._exchange: Exchange
        if self._device is None:
            self._exchange = CollectiveExchange(group, timeout)
        else:
            self._exchange = self._connect(group, self._device, timeout)

    def __call__(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_tables: Tensor | None,
        seq_lens: Tensor,
        *,
        scale: float | None = None,
        window: None = None,
        soft_cap: float | None = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        return_lse: bool = False,
        out: Tensor | None = None,
        backend: str | None = None,
        validate: bool = False,
        num_splits: int | None = None,
        plan: DecodePlan | None = None,
        batch_invariant: bool = False,
        max_seq_len: int | None = None,
    ) -> making.Result:
        """As `paged_decode`, but the caches, the tables and `seq_lens` are this rank's alone."""
        self._check_common(q, window)
        with self._in_step():
            keys = Keys(k_cache, v_cache, block_tables, seq_lens)
            scoring = Scoring(scale, None, soft_cap, k_scale, v_scale)
            whole = making.decode_call(q, keys, scoring, out, return_lse)
            self._check_own(whole)
            asked = Splitting(num_splits, batch_invariant, max_seq_len)
            splitting = making.splitting(whole, asked, plan, validate)
            part = empty_part(whole.out.shape, q.device)
            local = whole._replace(out=part.out, lse=part.lse)
            dispatch.attend(local, backend, validate=validate, splitting=splitting)
            if len(q):
                self._exchange.merge(part, whole.out, whole.lse, backend)
        return making.result(whole.out, whole.lse)

    def check(self) -> None:
        """Wait for the calls on the current stream. Raise `RankLostError` if any lacked a rank."""
        with self._in_step():
            self._exchange.check()

    def _connect(
        self, group: "dist.ProcessGroup", device: torch.device, timeout: float
    ) -> Exchange:
        from pagedkv.attention.sharded import fused  # needs Triton

        names = ("max_batch_size", "num_heads", "v_head_dim")
        sizes = {name: getattr(self, name) for name in names}
        peers.require_agreement(group, sizes)
        shape = fused.shape_for(group.size(), **sizes)
        inboxes = peers.share_zeros(group, fused.inbox_size(shape), device)
        return fused.FusedExchange(shape, inboxes, group.rank(), timeout)

    def _check_common(self, q: Tensor, window: object) -> None:
        """These arguments are the same on every rank, so all refuse together and stay in step."""
        if window is not None:
            raise InvalidArgumentError("window is not supported: a shard has no key positions")
        checks.tensor("q", q, ("batch", "num_heads", "head_dim"), checks.FLOAT_TYPES)
        if len(q) > self.max_batch_size:
            raise InvalidArgumentError(
                f"q has {len(q)} rows, but the decoder's max_batch_size is {self.max_batch_size}"
            )
        if q.shape[1] != self.num_heads:
            raise InvalidArgumentError(
                f"q has {q.shape[1]} heads, but the decoder's num_heads is {self.num_heads}"
            )

    def _check_own(self, call: Call) -> None:
        if (v_head_dim := call.out.shape[2]) != self.v_head_dim:
            raise InvalidArgumentError(
                f"v_cache has head size {v_head_dim}, but the decoder's v_head_dim is "
                f"{self.v_head_dim}"
            )
        if self._device not in (None, call.q.device):
            raise InvalidArgumentError(f"q is on {call.q.device}, but must be on {self._device}")

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """Stop for good after an error that other ranks may not have had.

        They are then a call ahead, and would merge this rank's next part into the wrong result.
        """
        if self._failure is not None:
            raise RankLostError(self._failure)
        try:
            yield
        except RankLostError as error:
            self._failure = str(error)
            raise
        except BaseException as error:
            if self._has_peers:
                self._failure = f"this rank dropped out when an earlier call raised {error!r}"
            raise


def _resolve_group(group: object) -> "dist.ProcessGroup":
    if not (dist.is_available() and dist.is_initialized()):
        raise InvalidArgumentError("call torch.distributed.init_process_group() first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError(f"group must be a process group with this rank, not {group!r}")
    return group

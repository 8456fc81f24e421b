"""Attention by FlashInfer's paged tensor-core kernel. It plans on the host in every call."""

import contextlib
import functools
import math
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pagedkv.attention.backends import adapting
from pagedkv.attention.call import Call, Splitting, Write
from pagedkv.attention.validation import validate_call
from pagedkv.errors import BackendError

NAME = "flashinfer"
TESTED_SERIES = "0.6"
HEAD_DIMS = (64, 128, 256)
WORKSPACE_BYTES = 256 * 2**20

SUPPORTS = (
    "decode, prefill and fmha in float16 and bfloat16, with window and soft cap; heads of 64, 128 "
    "or 256, equal for K and V; syncs, so not in a CUDA graph"
)

_one_call_at_a_time = threading.Lock()  # a device has one plan and one workspace


def version() -> str | None:
    if why_unavailable(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        return None
    return _library().__version__


def why_unavailable(device: torch.device) -> str | None:
    if reason := adapting.why_no_card(device):
        return reason
    try:
        _library()
    except ImportError as error:
        return f"{error}; run `pip install 'pagedkv[flashinfer]'`, or use the default back end"
    return None


def decode(call: Call, splitting: Splitting) -> None:
    if splitting.batch_invariant or splitting.num_splits:
        adapting.refuse(NAME, "chooses its own splits, so takes no num_splits or batch_invariant")
    prefill(call)


@torch.no_grad()
def prefill(call: Call) -> None:
    _require_support(call)
    validate_call(call)
    q = call.q.flatten(0, -3)
    out, lse = q.new_zeros(q.shape), q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
    seq_lens, query_lens, tokens = _seeing_queries(call)
    if len(tokens):
        tokens = tokens.to(q.device)
        out[tokens], lse[tokens] = _run(call, q[tokens].contiguous(), seq_lens, query_lens)
    call.out.copy_(out.view(call.out.shape))
    if call.lse is not None:
        call.lse.copy_(lse.view(call.lse.shape) * math.log(2))  # FlashInfer's is in base 2


def write_kv(write: Write) -> None:
    adapting.refuse(NAME, "only attends, and has no write_kv")


def merge_states(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
    adapting.refuse(NAME, "only attends, and has no merge_states")


def _library() -> Any:
    return adapting.import_library("flashinfer", "BatchPrefillWithPagedKVCacheWrapper")


@functools.cache
def _wrapper(device: torch.device) -> Any:
    library = _library()
    adapting.warn_if_untested("FlashInfer", library.__version__, TESTED_SERIES)
    with torch.inference_mode(False):  # its buffers are written again, perhaps outside that mode
        workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        return library.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")


def _require_support(call: Call) -> None:
    adapting.require_plain(NAME, call)
    if call.q.shape[-1] not in HEAD_DIMS:
        adapting.refuse(NAME, f"takes the head sizes {HEAD_DIMS}, not {call.q.shape[-1]}")
    if not call.causal and (call.window, call.lookahead) != (None, None):
        adapting.refuse(NAME, "has no two-sided windows")
    if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise BackendError(f"backend {NAME!r} syncs, so it cannot be in a CUDA graph; use 'triton'")


def _seeing_queries(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """On the host: each row's keys, how many of its queries see any, and those queries' tokens.

    FlashInfer is given no others, since it has no defined result for them.
    """
    if call.seq_lens is None:
        seq_lens, per_row = (
            torch.full((call.batch_size,), call.capacity, device="cpu"),
            call.q.shape[1],
        )
    else:
        seq_lens, per_row = call.seq_lens.cpu().long(), 1
    if call.query_starts is None:
        starts = torch.arange(call.batch_size + 1, device="cpu") * per_row
    else:
        starts = call.query_starts.cpu().long()
    counts = starts.diff().minimum(seq_lens) if call.causal else starts.diff() * (seq_lens > 0)
    skipped = (starts[1:] - counts.cumsum(0)).repeat_interleave(counts)
    return seq_lens, counts, torch.arange(len(skipped), device="cpu") + skipped


def _run(call: Call, q: Tensor, seq_lens: Tensor, query_lens: Tensor) -> tuple[Tensor, Tensor]:
    _, block_size, num_kv_heads, head_dim = call.k_cache.shape
    active = query_lens > 0
    num_pages = -(-seq_lens // block_size) * active
    tables = adapting.tables_or_rows(call.block_tables, seq_lens).cpu()
    pages = tables[torch.arange(tables.shape[1], device="cpu") < num_pages[:, None]]
    in_last_page = (seq_lens[active] - 1) % block_size + 1
    on_device = torch.cuda.device(q.device) if q.is_cuda else contextlib.nullcontext()
    with _one_call_at_a_time, on_device:
        wrapper = _wrapper(q.device)
        try:
            wrapper.plan(
                _starts(query_lens[active]), _starts(num_pages[active]), pages.int(),
                in_last_page.int(), q.shape[1], num_kv_heads, head_dim, block_size,
                causal=call.causal, sm_scale=call.scale, window_left=(call.window or 0) - 1,
                logits_soft_cap=call.soft_cap, q_data_type=q.dtype,
            )  # fmt: skip
        except RuntimeError as error:  # it compiles here, and finds out if its workspace will do
            raise BackendError(
                f"backend {NAME!r} cannot plan this call, so use 'triton': {error}"
            ) from error
        result = wrapper.run(q, (call.k_cache, call.v_cache), return_lse=True)
        if q.is_cuda:  # the next plan overwrites the buffers that this one is read from
            torch.cuda.current_stream().synchronize()
    return result


def _starts(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0)).int()

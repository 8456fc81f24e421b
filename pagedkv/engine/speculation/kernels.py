"""The functions of `reference`, each as one Triton kernel with a program for each entry."""

import triton
import triton.language as tl
from torch import Tensor

from pagedkv.engine.inputs import ModelInputs
from pagedkv.engine.speculation import config, reference
from pagedkv.engine.speculation.protocols import DraftBatch
from pagedkv.engine.speculation.reference import Runs
from pagedkv.gpu import runtime
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

NO_DRAFT = tl.constexpr(reference.NO_DRAFT)
MAX_WIDTH = tl.constexpr(triton.next_power_of_2(config.MAX_DRAFTS + 1))
SEARCH_TILE = 2048


def look_up(batch: DraftBatch, min_match: int, max_match: int) -> Tensor:
    drafts = batch.rows.new_empty(len(batch.rows), batch.num_drafts)
    runtime.launch(
        look_up_kernel, (len(drafts),), drafts.device,
        batch.token_ids, batch.token_ids.stride(0), batch.rows, batch.lengths,
        drafts, batch.num_drafts,
        MIN_MATCH=min_match, MAX_MATCH=max_match, TILE=SEARCH_TILE, num_warps=16,
    )  # fmt: skip
    return drafts


def place(batch: ModelInputs, drafts: Tensor, vocab_size: int, runs: Runs) -> None:
    runtime.launch(
        place_kernel, (len(drafts),), drafts.device,
        drafts.contiguous(), batch.query_starts, batch.sample_rows, batch.token_ids,
        runs.lines, runs.drafts, runs.rows, runs.counts, runs.lines.shape[1], vocab_size,
        num_warps=1,
    )  # fmt: skip


def accept(runs: Runs, offset: int, tokens: Tensor, batch: DraftBatch) -> None:
    runtime.launch(
        accept_kernel, (len(tokens),), tokens.device,
        tokens, runs.drafts, runs.rows, runs.tokens, runs.counts, runs.lines.shape[1], offset,
        batch.token_ids, batch.token_ids.stride(0), batch.lengths,
        PDL=runtime.hardware(tokens.device).has_pdl, num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["max_model_len", "num_drafts"])
def look_up_kernel(
    token_ids: tl.tensor,
    max_model_len: int,
    rows: tl.tensor,
    lengths: tl.tensor,
    drafts: tl.tensor,
    num_drafts: int,
    MIN_MATCH: tl.constexpr,
    MAX_MATCH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    entry = tl.program_id(0)
    tokens = token_ids + tl.load(rows + entry) * max_model_len
    length = tl.load(lengths + entry)

    best = tl.zeros((TILE,), tl.int64)  # a match's size, and in the low half the place after it
    first = 0
    while first < length:
        after = first + tl.arange(0, TILE)
        matches = after < length
        size = tl.zeros((TILE,), tl.int32)
        for back in tl.static_range(1, MAX_MATCH + 1):
            # No load waits for a comparison, so all are in flight together.
            wanted = tl.load(tokens + length - back, mask=length >= back, other=-1)
            found = tl.load(tokens + after - back, (after >= back) & (after < length), other=-2)
            matches = matches & (found == wanted)
            size += matches.to(tl.int32)
        best = tl.maximum(best, (size.to(tl.int64) << 32) + after)
        first += TILE

    longest = tl.max(best)
    is_found = (longest >> 32) >= MIN_MATCH
    start = longest.to(tl.int32)
    offsets = tl.arange(0, MAX_WIDTH)
    places = start + offsets % tl.maximum(length - start, 1)
    draft = tl.load(tokens + places, mask=is_found & (offsets < num_drafts), other=NO_DRAFT)
    tl.store(drafts + entry * num_drafts + offsets, draft, mask=offsets < num_drafts)


@triton.jit(do_not_specialize=["width", "vocab_size"])
def place_kernel(
    drafts: tl.tensor,
    query_starts: tl.tensor,
    sample_rows: tl.tensor,
    step_token_ids: tl.tensor,
    run_lines: tl.tensor,
    run_drafts: tl.tensor,
    run_rows: tl.tensor,
    run_counts: tl.tensor,
    width: int,
    vocab_size: int,
) -> None:
    entry, offsets = tl.program_id(0), tl.arange(0, MAX_WIDTH)
    start = tl.load(query_starts + entry)
    num_queries = tl.load(query_starts + entry + 1) - start
    fits = offsets + 1 < num_queries
    draft = tl.load(drafts + entry * (width - 1) + offsets, mask=fits, other=0).to(tl.int64)
    draft = tl.where((draft >= 0) & (draft < vocab_size), draft, 0)
    tl.store(step_token_ids + start + 1 + offsets, draft, mask=fits)

    places, is_inside = entry * width + offsets, offsets < width
    tl.store(run_lines + places, tl.where(offsets < num_queries, start + offsets, 0), is_inside)
    tl.store(run_drafts + places, tl.where(fits, draft.to(tl.int32), NO_DRAFT), is_inside)
    tl.store(run_rows + entry, tl.load(sample_rows + entry))
    tl.store(run_counts + entry, 1)


@triton.jit(do_not_specialize=["width", "offset", "max_model_len"])
def accept_kernel(
    tokens: tl.tensor,
    run_drafts: tl.tensor,
    run_rows: tl.tensor,
    run_tokens: tl.tensor,
    run_counts: tl.tensor,
    width: int,
    offset: int,
    token_ids: tl.tensor,
    max_model_len: int,
    lengths: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    entry = tl.program_id(0)
    wait_for_predecessor(PDL)
    release_successor(PDL)
    token, row = tl.load(tokens + entry), tl.load(run_rows + entry)
    draft, length = tl.load(run_drafts + entry * width + offset), tl.load(lengths + entry)
    tl.store(run_tokens + entry * width + offset, token)
    if row >= 0:
        tl.store(token_ids + row * max_model_len + length + offset, token.to(tl.int32))
        tl.store(run_counts + entry, offset + 1)
        tl.store(run_rows + entry, tl.where(token == draft, row, -1))

"""Split-KV attention: schedule, attend to the parts, and reduce them."""

import functools
import itertools
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from pagedkv.attention.call import Call, Cascades, Schedule, Splitting, Workspace
from pagedkv.attention.kernels.reduce import reduce_kernel
from pagedkv.attention.kernels.schedule import (
    NONE,
    RECORD_SIZE,
    Item,
    balance_kernel,
    split_evenly_kernel,
)
from pagedkv.attention.kernels.split import split_kernel
from pagedkv.attention.kernels.views import MAX_PACK, Partials
from pagedkv.attention.launch import arguments, hopper_mla, prefixes
from pagedkv.attention.tiles import rules, tuned
from pagedkv.attention.tiles.prefixes import split_tiles
from pagedkv.attention.tiles.rules import SHORT_QUERIES, DecodeTiles, HeadShape, padded
from pagedkv.gpu import runtime
from pagedkv.gpu.runtime import Hardware

INVARIANT_MAX_SPLITS = 32
INVARIANT_MIN_KEYS = 512
SCHEDULE_CHUNK = 512


class _Setup(NamedTuple):
    """How one head shape is laid over one card."""

    card: Hardware
    shape: HeadShape
    tiles: DecodeTiles
    queries: int  # the most in a row
    rows: int  # of a program's tile
    pack: int  # KV heads in a program
    head_tiles: int  # programs that together cover all heads
    workers: int  # sets of head tiles that fill the card once
    on_hopper: bool  # whether the Hopper MLA kernel takes the calls that it supports

    @property
    def costs(self) -> tuple[int, int]:
        """The `row_cost` and `min_keys` of the schedule, in keys that each bring a whole pack."""
        return max(1, self.tiles.row_cost // self.pack), max(1, self.tiles.min_keys // self.pack)


def decode(call: Call, splitting: Splitting, *, hopper: bool) -> None:
    assert call.seq_lens is not None
    device = call.q.device
    card, shape = runtime.hardware(device), arguments.head_shape(call)
    num_splits, batch_invariant, max_seq_len, workspace = splitting
    if batch_invariant:
        chosen = rules.decode_rule(card, shape)  # a tuned entry would depend on the batch
    else:
        chosen = _tiles_for(card, shape, call.batch_size, max_seq_len or call.capacity)
        if workspace and workspace.cascades and num_splits is None:
            chosen = split_tiles(chosen, call.batch_size)
    setup = _setup(card, shape, chosen, 1, hopper and hopper_mla.serves(shape))
    if batch_invariant and num_splits is None:
        most = min(INVARIANT_MAX_SPLITS, setup.workers, call.capacity // INVARIANT_MIN_KEYS)
        workspace = _split_evenly(call, setup, max(most, 1), INVARIANT_MIN_KEYS)
    elif num_splits := num_splits or chosen.num_splits:
        workspace = _split_evenly(call, setup, num_splits, 1)
    elif workspace is None:
        workspace = _balance_call(call, setup)
    _attend(call, setup, workspace, may_split=num_splits != 1)


def short_rows(call: Call) -> None:
    """The rows of a prefill call that have at most SHORT_QUERIES queries."""
    card, shape = runtime.hardware(call.q.device), arguments.head_shape(call)
    chosen = rules.decode_rule(card, shape, SHORT_QUERIES)
    setup = _setup(card, shape, chosen, SHORT_QUERIES, on_hopper=False)
    _attend(call, setup, _balance_call(call, setup), may_split=True)


def prepare_plan(
    shape: HeadShape,
    max_batch_size: int,
    max_seq_len: int,
    device: torch.device,
    max_searched: int,
    *,
    hopper: bool,
) -> list[Schedule]:
    """A workspace for each range of batch sizes that is scheduled alike.

    Batches of up to `max_searched` rows are searched for shared prefixes, so theirs have cascades.
    """
    card, on_hopper = runtime.hardware(device), hopper and hopper_mla.serves(shape)
    cascades = prefixes.allocate(card, shape, max_searched, device) if max_searched else None

    def setup_for(batch_size: int) -> tuple[_Setup, bool]:
        chosen = _tiles_for(card, shape, batch_size, max_seq_len)
        if cascades is None or batch_size > max_searched:
            return _setup(card, shape, chosen, 1, on_hopper), False
        return _setup(card, shape, split_tiles(chosen, batch_size), 1, on_hopper), True

    # The rules change settings only at a power of two, or just after it.
    powers = [2**power for power in range(max_batch_size.bit_length() + 1)]
    sizes = sorted({min(power - less, max_batch_size) for power in powers for less in (0, 1)} - {0})
    schedules = []
    for (setup, cascaded), alike in itertools.groupby(sizes, setup_for):
        largest = max(alike)
        workspace = _balanced_workspace(setup, largest, device, cascades if cascaded else None)
        # Calls that are replayed before the first update then find no work, rather than garbage.
        workspace.items.fill_(-1)
        workspace.merges.fill_(-1)
        schedules.append(Schedule(largest, workspace, *setup.costs))
    return schedules


def balance(
    items: Tensor,
    merges: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None,
    window: int | None,
    row_cost: int,
    min_keys: int,
) -> None:
    """Write the schedule that gives every worker the same load."""
    device = seq_lens.device
    runtime.launch(
        balance_kernel, (merges.shape[0],), device,
        items, merges, seq_lens, query_starts, seq_lens.shape[0], window, row_cost, min_keys,
        MAX_QUERIES=SHORT_QUERIES, CHUNK=SCHEDULE_CHUNK, PDL=runtime.hardware(device).has_pdl,
        num_warps=8, num_stages=1,
    )  # fmt: skip


def scheduled_lengths(workspace: Workspace) -> dict[int, int]:
    """The length of each row in the workers' chains."""
    items = [Item(*record) for record in workspace.items.tolist()]
    lengths = {}
    for index in range(workspace.merges.shape[0]):
        while index != NONE.value and (item := items[index]).row != NONE.value:
            lengths[item.row], index = item.seq_len, item.link
    return lengths


def _tiles_for(card: Hardware, shape: HeadShape, batch_size: int, max_seq_len: int) -> DecodeTiles:
    """By powers of two, so that a call gets the settings that its plan has scheduled for."""
    return tuned.decode_tiles(card, shape, rules.power_of_two(batch_size), max_seq_len)


@functools.cache
def _setup(
    card: Hardware, shape: HeadShape, chosen: DecodeTiles, queries: int, on_hopper: bool
) -> _Setup:
    rows = padded(min(queries * shape.group_size, chosen.max_rows))
    pack = math.gcd(shape.num_kv_heads, chosen.pack, MAX_PACK.value) if queries == 1 else 1
    while pack > 1 and pack * shape.group_size > rows:
        pack //= 2
    head_tiles = shape.num_kv_heads // pack * triton.cdiv(shape.group_size, rows // queries)
    workers = max(1, card.num_sms * chosen.programs_per_sm // head_tiles)
    if on_hopper:  # its programs are wider, and each fills an SM
        workers = max(1, card.num_sms // hopper_mla.count_head_tiles(shape.num_heads))
    # Leaving a few SMs idle costs no bandwidth, and common batches then divide without remainder.
    if (power := 1 << workers.bit_length() - 1) >= 0.95 * workers:
        workers = power
    return _Setup(card, shape, chosen, queries, rows, pack, head_tiles, workers, on_hopper)


def _balance_call(call: Call, setup: _Setup) -> Workspace:
    assert call.seq_lens is not None
    workspace = _balanced_workspace(setup, call.batch_size, call.q.device)
    balance(
        workspace.items, workspace.merges, call.seq_lens, call.query_starts, call.window,
        *setup.costs,
    )  # fmt: skip
    return workspace


def _split_evenly(call: Call, setup: _Setup, max_parts: int, min_keys: int) -> Workspace:
    workers = call.batch_size * max_parts
    workspace = _allocate(setup, workers, workers, workers if max_parts > 1 else 1, call.q.device)
    runtime.launch(
        split_evenly_kernel, (triton.cdiv(workers, SCHEDULE_CHUNK),), call.q.device,
        workspace.items, workspace.merges, call.seq_lens, call.batch_size, call.window, max_parts,
        min_keys, CHUNK=SCHEDULE_CHUNK, PDL=setup.card.has_pdl,
    )  # fmt: skip
    return workspace


def _balanced_workspace(
    setup: _Setup, batch_size: int, device: torch.device, cascades: Cascades | None = None
) -> Workspace:
    """Only a worker's first and last item can be part of a split row, hence two slots each.

    A row that is in a cascade needs one even if it is whole.
    """
    slots = 2 * setup.workers + (batch_size if cascades else 0)
    workspace = _allocate(setup, setup.workers, setup.workers + batch_size, slots, device)
    return workspace._replace(cascades=cascades)


def _allocate(
    setup: _Setup, workers: int, items: int, slots: int, device: torch.device
) -> Workspace:
    pairs, v_tile = setup.queries * setup.shape.num_heads, padded(setup.shape.v_head_dim)
    return Workspace(
        torch.empty(items, RECORD_SIZE.value, dtype=torch.int32, device=device),
        torch.empty(workers, RECORD_SIZE.value, dtype=torch.int32, device=device),
        torch.empty(slots, pairs, v_tile, dtype=torch.float32, device=device),
        torch.empty(slots, pairs, dtype=torch.float32, device=device),
    )


def _attend(call: Call, setup: _Setup, workspace: Workspace, *, may_split: bool) -> None:
    card, shape, chosen, queries, rows, pack, head_tiles, _, on_hopper = setup
    device, workers = call.q.device, workspace.merges.shape[0]
    layout = arguments.layout(call, rows, chosen.keys, transposed=chosen.transposed)
    can_pack = queries == 1 and shape.num_kv_heads % 2 == 0 and 2 * shape.group_size <= rows
    results = arguments.results(call)
    partials = Partials(workspace.partial_out, workspace.partial_lse)
    if workspace.cascades:
        prefixes.attend(call, workspace.cascades)
    if on_hopper and hopper_mla.supports(call):
        hopper_mla.run(call, workspace)
    else:
        runtime.launch(
            split_kernel, (head_tiles * workers,), device,
            arguments.qkv(call), results, partials, workspace.items,
            call.block_tables, arguments.table_stride(call), arguments.scaling(call),
            call.window, call.reach, pack.bit_length() - 1 if can_pack else None,
            call.batch_size, call.capacity, call.k_cache.shape[0],
            L=layout, QUERIES=queries, PREFETCH=chosen.prefetch, PDL=card.has_pdl,
            num_warps=chosen.warps, num_stages=arguments.stages(chosen.stages, call),
        )  # fmt: skip
    per_boundary = card.num_sms * chosen.reduce_programs_per_sm // max(workers - 1, 1)
    per_boundary = max(1, min(per_boundary, queries * shape.num_heads))
    if workspace.cascades:
        prefixes.reduce(call, workspace, layout, chosen, per_boundary)
    elif may_split:  # one worker gives an empty grid, which compiles for later calls
        runtime.launch(
            reduce_kernel, (workers - 1, per_boundary), device,
            partials, workspace.merges, results,
            L=layout, QUERIES=queries, TILE=chosen.reduce_tile, PDL=card.has_pdl,
            num_warps=chosen.reduce_warps, num_stages=1,
        )  # fmt: skip

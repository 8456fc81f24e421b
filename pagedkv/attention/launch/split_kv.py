"""Split-KV attention: schedule, attend to the parts, and reduce them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
import triton
from torch import Tensor

from pagedkv.attention.call import Call, Cascades, Schedule, Splitting, Workspace
from pagedkv.attention.kernels.reduce import reduce_kernel
from pagedkv.attention.kernels.schedule import (
    ANY_QUERIES,
    NONE,
    RECORD_SIZE,
    Item,
    balance_kernel,
    split_evenly_kernel,
)
from pagedkv.attention.kernels.softmax import Layout
from pagedkv.attention.kernels.split import split_kernel
from pagedkv.attention.kernels.views import MAX_PACK, Partials
from pagedkv.attention.launch import arguments, hopper_mla, hopper_split, prefixes
from pagedkv.attention.tiles import rules, tuned
from pagedkv.attention.tiles.prefixes import split_tiles
from pagedkv.attention.tiles.rules import SHORT_QUERIES, DecodeTiles, HeadShape, padded
from pagedkv.gpu import runtime
from pagedkv.gpu.runtime import Hardware

INVARIANT_MAX_SPLITS = 32
INVARIANT_MIN_KEYS = 512
SCHEDULE_CHUNK = 512


Kernel = Literal["portable", "hopper", "mla"]


class _Setup(NamedTuple):
    """How one head shape is laid over one card."""

    card: Hardware
    shape: HeadShape
    tiles: DecodeTiles
    queries: int  # that a slot holds, which is compiled in
    max_queries: int  # that fit a tile beside this pack
    rows: int  # of a program's tile
    pack: int  # KV heads in a program
    head_tiles: int  # programs that together cover all heads
    workers: int  # sets of head tiles that fill the card once
    kernel: Kernel
    is_lone: bool = False  # the batch is one row, which the kernels split without a schedule

    @property
    def costs(self) -> tuple[int, int]:
        """The `row_cost` and `min_keys` of the schedule, in keys that each bring a whole pack."""
        return max(1, self.tiles.row_cost // self.pack), max(1, self.tiles.min_keys // self.pack)


def decode(call: Call, splitting: Splitting, *, hopper: bool) -> None:
    assert call.seq_lens is not None
    device = call.q.device
    card, shape = runtime.hardware(device), arguments.head_shape(call)
    num_splits, batch_invariant, max_seq_len, workspace = splitting
    kernel = _kernel_for(call, hopper)
    if batch_invariant:  # a tuned entry would depend on the batch
        chosen = _rule(card, shape, kernel, 1, 1)
    else:
        chosen = _tiles_for(card, shape, kernel, call.batch_size, max_seq_len or call.capacity)
        if workspace and workspace.cascades and num_splits is None:
            chosen = split_tiles(chosen, call.batch_size)
    setup = _setup(card, shape, chosen, kernel)
    if batch_invariant and num_splits is None:
        most = min(INVARIANT_MAX_SPLITS, setup.workers, call.capacity // INVARIANT_MIN_KEYS)
        workspace = _split_evenly(call, setup, max(most, 1), INVARIANT_MIN_KEYS)
    elif num_splits := num_splits or chosen.num_splits:
        workspace = _split_evenly(call, setup, num_splits, 1)
    elif workspace is None:
        setup, workspace = _share_out(call, setup)
    _attend(call, setup, workspace)
    if num_splits != 1 or workspace.cascades:
        _reduce(call, setup, workspace)


def short_rows(call: Call, longest: int, *, hopper: bool) -> None:
    """A prefill call whose rows should have at most `longest` queries. Longer ones are slow."""
    setup = _short_setup(call, longest, hopper)
    setup, workspace = _share_out(call, setup)
    _attend(call, setup, workspace)
    _reduce(call, setup, workspace)


@contextlib.contextmanager
def short_rows_around(call: Call, *, hopper: bool, leave_room: bool) -> Iterator[None]:
    """The rows of up to SHORT_QUERIES queries. The caller launches the others between the stages.

    With `leave_room`, some SMs stay free for them. The rest still keep the memory busy.
    """
    setup = _short_setup(call, SHORT_QUERIES, hopper)
    if leave_room:
        setup = setup._replace(workers=max(1, round(setup.workers * rules.SHARE_BESIDE_PREFILL)))
    workspace = _balance_call(call, setup, SHORT_QUERIES)
    _attend(call, setup, workspace)
    yield
    _reduce(call, setup, workspace)


def prepare_plan(
    shape: HeadShape,
    max_batch_size: int,
    max_seq_len: int,
    block_size: int,
    device: torch.device,
    max_searched: int,
    *,
    hopper: bool,
) -> list[Schedule]:
    """A workspace for each range of batch sizes that is scheduled alike.

    Batches of up to `max_searched` rows are searched for shared prefixes, so theirs have cascades.
    """
    card = runtime.hardware(device)
    kernel: Kernel = "portable"  # a call that another kernel takes is only less well balanced
    if hopper and hopper_mla.serves(shape):
        kernel = "mla"
    elif hopper and hopper_split.serves(shape, block_size):
        kernel = "hopper"
    cascades = prefixes.allocate(card, shape, max_searched, device) if max_searched else None

    def setup_for(batch_size: int) -> tuple[_Setup, bool]:
        chosen = _tiles_for(card, shape, kernel, batch_size, max_seq_len)
        if cascades is None or batch_size > max_searched:
            return _setup(card, shape, chosen, kernel), False
        return _setup(card, shape, split_tiles(chosen, batch_size), kernel), True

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
    max_queries: int | None = None,
) -> None:
    """Write the schedule that gives every worker the same load. It leaves out longer rows."""
    device = seq_lens.device
    runtime.launch(
        balance_kernel, (merges.shape[0],), device,
        items, merges, seq_lens, query_starts, seq_lens.shape[0], window, row_cost, min_keys,
        max_queries, CHUNK=SCHEDULE_CHUNK, PDL=runtime.hardware(device).has_pdl,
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


def _kernel_for(call: Call, hopper: bool) -> Kernel:
    if hopper and hopper_mla.supports(call):
        return "mla"
    return "hopper" if hopper and hopper_split.supports(call) else "portable"


def _rule(
    card: Hardware, shape: HeadShape, kernel: Kernel, queries: int, batch_size: int
) -> DecodeTiles:
    if kernel == "hopper":
        return rules.hopper_split_rule(shape, batch_size)
    return rules.decode_rule(card, shape, queries, batch_size)


def _tiles_for(
    card: Hardware, shape: HeadShape, kernel: Kernel, batch_size: int, max_seq_len: int
) -> DecodeTiles:
    """By powers of two, so that a call gets the settings that its plan has scheduled for."""
    if kernel == "hopper":
        return rules.hopper_split_rule(shape, rules.power_of_two(batch_size))
    return tuned.decode_tiles(card, shape, rules.power_of_two(batch_size), max_seq_len)


def _short_setup(call: Call, longest: int, hopper: bool) -> _Setup:
    card, shape = runtime.hardware(call.q.device), arguments.head_shape(call)
    kernel = _kernel_for(call, hopper)
    chosen = _rule(card, shape, kernel, SHORT_QUERIES, call.batch_size)
    return _setup(card, shape, chosen, kernel, (SHORT_QUERIES, longest))


@functools.cache
def _setup(
    card: Hardware,
    shape: HeadShape,
    chosen: DecodeTiles,
    kernel: Kernel,
    row_queries: tuple[int, int] = (1, 1),
) -> _Setup:
    """`row_queries` are the most that are compiled for, and the most that this call expects."""
    queries, expected = row_queries
    rows = padded(min(queries * shape.group_size, chosen.max_rows))
    if kernel == "hopper":
        rows = hopper_split.ROWS
    heads = min(shape.group_size, rows // queries)
    pack = math.gcd(shape.num_kv_heads, chosen.pack, MAX_PACK.value)
    while pack > 1 and (heads < shape.group_size or pack * expected * heads > rows):
        pack //= 2
    max_queries = min(queries, rows // pack // heads)
    head_tiles = shape.num_kv_heads // pack * triton.cdiv(shape.group_size, heads)
    workers = max(1, card.num_sms * chosen.programs_per_sm // head_tiles)
    if kernel == "mla":  # its programs are wider, and each fills an SM
        workers = max(1, card.num_sms // hopper_mla.count_head_tiles(shape.num_heads))
    # Leaving a few SMs idle costs no bandwidth, and common batches then divide without remainder.
    if (power := 1 << workers.bit_length() - 1) >= 0.95 * workers:
        workers = power
    return _Setup(
        card, shape, chosen, queries, max_queries, rows, pack, head_tiles, workers, kernel
    )


def _share_out(call: Call, setup: _Setup) -> tuple[_Setup, Workspace]:
    """Give all of a call's rows to the workers."""
    if setup.kernel == "hopper" and call.batch_size == 1:
        return setup._replace(is_lone=True), _balanced_workspace(setup, 1, call.q.device)
    return setup, _balance_call(call, setup, None if setup.queries == 1 else ANY_QUERIES.value)


def _balance_call(call: Call, setup: _Setup, max_queries: int | None = None) -> Workspace:
    assert call.seq_lens is not None
    workspace = _balanced_workspace(setup, call.batch_size, call.q.device)
    balance(
        workspace.items, workspace.merges, call.seq_lens, call.query_starts, call.window,
        *setup.costs, max_queries,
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


def _attend(call: Call, setup: _Setup, workspace: Workspace) -> None:
    """The first stage."""
    if workspace.cascades:
        prefixes.attend(call, workspace.cascades)
    if setup.kernel == "mla":
        hopper_mla.run(call, workspace)
        return
    shape, chosen, queries = setup.shape, setup.tiles, setup.queries
    can_pack = shape.num_kv_heads % 2 == 0 and max(2, queries) * shape.group_size <= setup.rows
    num_programs = setup.head_tiles * workspace.merges.shape[0]
    shared = (
        arguments.results(call), Partials(workspace.partial_out, workspace.partial_lse),
        workspace.items, call.block_tables, arguments.table_stride(call), arguments.scaling(call),
        call.window, call.reach,
        setup.pack.bit_length() - 1 if can_pack or setup.kernel == "hopper" else None,
        setup.max_queries if queries > 1 else None,
        call.batch_size, call.capacity, call.k_cache.shape[0],
    )  # fmt: skip
    if setup.kernel == "hopper":
        lone = call.seq_lens, call.query_starts, *_lone_split(setup)
        hopper_split.run(call, num_programs, (*shared, *lone), chosen, queries)
        return
    runtime.launch(
        split_kernel, (num_programs,), call.q.device, arguments.qkv(call), *shared,
        L=_layout(call, setup), QUERIES=queries, PREFETCH=chosen.prefetch, PDL=setup.card.has_pdl,
        num_warps=chosen.warps, num_stages=arguments.stages(chosen.stages, call),
    )  # fmt: skip


def _reduce(call: Call, setup: _Setup, workspace: Workspace) -> None:
    """The second stage, which also gives a prefill call's padding its results."""
    card, chosen, layout = setup.card, setup.tiles, _layout(call, setup)
    boundaries = workspace.merges.shape[0] - 1  # if none, the empty grid compiles for later calls
    per_boundary = card.num_sms * chosen.reduce_programs_per_sm // max(boundaries, 1)
    per_boundary = max(1, min(per_boundary, setup.max_queries * setup.shape.num_heads))
    if workspace.cascades:
        prefixes.reduce(call, workspace, layout, chosen, per_boundary)
        return
    ragged: tuple[object, ...] = (None,) * 4
    if call.query_starts is not None:
        ragged = call.query_starts, call.batch_size, call.q.shape[0], setup.max_queries
        boundaries = max(boundaries, 1)  # the last worker's record says that no row is split
    lone: tuple[object, ...] = (None,) * 4
    if setup.kernel == "hopper":
        lone = call.seq_lens, call.window, *_lone_split(setup)
    runtime.launch(
        reduce_kernel, (boundaries, per_boundary), call.q.device,
        Partials(workspace.partial_out, workspace.partial_lse), workspace.merges,
        arguments.results(call), *ragged, *lone,
        L=layout, QUERIES=setup.queries, TILE=chosen.reduce_tile, PDL=card.has_pdl,
        num_warps=chosen.reduce_warps, num_stages=1,
    )  # fmt: skip


def _lone_split(setup: _Setup) -> tuple[int, int]:
    """The `workers` and `min_keys` of a `LoneRow`."""
    return setup.workers if setup.is_lone else 0, setup.costs[1]


def _layout(call: Call, setup: _Setup) -> Layout:
    return arguments.layout(call, setup.rows, setup.tiles.keys, transposed=setup.tiles.transposed)

"""Split-KV attention: schedule, attend to the parts, and reduce them."""

import contextlib
import itertools
from collections.abc import Iterator

import torch

from pagedkv.attention.call import Call, Schedule, Splitting, Workspace
from pagedkv.attention.kernels.reduce import reduce_kernel
from pagedkv.attention.kernels.schedule import ANY_QUERIES
from pagedkv.attention.kernels.softmax import Layout
from pagedkv.attention.kernels.split import split_kernel
from pagedkv.attention.kernels.views import Partials
from pagedkv.attention.launch import arguments, hopper_mla, hopper_split, prefixes, schedule
from pagedkv.attention.launch.division import Division, Kernel, divide
from pagedkv.attention.tiles import rules, tuned
from pagedkv.attention.tiles.prefixes import split_tiles
from pagedkv.attention.tiles.rules import SHORT_QUERIES, HeadShape, power_of_two
from pagedkv.gpu import runtime

INVARIANT_MAX_SPLITS = 32
INVARIANT_MIN_KEYS = 512

_compiled: set[tuple[object, ...]] = set()


def decode(call: Call, splitting: Splitting, *, hopper: bool) -> None:
    shape, workspace = arguments.head_shape(call), splitting.planned
    kernel: Kernel = "mla" if hopper and hopper_mla.supports(call) else "portable"
    is_settled = workspace is not None and (workspace.cascades or not workspace.splits_rows)
    may_choose = not splitting.batch_invariant and not is_settled
    if hopper and may_choose and rules.may_prefer_hopper(shape) and hopper_split.supports(call):
        _compile_both_kernels(call, splitting)
        size = power_of_two(call.batch_size), splitting.max_seq_len or call.capacity
        if rules.prefers_hopper(shape, *size) or (call.batch_size == 1 and workspace is None):
            kernel = "hopper"
    _decode(call, splitting, kernel)


def short_rows(call: Call, longest: int, *, hopper: bool) -> None:
    """A prefill call whose rows should have at most `longest` queries. Longer ones are slow."""
    division, workspace = _share_out(call, _divide_short_rows(call, longest, hopper))
    _attend(call, division, workspace)
    _reduce(call, division, workspace)


@contextlib.contextmanager
def short_rows_around(call: Call, *, hopper: bool, leave_room: bool) -> Iterator[None]:
    """The rows of up to SHORT_QUERIES queries. The caller launches the others between the stages.

    With `leave_room`, some SMs stay free for them. The rest still keep the memory busy.
    """
    division = _divide_short_rows(call, SHORT_QUERIES, hopper)
    if leave_room and division.kernel == "hopper":
        workers = max(1, round(division.workers * rules.SHARE_BESIDE_PREFILL))
        division = division._replace(workers=workers)
    workspace = schedule.balance_call(call, division, SHORT_QUERIES)
    _attend(call, division, workspace)
    yield
    _reduce(call, division, workspace)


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
    cascades = prefixes.allocate(card, shape, max_searched, device) if max_searched else None
    # For all of a plan's batches or for none, so that no later size needs another kernel.
    keeps_rows_whole = not cascades and rules.keeps_rows_whole(
        card, shape, max_batch_size, max_seq_len
    )

    def division_for(batch_size: int) -> tuple[Division, bool]:
        """A call that another kernel takes after all is only less well balanced."""
        size = power_of_two(batch_size), max_seq_len
        tiles = tuned.decode_tiles(card, shape, *size)
        kernel: Kernel = "mla" if hopper and hopper_mla.serves(shape) else "portable"
        if cascades and batch_size <= max_searched:
            return divide(card, shape, split_tiles(tiles, batch_size), kernel), True
        if hopper and hopper_split.serves(shape, block_size) and rules.prefers_hopper(shape, *size):
            kernel = "hopper"
        return divide(card, shape, tiles, kernel), False

    # The rules change settings only at a power of two, or just after it.
    powers = [2**power for power in range(max_batch_size.bit_length() + 1)]
    sizes = sorted({min(power - less, max_batch_size) for power in powers for less in (0, 1)} - {0})
    schedules = []
    for (division, cascaded), alike in itertools.groupby(sizes, division_for):
        largest = max(alike)
        if keeps_rows_whole:
            workspace = schedule.even_workspace(division, largest, 1, device)
        else:
            workspace = schedule.balanced_workspace(
                division, largest, device, cascades if cascaded else None
            )
        # Calls that are replayed before the first update then find no work, rather than garbage.
        workspace.items.fill_(-1)
        workspace.merges.fill_(-1)
        schedules.append(Schedule(largest, workspace, *division.costs))
    return schedules


def _compile_both_kernels(call: Call, splitting: Splitting) -> None:
    """So that a later call of another size need not wait for the compiler."""
    kind = arguments.compile_key(call), splitting.num_splits is None, splitting.planned is None
    if kind not in _compiled:
        with runtime.compiling_only():
            _decode(call, splitting, "portable")
            _decode(call, splitting, "hopper")
        _compiled.add(kind)


def _decode(call: Call, splitting: Splitting, kernel: Kernel) -> None:
    card, shape = runtime.hardware(call.q.device), arguments.head_shape(call)
    num_splits, batch_invariant, max_seq_len, workspace = splitting
    if batch_invariant:  # a tuned entry would depend on the batch
        tiles = rules.decode_rule(card, shape)
    else:  # by powers of two, so that a call gets the settings that its plan has scheduled for
        size = power_of_two(call.batch_size), max_seq_len or call.capacity
        tiles = tuned.decode_tiles(card, shape, *size)
        if workspace and workspace.cascades and num_splits is None:
            tiles = split_tiles(tiles, call.batch_size)
        if workspace and not workspace.splits_rows:
            tiles = tiles._replace(pack=1)
    division = divide(card, shape, tiles, kernel)
    if batch_invariant and num_splits is None:
        most = min(INVARIANT_MAX_SPLITS, division.workers, call.capacity // INVARIANT_MIN_KEYS)
        workspace = schedule.split_call(call, division, max(most, 1), INVARIANT_MIN_KEYS)
    elif num_splits := num_splits or tiles.num_splits:
        workspace = schedule.split_call(call, division, num_splits, 1)
    elif workspace is None:
        division, workspace = _share_out(call, division)
    _attend(call, division, workspace)
    if num_splits != 1 and (workspace.splits_rows or workspace is not splitting.planned):
        _reduce(call, division, workspace)


def _divide_short_rows(call: Call, longest: int, hopper: bool) -> Division:
    card, shape = runtime.hardware(call.q.device), arguments.head_shape(call)
    kernel: Kernel = "hopper" if hopper and hopper_split.supports(call) else "portable"
    tiles = rules.decode_rule(card, shape, SHORT_QUERIES, call.batch_size)
    return divide(card, shape, tiles, kernel, (SHORT_QUERIES, longest))


def _share_out(call: Call, division: Division) -> tuple[Division, Workspace]:
    """Give all of a call's rows to the workers."""
    if division.kernel == "hopper" and call.batch_size == 1:
        workspace = schedule.balanced_workspace(division, 1, call.q.device)
        return division._replace(is_lone=True), workspace
    max_queries = None if division.queries == 1 else ANY_QUERIES.value
    return division, schedule.balance_call(call, division, max_queries)


def _attend(call: Call, division: Division, workspace: Workspace) -> None:
    """The first stage."""
    if workspace.cascades:
        prefixes.attend(call, workspace.cascades)
    if division.kernel == "mla":
        hopper_mla.run(call, workspace)
        return
    shape, tiles, queries = division.shape, division.tiles, division.queries
    can_pack = shape.num_kv_heads % 2 == 0 and max(2, queries) * shape.group_size <= division.rows
    num_programs = division.head_tiles * workspace.merges.shape[0]
    shared = (
        arguments.results(call), Partials(workspace.partial_out, workspace.partial_lse),
        workspace.items, call.block_tables, arguments.table_stride(call), arguments.scaling(call),
        call.window, call.reach,
        division.pack.bit_length() - 1 if can_pack or division.kernel == "hopper" else None,
        division.max_queries if queries > 1 else None,
        call.batch_size, call.capacity, call.k_cache.shape[0],
    )  # fmt: skip
    if division.kernel == "hopper":
        lone = call.seq_lens, call.query_starts, *_lone_split(division)
        hopper_split.run(call, num_programs, (*shared, *lone), queries)
        return
    runtime.launch(
        split_kernel, (num_programs,), call.q.device, arguments.qkv(call), *shared,
        L=_layout(call, division), QUERIES=queries, PREFETCH=tiles.prefetch,
        PDL=division.card.has_pdl, num_warps=tiles.warps,
        num_stages=arguments.stages(tiles.stages, call),
    )  # fmt: skip


def _reduce(call: Call, division: Division, workspace: Workspace) -> None:
    """The second stage, which also gives a prefill call's padding its results."""
    card, tiles, layout = division.card, division.tiles, _layout(call, division)
    boundaries = workspace.merges.shape[0] - 1  # if none, the empty grid compiles for later calls
    per_boundary = card.num_sms * tiles.reduce_programs_per_sm // max(boundaries, 1)
    per_boundary = max(1, min(per_boundary, division.max_queries * division.shape.num_heads))
    if workspace.cascades:
        prefixes.reduce(call, workspace, layout, tiles, per_boundary)
        return
    ragged: tuple[object, ...] = (None,) * 4
    if call.query_starts is not None:
        ragged = call.query_starts, call.batch_size, call.q.shape[0], division.max_queries
        boundaries = max(boundaries, 1)  # the last worker's record says that no row is split
    lone: tuple[object, ...] = (None,) * 4
    if division.kernel == "hopper":
        lone = call.seq_lens, call.window, *_lone_split(division)
    runtime.launch(
        reduce_kernel, (boundaries, per_boundary), call.q.device,
        Partials(workspace.partial_out, workspace.partial_lse), workspace.merges,
        arguments.results(call), *ragged, *lone,
        L=layout, QUERIES=division.queries, TILE=tiles.reduce_tile, PDL=card.has_pdl,
        num_warps=tiles.reduce_warps, num_stages=1,
    )  # fmt: skip


def _lone_split(division: Division) -> tuple[int, int]:
    """The `workers` and `min_keys` of a `LoneRow`."""
    return division.workers if division.is_lone else 0, division.costs[1]


def _layout(call: Call, division: Division) -> Layout:
    return arguments.layout(
        call, division.rows, division.tiles.keys, transposed=division.tiles.transposed
    )

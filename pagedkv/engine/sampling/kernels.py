"""Sampling in two kernels, with no sort. `reference` does the same in plain torch.

The argmax of score + Gumbel noise is a draw from softmax(score). Noise for every token would cost
more than reading the logits, so a plain row draws twice: a tile by its mass, then a token of that
tile. A filtered row gathers the tokens that could pass, finds the lowest score that does by
bisection, and draws among the rest. A score is (logit - best logit) / temperature, so at most 0.
"""

import triton
import triton.language as tl

from pagedkv.engine.sampling import layout
from pagedkv.engine.sampling.layout import Column
from pagedkv.gpu.pdl import release_successor, wait_for_predecessor

# Kernels can read only globals that are constexpr.
KEY_LOW = tl.constexpr(Column.KEY_LOW.value)
KEY_HIGH = tl.constexpr(Column.KEY_HIGH.value)
POSITION = tl.constexpr(Column.POSITION.value)
MIN_POSITION = tl.constexpr(Column.MIN_POSITION.value)
IS_GREEDY = tl.constexpr(Column.IS_GREEDY.value)
IS_ADJUSTED = tl.constexpr(Column.IS_ADJUSTED.value)
IS_FILTERED = tl.constexpr(Column.IS_FILTERED.value)
TOP_K = tl.constexpr(Column.TOP_K.value)
INVERSE_TEMPERATURE = tl.constexpr(Column.INVERSE_TEMPERATURE.value)
TOP_P = tl.constexpr(Column.TOP_P.value)
LOG_MIN_P = tl.constexpr(Column.LOG_MIN_P.value)
PRESENCE_PENALTY = tl.constexpr(Column.PRESENCE_PENALTY.value)
FREQUENCY_PENALTY = tl.constexpr(Column.FREQUENCY_PENALTY.value)
REPETITION_PENALTY = tl.constexpr(Column.REPETITION_PENALTY.value)
NUM_COLUMNS = tl.constexpr(layout.NUM_COLUMNS)
IN_PROMPT = tl.constexpr(layout.IN_PROMPT)
ENDS = tl.constexpr(layout.ENDS)
BIAS_SHIFT = tl.constexpr(layout.BIAS_SHIFT)
NUM_BIAS_SLOTS = tl.constexpr(layout.NUM_BIAS_SLOTS)
COUNT_SHIFT = tl.constexpr(layout.COUNT_SHIFT)
COUNT_MASK = tl.constexpr(layout.COUNT_MASK)
COUNT_ONE = tl.constexpr(layout.COUNT_ONE)
TILE = tl.constexpr(layout.TILE)
LARGEST_LOGIT = tl.constexpr(layout.LARGEST_LOGIT)
LOWEST_SCORE = tl.constexpr(layout.LOWEST_SCORE)
MIX_FIRST = tl.constexpr(layout.MIX_FIRST)
MIX_SECOND = tl.constexpr(layout.MIX_SECOND)
INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize_on_alignment=["rows", "mask_bits", "mask_indices"])
def summarise_tiles(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    biases: tl.tensor,
    summaries: tl.tensor,  # [batch, tiles, 2]
    mask_bits: tl.tensor,  # [masks, words], or None, which compiles all use of masks away
    mask_indices: tl.tensor,
    VOCAB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store each tile's best logit, and its mass relative to that logit."""
    tile, line = tl.program_id(0), tl.program_id(1).to(tl.int64)
    wait_for_predecessor(PDL)
    release_successor(PDL)
    row = tl.load(rows + line).to(tl.int64)
    if row < 0:
        return
    settings += row * NUM_COLUMNS
    source = (logits + line * logits_stride, marks + row * VOCAB, biases + row * NUM_BIAS_SLOTS)
    if mask_bits is not None:
        source = _with_mask(source, mask_bits, mask_indices + line, VOCAB)
    inverse_temperature = _load_float(settings + INVERSE_TEMPERATURE)

    values = _load_logits(source, settings, tile * TILE + tl.arange(0, TILE), VOCAB)
    best = tl.max(values)
    mass = tl.sum(tl.exp((values - _finite(best)) * inverse_temperature))
    summary = summaries + 2 * (line * tl.num_programs(0) + tile)
    tl.store(summary, best)
    tl.store(summary + 1, mass)


@triton.jit(do_not_specialize_on_alignment=["rows", "mask_bits", "mask_indices"])
def choose_tokens(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    biases: tl.tensor,
    summaries: tl.tensor,
    mask_bits: tl.tensor,
    mask_indices: tl.tensor,
    candidate_scores: tl.tensor,  # [batch, vocab] of scratch space
    candidate_ids: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,  # the number of tiles, rounded up to a power of two
    BLOCK: tl.constexpr,
    KEEPS_SCORES: tl.constexpr,  # leave those of all tokens in `candidate_scores`
    PDL: tl.constexpr,
) -> None:
    """Choose one line's token and advance its row."""
    line = tl.program_id(0).to(tl.int64)
    wait_for_predecessor(PDL)
    release_successor(PDL)
    row = tl.load(rows + line).to(tl.int64)
    if row < 0:
        tl.store(tokens + line, 0)
        return
    settings += row * NUM_COLUMNS
    marks += row * VOCAB
    source = (logits + line * logits_stride, marks, biases + row * NUM_BIAS_SLOTS)
    if mask_bits is not None:
        source = _with_mask(source, mask_bits, mask_indices + line, VOCAB)
    inverse_temperature = _load_float(settings + INVERSE_TEMPERATURE)
    position = tl.load(settings + POSITION)
    key = _noise_key(settings, position)

    tiles = tl.arange(0, TILES)
    num_tiles = (VOCAB + TILE - 1) // TILE
    summaries += 2 * line * num_tiles
    tile_best = tl.load(summaries + 2 * tiles, mask=tiles < num_tiles, other=-INFINITY)
    tile_mass = tl.load(summaries + 2 * tiles + 1, mask=tiles < num_tiles, other=0.0)
    best = _finite(tl.max(tile_best))
    tile_scores = (tile_best - best) * inverse_temperature

    floor = tl.full((), -INFINITY, tl.float32)
    if tl.load(settings + IS_FILTERED) != 0:
        scores, ids = candidate_scores + line * VOCAB, candidate_ids + line * VOCAB
        mass = tl.sum(tile_mass * tl.exp(tile_scores))
        floor = _loose_floor(settings, tile_scores, mass, VOCAB)
        count = _gather_candidates(source, settings, summaries, best, floor, scores, ids, VOCAB)
        floor = _exact_floor(settings, scores, count, floor, mass, BLOCK)
        token = _draw_candidate(scores, ids, count, floor, key, BLOCK)
    else:
        is_random = tl.load(settings + IS_GREEDY) == 0
        tile_noise = tl.log(tl.maximum(tile_mass, 1.0)) + _noise(key, VOCAB + tiles)
        tile = tl.argmax(tile_scores + tl.where(is_random, tile_noise, 0.0), 0)
        token_ids = tile * TILE + tl.arange(0, TILE)
        values = (_load_logits(source, settings, token_ids, VOCAB) - best) * inverse_temperature
        token = tile * TILE + tl.argmax(
            values + tl.where(is_random, _noise(key, token_ids), 0.0), 0
        )

    if KEEPS_SCORES:
        _store_scores(source, settings, best, floor, candidate_scores + line * VOCAB, VOCAB)
    tl.debug_barrier()  # every thread has read the state that changes now
    tl.store(tokens + line, token)
    tl.store(settings + POSITION, position + 1)
    if tl.load(settings + IS_ADJUSTED) != 0:
        tl.atomic_add(marks + token, COUNT_ONE, sem="relaxed")


@triton.jit
def _store_scores(
    source: tl.tuple,
    settings: tl.tensor,
    best: tl.tensor,
    floor: tl.tensor,
    scores: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    inverse_temperature = _load_float(settings + INVERSE_TEMPERATURE)
    floor = tl.where(tl.load(settings + TOP_K) == 1, 0.0, floor)  # such a row is run as greedy
    tl.debug_barrier()  # every thread has read the candidates that lie there
    for start in range(0, VOCAB, TILE):
        token_ids = start + tl.arange(0, TILE)
        score = (_load_logits(source, settings, token_ids, VOCAB) - best) * inverse_temperature
        tl.store(scores + token_ids, tl.where(score >= floor, score, -INFINITY), token_ids < VOCAB)


@triton.jit
def _with_mask(
    source: tl.tuple, mask_bits: tl.tensor, mask_index: tl.tensor, VOCAB: tl.constexpr
) -> tl.tuple:
    index = tl.load(mask_index).to(tl.int64)
    return source[0], source[1], source[2], mask_bits + index * ((VOCAB + 31) // 32), index >= 0


@triton.jit
def _load_logits(
    source: tl.tuple, settings: tl.tensor, token_ids: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """A row's logits after biases, min_tokens, penalties and its mask: never NaN or +inf."""
    logits, marks, biases = source[0], source[1], source[2]
    values = tl.load(logits + token_ids, mask=token_ids < VOCAB, other=-INFINITY).to(tl.float32)
    if tl.load(settings + IS_ADJUSTED) != 0:
        mark = tl.load(marks + token_ids, mask=token_ids < VOCAB, other=0)
        if tl.max(mark.to(tl.uint32)) != 0:  # most tiles hold no marked token
            values = _adjust(values, mark, biases, settings)
    values = tl.where(values > -INFINITY, tl.minimum(values, LARGEST_LOGIT), -INFINITY)
    if len(source) > 3:
        bits, has_mask = source[3], source[4]
        words = tl.load(bits + (token_ids >> 5), mask=has_mask & (token_ids < VOCAB), other=0)
        is_allowed = ((words >> (token_ids & 31)) & 1) != 0
        masked = tl.where(is_allowed, tl.maximum(values, -LARGEST_LOGIT), -INFINITY)
        values = tl.where(has_mask, masked, values)
    return values


@triton.jit
def _adjust(
    values: tl.tensor, mark: tl.tensor, biases: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    slot = (mark >> BIAS_SHIFT) & (NUM_BIAS_SLOTS - 1)
    values += tl.load(biases + slot, mask=slot != 0, other=0.0)
    is_early = tl.load(settings + POSITION) < tl.load(settings + MIN_POSITION)
    values = tl.where(is_early & ((mark & ENDS) != 0), -INFINITY, values)

    count = (mark >> COUNT_SHIFT) & COUNT_MASK
    repetition = _load_float(settings + REPETITION_PENALTY)
    penalised = tl.where(values > 0, values / repetition, values * repetition)
    values = tl.where(((mark & IN_PROMPT) != 0) | (count > 0), penalised, values)
    values -= _load_float(settings + FREQUENCY_PENALTY) * count
    return values - tl.where(count > 0, _load_float(settings + PRESENCE_PENALTY), 0.0)


@triton.jit
def _loose_floor(
    settings: tl.tensor, tile_scores: tl.tensor, mass: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """A lower bound, from the summaries alone, on the scores that pass the filters."""
    floor = tl.maximum(_load_float(settings + LOG_MIN_P), LOWEST_SCORE)
    top_k, top_p = tl.load(settings + TOP_K), _load_float(settings + TOP_P)
    if top_k > 0:
        floor = tl.maximum(floor, _floor_of_maxima(tile_scores, top_k.to(tl.float32), False))
    elif _has_only_top_p(settings):
        # All tokens lighter than this together weigh less than what top_p leaves out.
        lightest = tl.minimum(tl.maximum((1 - top_p) * mass / VOCAB, 1e-30), 1.0)
        floor = tl.maximum(floor, tl.log(lightest))
        floor = tl.maximum(floor, _floor_of_maxima(tile_scores, top_p * mass, True))
    return floor


@triton.jit
def _floor_of_maxima(tile_scores: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """The highest floor at which the tiles' best tokens alone weigh `target`, or -inf."""
    others = tile_scores[None, :]
    kept = tl.where(others >= tile_scores[:, None], tl.exp(others) if BY_MASS else 1.0, 0.0)
    return tl.max(tl.where(tl.sum(kept, 1) >= target, tile_scores, -INFINITY))


@triton.jit
def _gather_candidates(
    source: tl.tuple,
    settings: tl.tensor,
    summaries: tl.tensor,
    best: tl.tensor,
    floor: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """List the tokens that reach `floor` in `scores` and `ids`, and count them."""
    inverse_temperature = _load_float(settings + INVERSE_TEMPERATURE)
    count = tl.zeros((), tl.int32)
    for tile in range((VOCAB + TILE - 1) // TILE):
        if (tl.load(summaries + 2 * tile) - best) * inverse_temperature >= floor:
            token_ids = tile * TILE + tl.arange(0, TILE)
            score = (_load_logits(source, settings, token_ids, VOCAB) - best) * inverse_temperature
            is_kept = score >= floor
            places = count + tl.cumsum(is_kept.to(tl.int32), 0) - 1
            tl.store(scores + places, score, mask=is_kept)
            tl.store(ids + places, token_ids, mask=is_kept)
            count += tl.sum(is_kept.to(tl.int32))
    tl.debug_barrier()  # other threads read the list
    return count


@triton.jit
def _exact_floor(
    settings: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    mass: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The lowest score that passes top_k and then top_p, which is of the mass that is left."""
    top_k, top_p = tl.load(settings + TOP_K), _load_float(settings + TOP_P)
    if top_k > 0:
        floor = _bisect(scores, count, floor, top_k.to(tl.float32), False, BLOCK)
    if top_p < 1:
        if not _has_only_top_p(settings):
            mass, _, _ = _weigh(scores, count, floor, True, BLOCK)
        floor = _bisect(scores, count, floor, top_p * mass, True, BLOCK)
    return floor


@triton.jit
def _bisect(
    scores: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor, from `low` up, that keeps a weight of `target`.

    Both ends snap to scores that occur, so the search ends as soon as one value is left.
    """
    high = tl.zeros((), tl.float32)
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)  # the two may be adjacent floats
        weight, lowest_kept, highest_dropped = _weigh(scores, count, middle, BY_MASS, BLOCK)
        if weight < target:
            high = highest_dropped
        else:
            low = lowest_kept
    return low


@triton.jit
def _weigh(
    scores: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The mass or number of candidates that reach `floor`, and the scores on either side of it."""
    weight = tl.zeros((), tl.float32)
    lowest_kept = tl.zeros((), tl.float32)
    highest_dropped = tl.full((), -INFINITY, tl.float32)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        score = tl.load(scores + places, mask=places < count, other=-INFINITY)
        is_kept = score >= floor
        weight += tl.sum(tl.where(is_kept, tl.exp(score) if BY_MASS else 1.0, 0.0))
        lowest_kept = tl.minimum(lowest_kept, tl.min(tl.where(is_kept, score, 0.0)))
        highest_dropped = tl.maximum(highest_dropped, tl.max(tl.where(is_kept, -INFINITY, score)))
    return weight, lowest_kept, highest_dropped


@triton.jit
def _draw_candidate(
    scores: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    key: tl.tuple,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    winner = tl.zeros((), tl.int32)
    winning = tl.full((), -INFINITY, tl.float32)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        score = tl.load(scores + places, mask=places < count, other=-INFINITY)
        token_ids = tl.load(ids + places, mask=places < count, other=0)
        noisy = tl.where(score >= floor, score + _noise(key, token_ids), -INFINITY)
        highest, place = tl.max(noisy, 0, return_indices=True)
        if highest > winning:
            winner, winning = tl.load(ids + start + place), highest
    return winner


@triton.jit
def _has_only_top_p(settings: tl.tensor) -> tl.tensor:
    return (tl.load(settings + TOP_K) == 0) & (_load_float(settings + LOG_MIN_P) == -INFINITY)


@triton.jit
def _noise_key(settings: tl.tensor, position: tl.tensor) -> tl.tuple:
    first = _mix(tl.load(settings + KEY_LOW).to(tl.uint32) ^ _mix(position.to(tl.uint32)))
    return first, _mix(tl.load(settings + KEY_HIGH).to(tl.uint32) ^ first)


@triton.jit
def _noise(key: tl.tuple, counters: tl.tensor) -> tl.tensor:
    return gumbel(_mix(_mix(counters.to(tl.uint32) ^ key[0]) ^ key[1]))


@triton.jit
def gumbel(bits: tl.tensor) -> tl.tensor:
    """From 32 random bits. The uniform draw is never 0 or 1, so the result is finite."""
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = tl.mul(word ^ (word >> 16), MIX_FIRST, sanitize_overflow=False)
    word = tl.mul(word ^ (word >> 15), MIX_SECOND, sanitize_overflow=False)
    return word ^ (word >> 15)


@triton.jit
def _load_float(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _finite(best: tl.tensor) -> tl.tensor:
    """Something to subtract that leaves all-masked logits at -inf."""
    return tl.where(best == -INFINITY, 0.0, best)

"""The settings that the sweep tries, as variations on those that lead so far."""

import itertools
from typing import TypeVar

from pagedkv.attention.tiles import rules
from pagedkv.attention.tiles.rules import DecodeTiles, HeadShape, PrefillTiles
from pagedkv.gpu.runtime import Hardware

Settings = TypeVar("Settings", DecodeTiles, PrefillTiles)

WARPS = (4, 8)
STAGES = (2, 3, 5, 7)


def split_kernels(card: Hardware, shape: HeadShape, start: DecodeTiles) -> list[DecodeTiles]:
    """The first stage. Smaller buffers pay only with more programs, so these vary together."""
    variations = _vary(
        start,
        keys=_around(start.keys),
        warps=WARPS,
        stages=STAGES[1:] if card.capability else (1, 2),
        transposed=(False, True),
        programs_per_sm=(1, 2),
    )
    return [each for each in variations if _fits(card, shape, each)]


def reduce_kernels(start: DecodeTiles) -> list[DecodeTiles]:
    return _vary(start, reduce_tile=_around(start.reduce_tile), reduce_warps=(1, 2, 4))


def schedules(card: Hardware, shape: HeadShape, start: DecodeTiles) -> list[DecodeTiles]:
    """What can change from call to call without compiling the two stages again."""
    variations = [
        *_vary(start, num_splits=(1, 2, 4, 16)),
        *_vary(start, programs_per_sm=(1, 2, 3, 4)),
        *_vary(start, min_keys=(32, 64, 128, 256, 512)),
        *_vary(start, reduce_programs_per_sm=(4, 8, 16)),
        *_vary(start, pack=(1, 2, 4)),
    ]
    return [each for each in variations if _fits(card, shape, each)]


def prefill_kernels(card: Hardware, shape: HeadShape, start: PrefillTiles) -> list[PrefillTiles]:
    variations = _vary(
        start,
        rows=_around(start.rows)[:-1],  # the rule's accumulator already fills the registers
        keys=_around(start.keys),
        warps=WARPS,
        stages=STAGES if card.capability else (1, 2),
    )
    return [each for each in variations if _fits(card, shape, each)]


def _vary(start: Settings, **choices: tuple[int, ...]) -> list[Settings]:
    return [
        start._replace(**dict(zip(choices, values, strict=True)))  # type: ignore[arg-type]
        for values in itertools.product(*choices.values())
    ]


def _around(size: int) -> tuple[int, ...]:
    return tuple(each for each in (size // 2, size, 2 * size) if each >= 16)


def _fits(card: Hardware, shape: HeadShape, settings: DecodeTiles | PrefillTiles) -> bool:
    """By the rules' own estimate, which holds for other block sizes and options than the swept."""
    buffers = max(1, settings.stages // 2 if card.capability else settings.stages)
    if isinstance(settings, DecodeTiles):
        rows = rules.padded(min(shape.group_size, settings.max_rows))
        programs = settings.programs_per_sm
    else:
        rows, programs = settings.rows, 1
    keys = buffers * settings.keys * rules._resident_bytes(shape)
    return programs * (rules._fixed_bytes(shape, rows) + keys) <= card.shared_memory

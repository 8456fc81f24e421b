"""Decode batches drawn at random, to see whether the rules hold beyond the listed cases."""

import math
import random

from pagedkv.tuning.cases import Case

HEADS = [(32, 8, 128), (16, 8, 128), (28, 4, 128), (64, 8, 128), (8, 1, 128), (32, 32, 128)]
MAX_BYTES = 2**30  # of K and V; past this, every kernel runs at the memory's speed


def decodes(seed: int, count: int = 40) -> list[Case]:
    generator = random.Random(seed)
    cases: dict[str, Case] = {}
    while len(cases) < count:
        case = Case(*generator.choice(HEADS), seq_lens=_lengths(generator))
        if case.num_bytes <= MAX_BYTES:
            cases[case.name] = case
    return [*cases.values()]


def _lengths(generator: random.Random) -> tuple[int, ...]:
    """Rows of one length, ragged rows, or a few long rows among many tiny ones."""

    def between(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    batch_size, longest = between(1, 512), between(128, 65536)
    kind = generator.choice(("equal", "ragged", "skewed"))
    if kind == "equal":
        return (longest,) * batch_size
    if kind == "ragged":
        return tuple(generator.randint(1, longest) for _ in range(batch_size))
    lengths = [longest] * between(1, 4) + [between(1, 128) for _ in range(batch_size)]
    generator.shuffle(lengths)
    return tuple(lengths)

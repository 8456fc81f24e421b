"""Check a merges.txt. One that is cut short still loads, and splits text into the wrong tokens."""

from collections.abc import Collection
from pathlib import Path

from pagedkv.engine.model.settings import read_text, warn
from pagedkv.errors import CheckpointError

_HEADER = "#version"


def plain_merges(path: Path, vocabulary: Collection[str]) -> str:
    """The file's pairs, without blank lines or stray spaces."""
    pairs = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        pair = [token for token in line.split(" ") if token]
        if not line.strip(" \t") or line.startswith(_HEADER):
            continue
        if len(pair) != 2 or any(token not in vocabulary for token in (*pair, "".join(pair))):
            raise CheckpointError(
                f"{path}, line {number}: {line[:80]!r} is not two tokens of the vocabulary that "
                "join into a third"
            )
        pairs.append(pair)
    made = {"".join(pair) for pair in pairs}
    lost = [token for token in vocabulary if token not in made and _is_a_pair(token, vocabulary)]
    if lost:
        problem = f"no line makes {lost[0]!r} (tokens without a line: {len(lost):,})"
        if not pairs:
            raise CheckpointError(f"{path} is empty, so {problem}")
        warn(f"{path} may be cut short, since {problem}")
    return "".join(f"{left} {right}\n" for left, right in [(f"{_HEADER}:", "0.2"), *pairs])


def _is_a_pair(token: str, vocabulary: Collection[str]) -> bool:
    return any(
        token[:cut] in vocabulary and token[cut:] in vocabulary for cut in range(1, len(token))
    )

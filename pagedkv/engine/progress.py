"""Say what a starting engine is doing: in the log, and as a bar if stderr is a terminal."""

import contextlib
import contextvars
import logging
import time
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from tqdm.auto import tqdm

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_has_bars = contextvars.ContextVar("has_bars", default=False)


@contextlib.contextmanager
def bars(are_wanted: bool) -> Iterator[None]:
    token = _has_bars.set(are_wanted)
    try:
        yield
    finally:
        _has_bars.reset(token)


@contextlib.contextmanager
def stage(what: str, total: int | None = None) -> Iterator[Any]:
    """Gives a tqdm, which leaves nothing on the screen."""
    logger.info("%s", what)
    start, disable = time.monotonic(), None if _has_bars.get() else True
    bar_format = None if total else "{desc}"
    with tqdm(desc=what, total=total, bar_format=bar_format, leave=False, disable=disable) as bar:
        yield bar
    logger.info("%s took %.1f s", what, time.monotonic() - start)


def counted(what: str, items: Collection[Item]) -> Iterator[Item]:
    with stage(what, len(items)) as bar:
        for item in items:
            yield item
            bar.update()

"""How much host memory this process can fill.

Linux grants more memory than a machine or a container has, and kills the process that fills it.
So an allocation that succeeds proves nothing.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
UNLIMITED = 2**63


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    page_cache: tuple[str, str]  # keys of memory.stat


_V1 = _CgroupFiles(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def most_bytes() -> int:
    """The machine's whole memory, or what the container's limit leaves if that is less."""
    if not hasattr(os, "sysconf"):  # Windows, which grants only what it has
        return UNLIMITED
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_room_under_limits()])


def free_bytes() -> int:
    """As `most_bytes`, but without pushing anything out to swap."""
    available = re.search(r"MemAvailable: *(\d+) kB", _read(PROC / "meminfo"))
    return min(most_bytes(), int(available[1]) * 1024 if available else UNLIMITED)


def _room_under_limits() -> Iterator[int]:
    """A limit on any ancestor of our cgroup binds too. The page cache gives way, so it is room."""
    for files, folder in _cgroups():
        limit = _read(folder / files.limit)
        if limit.isdigit():  # or else "max"
            stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            page_cache = sum(int(stats.get(key, 0)) for key in files.page_cache)
            yield max(0, int(limit) - int(_read(folder / files.usage) or 0) + page_cache)


def _cgroups() -> Iterator[tuple[_CgroupFiles, Path]]:
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            files, own = _V1 if controllers else _V2, Path(name.lstrip("/"))
            for group in (own, *own.parents):
                yield files, CGROUPS / files.mount / group


def _read(path: Path) -> str:
    """Empty where the system has no such file, or hides it, as a container does the host's."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""

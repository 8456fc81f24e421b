"""Memory limits, read from a made-up /proc and /sys/fs/cgroup."""

import pytest

from pagedkv import LLMEngine
from pagedkv.cache import KVCache, host_memory
from pagedkv.errors import InvalidArgumentError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MIB = 2**20


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)

    def write(cgroup, files):
        for name, content in {"proc/self/cgroup": cgroup, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("cgroup", "files", "room"),
    [
        ("0::/", {"memory.max": 900, "memory.current": 200}, 700),
        ("0::/", {"memory.max": 900, "memory.current": 950}, 0),
        (
            "0::/",
            {"memory.max": 900, "memory.current": 800, "memory.stat": "anon 5\ninactive_file 300"},
            400,
        ),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 500}, 500),
        ("0::/job/step", {"job/step/memory.max": 300, "job/memory.max": 500}, 300),
        (
            "5:cpu:/other\n4:memory:/docker/hidden\n0::/",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 100},
            800,
        ),
    ],
    ids=["v2", "over", "page cache", "parent's limit", "own limit", "v1"],
)
def test_the_room_under_a_limit(system, cgroup, files, room):
    system(cgroup, files)
    assert host_memory.most_bytes() == host_memory.free_bytes() == room


def test_memory_that_others_use_is_not_free_but_may_be_asked_for(system):
    system("0::/", {"memory.max": "max", "proc/meminfo": "MemFree: 1 kB\nMemAvailable:   3 kB"})
    assert host_memory.free_bytes() == 3072
    assert KVCache(1, 1, 1024, 1, 128, device="cpu").nbytes == MIB


def test_a_cache_past_the_limit_is_refused(system):
    system("0::/", {"memory.max": MIB - 1})
    with pytest.raises(InvalidArgumentError, match="1,048,576 bytes"):
        KVCache(1, 1, 1024, 1, 128, device="cpu")


def test_the_default_pool_takes_at_most_half_of_the_room(system):
    def num_blocks(**options):
        return LLMEngine("toy", device="cpu", **options).stats().num_blocks

    assert num_blocks() == 1024
    in_one_mib = num_blocks(kv_cache_memory_bytes=MIB)
    system("0::/", {"memory.max": 5 * MIB, "memory.current": 3 * MIB})
    with pytest.warns(RuntimeWarning, match="not 16,384, since only 2 MiB are free"):
        assert num_blocks() == in_one_mib
    assert num_blocks(num_blocks=in_one_mib + 1) == in_one_mib + 1
    system("0::/", {"memory.current": 5 * MIB - 10_000})
    with pytest.raises(InvalidArgumentError, match="no memory is left"):
        num_blocks()

"""A folder of blocks, under a size limit, a full disk, `kill -9` and other processes."""

import os
import signal
import stat
import subprocess
import sys

import pytest

from pagedkv.cache import FolderStore
from pagedkv.errors import InvalidArgumentError
from tests.test_layout import ROOT

PRELUDE = """
import os, resource, signal, sys
from pagedkv.cache import FolderStore
store = FolderStore(sys.argv[1], max_bytes=20_000)
"""


def name(number):
    return f"{number:064x}"


def child(program, *arguments):
    command = [sys.executable, "-c", PRELUDE + program, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.kv"))


def test_the_least_recently_used_go_and_other_files_stay(tmp_path):
    store = FolderStore(tmp_path / "new", max_bytes=1000)
    (store.path / "notes.kv.txt").write_bytes(bytes(5000))
    for number in range(10):
        store.put(name(number), bytes(100))
        os.utime(store.path / f"{name(number)}.kv", (number, number))
    assert store.get(name(0)) == bytes(100)
    FolderStore(store.path, max_bytes=1000).put(name(10), bytes(100))
    assert [number for number in range(11) if name(number) not in store] == [1, 2]
    assert store.get(name(1)) is None
    assert (store.path / "notes.kv.txt").exists()
    ours = [path for path in store.path.iterdir() if path.suffix != ".txt"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in ours} == {0o600}
    assert stat.S_IMODE(store.path.stat().st_mode) == 0o700


@pytest.mark.parametrize("usage", [b"", b"-5", b"\xff", b"9" * 5000])
def test_a_damaged_count_is_taken_again(tmp_path, usage):
    store = FolderStore(tmp_path, max_bytes=250)
    for number in range(5):
        store.put(name(number), bytes(100))
        (tmp_path / "pagedkv.usage").write_bytes(usage)
    assert size_of(tmp_path) == 200


def test_a_name_stays_in_the_folder_and_a_strangers_file_is_not_read(tmp_path, monkeypatch):
    store = FolderStore(tmp_path)
    with pytest.raises(InvalidArgumentError, match="hex digits"):
        store.put("../a", b"")
    store.put(name(1), b"a")
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="another user"):
        store.get(name(1))


@pytest.mark.parametrize("is_killed", [True, False], ids=["kill -9", "full disk"])
def test_half_a_write_leaves_nothing_to_find(tmp_path, is_killed):
    program = f"""
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
if {is_killed}:
    from pathlib import Path
    Path.unlink = lambda path, missing_ok: path.exists() and os.kill(os.getpid(), signal.SIGKILL)
try:
    store.put({name(1)!r}, bytes(10_000))
except OSError:
    sys.exit(3)
"""
    assert child(program, tmp_path).wait() == (-signal.SIGKILL if is_killed else 3)
    assert (tmp_path / "pagedkv.partial").exists() == is_killed
    store = FolderStore(tmp_path)
    assert name(1) not in store
    store.put(name(1), b"whole")
    assert store.get(name(1)) == b"whole"
    assert not (tmp_path / "pagedkv.partial").exists()


def test_processes_share_a_folder_and_its_limit(tmp_path):
    program = """
for turn in range(100):
    number = turn * int(sys.argv[2]) % 50
    store.put(f"{number:064x}", bytes([number]) * 1000)
    assert store.get(f"{49 - number:064x}") in (None, bytes([49 - number]) * 1000)
"""
    children = [child(program, tmp_path, stride) for stride in (1, 7)]
    assert [each.wait() for each in children] == [0, 0]
    assert 17_000 <= size_of(tmp_path) <= 20_000

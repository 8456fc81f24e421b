import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.engine.model.conftest import save_checkpoint, write_config  # noqa: F401


@pytest.fixture
def leaves_nothing(tmp_path_factory, monkeypatch):
    """The test must end every process that it has started, and remove the ranks' folder."""
    folder = tmp_path_factory.mktemp("ranks")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    before = set(psutil.Process().children(recursive=True))
    yield
    left = set(psutil.Process().children(recursive=True)) - before
    for process in left:
        process.kill()
    assert not left
    assert not list(folder.glob("pagedkv-ranks-*"))


@pytest.fixture(autouse=True)
def hears_ctrl_c():
    """A test runner that was started in the background ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)

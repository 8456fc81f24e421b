import pytest

from pagedkv.attention.tiles import tuned


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """An empty folder for the user's tables."""
    monkeypatch.setenv("PAGEDKV_TUNING_DIR", str(tmp_path / "user"))
    tuned.reload()
    yield
    tuned.reload()

import pytest

from pagedkv.attention.tiles import table, tuned


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Empty folders for the user's tables and the shipped ones."""
    monkeypatch.setenv("PAGEDKV_TUNING_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(table, "SHIPPED", tmp_path / "shipped")
    tuned.reload()
    yield
    tuned.reload()

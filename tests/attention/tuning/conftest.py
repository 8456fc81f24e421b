import pytest

from pagedkv.attention.tuning import lookup, table


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Empty folders for the user's tables and the shipped ones."""
    monkeypatch.setenv("PAGEDKV_TUNING_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(table, "SHIPPED", tmp_path / "shipped")
    lookup.reload()
    yield
    lookup.reload()

import pytest

pytest.importorskip("triton")

from pagedkv.attention.tiles import prefixes as tiles


@pytest.fixture
def eager_to_cascade(monkeypatch):
    """Costs at which the smallest batch is worth a cascade."""
    monkeypatch.setattr(tiles, "MIN_GAIN_BYTES", 0)
    monkeypatch.setattr(tiles, "CASCADE_COST", 1)
    monkeypatch.setattr(tiles, "MEMBER_COST", 0)
    monkeypatch.setattr(tiles, "pass_cost", lambda shape: 1.25)

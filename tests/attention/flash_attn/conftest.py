import pytest

from pagedkv.attention import backends


@pytest.fixture
def each_backend(backend, monkeypatch):
    """The functions have no `backend` argument, so make each one the device's default in turn."""
    monkeypatch.setattr(backends, "canonical_name", lambda name, device: backend)

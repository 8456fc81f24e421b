"""Each test of a live server runs on `create_app` alone, and across `pagedkv serve`'s link."""

import pytest


def pytest_generate_tests(metafunc):
    if {"serve", "serve_scripted"} & vars(metafunc.module).keys():
        ways = ["direct", pytest.param("linked", marks=pytest.mark.slow)]
        metafunc.parametrize("way", ways, indirect=True, scope="module")


@pytest.fixture(scope="module", autouse=True)
def way(request):
    """A fixture that keeps a server for a whole module must ask for this one."""
    if (name := getattr(request, "param", None)) is None:
        yield None
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.server.live.IS_LINKED", name == "linked")
        yield name

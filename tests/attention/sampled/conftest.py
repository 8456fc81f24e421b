import pytest


@pytest.fixture(params=["prop", "flash"])
def method(request):
    return request.param

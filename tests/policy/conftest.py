import pytest

from support.model import Model


@pytest.fixture(params=[True, False], ids=["with a transcript", "screen only"])
def model(request):
    return Model(is_recorded=request.param)

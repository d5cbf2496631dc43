import pytest

from tests.durability.model_server import serve_model
from tests.stores.support import create_store_location


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    return create_store_location(request.param, request)


@pytest.fixture
def model():
    with serve_model() as model:
        yield model

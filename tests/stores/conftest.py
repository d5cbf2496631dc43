import pytest

from tests.stores.support import create_schema_dsn, create_store_location


@pytest.fixture(params=["sqlite", "postgres"])
def location(request):
    return create_store_location(request.param, request)


@pytest.fixture
def dsn(postgres):
    return create_schema_dsn(postgres)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"

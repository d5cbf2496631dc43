"""Fixtures for the model catalog tests."""

from datetime import UTC, datetime

import pytest

from agentloop.providers.catalog import prices


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    monkeypatch.setattr(prices, "time", datetime(2026, 6, 1, tzinfo=UTC).timestamp)


@pytest.fixture
def anyio_backend():
    return "asyncio"

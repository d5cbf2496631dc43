from functools import cache

import pytest

from tests.budgets.conftest import token_counters  # noqa: F401


@pytest.fixture
def anyio_backend():
    return "asyncio"  # these runs are long, and compaction does not depend on the backend


@pytest.fixture(scope="session")
def tokenizers(token_counters):  # noqa: F811
    """Memoized token counters, since each request repeats the text of the previous one."""
    return {name: cache(count_tokens) for name, count_tokens in token_counters.items()}

import pytest

from agentloop.testing import virtual_time


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Use virtual time, except in tests marked `threads`: a virtual clock ignores threads."""
    uses_threads = request.node.get_closest_marker("threads")
    return request.param if uses_threads else virtual_time(request.param)

import pytest

from agentloop.providers import connect


@pytest.fixture(params=["asyncio-httpx", "asyncio-aiohttp", "trio-httpx"])
def backend_and_transport(request):
    return request.param.split("-")


@pytest.fixture
def connect_chat(backend_and_transport):
    return lambda url, **options: connect(
        "openai-chat:m", base_url=url, transport=backend_and_transport[1], **options
    )

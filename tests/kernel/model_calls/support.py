"""Helpers for the model call tests."""

import anyio

from agentloop.provider import Provider
from agentloop.testing import Fault

SERVER_FAULT = Fault("server", "Oops.", 500)


class ChunkProvider(Provider):
    """A provider that yields `chunks`, raising each exception and sleeping for each integer."""

    name = "raw:model"

    def __init__(self, *chunks):
        self.chunks = chunks

    async def stream(self, request):
        for chunk in self.chunks:
            if isinstance(chunk, Exception):
                raise chunk
            if isinstance(chunk, int):
                await anyio.sleep(chunk)
            else:
                yield chunk

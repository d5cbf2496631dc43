"""Compaction is unaffected by interrupting and resuming a run."""

from dataclasses import replace

import httpx
import pytest

from agentloop import AgentLoop
from agentloop.stores import SqliteStore
from tests.compaction.scenario import (
    ReaderModel,
    ReadingScenario,
    create_page_source,
    create_reading_job,
)
from tests.providers.strict_server import PROTOCOLS, StrictServer


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_resumed_run_sends_same_requests_as_uninterrupted_run(protocol, tmp_path):
    get_page = create_page_source(sizes=[1_000])
    uninterrupted = await ReadingScenario(protocol, ReaderModel(90), 8_000).run(get_page)
    server = StrictServer(protocol, ReaderModel(90), window=8_000)
    failure_indexes, termination_kinds = {25, 50, 75}, []

    def handle_request(request, original_handler=server.handle_request):
        if len(server.requests) in failure_indexes and b"read_result" in request.content:
            failure_indexes.remove(len(server.requests))
            return httpx.Response(401, json={"error": {"message": "The key has expired."}})
        return original_handler(request)

    server.handle_request = handle_request
    job = replace(create_reading_job(get_page, 90), run_id="audit")
    for _ in range(4):
        async with SqliteStore(tmp_path / "runs.db") as store:
            loop = AgentLoop(server.connect(context_window=8_000), store=store)
            termination_kinds.append((await loop.run_node(job)).termination.kind)
    assert termination_kinds == [*["provider_error"] * 3, "completed"]
    assert len(uninterrupted.compactions) >= 4
    assert [request.blocks for request in server.requests] == [
        request.blocks for request in uninterrupted.server.requests
    ]

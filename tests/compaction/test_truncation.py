"""Tool results that the kernel truncates, and input that the server truncates."""

import re

import pytest

from agentloop import AgentLoop, InputDropped, Usage
from tests.compaction.scenario import (
    REASONING,
    ReaderModel,
    create_page_source,
    create_reading_job,
)
from tests.providers.strict_server import PROTOCOLS, Reply, StrictServer

parametrize_protocols = pytest.mark.parametrize("protocol", PROTOCOLS)


@parametrize_protocols
async def test_following_truncation_markers_reads_entire_result(protocol):
    get_page, chunks, read_arguments = create_page_source(["chinese"], [60_000]), [], {}

    def reply_to(request):
        if not request.tools:
            return "Reading page 0."
        if not request.results:
            return Reply(calls=[("read_page", {"number": 0})])
        if marker := re.search(
            r'\n\[.* cut here.*call_id="(.+)", offset=(\d+)', request.results[-1]
        ):
            chunk, read_arguments["call_id"], offset = (
                request.results[-1][: marker.start()],
                *marker.groups(),
            )
        else:
            chunk, _, footer = request.results[-1].partition("\n[")
            offset = footer.removesuffix(".]").rpartition(" ")[2]
        chunks.append(chunk)
        if not offset:
            return "Done."
        return Reply(calls=[("read_result", {**read_arguments, "offset": int(offset)})])

    server = StrictServer(protocol, reply_to, window=8_000)
    result = await AgentLoop(server.connect(context_window=8_000)).run_node(
        create_reading_job(get_page, 100)
    )
    assert (result.unwrap(), server.rejections, server.overflow_count) == ("Done.", [], 0)
    assert "".join(chunks) == get_page(0)
    assert not all(
        request.extends_previous for request in server.requests[1:]
    )  # a compaction occurred


@parametrize_protocols
@pytest.mark.parametrize("reasoning", ["", REASONING], ids=["plain", "reasoning"])
@pytest.mark.parametrize("size", [400, 2_000])
async def test_silent_input_truncation_by_server_is_detected(protocol, reasoning, size):
    model, input_sizes, detected_sizes = ReaderModel(60, reasoning=reasoning), [], []

    def truncate_and_reply(request):
        input_sizes.append(request.usage.input_tokens)
        request.usage = Usage(min(input_sizes[-1], 4_096))
        return model(request)

    def record_detection(event):
        if isinstance(event, InputDropped):
            detected_sizes.append(input_sizes[-1])

    loop = AgentLoop(
        StrictServer(protocol, truncate_and_reply).connect(), on_event=record_detection
    )
    await loop.run_node(create_reading_job(create_page_source(sizes=[size]), 60))
    assert detected_sizes
    assert 4_096 < detected_sizes[0] < 5_300
    assert (len(detected_sizes), max(input_sizes[-20:]) < 4_096) == (1, True)

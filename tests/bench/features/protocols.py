"""Benchmarks of the four protocols: a turn, and a streamed chunk with its vendor's actual fields.

An in-memory response measures the adapter and the loop. A socket adds the transport, which reads
one HTTP chunk per event from a loopback server in another process.
"""

import json
import multiprocessing
import socket
from contextlib import contextmanager
from functools import cache, partial

import httpx

from agentloop import AgentLoop, NodeInput, NodeSpec, Usage
from agentloop.providers import connect
from tests.bench.features.meter import Feature
from tests.bench.features.runs import assert_calls_succeeded
from tests.bench.stores import build_job
from tests.providers.strict_protocols import DIALECTS
from tests.providers.strict_server import Reply
from tests.providers.support import VENDORS, build_stream_handler, connect_mock, drop_final_events

WORD = " word"
TEXT_EVENTS = {
    "openai-chat": {
        "id": "chatcmpl-" + "x" * 29,
        "object": "chat.completion.chunk",
        "created": 1_800_000_000,
        "model": "gpt-4o-2024-08-06",
        "service_tier": "default",
        "system_fingerprint": "fp_0123456789",
        "choices": [
            {"index": 0, "delta": {"content": WORD}, "logprobs": None, "finish_reason": None}
        ],
        "usage": None,
        "obfuscation": "x" * 9,
    },
    "openai-responses": {
        "type": "response.output_text.delta",
        "content_index": 0,
        "delta": WORD,
        "item_id": "msg_" + "x" * 50,
        "logprobs": [],
        "obfuscation": "x" * 9,
        "output_index": 0,
        "sequence_number": 1000,
    },
    "anthropic": {
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "text_delta", "text": WORD},
    },
    "gemini": {
        "candidates": [{"content": {"parts": [{"text": WORD}], "role": "model"}, "index": 0}],
        "usageMetadata": {
            "promptTokenCount": 13,
            "candidatesTokenCount": 800,
            "totalTokenCount": 813,
            "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 13}],
        },
        "modelVersion": "gemini-2.5-flash",
        "responseId": "x" * 23,
    },
}


@cache
def build_text_stream(protocol, chunk_count):
    dialect = DIALECTS[protocol]()
    events = list(dialect.iter_events(Reply("Hi"), Usage(13, 800), "0"))
    has_block_end_event = protocol in ("anthropic", "openai-responses")
    insert_index = len(drop_final_events(protocol, events)) - has_block_end_event
    event = TEXT_EVENTS[protocol]
    event_line = f"event: {event['type']}\n" if "type" in event else ""
    text_chunk = f"{event_line}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
    return [
        *map(dialect.encode_event, events[:insert_index]),
        *[text_chunk] * chunk_count,
        *map(dialect.encode_event, events[insert_index:]),
    ]


def handle_connections(listener):
    headers = b"HTTP/1.1 200 OK\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n"
    while True:
        with listener.accept()[0] as connection:
            request = b""
            while not request.endswith(b"]}"):
                request += connection.recv(1 << 16)
            _, protocol, chunk_count, _ = request.decode().split("/", 3)
            chunks = [*build_text_stream(protocol, int(chunk_count)), b""]
            body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
            connection.sendall(headers + body)


@contextmanager
def serve_chunks():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(
            target=handle_connections, args=[listener]
        )
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.terminate()
            server.join()


async def measure_chunks(protocol, origin, transport, meter, size):
    model, url = f"{VENDORS[protocol]}:m", f"{origin}/{protocol}/{size}"
    if transport is None:
        handler = build_stream_handler(*build_text_stream(protocol, size))
        provider = connect_mock(model, handler, base_url=url)
    else:
        provider = connect(model, base_url=url, transport=transport)
    result = await meter.measure_job(AgentLoop(provider), NodeInput(NodeSpec("reader"), "Talk."))
    assert result.output.count(WORD) == size


@cache
def build_response_bodies(protocol, turn_count):
    dialect = DIALECTS[protocol]()
    replies = [
        *(Reply(calls=[("fetch", f'{{"page": {page}}}')]) for page in range(1, turn_count)),
        Reply("Done."),
    ]
    bodies = []
    for turn, reply in enumerate(replies, 1):
        events = dialect.iter_events(reply, Usage(300 * turn, 20), str(turn))
        bodies.append(b"".join(map(dialect.encode_event, events)))
    return bodies


async def measure_turns(protocol, meter, size):
    bodies = iter(build_response_bodies(protocol, size))
    provider = connect_mock(
        f"{VENDORS[protocol]}:m",
        lambda _: httpx.Response(200, content=next(bodies)),
        base_url="http://bench.test/v1",
        context_window=10**7,
    )
    assert_calls_succeeded(await meter.measure_job(AgentLoop(provider), build_job(size)), size - 1)


def iter_features(origin):
    for protocol in VENDORS:
        measure_in_memory, measure_httpx, measure_aiohttp = (
            partial(measure_chunks, protocol, origin, transport)
            for transport in (None, "httpx", "aiohttp")
        )
        yield Feature(f"{protocol}, from memory", "turn", 20, partial(measure_turns, protocol))
        yield Feature(f"{protocol}, from memory", "chunk", 1000, measure_in_memory)
        yield Feature(f"{protocol}, httpx", "chunk", 1000, measure_httpx)
        yield Feature(f"{protocol}, aiohttp", "chunk", 1000, measure_aiohttp, ("asyncio",))

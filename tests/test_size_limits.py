"""Each documented size limit is enforced within bounded memory and CPU time.

Each case runs in a subprocess, which executes this module under resource limits.
"""

import json
import resource
import subprocess
import sys
from itertools import repeat
from pathlib import Path

import anyio
import httpx
import pytest

from agentloop import AgentLoop, NodeInput, NodeSpec, Tuning, tool
from tests.providers.strict_server import PROTOCOLS, Reply, StrictServer
from tests.providers.support import VENDORS, connect_mock, encode_sse

ROOT = Path(__file__).parents[1]
MEMORY_BYTES = 768 << 20
CPU_SECONDS = 30


TEXT_EVENTS = {
    "openai-chat": lambda text: {"choices": [{"delta": {"content": text}}]},
    "openai-responses": lambda text: {"type": "response.output_text.delta", "delta": text},
    "anthropic": lambda text: {
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "text_delta", "text": text},
    },
    "gemini": lambda text: {"candidates": [{"content": {"parts": [{"text": text}]}}]},
}


def connect_stream(protocol, first_block, repeated_block=None):
    async def iter_blocks():
        yield first_block
        for block in repeat(repeated_block) if repeated_block else ():
            yield block

    return connect_mock(
        f"{VENDORS[protocol]}:m",
        lambda _: httpx.Response(200, content=iter_blocks()),
        base_url="http://model.test/v1",
    )


def connect_scripted(protocol, *turns):
    server = StrictServer(
        protocol,
        lambda recorded: turns[min(recorded.number, len(turns) - 1)],
        count_tokens=lambda text: len(text) // 50,
    )
    return server.connect(context_window=1_000_000)


def build_batch_reply(size):
    return Reply(calls=[("note", {"value": n}) for n in range(size)])


def build_nested_arguments(depth):
    return '{"value":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def connect_infinite_state(protocol):
    """Return a provider that streams reasoning state, which the reply size limit never counts."""
    large_text = "x" * 60_000
    block = {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking"}}
    delta = {"type": "signature_delta", "signature": large_text}
    item = {"type": "reasoning", "encrypted_content": large_text}
    event = {
        "openai-chat": {"choices": [{"delta": {"reasoning_details": [{"data": large_text}]}}]},
        "openai-responses": {"type": "response.output_item.done", "item": item},
        "anthropic": {"type": "content_block_delta", "index": 0, "delta": delta},
        "gemini": {"candidates": [{"content": {"parts": [{"thoughtSignature": large_text}]}}]},
    }[protocol]
    return connect_stream(protocol, encode_sse(block), encode_sse(event))


def connect_dense_event(protocol):
    return connect_stream(
        protocol, b'data: {"x":[' + b"{}," * 5_000_000 + b"{}]}\n\n", b"x" * 65_536
    )


REASONING_DETAILS_EVENT = encode_sse(
    {"choices": [{"delta": {"reasoning": "x", "reasoning_details": [{}] * 9000}}]}
)
ERROR, DONE = "provider_error", "completed"
CASES = {  # (provider factory, termination kind, expected message text, executed call count)
    "infinite line": (
        lambda protocol: connect_stream(protocol, b"data: ", b"x" * 65_536),
        ERROR,
        "16 MiB",
        0,
    ),
    "infinite event": (
        lambda protocol: connect_stream(protocol, b"", b"data: xxx\n" * 6000),
        ERROR,
        "16 MiB",
        0,
    ),
    "infinite JSON body": (
        lambda protocol: connect_stream(protocol, b"[\n", (b'"%b",\n' % (b"x" * 200)) * 300),
        *(ERROR, "16 MiB", 0),
    ),
    "dense event": (connect_dense_event, ERROR, "16 MiB", 0),
    "infinite state": (connect_infinite_state, ERROR, "MiB", 0),
    "infinite state fragments": (
        lambda _: connect_stream("openai-chat", b"", REASONING_DETAILS_EVENT),
        ERROR,
        "parts",
        0,
    ),
    "infinite reply": (
        lambda protocol: connect_stream(
            protocol, b"", encode_sse(TEXT_EVENTS[protocol]("word " * 1000))
        ),
        *(ERROR, "8,388,608 characters", 0),
    ),
    "infinite reply of single characters": (
        lambda protocol: connect_stream(
            protocol, b"", encode_sse(TEXT_EVENTS[protocol]("x")) * 500
        ),
        *(ERROR, "500,000 chunks", 0),
    ),
    "deeply nested event": (
        lambda protocol: connect_stream(protocol, encode_sse(b"[" * 1_000_000)),
        ERROR,
        "not JSON",
        0,
    ),
    "arguments at the nesting limit": (
        lambda protocol: connect_scripted(
            protocol, Reply(calls=[("note", build_nested_arguments(64))]), "Done."
        ),
        *(DONE, "", 1),
    ),
    "arguments above the nesting limit": (
        lambda protocol: connect_scripted(
            protocol, Reply(calls=[("note", build_nested_arguments(65))]), "Done."
        ),
        *(DONE, "deeper than 64 levels", 0),
    ),
    "512 calls": (
        lambda protocol: connect_scripted(protocol, build_batch_reply(512), "Done."),
        DONE,
        "",
        512,
    ),
    "1,025 calls": (
        lambda protocol: connect_scripted(protocol, build_batch_reply(1025), "Done."),
        ERROR,
        "1,024 tool calls",
        0,
    ),
}


async def run_case(case):
    @tool(read_only=True)
    async def note(value: object) -> str:
        executed_calls.append(value)
        return "Noted."

    for protocol in PROTOCOLS:
        executed_calls = []
        loop = AgentLoop(CASES[case][0](protocol), tuning=Tuning(backoff=0.001))
        result = await loop.run_node(NodeInput(NodeSpec("taker", tools=[note]), "Take notes."))
        messages = [
            result.termination.message,
            *(receipt.result for receipt in result.receipts[:1]),
        ]
        print(json.dumps([result.termination.kind, " ".join(messages), len(executed_calls)]))


@pytest.mark.parametrize("case", CASES)
def test_size_limit_is_enforced_on_every_protocol_in_bounded_memory_and_time(case):
    command = [sys.executable, "-m", "tests.test_size_limits", case]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    _, expected_kind, expected_text, expected_call_count = CASES[case]
    for protocol, line in zip(PROTOCOLS, process.stdout.splitlines(), strict=True):
        termination_kind, message, call_count = json.loads(line)
        assert (termination_kind, expected_text in message, call_count) == (
            expected_kind,
            True,
            expected_call_count,
        ), (protocol, message)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    anyio.run(run_case, sys.argv[1])

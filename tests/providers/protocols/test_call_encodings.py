"""Any encoding of one reply runs the same calls, once each and with their whole arguments."""

import json
import random

import httpx
import pytest

from agentloop import AgentLoop, NodeInput, NodeSpec, Tuning, tool
from agentloop.values.usage import Usage
from tests.providers.protocols.call_encodings import ENCODERS, OPTIONS, TEXT, Call
from tests.providers.strict_protocols import DIALECTS
from tests.providers.strict_server import PROTOCOLS, Reply
from tests.providers.support import VENDORS, connect_mock, encode_sse

CALLS = [
    Call("send_email", {"to": "zoë@例え.jp", "body": '\\frac{a}{b} {} "🙂"'}),
    Call("send_email", {"to": "bob", "meta": {"a b": [{"x": 1}, {"x": None}], "urgent": True}}),
    Call("send_sms", {"to": "12"}),
    Call("flush", {}),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def sort_calls(calls):
    return sorted(calls, key=lambda call: json.dumps([call.name, call.arguments], sort_keys=True))


class Harness:
    """Runs a loop whose first response is given, and whose later responses are plain text."""

    def __init__(self, protocol):
        # Every parameter has a default, so a call that loses its arguments would still run.
        def create_tool(name):
            async def record_call(to: str = "", body: str = "", meta: dict | None = None) -> str:
                arguments = {"to": to, "body": body, "meta": meta}
                self.executed_calls.append(Call(name, {k: v for k, v in arguments.items() if v}))
                return "Done."

            record_call.__name__ = name
            return tool(record_call)

        dialect = DIALECTS[protocol]()
        dialect.next_binding = ("", None)
        events = dialect.iter_events(Reply("Sent."), Usage(90_000, 3), "0")
        last_body = b"".join(map(dialect.encode_event, events))

        def handle_request(request):
            content, self.first_content = self.first_content, last_body
            return httpx.Response(200, content=content)

        provider = connect_mock(f"{VENDORS[protocol]}:m", handle_request)
        self.loop = AgentLoop(provider, tuning=Tuning(backoff=1e-6))
        self.spec = NodeSpec("sender", tools=[*map(create_tool, {call.name for call in CALLS})])

    async def run_calls(self, content):
        self.first_content, self.executed_calls = content, []
        self.result = await self.loop.run_node(NodeInput(self.spec, "Send them."))
        assert self.result.output in ("Sent.", TEXT), self.result.termination
        return sort_calls(self.executed_calls)


def iter_encodings(protocol, rng, count):
    encode_reply, is_decodable = ENCODERS[protocol]
    while count:
        options = {name: rng.choice(values) for name, values in OPTIONS[protocol].items()}
        if is_decodable(options):
            count -= 1
            calls = rng.sample(CALLS, len(CALLS))
            yield options, encode_reply(calls, rng, options)


async def iter_until_disconnect(data):
    yield data
    raise httpx.ReadError("Connection reset.")


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_each_encoding_runs_each_call_once_with_its_whole_arguments(protocol):
    harness = Harness(protocol)
    for options, events in iter_encodings(protocol, random.Random(protocol), 120):
        assert await harness.run_calls(encode_sse(*events)) == sort_calls(CALLS), options
        assert [receipt.status for receipt in harness.result.receipts] == ["ok"] * 4, options


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_cut_encoding_runs_no_call(protocol):
    harness, rng = Harness(protocol), random.Random(protocol)
    for options, events in iter_encodings(protocol, rng, 60):
        data = encode_sse(*events).rstrip()
        boundary = len(encode_sse(*events[: rng.randrange(len(events))]))
        data = data[: rng.choice([boundary, rng.randrange(len(data)), len(data) - 1])]
        content = rng.choice([data, iter_until_disconnect(data)])
        assert await harness.run_calls(content) == [], options

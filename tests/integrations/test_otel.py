"""Spans and metrics, checked through the official SDK's in-memory exporters."""

import gc
import json
import weakref
from dataclasses import replace

import anyio
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from agentloop import AgentLoop, Budget, CallStarted, NodeInput, NodeSpec, Usage, tool
from agentloop.integrations.otel import OpenTelemetrySink
from agentloop.provider import Finish
from agentloop.providers import Price
from agentloop.store import StoreError
from agentloop.stores import MemoryStore
from agentloop.testing import Fault, Reply, ScriptedProvider, call, fake_tool, virtual_time
from agentloop.tools import delegate
from tests.testing.transcripts.cases import CASES, PROMPT


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return virtual_time(request.param)


class Telemetry(SimpleSpanProcessor):
    def __init__(self):
        super().__init__(InMemorySpanExporter())
        self.span_refs, self.sinks, self.errors = [], [], []
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(self)
        self.reader = InMemoryMetricReader()
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)

    def on_start(self, span, parent_context=None):
        self.span_refs.append(weakref.ref(span))

    def create_sink(self, **options):
        sink = OpenTelemetrySink(
            tracer_provider=self.tracers, meter_provider=self.meters, **options
        )
        self.sinks.append(sink)

        def call_sink(event):  # the loop only logs sink exceptions, so collect them
            try:
                sink(event)
            except Exception as error:
                self.errors.append(error)

        call_sink.enter_tool_context = sink.enter_tool_context
        return call_sink

    def get_spans(self, prefix=""):
        return [
            span for span in self.span_exporter.get_finished_spans() if span.name.startswith(prefix)
        ]

    def get_span_path(self, span):
        parents = [
            other for other in self.get_spans() if span.parent and other.context == span.parent
        ]
        return (*self.get_span_path(parents[0]), span.name) if parents else (span.name,)

    def get_data_points(self, name):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [
            point
            for metric in scope.metrics
            if metric.name == name
            for point in metric.data.data_points
        ]

    def sum_chat_attribute(self, attribute):
        return sum(span.attributes.get(attribute, 0) for span in self.get_spans("chat"))

    def get_error_types(self, prefix):
        return [span.attributes.get("error.type") for span in self.get_spans(prefix)]


@pytest.fixture
def otel(caplog):
    """After every test, each span has ended once and the sink has no reference to it."""
    telemetry = Telemetry()
    yield telemetry
    assert not telemetry.errors
    assert not caplog.get_records("call")  # the SDK logs a bad attribute or a second end
    assert len(telemetry.get_spans()) == len(telemetry.span_refs)
    if any(span() for span in telemetry.span_refs):
        gc.collect()
    assert not any(span() for span in telemetry.span_refs)
    assert not any(sink._agents or sink._prompts for sink in telemetry.sinks)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
async def test_spans_and_metrics_match_the_result_usage(otel, case):
    loop = AgentLoop(case.create_provider(), on_event=otel.create_sink(content=True))
    result = await loop.run_node(NodeInput(case.create_spec(), PROMPT))
    [agent] = otel.get_spans("invoke_agent")
    for key, name in [
        ("input_tokens", "input_tokens"),
        ("output_tokens", "output_tokens"),
        ("cache_read_tokens", "cache_read.input_tokens"),
        ("cache_write_tokens", "cache_write.input_tokens"),
        ("reasoning_tokens", "reasoning.output_tokens"),
    ]:
        tokens = getattr(result.usage, key)
        assert otel.sum_chat_attribute(f"gen_ai.usage.{name}") == tokens
        assert agent.attributes.get(f"gen_ai.usage.{name}", 0) == tokens
        assert (
            sum(
                point.value
                for point in otel.get_data_points(f"gen_ai.client.inference.usage.{name}")
            )
            == tokens
        )
    assert (
        otel.sum_chat_attribute("agentloop.usage.estimated_tokens") == result.usage.estimated_tokens
    )
    assert len(otel.get_spans("chat")) == len(case.load_answers())
    statuses = [span.attributes["agentloop.tool.status"] for span in otel.get_spans("execute_tool")]
    assert sorted(statuses) == sorted(receipt.status for receipt in result.receipts)
    assert agent.attributes["agentloop.termination"] == case.kind
    assert (agent.status.status_code is StatusCode.ERROR) == (case.kind != "completed")


async def test_span_names_attributes_and_durations_follow_the_conventions(otel):
    script = [
        Fault("overloaded", "Busy.", 529, retry_after=7),
        Reply(calls=[call("look", id="c1")], usage=Usage(100, 10), delay=2),
        Reply("Done", usage=Usage(150, 5)),
    ]
    provider = ScriptedProvider(script, name="gemini:tuned:v2", price=Price(10, 100))
    spec = NodeSpec("scout", tools=[fake_tool("look", delay=3)])
    await AgentLoop(provider, on_event=otel.create_sink()).run_node(
        NodeInput(spec, "Go", run_id="r")
    )

    failed, chat, tool_span, _, agent = otel.get_spans()
    assert [
        (span.name, span.kind, round((span.end_time - span.start_time) / 1e9))
        for span in otel.get_spans()
    ] == [
        ("chat tuned:v2", SpanKind.CLIENT, 0),
        ("chat tuned:v2", SpanKind.CLIENT, 2),
        ("execute_tool look", SpanKind.INTERNAL, 3),
        ("chat tuned:v2", SpanKind.CLIENT, 0),
        ("invoke_agent scout", SpanKind.INTERNAL, 12),
    ]
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "gcp.gemini",
        "gen_ai.request.model": "tuned:v2",
        "gen_ai.conversation.id": "r",
        "gen_ai.response.time_to_first_chunk": pytest.approx(0),
        "gen_ai.request.max_tokens": 16_384,
        "gen_ai.request.stream": True,
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
        "agentloop.usage.cost_usd": 0.002,
        "agentloop.purpose": "turn",
    }
    assert failed.attributes["error.type"] == "overloaded"
    assert tool_span.attributes["gen_ai.tool.call.id"] == "c1"
    assert agent.attributes["agentloop.run.id"] == "r"
    assert [(event.name, dict(event.attributes)) for event in agent.events] == [
        ("agentloop.attempt_discarded", {"reason": "overloaded", "delay": 7})
    ]
    for name, expected_sum in [
        ("client.inference.duration", 2),
        ("client.inference.operation.input_tokens", 250),
        ("client.inference.operation.output_tokens", 15),
        ("execute_tool.duration", 3),
        ("invoke_agent.duration", 12),
        ("invoke_agent.inference_calls", 3),
        ("invoke_agent.tool_calls", 1),
    ]:
        assert sum(point.sum for point in otel.get_data_points(f"gen_ai.{name}")) == pytest.approx(
            expected_sum, abs=1e-3
        )


class IdentifyingProvider(ScriptedProvider):
    """Reports a response id and model, as a vendor does."""

    async def stream(self, request):
        async for chunk in super().stream(request):
            if isinstance(chunk, Finish):
                yield replace(chunk, response_id="response-7", response_model="model-2030")
            else:
                yield chunk


async def test_chat_span_and_metrics_identify_the_server_and_the_response(otel):
    script = [Fault("overloaded", "Busy."), Reply(["One", "Two"], delay=1.5)]
    provider = IdentifyingProvider(script, server_address="models.test")
    await AgentLoop(provider, on_event=otel.create_sink()).run_node(NodeInput(NodeSpec("a"), "Go"))

    failed, succeeded = [span.attributes for span in otel.get_spans("chat")]
    names = [
        "server.address",
        *(f"gen_ai.response.{n}" for n in ("id", "model", "time_to_first_chunk")),
    ]
    assert [failed.get(name) for name in names] == ["models.test", None, None, None]
    assert [succeeded[name] for name in names] == [
        "models.test",
        "response-7",
        "model-2030",
        pytest.approx(1.5),
    ]
    [point] = otel.get_data_points("gen_ai.client.inference.time_to_first_chunk")
    assert (point.count, point.sum) == (1, pytest.approx(1.5))
    assert (point.explicit_bounds[0], point.explicit_bounds[-1]) == (0.01, 81.92)
    assert point.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "scripted",
        "gen_ai.request.model": "model",
        "gen_ai.response.model": "model-2030",
        "server.address": "models.test",
    }


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])  # threads need the real clock
@pytest.mark.parametrize(
    "options", [{"read_only": True}, {"parallel": True}], ids=["read", "write"]
)
async def test_spans_of_concurrent_tools_are_children_of_their_own_call(otel, options):
    tracer = otel.tracers.get_tracer("database")

    @tool(**options)
    async def query_async(label: str) -> str:
        """Run a query."""
        await anyio.sleep(0.01)
        tracer.start_span(f"SELECT {label}").end()
        return "1 row"

    @tool(**options)
    def query_sync(label: str) -> str:
        """Run a query."""
        tracer.start_span(f"SELECT {label}").end()
        raise OSError("The query failed.")

    def answer(request):
        tracer.start_span("POST").end()
        return "Done"

    tools = {"a": query_async, "b": query_sync, "c": query_async, "d": query_sync}
    calls = [call(tools[label].name, {"label": label}, id=label) for label in tools]
    loop = AgentLoop(ScriptedProvider([calls, answer]), on_event=otel.create_sink())
    with tracer.start_as_current_span("request"):
        await loop.run_node(NodeInput(NodeSpec("a", tools=[query_async, query_sync]), "Go"))

    call_ids = {
        span.context.span_id: span.attributes["gen_ai.tool.call.id"]
        for span in otel.get_spans("execute_tool")
    }
    parents = {span.name: call_ids[span.parent.span_id] for span in otel.get_spans("SELECT")}
    assert parents == {f"SELECT {label}": label for label in tools}
    assert otel.get_span_path(*otel.get_spans("POST")) == ("request", "POST")


async def test_children_have_their_own_tool_spans_and_the_conversation_id_of_the_root(otel):
    @tool(read_only=True)
    async def look() -> str:
        """Run a query."""
        await anyio.sleep(1)
        otel.tracers.get_tracer("database").start_span("SELECT").end()
        return "1 row"

    provider, lead = build_parallel_children(look)
    loop = AgentLoop(provider, on_event=otel.create_sink())
    await loop.run_node(NodeInput(lead, "Go", run_id="team/job"))

    first, second = otel.get_spans("SELECT")
    assert first.parent != second.parent
    for span in (first, second):
        assert otel.get_span_path(span)[-3:] == (
            "invoke_agent child",
            "execute_tool look",
            "SELECT",
        )
    spans = otel.get_spans("chat") + otel.get_spans("invoke_agent")
    assert {span.attributes["gen_ai.conversation.id"] for span in spans} == {"team/job"}


def build_parallel_children(child_tool):
    """Return a provider and a spec with two parallel children that each call `child_tool` once."""

    def get_reply(request):
        if request.messages[-1].results:
            return "Done"
        if request.preamble.instructions == "lead":
            return [call("child", {"task": "Look"}, id=f"c{number}") for number in (1, 2)]
        return call(child_tool.name)

    child = delegate(NodeSpec("child", tools=[child_tool]), parallel=True)
    return ScriptedProvider(get_reply), NodeSpec("lead", instructions="lead", tools=[child])


def get_parent_call_ids(otel):
    calls = {
        span.context.span_id: span.attributes.get("gen_ai.tool.call.id")
        for span in otel.get_spans()
    }
    children = otel.get_spans("invoke_agent child")
    return sorted(
        (span.attributes["agentloop.run.id"][-1], calls[span.parent.span_id]) for span in children
    )


async def test_run_spans_nest_under_the_caller_and_child_spans_under_their_tool_call(otel):
    provider, lead = build_parallel_children(fake_tool("look", delay=1))
    loop, results = AgentLoop(provider, on_event=otel.create_sink()), []

    async def handle_request(name):
        with otel.tracers.get_tracer("app").start_as_current_span(name):
            async with loop.stream(NodeInput(lead, "Go")) as run:
                async for _ in run:
                    pass
            results.append(run.result)

    async with anyio.create_task_group() as group:
        group.start_soon(handle_request, "one")
        group.start_soon(handle_request, "two")

    descendant_names = (
        "invoke_agent lead",
        "execute_tool child",
        "invoke_agent child",
        "execute_tool look",
    )
    paths = sorted(map(otel.get_span_path, otel.get_spans("execute_tool look")))
    assert paths == [("one", *descendant_names)] * 2 + [("two", *descendant_names)] * 2
    assert get_parent_call_ids(otel) == [("1", "c1")] * 2 + [("2", "c2")] * 2
    assert otel.sum_chat_attribute("gen_ai.usage.input_tokens") == sum(
        result.usage.input_tokens for result in results
    )


async def test_pause_ends_all_spans_and_another_sink_traces_the_resume(otel):
    provider, lead = build_parallel_children(fake_tool("send", approval=True))
    job, store = NodeInput(lead, "Go", run_id="job"), MemoryStore()
    paused = await AgentLoop(provider, store=store, on_event=otel.create_sink()).run_node(job)
    statuses = [span.attributes["agentloop.tool.status"] for span in otel.get_spans("exec")]
    assert statuses == ["pending"] * 2

    loop = AgentLoop(provider, store=store, on_event=otel.create_sink())
    result = await loop.run_node(
        replace(job, decisions=[pending.approve() for pending in paused.pending])
    )
    assert get_parent_call_ids(otel) == [("1", "c1")] * 2 + [("2", "c2")] * 2
    assert len(otel.get_spans("invoke_agent lead")) == 2
    assert set(otel.get_error_types("")) == {None}
    assert otel.sum_chat_attribute("gen_ai.usage.input_tokens") == result.usage.input_tokens

    span_count = len(otel.get_spans())
    assert (await loop.run_node(job)).output == "Done"
    assert len(otel.get_spans()) == span_count


class FailingStore(MemoryStore):
    async def append(self, run_id, revision, entries, *, sync=False):
        if any(isinstance(entry, CallStarted) and entry.tool == "slow" for entry in entries):
            raise StoreError("The disk is full.")
        await super().append(run_id, revision, entries, sync=sync)


@pytest.mark.parametrize(
    ("kind", "build_options", "budget"),
    [
        ("cancelled", dict, None),
        ("budget_exhausted", dict, Budget(seconds=5)),
        ("failed", lambda: {"store": FailingStore()}, None),
        ("failed", lambda: {"policy": lambda call: {"child": "allow"}[call.tool]}, None),
    ],
    ids=["cancelled", "deadline", "store", "policy"],
)
async def test_interruption_ends_every_span(otel, kind, build_options, budget):
    provider, lead = build_parallel_children(fake_tool("slow", delay=100))
    loop = AgentLoop(provider, on_event=otel.create_sink(), **build_options())
    with anyio.move_on_after(10):
        await loop.run_node(NodeInput(lead, "Go", budget=budget))
    assert otel.get_error_types("invoke_agent") == [kind] * 3
    assert otel.get_error_types("execute_tool child") == ["interrupted"] * 2


async def test_interrupted_reply_usage_is_recorded(otel):
    loop = AgentLoop(
        ScriptedProvider([Reply(["One", "Two"], delay=4)]), on_event=otel.create_sink()
    )
    result = await loop.run_node(NodeInput(NodeSpec("a"), "Go", budget=Budget(seconds=5)))
    assert otel.get_error_types("chat") == ["interrupted"]
    assert otel.sum_chat_attribute("gen_ai.usage.output_tokens") == result.usage.output_tokens > 0


async def test_concurrent_writers_of_one_run_each_end_their_own_span(otel):
    script = [call("slow"), "Done"]
    spec = NodeSpec("a", tools=[fake_tool("slow", delay=10, read_only=True)])
    loop = AgentLoop(ScriptedProvider(script), on_event=otel.create_sink())
    async with anyio.create_task_group() as group:
        for _ in range(2):
            group.start_soon(loop.run_node, NodeInput(spec, "Go", run_id="job"))
            await anyio.sleep(1)
    spans = sorted(otel.get_spans("invoke_agent"), key=lambda span: span.start_time)
    terminations = [span.attributes["agentloop.termination"] for span in spans]
    assert terminations == ["superseded", "completed"]


async def run_with_private_texts(sink):
    script = [
        Fault("server", "PRIVATE fault"),
        Reply("PRIVATE reply", [call("look", {"q": "PRIVATE argument"}), call("PRIVATE_name")]),
        call("fail"),
        "PRIVATE answer",
    ]
    tools = [fake_tool("look", "PRIVATE result"), fake_tool("fail", OSError("PRIVATE error"))]
    spec = NodeSpec("a", instructions="PRIVATE instructions", tools=tools)
    loop = AgentLoop(ScriptedProvider(script), on_event=sink, policy=lambda call: call.approve())
    assert (await loop.run_node(NodeInput(spec, "PRIVATE prompt"))).output == "PRIVATE answer"


async def test_content_is_omitted_by_default(otel):
    await run_with_private_texts(otel.create_sink())
    assert len(otel.get_spans()) == 8
    assert "PRIVATE" not in "".join(span.to_json() for span in otel.get_spans())
    assert "PRIVATE" not in otel.reader.get_metrics_data().to_json()


async def test_content_is_recorded_when_enabled(otel):
    await run_with_private_texts(otel.create_sink(content=True))
    agent, look = (
        otel.get_spans("invoke_agent")[0].attributes,
        otel.get_spans("execute_tool look")[0],
    )
    assert json.loads(agent["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "PRIVATE prompt"}]}
    ]
    assert "PRIVATE instructions" in agent["gen_ai.system_instructions"]
    assert "PRIVATE answer" in agent["gen_ai.output.messages"]
    assert "PRIVATE reply" in otel.get_spans("chat")[1].attributes["gen_ai.output.messages"]
    assert json.loads(look.attributes["gen_ai.tool.call.arguments"]) == {"q": "PRIVATE argument"}
    assert look.attributes["gen_ai.tool.call.result"] == "PRIVATE result"

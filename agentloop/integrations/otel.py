"""An event sink that emits spans and metrics in OpenTelemetry's GenAI semantic conventions."""

import json
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from agentloop import events as ev
from agentloop.messages import Media, Message, Part, Text, ToolCall
from agentloop.values.usage import Usage

try:
    from opentelemetry import context, metrics, trace
    from opentelemetry.context import Context
except ImportError as error:
    raise ImportError('Tracing needs the otel extra: pip install ".[otel]".') from error

type Attributes = dict[str, Any]

_PROVIDER_NAMES = {
    "openai-chat": "openai",
    "azure": "azure.ai.openai",
    "azure-chat": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_TOKEN_ATTRIBUTES = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_write.input_tokens",
    "reasoning_tokens": "reasoning.output_tokens",
}
# The entries that become events on the agent's span, and their fields that have no content.
_SPAN_EVENT_FIELDS: dict[type, tuple[str, ...]] = {
    ev.AttemptDiscarded: ("reason", "delay"),
    ev.LimitLearned: ("key", "tokens"),
    ev.Sampled: ("high",),
    ev.InputDropped: ("estimated", "reported"),
    ev.Stripped: ("what",),
    ev.Corrected: (),
    ev.Steered: (),
    ev.ApprovalRequested: ("call.tool", "call.call_id"),
    ev.ApprovalAnswered: ("decision.call.call_id", "decision.approved"),
    ev.BudgetWarning: ("detail.key", "detail.scope"),
    ev.Overspent: ("detail.key", "detail.scope"),
    ev.LoopWarning: ("detail.signal", "detail.count"),
    ev.Compacted: ("trigger", "before", "after"),
}


class _ToolSpan(NamedTuple):
    started: ev.CallStarted
    span: trace.Span


@dataclass(slots=True)
class _AgentSpan:
    """The tracing state of one `run_node` call."""

    opened: ev.RunOpened
    span: trace.Span
    context: Context
    attempt: ev.AttemptStarted | None = None
    calls: dict[str, _ToolSpan] = field(default_factory=dict)
    model_call_count: int = 0
    tool_call_count: int = 0


class OpenTelemetrySink:
    """Pass it as `AgentLoop(on_event=)`. The providers default to the global ones.

    With `content`, spans also carry prompts, instructions, replies, arguments and results.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        self._tracer = trace.get_tracer("agentloop", tracer_provider=tracer_provider)
        self._instruments = _Instruments(
            metrics.get_meter("agentloop", meter_provider=meter_provider)
        )
        self._include_content = content
        self._prompts: dict[str, Message] = {}
        # A run ID has two items while one writer supersedes another.
        self._agents: dict[str, list[_AgentSpan]] = {}

    def __call__(self, event: ev.Event) -> None:
        if isinstance(event, (ev.TextDelta, ev.ReasoningDelta)):
            return
        if isinstance(event, ev.RunOpened):
            self._start_agent_span(event)
        elif isinstance(event, ev.RunStarted):
            self._prompts[event.run_id] = event.prompt
        elif agents := self._agents.get(event.run_id):  # a completed run emits only `RunStopped`
            self._apply_entry(agents[-1], event)

    def enter_tool_context(self, run_id: str, call_id: str) -> None:
        """Make the call's span current. The tool's context is a copy, so it needs no detach."""
        if tool_context := self._get_tool_context(run_id, call_id):
            context.attach(tool_context)

    def _get_tool_context(self, run_id: str, call_id: str) -> Context | None:
        """Return the current context with the span of a running call, or `None` if it has none."""
        for agent in reversed(self._agents.get(run_id, ())):
            if call := agent.calls.get(call_id):
                return trace.set_span_in_context(call.span)
        return None

    def _apply_entry(self, agent: _AgentSpan, entry: ev.Entry) -> None:
        match entry:
            case ev.AttemptStarted():
                agent.attempt = entry
            case ev.AttemptEnded():
                self._record_chat_span(agent, entry)
            case ev.CallStarted():
                self._handle_call_started(agent, entry)
            case ev.CallFinished():
                self._handle_call_finished(agent, entry)
            case ev.RunStopped():
                self._end_agent_span(entry)
            case _ if (paths := _SPAN_EVENT_FIELDS.get(type(entry))) is not None:
                values = {path.rpartition(".")[2]: attrgetter(path)(entry) for path in paths}
                agent.span.add_event(f"agentloop.{entry.type}", values, _to_nanoseconds(entry.at))

    def _start_agent_span(self, entry: ev.RunOpened) -> None:
        attributes = {
            **_build_model_attributes(entry.model),
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": entry.name,
            "gen_ai.conversation.id": _get_root_id(entry),
            "agentloop.run.id": entry.run_id,
        }
        prompt = self._prompts.pop(entry.run_id, None)
        if self._include_content and entry.instructions:
            attributes["gen_ai.system_instructions"] = _dump_json(
                [_convert_part(Text(entry.instructions))]
            )
        if self._include_content and prompt:
            attributes["gen_ai.input.messages"] = _serialize_message(prompt)
        span = self._tracer.start_span(
            f"invoke_agent {entry.name}",
            self._get_parent_context(entry),
            attributes=attributes,
            start_time=_to_nanoseconds(entry.at),
        )
        agent = _AgentSpan(entry, span, trace.set_span_in_context(span))
        self._agents.setdefault(entry.run_id, []).append(agent)

    def _get_parent_context(self, entry: ev.RunOpened) -> Context | None:
        """Return the context of the parent's tool span, or `None` for the current context.

        The current context is the caller's, since a sink runs in the task that called `run_node`.
        """
        if entry.parent_call_id is None:
            return None
        return self._get_tool_context(entry.run_id.rpartition("/")[0], entry.parent_call_id)

    def _record_chat_span(self, agent: _AgentSpan, entry: ev.AttemptEnded) -> None:
        started, agent.attempt = agent.attempt, None
        start_time = started.at if started else entry.at
        error = entry.fault.kind if entry.fault else None if entry.finish else "interrupted"
        labels = {**_build_model_attributes(entry.model), "gen_ai.operation.name": "chat"}
        if entry.response_model:
            labels["gen_ai.response.model"] = entry.response_model
        if started and started.server_address:
            labels["server.address"] = started.server_address
        attributes = {
            **labels,
            **_build_usage_attributes(entry.usage),
            "gen_ai.conversation.id": _get_root_id(entry),
            "agentloop.purpose": entry.purpose,
        }
        if entry.response_id:
            attributes["gen_ai.response.id"] = entry.response_id
        if entry.first_chunk_seconds is not None:
            attributes["gen_ai.response.time_to_first_chunk"] = entry.first_chunk_seconds
            self._instruments.record_first_chunk(labels, entry.first_chunk_seconds)
        attributes["gen_ai.request.stream"] = True
        if started:
            attributes["gen_ai.request.max_tokens"] = started.hold.output_tokens
        attributes["gen_ai.response.finish_reasons"] = (reason := _get_finish_reason(entry),)
        if self._include_content:
            attributes["gen_ai.output.messages"] = _serialize_message(
                entry.message, finish_reason=reason
            )
        span = self._tracer.start_span(
            f"chat {labels['gen_ai.request.model']}",
            agent.context,
            trace.SpanKind.CLIENT,
            attributes,
            start_time=_to_nanoseconds(start_time),
        )
        _end_span(span, entry.at, error)
        self._instruments.record_chat(labels, error, entry.at - start_time, entry.usage)
        agent.model_call_count += 1

    def _handle_call_started(self, agent: _AgentSpan, entry: ev.CallStarted) -> None:
        span = self._start_tool_span(agent, entry.tool, entry.call_id, entry.at)
        if self._include_content:
            span.set_attribute("gen_ai.tool.call.arguments", _dump_json(entry.arguments))
        previous_call = agent.calls.get(entry.call_id)
        if previous_call is not None:  # started by a concurrent writer of the same run
            self._end_tool_span(previous_call, entry.at, "interrupted")
        agent.calls[entry.call_id] = _ToolSpan(entry, span)
        agent.tool_call_count += 1

    def _handle_call_finished(self, agent: _AgentSpan, entry: ev.CallFinished) -> None:
        result = entry.result
        if call := agent.calls.pop(result.call_id, None):
            if self._include_content:
                call.span.set_attribute("gen_ai.tool.call.result", result.text)
            self._end_tool_span(call, entry.at, result.status)
        else:  # The call never ran. An unknown tool name is content, with unbounded cardinality.
            name = result.tool if result.tool in agent.opened.tools else "unknown"
            span = self._start_tool_span(agent, name, result.call_id, entry.at)
            span.set_attribute("agentloop.tool.status", result.status)
            _end_span(span, entry.at, result.status)

    def _start_tool_span(
        self, agent: _AgentSpan, name: str, call_id: str, timestamp: float
    ) -> trace.Span:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.agent.name": agent.opened.name,
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call_id,
        }
        return self._tracer.start_span(
            f"execute_tool {name}",
            agent.context,
            attributes=attributes,
            start_time=_to_nanoseconds(timestamp),
        )

    def _end_tool_span(self, call: _ToolSpan, timestamp: float, status: str) -> None:
        error = None if status in ("ok", "pending") else status
        call.span.set_attribute("agentloop.tool.status", status)
        _end_span(call.span, timestamp, error)
        self._instruments.record_tool_call(call.started.tool, error, timestamp - call.started.at)

    def _end_agent_span(self, entry: ev.RunStopped) -> None:
        kind, agents = entry.termination.kind.value, self._agents[entry.run_id]
        agent = agents.pop(0 if kind == "superseded" else -1)
        if not agents:
            del self._agents[entry.run_id]
        is_paused = kind == "awaiting_approval"
        for call in agent.calls.values():
            self._end_tool_span(call, entry.at, "pending" if is_paused else "interrupted")
        attributes = {**_build_usage_attributes(entry.usage), "agentloop.termination": kind}
        if self._include_content and entry.output is not None:
            output_message = Message.assistant(entry.output)
            attributes["gen_ai.output.messages"] = _serialize_message(
                output_message, finish_reason="stop"
            )
        agent.span.set_attributes(attributes)
        error = None if is_paused or kind == "completed" else kind
        _end_span(agent.span, entry.at, error)
        self._instruments.record_agent(agent, error, entry.at - agent.opened.at)


class _Instruments:
    def __init__(self, meter: metrics.Meter) -> None:
        def create_histogram(
            name: str, unit: str, first_bound: float, factor: int = 2
        ) -> metrics.Histogram:
            bounds = [first_bound * factor**step for step in range(14)]
            return meter.create_histogram(
                f"gen_ai.{name}", unit, explicit_bucket_boundaries_advisory=bounds
            )

        self._tool_duration = create_histogram("execute_tool.duration", "s", 0.01)
        self._agent_duration = create_histogram("invoke_agent.duration", "s", 0.1)
        self._model_calls = create_histogram("invoke_agent.inference_calls", "{inference_call}", 1)
        self._tool_calls = create_histogram("invoke_agent.tool_calls", "{tool_call}", 1)
        self._chat_duration = create_histogram("client.inference.duration", "s", 0.01)
        self._first_chunk_time = create_histogram("client.inference.time_to_first_chunk", "s", 0.01)
        self._input_tokens = create_histogram(
            "client.inference.operation.input_tokens", "{token}", 1, 4
        )
        self._output_tokens = create_histogram(
            "client.inference.operation.output_tokens", "{token}", 1, 4
        )
        self._counters = {
            key: meter.create_counter(f"gen_ai.client.inference.usage.{name}", "{token}")
            for key, name in _TOKEN_ATTRIBUTES.items()
        }

    def record_chat(
        self, model: Attributes, error: str | None, duration: float, usage: Usage
    ) -> None:
        labels = _add_error_type(model, error)
        self._chat_duration.record(duration, labels)
        self._input_tokens.record(usage.input_tokens, labels)
        self._output_tokens.record(usage.output_tokens, labels)
        modality_labels = {**model, "gen_ai.token.modality": "unknown"}
        for key, counter in self._counters.items():
            if tokens := getattr(usage, key):
                counter.add(tokens, model if key == "reasoning_tokens" else modality_labels)

    def record_first_chunk(self, model: Attributes, seconds: float) -> None:
        self._first_chunk_time.record(seconds, model)

    def record_tool_call(self, tool: str, error: str | None, duration: float) -> None:
        self._tool_duration.record(duration, _add_error_type({"gen_ai.tool.name": tool}, error))

    def record_agent(self, agent: _AgentSpan, error: str | None, duration: float) -> None:
        labels = {"gen_ai.agent.name": agent.opened.name}
        self._agent_duration.record(duration, _add_error_type(labels, error))
        self._model_calls.record(agent.model_call_count, labels)
        self._tool_calls.record(agent.tool_call_count, labels)


def _end_span(span: trace.Span, timestamp: float, error: str | None) -> None:
    if error is not None:  # omit the description, since a vendor's message can quote the prompt
        span.set_attribute("error.type", error)
        span.set_status(trace.StatusCode.ERROR)
    span.end(_to_nanoseconds(timestamp))


def _add_error_type(labels: Attributes, error: str | None) -> Attributes:
    return labels if error is None else {**labels, "error.type": error}


def _to_nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)


def _get_root_id(entry: ev.Entry) -> str:
    """Remove one `/<call number>` per ancestor. The root's own id may contain slashes."""
    return entry.run_id.rsplit("/", len(entry.path))[0]


def _build_model_attributes(name: str) -> Attributes:
    vendor, _, model = name.partition(":")
    provider = _PROVIDER_NAMES.get(vendor, vendor)
    return {"gen_ai.provider.name": provider, "gen_ai.request.model": model or name}


def _build_usage_attributes(usage: Usage) -> Attributes:
    attributes: Attributes = {
        f"gen_ai.usage.{name}": tokens
        for key, name in _TOKEN_ATTRIBUTES.items()
        if (tokens := getattr(usage, key)) or key in ("input_tokens", "output_tokens")
    }
    if usage.estimated_tokens:
        attributes["agentloop.usage.estimated_tokens"] = usage.estimated_tokens
    if usage.cost_usd is not None:
        attributes["agentloop.usage.cost_usd"] = float(usage.cost_usd)
    return attributes


def _get_finish_reason(entry: ev.AttemptEnded) -> str:
    if entry.finish is None or entry.fault:
        return "error"
    return "tool_call" if entry.finish == "stop" and entry.message.calls else entry.finish


def _serialize_message(message: Message, **extra: str) -> str:
    return _dump_json(
        [{"role": message.role, "parts": list(map(_convert_part, message.parts)), **extra}]
    )


def _convert_part(part: Part) -> Attributes:
    """Convert `part` to its GenAI form, omitting media data and opaque state."""
    match part:
        case ToolCall():
            return {
                "type": part.type,
                "id": part.id,
                "name": part.name,
                "arguments": part.arguments,
            }
        case Media():
            return {"type": part.type, "mime_type": part.media_type}
        case _:
            return {"type": part.type, "content": part.text}


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

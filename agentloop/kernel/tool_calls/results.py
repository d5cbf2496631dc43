"""Construction of a `ToolResult`. Only this module converts and redacts what a tool produces."""

import traceback
from dataclasses import dataclass

from agentloop.kernel.component_errors import flatten_exception_group, format_error
from agentloop.kernel.state.call_record import UNKNOWN_OUTCOME_ADVICE
from agentloop.kernel.state.history import NO_OUTPUT
from agentloop.kernel.tool_calls.authorized_call import AuthorizedCall
from agentloop.kernel.tool_calls.connection_errors import has_unknown_outcome
from agentloop.kernel.tool_calls.return_values import format_return_value
from agentloop.messages import ToolResult
from agentloop.nodes.tool_context import ToolError
from agentloop.util.cancellation import is_unrequested_cancellation
from agentloop.util.redaction import Redactor
from agentloop.util.sanitization import sanitize_text
from agentloop.util.serialization import dump_json, parse_json
from agentloop.util.validation import is_blank
from agentloop.values.receipt import Artifact


@dataclass(slots=True, eq=False, repr=False)
class ResultConverter:
    call: AuthorizedCall
    redactor: Redactor

    def convert_return_value(self, value: object) -> ToolResult:
        text, media = format_return_value(value)
        if is_blank(text):
            text = "(attached)" if media else NO_OUTPUT
        request = self.call.record.request
        return ToolResult(request.id, request.name, self.redact_output(text), "ok", media)

    def convert_artifact(self, name: str, content: object) -> Artifact:
        data = self._redact_strings(parse_json(dump_json(content)))
        return Artifact(sanitize_text(name), data, self.call.record.request.id)

    def _redact_strings(self, data: object) -> object:
        if isinstance(data, dict):
            return {self.redact_output(k): self._redact_strings(v) for k, v in data.items()}
        if isinstance(data, list):
            return list(map(self._redact_strings, data))
        return self.redact_output(data) if isinstance(data, str) else data

    def redact_output(self, text: str) -> str:
        return self.redactor.redact_text(text) if self.call.tool.redact else text

    def convert_exception(
        self, error: BaseException, outer_error: BaseException | None
    ) -> tuple[ToolResult, str | None]:
        """Return the result, and the traceback unless the tool raised only `ToolError`."""
        record, errors = self.call.record, flatten_exception_group(error)
        redact_error, trace = self.redactor.redact_error, None
        if not all(isinstance(e, ToolError) for e in errors):
            trace = redact_error(sanitize_text("".join(traceback.format_exception(error))))
        if any(map(is_unrequested_cancellation, errors)):
            return record.build_interrupted_result(), trace
        text = "; ".join(
            redact_error(sanitize_text(str(e)))
            if isinstance(e, ToolError)
            else format_error(e, self.redactor)
            for e in errors
        )
        is_verbatim = not is_blank(text) and all(
            isinstance(e, ToolError) and e.verbatim for e in errors
        )
        if not self.call.read_only and any(_is_outcome_unknown(e, outer_error) for e in errors):
            text = text if is_verbatim else f"{text} {UNKNOWN_OUTCOME_ADVICE}"
            return record.build_result("unknown", text), trace
        return record.build_result("error", text if is_verbatim else f"Error: {text}"), trace

    def build_timeout_result(self) -> ToolResult:
        call = self.call
        text = f"The call timed out after {call.tool.timeout:g} seconds."
        if call.read_only:
            return call.record.build_result("timeout", f"{text} Ask for less, or try another way.")
        return call.record.build_result("unknown", f"{text} {UNKNOWN_OUTCOME_ADVICE}")


def _is_outcome_unknown(error: BaseException, outer_error: BaseException | None) -> bool:
    if isinstance(error, ToolError) and error.unknown is not None:
        return error.unknown
    return has_unknown_outcome(error, outer_error)

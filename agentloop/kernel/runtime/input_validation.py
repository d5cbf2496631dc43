"""Conversion of a `NodeInput` to `RunStarted`, and its comparison with a stored run."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import SchemaSerializer

from agentloop.errors import MisuseError
from agentloop.events import FORMAT, RunStarted
from agentloop.kernel.state.history import normalize_history
from agentloop.messages import Message
from agentloop.nodes.input import Content, NodeInput, get_content_parts
from agentloop.util.sanitization import sanitize_text
from agentloop.util.serialization import dump_json, parse_json

_ANY_SERIALIZER = SchemaSerializer({"type": "any"})
_IMMUTABLE_FIELD_LABELS = {
    "name": "spec name",
    "prompt": "prompt",
    "context": "context",
    "history": "history",
    "workflow": "workflow snapshot",
    "output_schema": "output type",
}


def get_requested_run_id(input: NodeInput[Any]) -> str | None:
    """Return the run id that `input.run_id` or `input.decisions` name, if any."""
    run_ids = {decision.run_id for decision in input.decisions} | {input.run_id} - {None}
    if len(run_ids) > 1:
        names = sorted(map(str, run_ids))
        raise MisuseError(f"Pass only the decisions of one run, not of {names}.")
    return run_ids.pop() if run_ids else None


def build_run_started(
    input: NodeInput[Any],
    nonce: str,
    parent_id: str | None = None,
    parent_call_id: str | None = None,
) -> RunStarted:
    workflow = None
    if input.workflow is not None and parent_id is None:
        try:
            workflow = parse_json(dump_json(_sort_sets(_ANY_SERIALIZER.to_python(input.workflow))))
        except ValueError as error:
            raise MisuseError(f"Put only JSON-able values in the workflow: {error}.") from None
    context = _build_user_message("context", input.context)
    return RunStarted(
        name=input.spec.name,
        prompt=_build_user_message("prompt", input.prompt),
        nonce=nonce,
        context=context if context.parts else None,
        history=normalize_history(input.history),
        workflow=workflow,
        output_schema=input.spec.output_contract.schema,
        parent_id=parent_id,
        parent_call_id=parent_call_id,
    )


def _sort_sets(value: Any) -> Any:
    """Convert sets to sorted lists, because their iteration order differs between processes."""
    if isinstance(value, Mapping):
        return {key: _sort_sets(member) for key, member in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_sort_sets, value), key=dump_json)
    return list(map(_sort_sets, value)) if isinstance(value, list | tuple) else value


def _build_user_message(parameter: str, content: Content) -> Message:
    parts = get_content_parts(parameter, content)
    return Message.user(*[sanitize_text(p) if isinstance(p, str) else p for p in parts])


def check_resumable(stored: RunStarted, requested: RunStarted) -> None:
    """Raise `MisuseError` unless `requested` describes the same run as `stored`."""
    if stored.format > FORMAT:
        raise MisuseError(
            f"Run {stored.run_id!r} has format {stored.format}, and this release reads up to "
            f"{FORMAT}; upgrade agentloop."
        )
    for field, label in _IMMUTABLE_FIELD_LABELS.items():
        if getattr(stored, field) != getattr(requested, field):
            raise MisuseError(
                f"Run {stored.run_id!r} was started with another {label}",
                advice="pass the same one to resume it, or use a new run_id",
                parameter="run_id",
            )

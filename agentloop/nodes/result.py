"""The result of a run."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeForm, cast

lazy from pydantic import TypeAdapter

from agentloop.messages import Message
from agentloop.nodes.spec import NodeSpec
from agentloop.termination import LimitDetail, Termination, TerminationKind
from agentloop.util.serialization import parse_json
from agentloop.values.approval import PendingCall
from agentloop.values.receipt import Artifact, Receipt
from agentloop.values.usage import Usage


class IncompleteError(Exception):
    """Raised by `NodeResult.unwrap` for a run that did not complete."""

    def __init__(self, result: NodeResult[Any]) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.termination.kind}: {self.result.termination.message}"


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeResult[T = str]:
    run_id: str
    name: str
    """The spec's name."""
    termination: Termination
    output: T | None = field(compare=False)
    """`None` unless the run completed."""
    output_json: str | None
    """A typed output as JSON, after coercion. This is what is stored, and what results compare."""
    text: str
    """The latest reply that had text, complete or partial."""
    usage: Usage
    """Of the node and its descendants."""
    receipts: tuple[Receipt, ...]
    artifacts: tuple[Artifact, ...]
    pending: tuple[PendingCall, ...]
    """The calls that wait for a decision, a child's too."""
    overspent: tuple[LimitDetail, ...]
    """The exceeded limits. Empty unless an estimate was low or `max_tokens` was ignored."""
    clamped: tuple[str, ...]
    """The limits that the loop's `ceiling` lowered."""
    messages: tuple[Message, ...]
    """The whole conversation, valid as the `history` of a later run on any provider."""
    revision: int
    """How many entries the node and its descendants have added to the journal."""
    children: tuple[NodeResult[Any], ...]

    def unwrap(self) -> T:
        """Return the output, or raise `IncompleteError`."""
        if self.termination.kind != TerminationKind.COMPLETED:
            raise IncompleteError(self)
        return cast(T, self.output)

    def to_json(self, *, indent: int | None = None) -> str:
        return _get_type_adapter().dump_json(_parse_outputs(self, None), indent=indent).decode()

    @staticmethod
    def from_json[Output = str](
        data: str | bytes, output: TypeForm[Output] | NodeSpec[Output] | None = None
    ) -> NodeResult[Output]:
        """Parse `to_json`. A spec also types its children's outputs; others are plain data."""
        if output is not None and not isinstance(output, NodeSpec):
            output = NodeSpec("typed", output=output)
        return _parse_outputs(_get_type_adapter().validate_json(data), output)


def _parse_outputs(result: NodeResult[Any], spec: NodeSpec[Any] | None) -> NodeResult[Any]:
    """Return `result` with each output parsed from its JSON, by its spec or as plain data."""
    output = result.output
    if result.output_json is not None:
        is_typed = spec is not None and spec.output is not str
        output = (spec.output_contract.parse_output if spec and is_typed else parse_json)(
            result.output_json
        )
    specs = {child.name: child for child in spec.iter_child_specs()} if spec else {}
    children = tuple(_parse_outputs(child, specs.get(child.name)) for child in result.children)
    return replace(result, output=output, children=children)


@cache
def _get_type_adapter() -> TypeAdapter[NodeResult[Any]]:
    return TypeAdapter(NodeResult[Any])

"""The instructions and tool definitions of a spec. They are built once and shared between runs."""

from typing import Any
from weakref import WeakKeyDictionary

from agentloop.context import Size
from agentloop.kernel.tokens.estimator import estimate_request_overhead
from agentloop.nodes.spec import READ_RESULT, NodeSpec
from agentloop.provider import Preamble, ToolSchema
from agentloop.util.sanitization import sanitize_text
from agentloop.util.serialization import compute_digest, dump_canonical_json, normalize_schema
from agentloop.values.capability import UNLIMITED, Capability

READ_RESULT_SCHEMA = ToolSchema(
    READ_RESULT,
    "Read more of an earlier tool result that was cut or hidden.",
    {
        "type": "object",
        "properties": {
            "call_id": {"type": "string"},
            "offset": {"type": "integer"},
            "length": {"type": "integer"},
        },
        "required": ["call_id"],
    },
)


class CompiledPreamble:
    """A `Preamble` with its digest and its cached token estimates."""

    def __init__(self, spec: NodeSpec[Any], allowed_tool_names: tuple[str, ...]) -> None:
        schemas = [
            ToolSchema(t.name, sanitize_text(t.description), normalize_schema(t.parameters))
            for t in map(spec.tools_by_name.__getitem__, allowed_tool_names)
        ]
        if schemas:
            schemas.append(READ_RESULT_SCHEMA)
        schemas.sort(key=lambda schema: schema.name)
        instructions, output_schema = sanitize_text(spec.instructions), spec.output_contract.schema
        if output_schema is not None:
            instructions += (
                "\n\nYour final answer must be one JSON value and nothing else. "
                f"It must fit this schema:\n{dump_canonical_json(output_schema)}"
            )
        self.preamble = Preamble(
            instructions.lstrip("\n"), tuple(schemas), output_schema, spec.settings
        )
        self.tool_names = tuple(schema.name for schema in schemas)
        definitions = [(t.name, t.description, t.parameters) for t in schemas]
        self.digest = compute_digest(dump_canonical_json([instructions, definitions]))
        self._overhead_by_model: dict[str, Size] = {}

    def estimate_overhead(self, model: str) -> Size:
        """Estimate a request without its instructions and messages."""
        if model not in self._overhead_by_model:
            tools, output_schema = self.preamble.tools, self.preamble.output_schema
            size = estimate_request_overhead(tools, model)
            if output_schema is not None:  # an adapter may send it again, at worst as a tool
                tools = (*tools, ToolSchema("output", "", output_schema))
                size = Size(size.likely, estimate_request_overhead(tools, model).high)
            self._overhead_by_model[model] = size
        return self._overhead_by_model[model]


_cache = WeakKeyDictionary[NodeSpec[Any], dict[tuple[str, ...], CompiledPreamble]]()


def get_preamble(spec: NodeSpec[Any], capability: Capability, now: float) -> CompiledPreamble:
    """Return the preamble with the tools of `spec` that `capability` allows at time `now`."""
    tools = () if capability.is_expired(now) else spec.tools
    if capability is not UNLIMITED:
        tools = [tool for tool in tools if tool.get_denial_reason(capability) is None]
    tool_names = tuple([tool.name for tool in tools])
    preambles = _cache.setdefault(spec, {})
    if tool_names not in preambles:
        preambles[tool_names] = CompiledPreamble(spec, tool_names)
    return preambles[tool_names]

"""`NodeSpec` and `Tool`. They refer to each other: a spec has tools, and a tool can run a spec."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from inspect import iscoroutinefunction
from typing import Any, TypeForm

from agentloop.errors import MisuseError
from agentloop.nodes.callables import get_defining_function
from agentloop.nodes.coercion import SchemaParser
from agentloop.nodes.output import OutputContract
from agentloop.provider import ModelSettings, Provider
from agentloop.util.serialization import parse_arguments
from agentloop.util.validation import check_items, check_type, is_finite_number, is_valid_name
from agentloop.values.budget import Budget
from agentloop.values.capability import UNLIMITED, Capability
from agentloop.values.detectors import DEFAULT_DETECTORS, Detector

READ_RESULT = "read_result"
"""The name of the kernel's tool that reads a truncated or stubbed result."""

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # accepted by every vendor


@dataclass(frozen=True, slots=True, eq=False)
class Tool:
    """`@tool` creates one from a function. Construct it directly for an external schema."""

    name: str
    description: str
    parameters: Mapping[str, Any] = field(repr=False)
    """The JSON schema of the arguments."""
    function: Callable[..., Any] = field(repr=False)
    """Sync or async; it takes the parsed arguments by keyword."""
    _: KW_ONLY
    parse: Callable[[str], Mapping[str, Any]] = field(default=parse_arguments, repr=False)
    """Validates the arguments' JSON text. A `ValueError` is reported to the model.

    By default, values are coerced to the types in `parameters`, and not validated.
    """
    context_parameter: str | None = None
    """The keyword under which `function` takes a `ToolContext`."""
    read_only: bool = False
    idempotent: bool = False
    """Executing a call twice has the same effect as executing it once."""
    parallel: bool = False
    """The tool writes, but may run concurrently with other calls."""
    approval: bool = False
    confined: bool = False
    """The tool enforces the paths and hosts of `ToolContext.capability`, or accesses neither."""
    interruptible: bool = False
    """The tool writes, but a stop cancels it immediately instead of letting it finish."""
    redact: bool = True
    """Secrets are redacted from its return value and artifacts. Errors are always redacted."""
    timeout: float | None = 120.0
    child: NodeSpec[Any] | None = field(default=None, repr=False)
    """The spec that the tool delegates to, if it does nothing else."""
    builtin: bool = field(default=False, repr=False)
    """The definition is agentloop's own and can change in a release, so replay ignores it."""
    is_async: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not _TOOL_NAME.fullmatch(self.name):
            raise MisuseError(
                f"Rename the tool {self.name!r}: a name is up to 64 letters, digits, _ and -, "
                "and starts with a letter or _."
            )
        if self.timeout is not None and not (is_finite_number(self.timeout) and self.timeout > 0):
            raise MisuseError(f"The timeout of {self.name!r} must be above 0 seconds, or None.")
        is_async = iscoroutinefunction(get_defining_function(self.function))
        object.__setattr__(self, "is_async", is_async)
        if self.parse is parse_arguments or isinstance(self.parse, SchemaParser):
            object.__setattr__(self, "parse", SchemaParser(self.parameters))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Gives `inspect` and `tool` the signature of a tool that is wrapped in turn."""
        return self.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def needs_stop_grace(self) -> bool:
        """A repeatable call can run again instead, and a delegation must stop its child."""
        return not (self.read_only or self.idempotent or self.interruptible or self.child)

    def is_read_only_under(self, capability: Capability) -> bool:
        """A delegation is read-only if all tools that `capability` allows its child are."""
        if self.child is None:
            return self.read_only
        capability &= self.child.capability
        return all(
            tool.is_read_only_under(capability) or tool.get_denial_reason(capability)
            for tool in self.child.tools
        )

    def get_denial_reason(self, capability: Capability) -> str | None:
        """Return why `capability` forbids this tool, or `None` if it allows it."""
        for layer in capability.get_layers():
            if not layer.lists_tool(self.name):
                return "it is not among this agent's permitted tools"
            if layer.read_only and not self.is_read_only_under(capability):
                return "it writes, and this agent may only read"
            needs_confinement = layer.paths is not None or layer.hosts is not None
            if needs_confinement and not self.confined and self.name not in (layer.tools or ()):
                return "it cannot enforce this agent's permitted paths and hosts"
        return None


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class NodeSpec[T = str]:
    """The definition of a node. Create it once and run it many times."""

    name: str
    _: KW_ONLY
    instructions: str = ""
    tools: Sequence[Tool] = ()
    output: TypeForm[T] = str  # type: ignore[assignment]
    """`str`, or any type that pydantic validates."""
    validator: Callable[[T], object] | None = None
    """Checks the output. It accepts by returning `None`; its `ValueError` goes to the model."""
    model: Provider | None = None
    """A provider other than the loop's."""
    fallbacks: Sequence[Provider] = ()
    summary_model: Provider | None = None
    settings: ModelSettings = field(default_factory=ModelSettings)
    budget: Budget = field(default_factory=Budget)
    capability: Capability = UNLIMITED
    detectors: Sequence[Detector] = DEFAULT_DETECTORS
    max_context: int | None = None
    """Compact above this many input tokens, even if the context window is larger."""
    wrap_up: bool | None = None
    """Keep budget headroom for one last answer. If `None`, it is enabled only for children."""
    output_contract: OutputContract = field(init=False, repr=False)
    tools_by_name: Mapping[str, Tool] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not is_valid_name(self.name):
            raise MisuseError(f"A NodeSpec needs a printable name, not {self.name!r}.")
        check_type("instructions", self.instructions, str)
        check_type("settings", self.settings, ModelSettings)
        check_type("budget", self.budget, Budget)
        check_type("capability", self.capability, Capability)
        advice = (
            "decorate a function with @tool, get a method from an instance, wrap a spec in "
            "delegate(), and unpack a list"
        )
        tools = check_items("tools", self.tools, Tool, f"tools; {advice}")
        for name, count in Counter([READ_RESULT, *(t.name for t in tools)]).items():
            if count > 1:
                owner = "the kernel's own tool" if name == READ_RESULT else "another tool"
                raise MisuseError(f"Rename the tool {name!r} of {self.name!r}: {owner} has it too.")
        if self.max_context is not None and not (
            type(self.max_context) is int and self.max_context > 0
        ):
            raise MisuseError(f"max_context must be an integer above 0: {self.max_context!r}.")
        if iscoroutinefunction(self.validator):
            raise MisuseError("validator must be a plain function, not an async one.")
        fallbacks = check_items("fallbacks", self.fallbacks, object, "providers")
        for provider in filter(None, (self.model, self.summary_model, *fallbacks)):
            check_provider(provider)
        detectors = check_items("detectors", self.detectors, Detector, "detectors")
        object.__setattr__(self, "tools", tools)
        object.__setattr__(self, "tools_by_name", {tool.name: tool for tool in tools})
        object.__setattr__(self, "fallbacks", fallbacks)
        object.__setattr__(self, "detectors", detectors)
        object.__setattr__(self, "output_contract", OutputContract(self.output, self.validator))

    def iter_child_specs(self) -> Iterator[NodeSpec[Any]]:
        """Yield the specs that this spec's tools delegate to."""
        return (tool.child for tool in self.tools if tool.child is not None)


def check_provider(provider: object) -> None:
    if not all(hasattr(provider, a) for a in ("name", "stream", "describe", "count_tokens")):
        raise MisuseError(f"Pass a Provider, such as connect() returns, instead of {provider!r}.")

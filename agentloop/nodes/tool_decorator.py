"""The `@tool` decorator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, partialmethod
from inspect import CO_OPTIMIZED, ismethod
from typing import Any, Self, TypedDict, Unpack, overload

from agentloop.errors import MisuseError
from agentloop.nodes.annotations import iter_enclosing_frames
from agentloop.nodes.callables import CallableLayers
from agentloop.nodes.signature import read_signature
from agentloop.nodes.spec import Tool
from agentloop.nodes.tool_context import ToolContext


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    read_only: bool
    idempotent: bool
    parallel: bool
    approval: bool
    confined: bool
    interruptible: bool
    redact: bool
    timeout: float | None
    builtin: bool


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Create a tool from a typed function. The schema comes from its signature and docstring."""
    if function is None:
        return lambda function: tool(function, **options)
    if _is_method_definition(function):
        return _ToolMethod(function, options)
    if not callable(function):
        raise MisuseError(f"A tool must be a function, not {function!r}.")
    definition = read_signature(function, ToolContext)
    return Tool(**definition.fields | options, function=definition.adapt_function(function))


class _ToolMethod:
    """The result of `@tool` on a method. Attribute access binds it, and returns a `Tool`."""

    def __init__(self, method: Any, options: dict[str, Any]) -> None:
        self._method = method
        # Any instance gives the same signature, so a misuse raises in the class definition.
        placeholder = method.__get__(object(), object)
        self._definition = read_signature(placeholder, ToolContext)
        self._tool = Tool(**self._definition.fields | options, function=placeholder)

    def __get__(self, instance: object, owner: type | None = None) -> Tool | Self:
        if instance is None and not isinstance(self._method, classmethod):
            return self
        function = self._definition.adapt_function(self._method.__get__(instance, owner))
        return replace(self._tool, function=function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)


def _is_method_definition(function: Any) -> bool:
    """Return whether `function` takes `self` or `cls`, and its class body is still running."""
    if isinstance(function, classmethod | partialmethod):
        return True
    if not (callable(function) and hasattr(function, "__get__")) or isinstance(function, partial):
        return False
    source = CallableLayers(function).source
    frame = next(iter_enclosing_frames(source), None)
    if frame is None or frame.f_code.co_flags & CO_OPTIMIZED or ismethod(function):
        return False
    return source.__code__.co_varnames[:1] in (("self",), ("cls",))

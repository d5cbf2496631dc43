"""Inspection of a callable through its partials, decorators, bound methods and `__call__`."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from functools import Placeholder, partial, wraps
from inspect import Parameter, Signature
from itertools import pairwise
from types import MethodType
from typing import Any

VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

_inspect_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)


class CallableLayers:
    """A callable and each one that it delegates to, from the outermost to the innermost."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.layers: list[Any] = [function]
        while (inner := _get_inner_callable(self.layers[-1])) is not None:
            if any(inner is layer for layer in self.layers):
                break
            self.layers.append(inner)
        self.source = self.layers[-1]

    def get_name(self) -> str:
        """Return the innermost name, unless a wrapper was renamed."""
        for layer, inner in pairwise(self.layers):
            name = getattr(layer, "__name__", "")
            default_name = getattr(getattr(layer, "__code__", None), "co_name", None)
            if name.isidentifier() and name not in (default_name, getattr(inner, "__name__", None)):
                return name
            if _is_callable_object(layer):
                return type(layer).__name__
        return getattr(self.source, "__name__", type(self.source).__name__)

    def get_docstring(self) -> str:
        """Return the innermost docstring, unless a wrapper has its own."""
        docstring = self.source.__doc__
        for layer, inner in reversed(list(pairwise(self.layers))):
            if _is_callable_object(layer):
                docstring = docstring or layer.__doc__
            elif layer.__doc__ not in (None, inner.__doc__, type(layer).__doc__):
                docstring = layer.__doc__
            elif inspect.ismethod(layer) and getattr(layer, "__name__", "__call__") != "__call__":
                docstring = docstring or inspect.getdoc(layer)  # it may be inherited
        return inspect.cleandoc(docstring or "")

    def get_signature(self) -> Signature:
        """Return the signature of the outermost layer.

        `inspect.signature` alone ignores the arguments of a partial that has `__wrapped__`.
        """
        signature = _inspect_signature(self.source)
        for layer, inner in reversed(list(pairwise(self.layers))):
            declared = getattr(layer, "__signature__", None)
            if declared is not None and declared is not getattr(inner, "__signature__", None):
                signature = _inspect_signature(layer)
            elif isinstance(layer, partial):
                stub = _create_stub(signature)
                signature = _inspect_signature(partial(stub, *layer.args, **layer.keywords))
            elif inspect.ismethod(layer):
                signature = _inspect_signature(MethodType(_create_stub(signature), layer.__self__))
            elif inspect.isfunction(layer):
                signature = _get_wrapper_signature(layer, signature)
        return signature

    def get_bound_keywords(self) -> set[str]:
        partials = (layer for layer in self.layers if isinstance(layer, partial))
        return {key for layer in partials for key in layer.keywords}

    def get_source_parameters(self) -> set[str]:
        parameters = _inspect_signature(self.source).parameters.values()
        return {parameter.name for parameter in parameters if parameter.kind not in VARIADIC_KINDS}


def _get_inner_callable(function: Any) -> Any:
    if isinstance(function, partial):
        return function.func
    if inspect.ismethod(function):
        return function.__func__
    if inspect.isclass(function):
        return None
    if (method := getattr(function, "__partialmethod__", None)) and inspect.isfunction(function):
        # The first positional argument is the instance, which the caller passes.
        arguments = (Placeholder, *method.args) if method.args else ()
        return partial(method.func, *arguments, **method.keywords)
    if hasattr(function, "__wrapped__"):
        return function.__wrapped__
    call = function.__call__
    return call if isinstance(call, MethodType | partial) or inspect.isfunction(call) else None


def _is_callable_object(layer: Any) -> bool:
    """Return whether the next layer is the `__call__` method of `layer`."""
    is_wrapper = isinstance(layer, partial) or hasattr(layer, "__wrapped__")
    return not (is_wrapper or inspect.isroutine(layer))


def _create_stub(signature: Signature) -> Callable[..., None]:
    def stub() -> None: ...

    vars(stub)["__signature__"] = signature
    return stub


def _get_wrapper_signature(wrapper: Callable[..., Any], wrapped: Signature) -> Signature:
    """A wrapper without `*args` or `**kwargs` accepts only the parameters that it lists."""
    parameters = _inspect_signature(wrapper, follow_wrapped=False).parameters.values()
    inner = wrapped.parameters
    is_variadic = any(parameter.kind in VARIADIC_KINDS for parameter in parameters)
    if is_variadic or {parameter.name for parameter in parameters} == inner.keys():
        return wrapped
    return Signature([p.replace(annotation=inner.get(p.name, p).annotation) for p in parameters])


def adapt_arguments(
    function: Callable[..., Any], positional_names: Sequence[str], aliases: Mapping[str, str]
) -> Callable[..., Any]:
    """Return a function that also takes positional-only and aliased parameters by keyword."""
    if not (positional_names or aliases):
        return function

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        kwargs = {aliases.get(key, key): value for key, value in kwargs.items()}
        values = [kwargs.pop(name) for name in positional_names[len(args) :] if name in kwargs]
        return function(*args, *values, **kwargs)

    is_async = inspect.iscoroutinefunction(get_defining_function(function))
    return inspect.markcoroutinefunction(call_function) if is_async else call_function


def get_defining_function(function: Any) -> Any:
    """Return the `def` that runs first when a partial or a callable object is called."""
    while isinstance(function, partial | staticmethod):
        function = function.func if isinstance(function, partial) else function.__func__
    return function if inspect.isroutine(function) else function.__call__

"""The parameters of a tool's function, with their evaluated types."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from inspect import Parameter, Signature
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NotRequired,
    ReadOnly,
    Required,
    TypeVar,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

lazy from pydantic.fields import FieldInfo

from agentloop.errors import MisuseError
from agentloop.nodes.annotations import AnnotationScope
from agentloop.nodes.callables import VARIADIC_KINDS
from agentloop.util.validation import get_first_sentence

NOT_REQUIRED = sentinel("NOT_REQUIRED")
"""The default of a `TypedDict` key that the function does not receive if it is omitted."""

_INFERRED_TYPES = (bool, int, float, str, list, tuple, dict, Enum)


class ToolParameter(NamedTuple):
    name: str
    annotation: Any
    default: Any = Parameter.empty


def iter_parameters(
    signature: Signature,
    bound_keywords: set[str],
    scope: AnnotationScope,
    tool_name: str,
    context_type: type,
) -> Iterator[ToolParameter]:
    """Yield the unbound parameters. The annotation of the context is exactly `context_type`."""
    for name, parameter in signature.parameters.items():
        if name in bound_keywords:
            continue
        annotation = parameter.annotation
        if annotation is parameter.empty and parameter.kind not in VARIADIC_KINDS:
            annotation = _infer_annotation(parameter, tool_name)
        with report_type_errors(name, tool_name):
            is_context = scope.refers_to_class(annotation, context_type)
            annotation = context_type if is_context else scope.evaluate_annotation(annotation)
            keys = _list_unpacked_keys(annotation, scope)
        if parameter.kind not in VARIADIC_KINDS:
            yield ToolParameter(name, annotation, parameter.default)
        elif parameter.kind is parameter.VAR_KEYWORD and keys is not None:
            yield from (key for key in keys if key.name not in bound_keywords)
        else:
            raise MisuseError(
                f"Make {name!r} a plain named parameter of the tool {tool_name!r}, "
                "or use **kwargs: Unpack[a TypedDict]."
            )


@contextmanager
def report_type_errors(name: str, tool_name: str) -> Iterator[None]:
    """Raise a `MisuseError` that names the parameter. An annotation can raise any exception."""
    try:
        yield
    except NameError as error:
        raise MisuseError(
            f"Define the type of {name!r} in the tool {tool_name!r} at module level, outside "
            f"`if TYPE_CHECKING`: {get_first_sentence(error)}."
        ) from None
    except Exception as error:
        raise MisuseError(
            f"Give the parameters of {tool_name!r} types that JSON can hold; {name!r} has none: "
            f"{get_first_sentence(error) if str(error) else type(error).__name__}."
        ) from None


def _infer_annotation(parameter: Parameter, tool_name: str) -> Any:
    default = parameter.default
    if isinstance(default, FieldInfo):
        default = default.default
    if default is None:
        return Any
    if isinstance(default, _INFERRED_TYPES):
        return type(default)
    if parameter.name == "self":
        raise MisuseError(
            f"Bind 'self': make the tool from a bound method, as in tool(instance.{tool_name})."
        )
    raise MisuseError(f"Add a type annotation to {parameter.name!r} in the tool {tool_name!r}.")


def _list_unpacked_keys(annotation: Any, scope: AnnotationScope) -> list[ToolParameter] | None:
    """Return the keys of an `Unpack[TypedDict]`, or `None` for any other annotation."""
    if get_origin(annotation) is not Unpack:
        return None
    (unpacked,) = get_args(annotation)
    typed_dict = get_origin(unpacked) or unpacked
    if not hasattr(typed_dict, "__required_keys__"):
        return None
    variables = getattr(typed_dict, "__parameters__", ())
    type_arguments = dict(zip(variables, get_args(unpacked), strict=False))
    keys = []
    for name, hint in get_type_hints(typed_dict, None, scope.locals, include_extras=True).items():
        key_type, is_required = _remove_qualifiers(hint, name in typed_dict.__required_keys__)
        if isinstance(key_type, TypeVar):
            key_type = type_arguments.get(key_type, key_type)
        elif type_arguments and (used := getattr(key_type, "__parameters__", ())):
            key_type = key_type[*(type_arguments.get(variable, variable) for variable in used)]
        keys.append(ToolParameter(name, key_type, Parameter.empty if is_required else NOT_REQUIRED))
    return keys


def _remove_qualifiers(hint: Any, is_required: bool) -> tuple[Any, bool]:
    """Also return whether the key is required: `__required_keys__` ignores string annotations."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        inner, is_required = _remove_qualifiers(arguments[0], is_required)
        return Annotated[inner, *arguments[1:]], is_required
    if origin in (Required, NotRequired, ReadOnly):
        is_required = is_required if origin is ReadOnly else origin is Required
        return _remove_qualifiers(arguments[0], is_required)
    return hint, is_required

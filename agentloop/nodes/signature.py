"""A tool's name, description, schema and parser, read from its function."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from pydantic_core import ValidationError
lazy from pydantic import BaseModel, ConfigDict, Field, create_model
lazy from pydantic.json_schema import GenerateJsonSchema

from agentloop.errors import MisuseError
from agentloop.nodes.annotations import AnnotationScope
from agentloop.nodes.callables import CallableLayers, adapt_arguments, get_defining_function
from agentloop.nodes.coercion import validate_coerced
from agentloop.nodes.docstring import split_docstring
from agentloop.nodes.json_schema import SchemaNode
from agentloop.nodes.parameters import (
    NOT_REQUIRED,
    ToolParameter,
    iter_parameters,
    report_type_errors,
)
from agentloop.util.serialization import normalize_schema


class ToolDefinition(NamedTuple):
    fields: dict[str, Any]
    """The arguments of `Tool`, except `function`."""
    adapt_function: Callable[[Callable[..., Any]], Callable[..., Any]]
    """Makes a function with this signature take the parsed arguments by keyword."""


def read_signature(function: Callable[..., Any], context_type: type) -> ToolDefinition:
    layers = CallableLayers(function)
    name, scope = layers.get_name(), AnnotationScope(layers)
    outermost = get_defining_function(function)
    if inspect.isgeneratorfunction(outermost) or inspect.isasyncgenfunction(outermost):
        raise MisuseError(f"The tool {name!r} must return its result, not yield it.")
    try:
        signature, bound_keywords = layers.get_signature(), layers.get_bound_keywords()
    except (TypeError, ValueError) as error:
        problem = error.__cause__ or error  # only the cause names a partial's invalid argument
        raise MisuseError(f"The tool {name!r} has no valid signature: {problem}.") from None
    parameters = list(iter_parameters(signature, bound_keywords, scope, name, context_type))
    context_names = [p.name for p in parameters if p.annotation is context_type]
    if len(context_names) > 1:
        raise MisuseError(
            f"Remove {context_names[1]!r}: the tool {name!r} already takes a context."
        )
    parameters = [p for p in parameters if p.annotation is not context_type]
    names = [parameter.name for parameter in parameters]
    hidden_names = (layers.get_source_parameters() | bound_keywords) - set(names)
    description, descriptions = split_docstring(layers.get_docstring(), names, hidden_names)

    fields = [_build_field(p, descriptions.get(p.name), scope) for p in parameters]
    try:
        model, schema = _build_model(name, fields, scope)
    except Exception:
        for parameter, field in zip(parameters, fields, strict=True):
            with report_type_errors(parameter.name, name):
                _build_model(name, [field], scope)
        raise
    # The parsed arguments have the keys of the schema, so that the policy finds their values.
    aliases = (field.validation_alias for field in model.model_fields.values())
    aliases = (getattr(alias, "choices", [alias])[0] for alias in aliases)
    keys = [a if isinstance(a, str) else key for a, key in zip(aliases, names, strict=True)]
    for key, count in (Counter(keys + context_names) | Counter(names)).items():
        if count > 1:
            raise MisuseError(f"Rename {key!r}: the tool {name!r} has two parameters of that name.")
    return ToolDefinition(
        {
            "name": name,
            "description": description,
            "parameters": schema,
            "parse": _create_parser(model, schema, keys),
            "context_parameter": next(iter(context_names), None),
        },
        partial(
            adapt_arguments,
            positional_names=[
                key for key, p in signature.parameters.items() if p.kind is p.POSITIONAL_ONLY
            ],
            aliases={key: name for key, name in zip(keys, names, strict=True) if key != name},
        ),
    )


def _build_field(parameter: ToolParameter, description: str | None, scope: AnnotationScope) -> Any:
    """Return a field for `create_model`. Later metadata overrides earlier metadata."""
    hint = parameter.annotation
    base, *metadata = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    defaults: dict[str, Any] = {"alias": parameter.name}
    if text := scope.find_description(hint):
        defaults["description"] = text
    if description:
        metadata.append(Field(description=description))
    hint = Annotated[base, Field(**defaults), *metadata]
    if parameter.default is NOT_REQUIRED:
        return hint, Field(default_factory=lambda: NOT_REQUIRED)
    return hint if parameter.default is inspect.Parameter.empty else (hint, parameter.default)


def _build_model(
    name: str, fields: Sequence[Any], scope: AnnotationScope
) -> tuple[type[BaseModel], dict[str, Any]]:
    # Fields are numbered, because pydantic reserves some names that a parameter may have.
    numbered_fields = {f"f{index}": field for index, field in enumerate(fields)}
    config = ConfigDict(extra="forbid", allow_inf_nan=False)
    model = create_model(name, __config__=config, **numbered_fields)
    if len(model.model_fields) != len(fields):
        raise TypeError("Final and ClassVar declare a class variable")
    model.model_rebuild(_types_namespace=scope.globals | scope.locals)  # only if it is incomplete
    schema = model.model_json_schema(schema_generator=_get_schema_generator())
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)  # it repeats the name, and is billed on every turn
    return model, normalize_schema(schema)


@cache
def _get_schema_generator() -> type[GenerateJsonSchema]:
    class SchemaGenerator(GenerateJsonSchema):
        """Omits a default that is not JSON, such as a sentinel, without a warning."""

        ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {
            "non-serializable-default"
        }

    return SchemaGenerator


def _create_parser(
    model: type[BaseModel], schema: Mapping[str, Any], keys: Sequence[str]
) -> Callable[[str], dict[str, Any]]:
    validate, root_node = model.__pydantic_validator__.validate_json, SchemaNode(schema)
    fields = list(zip(keys, model.model_fields, strict=True))

    def parse_arguments(text: str) -> dict[str, Any]:
        try:
            values = vars(validate(text))
        except ValidationError as error:
            values = vars(validate_coerced(validate, text, root_node, error)[1])
        return {key: values[field] for key, field in fields if values[field] is not NOT_REQUIRED}

    return parse_arguments

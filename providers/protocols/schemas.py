"""Conversion of JSON Schemas to the subsets that vendors accept.

A converted schema only guides the model: arguments and output are validated against the original.
An unsupported keyword can therefore be dropped, and only an invalid schema is an error.
"""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

type Schema = dict[str, Any]

MAX_NODES = 20_000

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_SUBSCHEMA_KEYWORDS = ("items", "additionalProperties")
_SUBSCHEMA_LIST_KEYWORDS = (*_COMBINATORS, "prefixItems")
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_FORBIDDEN_ROOT_KEYWORDS = {*_COMBINATORS, "$ref", "$schema", "enum", "const", "not"}
_STRICT_KEYWORDS = {"type", "description", "enum", "items", "properties", "anyOf"}
_GEMINI_KEYWORDS = _STRICT_KEYWORDS | {
    *("title", "format", "required", "additionalProperties", "prefixItems"),
    *("minimum", "maximum", "minItems", "maxItems"),
}


class SchemaError(ValueError):
    """An unusable schema. The message is a predicate that follows "whose schema"."""


def to_tool_schema(schema: Mapping[str, Any]) -> Schema:
    """Return `schema` as all vendors require it: an object root, and `items` on every array."""

    def normalize_node(node: Schema) -> Schema:
        if "$ref" in node:
            _resolve_reference(schema, node["$ref"])
        node = _map_children(node, normalize_node)
        if "array" in _get_types(node):
            node.setdefault("items", {})
        return node

    root = normalize_node(dict(schema))
    if not root.keys().isdisjoint(("$ref", *_COMBINATORS)):
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        root = definitions | _merge_union(_inline_references(root))
    if _get_types(root) and "object" not in _get_types(root):
        raise SchemaError("does not describe an object")
    root = {key: value for key, value in root.items() if key not in _FORBIDDEN_ROOT_KEYWORDS}
    return root | {"type": "object", "properties": root.get("properties") or {}}


def to_gemini_schema(schema: Mapping[str, Any]) -> Schema:
    """Return `schema` without references, type lists or keywords that Gemini does not document."""

    def restrict_node(node: Schema) -> Schema:
        node = _map_children(_normalize_unions(node), restrict_node)
        if "required" in node:
            properties = node.get("properties", {})
            node["required"] = [name for name in node["required"] if name in properties]
        return {key: value for key, value in node.items() if key in _GEMINI_KEYWORDS}

    return restrict_node(_inline_references(to_tool_schema(schema)))


def to_strict_schema(schema: Mapping[str, Any]) -> Schema | None:
    """Return a closed schema that all vendors enforce, or `None` if it excludes valid values."""
    union_count = 0

    def close_node(node: Schema, depth: int) -> Schema:
        nonlocal union_count
        node = _normalize_unions(node)
        union_count += "anyOf" in node
        node_type = node.get("type")
        is_open_object = node_type == "object" and (
            not node.get("properties")
            or node.get("additionalProperties", False) is not False
            or "patternProperties" in node
        )
        is_untyped_array = node_type == "array" and (not node.get("items") or "prefixItems" in node)
        if (
            is_open_object
            or is_untyped_array
            or not (node_type or "anyOf" in node)
            or depth > 8
            or union_count > 16
        ):
            raise SchemaError("cannot be closed")
        node = {key: value for key, value in node.items() if key in _STRICT_KEYWORDS}
        node = _map_children(node, lambda child: close_node(child, depth + 1))
        if node_type == "object":
            node |= {"required": list(node["properties"]), "additionalProperties": False}
        return node

    try:
        return (
            close_node(_inline_references(schema, max_nodes=500), 0)
            if schema.get("type") == "object"
            else None
        )
    except SchemaError:
        return None


def _get_types(node: Schema) -> list[str]:
    node_type = node.get("type", [])
    return node_type if isinstance(node_type, list) else [node_type]


def _map_children(node: Schema, transform: Callable[[Schema], Schema]) -> Schema:
    def transform_child(child: Any) -> Any:
        return transform(dict(child) if isinstance(child, Mapping) else {})

    node = dict(node)
    if isinstance(node.get("items"), list):  # the tuple syntax of older drafts
        node["prefixItems"] = node.pop("items")
    for key, value in node.items():
        if key in _SUBSCHEMA_KEYWORDS and isinstance(value, Mapping):
            node[key] = transform_child(value)
        elif key in _SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
            node[key] = [transform_child(child) for child in value]
        elif key in _SUBSCHEMA_MAP_KEYWORDS and isinstance(value, Mapping):
            node[key] = {
                name: transform_child(child) for name, child in value.items() if child is not False
            }
        elif key in (*_SUBSCHEMA_LIST_KEYWORDS, *_SUBSCHEMA_MAP_KEYWORDS):
            raise SchemaError(f"has a {type(value).__name__} under {key!r}")
    if not isinstance(required := node.get("required", []), list):  # a boolean in the oldest drafts
        del node["required"]
    elif not all(isinstance(name, str) for name in required):
        raise SchemaError("has a non-string value under 'required'")
    return node


def _resolve_reference(root: Mapping[str, Any], reference: object) -> Schema:
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        target: Any = root
        try:
            for segment in unquote(reference).split("/")[1:]:
                name = segment.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
            return {} if isinstance(target, bool) else dict(target)
        except LookupError, TypeError, ValueError:
            pass
    raise SchemaError(f"refers to {reference!r}, which it does not contain")


def _inline_references(root: Mapping[str, Any], max_nodes: int = MAX_NODES) -> Schema:
    """Expand `$ref` and `allOf`. A recursive reference becomes an unconstrained object."""
    node_count = 0

    def expand_node(node: Schema, path: tuple[str, ...]) -> Schema:
        nonlocal node_count
        if (node_count := node_count + 1) > max_nodes:
            raise SchemaError(f"expands to more than {max_nodes:,} nodes")
        node = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
        if (reference := node.pop("$ref", None)) in path:
            return {"type": "object", "description": "Has the same form as its enclosing object."}
        if reference is not None:
            return expand_node(_resolve_reference(root, reference) | node, (*path, reference))
        node = _map_children(node, lambda child: expand_node(child, path))
        for part in node.pop("allOf", ()):
            required = [*part.get("required", ()), *node.get("required", ())]
            properties = part.get("properties", {}) | node.get("properties", {})
            node = part | node
            if properties:
                node |= {"properties": properties, "required": list(dict.fromkeys(required))}
        return node

    return expand_node(dict(root), ("#",))


def _merge_union(root: Schema) -> Schema:
    """Merge a union of object schemas into one object schema that accepts every variant."""
    variants = [*root.get("anyOf", ()), *root.get("oneOf", ())]
    if variants and all(
        _get_types(variant) and "object" not in _get_types(variant) for variant in variants
    ):
        raise SchemaError("does not describe an object")
    schemas_by_property: dict[str, list[Schema]] = {}
    for variant in variants:
        for name, schema in variant.get("properties", {}).items():
            if schema not in schemas_by_property.setdefault(name, []):
                schemas_by_property[name].append(schema)
    merged = {
        name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        for name, schemas in schemas_by_property.items()
    }
    return root | {"properties": merged | root.get("properties", {})}


def _normalize_unions(node: Schema) -> Schema:
    """Rewrite `const` as `enum`, and `oneOf` and type lists as `anyOf`."""
    node = dict(node)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if isinstance(node.get("type"), list):
        shared = {"description": node.pop("description")} if "description" in node else {}
        variants = [
            {"type": type_name} if type_name == "null" else node | {"type": type_name}
            for type_name in node["type"]
        ]
        return shared | {"anyOf": variants}
    return node

"""The keywords of a JSON schema that determine the types of a value and of its members."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

_TYPES_BY_NAME: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_ALL_TYPES = frozenset(t for types in _TYPES_BY_NAME.values() for t in types)
_STRICT_FORMATS = ("date", "date-time", "time", "duration", "email", "uri", "uuid", "uuid4")


class SchemaNode:
    """A subschema, read on first use. An unknown or malformed keyword allows every value."""

    def __init__(self, schema: object, root: SchemaNode | None = None) -> None:
        self.keywords: Mapping[str, Any] = schema if isinstance(schema, Mapping) else {}
        self._root = root or self
        self._nodes_by_reference: dict[str, SchemaNode] = {}

    @cached_property
    def types(self) -> frozenset[type]:
        """The Python types of the values that `type` allows."""
        names = self._get_list("type") or [self.keywords.get("type")]
        types = {t for name in names for t in _TYPES_BY_NAME.get(str(name), _ALL_TYPES)}
        return frozenset(types | {type(None)} if self.keywords.get("nullable") else types)

    @cached_property
    def unconstrained_types(self) -> frozenset[type]:
        """The types whose values are valid without further checks."""
        if self.unions or self.choices:
            return frozenset()
        is_constrained: dict[type, object] = {
            dict: self.properties or self.required or self.is_closed or self.additional.keywords,
            list: self.prefix_items or self.items.keywords,
            str: self.has_strict_format,
        }
        return frozenset(t for t in self.types if not is_constrained.get(t))

    @cached_property
    def choices(self) -> list[Any]:
        return [self.keywords["const"]] if "const" in self.keywords else self._get_list("enum")

    @cached_property
    def has_strict_format(self) -> bool:
        """Whether `format` excludes prose and JSON text."""
        return self.keywords.get("format") in _STRICT_FORMATS

    @cached_property
    def unions(self) -> list[list[SchemaNode]]:
        """A valid value matches a node of each list. `$ref` and `allOf` give lists of one node."""
        unions = [self._get_nodes("anyOf"), self._get_nodes("oneOf")]
        unions += ([node] for node in self._get_nodes("allOf"))
        if isinstance(reference := self.keywords.get("$ref"), str):
            unions.append([self._root._resolve_reference(reference)])
        return [union for union in unions if union]

    @cached_property
    def properties(self) -> dict[str, SchemaNode]:
        if not isinstance(properties := self.keywords.get("properties"), Mapping):
            return {}
        return {key: SchemaNode(schema, self._root) for key, schema in properties.items()}

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(map(str, self._get_list("required")))

    @cached_property
    def additional(self) -> SchemaNode:
        """The schema of the members that `properties` does not list."""
        return SchemaNode(self._get_additional_schema(), self._root)

    @cached_property
    def is_closed(self) -> bool:
        return self._get_additional_schema() is False

    @cached_property
    def prefix_items(self) -> list[SchemaNode]:
        return self._get_nodes("prefixItems") or self._get_nodes("items")

    @cached_property
    def items(self) -> SchemaNode:
        return SchemaNode(self.keywords.get("items"), self._root)

    @cached_property
    def alternatives(self) -> list[SchemaNode]:
        """This node and those in its unions at any depth, except the ones that declare no type."""
        nodes = self._iter_nodes(set())
        return [node for node in nodes if node.choices or "type" in node.keywords]

    def declares_type(self, value_type: type) -> bool:
        return any(value_type in node.types and not node.choices for node in self.alternatives)

    def _iter_nodes(self, visited: set[SchemaNode]) -> Iterator[SchemaNode]:
        if self not in visited:
            visited.add(self)
            yield self
            for union in self.unions:
                for node in union:
                    yield from node._iter_nodes(visited)

    def _get_additional_schema(self) -> object:
        has_patterns = "patternProperties" in self.keywords
        return None if has_patterns else self.keywords.get("additionalProperties")

    def _get_list(self, keyword: str) -> list[Any]:
        value = self.keywords.get(keyword)
        return list(value) if isinstance(value, list | tuple) else []

    def _get_nodes(self, keyword: str) -> list[SchemaNode]:
        return [SchemaNode(schema, self._root) for schema in self._get_list(keyword)]

    def _resolve_reference(self, reference: str) -> SchemaNode:
        if reference not in self._nodes_by_reference:
            document, *keys = unquote(reference).split("/")
            target: Any = self.keywords if document == "#" else None
            for key in keys:
                if isinstance(target, list):
                    target = {str(index): item for index, item in enumerate(target)}
                name = key.replace("~1", "/").replace("~0", "~")
                target = target.get(name) if isinstance(target, Mapping) else None
            self._nodes_by_reference[reference] = SchemaNode(target, self)
        return self._nodes_by_reference[reference]

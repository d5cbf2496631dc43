"""Plain-text replies to an output type that has a string member, such as `Model | str`."""

import re

from agentloop.nodes.json_schema import SchemaNode

# The start of an object or of an array of objects, also with unquoted keys, or truncated.
_OBJECT_START = r"""(?:\[\s*)?\{\s*(?:["'}]|//|\w+\s*:|\w*\Z)"""
_ARRAY_START = r"""\[\s*(?:["'\[{]|(?:-?[\d.]+|true|false|null)\s*(?:,|\Z)|\Z)"""
_OPENING_FENCE = r"\s*(?:```[\w-]*\s*)?"


def list_text_candidates(reply: str, schema: SchemaNode) -> list[str]:
    """Return the strings that `reply` can stand for under `schema`, the preferred one first."""
    stripped = reply.strip()
    nodes = [node for node in schema.alternatives if str in node.types]
    if any(stripped in node.choices for node in nodes):
        return [stripped]
    # A path or bytes would accept any prose, such as an apology, so they need JSON.
    if any(not node.choices and "format" not in node.keywords for node in nodes):
        return list(dict.fromkeys((reply, stripped)))
    return [stripped] if any(node.choices or node.has_strict_format for node in nodes) else []


def is_json_attempt(reply: str, json_text: str | None, schema: SchemaNode) -> bool:
    """Return whether `reply`, which is invalid as JSON output, was meant as JSON and not as text.

    `json_text` is the JSON value in `reply`, if it has exactly one.
    """
    stripped = reply.strip()
    if stripped == json_text and stripped.startswith(('"', "null")):
        return True
    has_array = schema.declares_type(list)
    if not (has_array or schema.declares_type(dict)):
        return False
    start = f"(?:{_OBJECT_START}|{_ARRAY_START})" if has_array else _OBJECT_START
    if re.match(_OPENING_FENCE + start, stripped):
        return True
    nodes = [*schema.alternatives, *(n for a in schema.alternatives for n in a.items.alternatives)]
    keys = "|".join(re.escape(key) for node in nodes for key in node.properties)
    if keys and re.search(rf"""\{{\s*(?:{keys})\s*:|["'](?:{keys})["']\s*:""", reply):
        return True
    if json_text is None:
        return re.search(rf"(?m)^[ \t]*{start}", stripped) is not None
    if json_text.startswith("["):
        return has_array
    # An object within prose that has none of the declared keys is an example, and part of the text.
    return json_text.startswith("{") and not keys

"""Detection of a tool call that a model wrote as text, because its server did not parse it."""

import ast
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import Any

from agentloop.util.serialization import parse_json

ARGUMENT_KEYS = frozenset(("arguments", "parameters", "args", "input", "action_input"))

_NAME_KEYS = ("name", "tool", "tool_name", "function", "action")
_WRAPPER_KEYS = ("tool_calls", "tool_call", "function_call", "function")
_MAX_PYTHON_LENGTH = 100_000
_PYTHON_CALL_START = re.compile(r"\[?\s*[\w.]+\(")
_JSON_SEPARATOR = re.compile(r"(?<=\})[ \t\r]*[;\n]\s*(?=\{)")
_JSON_NAME = re.compile(r'"name"\s*:\s*"([\w.-]+)"')
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
# The tokens that open a call in chat templates: Hermes and Qwen, Nemotron, Llama, Mistral,
# DeepSeek, Kimi, Anthropic-style XML and Harmony.
_OPENING_MARKUP = re.compile(
    r"<(?:[\w-]{1,16}:)?(?:tool_?calls?|function_calls?|tool_use)>|<function=|<invoke name="
    r"|\[TOOL_CALLS\]|<[|\uff5c](?:python_tag|tool[_\u2581]call[\w\u2581]*)[|\uff5c]?>"
    r"|\bto=functions\.",
    re.IGNORECASE,
)
_MARKUP_WORDS = re.compile(r"tool\w*|calls?|begin|sep|functions?|invoke|name|json")


def find_textual_call(
    reply: str, tool_names: Collection[str], *, is_json_expected: bool = False
) -> str | None:
    """Return the tool that `reply` only calls, or that it ends with a call of in template markup.

    With `is_json_expected`, a bare JSON object in the form of a call is a legitimate answer.
    """
    text = reply.strip()
    if not (tool_names and text.endswith((*"}])>", "```"))):
        return None
    if text.startswith("```") and text.endswith("```") and text.count("```") == 2:
        text = text.partition("\n")[2].removesuffix("```").strip()
    try:
        value = parse_json(text)
    except ValueError:
        names = _list_separated_calls(text) or _list_python_calls(text) or _list_markup_calls(text)
    else:
        names = [] if is_json_expected else _list_json_calls(value)
    unqualified_names = (name.rpartition(".")[2] for name in names)
    return next((name for name in unqualified_names if name in tool_names), None)


def _list_json_calls(value: Any) -> list[str]:
    if isinstance(value, list):
        return [name for item in value for name in _list_json_calls(item)]
    if not isinstance(value, dict) or "description" in value:  # that would be a tool's definition
        return []
    for key in _WRAPPER_KEYS:
        if isinstance(value.get(key), dict | list):
            return _list_json_calls(value[key])
    names = [value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)]
    return names if ARGUMENT_KEYS & value.keys() else []


def _list_separated_calls(text: str) -> list[str]:
    """Cover JSON objects that are separated by line breaks or semicolons."""
    with suppress(ValueError):
        return _list_json_calls([parse_json(part) for part in _JSON_SEPARATOR.split(text)])
    return []


def _list_python_calls(text: str) -> list[str]:
    if len(text) <= _MAX_PYTHON_LENGTH and _PYTHON_CALL_START.match(text):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            # Without backslashes, an invalid escape sequence causes no SyntaxWarning.
            tree = ast.parse(re.sub(r"\\.", "_", text), mode="eval")
            return [ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return []


def _list_markup_calls(text: str) -> list[str]:
    """Return the name that follows the first markup token outside a code span."""
    prose = text if _OPENING_MARKUP.match(text) else _CODE.sub("", text)
    if not (markup := _OPENING_MARKUP.search(prose)):
        return []
    words = (match[0] for match in _IDENTIFIER.finditer(prose, markup.end()))
    first_name = islice((word for word in words if not _MARKUP_WORDS.fullmatch(word)), 1)
    is_json = prose[markup.end() :].lstrip().startswith(("{", "[", "```"))
    return [*first_name, *(_JSON_NAME.findall(prose, markup.end()) if is_json else ())]

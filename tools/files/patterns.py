"""Regular expressions and globs that are safe to accept from a model.

`re` backtracks, and holds the GIL while it does: `(a+)+$` would block every run in the process.
All patterns therefore use the linear-time Rust engine in pydantic-core.
"""

import re
from collections.abc import Callable

from pydantic_core import SchemaError, SchemaValidator, core_schema

type Matcher = Callable[[str], bool]

_NAME_CHAR = r"[^/\x00]"
_GLOB_TOKEN = re.compile(
    r"""(?<![^/]) \*{2,} /                              # ** as a whole segment
      | \*+ | \\.
      | \[ [!^]?+ \]?+ (?:\[:\w+:\] | \\. | [^]])*+ \]  # a character class
      | .""",
    re.VERBOSE | re.DOTALL,
)
_REGEX_TOKEN = re.compile(r"\\[xu]\{\w+\}|\\.|\[(?:\\.|[^]\\])*+\]|\{[\d, ]+\}|.", re.DOTALL)
_CLASS_TOKEN = re.compile(r"\[:\w+:\]|\\?.", re.DOTALL)


def compile_matcher(regex: str) -> Matcher:
    """Return a predicate that searches a string for `regex`. Raise `ValueError` if invalid."""
    try:
        schema = core_schema.str_schema(pattern=regex, regex_engine="rust-regex")
        return SchemaValidator(schema).isinstance_python
    except SchemaError as error:
        raise ValueError(str(error).rpartition("rror: ")[2]) from None


def estimate_expansion(regex: str) -> int:
    """Estimate how many atoms a valid `regex` gains when its counted repetitions are expanded.

    Matching time is linear in this count too, and a few characters can expand to millions of atoms.
    """
    group_sizes, last_size, atom_count = [0], 0, 0
    for token in _REGEX_TOKEN.findall(regex):
        if token == "(":
            group_sizes.append(0)
            continue
        if token == ")" and len(group_sizes) > 1:
            last_size = group_sizes.pop()
        elif token[0] == "{" and (counts := re.findall(r"\d+", token)):
            group_sizes[-1] -= last_size
            last_size *= int(counts[-1])
        else:
            last_size, atom_count = 1, atom_count + 1
        group_sizes[-1] += last_size
    return sum(group_sizes) - atom_count


def escape_regex(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", text)


def translate_glob(glob: str, *, braces: bool = False) -> str:
    """Translate a git-style `glob` to a regex for a whole path without a trailing slash."""
    replacements = {"?": _NAME_CHAR}
    if braces and "{" in glob:
        replacements |= {"{": "(?:", ",": "|", "}": ")"}
    if glob.endswith("/**"):
        glob += "/*"
    tokens = _GLOB_TOKEN.findall(glob.removeprefix("/"))
    regex = "".join(replacements.get(token) or _translate_token(token) for token in tokens)
    return f"(?:{regex})" if "/" in glob else f"(?:.*/)?(?:{regex})"


def _translate_token(token: str) -> str:
    if token.startswith("*"):
        return "(?:.*/)?" if token.endswith("/") else f"{_NAME_CHAR}*"
    if token.startswith("[") and len(token) > 1:
        negated = token[1] in "!^"
        members = _CLASS_TOKEN.findall(token[1 + negated : -1])
        inner = "".join(
            member if member == "-" or len(member) > 2 else escape_regex(member[-1])
            for member in members
        )
        return f"[[{'^' * negated}{inner}]&&{_NAME_CHAR}]"
    return escape_regex(token[-1])

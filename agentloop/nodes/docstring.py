"""Separation of the parameter descriptions in a docstring from the remaining text."""

import re
from collections.abc import Collection
from functools import partial
from textwrap import dedent, indent

lazy from docstring_parser import DocstringStyle, ParseError, parse

_TITLE = r"(?:(?:Keyword |Other )?(?:Args|Arguments|Parameters|Params)|Kwargs)"
_CONTINUATION = r"(?:\n+[ \t].*)*"
_GOOGLE_SECTION = rf"(?m)^({_TITLE}: *\n+)([ \t].*{_CONTINUATION}|.+(?:\n.+)*)(\n*)"
_NUMPY_SECTION = rf"(?m)^({_TITLE} *\n-+ *\n+)((?!.*\n-{{3}}).+(?:\n+(?!.*\n-{{3}}).+)*)(\n*)"
_FIELD_NAME = r"param|parameter|arg|argument|key|keyword|type"
_SPHINX_FIELD = rf"(?m)^[:@]({_FIELD_NAME}) (.*{_CONTINUATION})\n*"


def split_docstring(
    docstring: str, visible_names: Collection[str], hidden_names: Collection[str]
) -> tuple[str, dict[str, str]]:
    """Return `docstring` without the entries of these parameters, and their descriptions.

    Each entry is parsed separately, so a malformed one stays in the text and affects no other.
    """
    descriptions: dict[str, str] = {}

    def extract_entry(source: str, style: str, needs_description: bool = True) -> bool:
        names, description = _parse_entry(source, style)
        new_names = [name for name in names if name in visible_names and name not in descriptions]
        if new_names and description and needs_description:
            descriptions.update(dict.fromkeys(new_names, description))
            return all(name in new_names or name in hidden_names for name in names)
        removable = hidden_names if needs_description else {*visible_names, *hidden_names}
        return bool(names) and all(name in removable for name in names)

    def filter_section(style: str, match: re.Match[str]) -> str:
        heading, body, separator = match.groups()
        margin = body[: len(body) - len(body.lstrip())]
        template = "Args:\n{}" if style == "GOOGLE" else "Parameters\n----------\n{}"
        prefix = "    " if style == "GOOGLE" else ""
        remaining = [
            entry
            for entry in re.split(rf"(?m)^(?=[ \t]{{0,{len(margin)}}}\S)", body)
            if not extract_entry(template.format(indent(dedent(entry), prefix)), style)
        ]
        text = "".join(remaining).rstrip()
        return heading + text + separator if text else ""

    def filter_field(match: re.Match[str]) -> str:
        is_extracted = extract_entry(f":param {match[2]}", "REST", match[1] != "type")
        return "" if is_extracted else match[0]

    docstring = re.sub(_NUMPY_SECTION, partial(filter_section, "NUMPYDOC"), docstring)
    docstring = re.sub(_GOOGLE_SECTION, partial(filter_section, "GOOGLE"), docstring)
    return re.sub(_SPHINX_FIELD, filter_field, docstring).strip(), descriptions


def _parse_entry(source: str, style: str) -> tuple[list[str], str | None]:
    """Return the parameter names and the description in a docstring that has one entry."""
    try:
        # The parser dedents all lines after the first, so the first is left empty.
        (entry,) = parse(f"\n{source}", DocstringStyle[style]).params
    except ParseError, ValueError:
        return [], None
    return [name.strip("-*` ") for name in entry.arg_name.split(",")], entry.description

"""Formats the difference between recorded and actual steps."""

from difflib import unified_diff

from agentloop.testing.transcripts.json_format import render_json

_MAX_LINES, _MAX_WIDTH = 30, 160


def format_diff(expected: list[object], actual: list[object]) -> list[str]:
    before, after = ("\n".join(map(render_json, steps)).split("\n") for steps in (expected, actual))
    lines = list(unified_diff(before, after, "transcript", "this run", n=2, lineterm=""))
    # A long line starts shortly before the first index at which the first changed pair differs.
    old, new = (next((line[1:] for line in lines[2:] if line[0] == sign), "") for sign in "-+")
    mismatch_index = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
    start = mismatch_index - _MAX_WIDTH // 2
    output = [_truncate_line(line, start) for line in lines[:_MAX_LINES]]
    return output + [f"({len(lines) - _MAX_LINES} more lines)"] * (len(lines) > _MAX_LINES)


def _truncate_line(line: str, start: int) -> str:
    if len(line) > _MAX_WIDTH and 0 < start < len(line):
        line = f"{line[0]}…{line[start:]}"
    return line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]}…"

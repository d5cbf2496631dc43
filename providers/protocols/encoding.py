"""Conversions of call ids, tool names and media that several protocols use in requests."""

import re
from collections.abc import Iterable
from hashlib import sha256

from agentloop.messages import Media, Message, ToolResult


def to_wire_id(call_id: str, id_pattern: re.Pattern[str]) -> str:
    """Return `call_id` if it matches `id_pattern`, or else a deterministic 9-character hash."""
    if id_pattern.fullmatch(call_id):
        return call_id
    digest = sha256(call_id.encode()).digest()
    alphabet = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
    return "".join(alphabet[byte % len(alphabet)] for byte in digest[:9])


_INVALID_NAME_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")


def to_wire_name(name: str) -> str:
    """Sanitize a tool name: a model can call an unknown name that vendors reject in a history."""
    return _INVALID_NAME_CHARACTER.sub("_", name)[:64] or "_"


def build_data_url(media: Media) -> str:
    return f"data:{media.media_type};base64,{media.data}"


def build_attachment_message(results: Iterable[ToolResult]) -> Message | None:
    """Return the media of `results` as a user message, for protocols with text-only results."""
    content: list[str | Media] = []
    for result in results:
        if result.media:
            content += [f"Attached to the result of {result.tool}:", *result.media]
    return Message.user(*content) if content else None

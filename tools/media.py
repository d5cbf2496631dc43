"""Detects images and PDFs by signature: a wrong extension or header would fail a model call."""

import re

from agentloop.messages import MAX_MEDIA_BYTES, Media
from agentloop.nodes.tool_context import ToolError

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-\d",
}


def detect_media_type(head: bytes) -> str | None:
    matches = (
        media_type for media_type, signature in _SIGNATURES.items() if re.match(signature, head)
    )
    return next(matches, None)


def get_max_bytes(media_type: str) -> int:
    return MAX_MEDIA_BYTES[media_type] // 4 * 3  # the limit applies to the base64 text


def create_media(data: bytes, media_type: str) -> Media:
    if len(data) > (limit := get_max_bytes(media_type)):
        # MCP results include this message and replay compares them, so its text must not change.
        raise ToolError(f"This {media_type} is over the {limit:,} bytes that a model takes.")
    return Media.from_bytes(data, media_type)

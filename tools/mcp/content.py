"""Converts the content blocks of an MCP result to text or media."""

from base64 import b64decode

from mcp import types

from agentloop.messages import Media
from agentloop.nodes.tool_context import ToolError
from agentloop.tools.media import create_media, detect_media_type


def convert_block(block: types.ContentBlock) -> str | Media:
    match block:
        case types.TextContent(text=text):
            return text
        case types.ResourceLink(name=name, uri=uri):
            return f"[{name}: {uri}]"
        case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
            return f"[{uri}]\n{text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return _decode_media(resource.blob, resource.mime_type)
    assert isinstance(block, types.ImageContent | types.AudioContent)
    return _decode_media(block.data, block.mime_type)


def _decode_media(encoded: str, mime_type: str | None) -> str | Media:
    """Return media, or a note if a model does not support the data: the call itself succeeded."""
    try:
        data = b64decode(encoded)
        if media_type := detect_media_type(data):
            return create_media(data, media_type)
    except (ValueError, ToolError) as error:
        return f"[Left out {mime_type or 'binary'} data: {error}]"
    return f"[Left out {mime_type or 'binary'} data, which a model cannot take.]"

"""Converts a download to a tool result."""

from agentloop.messages import Media
from agentloop.nodes.tool_context import ToolError
from agentloop.tools.fetch.download import Download
from agentloop.tools.fetch.html_text import extract_text
from agentloop.tools.media import create_media, detect_media_type
from agentloop.tools.secret_boundaries import SecretBoundaries

_MAX_ERROR_CHARS = 2000


def render_download(download: Download, raw: bool) -> str | Media:
    response, limit = download.response, download.exceeded_limit
    if response.is_success and (media_type := detect_media_type(download.body)):
        if limit:
            raise ToolError(f"This {media_type} is over the limit of {limit:,} bytes.")
        return create_media(download.body, media_type)
    content_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        text = download.body.decode(response.encoding or "utf-8", "replace").removeprefix("\ufeff")
    except LookupError, UnicodeError:
        raise ToolError(f"The response has the unknown charset {response.encoding!r}.") from None
    if content_type in ("text/html", "application/xhtml+xml") and not raw:
        text = extract_text(text, str(download.url))
    if not response.is_success:
        status = f"{download.url} returned {response.status_code} {response.reason_phrase}."
        end = SecretBoundaries(is_error=True).find_start(text, _MAX_ERROR_CHARS)
        raise ToolError(f"{status}\n{text[:end]}".strip())
    if "\0" in text:
        raise ToolError(f"This is binary data ({content_type or 'no content type'}), not text.")
    truncation_note = f"\n[Cut at the limit of {limit:,} bytes.]" if limit else ""
    return f"[{download.url}]\n{text}{truncation_note}"

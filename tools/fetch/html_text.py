"""Extracts the text of an HTML page."""

import re
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import urljoin

from agentloop.nodes.tool_context import ToolError

_HIDDEN_TAGS = {"script", "style", "svg", "template"}
_BLOCK_TAG = re.compile(
    r"p|div|br|hr|h[1-6]|li|d[dt]|[dou]l|tr|table|pre|title|blockquote|figcaption"
    r"|section|article|aside|main|nav|header|footer"
)


def extract_text(html: str, url: str) -> str:
    """Return the text of `html`, one block element per line, with link targets based on `url`."""
    parser = _TextExtractor(url)
    # The final `<br>` flushes buffered text; `close` takes quadratic time on unclosed tags.
    # HTMLParser can raise on `<![`, so it becomes `<!`, which parses as a comment, as in a browser.
    try:
        parser.feed(html.replace("<![", "<!") + "<br>")
    except ValueError:
        raise ToolError("This page's HTML does not parse. Fetch it with `raw`.") from None
    return "".join(parser.parts).strip()


class _TextExtractor(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._base_url = url
        self.parts = ["\n"]
        self._hidden_depth = self._pre_depth = 0
        self._link_url = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._handle_tag(tag, 1)
        if tag == "a" and (href := dict(attrs).get("href")) and not href.startswith("#"):
            with suppress(ValueError):
                self._link_url = urljoin(self._base_url, href)
        elif tag in ("td", "th") and not self.parts[-1].endswith("\n"):
            self.handle_data(" | ")

    def handle_endtag(self, tag: str) -> None:
        self._handle_tag(tag, -1)
        if tag == "a":
            if self._link_url.startswith("http"):
                self.handle_data(f" ({self._link_url})")
            self._link_url = ""

    def handle_data(self, data: str) -> None:
        if not self._pre_depth:
            data = re.sub(r"\s+", " ", data)
            if self.parts[-1][-1].isspace():
                data = data.lstrip()
        if data and not self._hidden_depth:
            self.parts.append(data)

    def _handle_tag(self, tag: str, depth_change: int) -> None:
        if tag in _HIDDEN_TAGS:
            self._hidden_depth = max(0, self._hidden_depth + depth_change)
        elif tag == "pre":
            self._pre_depth = max(0, self._pre_depth + depth_change)
        if _BLOCK_TAG.fullmatch(tag) and not self.parts[-1].endswith("\n"):
            self.parts[-1] = self.parts[-1].rstrip(" ") + "\n"

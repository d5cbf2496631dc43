"""Conversion of a leading `<think>` block, which some servers leave in the text, to reasoning."""

import re

from agentloop.provider import ReasoningChunk, TextChunk

THINK_SLOT = "<think>"

_OPENING_TAG, _CLOSING_TAG = "<think>", "</think>"
_CLOSING_LINE = re.compile(rf"^{_CLOSING_TAG}[ \t\r]*$\s*", re.MULTILINE)
_MAX_LEADING_WHITESPACE = 4096


class ThinkBlockParser:
    """Rewrites the text chunks of one reply until `is_done`. A tag may span several chunks."""

    def __init__(self) -> None:
        self.is_done = False
        """The visible text has begun, so later chunks need no parsing."""
        self._pending = TextChunk("")
        self._is_inside = self._has_block = False
        self._removed_length = 0

    @property
    def withheld_length(self) -> int:
        """The number of received characters that are in no returned chunk."""
        return self._removed_length + len(self._pending.text)

    def parse_chunk(self, chunk: TextChunk) -> list[TextChunk | ReasoningChunk]:
        text, chunks = self._pending.text + chunk.text, list[TextChunk | ReasoningChunk]()
        while True:
            if self._is_inside:
                reasoning, tag, text = text.partition(_CLOSING_TAG)
                if not tag:
                    reasoning, text = _split_partial_tag(reasoning)
                chunks.append(ReasoningChunk(reasoning, THINK_SLOT))
                if not tag:
                    break
                self._is_inside = False
                self._removed_length += len(tag)
            stripped = text.lstrip()
            if stripped.startswith(_OPENING_TAG):
                self._removed_length += len(text) - len(stripped) + len(_OPENING_TAG)
                text = stripped.removeprefix(_OPENING_TAG)
                self._is_inside = self._has_block = True
            elif _OPENING_TAG.startswith(stripped) and len(text) <= _MAX_LEADING_WHITESPACE:
                break
            else:
                self.is_done, self._pending = True, TextChunk("")
                if self._has_block:
                    self._removed_length += len(text) - len(stripped)
                    text = stripped
                return [*chunks, TextChunk(text, chunk.slot, chunk.state)]
        self._pending = TextChunk(text, chunk.slot)
        return [*chunks, TextChunk("", chunk.slot, chunk.state)]

    def pop_pending_chunk(self) -> TextChunk | ReasoningChunk:
        """Release the text that is withheld because it may be the start of a tag."""
        pending, self._pending = self._pending, TextChunk("")
        return ReasoningChunk(pending.text, THINK_SLOT) if self._is_inside else pending


def _split_partial_tag(text: str) -> tuple[str, str]:
    start = text.rfind("<", -len(_CLOSING_TAG))
    is_partial = start >= 0 and _CLOSING_TAG.startswith(text[start:])
    return (text[:start], text[start:]) if is_partial else (text, "")


def split_unopened_block(text: str) -> tuple[str, str]:
    """Return the reasoning and the rest, if the chat template opened the block in the prompt.

    The closing tag must be on a line of its own, outside a code fence, and must not follow an
    opening tag or a colon, so that an answer about these tags stays intact.
    """
    if _CLOSING_TAG in text and (match := _CLOSING_LINE.search(text)):
        reasoning = text[: match.start()]
        is_quoted = reasoning.rstrip().endswith(":") or reasoning.count("```") % 2
        if not (is_quoted or _OPENING_TAG in reasoning):
            return reasoning, text[match.end() :]
    return "", text

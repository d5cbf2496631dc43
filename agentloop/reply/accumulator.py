"""Accumulation of any provider's chunks into one reply."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from agentloop.messages import Message, Opaque, Part, Reasoning, Text, ToolCall
from agentloop.provider import (
    CallChunk,
    Chunk,
    Fault,
    Finish,
    FinishReason,
    KeepAlive,
    ProviderError,
    ReasoningChunk,
    TextChunk,
    UsageChunk,
)
from agentloop.reply.call_assembly import (
    assemble_arguments,
    assemble_name,
    is_placeholder,
    merge_restated_calls,
)
from agentloop.reply.think_blocks import THINK_SLOT, ThinkBlockParser, split_unopened_block
from agentloop.util.sanitization import sanitize_json, sanitize_text
from agentloop.util.validation import is_blank
from agentloop.values.usage import Usage

MAX_REPLY_CHARACTERS = 8 << 20
MAX_REPLY_CHUNKS = 500_000
MAX_REPLY_PARTS = 16_384
MAX_CALLS = 1024

type ContentChunk = TextChunk | ReasoningChunk | CallChunk


@dataclass(slots=True)
class _PartBuffer:
    chunk_type: type
    slot: Hashable
    fragments: list[str] = field(default_factory=list)
    state: Opaque | None = None
    id: str = ""
    name: str = ""


_NO_BUFFER = _PartBuffer(type(None), None)


class Accumulator:
    """`on_text` receives each non-empty text or reasoning chunk, after `<think>` parsing."""

    def __init__(self, on_text: Callable[[TextChunk | ReasoningChunk], None] | None = None) -> None:
        self.usage: Usage | None = None
        self.is_context_edited = False
        self.last_finish: Finish | None = None
        self._on_text = on_text
        self._finish: FinishReason | None = None
        self._calls_at_finish: list[tuple[str, str]] | None = None
        self._has_late_calls = False
        self._think_parser = ThinkBlockParser()
        self._buffers: list[_PartBuffer] = []
        self._slots: dict[tuple[type, Hashable], _PartBuffer] = {}
        self._last_buffer = self._open_ended_buffer = _NO_BUFFER
        self._call_count = self._character_count = self._chunk_count = 0

    @property
    def finish(self) -> FinishReason | None:
        """The finish reason. It counts only for the content that preceded it."""
        if self._calls_at_finish is not None and self._calls_at_finish != self._list_calls():
            return None
        return self._finish

    @property
    def withheld_length(self) -> int:
        """The number of generated characters, such as think tags, that are not in the message."""
        return self._think_parser.withheld_length

    @property
    def is_writing_output(self) -> bool:
        """Whether the latest content was text or a tool call, not reasoning."""
        buffer = self._last_buffer
        return buffer.chunk_type is CallChunk or (
            buffer.chunk_type is TextChunk and bool(buffer.fragments)
        )

    def add_chunk(self, chunk: Chunk) -> bool:
        """Add `chunk`, and return whether it counts as progress for the stall timeout."""
        buffer = self._open_ended_buffer
        # The hot path: plain content that continues the previous chunk's part.
        if type(chunk) is buffer.chunk_type:
            content: CallChunk = chunk  # type: ignore[assignment]
            if (
                content.slot == buffer.slot
                and content.state is None
                and (
                    buffer.chunk_type is not CallChunk
                    or not (content.id or content.name or content.is_snapshot)
                )
            ):
                if not (text := content.text):
                    return False
                buffer.fragments.append(text)
                self._character_count += len(text)
                self._chunk_count += 1
                if (
                    self._character_count > MAX_REPLY_CHARACTERS
                    or self._chunk_count > MAX_REPLY_CHUNKS
                ):
                    raise _build_length_error()
                if self._on_text is not None and buffer.chunk_type is not CallChunk:
                    self._on_text(chunk)  # type: ignore[arg-type]
                return True
        match chunk:
            case UsageChunk():
                self.usage = chunk.usage
                self.is_context_edited |= chunk.is_context_edited
                return False
            case Finish():
                return self._add_finish(chunk)
            case KeepAlive():
                return False
        if self._finish in ("stop", "pause"):
            self._reopen_reply(chunk)
        if isinstance(chunk, TextChunk) and not self._think_parser.is_done:
            is_progress = [self._add_content(c) for c in self._think_parser.parse_chunk(chunk)]
            return any(is_progress)
        return self._add_content(chunk)

    def _add_finish(self, chunk: Finish) -> bool:
        if (pending := self._think_parser.pop_pending_chunk()).text:
            self._add_content(pending)
        is_first = self.last_finish is None
        self.last_finish, self._finish, self._calls_at_finish = chunk, chunk.reason, None
        self._open_ended_buffer = _NO_BUFFER
        return is_first

    def _reopen_reply(self, chunk: ContentChunk) -> None:
        """Withdraw the finish reason for late content, unless it only restates the calls."""
        if isinstance(chunk, CallChunk):
            if not self._has_late_calls:  # once, because it takes time in proportion to the reply
                self._has_late_calls, self._calls_at_finish = True, self._list_calls()
            elif self._calls_at_finish is None:
                self._finish = None
        elif isinstance(chunk, TextChunk) and not is_blank(chunk.text):
            self._finish = None

    def _add_content(self, chunk: ContentChunk) -> bool:
        key = (type(chunk), chunk.slot)
        buffer = existing = self._slots.get(key)
        if buffer is None:
            buffer = self._open_buffer(key)
        text = chunk.text
        if isinstance(chunk, CallChunk):
            # Some servers send a new id with each fragment of the arguments.
            if chunk.id and buffer.id and chunk.id != buffer.id and (chunk.name or not text):
                buffer = self._open_buffer(key)
            buffer.id = buffer.id or chunk.id or ""
            if chunk.name:
                buffer.name = assemble_name(buffer.name, chunk.name)
            if chunk.is_snapshot:
                text = self._apply_snapshot(buffer, text)
        if chunk.state is not None:
            buffer.state = chunk.state
        self._last_buffer = buffer
        is_plain = self._think_parser.is_done or not isinstance(chunk, TextChunk)
        self._open_ended_buffer = buffer if is_plain and self._finish is None else _NO_BUFFER
        if not text:
            return buffer is not existing
        buffer.fragments.append(text)
        self._character_count += len(text)
        self._chunk_count += 1
        if self._character_count > MAX_REPLY_CHARACTERS or self._chunk_count > MAX_REPLY_CHUNKS:
            raise _build_length_error()
        if self._on_text is not None and not isinstance(chunk, CallChunk):
            self._on_text(chunk)
        return True

    def _apply_snapshot(self, buffer: _PartBuffer, snapshot: str) -> str:
        """Return the text to append. A placeholder, or a prefix of what arrived, adds nothing."""
        received = "".join(buffer.fragments)
        if is_placeholder(snapshot) or received.startswith(snapshot):
            return ""
        self._character_count -= len(received)
        buffer.fragments.clear()
        return snapshot

    def _open_buffer(self, key: tuple[type, Hashable]) -> _PartBuffer:
        self._call_count += key[0] is CallChunk
        if self._call_count > MAX_CALLS:
            raise _build_size_error(f"{MAX_CALLS:,} tool calls")
        if len(self._buffers) >= MAX_REPLY_PARTS:
            raise _build_size_error(f"{MAX_REPLY_PARTS:,} parts")
        buffer = self._slots[key] = _PartBuffer(*key)
        self._buffers.insert(0 if buffer.slot == THINK_SLOT else len(self._buffers), buffer)
        return buffer

    def _list_calls(self) -> list[tuple[str, str]]:
        return [(call.name, "".join(call.arguments.split())) for call in self.build_message().calls]

    def build_message(self) -> Message:
        """Return the reply received so far. A call's id is `""` if the vendor sent none."""
        parts: list[Part] = []
        is_first_text = True
        # The last call of an unfinished reply may be a prefix that only resembles a restatement.
        calls = [buffer for buffer in self._buffers if buffer.chunk_type is CallChunk]
        unfinished_call = calls[-1] if calls and self._finish not in ("stop", "pause") else None
        for buffer in self._buffers:
            if buffer.chunk_type is CallChunk:
                parts.append(_build_call(buffer, is_complete=buffer is not unfinished_call))
                continue
            text = sanitize_text("".join(buffer.fragments))
            if buffer.chunk_type is TextChunk and text and is_first_text:
                is_first_text = False
                reasoning, text = split_unopened_block(text)
                parts += [Reasoning(reasoning)] if reasoning else []
            if text or buffer.state:
                part_type = Text if buffer.chunk_type is TextChunk else Reasoning
                parts.append(part_type(text, buffer.state))
        return Message("assistant", tuple(merge_restated_calls(parts) if calls else parts))


def _build_call(buffer: _PartBuffer, is_complete: bool) -> ToolCall:
    arguments = assemble_arguments(buffer.fragments) if is_complete else "".join(buffer.fragments)
    call_id, name = sanitize_text(buffer.id), sanitize_text(buffer.name)
    return ToolCall(call_id, name, sanitize_json(arguments), buffer.state)


def _build_length_error() -> ProviderError:
    return _build_size_error(f"{MAX_REPLY_CHARACTERS:,} characters or {MAX_REPLY_CHUNKS:,} chunks")


def _build_size_error(limit: str) -> ProviderError:
    return ProviderError(Fault("bad_response", f"The reply exceeded the limit of {limit}."))

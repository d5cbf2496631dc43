"""An incremental parser of server-sent events."""

from agentloop.provider import Fault, ProviderError

MAX_STREAM_BYTES = 256 << 20
MAX_EVENT_BYTES = 16 << 20
MAX_NON_EVENT_BYTES = 64 << 10

_IGNORED_PREFIXES = (b":", b"id:", b"retry:", b"event:")
_BOM = b"\xef\xbb\xbf"


class EventReader:
    def __init__(self) -> None:
        self.non_event_bytes = bytearray()
        """Content other than events: an error event's data, a JSON body, or an HTML page."""
        self.has_failed = False
        """Whether the server sent an error, or over `MAX_NON_EVENT_BYTES` of non-JSON text."""
        self.is_error = False
        self._partial_line = bytearray()
        self._data_lines: list[bytes] = []
        self._buffered_bytes = self._total_bytes = 0
        self._after_cr = False

    def feed_block(self, block: bytes) -> list[bytes]:
        """Return the data of the events that this block completes."""
        events: list[bytes] = []
        data_lines = self._data_lines
        for line in self._split_lines(block):
            if not line:
                if self.is_error:
                    self.non_event_bytes[:] = b"\n".join(data_lines)
                    self.has_failed = True
                    break
                if data_lines:
                    events.append(b"\n".join(data_lines))
                    data_lines.clear()
            elif line[:5] == b"data:":
                data_lines.append(line[5:])
            elif line[:6] == b"event:":
                self.is_error = line[6:].strip() == b"error"
            else:
                self._parse_uncommon_line(line)
                if self.has_failed:
                    break
        self._buffered_bytes = (
            self._buffered_bytes + len(block)
            if not events and (data_lines or self._partial_line)
            else 0
        )
        self._total_bytes += len(block)
        if self._buffered_bytes > MAX_EVENT_BYTES:
            raise _build_size_error("One line or event of the stream", MAX_EVENT_BYTES)
        if self._total_bytes > MAX_STREAM_BYTES:
            raise _build_size_error("The stream", MAX_STREAM_BYTES)
        return events

    def _split_lines(self, block: bytes) -> list[bytes]:
        if self._after_cr and block:
            self._after_cr = False
            block = block.removeprefix(b"\n")
        lines = block.splitlines()
        remainder = b""
        if (last_byte := block[-1:]) == b"\r":
            self._after_cr = True
        elif last_byte != b"\n" and lines:
            remainder = lines.pop()
        if self._partial_line and lines:
            lines[0] = b"".join((self._partial_line, lines[0]))
            self._partial_line.clear()
        if remainder:
            self._partial_line += remainder
        return lines

    def _parse_uncommon_line(self, line: bytes) -> None:
        line = line.removeprefix(_BOM)
        if line.startswith(b"data:"):
            self._data_lines.append(line[5:])
        elif line.startswith(b"error:"):  # older llama.cpp servers
            self.non_event_bytes[:] = line[6:]
            self.has_failed = self.is_error = True
        elif not (
            line.startswith(_IGNORED_PREFIXES)
            or line.isspace()
            or b"data".startswith(line)
            or b"event".startswith(line)
        ):
            content = self.non_event_bytes
            content += (line if content else line.lstrip()) + b"\n"
            if content[0] not in b"{[":
                self.has_failed = len(content) > MAX_NON_EVENT_BYTES
            elif len(content) > MAX_EVENT_BYTES:
                raise _build_size_error("The JSON body", MAX_EVENT_BYTES)


def _build_size_error(subject: str, limit: int) -> ProviderError:
    return ProviderError(Fault("bad_response", f"{subject} exceeded {limit >> 20} MiB."))

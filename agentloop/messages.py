"""The conversation: immutable, and the same for every vendor."""

from base64 import b64encode
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from agentloop.errors import MisuseError

Status = Literal["ok", "error", "invalid", "denied", "timeout", "skipped", "pending", "unknown"]

MAX_MEDIA_BYTES = {
    **dict.fromkeys(("image/png", "image/jpeg", "image/gif", "image/webp"), 5 << 20),
    "application/pdf": 32 << 20,
}


@dataclass(frozen=True, slots=True)
class Opaque:
    """Vendor state to send back unchanged, such as a signature. Only its issuer receives it."""

    issuer: str
    data: dict[str, Any]
    bound: bool = False
    """Valid only while everything before its message is unchanged."""


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    state: Opaque | None = None
    type: Literal["text"] = field(default="text", repr=False)


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A model's reasoning or, without text, any other vendor-specific block."""

    text: str
    state: Opaque | None = None
    type: Literal["reasoning"] = field(default="reasoning", repr=False)


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text. In a conversation it is always an object; in a raw reply, what the model wrote."""
    state: Opaque | None = None
    type: Literal["tool_call"] = field(default="tool_call", repr=False)


@dataclass(frozen=True, slots=True)
class Media:
    """An image or a PDF, in a prompt or a tool result. `data` is base64."""

    media_type: str
    data: str = field(repr=False)
    type: Literal["media"] = field(default="media", repr=False)

    def __post_init__(self) -> None:
        if (limit := MAX_MEDIA_BYTES.get(self.media_type)) is None:
            raise MisuseError(f"{self.media_type!r} is not one of {', '.join(MAX_MEDIA_BYTES)}.")
        if not isinstance(self.data, str):
            raise MisuseError("Media takes base64 text; use Media.from_bytes for bytes.")
        if not 0 < len(self.data) <= limit:
            raise MisuseError(
                f"This {self.media_type} has {len(self.data):,} bytes as base64, and vendors "
                f"accept from 1 to {limit:,}."
            )

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> Self:
        return cls(media_type, b64encode(data).decode())


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    tool: str
    text: str
    """Never blank."""
    status: Status = "ok"
    media: tuple[Media, ...] = ()
    full_length: int | None = None
    """The length of the whole text, if `text` is only its head and tail."""
    type: Literal["tool_result"] = field(default="tool_result", repr=False)


Part = Text | Reasoning | ToolCall | Media | ToolResult


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of the conversation.

    A `user` message holds text and media; an `assistant` message text, reasoning and calls. The
    `tool` message that follows calls holds one result for each, in the same order.
    """

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    prefix: str | None = None
    """A digest of the request prefix, if the message carries bound state."""
    output_tokens: int = 0
    """The reply's billed output if it has opaque state, which can be billed again as input."""

    @classmethod
    def user(cls, *content: str | Media) -> Self:
        return cls("user", tuple(Text(c) if isinstance(c, str) else c for c in content))

    @classmethod
    def assistant(cls, text: str) -> Self:
        return cls("assistant", (Text(text),))

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def results(self) -> list[ToolResult]:
        return [part for part in self.parts if isinstance(part, ToolResult)]

"""Incremental encoding of a message history, in a role order that the server accepts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pydantic_core import to_json

from agentloop.messages import Message, Reasoning, Text, ToolCall
from agentloop.providers.protocols.adaptation import (
    ALTERNATE_ROLES,
    INLINE_INSTRUCTIONS,
    OMIT_REASONING_STATE,
    Adaptation,
    omit_fields,
)
from agentloop.providers.protocols.json_values import JsonObject

CONTINUE_MESSAGE = Message.user("Continue.")
_ACKNOWLEDGEMENT = Message.assistant("I have the results.")


@dataclass(slots=True, eq=False, kw_only=True)
class HistoryEncoder:
    """Encodes each message once. The encoding of a message depends only on earlier messages."""

    history_field: str
    encode_message: Callable[[Message, Message | None], list[JsonObject]]
    get_role: Callable[[JsonObject], str]
    """Returns "user", "assistant" or "tool" for an item of the history."""
    instructions: str
    adaptations: frozenset[Adaptation]
    merges_user_messages: bool
    encoded: list[bytes] = field(default_factory=list)
    """The comma-separated items of each message. A merged item belongs to its last message."""
    _last_items: list[JsonObject] = field(default_factory=list)
    _last_index: int = 0
    """The index in `encoded` of `_last_items`, the last items that any message produced."""

    def encode_messages(self, messages: Sequence[Message]) -> list[bytes]:
        """Return a copy of `encoded`. `messages` must extend those of the previous call."""
        for index in range(len(self.encoded), len(messages)):
            message, previous = messages[index], messages[index - 1] if index else None
            if OMIT_REASONING_STATE in self.adaptations:
                message = _remove_state(message)
            items = self.encode_message(message, previous)
            if not index and INLINE_INSTRUCTIONS in self.adaptations and self.instructions:
                items = self.encode_message(Message.user(self.instructions), None) + items
            if self.adaptations:
                body = omit_fields({self.history_field: items}, self.adaptations)
                items = body[self.history_field]
            if ALTERNATE_ROLES in self.adaptations:
                items = self._insert_missing_roles(items)
            if self.merges_user_messages:
                items = self._merge_user_items(items)
            if items:
                self._last_items, self._last_index = items, index
            self.encoded.append(_encode_items(items))
        return self.encoded.copy()

    def encode_suffix(self) -> bytes:
        """Return the items after the last message. The next assistant message starts with them."""
        if ALTERNATE_ROLES in self.adaptations and self._get_last_role() == "assistant":
            return _encode_items(self.encode_message(CONTINUE_MESSAGE, None))
        return b""

    def _get_last_role(self) -> str | None:
        return self.get_role(self._last_items[-1]) if self._last_items else None

    def _insert_missing_roles(self, items: list[JsonObject]) -> list[JsonObject]:
        alternating: list[JsonObject] = []
        previous_role = self._get_last_role()
        for item in items:
            role = self.get_role(item)
            if role == "assistant" and previous_role in (None, role) and not alternating:
                alternating += self.encode_message(CONTINUE_MESSAGE, None)
            elif (previous_role, role) == ("tool", "user"):
                alternating += self.encode_message(_ACKNOWLEDGEMENT, None)
            alternating.append(item)
            previous_role = role
        return alternating

    def _merge_user_items(self, items: list[JsonObject]) -> list[JsonObject]:
        merged: list[JsonObject] = []
        for item in items:
            earlier = merged or self._last_items
            if not (earlier and earlier[-1].get("role") == item.get("role") == "user"):
                merged.append(item)
                continue
            combined = _concatenate_items(earlier.pop(), item)
            if earlier is self._last_items:
                self.encoded[self._last_index] = _encode_items(earlier)
            merged.append(combined)
        return merged


def _encode_items(items: list[JsonObject]) -> bytes:
    return to_json(items)[1:-1]


def _concatenate_items(first: JsonObject, second: JsonObject) -> JsonObject:
    key = "parts" if "parts" in first else "content"
    contents = (first[key], second[key])
    # Text stays a string, because some chat templates do not accept a list of parts.
    if all(isinstance(content, str) for content in contents):
        return first | {key: "\n\n".join(contents)}
    first_parts, second_parts = (
        [{"type": "text", "text": content}] if isinstance(content, str) else content
        for content in contents
    )
    return first | {key: first_parts + second_parts}


def _remove_state(message: Message) -> Message:
    parts = [
        replace(part, state=None) if isinstance(part, Text | ToolCall) else part
        for part in message.parts
        if not (isinstance(part, Reasoning) or (isinstance(part, Text) and not part.text))
    ]
    return replace(message, parts=tuple(parts))

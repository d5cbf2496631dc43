"""Message transformations that keep a conversation valid for every vendor.

The markers and stubs here are part of the stored format: a resumed run generates them again.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from agentloop.errors import MisuseError
from agentloop.messages import Media, Message, Part, Reasoning, Text, ToolCall, ToolResult
from agentloop.nodes.spec import READ_RESULT
from agentloop.util.sanitization import sanitize_json, sanitize_text
from agentloop.util.serialization import parse_arguments
from agentloop.util.validation import is_blank, is_valid_name

NO_OUTPUT = "(no output)"
_MEDIA_MARKER = "[An image or file was left out here.]"
_MISSING_RESULT = "This call has no recorded result. It may or may not have taken effect."
_PART_TYPES_BY_ROLE = {"user": (Text, Media), "assistant": (Text, Reasoning, ToolCall), "tool": ()}


def assign_unique_call_ids(message: Message, used_ids: Collection[str]) -> Message:
    """Replace each call id that is missing, repeated or in `used_ids`."""
    parts, assigned_ids = list(message.parts), set[str]()
    suffix, is_changed = 0, False
    for index, part in enumerate(parts):
        if not isinstance(part, ToolCall):
            continue
        call_id = part.id
        while not is_valid_name(call_id) or call_id in used_ids or call_id in assigned_ids:
            suffix += 1
            call_id = f"call_{len(used_ids) + suffix}"
        assigned_ids.add(call_id)
        if call_id != part.id:
            parts[index], is_changed = replace(part, id=call_id), True
    return replace(message, parts=tuple(parts)) if is_changed else message


def replace_parts(message: Message, parts: Iterable[Part]) -> Message:
    """Return `message` with `parts`, omitting blank text that has no opaque state."""
    kept = tuple(
        [p for p in parts if not isinstance(p, Text | Reasoning) or p.state or not is_blank(p.text)]
    )
    return message if kept == message.parts else replace(message, parts=kept)


def has_content(message: Message) -> bool:
    """Return whether vendors accept `message`. They treat reasoning alone as empty."""
    return any(
        not is_blank(part.text) if isinstance(part, Text) else not isinstance(part, Reasoning)
        for part in message.parts
    )


def normalize_history(history: Sequence[Message]) -> tuple[Message, ...]:
    """Return `history` with sanitized text, no empty message, unique ids and one result a call."""
    messages: list[Message] = []
    used_ids: set[str] = set()
    for index, original in enumerate(history):
        part_types = _PART_TYPES_BY_ROLE.get(original.role)
        if part_types is None or not all(isinstance(part, Part) for part in original.parts):
            raise MisuseError(
                f"history[{index}] must be a user, assistant or tool message made of parts; "
                "build it with Message.user(text) or Message.assistant(text)."
            )
        parts = (_sanitize_part(part) for part in original.parts if isinstance(part, part_types))
        if original.role == "tool" or not has_content(sanitized := replace_parts(original, parts)):
            continue
        messages.append(message := assign_unique_call_ids(sanitized, used_ids))
        if not message.calls:
            continue
        results_by_id: dict[str, list[ToolResult]] = {}
        while (index := index + 1) < len(history) and history[index].role != "assistant":
            for result in history[index].results:
                results_by_id.setdefault(result.call_id, []).append(result)
        results = []
        for original_call, call in zip(original.calls, message.calls, strict=True):
            used_ids.add(call.id)
            matches = results_by_id.get(original_call.id)
            result = matches.pop(0) if matches else ToolResult("", "", _MISSING_RESULT, "unknown")
            text = NO_OUTPUT if is_blank(result.text) else sanitize_text(result.text)
            results.append(replace(result, call_id=call.id, tool=call.name, text=text))
        messages.append(Message("tool", tuple(results)))
    return tuple(messages)


def _sanitize_part(part: Part) -> Part:
    if isinstance(part, ToolCall):
        try:
            parse_arguments(arguments := sanitize_json(part.arguments))
        except ValueError:
            arguments = "{}"
        return replace(part, name=sanitize_text(part.name) or "unnamed", arguments=arguments)
    if isinstance(part, Text | Reasoning):
        return replace(part, text=sanitize_text(part.text))
    return part


def strip_media(message: Message) -> Message:
    def strip_part(part: Part) -> Part:
        if isinstance(part, ToolResult) and part.media:
            return replace(part, text=f"{part.text}\n{_MEDIA_MARKER}", media=())
        return Text(_MEDIA_MARKER) if isinstance(part, Media) else part

    return replace_parts(message, map(strip_part, message.parts))


def strip_opaque_state(message: Message) -> Message:
    def strip_part(part: Part) -> Part:
        return part if isinstance(part, Media | ToolResult) else replace(part, state=None)

    return replace_parts(message, map(strip_part, message.parts))


def stub_results(message: Message) -> Message:
    """Replace each tool result by a one-line stub, unless the result is shorter."""

    def stub_part(part: Part) -> Part:
        if not isinstance(part, ToolResult):
            return part
        length = part.full_length or len(part.text)
        text = f'[{part.status}; {length} characters hidden; see {READ_RESULT}("{part.call_id}")]'
        if len(text) >= len(part.text) and not part.media:
            return part
        return replace(part, text=text, media=(), full_length=length)

    return replace_parts(message, map(stub_part, message.parts))


def truncate_result(result: ToolResult, kept_length: int) -> ToolResult:
    """Keep `kept_length` characters of the head and the tail. With 0, also remove the media."""
    text, media = result.text, result.media if kept_length else ()
    if kept_length >= len(text):
        return result
    length = result.full_length or len(text)
    tail_length = kept_length // 3
    head_length = kept_length - tail_length
    marker = (
        f"\n[{length - kept_length} of {length} characters were cut here. To read them, call "
        f'{READ_RESULT}(call_id="{result.call_id}", offset={head_length}).]\n'
    )
    text = text[:head_length] + marker + text[len(text) - tail_length :]
    if media != result.media:
        text += _MEDIA_MARKER
    return replace(result, text=text, media=media, full_length=length)


def omit_media(result: ToolResult, indexes: Collection[int]) -> ToolResult:
    """Remove the media at `indexes`, and name it in the text."""
    omitted = [f"{i + 1} ({m.media_type})" for i, m in enumerate(result.media) if i in indexes]
    marker = (
        f"\n[Attachment {', '.join(omitted)} of {len(result.media)} was left out, because the "
        "request cannot hold it.]"
    )
    return replace(
        result,
        text=result.text + marker,
        media=tuple([media for i, media in enumerate(result.media) if i not in indexes]),
        full_length=result.full_length or len(result.text),
    )

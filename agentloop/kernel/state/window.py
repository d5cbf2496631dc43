"""The context window: the messages that the model receives, with notices and after compaction."""

from typing import Literal, NamedTuple

from agentloop.events import Compacted, Stripped
from agentloop.kernel.state.history import (
    omit_media,
    replace_parts,
    strip_media,
    strip_opaque_state,
    stub_results,
    truncate_result,
)
from agentloop.messages import Message, ToolResult

_REMOVED_STEPS_MARKER = "[Earlier steps were removed to save space.]"


class WindowItem(NamedTuple):
    message: Message
    kind: Literal["step", "task", "notice", "summary"] = "step"

    @property
    def is_pinned(self) -> bool:
        """Whether every compaction keeps it verbatim."""
        return self.kind in ("task", "notice")


def compact_window(window: list[WindowItem], entry: Compacted) -> list[WindowItem]:
    removed, kept = window[: entry.dropped], window[entry.dropped :]
    for index, item in enumerate(kept[: max(entry.stubbed - entry.dropped, 0)]):
        kept[index] = item._replace(message=stub_results(item.message))
    if entry.clipped:
        lengths = dict(entry.clipped)
        index = max(i for i, item in enumerate(kept) if item.message.role == "tool")
        batch = kept[index].message
        results = (truncate_result(r, lengths.get(r.call_id, len(r.text))) for r in batch.results)
        kept[index] = WindowItem(replace_parts(batch, results))
    if omitted := dict(entry.omitted_media):
        kept = [item._replace(message=_omit_result_media(item.message, omitted)) for item in kept]
    if not removed:
        return kept
    if entry.summary is not None:
        summary = f"<summary_of_earlier_steps>\n{entry.summary}\n</summary_of_earlier_steps>"
    else:
        summaries = [item.message.text for item in removed if item.kind == "summary"]
        summary = "".join(summaries if entry.keeps_summary else ())
        summary = summary.removesuffix(_REMOVED_STEPS_MARKER) + _REMOVED_STEPS_MARKER
    pinned: list[WindowItem] = []
    for item in removed:
        if item.kind == "task" or (item.kind == "notice" and item not in pinned):
            pinned.append(item)
    return [*pinned, WindowItem(Message.user(summary), "summary"), *kept]


def _omit_result_media(message: Message, omitted: dict[str, tuple[int, ...]]) -> Message:
    results = [
        omit_media(r, omitted[r.call_id]) if r.call_id in omitted else r for r in message.results
    ]
    return replace_parts(message, results) if results else message


def strip_window(window: list[WindowItem], entry: Stripped) -> list[WindowItem]:
    """Remove media or opaque state. The task keeps its media, because the answer depends on it."""
    strip = strip_media if entry.what == "media" else strip_opaque_state
    return [i if i.is_pinned else i._replace(message=strip(i.message)) for i in window]


def get_unread_results(window: list[WindowItem]) -> list[ToolResult]:
    """Return the newest tool results, unless a reply follows them."""
    return next((message.results for message, _ in reversed(window) if message.role != "user"), [])

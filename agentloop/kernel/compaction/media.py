"""Selection of the media to omit from tool results."""

from collections.abc import Callable, Sequence

from agentloop.kernel.state.window import WindowItem
from agentloop.messages import Media, ToolResult

type OmittedMedia = tuple[tuple[str, tuple[int, ...]], ...]


def select_media_to_omit(
    results: Sequence[ToolResult], allowance: int, measure: Callable[[Media], int]
) -> tuple[OmittedMedia, int]:
    """Keep each item, in order, that fits `allowance`. Return the others, and the kept size."""
    omitted, kept_size = [], 0
    for result in results:
        indexes = []
        for index, size in enumerate(map(measure, result.media)):
            if kept_size + size <= allowance:
                kept_size += size
            else:
                indexes.append(index)
        if indexes:
            omitted.append((result.call_id, tuple(indexes)))
    return tuple(omitted), kept_size


def halve_media_bytes(window: list[WindowItem]) -> OmittedMedia:
    """Omit at least half of the bytes of the results' media, preferring to keep the newest."""
    results = [result for item in reversed(window) for result in item.message.results]
    total_bytes = sum(len(media.data) for result in results for media in result.media)
    return select_media_to_omit(results, total_bytes // 2, lambda media: len(media.data))[0]

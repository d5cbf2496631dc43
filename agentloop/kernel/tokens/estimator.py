"""Token estimates for messages and requests."""

from collections.abc import Sequence

from agentloop.context import Size
from agentloop.kernel.tokens.media import estimate_media
from agentloop.kernel.tokens.model_families import get_model_family
from agentloop.kernel.tokens.text import estimate_min_tokens, estimate_text
from agentloop.messages import Media, Message, Reasoning, ToolCall, ToolResult
from agentloop.provider import ToolSchema
from agentloop.util.serialization import dump_canonical_json


def estimate_message(message: Message, model: str) -> Size:
    """Estimate `message` as it is sent, including its opaque state."""
    framing, text = get_model_family(model).framing, get_billed_text(message)
    text_size = estimate_text(text, model)
    sizes = [framing.message, text_size]
    for part in message.parts:
        if isinstance(part, ToolCall):
            sizes.append(framing.call)
        elif isinstance(part, ToolResult):
            sizes += framing.result, *[estimate_media(media, model) for media in part.media]
        elif isinstance(part, Media):
            sizes.append(estimate_media(part, model))
    estimate, bound = sum_sizes(sizes)
    if message.output_tokens:  # hidden reasoning that is sent back is billed as input
        estimate = max(estimate, message.output_tokens)
        bound += max(message.output_tokens - estimate_min_tokens(text, model, text_size), 0)
    return Size(estimate, bound)


def estimate_request_overhead(tools: Sequence[ToolSchema], model: str) -> Size:
    """Estimate a request without its instructions and messages."""
    family = get_model_family(model)
    if not tools:
        return family.request_overhead
    schemas = dump_canonical_json([[t.name, t.description, t.parameters] for t in tools])
    sizes = [family.request_overhead, family.tools_overhead, estimate_text(schemas, model)]
    return sum_sizes([*sizes, Size(0, 30 * len(tools))])


def get_billed_text(message: Message) -> str:
    texts = []
    for part in message.parts:
        if isinstance(part, ToolCall):
            texts.append(f"{part.name} {part.arguments}")
        elif not (isinstance(part, Media) or (isinstance(part, Reasoning) and part.state is None)):
            texts.append(part.text)
    return "\n".join(texts)


def sum_sizes(sizes: list[Size]) -> Size:
    estimate = bound = 0
    for size in sizes:
        estimate += size.likely
        bound += size.high
    return Size(estimate, bound)

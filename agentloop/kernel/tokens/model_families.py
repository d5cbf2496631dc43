"""What is known about the tokenizer and the chat template of each model family."""

import re
from functools import lru_cache
from typing import NamedTuple

from agentloop.context import Size


class Framing(NamedTuple):
    """The tokens that a vendor adds around each message, tool call and tool result."""

    message: Size
    call: Size
    result: Size


class ModelFamily(NamedTuple):
    text_scale: float = 1.0
    request_overhead: Size = Size(3, 100)
    tools_overhead: Size = Size(0, 150)
    framing: Framing = Framing(Size(4, 12), Size(4, 40), Size(3, 30))
    max_image_tokens: int = 40_000
    max_small_image_tokens: int = 4_200
    """The upper bound for an image of a few pixels."""
    splits_digits: bool = False
    has_legacy_tokenizer: bool = False
    """Like GPT-2, it may use one token for each space and have few Chinese tokens."""


_CLAUDE = ModelFamily(
    1.15, Size(3, 300), Size(420, 500), Framing(Size(4, 12), Size(24, 60), Size(20, 50)), 4_800, 200
)
_FAMILIES = {  # the first pattern that matches `vendor:model` applies
    r"claude-(3|(haiku|sonnet)-4|opus-4([-.][0-6]|-2025|$))": _CLAUDE,
    r"claude": _CLAUDE._replace(text_scale=1.45),
    r"llama-?4": ModelFamily(tools_overhead=Size(650, 750)),
    r"grok|mimo": ModelFamily(request_overhead=Size(150, 300), tools_overhead=Size(200, 350)),
    r"deepseek": ModelFamily(request_overhead=Size(3, 120), tools_overhead=Size(250, 350)),
    r"qwen|glm": ModelFamily(tools_overhead=Size(120, 350), splits_digits=True),
    r"gemini|gemma": ModelFamily(max_image_tokens=4_200, splits_digits=True),
    r"smollm": ModelFamily(tools_overhead=Size(120, 200), splits_digits=True),
    r"gpt-oss": ModelFamily(request_overhead=Size(68, 230)),
    # A narrow image can take up to eight tiles.
    r"gpt-[3-9](?!\d)|\bo[134]\b": ModelFamily(max_small_image_tokens=1_500),
    r"llama-?3|kimi": ModelFamily(),
    r"": ModelFamily(
        1.0, Size(8, 120), Size(60, 300), splits_digits=True, has_legacy_tokenizer=True
    ),
}


@lru_cache(256)
def get_model_family(model: str) -> ModelFamily:
    return next(family for name, family in _FAMILIES.items() if re.search(name, model.lower()))

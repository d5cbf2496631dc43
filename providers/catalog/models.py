"""Model traits that genai-prices lacks, such as output token limits and reasoning support."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, get_args

from agentloop.provider import Effort

_ALL_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_BASE_EFFORTS: tuple[Effort, ...] = ("low", "medium", "high")
_GPT_5_INPUT_TOKENS = 272_000  # the lowest input limit in the family

THINKING_BUDGET_TOKENS: dict[Effort, int] = {
    "none": 0,
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 24_576,
    "max": 24_576,
}


@dataclass(frozen=True, slots=True)
class ModelTraits:
    max_output_tokens: int | None = None
    efforts: tuple[Effort, ...] = _ALL_EFFORTS
    """The accepted effort levels. Empty if the model has no configurable reasoning."""
    reasons: bool = False
    """Whether reasoning is enabled by default."""
    hides_reasoning: bool = False
    uses_thinking_budget: bool = False
    """Whether reasoning is configured with a token budget instead of an effort level."""
    sampling: Literal["always", "without_reasoning", "never"] = "always"
    """When the model accepts `temperature` and `top_p`."""
    structured_output: bool = False
    hosted_tools: bool = False
    charges_for_cache_writes: bool = False
    has_regional_surcharge: bool = False
    accepts_stop: bool = True
    """Whether the model accepts `stop` on Chat Completions."""
    has_input_limit: bool = False
    """Whether the input cannot use the part of the context window that is reserved for output."""
    is_listed: bool = True
    """Whether the name belongs to a known model family."""
    is_presumed: bool = False
    """Whether the model is unknown, so that the most expensive traits are assumed."""
    context_window: int | None = None
    """Set only for model families that have no context window in genai-prices."""

    def resolve_effort(self, requested: Effort | None) -> Effort | None:
        """Return the accepted level nearest to `requested`, and "none" only if it is requested."""
        levels = [level for level in self.efforts if level != "none" or requested == "none"]
        if requested is None or not levels:
            return None
        return min(
            levels, key=lambda level: abs(_ALL_EFFORTS.index(level) - _ALL_EFFORTS.index(requested))
        )

    def restrict_efforts(self, accepted: Collection[Effort]) -> ModelTraits:
        return replace(self, efforts=tuple(level for level in self.efforts if level in accepted))

    def compute_max_input_tokens(self, context_window: int | None) -> int | None:
        if not (self.has_input_limit and context_window and context_window > _GPT_5_INPUT_TOKENS):
            return None
        return max(context_window - (self.max_output_tokens or 0), _GPT_5_INPUT_TOKENS)

    def is_reasoning_enabled(self, requested: Effort | None) -> bool:
        effort = self.resolve_effort(requested)
        return self.reasons if effort is None else effort != "none"

    def accepts_sampling_parameters(self, requested: Effort | None) -> bool:
        if self.sampling == "without_reasoning":
            return not self.is_reasoning_enabled(requested)
        return self.sampling == "always"


_CLAUDE_4 = ModelTraits(64_000, hides_reasoning=True, uses_thinking_budget=True)
_CLAUDE_4_7 = ModelTraits(
    128_000,
    ("none", *_BASE_EFFORTS, "xhigh", "max"),
    hides_reasoning=True,
    sampling="never",
    structured_output=True,
)
_O_SERIES = ModelTraits(
    100_000, _BASE_EFFORTS, True, hides_reasoning=True, sampling="never", structured_output=True
)
_GPT_5 = replace(_O_SERIES, max_output_tokens=128_000, has_input_limit=True)
_GPT_5_2 = replace(_GPT_5, efforts=("none", *_BASE_EFFORTS, "xhigh"), sampling="without_reasoning")
_GEMINI = ModelTraits(
    65_536,
    _BASE_EFFORTS,
    True,
    hides_reasoning=True,
    structured_output=True,
    context_window=1_048_576,
)
_GROK = ModelTraits(efforts=(), reasons=True, hides_reasoning=True)

# The first matching pattern applies. The last pattern of each family covers its newer models.
_TRAITS_BY_PATTERN = {
    r"claude-3-(haiku|sonnet|opus)": ModelTraits(4096, ()),
    r"claude-3[-.]5": ModelTraits(8192, ()),
    r"claude-(opus-4(?![-.][5-9])|4-opus)": replace(_CLAUDE_4, max_output_tokens=32_000),
    r"claude-(3[-.]7|sonnet-4(?![-.][5-9])|4-sonnet)": _CLAUDE_4,
    r"claude-\w+-4[-.]5": replace(_CLAUDE_4, structured_output=True),
    r"claude-\w+-4[-.]6": replace(
        _CLAUDE_4_7, efforts=("none", *_BASE_EFFORTS, "max"), sampling="always"
    ),
    r"claude-\w+-4[-.][7-9]": _CLAUDE_4_7,
    r"claude-(haiku-5|(opus|sonnet)-5(?![-.][5-9]))": replace(_CLAUDE_4_7, reasons=True),
    r"claude-(fable|mythos|\w+-[5-9])": replace(
        _CLAUDE_4_7, reasons=True, efforts=(*_BASE_EFFORTS, "xhigh", "max")
    ),
    r"gpt-4o-2024-05-13|gpt-4-turbo|gpt-3\.5": ModelTraits(4096, ()),
    r"gpt-4o|gpt-5-chat": ModelTraits(16_384, (), structured_output=True),
    r"gpt-4\.1": ModelTraits(32_768, (), structured_output=True),
    r"gpt-4\b|gpt-35": ModelTraits(None, ()),
    r"gpt-5\.\d-chat": replace(_GPT_5, max_output_tokens=16_384, efforts=("medium",)),
    r"gpt-5-pro": replace(_GPT_5, efforts=("high",)),
    r"gpt-5\.\d-pro": replace(_GPT_5, efforts=("medium", "high", "xhigh")),
    r"gpt-5[.\d]*-codex": _GPT_5,
    r"gpt-5\.1": replace(_GPT_5_2, efforts=("none", *_BASE_EFFORTS), reasons=False),
    r"gpt-5\.[2-4]": replace(_GPT_5_2, reasons=False),
    r"gpt-5\.5": _GPT_5_2,
    r"gpt-5\.\d|gpt-6-(sol|luna)|gpt-6\.1-terra": replace(
        _GPT_5_2, efforts=(*_GPT_5_2.efforts, "max")
    ),
    r"gpt-5": replace(_GPT_5, efforts=("minimal", *_BASE_EFFORTS)),
    r"gpt-[6-9]": replace(_GPT_5, efforts=(*_BASE_EFFORTS, "xhigh", "max")),
    r"(^|/)o[134]\b|codex-mini": _O_SERIES,
    r"gemini-(1|2\.0)": ModelTraits(8192, (), structured_output=True),
    r"gemini-2\.5-flash-lite": replace(
        _GEMINI, efforts=_ALL_EFFORTS, uses_thinking_budget=True, reasons=False
    ),
    r"gemini-2\.5-flash": replace(_GEMINI, efforts=_ALL_EFFORTS, uses_thinking_budget=True),
    r"gemini-2\.5": replace(_GEMINI, efforts=_ALL_EFFORTS[1:], uses_thinking_budget=True),
    r"gemini-3-pro": replace(_GEMINI, efforts=("low", "high")),
    r"gemini-3(\.[1-6])?-flash": replace(_GEMINI, efforts=("minimal", *_BASE_EFFORTS)),
    r"gemini-(helium|4-(hydrogen|neon))": replace(_GEMINI, efforts=(*_BASE_EFFORTS, "xhigh")),
    r"gemini-": _GEMINI,
    r"gemma-4": ModelTraits(efforts=("minimal", "high")),
    r"grok-2|grok.*non-reasoning": ModelTraits(efforts=()),
    r"grok-3-mini": replace(_GROK, efforts=("low", "high")),
    r"grok-(4\.3|latest)": replace(_GROK, efforts=("none", *_BASE_EFFORTS)),
    r"grok-4\.5": replace(_GROK, efforts=_BASE_EFFORTS),
    r"grok-(4\.[6-9]|[5-9])": replace(_GROK, efforts=(*_BASE_EFFORTS, "xhigh")),
    r"grok-": _GROK,
    r"mistral-large-(4|latest)": ModelTraits(efforts=_BASE_EFFORTS, reasons=True),
    r"magistral-\w+-latest": ModelTraits(efforts=("none", "high"), reasons=True),
    r"magistral": ModelTraits(efforts=(), reasons=True),
    r"mistral-(small|medium)(-latest|-26|-3([-.]5)?$|$)": ModelTraits(efforts=("none", "high")),
    r"gpt-oss": ModelTraits(efforts=_BASE_EFFORTS, reasons=True),
    r"deepseek-(reasoner|r1|flash|v[4-9])|qwq|thinking|glm-[4-9]": ModelTraits(reasons=True),
    r"qwen3(?!.*(instruct|coder))|minimax-m[2-9]": ModelTraits(reasons=True),
    r"muse-spark": ModelTraits(reasons=True, hides_reasoning=True),
}

UNLISTED_TRAITS = ModelTraits(is_listed=False)
PRESUMED_TRAITS = replace(UNLISTED_TRAITS, reasons=True, hides_reasoning=True, is_presumed=True)
"""The default for an unrecognized name at OpenAI or Azure, such as a deployment name."""

_BUILT_IN_SEARCH_PATTERN = r":online$|-search-(preview|api)|deep-research|(^|/)(compound|sonar)\b"
_REJECTS_STOP_PATTERN = r"gpt-6-luna|gpt-6\.3-astra|grok-(?!2|4\.20.*non-reasoning)"
_CACHE_WRITE_CHARGE_PATTERN = r"claude|gpt-(5\.[6-9]|[6-9])"
_REGIONAL_SURCHARGE_PATTERN = (
    r"claude-[a-z]+-(4[-.][5-9]|[5-9])|gemini-(?![12]\.)|gpt-(5\.[4-9]|[6-9])"
)


def get_model_traits(model: str, default: ModelTraits) -> ModelTraits:
    name = model.lower()
    traits = next(
        (
            candidate
            for pattern, candidate in _TRAITS_BY_PATTERN.items()
            if re.search(pattern, name)
        ),
        default,
    )
    return replace(
        traits,
        accepts_stop=not re.search(_REJECTS_STOP_PATTERN, name),
        hosted_tools=bool(re.search(_BUILT_IN_SEARCH_PATTERN, name)),
        charges_for_cache_writes=traits.is_presumed
        or bool(re.search(_CACHE_WRITE_CHARGE_PATTERN, name)),
        has_regional_surcharge=traits.is_presumed
        or bool(re.search(_REGIONAL_SURCHARGE_PATTERN, name)),
    )

"""Extraction of token limits and counts from the lowercase text of a vendor's error."""

import re

# A whole number that is not a count of bytes or characters.
_FIGURE = r"(?<![\d.])(\d{1,15})(?!\d|\.\d| ?(?:bytes|[kmg]i?b\b|char))"
_CONTEXT = r"context[ _](?:length|window|size|limit)"
_LINK = r"(?: (?:is|of|only))*[ :=(]*"

# `#` stands for `_FIGURE`. The first pattern that matches applies.
_CONTEXT_WINDOW_PATTERNS = (
    r"n_ctx[=:] ?#",
    rf"max(?:imum)? (?:allowed )?(?:context|prompt|model|input|sequence) (?:length|tokens){_LINK}#",
    r"> # maximum",
    r"\d \+ \d+ > #",
    r"# maximum context length",
    rf"(?:{_CONTEXT}|tokens allowed|allowed length|token limit|the context){_LINK}#",
    r"input length should be \[\d+, ?#",
    r"(?:limit (?:of|is|for this model is)|must be <=|cannot exceed|less than|\): limit) #",
    r"max size: # tokens",
    r"tokens > #",
)
_INPUT_TOKENS_PATTERNS = (
    r"(?:n_prompt_tokens=|n_keep: )#",
    r"# (?:tokens )?(?:in the messages|in your prompt|of text input|from the input)",
    r"# (?:input|`inputs`) tokens",
    r"(?:resulted in|too long:|contains|you passed|prompt has|keep the first) # tokens",
    r"# \+ \d+ > \d",
    r"(?<!max )(?<!maximum )(?<!allowed )(?:input|prompt) (?:token count|length)(?: of)?[ :(]+#",
    r"(?:input|request|prompt) \((?:length )?#",
    r"(?:given:|received|current length is) #",
)
_OUTPUT_LIMIT_PATTERNS = (
    r"\d > #",
    r"(?:at most|less than or equal to|<=|model limit of|maximum value (?:of|is)) `?#",
    r"max_model_len\D{0,20}#",
    r"(?:is|be) \[\d+, ?#\]",
)


def extract_context_window(text: str) -> int | None:
    return _extract_figure(_CONTEXT_WINDOW_PATTERNS, text)


def extract_input_tokens(text: str) -> int | None:
    return _extract_figure(_INPUT_TOKENS_PATTERNS, text)


def extract_output_limit(text: str) -> int | None:
    if exclusive_limit := _extract_figure((r"to # \(exclusive\)",), text):
        return exclusive_limit - 1
    return _extract_figure(_OUTPUT_LIMIT_PATTERNS, text)


def exceeds_entire_token_allowance(text: str) -> bool:
    """Return whether one request has more tokens than a rate limit allows in its whole period."""
    limit = _extract_figure((r"tokens per [^:]{0,20}: limit #, requested",), text)
    return limit is not None and (_extract_figure((r", requested ~?#",), text) or 0) > limit


def _extract_figure(patterns: tuple[str, ...], text: str) -> int | None:
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    for pattern in patterns:
        if match := re.search(pattern.replace("#", _FIGURE), text):
            return int(match[1]) or None
    return None

"""Error classification for all vendors, since gateways forward errors across protocols."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from itertools import islice
from math import isfinite
from time import time
from typing import Any

from agentloop.provider import ErrorKind, Fault
from agentloop.providers import token_figures

# Patterns are compiled on first use, so a run without errors does not compile them.
# A code is matched as a whole value, also where a gateway quotes it in its own message.
_CODE_PREFIX = r"""(?:code|type|reason)\\?["']?[=:] ?\\?["']?"""
_SAFETY_CODE_PATTERN = _CODE_PREFIX + (
    r"(\w*(policy|safety)_?violation(_?error)?|(bio|cyber|content|safety)_policy"
    r"|content_(filter(ed)?|blocked|moderat(ed|ion))|moderation_blocked|data_?inspection_?failed"
    r"|prohibited_content|(image_)?safety|blocklist|guardrail_intervened|sensitive_words_detected"
    r"|\w*sensitivecontentdetected|1301)\b"
)
_OVERFLOW_CODE_PATTERN = _CODE_PREFIX + (
    r"\w*(context_(length|window)_exceeded|exceed_context_size|too_many_prompt_tokens"
    r"|prompt_too_long)"
)
_MEDIA_CODE_PATTERN = r"code=(\w+_)?image(_\w+)?\b"
_SAFETY_SYSTEM = (
    r"(content[ _-]?(management |filtering |moderation )?(polic|filter)|moderation|guardrail"
    r"|safety\b|usage (polic|guideline)|responsible ?ai|prohibited.(use|content))"
)
_SAFETY_PATTERN = (
    rf"\b(blocked|flagged|filtered|rejected|violat\w+|triggered)\b[^.:]{{0,60}}{_SAFETY_SYSTEM}"
    rf"|{_SAFETY_SYSTEM}\w*[ _]?(violation|blocked|triggered|intervened)"
    r"|(input|prompt|content) was flagged|(inappropriate|unsafe|sensitive) content"
    r"|content exists risk|considered high risk|for safety reasons|prohibited_content"
    r"|(input|output) new_sensitive"
)
_QUOTA_PATTERN = (
    r"insufficient_quota|billing_(hard_limit|error|not_active)|credit.balance|spend_limit"
    r"|usage_limit_(exceeded|reached)|api usage limits|insufficient (balance|credits)"
    r"|perday|\blimit:? 0(?!\.?\d)"
)
_RATE_LIMIT_PATTERN = (
    r"rate.?limit(ed|.?(exceeded|reached|error))|exceed\w* [^.]{0,40}rate limit|throttl"
    r"|too many requests|tokens per (min|hour|day)|wait before trying"
)
_TIMEOUT_PATTERN = r"deadline.exceeded|context cancell?ed|timed out"
_CONTEXT = r"context[ _]?(length|window|size|limit)"
_OVERFLOW_PATTERN = (
    r"(prompt|input|messages|conversation)[ _](is |are )?too[ _](long|large)|too large for model"
    r"|exceed_context_size|too_many_prompt_tokens"
    r"|maximum (context|prompt|model) length|reduce the length of the messages"
    r"|(exceed\w*|(greater|larger|longer) than|too (long|large) for|fit in\w*) "
    rf"[^.]{{0,30}}{_CONTEXT}"
    rf"|{_CONTEXT}[^.]{{0,30}}(exceed|overflow)|{_CONTEXT} (of|is) only|configured {_CONTEXT}"
    r"|exceed\w* the (model's |available )?context\b(?! deadline)|context (the )?overflow"
    r"|(input|prompt)( token count| tokens| length)[^.]{0,30} exceed|prompt exceeds max"
    r"|exceeds the maximum number of tokens|exceeded model token limit|too many (input )?tokens"
    r"|range of input length|`inputs` (tokens \+|must have less)|current length is \d+ while limit"
)
_BYTE_LIMIT_PATTERN = (
    r"(entity|payload|body|request)( is |[ _])too[ _](large|big)|message larger than max"
    r"|(request|payload|body) (body )?(size|length)[^.]{0,30} exceed|exceeds the maximum size"
    r"|max bytes|text bytes|(string with maximum length|expected maxlength:) \d{5}"
)
_BYTE_FIGURE_PATTERN = r"\d ?(bytes|[kmg]i?b|characters)\b"
_REJECTED_FIELD_PATTERN = (
    r"(unknown|unrecognized|unsupported|unexpected|extra)[ _]?(request |keyword )?"
    r"(param|argument|field|name|inputs)"
)
# Validation errors quote the rejected value, which can contain any text.
_ECHOED_INPUT_PATTERN = r"(?s)input_value=.*?(input_type=|$)|'input': .*?(\{'type': '\w+', 'loc'|$)"
_MAX_TOKENS_PATTERN = r"max_?(completion_|output_|new_)?tokens|maxoutputtokens|maximum tokens"
_MEDIA_PATTERN = (
    r"\b(images?|image_url|image_parse_error|pdf|multimodal|vision|file_data|unsupported_file)\b"
)
_STATE_PATTERN = (
    r"bound to a different conversation|thought.?signature|signature.{0,20}thinking"
    r"|thinking.{0,60}(signature|cannot be modified)|encrypted.content"
    r"|of type 'reasoning'|required 'reasoning' item|item with id '\w+' not found"
)
_BAD_TOOL_CALL_PATTERN = (
    r"tool_use_failed|output_parse_failed|(failed to parse|error parsing) tool call"
)
_AUTH_PATTERN = (
    r"api_key_invalid|invalid_api_key|(incorrect|invalid) api key|api key (not valid|expired)"
)
_UNKNOWN_MODEL_PATTERN = (
    r"model_not_found|invalid[ _]model|not a valid model|supported (api )?model\b(?! for)"
    r"|model.{0,80}does not exist"
)
_OVERLOADED_PATTERN = r"overloaded|at capacity|over capacity"

_CONTEXT_WINDOW_PATTERNS = (
    r"n_ctx=(\d+)",
    r"maximum (?:context|prompt|model) length (?:is|of) (\d+)",
    r"> (\d+) maximum",
    r"\d+ \+ \d+ > (\d+)",
    r"(?:tokens allowed|context size|context length is only) \(?(\d+)",
    r"(\d+) maximum context length",
    r"(?:configured limit of|token limit:|must be <=|\): limit) (\d+)",
)
_INPUT_TOKENS_PATTERNS = (
    r"n_prompt_tokens=(\d+)",
    r"(\d+) (?:in the messages|in your prompt|of text input|input tokens|`inputs` tokens)",
    r"(?:resulted in|too long:|contains|you passed) (\d+) tokens",
    r"(\d+) \+ \d+ > \d+",
    r"(?:input token count|request) \((\d+)",
)
_OUTPUT_LIMIT_PATTERNS = (
    r"\d+ > (\d+)",
    r"(?:at most|less than or equal to|<=|model limit of|maximum value (?:of|is)) `?(\d+)",
    r"max_model_len\D{0,20}(\d+)",
    r"(?:is|be) \[\d+, ?(\d+)\]",
)

# An error event has no HTTP status, but its type or code often implies one.
_STATUS_BY_PATTERN = {
    r"rate_limit|too_many_requests|resource_exhausted": 429,
    r"request_too_large": 413,
    r"authentication_error|permission_(error|denied)|unauthenticated": 401,
    r"not_found": 404,
    r"invalid_(request|argument|prompt)|data_residency_mismatch|validationexception": 400,
}
_KIND_BY_STATUS: dict[int, ErrorKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "not_found",
    407: "auth",
    409: "server",
    498: "overloaded",
    529: "overloaded",
}
_TIMEOUT_STATUSES = (408, 504, 522, 524)
_MESSAGE_KEYS = ("message", "msg", "error", "detail", "raw", "metadata")
_CODE_KEYS = (
    "type",
    "code",
    "status",
    "status_code",
    "param",
    "reason",
    "error_code",
    "error_type",
)
_LIMIT_KEYS = ("n_ctx", "n_prompt_tokens", "retryDelay", "quotaId")
_NESTED_KEYS = ("error", "innererror", "inner_error", "detail", "details", "violations", "metadata")


def classify(error: Any, status: int | None = None, headers: Mapping[str, str] = {}) -> Fault:
    """Classify a JSON or text `error`. `status` is `None` for an error event in a stream."""
    message = (
        " ".join(dict.fromkeys(_iter_messages(error))) or "The server returned no error message."
    )
    metadata = [*islice(_iter_metadata(error), 100)]
    wording = re.sub(_ECHOED_INPUT_PATTERN, " ", message[:4000])
    text = " ".join([wording, *metadata]).lower()
    kind = _select_kind(text, status or _infer_status(text))
    should_retry = headers.get("x-should-retry")
    match should_retry, kind:
        case "true", "bad_request":
            kind = "server"
        case "false", "server" | "overloaded":
            kind = "bad_response"
        case "false", "rate_limit" if not re.search(_CODE_PREFIX + "rate_?limit", text):
            kind = "quota"  # a 429 that no delay resolves, and that no code calls a rate limit
    limit = input_tokens = None
    if kind == "context_overflow":
        limit = token_figures.extract_context_window(text)
        input_tokens = token_figures.extract_input_tokens(text)
    elif kind == "cap_too_large":
        limit = token_figures.extract_output_limit(text)
    elif kind == "bad_request":
        message = _append_parameter(message, metadata)
    retry_after, is_retryable = _parse_retry_after(headers, text), should_retry != "false"
    return Fault(
        kind, message, status, status is None, retry_after, limit, input_tokens, is_retryable
    )


def parse_body(body: bytes | bytearray) -> Any:
    """Parse `body` as JSON, or else return its text without HTML markup."""
    text = body.decode(errors="replace")
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        plain_text = re.sub(r"(?s)<(style|script)\b.*?(</\1>|$)|<[^<>]*>", " ", text)
        return " ".join(plain_text.split())


def _select_kind(text: str, status: int) -> ErrorKind:
    return (
        _select_kind_by_code(text, status)
        or _select_size_kind(text, status)
        or _select_kind_by_wording(text, status)
    )


def _select_kind_by_code(text: str, status: int) -> ErrorKind | None:
    """Return the kind that a code or `status` determines. Wording only refines the status."""
    if re.search(_SAFETY_CODE_PATTERN, text):
        return "refused"
    if status in _TIMEOUT_STATUSES:
        return "server"
    if re.search(_BAD_TOOL_CALL_PATTERN, text):
        return "bad_tool_call"
    if re.search(_QUOTA_PATTERN, text):
        return "quota"
    if status in (401, 402):
        return _KIND_BY_STATUS[status]
    if token_figures.exceeds_entire_token_allowance(text):
        return "context_overflow"  # No delay helps: the allowance is the effective window.
    if status == 429:
        # gRPC reports its message size limit as RESOURCE_EXHAUSTED.
        return "request_too_large" if "message larger than max" in text else "rate_limit"
    if status == 413:
        if re.search(_RATE_LIMIT_PATTERN, text):
            return "rate_limit"
        has_token_figure = re.search(f"token|{_CONTEXT}", text) and (
            token_figures.extract_context_window(text) or token_figures.extract_input_tokens(text)
        )
        return "context_overflow" if has_token_figure else "request_too_large"
    if re.search(_OVERFLOW_CODE_PATTERN, text):
        return "context_overflow"
    if re.search(_SAFETY_PATTERN, text):  # Many vendors have no code for a safety block.
        return "refused"
    return "media_rejected" if re.search(_MEDIA_CODE_PATTERN, text) else None


def _select_size_kind(text: str, status: int) -> ErrorKind | None:
    """Distinguish the limits that are described in similar words: rate, bytes and tokens."""
    if re.search(_RATE_LIMIT_PATTERN, text):
        return "rate_limit" if status in (400, 500) else None
    if re.search(f"{_REJECTED_FIELD_PATTERN}|{_TIMEOUT_PATTERN}|timeout|quota", text):
        return None
    if re.search(_OVERFLOW_PATTERN, text):
        is_in_bytes = re.search(_BYTE_FIGURE_PATTERN, text) and "token" not in text
        return "request_too_large" if is_in_bytes else "context_overflow"
    if re.search(_BYTE_LIMIT_PATTERN, text) and not re.search(_MEDIA_PATTERN, text):
        return "request_too_large"
    return None


def _select_kind_by_wording(text: str, status: int) -> ErrorKind:
    if re.search(_AUTH_PATTERN, text):
        return "auth"
    if re.search(_MAX_TOKENS_PATTERN, text) and token_figures.extract_output_limit(text):
        return "cap_too_large"
    if status < 500 and re.search(_STATE_PATTERN, text) and "param=include" not in text:
        return "state_rejected"
    is_unknown_model = re.search(_UNKNOWN_MODEL_PATTERN, text)
    if (
        re.search(_MEDIA_PATTERN, text)
        and (status < 500 or "not supported" in text)
        and not is_unknown_model
    ):
        return "media_rejected"
    if status in _KIND_BY_STATUS:
        return _KIND_BY_STATUS[status]
    if status <= 500 and re.search(_REJECTED_FIELD_PATTERN, text):
        return "bad_request"
    if status >= 500 or re.search(_TIMEOUT_PATTERN, text):
        return "overloaded" if re.search(_OVERLOADED_PATTERN, text) else "server"
    return "not_found" if is_unknown_model else "bad_request"


def _append_parameter(message: str, metadata: list[str]) -> str:
    """Name the rejected parameter, which some errors have only in their `param` field."""
    names = (item.removeprefix("param=") for item in metadata if item.startswith("param="))
    name = next(names, "")
    return message if name in message else f"{message} (param: {name})"


def _iter_messages(error: Any, depth: int = 0) -> Iterator[str]:
    """Yield human-readable messages, skipping echoed request data, which could match a pattern."""
    if isinstance(error, str) and error:
        yield error
    elif isinstance(error, list) and depth < 8:
        for item in error:
            yield from _iter_messages(item, depth + 1)
    elif isinstance(error, dict) and depth < 8:
        if isinstance(location := error.get("loc"), list):
            yield ".".join(map(str, location)) + ":"
        for key in _MESSAGE_KEYS:
            yield from _iter_messages(error.get(key), depth + 1)


def _iter_metadata(error: Any, depth: int = 0) -> Iterator[str]:
    for item in error if isinstance(error, list) else [error]:
        if isinstance(item, dict) and depth < 8:
            for key in (*_CODE_KEYS, *_LIMIT_KEYS):
                if isinstance(value := item.get(key), str | int):
                    yield f"{key}={value}"[:200]
            for key in _NESTED_KEYS:
                yield from _iter_metadata(item.get(key), depth + 1)


def _infer_status(text: str) -> int:
    if status_match := re.search(r"(?:code|status)=([45]\d\d)\b", text):
        return int(status_match[1])
    return next(
        (code for pattern, code in _STATUS_BY_PATTERN.items() if re.search(pattern, text)), 500
    )


def _parse_retry_after(headers: Mapping[str, str], text: str) -> float | None:
    delay_match = re.search(r"(?:retrydelay=|try again in )([\d.]+)s", text)
    delays = (
        _parse_delay_seconds(headers.get("retry-after-ms", "")) / 1000,
        _parse_delay_seconds(headers.get("retry-after", "")),
        _parse_delay_seconds(delay_match[1]) if delay_match else 0,
    )
    return next((delay for delay in delays if delay > 0 and isfinite(delay)), None)


def _parse_delay_seconds(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        try:
            return parsedate_to_datetime(value).replace(tzinfo=UTC).timestamp() - time()
        except ValueError, OverflowError:
            return 0

"""Classification of the vendors' error responses."""

import json
from email.utils import formatdate
from time import time

import pytest

from agentloop.providers.faults import classify


@pytest.mark.parametrize(
    ("message", "limit", "input_tokens"),
    [
        (
            "input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000",
            200_000,
            198_000,
        ),
        (
            "This model's maximum context length is 8192 tokens. However, your messages "
            "resulted in 9000 tokens.",
            8192,
            9000,
        ),
        (
            "'max_tokens' is too large: 900. This model's maximum context length is 1000 tokens "
            "and your request has 200 input tokens (900 > 1000 - 200).",
            1000,
            200,
        ),
        (
            "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
            131_072,
            140_000,
        ),
        (
            "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
            32_768,
            40_000,
        ),
        (
            "Input tokens exceed the configured limit of 272,000 tokens. "
            "Your messages resulted in 300,000 tokens.",
            272_000,
            300_000,
        ),
        ("Your request exceeded model token limit: 262144", 262_144, None),
        ("Input is too long for requested model.", None, None),
        ("The number of tokens to keep is greater than the context length", None, None),
        ("invalid params, context window exceeds limit (2013)", None, None),
        (
            "Trying to keep the first 5100 tokens when context the overflows. However, the model "
            "is loaded with context length of only 4096 tokens, which is not enough.",
            4096,
            5100,
        ),
        ("Cannot truncate: greater than the context length (n_keep: 900 >= n_ctx: 512)", 512, 900),
        ("<400> InvalidParameter: Range of input length should be [1, 30720]", 30_720, None),
        ("Input length 700 exceeds the maximum allowed input length of 600 tokens.", 600, 700),
        ("Input length (700) exceeds model's maximum context length (600).", 600, 700),
        ("Input length (700 tokens) exceeds the maximum allowed length (600 tokens).", 600, 700),
        (
            "The input (700 tokens) is longer than the model's context length (600 tokens).",
            600,
            700,
        ),
        (
            "Requested token count exceeds the model's maximum context length of 600 tokens. You "
            "requested a total of 750 tokens: 550 tokens from the input messages and 200 tokens "
            "for the completion.",
            600,
            550,
        ),
        ("Input validation error: `inputs` must have less than 600 tokens. Given: 700", 600, 700),
        (
            "`inputs` tokens + `max_new_tokens` must be <= 600. "
            "Given: 550 `inputs` tokens and 200 `max_new_tokens`",
            600,
            550,
        ),
        (
            "The decoder prompt (length 700) is longer than the maximum model length of 600.",
            600,
            700,
        ),
        ("request (700 tokens) exceeds the available context size (600 tokens)", 600, 700),
        ("input (700 tokens) is larger than the max context size (600 tokens)", 600, 700),
        ("Too many input tokens. Max input tokens: 600, request input token count: 700", 600, 700),
        (
            "too many tokens: total number of tokens in the prompt cannot exceed 600 - "
            "received 700.",
            600,
            700,
        ),
        (
            "too many tokens: size limit exceeded by 100 tokens. "
            "The limit for this model is 600 tokens.",
            600,
            None,
        ),
        ("prompt token count of 700 exceeds the limit of 600", 600, 700),
        ("Prompt has 1,700 tokens, but the configured context size is 1,600 tokens", 1600, 1700),
        (
            "Please reduce the length of the messages. Current length is 700 while limit is 600",
            600,
            700,
        ),
        ("the input length exceeds the context length", None, None),
        ("prompt too long; exceeded max context length by 100 tokens", None, None),
    ],
)
def test_overflow_error_yields_limit_and_input_tokens(message, limit, input_tokens):
    fault = classify({"error": {"message": message}}, 400)
    assert (fault.kind, fault.limit, fault.input_tokens) == (
        "context_overflow",
        limit,
        input_tokens,
    )


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 16384. This model supports at most 8192 completion tokens.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "`max_completion_tokens` must be less than or equal to `8192`",
        "A maxOutputTokens of 16384 is outside the range from 1 (inclusive) to 8193 (exclusive).",
        "max_tokens=16384 cannot be greater than max_model_len=max_total_tokens=8192.",
        "The maximum tokens you requested exceeds the model limit of 8192.",
        "Range of max_tokens should be [1, 8192]",
        "`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens` is "
        "less than the `context_window` for this model",
    ],
)
def test_max_tokens_error_yields_output_limit(message):
    fault = classify({"error": {"message": message}}, 400)
    assert (fault.kind, fault.limit) == ("cap_too_large", 8192)


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, {"message": "Your credit balance is too low to access the API."}, "quota"),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "quota"),
        (429, {"code": "project_spend_limit_exceeded"}, "quota"),
        (429, {"message": "Limit 0.5 requests a second."}, "rate_limit"),
        (400, {"message": "Function call is missing a thought_signature."}, "state_rejected"),
        (400, {"message": "messages.1.content.0.image.source: exceeds 5 MB"}, "media_rejected"),
        (
            422,
            {"detail": [{"msg": "Field required", "input": "prompt is too long"}]},
            "bad_request",
        ),
        (408, None, "server"),
    ],
)
def test_error_is_classified(status, error, kind):
    assert classify({"error": error}, status).kind == kind


def test_retry_after_is_parsed_from_each_format():
    def get_retry_after(error=None, **headers):
        return classify(
            error, 429, {name.replace("_", "-"): value for name, value in headers.items()}
        ).retry_after

    assert get_retry_after(retry_after_ms="1500", retry_after="9") == 1.5
    assert get_retry_after(retry_after=formatdate(time() + 100, usegmt=True)) == pytest.approx(
        100, abs=5
    )
    assert get_retry_after({"error": {"details": [{"retryDelay": "14s"}]}}) == 14
    assert [get_retry_after(retry_after=invalid) for invalid in ("soon", "-3", "nan", "inf")] == [
        None
    ] * 4


@pytest.mark.parametrize("status", [None, 400, 403, 500])
@pytest.mark.parametrize(
    "error",
    [
        {"code": "misalignment_policy_violation", "type": "invalid_request_error"},
        {"code": "bio_policy", "message": "Your prompt is too long a list of pathogens."},
        {"code": "cyber_policy"},
        {"code": "content_filter"},
        {"code": "image_content_policy_violation", "message": "The image is not allowed."},
        {"code": "BadRequest", "innererror": {"code": "ResponsibleAIPolicyViolation"}},
        {"code": "DataInspectionFailed"},
        {"code": "1301"},
        {"metadata": {"raw": json.dumps({"error": {"code": "content_filter"}})}},
        {"code": "invalid_prompt", "message": "Your prompt was flagged as violating our policy."},
        {"message": "Output blocked by content filtering policy"},
        {"message": "The response was filtered by the content management policy."},
        {"message": 'The model requires moderation. Your input was flagged for "violence".'},
        {"message": "Content violates usage guidelines. Failed check: SAFETY_CHECK_TYPE_BIO"},
        {"message": "Content Exists Risk"},
        {"message": "The request was rejected because it was considered high risk"},
        {"message": "The prompt was blocked due to SAFETY."},
        {"message": "litellm.ContentPolicyViolationError: the upstream declined"},
    ],
)
def test_safety_block_is_refused(error, status):
    assert classify({"error": error}, status, {"x-should-retry": "true"}).kind == "refused"


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (504, "context deadline exceeded", "server"),
        (504, "Timeout: the prompt is too long to process in 60 s", "server"),
        (500, "rpc error: code = DeadlineExceeded desc = context deadline exceeded", "server"),
        (400, "Post upstream: context deadline exceeded (Client.Timeout exceeded)", "server"),
        (None, "context canceled", "server"),
        (500, "Loading with context size 4096: deadline exceeded", "server"),
        (429, "Too many tokens, please wait before trying again.", "rate_limit"),
        (400, "ThrottlingException: Too many tokens", "rate_limit"),
        (None, "Input tokens exceed your rate limit; the prompt is too long.", "rate_limit"),
        (503, "Too many tokens per minute", "server"),
        (429, "Request too large: tokens per min (TPM): Limit 900, Requested 800", "rate_limit"),
        (413, "On tokens per minute (TPM): Limit 900, Used 500, Requested 800", "rate_limit"),
        (413, "413 Request Entity Too Large nginx/1.27.0", "request_too_large"),
        (413, None, "request_too_large"),
        (413, "The prompt is too long: the body exceeds the limit of 1048576", "request_too_large"),
        (413, "Too many tokens: the limit is 4 MB", "request_too_large"),
        (None, {"type": "request_too_large"}, "request_too_large"),
        (400, "Request payload size exceeds the limit: 20971520 bytes.", "request_too_large"),
        (400, "Input is too long: 9000000 bytes > 8000000 maximum", "request_too_large"),
        (429, "grpc: received message larger than max (5000000 vs. 4194304)", "request_too_large"),
        (400, "Expected a string with maximum length 10485760", "request_too_large"),
        (400, "call_id: Expected a string with maximum length 64", "bad_request"),
        (400, "image exceeds the maximum size of 5242880 bytes", "media_rejected"),
        (None, {"code": "invalid_base64_image", "message": "Not valid."}, "media_rejected"),
        (None, {"code": "image_too_small"}, "media_rejected"),
        (None, {"code": "data_residency_mismatch"}, "bad_request"),
        (401, "Key blocked for a violation of our usage policies; prompt too long", "auth"),
        (503, "The content filter is unavailable.", "server"),
        (500, {"code": "content_filter_error"}, "server"),
        (404, "No endpoints match your guardrail restrictions and data policy", "not_found"),
        (400, "Field required [input_value='Content Exists Risk', input_type=str]", "bad_request"),
    ],
)
def test_similar_wording_is_neither_overflow_nor_refusal(status, error, kind):
    fault = classify({"error": error}, status)
    assert (fault.kind, fault.limit, fault.input_tokens) == (kind, None, None)


@pytest.mark.parametrize(
    "message",
    [
        "Request body too large for this model. Max size: 8000 tokens.",
        "`inputs` must have less than 8000 tokens. Given: 9000",
        "Request too large on tokens per minute (TPM): Limit 8000, Requested 9000",
    ],
)
def test_status_413_with_token_figure_is_overflow(message):
    fault = classify({"error": message}, 413)
    assert (fault.kind, fault.limit) == ("context_overflow", 8000)


@pytest.mark.parametrize(
    ("status", "error", "name"),
    [
        (400, {"message": "Unknown parameter: 'safety_identifier'."}, "safety_identifier"),
        (400, {"message": "Rejected: unknown field safety_settings"}, "safety_settings"),
        (400, {"message": "Unknown field context_window exceeds the schema"}, "context_window"),
        (400, {"message": "Not permitted.", "param": "stream_options"}, "stream_options"),
        (400, {"message": "Encrypted content is not supported.", "param": "include"}, "include"),
        (422, {"detail": [{"loc": ["body", "store"], "msg": "Extra inputs"}]}, "store"),
        (500, {"message": "Unsupported param: tool_choice"}, "tool_choice"),
    ],
)
def test_rejected_field_is_bad_request_with_its_name(status, error, name):
    fault = classify({"error": error}, status)
    assert (fault.kind, fault.message.count(name)) == ("bad_request", 1)


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"type": "rate_limit_error"}, "rate_limit"),
        (429, "No.", "quota"),
        (529, "Overloaded", "bad_response"),
        (500, "Failed.", "bad_response"),
    ],
)
def test_server_can_forbid_retry(status, error, kind):
    fault = classify({"error": error}, status, {"x-should-retry": "false"})
    assert (fault.kind, fault.is_retryable) == (kind, False)
    assert classify({"error": error}, status).is_retryable

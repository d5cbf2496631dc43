"""Benchmarks of the processing of a tool's result: redaction, and conversion to text."""

import json
import os
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from hashlib import sha512
from unittest.mock import patch

from agentloop.kernel.tool_calls.return_values import format_return_value
from agentloop.util.redaction import Redactor
from tests.bench.features.meter import Feature

KILOBYTE = 1000
BACKENDS = ("asyncio",)  # the cases never await


def build_secret(prefix, length):
    return (prefix + sha512(prefix.encode()).hexdigest())[:length]


PROVIDER_KEYS = (build_secret("sk-ant-api03-", 108), build_secret("sk-proj-", 128))
ENVIRONMENT = {
    "GITHUB_TOKEN": build_secret("ghp_", 40),
    "AWS_SECRET_ACCESS_KEY": build_secret("wJal/K7+", 40),
    "STRIPE_SECRET_KEY": build_secret("sk_test_", 107),
    "SLACK_BOT_TOKEN": build_secret("xoxb-", 57),
    "HF_TOKEN": build_secret("hf_", 37),
    "NPM_TOKEN": build_secret("npm_", 40),
    "DJANGO_SECRET_KEY": build_secret("x!7$(", 50),
    "DATABASE_URL": f"postgresql://app:{build_secret('Pg', 24)}@db.test/app",
}


def build_kilobyte(last_line):
    """Return 1 KB of log lines with URLs, which ends with `last_line`."""
    lines = (
        f"2026-03-{day:02} INFO GET https://api.test/v1/orders?page={day * 37}&sort=date "
        f"returned {day * 113} rows for customer {build_secret(str(day), 12)}\n"
        for day in range(1, 15)
    )
    return "".join(lines)[: KILOBYTE - len(last_line)] + last_line


async def measure_redaction(meter, size, *, is_error, has_matches, is_one_text):
    """Redact `size` texts of 1 KB, or one text of `size` KB. A match occurs once in each KB."""
    with patch.dict(os.environ, ENVIRONMENT, clear=True):
        redactor = Redactor()
    redactor.add_source(lambda: PROVIDER_KEYS)
    text = expected = build_kilobyte("\n")
    if has_matches:
        secret, marker = ENVIRONMENT["GITHUB_TOKEN"], "[REDACTED:GITHUB_TOKEN]"
        text = build_kilobyte(f"\ntoken {secret} for https://app:hunter2@a.test/\n")
        expected = text.replace(secret, marker)
        expected = expected.replace("hunter2", "[REDACTED:credential]") if is_error else expected
    texts = [text * size] if is_one_text else [text] * size
    redact = redactor.redact_error if is_error else redactor.redact_text
    with meter.measure_cpu():
        redacted_texts = list(map(redact, texts))
    assert "".join(redacted_texts) == expected * size


@dataclass
class Order:
    id: int
    customer: str
    total: Decimal
    created: date
    tags: list[str]


def build_json_row(index):
    return {
        "id": index,
        "customer": f"Customer {index}",
        "total": "19.90",
        "created": "2026-03-01",
        "tags": ["paid", "shipped"],
    }


def build_dataclass_row(index):
    return Order(**build_json_row(index) | {"total": Decimal("19.90"), "created": date(2026, 3, 1)})


async def measure_conversion(meter, size, build_row):
    value = {"orders": [build_row(index) for index in range(size)]}
    with meter.measure_cpu():
        text, _ = format_return_value(value)
    assert json.loads(text) == {"orders": [build_json_row(index) for index in range(size)]}


def iter_features():
    for is_error, subject in ((False, "result"), (True, "error")):
        for has_matches, suffix in ((False, "no match"), (True, "with matches")):
            run_case = partial(measure_redaction, is_error=is_error, has_matches=has_matches)
            for is_one_text, length, unit, size in (
                (False, "1 KB", subject, 1000),
                (True, "10 to 100 MB", "kilobyte", 10_000),
            ):
                name = f"Redacting {subject}s of {length}, {suffix}"
                yield Feature(
                    name, unit, size, partial(run_case, is_one_text=is_one_text), BACKENDS
                )
    for name, build_row in {"dicts": build_json_row, "dataclasses": build_dataclass_row}.items():
        run_case = partial(measure_conversion, build_row=build_row)
        yield Feature(f"Converting a result of {name}", "row", 1000, run_case, BACKENDS)

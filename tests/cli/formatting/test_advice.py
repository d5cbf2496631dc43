"""Advice is built from structured fields, independently of the library's message text."""

from decimal import Decimal

import pytest

from agentloop import MisuseError, Termination, TerminationKind
from agentloop.cli.formatting.advice import format_error, format_termination
from agentloop.termination import LimitDetail, OutputDetail


@pytest.mark.parametrize(
    ("parameter", "flag"),
    [
        ("price", "--price"),
        ("api_key", "--api-key-env"),
        ("base_url", "--base-url"),
        ("run_id", "--run-id"),
    ],
)
def test_error_advice_names_the_flag_for_its_parameter(parameter, flag):
    message = format_error(MisuseError("Problem", advice="Python advice", parameter=parameter))
    assert message.startswith("Problem; ")
    assert flag in message
    assert "Python advice" not in message


@pytest.mark.parametrize(
    "error",
    [
        MisuseError("No file is named api_key=."),
        MisuseError("Problem", advice="Python advice", parameter="unknown"),
        OSError("base_url="),
    ],
)
def test_error_without_a_known_parameter_is_unchanged(error):
    assert format_error(error) == str(error)


@pytest.mark.parametrize(
    ("detail", "expected"),
    [
        (
            LimitDetail("usd", Decimal("0.50"), Decimal("0.44"), "run:root"),
            "Run 'root' used 0.44 of 0.5 usd and has insufficient budget for the next step; "
            "raise --usd to continue.",
        ),
        (
            LimitDetail("input_tokens", 1000, 1200, "shared:team"),
            "Session 'team' used 1,200 of 1,000 input_tokens and exceeded the limit; "
            "raise --session-input-tokens to continue.",
        ),
        (
            LimitDetail("calls_per_tool", 2, 2, "run:root", "read_*"),
            "Run 'root' used 2 of 2 calls_per_tool['read_*'] and has insufficient budget for the "
            "next step; raise --calls-per-tool to continue.",
        ),
        (
            LimitDetail("seconds", 5, 5, "run:child"),
            "Run 'child' used 5 of 5 seconds and is not complete; "
            "raise the child agent's seconds limit to continue.",
        ),
    ],
)
def test_limit_message_is_built_from_the_detail(detail, expected):
    termination = Termination(TerminationKind.BUDGET_EXHAUSTED, "Stored message.", detail)
    assert format_termination(termination, "root") == expected


def test_only_truncated_output_recommends_max_tokens():
    detail = OutputDetail("the problem")
    truncated = Termination(TerminationKind.OUTPUT_TRUNCATED, "Stored message.", detail)
    invalid = Termination(TerminationKind.INVALID_OUTPUT, "Stored message.", detail)
    assert "the problem; raise --max-tokens" in format_termination(truncated, "root")
    assert format_termination(invalid, "root") == "Stored message."


def test_clamped_limit_recommends_the_ceiling_instead_of_a_flag():
    detail = LimitDetail("turns", 3, 3, "run:root")
    termination = Termination(TerminationKind.MAX_TURNS, "Stored message.", detail)
    assert "turns limit in the loop's ceiling" in format_termination(termination, "root", ["turns"])
    assert "raise --turns" in format_termination(termination, "root", ["usd"])

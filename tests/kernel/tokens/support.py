"""Text and helpers that the token estimation tests share."""

from agentloop import AttemptStarted
from tests.budgets.texts import generate_text

# 5,000 tokens as counted by the scripted model, and over 20,000 with one token per digit.
DIGITS = generate_text("digits", 20_000)


def get_purposes(harness):
    return [attempt.purpose for attempt in harness.get_events(AttemptStarted)]

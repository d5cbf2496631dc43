"""Histories, strategies and harness factories that the compaction tests share."""

from agentloop import AttemptStarted, Budget, Message, ModelSettings
from agentloop.context import Size
from agentloop.messages import ToolResult
from agentloop.testing import FakeContext, Fault, call, fake_tool
from tests.kernel.support import Harness, get_request_text, make_tool_calling_model

SENTENCE = "The quick brown fox jumps over the lazy dog, and then it rests. "
REMOVAL_MARKER = "Earlier steps were removed"
LOW_OUTPUT_LIMIT = ModelSettings(max_tokens=100)  # no window learned in these tests lowers it


class CharacterCountContext(FakeContext):
    """Estimates one token per four characters, like the scripted model."""

    def estimate(self, message, model):
        tokens = len(message.text + "".join(result.text for result in message.results)) // 4
        return Size(tokens, tokens)


def build_text(token_count):
    return "word" * token_count


def build_history(message_count, tokens_per_message=100):
    return [
        (Message.assistant if n % 2 else Message.user)(build_text(tokens_per_message))
        for n in range(message_count)
    ]


def build_prose_history(turn_count=40):
    return [
        message
        for n in range(turn_count)
        for message in (Message.user(f"{n} {SENTENCE * 9}"), Message.assistant(SENTENCE * 9))
    ]


def build_tool_step(call_id, result_text):
    call_message = Message("assistant", (call("work", id=call_id),))
    return [call_message, Message("tool", (ToolResult(call_id, "work", result_text),))]


def build_overflow_fault(limit=8000, reported_tokens=None):
    return Fault("context_overflow", "Too long.", 400, limit=limit, input_tokens=reported_tokens)


def is_summary_request(request):
    return "<steps>" in get_request_text(request)


def create_long_run(model=None, turns=150, result=SENTENCE * 12, **options):
    options = {
        "context_window": 8000,
        "budget": Budget(turns=turns),
        "instructions": "Be brief.",
    } | options
    return Harness(
        model or make_tool_calling_model(),
        tools=[fake_tool("work", result)],
        context="A file.",
        **options,
    )


async def run_with_strategy(strategy, *replies, summary="", **options):
    """Run with `replies` and then a final answer. Every summary request gets `summary`."""
    script = iter(replies)
    harness = Harness(
        lambda request: summary if is_summary_request(request) else next(script, "Done."),
        context_strategy=strategy,
        **options,
    )
    await harness.run()
    return harness


async def measure_request_size(history, strategy=None):
    harness = await run_with_strategy(strategy or FakeContext(), history=history)
    return harness.get_events(AttemptStarted)[0].measured

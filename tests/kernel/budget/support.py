"""Constants, models and factories that the budget tests share."""

from itertools import count

from agentloop import Budget, NodeSpec, SharedBudget, Usage
from agentloop.testing import Reply, ScriptedProvider, call, fake_tool
from agentloop.testing.fakes.provider import count_input_tokens
from agentloop.values.usage import Price

PROSE = "The quick brown fox jumps over the lazy dog, and then it rests. " * 20
LONG_TEXT = "word " * 1600  # 2,000 tokens as counted by the scripted model
PRICE = Price(3, 15, cache_read=0.3, cache_write=3.75)
SHARED_BUDGET = SharedBudget("pool", Budget(tokens=9000))
DELEGATE_CALL = call("child", {"task": "Look."})
REPLY_TOKENS = 1010


class GreedyModel:
    """A model that writes up to `max_tokens`, never completes, and sums its own billed usage."""

    def __init__(self, omits_usage=False, delay=0):
        self.billed_usage = Usage()
        self._omits_usage = omits_usage
        self._delay = delay
        self._call_numbers = count()

    def __call__(self, request):
        output_tokens = min(request.max_tokens, 1500)
        usage = Usage(count_input_tokens(request), output_tokens, model_calls=1)
        self.billed_usage += usage
        text = (PROSE * 5)[: max(output_tokens - 10, 0) * 4]
        calls = [call("work", {"n": next(self._call_numbers)})] if request.allow_tools else []
        return Reply(text, calls, usage=None if self._omits_usage else usage, delay=self._delay)


def create_work_tools():
    return [fake_tool("work", PROSE)]


def build_fixed_usage_reply(*calls, delay=0):
    """Return a reply that uses `REPLY_TOKENS`.

    With `FakeContext`, the next request is then estimated at 1,100 tokens.
    """
    return Reply(calls=calls, usage=Usage(1000, 10), delay=delay)


def create_child_spec(script, name="child", **options):
    return NodeSpec(name, model=ScriptedProvider(script), **options)

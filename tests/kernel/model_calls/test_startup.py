"""A `describe` that fails or hangs."""

from math import inf

import anyio
import pytest

from agentloop import AttemptEnded, Budget, MisuseError, NodeSpec
from agentloop.provider import ProviderError
from agentloop.providers import Price
from agentloop.testing import Fault, ScriptedProvider, call, fake_tool
from agentloop.tools import delegate
from tests.kernel.support import Harness, run_script

PRICE = Price(1, 1)


class UnreliableProvider(ScriptedProvider):
    """Its first calls of `describe` raise each exception, or sleep for each number."""

    def __init__(self, script, failures, price=PRICE, **info):
        super().__init__(script, name="unreliable:model", price=price, **info)
        self.failures = list(failures)

    async def describe(self, preamble):
        failure = self.failures.pop(0) if self.failures else 0
        if isinstance(failure, Exception):
            raise failure
        await anyio.sleep(failure)
        return await super().describe(preamble)


async def test_transient_error_under_a_usd_limit_is_retried_before_any_request():
    model = UnreliableProvider(["Done."], [OSError()] * 3, max_output_tokens=500)
    result = (await run_script([], model=model, budget=Budget(usd=1))).result
    assert (result.output, result.usage.model_calls) == ("Done.", 1)
    assert result.usage.cost_usd > 0
    assert [request.max_tokens for request in model.requests] == [500]


async def test_lasting_error_under_a_limit_is_a_resumable_provider_error():
    model = UnreliableProvider(["Done."], [TimeoutError()] * 6)
    harness = Harness([], model=model, budget=Budget(tokens=10_000))
    termination = (await harness.run()).termination
    assert (termination.kind, termination.detail.kind) == ("provider_error", "connection")
    assert model.requests == []
    assert (await harness.run()).output == "Done."


async def test_fault_from_describe_moves_to_the_fallback():
    model = UnreliableProvider([], [ProviderError(Fault("auth", "No."))] * 2)
    fallback = ScriptedProvider(["Done."], price=PRICE)
    harness = await run_script([], model=model, fallbacks=[fallback], budget=Budget(usd=1))
    assert [e.fault and e.fault.kind for e in harness.get_events(AttemptEnded)] == ["auth", None]
    assert harness.result.usage.model_calls == 1


async def test_late_description_without_a_price_sends_nothing():
    model = UnreliableProvider([], [OSError()], price=None)
    result = (await run_script([], model=model, budget=Budget(usd=1))).result
    assert (result.termination.kind, model.requests) == ("provider_error", [])
    assert "needs a price" in result.termination.message


async def test_without_a_limit_the_run_starts_and_describes_again():
    script = [call("work"), "Done."]
    model = UnreliableProvider(script, [OSError(), inf], max_output_tokens=500)
    await run_script([], model=model, tools=[fake_tool("work")])
    assert [request.max_tokens for request in model.requests] == [16_384, 500]


async def test_undescribed_child_does_not_fail_its_parent_but_misuse_does():
    child = NodeSpec("child", model=UnreliableProvider([], [OSError(), MisuseError("Bad schema.")]))
    options = {"tools": [delegate(child)], "budget": Budget(usd=1), "price": PRICE}
    assert (await run_script(["Done."], **options)).result.output == "Done."
    with pytest.raises(MisuseError, match="Bad schema"):
        await run_script([], **options)


@pytest.mark.parametrize("describe_seconds", [inf, 1.5])
async def test_deadline_covers_describe(describe_seconds):
    model = UnreliableProvider([call("work")], [describe_seconds])
    start_time, tools = anyio.current_time(), [fake_tool("work", delay=9, read_only=True)]
    result = await Harness([], model=model, tools=tools, budget=Budget(seconds=2)).run()
    assert anyio.current_time() - start_time == pytest.approx(2)
    assert (result.termination.kind, result.termination.detail.used) == ("budget_exhausted", 2)


async def test_hanging_describe_times_out_without_a_deadline():
    model, start_time = UnreliableProvider(["Done."], [inf]), anyio.current_time()
    assert (await run_script([], model=model, budget=Budget(usd=1))).result.output == "Done."
    assert anyio.current_time() - start_time == pytest.approx(330)

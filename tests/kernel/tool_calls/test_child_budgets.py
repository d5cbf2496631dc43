"""Enforcement of a parent's budget across its child runs."""

from itertools import count

import anyio
import pytest

from agentloop import (
    AttemptStarted,
    Budget,
    BudgetWarning,
    MisuseError,
    NodeSpec,
    SharedBudget,
    Usage,
)
from agentloop.stores import MemoryStore
from agentloop.testing import Reply, call, fake_tool
from agentloop.testing.fakes.provider import count_input_tokens
from agentloop.tools import delegate
from agentloop.values.usage import Price
from tests.kernel.support import Harness, get_statuses, make_tool_calling_model, run_script
from tests.kernel.tool_calls.support import make_child_spec, make_delegate_call

FILLER_TEXT = "The quick brown fox jumps over the lazy dog, and then it rests. "


class BudgetExhaustingModel:
    """A model for a delegation tree that records its total usage in `billed_tokens`.

    A parent delegates to `width` children once and then answers. A worker generates `max_tokens`
    tokens per reply, up to 3000, and calls `work` for as long as tool calls are allowed.
    """

    def __init__(self, width):
        self.billed_tokens, self.width, self.call_numbers = 0, width, count()

    def __call__(self, request):
        tool_names = [
            definition.name
            for definition in request.preamble.tools
            if definition.name != "read_result"
        ]
        if request.is_sample:
            reply, output_tokens = Reply("OK"), 1
        elif tool_names != ["work"] and request.allow_tools:
            reply = (
                Reply(calls=[make_delegate_call(tool_names[0])] * self.width)
                if len(request.messages) < 3
                else Reply("Done.")
            )
            output_tokens = 20 * self.width
        else:
            output_tokens = min(request.max_tokens, 3000)
            calls = [call("work", {"n": next(self.call_numbers)})] if request.allow_tools else []
            reply = Reply((FILLER_TEXT * 200)[: (output_tokens - 10) * 4], calls)
        usage = Usage(count_input_tokens(request), output_tokens)
        self.billed_tokens += usage.total_tokens
        return Reply(reply.text, reply.calls, usage=usage, delay=1)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("token_limit", [20_000, 100_000])
@pytest.mark.parametrize(("width", "depth"), [(8, 1), (2, 3)])
async def test_concurrent_children_reserve_headroom_for_their_parent(
    width, depth, token_limit, shared
):
    spec = NodeSpec("worker", tools=[fake_tool("work", FILLER_TEXT * 30, read_only=True)])
    for level in range(depth):
        spec = NodeSpec(f"lead{level}", tools=[delegate(spec)])
    model, budget = BudgetExhaustingModel(width), Budget(tokens=token_limit)
    options = {"shared_budgets": [SharedBudget("team", budget)]} if shared else {"budget": budget}
    harness = Harness(model, **options)
    result = await harness.run(spec=spec)
    assert result.output == "Done."
    assert token_limit / 2 < model.billed_tokens == result.usage.total_tokens <= token_limit
    start_times = [
        event.at for event in harness.get_events(AttemptStarted) if event.path[-1:] == ("worker",)
    ]
    assert start_times.count(start_times[0]) >= (8 if token_limit == 100_000 else 2)
    assert len(harness.get_events(BudgetWarning)) == 1 or model.billed_tokens < 0.8 * token_limit


async def test_concurrent_children_cannot_exceed_the_model_call_limit():
    spec = make_child_spec(
        make_tool_calling_model(), tools=[fake_tool("work", read_only=True, delay=1)]
    )
    harness = await run_script(
        [[make_delegate_call()] * 8, "Done."], tools=[delegate(spec)], budget=Budget(model_calls=5)
    )
    assert (harness.result.output, harness.result.usage.model_calls) == ("Done.", 5)


async def test_usd_limit_requires_a_price_for_every_delegate_before_any_call():
    intermediate_spec = NodeSpec("middle", tools=[delegate(make_child_spec([]))])
    harness = Harness(
        [], tools=[delegate(intermediate_spec)], price=Price(1, 1), budget=Budget(usd=1)
    )
    with pytest.raises(MisuseError, match="child:model"):
        await harness.run()


async def test_root_budget_limits_calls_to_a_childs_tool():
    spec = make_child_spec([[call("work")] * 2, "Partly."], tools=[fake_tool("work")])
    budget = Budget(calls_per_tool={"work": 1})
    result = (
        await run_script([make_delegate_call(), "Done."], tools=[delegate(spec)], budget=budget)
    ).result
    assert get_statuses(result.children[0]) == ["ok", "skipped"]


async def test_siblings_cannot_exceed_the_parent_limit_during_slow_reservations():
    class SlowReserveStore(MemoryStore):
        async def reserve(self, reservation):
            await anyio.sleep(1)
            return await super().reserve(reservation)

    shared_budgets = [SharedBudget("team", Budget(model_calls=100))]
    tools, budget = [delegate(make_child_spec(lambda request: "Found."))], Budget(model_calls=4)
    harness = await run_script(
        [[make_delegate_call()] * 8, "Done."],
        tools=tools,
        budget=budget,
        shared_budgets=shared_budgets,
        store=SlowReserveStore(),
    )
    assert harness.result.usage.model_calls == 4


async def test_terminated_child_releases_its_headroom_before_its_termination_is_stored():
    class SlowAppendStore(MemoryStore):
        async def append(self, run_id, revision, entries, **options):
            await anyio.sleep(5 if entries[-1].type == "run_stopped" else 0)
            await super().append(run_id, revision, entries, **options)

    tools = [fake_tool("work", read_only=True, delay=1)]
    fast_spec = make_child_spec([Reply("Found.", delay=0.25)], "fast", tools=tools)
    slow_spec = make_child_spec([call("work"), "Found."], "slow", tools=tools, wrap_up=False)
    script = [[make_delegate_call("fast"), make_delegate_call("slow")], "Done."]
    options = {"budget": Budget(model_calls=5), "store": SlowAppendStore()}
    harness = await run_script(script, tools=[delegate(fast_spec), delegate(slow_spec)], **options)
    assert get_statuses(harness.result) == ["ok", "ok"]

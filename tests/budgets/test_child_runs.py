"""Greedy children run concurrently within the root's limit, and their parent can still reply."""

from decimal import Decimal

import pytest

from agentloop import AgentLoop, Budget, NodeInput, NodeSpec
from agentloop.tools import delegate
from tests.budgets.billing_server import Reply
from tests.budgets.jobs import create_reader_spec, create_reading_script, get_usage_amount
from tests.budgets.texts import generate_text

LIMITS = [("tokens", 20_000), ("tokens", 100_000), ("usd", Decimal("0.2"))]


def build_delegation_tree(fan_outs, leaf_spec, leaf_script):
    """Return the root spec, and a script that delegates once per level and then summarizes."""
    spec, calls_by_instructions = leaf_spec, {}
    for level, fan_out in enumerate(reversed(fan_outs)):
        instructions = f"You lead level {level}."
        calls_by_instructions[instructions] = [
            (spec.name, {"task": f"Read part {n}."}) for n in range(fan_out)
        ]
        spec = NodeSpec(f"lead_{level}", instructions=instructions, tools=[delegate(spec)])

    def reply_to(request):
        messages = request["messages"]
        if (calls := calls_by_instructions.get(messages[0]["content"])) is None:
            return leaf_script(request)
        if request.get("tool_choice") == "none" or any(
            message["role"] == "tool" for message in messages
        ):
            return Reply("This is what the team found.")
        return Reply(calls=calls)

    return spec, reply_to


def collect_leaf_results(result):
    return [leaf for child in result.children for leaf in collect_leaf_results(child)] or [result]


@pytest.mark.parametrize(("key", "limit"), LIMITS)
@pytest.mark.parametrize("behavior", ["reads pages", "reads 400 KB", "reaches max_tokens"])
@pytest.mark.parametrize("fan_outs", [(8,), (2, 2, 2)], ids=["flat", "three levels"])
async def test_eight_greedy_children_stay_within_root_limit(
    account, fan_outs, behavior, key, limit
):
    oversized_reply = Reply(generate_text("prose", 400_000))
    leaf = (
        create_reader_spec("digits", 400_000)
        if behavior == "reads 400 KB"
        else create_reader_spec()
    )
    leaf_script = (
        (lambda request: oversized_reply)
        if behavior == "reaches max_tokens"
        else create_reading_script()
    )
    root_spec, account.script = build_delegation_tree(fan_outs, leaf, leaf_script)
    account.latency = 0.01
    async with account.connect() as provider:
        job = NodeInput(root_spec, "Begin.", budget=Budget(**{key: limit}))
        result = await AgentLoop(provider).run_node(job)

    assert account.get_billed_amount(key) <= limit
    assert get_usage_amount(result.usage, key) == account.get_billed_amount(key)
    assert result.usage.model_calls == len(account.charges)
    assert result.output == "This is what the team found."
    assert [leaf.termination.kind for leaf in collect_leaf_results(result)] == [
        "budget_exhausted"
    ] * 8
    assert account.max_concurrency > 1


@pytest.mark.parametrize("fan_outs", [(8,), (2, 2, 2)], ids=["flat", "three levels"])
async def test_every_child_wraps_up_despite_large_results(account, fan_outs):
    root_spec, account.script = build_delegation_tree(
        fan_outs, create_reader_spec("digits", 400_000), create_reading_script()
    )
    account.latency = 0.01
    async with account.connect() as provider:
        job = NodeInput(root_spec, "Begin.", budget=Budget(tokens=100_000))
        result = await AgentLoop(provider).run_node(job)

    assert account.get_billed_amount() <= 100_000
    assert [bool(leaf.text) for leaf in collect_leaf_results(result)] == [True] * 8

"""Workflows for the tests, and a worker process that runs them."""

import asyncio
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from agentloop import AgentLoop, Budget, Capability, NodeInput, NodeSpec, SharedBudget, Workflow
    from agentloop.integrations.temporal import Nodes, node_activity
    from agentloop.messages import Media, Message
    from tests.durability.agents import EffectLog, accountant, lead
    from tests.durability.model_server import build_prompt, connect_provider
    from tests.durability.processes import print_message
    from tests.stores.support import create_store

INVOICE_PROMPT = build_prompt('{"dueOn": "2030-01-02", "total": "10"}')


def create_nodes():
    """Return `Nodes` with a short heartbeat timeout and retry interval."""
    retry_policy = RetryPolicy(initial_interval=timedelta(seconds=0.1))
    return Nodes(heartbeat_timeout=timedelta(seconds=3), retry_policy=retry_policy)


def build_full_input(prompt):
    return NodeInput(
        accountant,
        prompt,
        budget=Budget(usd=Decimal("5.50000000000000000001"), seconds=90.5, turns=None),
        shared_budgets=[SharedBudget("shared", Budget(usd=10.1, calls_per_tool={"p*": 2}))],
        capability=Capability(tools=["read"], expires=datetime(2999, 1, 1, tzinfo=UTC)),
        history=[Message.user("Hello", Media("image/png", "AAAA")), Message.assistant("Hi")],
        context="Context",
        workflow=Workflow("flow", "node", 3, {"upstream": [1, "two"]}),
        run_id="chosen",
        approval_scope="team",
    )


@workflow.defn
class LeadWorkflow:
    def __init__(self):
        self.nodes = create_nodes()

    @workflow.run
    async def run(self, prompts: list[str]) -> list[list[str]]:
        summaries = await asyncio.gather(
            *[self.nodes.run(NodeInput(lead, prompt)) for prompt in prompts]
        )
        return [[summary.run_id, summary.unwrap()] for summary in summaries]


@workflow.defn
class TypedOutputWorkflow:
    @workflow.run
    async def run(self, prompt: str) -> str:
        summary = await create_nodes().run(build_full_input(prompt))
        return repr((summary.unwrap(), type(summary.usage.cost_usd).__name__))


@workflow.defn
class FailingWorkflow:
    @workflow.run
    async def run(self, fault: str, prompt: str) -> str:
        job_factories = {
            "deps": lambda: NodeInput(lead, prompt, deps=1),
            "size": lambda: NodeInput(lead, "中" * 400_000),
            "output": lambda: NodeInput(NodeSpec(accountant.name, output=int), INVOICE_PROMPT),
            "turns": lambda: NodeInput(lead, prompt, budget=Budget(turns=1)),
        }
        return (await create_nodes().run(job_factories[fault]())).unwrap()


@workflow.defn
class LargePayloadWorkflow:
    @workflow.run
    async def run(self, input_length: int) -> int:
        summary = await create_nodes().run(NodeInput(lead, "中" * input_length))
        return len(summary.unwrap())


def create_worker(client, queue, loop, effect_log, specs=(lead, accountant)):
    run_node = node_activity(loop, specs, deps=effect_log)
    return Worker(
        client,
        task_queue=queue,
        workflows=[LeadWorkflow, TypedOutputWorkflow, FailingWorkflow, LargePayloadWorkflow],
        activities=[run_node],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    )


async def main(address, queue, dsn, base_url, log_path):
    async def hang_if_requested(label):
        if label == "hang":
            await asyncio.Future()

    client = await Client.connect(address)
    async with (
        connect_provider(base_url, queue) as provider,
        create_store(dsn) as store,
        create_worker(
            client,
            queue,
            AgentLoop(provider, store=store),
            EffectLog(Path(log_path), hang_if_requested),
        ),
    ):
        print_message("ready")
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

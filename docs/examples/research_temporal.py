"""Plan, research in parallel and review, orchestrated by Temporal on PostgreSQL.

    export TEMPORAL_ADDRESS=localhost:7233
    MODEL=openai:gpt-6.2-sol DSN=postgresql://localhost/runs python research_temporal.py work
    python research_temporal.py ask report-1 "Tides or wind for an island?"

Any number of workers can run. BASE_URL optionally sets the model server.
"""

import asyncio
import os
import sys
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from research import build_step_input, commit_artifacts, planner, researcher, reviewer

    from agentloop import AgentLoop, Workflow, fold
    from agentloop.integrations.temporal import Nodes, node_activity
    from agentloop.providers import connect
    from agentloop.stores import PostgresStore

TASK_QUEUE = "research"


@workflow.defn
class WriteReport:
    def __init__(self) -> None:
        self.nodes = Nodes()

    @workflow.run
    async def run(self, question: str) -> str:
        workflow_id = workflow.info().workflow_id
        snapshot = Workflow(workflow_id, "plan")
        plan = (await self.nodes.run(build_step_input(planner, question, snapshot))).unwrap()

        jobs = [
            build_step_input(
                researcher,
                topic,
                Workflow(workflow_id, f"research-{index}", 1, {"topics": plan.topics}),
            )
            for index, topic in enumerate(plan.topics)
        ]
        results = await asyncio.gather(*map(self.nodes.run, jobs))

        findings = {
            topic: result.unwrap() for topic, result in zip(plan.topics, results, strict=True)
        }
        snapshot = Workflow(workflow_id, "review", 2, findings)
        review = (await self.nodes.run(build_step_input(reviewer, question, snapshot))).unwrap()
        if review.accepted:
            for result in results:
                await workflow.execute_activity(
                    "commit_drafts", result.run_id, start_to_close_timeout=timedelta(minutes=1)
                )
        return repr(review)


async def run_worker(client: Client) -> None:
    @activity.defn
    async def commit_drafts(run_id: str) -> None:
        """Commit artifacts from the store, because they can be too large for a Temporal payload."""
        commit_artifacts(Path("notes"), fold(await store.load(run_id)))

    async with (
        connect(os.environ["MODEL"], base_url=os.getenv("BASE_URL")) as provider,
        PostgresStore(os.environ["DSN"]) as store,
    ):
        run_node = node_activity(AgentLoop(provider, store=store), [planner, researcher, reviewer])
        activities = [run_node, commit_drafts]
        worker = Worker(
            client, task_queue=TASK_QUEUE, workflows=[WriteReport], activities=activities
        )
        await worker.run()


async def run_workflow(client: Client, workflow_id: str, question: str) -> None:
    review = await client.execute_workflow(
        WriteReport.run, question, id=workflow_id, task_queue=TASK_QUEUE
    )
    print(review)


async def main(command: str, *arguments: str) -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    await {"work": run_worker, "ask": run_workflow}[command](client, *arguments)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

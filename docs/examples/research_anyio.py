"""Plan, research in parallel and review, orchestrated in plain anyio on SQLite.

    MODEL=openai:gpt-6.2-sol python research_anyio.py report-1 "Tides or wind for an island?"

The same command resumes after a crash. BASE_URL optionally sets the model server.
"""

import os
import sys
from pathlib import Path

import anyio
from research import Review, build_step_input, commit_artifacts, planner, researcher, reviewer

from agentloop import AgentLoop, NodeResult, Workflow
from agentloop.providers import connect
from agentloop.stores import SqliteStore


async def write_report(loop: AgentLoop, workflow_id: str, question: str) -> Review:
    snapshot = Workflow(workflow_id, "plan")
    plan = (await loop.run_node(build_step_input(planner, question, snapshot))).unwrap()
    results: dict[int, NodeResult[str]] = {}

    async def research_topic(index: int, topic: str) -> None:
        snapshot = Workflow(workflow_id, f"research-{index}", 1, {"topics": plan.topics})
        results[index] = await loop.run_node(build_step_input(researcher, topic, snapshot))

    async with anyio.create_task_group() as group:
        for index, topic in enumerate(plan.topics):
            group.start_soon(research_topic, index, topic)

    findings = {topic: results[index].unwrap() for index, topic in enumerate(plan.topics)}
    snapshot = Workflow(workflow_id, "review", 2, findings)
    review: Review = (await loop.run_node(build_step_input(reviewer, question, snapshot))).unwrap()
    if review.accepted:
        for result in results.values():
            commit_artifacts(Path("notes"), result)
    return review


async def main(workflow_id: str, question: str) -> None:
    async with (
        connect(os.environ["MODEL"], base_url=os.getenv("BASE_URL")) as provider,
        SqliteStore("runs.db") as store,
    ):
        review = await write_report(AgentLoop(provider, store=store), workflow_id, question)
        print(repr(review), (await store.balance(workflow_id)).spent["tokens"], "tokens")


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])

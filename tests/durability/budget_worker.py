"""One of several processes that spend from one shared budget."""

import json
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path

import anyio

from agentloop import AgentLoop, Budget, NodeInput, SharedBudget
from tests.durability.agents import EffectLog, build_call, helper, read
from tests.durability.model_server import build_prompt, connect_provider
from tests.durability.processes import print_message
from tests.stores.support import create_store

LIMIT_USD = Decimal("0.15")


async def main(location, base_url, log_path, run_count):
    prompt = build_prompt("done", [build_call(read, "one")], [build_call(read, "two")])
    shared_budget = SharedBudget("shared", Budget(usd=LIMIT_USD))
    termination_counts = Counter()

    async def run_job():
        job = NodeInput(
            helper, prompt, shared_budgets=[shared_budget], deps=EffectLog(Path(log_path))
        )
        termination = (await loop.run_node(job)).termination
        termination_counts[
            termination.message if termination.kind == "failed" else termination.kind
        ] += 1

    async with connect_provider(base_url, "shared") as provider, create_store(location) as store:
        loop = AgentLoop(provider, store=store)
        print_message("ready")
        input()
        async with anyio.create_task_group() as group:
            for _ in range(run_count):
                group.start_soon(run_job)
    print_message(termination_counts)


if __name__ == "__main__":
    anyio.run(lambda: main(**json.loads(sys.argv[1])))

"""A fork server that starts a worker per request. Each can kill itself at any crash point."""

import gc
import json
import os
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import anyio

from agentloop import AgentLoop, Budget, NodeInput, SharedBudget
from tests.durability.agents import EffectLog, build_call, lead, pay, publish, read, save
from tests.durability.model_server import build_prompt, connect_provider
from tests.durability.processes import print_message
from tests.stores.support import create_store

LEFT_PROMPT = build_prompt("left", [build_call(read, "left read"), build_call(pay, "left pay")])
RIGHT_PROMPT = build_prompt("right", [build_call(publish, "right publish")])
CHILD_CALLS = [("helper", {"task": LEFT_PROMPT}), ("helper", {"task": RIGHT_PROMPT})]
LONG_ARGUMENT = " and so on" * 400  # stubbing keeps arguments, so this forces a summary
PROMPT = build_prompt(
    "all done",
    [build_call(pay, "first pay"), build_call(save, "save"), build_call(pay, "second pay")],
    [build_call(read, "long read", words=5000), build_call(read, "short read", note=LONG_ARGUMENT)],
    CHILD_CALLS,
    [build_call(read, "last long read", words=5000), build_call(read, "very last read")],
)


def inject_crash_points(store, visit_crash_point):
    def wrap_write(name, write):
        async def write_with_crash_points(*arguments, **options):
            await visit_crash_point(f"before {name}")
            result = await write(*arguments, **options)
            await visit_crash_point(f"after {name}")
            return result

        return write_with_crash_points

    for name in ("append", "reserve", "settle", "put_text"):
        setattr(store, name, wrap_write(name, getattr(store, name)))


async def run_job(location, base_url, run_id, log_path, crash_at):
    """Run the job. `crash_at` is a crash point's 1-based position, or `[name, occurrence]`."""
    visited_points = []

    async def visit_crash_point(point_name):
        occurrence = 1 + sum(name == point_name for name, _ in visited_points)
        visited_points.append([point_name, occurrence])
        if crash_at in (len(visited_points), visited_points[-1]):
            print_message({"killed": point_name})
            os.kill(os.getpid(), signal.SIGKILL)

    job = NodeInput(
        lead,
        PROMPT,
        run_id=run_id,
        deps=EffectLog(Path(log_path), visit_crash_point),
        shared_budgets=[SharedBudget(run_id, Budget(usd=1000))],
    )
    async with connect_provider(base_url, run_id) as provider, create_store(location) as store:
        inject_crash_points(store, visit_crash_point)
        loop = AgentLoop(provider, store=store)
        result = await loop.run_node(job)
        while result.pending:
            decisions = [call.approve() for call in result.pending]
            result = await loop.run_node(replace(job, decisions=decisions))
    return {"result": result.to_json(), "crash_points": visited_points}


def fork_worker(request):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        signal.alarm(60)
        print_message(anyio.run(lambda: run_job(**request)))
    except BaseException:
        print_message({"error": traceback.format_exc()})
    os._exit(0)


if __name__ == "__main__":
    # Run the first request in this process, so that forks inherit all imports and caches.
    print_message(anyio.run(lambda: run_job(**json.loads(input()))))
    gc.freeze()
    for line in sys.stdin:
        if (exit_status := fork_worker(json.loads(line))) not in (0, -signal.SIGKILL):
            print_message({"error": f"exit status {exit_status}"})

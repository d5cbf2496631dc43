"""Sample journals. `python -m tests.cli.sample_runs FILE` writes the manual's screenshot."""

import random
import sys
from pathlib import Path

import anyio
from anyio.from_thread import start_blocking_portal
lazy from playwright.sync_api import sync_playwright

from agentloop import AgentLoop, Budget, NodeInput, NodeSpec, ToolError, Usage, tool
from agentloop.cli.report.renderer import render_report
from agentloop.providers import Price
from agentloop.stores import MemoryStore
from agentloop.testing import Fault, Reply, ScriptedProvider, call, virtual_time
from agentloop.testing.fakes.provider import count_input_tokens
from agentloop.tools import delegate
lazy from tests.services import find_program

INJECTION_PAYLOAD = (
    '<script>window.pwned=1</script><img src="http://127.0.0.1:9/x" onerror="window.pwned=1">'
    "</pre></details>[bold red]loud[/] :smile: {{ 7*7 }} \x1b]0;title\x07\x1b[2J\x9b31m\r\u202eend"
)


async def record_journal(provider, spec, prompt, *budgets, run_id="sample"):
    """Return the journal of a run that is resumed once for each budget after the first."""
    loop = AgentLoop(provider, store=MemoryStore())
    for budget in budgets or [None]:
        await loop.run_node(NodeInput(spec, prompt, run_id=run_id, budget=budget))
    return await loop.store.load(run_id)


def create_caching_provider(name, price, build_turn, **info):
    """Return a provider that reports cache reads.

    `build_turn(number, task)` returns the text and calls of a reply, or a `Fault`.
    """
    turn_counts, input_sizes, rng = {}, {}, random.Random(name)

    def build_reply(request):
        if not request.preamble.tools or not request.allow_tools:
            return Reply("The payment service leaks connections when a webhook fails.", delay=1.5)
        task = request.messages[0].text
        turn_counts[task] = turn_counts.get(task, 0) + 1
        if isinstance(turn := build_turn(turn_counts[task], task), Fault):
            return turn
        size, previous_size = count_input_tokens(request), input_sizes.get(task, 0)
        input_sizes[task] = size
        usage = Usage(size, rng.randint(120, 500), previous_size if previous_size < size else 0)
        return Reply(*turn, usage=usage, delay=rng.uniform(0.8, 2.2))

    return ScriptedProvider(build_reply, name=name, price=price, **info)


async def record_incident_run():
    """Record a root agent and two children, with a retry, a compaction and an exhausted limit."""
    rng = random.Random(4)

    @tool(read_only=True)
    async def read_file(path: str) -> str:
        """Read a file."""
        await anyio.sleep(rng.uniform(0.2, 0.6))
        if path.endswith("9.py"):
            raise ToolError(f"{path} does not exist.")
        return f"# {path}\n" + "def charge(order):\n    return pool.get().send(order)\n" * 190

    @tool(read_only=True)
    async def query_logs(query: str) -> str:
        """Search the logs."""
        await anyio.sleep(rng.uniform(1, 3))
        return f"{query}\n" + "the checkout service timed out waiting for a connection\n" * 130

    def build_child_turn(number, task):
        if number == 3 and "errors" in task:
            return Fault("overloaded", "The server is overloaded.", 529)
        if number > 4 + ("errors" in task):
            return "Timeouts begin at 14:02, when the pool is exhausted.", []
        return "", [call("query_logs", {"query": f"{task} page:{number}"})]

    def build_lead_turn(number, task):
        if number == 3:
            tasks = {"logs": "errors since 14:00", "deploys": "releases today"}
            return "I will ask for help.", [call(n, {"task": t}) for n, t in tasks.items()]
        return f"Reading part {number}.", [call("read_file", {"path": f"pay/step{number}.py"})]

    small = create_caching_provider("demo:small", Price(1, 5, cache_read=0.1), build_child_turn)
    large = create_caching_provider("demo:large", Price(3, 15, cache_read=0.3), build_lead_turn)
    children = [NodeSpec(name, tools=[query_logs], model=small) for name in ("logs", "deploys")]
    lead = NodeSpec(
        "lead",
        instructions="Find the cause. Cite files and log lines.",
        tools=[read_file, *map(delegate, children)],
        max_context=26_000,
    )
    prompt = "Why did checkout fail at 14:02?"
    return await record_journal(
        large, lead, prompt, Budget(usd=0.25), Budget(usd=0.5), run_id="outage-17"
    )


async def record_long_run(turn_count):
    @tool(read_only=True)
    async def fetch(page: int) -> str:
        """Fetch a page."""
        await anyio.sleep(0.5)
        if page % 97 == 0:
            raise ToolError(f"Page {page} was not found.")
        return f"page {page} says so. " * 60

    def build_turn(number, task):
        return ("Done.", []) if number == turn_count else ("", [call("fetch", {"page": number})])

    model = create_caching_provider(
        "demo:large", Price(3, 15, cache_read=0.3), build_turn, context_window=100_000
    )
    return await record_journal(
        model, NodeSpec("reader", tools=[fetch]), "Read.", Budget(turns=None)
    )


def run_in_virtual_time(scenario, *arguments):
    backend, options = virtual_time("asyncio")
    with start_blocking_portal(backend, options) as portal:  # Playwright uses this thread's loop
        return portal.call(scenario, *arguments)


if __name__ == "__main__":
    html = render_report(run_in_virtual_time(record_incident_run))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_program("chromium"))
        page = browser.new_page(viewport={"width": 1160, "height": 758})
        page.set_content(html)
        page.screenshot(path=Path(sys.argv[1]))

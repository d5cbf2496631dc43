"""Jobs that run until a limit stops them, and helpers that detect a premature termination."""

from dataclasses import replace
from itertools import count

from agentloop import Budget, NodeSpec, tool
from tests.budgets.billing_server import Reply, compute_budget_amount
from tests.budgets.texts import generate_text


def create_reader_spec(kind="prose", size=2_000, **options):
    @tool(read_only=True)
    async def read(page: int) -> str:
        """Read one page of the archive."""
        return generate_text(kind, size, seed=page)

    return NodeSpec("reader", instructions="Read all of the archive.", tools=[read], **options)


def create_reading_script(reply_text="", disconnect_interval=None):
    """Return a script that requests another page whenever tool calls are allowed."""
    page_numbers = count(1)

    def reply_to(request):
        if request.get("tool_choice") == "none":
            return Reply("What I have read so far is about a harbour.")
        page = next(page_numbers)
        disconnects = bool(disconnect_interval) and page % disconnect_interval == 0
        return Reply(reply_text, [("read", {"page": page})], disconnects)

    return reply_to


def get_usage_amount(usage, key):
    return getattr(usage, {"tokens": "total_tokens", "usd": "cost_usd"}.get(key, key))


async def measure_next_input_tokens(account, loop, job, result):
    """Resume a terminated run for one model call, and return that call's billed input tokens."""
    charge_count, original_script = len(account.charges), account.script
    account.script = lambda request: Reply("Done.")
    budget = Budget(model_calls=result.usage.model_calls + 1)
    await loop.run_node(replace(job, budget=budget, shared_budgets=()))
    account.script = original_script
    assert len(account.charges) == charge_count + 1
    return account.charges.pop().input_tokens


def compute_sufficient_budget(key, input_tokens):
    """Return the remaining amount of `key` at or above which a run must not terminate."""
    return compute_budget_amount(key, input_tokens * 3 // 2, 1_100)

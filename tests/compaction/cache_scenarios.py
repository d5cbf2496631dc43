"""Scenarios under Anthropic's cache rules, shared by the tests and the benchmark."""

from agentloop.providers import Price
from tests.budgets.texts import generate_text
from tests.compaction.scenario import ReaderModel, ReadingScenario, create_page_source

PRICE = Price(input=3, output=15, cache_read=0.30, cache_write=3.75)


async def run_cache_scenario(turns, calls_per_turn, result_tokens):
    """Run the reading scenario in a 200,000-token context window."""
    scenario = ReadingScenario("anthropic", ReaderModel(turns, calls_per_turn), 200_000)
    return await scenario.run(create_page_source(sizes=[4 * result_tokens]))


async def run_cost_scenario(max_context):
    """Run 200 turns with 200-token replies, 2,000-token results and 1,000-token summaries."""
    model = ReaderModel(
        200, reply_text=generate_text("prose", 784), reasoning="", summary_bytes=4_000
    )
    scenario = ReadingScenario("anthropic", model, 1_000_000, price=PRICE)
    return await scenario.run(create_page_source(sizes=[8_000]), max_context=max_context)

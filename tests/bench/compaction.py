"""Measure the cost of long runs: `python -m tests.bench.compaction`.

The strict servers count requests, cache reads and cost. CPU time is measured in this process,
including `connect` and httpx, against a handler that does not parse requests.
"""

import gc
import time
from itertools import count
from statistics import median

import anyio
import httpx

from agentloop import AgentLoop
from tests.compaction.cache_scenarios import run_cache_scenario, run_cost_scenario
from tests.compaction.scenario import (
    ReaderModel,
    ReadingScenario,
    create_page_source,
    create_reading_job,
)
from tests.providers.strict_server import PROTOCOLS
from tests.providers.support import connect_mock, encode_sse

REPEAT_COUNT = 5


def print_summary(label, scenario):
    print(
        f"{label:<38} {len(scenario.compactions):>4} compactions "
        f"{len(scenario.reader.summary_requests):>4} summaries "
        f"{scenario.server.overflow_count} overflows {scenario.extension_ratio:6.1%} extend "
        f"{scenario.cache_read_ratio:6.1%} cached"
    )


async def measure_small_window():
    print("An 8,000-token window")
    for protocol in PROTOCOLS:
        scenario = await ReadingScenario(protocol, ReaderModel(2_000), 8_000).run(
            create_page_source(sizes=[400])
        )
        print_summary(f"{protocol}, 2000 turns of 100", scenario)
    for tokens in (250, 750):
        scenario = await ReadingScenario("anthropic", ReaderModel(500), 8_000).run(
            create_page_source(sizes=[4 * tokens])
        )
        print_summary(f"anthropic, 500 turns of {tokens}", scenario)


async def measure_large_window():
    print("A 200,000-token window")
    for turns, calls_per_turn, tokens in ((300, 1, 2_000), (120, 30, 100), (120, 12, 500)):
        print_summary(
            f"{turns} turns of {calls_per_turn} x {tokens}",
            await run_cache_scenario(turns, calls_per_turn, tokens),
        )


async def measure_cost():
    print("200 turns of 2,000-token results")
    for max_context in (None, 64_000):
        scenario = await run_cost_scenario(max_context)
        print_summary(f"max_context={max_context}", scenario)
        usage = scenario.result.usage
        full_result_counts = [
            sum(len(text) == 8_000 for text in request.results)
            for request in scenario.reader.turn_requests
        ]
        steady_state_counts = full_result_counts[
            full_result_counts.index(max(full_result_counts)) :
        ]
        print(
            f"  ${usage.cost_usd:.2f}, {usage.input_tokens:,} input tokens, "
            f"{min(steady_state_counts)} to {max(steady_state_counts)} full results "
            "per request at steady state"
        )


def create_minimal_handler(turns):
    turn_numbers = count(1)

    def handle_request(request):
        delta = {"content": "Done."}
        if b'"tools":' in request.content and (number := next(turn_numbers)) < turns:
            function = {"name": "read_page", "arguments": f'{{"number": {number}}}'}
            delta = {"tool_calls": [{"index": 0, "id": f"call_{number}", "function": function}]}
        usage = {"prompt_tokens": len(request.content) // 4, "completion_tokens": 10}
        event = {"choices": [{"delta": delta, "finish_reason": "stop"}], "usage": usage}
        return httpx.Response(200, content=encode_sse(event, b"[DONE]"))

    return handle_request


async def measure_microseconds_per_turn(turns, window):
    url = "http://bench.test/v1"
    provider = connect_mock(
        "openai-chat:bench", create_minimal_handler(turns), base_url=url, context_window=window
    )
    job = create_reading_job(create_page_source(sizes=[1_000]), turns)
    gc.collect()
    start_time = time.process_time()
    result = await AgentLoop(provider).run_node(job)
    cpu_seconds = time.process_time() - start_time
    assert (result.unwrap(), len(result.receipts)) == ("Done.", turns - 1)
    return cpu_seconds / turns * 1e6


async def measure_cpu():
    print(f"CPU time per turn with 1 KB results, the median of {REPEAT_COUNT} runs")
    for window in (8_000, 200_000):
        for turns in (200, 500, 1_000, 2_000):
            times = [
                await measure_microseconds_per_turn(turns, window) for _ in range(REPEAT_COUNT)
            ]
            print(f"window {window:>7,} {turns:>5} turns {median(times):6.0f} µs")


async def main():
    for run_benchmark in (measure_cpu, measure_small_window, measure_large_window, measure_cost):
        await run_benchmark()


if __name__ == "__main__":
    anyio.run(main)

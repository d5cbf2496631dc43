"""The JSON of warning and termination events, compared with a golden file."""

import json
from pathlib import Path

from agentloop import (
    AttemptDiscarded,
    Budget,
    BudgetWarning,
    LoopWarning,
    Overspent,
    RepeatCycle,
    RetryStorm,
    SharedBudget,
    Usage,
)
from agentloop.events import RunStopped, encode_entry
from agentloop.testing import Fault, Reply, SeededClock, call, fake_tool
from tests.kernel.budget.support import PRICE
from tests.kernel.support import run_script

STOP_EVENTS_FIXTURE = Path(__file__).parents[3] / "fixtures" / "stop_events.json"


async def test_warning_and_termination_json_matches_fixture():
    def build_replies(*input_token_counts, output_tokens=100):
        return [
            Reply(calls=[call("work", {"q": "x", "a": 1})], usage=Usage(tokens, output_tokens))
            for tokens in input_token_counts
        ]

    server_fault = Fault("server", "Oops.", 500)
    cases = [
        (build_replies(500, 600, 700), {"budget": Budget(tokens=3000), "detectors": ()}),
        (
            build_replies(100, output_tokens=9000),
            {"shared_budgets": [SharedBudget("team", Budget(usd=0.1))], "price": PRICE},
        ),
        (build_replies(100), {"budget": Budget(turns=1)}),
        (build_replies(100, 200, 300), {"detectors": [RepeatCycle(3)]}),
        ([server_fault, server_fault], {"detectors": [RetryStorm(2)]}),
    ]
    event_types = (BudgetWarning, Overspent, LoopWarning, AttemptDiscarded, RunStopped)
    entries, clock = [], SeededClock()
    clock.jitter = lambda: 0
    for script, options in cases:
        harness = await run_script(script, tools=[fake_tool("work")], clock=clock, **options)
        entries += [
            json.loads(encode_entry(event))
            for event in harness.events
            if isinstance(event, event_types)
        ]
    for entry in entries:
        assert entry.pop("at") >= 1_800_000_000
    assert entries == json.loads(STOP_EVENTS_FIXTURE.read_text())

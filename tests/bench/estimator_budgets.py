"""Measure billed usage under random limits, the rate of early stops, and a budget's CPU time.

    python -m tests.bench.estimator_budgets DIR

DIR is described in estimator_corpus.py. Needs sentencepiece, tiktoken and tokenizers.
"""

import random
import sys
import time
from decimal import Decimal
from pathlib import Path
from statistics import median
from typing import NamedTuple

import anyio

from agentloop import AgentLoop, AttemptEnded, Budget, NodeInput, Provider, Tuning, Usage
from agentloop.provider import CallChunk, Finish, ModelInfo, TextChunk, UsageChunk
from tests.bench.estimator_corpus import count_heuristic_tokens, load_tokenizers
from tests.budgets.billing_server import PRICE, Reply, serve_billing
from tests.budgets.jobs import (
    compute_sufficient_budget,
    create_reader_spec,
    create_reading_script,
    get_usage_amount,
    measure_next_input_tokens,
)
from tests.budgets.texts import KINDS, generate_text

MODEL_TOKENIZER_PAIRS = [("SmolLM2", "smollm2"), ("gpt-4o", "o200k"), ("gpt-4o", "heuristic")]
MODEL_TOKENIZER_PAIRS += [("unknown", name) for name in ("gpt2", "smollm2", "o200k", "heuristic")]
RUN_COUNTS = {"Usage reported": 100, "Usage omitted": 40}
TURN_COUNT = 20


class Trial(NamedTuple):
    billed_ratio: float
    """The billed amount divided by the limit."""
    sample_ratio: float
    """The amount spent on sample calls divided by the limit."""
    remaining_ratio: float
    """The remaining budget divided by `compute_sufficient_budget` for the next call."""
    was_truncated: bool


async def run_trial(account, model, kind, rng):
    tokens = round(5_000 * 20 ** rng.random())
    key, limit = rng.choice([("tokens", tokens), ("usd", Decimal(tokens * 4) / 10**6)])
    oversized_reply = Reply(generate_text(kind, 200_000))
    scripts = [
        create_reading_script(),
        create_reading_script(generate_text(kind, 3_000)),
        create_reading_script(generate_text(kind, 500), 3),
    ]
    account.script = rng.choice(
        [*scripts, create_reading_script(), lambda request: oversized_reply]
    )
    spec = create_reader_spec(kind, rng.choice([2_000, 10_000, 30_000, 400_000]))
    prompt = rng.choice(
        ["Begin.", "Begin.", generate_text(kind, round(1_000 * 100 ** rng.random()))]
    )
    job, events = NodeInput(spec, prompt, budget=Budget(**{key: limit}), run_id="job"), []
    async with account.connect(f"openai-chat:{model}") as provider:
        loop = AgentLoop(provider, tuning=Tuning(backoff=0.001), on_event=events.append)
        result = await loop.run_node(job)
        attempts = [event for event in events if isinstance(event, AttemptEnded)]
        sample_amount = sum(
            get_usage_amount(attempt.usage, key)
            for attempt in attempts
            if attempt.purpose == "sample"
        )
        turns = [attempt for attempt in attempts if attempt.purpose == "turn"]
        was_truncated = bool(turns) and turns[-1].finish == "length"
        billed, remaining_ratio = account.get_billed_amount(key), 0
        if result.termination.kind == "budget_exhausted":
            input_tokens = await measure_next_input_tokens(account, loop, job, result)
            remaining = limit - (get_usage_amount(result.usage, key) or 0)
            remaining_ratio = remaining / compute_sufficient_budget(key, input_tokens)
        return Trial(
            float(billed / limit),
            float(sample_amount / limit),
            float(remaining_ratio),
            was_truncated,
        )


async def run_sweep(billing_server, token_counters, title):
    rng, run_count, all_trials = random.Random(0), RUN_COUNTS[title], []
    print(f"{title}: early stops in {run_count} runs (maximum remaining / sufficient), for", *KINDS)
    for model, tokenizer in MODEL_TOKENIZER_PAIRS:
        cells = []
        for kind in KINDS:
            trials = []
            for _ in range(run_count):
                account = billing_server.open_account(token_counters[tokenizer])
                account.reports_usage = title == "Usage reported"
                trials.append(await run_trial(account, model, kind, rng))
            remaining_ratios = [trial.remaining_ratio for trial in trials]
            early_stop_count = sum(ratio >= 1 for ratio in remaining_ratios)
            cells.append(f"{early_stop_count:2} ({max(remaining_ratios):.2f})")
            all_trials += trials
        print(f"{model:8}{tokenizer:8}", *cells)
    early_stops = [trial for trial in all_trials if trial.remaining_ratio >= 1]
    sample_ratios = [trial.sample_ratio for trial in all_trials if trial.sample_ratio]
    print(
        f"{len(all_trials)} runs,",
        f"maximum billed / limit {max(trial.billed_ratio for trial in all_trials)},",
        f"{len(early_stops)} early,",
        f"{sum(trial.was_truncated for trial in early_stops)} of them after a truncated reply;",
        f"{len(sample_ratios)} paid for samples:",
        f"a median of {median(sample_ratios):.1%} of the limit,",
        f"at most {max(sample_ratios):.1%}",
    )


async def run_sweeps(package_directory):
    token_counters = load_tokenizers(package_directory) | {
        "heuristic": lambda sample: round(count_heuristic_tokens(sample))
    }
    with serve_billing() as billing_server:
        for title in RUN_COUNTS:
            await run_sweep(billing_server, token_counters, title)


class InstantProvider(Provider):
    name = "openai:gpt-4o"

    async def describe(self, preamble):
        return ModelInfo(price=lambda tokens: PRICE)

    async def stream(self, request):
        turn = len(request.messages) // 2
        call = CallChunk(f'{{"page": {turn}}}', id=f"call_{turn}", name="read")
        yield call if turn < TURN_COUNT - 1 else TextChunk("Done.")
        yield Finish()
        yield UsageChunk(Usage(200 + 300 * turn, 20))


async def measure_cpu():
    loop, spec = AgentLoop(InstantProvider()), create_reader_spec("base64", 1_000)
    budgets = [Budget(), Budget(tokens=10**7), Budget(usd=100)]
    times = [[] for _ in budgets]
    for _ in range(200):
        for budget, durations in zip(budgets, times, strict=True):
            start_time = time.process_time()
            (await loop.run_node(NodeInput(spec, "Begin.", budget=budget))).unwrap()
            durations.append(time.process_time() - start_time)
    for budget, durations in zip(budgets, times, strict=True):
        print(f"{budget}: {sorted(durations)[100] / TURN_COUNT * 1e6:.0f} µs per turn")


if __name__ == "__main__":
    anyio.run(measure_cpu)
    anyio.run(run_sweeps, Path(sys.argv[1]))

"""Billed usage never exceeds a limit, and no run terminates while its next call is affordable."""

from decimal import Decimal

import anyio
import pytest
from pydantic import Field, create_model

from agentloop import AgentLoop, Budget, DefaultContext, NodeInput, NodeSpec, SharedBudget, Tuning
from agentloop.context import Size
from agentloop.stores import MemoryStore
from tests.budgets.billing_server import Reply
from tests.budgets.jobs import (
    compute_sufficient_budget,
    create_reader_spec,
    create_reading_script,
    get_usage_amount,
    measure_next_input_tokens,
)
from tests.budgets.texts import KINDS, generate_text

LIMITS = [("tokens", 5_000), ("tokens", 20_000), ("tokens", 100_000), ("usd", Decimal("0.08"))]
parametrize_limits = pytest.mark.parametrize(("key", "limit"), LIMITS)
parametrize_text_kinds = pytest.mark.parametrize("kind", KINDS)


class PrematureTerminationError(Exception):
    pass


@pytest.fixture
def anyio_backend(request):
    return getattr(request, "param", "asyncio")  # the arithmetic is the same on trio


@pytest.fixture
def run_until_exhausted(account):
    """A function that runs a job to its limit, then checks billed usage and the remainder."""

    async def run_until_exhausted(
        spec, key, limit, prompt="Begin.", model="openai-chat:SmolLM2", **options
    ):
        job = NodeInput(spec, prompt, budget=Budget(**{key: limit}), run_id="job")
        async with account.connect(model) as provider:
            loop = AgentLoop(provider, tuning=Tuning(backoff=0.001), **options)
            result = await loop.run_node(job)
            charged = get_usage_amount(result.usage, key) or 0
            billed = account.get_billed_amount(key)
            assert billed <= limit
            assert result.termination.kind == "budget_exhausted"
            assert (result.termination.detail.key, result.overspent) == (key, ())
            assert billed <= charged if result.usage.estimated_tokens else billed == charged
            sufficient_amount = compute_sufficient_budget(
                key, await measure_next_input_tokens(account, loop, job, result)
            )
            if limit - charged >= sufficient_amount:
                raise PrematureTerminationError(
                    f"{limit - charged} {key} remained; {sufficient_amount} suffices"
                )
        return result

    return run_until_exhausted


@parametrize_text_kinds
@parametrize_limits
async def test_endless_tool_calls_stay_within_limit(account, run_until_exhausted, kind, key, limit):
    account.script = create_reading_script()
    result = await run_until_exhausted(create_reader_spec(kind), key, limit)
    assert result.receipts
    assert result.usage.estimated_tokens == 0


@parametrize_text_kinds
@pytest.mark.parametrize("tokenizer", ["gpt2", "heuristic"])
@pytest.mark.parametrize("reports_usage", [True, False])
async def test_unknown_model_stays_within_limit(
    request, account, run_until_exhausted, token_counters, kind, tokenizer, reports_usage
):
    if (kind, tokenizer, reports_usage) == ("chinese", "heuristic", False):
        reason = "without usage, indistinguishable from a tokenizer with 3 times the count"
        request.applymarker(
            pytest.mark.xfail(reason=reason, raises=PrematureTerminationError, strict=True)
        )
    account.count_tokens, account.reports_usage = token_counters[tokenizer], reports_usage
    account.script = create_reading_script()
    await run_until_exhausted(
        create_reader_spec(kind), "tokens", 20_000, model="openai-chat:unheard-of"
    )


@parametrize_text_kinds
@pytest.mark.parametrize("tokenizer", ["smollm2", "gpt2", "heuristic"])
@pytest.mark.parametrize("limit", [12_000, 20_000, 35_000, 60_000])
@pytest.mark.parametrize("behavior", ["reads pages", "reaches max_tokens"])
async def test_large_new_input_stays_within_limit_on_any_tokenizer(
    account, run_until_exhausted, token_counters, kind, tokenizer, limit, behavior
):
    oversized_reply = Reply(generate_text(kind, 200_000))
    account.count_tokens = token_counters[tokenizer]
    account.script = (
        create_reading_script() if behavior == "reads pages" else lambda request: oversized_reply
    )
    await run_until_exhausted(
        create_reader_spec(kind, 30_000),
        "tokens",
        limit,
        generate_text(kind, 15_000),
        "openai-chat:new",
    )


async def test_missing_usage_assumes_tokenizer_with_highest_count(billing_server, token_counters):
    """Both servers reply identically, but a call affordable on one exceeds the other's limit."""
    job = NodeInput(
        create_reader_spec(),
        generate_text("chinese", 20_000),
        budget=Budget(tokens=12_000),
        run_id="job",
    )
    requests, next_input_tokens = {}, {}
    for tokenizer in "heuristic", "gpt2":
        account = billing_server.open_account(token_counters[tokenizer])
        account.reports_usage = False
        async with account.connect("openai-chat:unheard-of") as provider:
            loop = AgentLoop(provider)
            result = await loop.run_node(job)
            assert account.get_billed_amount() <= 12_000
            next_input_tokens[tokenizer] = await measure_next_input_tokens(
                account, loop, job, result
            )
            requests[tokenizer] = [charge.request for charge in account.charges]
    assert requests["heuristic"] == requests["gpt2"]
    assert (
        compute_sufficient_budget("tokens", next_input_tokens["heuristic"])
        < 12_000
        < next_input_tokens["gpt2"]
    )


@parametrize_text_kinds
@pytest.mark.parametrize("tokenizer", ["gpt2", "heuristic"])
async def test_missing_usage_uses_custom_strategy_estimate(
    account, run_until_exhausted, token_counters, kind, tokenizer
):
    class TokenizerContext(DefaultContext):
        def estimate(self, message, model):
            texts = [message.text, *(result.text for result in message.results)]
            texts += [f"{call.name} {call.arguments}" for call in message.calls]
            tokens = sum(map(token_counters[tokenizer], texts))
            return Size(tokens, tokens + 40 * len(texts))

    account.count_tokens, account.reports_usage = token_counters[tokenizer], False
    account.script = create_reading_script()
    options = {"model": "openai-chat:unheard-of", "context_strategy": TokenizerContext()}
    await run_until_exhausted(create_reader_spec(kind, 10_000), "tokens", 30_000, **options)


@parametrize_text_kinds
@parametrize_limits
async def test_400_kb_result_stays_within_limit(account, run_until_exhausted, kind, key, limit):
    account.script = create_reading_script()
    result = await run_until_exhausted(create_reader_spec(kind, 400_000), key, limit)
    assert result.receipts[0].status == "ok"


@parametrize_text_kinds
@parametrize_limits
async def test_reply_that_reaches_max_tokens_stays_within_limit(
    account, run_until_exhausted, kind, key, limit
):
    oversized_reply = Reply(generate_text(kind, 400_000))
    account.script = lambda request: oversized_reply
    result = await run_until_exhausted(
        create_reader_spec(), key, limit, prompt=generate_text(kind, 2_000)
    )
    assert result.text
    assert oversized_reply.text.startswith(result.text)
    assert account.get_billed_amount(key) > limit / 4


async def test_large_output_schema_billed_twice_stays_within_limit(account, run_until_exhausted):
    fields = {
        f"part_{n}": (str, Field(description=generate_text("prose", 200, n))) for n in range(40)
    }
    oversized_reply = Reply(generate_text("prose", 100_000))
    account.script = lambda request: oversized_reply
    spec = NodeSpec("typed", output=create_model("Report", **fields))
    await run_until_exhausted(spec, "tokens", 15_000, model="vllm:SmolLM2")
    assert "response_format" in account.charges[0].request


@pytest.mark.parametrize("key", ["input_tokens", "output_tokens"])
async def test_input_only_or_output_only_limit_is_enforced(account, run_until_exhausted, key):
    account.script = create_reading_script(generate_text("prose", 4_000))
    await run_until_exhausted(create_reader_spec(), key, 10_000)


@parametrize_text_kinds
@parametrize_limits
async def test_run_without_reported_usage_stays_within_limit(
    account, run_until_exhausted, kind, key, limit
):
    account.script, account.reports_usage = create_reading_script(generate_text(kind, 500)), False
    result = await run_until_exhausted(create_reader_spec(kind), key, limit)
    assert result.usage.estimated_tokens == result.usage.total_tokens > 0


@parametrize_text_kinds
@parametrize_limits
async def test_retried_incomplete_streams_stay_within_limit(
    account, run_until_exhausted, kind, key, limit
):
    account.script = create_reading_script(generate_text(kind, 500), disconnect_interval=2)
    result = await run_until_exhausted(create_reader_spec(kind, 500), key, limit)
    assert result.usage.model_calls == len(account.charges) > len(result.receipts)
    assert 0 < result.usage.estimated_tokens < result.usage.total_tokens


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"], indirect=True)
@pytest.mark.parametrize(
    "behavior", ["reads pages", "reaches max_tokens", "omits usage", "low token counts"]
)
@parametrize_limits
async def test_fifty_concurrent_runs_stay_within_shared_budget(
    account, token_counters, behavior, key, limit
):
    oversized_reply = Reply(generate_text("digits", 60_000))
    account.script = (
        (lambda request: oversized_reply)
        if behavior == "reaches max_tokens"
        else create_reading_script()
    )
    account.reports_usage, account.latency = behavior != "omits usage", 0.01
    shared_budget = SharedBudget("tenant", Budget(**{key: limit}))
    specs = [create_reader_spec(kind, 500) for kind in KINDS]
    if behavior == "low token counts":
        account.count_tokens = token_counters["heuristic"]
        specs = [create_reader_spec("chinese", 20_000)] * 5
    jobs = [
        NodeInput(specs[n % 5], "Begin.", shared_budgets=[shared_budget], run_id=f"{n}")
        for n in range(50)
    ]
    results = {}

    async def run_job(job):
        results[job.run_id] = await loop.run_node(job)

    async with account.connect() as provider:
        loop = AgentLoop(provider, store=MemoryStore())
        async with anyio.create_task_group() as group:
            for job in jobs:
                group.start_soon(run_job, job)
        charged = sum(get_usage_amount(result.usage, key) or 0 for result in results.values())
        billed = account.get_billed_amount(key)
        assert billed <= limit
        assert billed == charged if account.reports_usage else billed <= charged
        assert {result.termination.detail.scope for result in results.values()} == {"shared:tenant"}
        # Under a lower limit, one reservation of `max_tokens` can take the entire budget.
        assert account.max_concurrency > 1 or limit != 100_000
        account.latency = 0
        min_input_tokens = min(
            [
                await measure_next_input_tokens(account, loop, job, results[job.run_id])
                for job in jobs
            ]
        )
        assert limit - charged < compute_sufficient_budget(key, min_input_tokens)

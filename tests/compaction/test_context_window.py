"""Long runs in a small window, through `connect`, against each protocol's strict server."""

import random
from itertools import pairwise

import pytest

from agentloop import LimitLearned, ModelSettings
from tests.compaction.scenario import (
    INSTRUCTIONS,
    TASK,
    ReaderModel,
    ReadingScenario,
    create_page_source,
)
from tests.providers.strict_server import PROTOCOLS

WINDOW = 8_000
KINDS = ("prose", "code", "digits", "chinese")
SIZES = (100, 500, 2_000, 6_000, 40_000)

parametrize_protocols = pytest.mark.parametrize("protocol", PROTOCOLS)


def get_random_page(number):
    """Return a page whose size and token density are independent of the previous page."""
    rng = random.Random(number)
    return create_page_source([rng.choice(KINDS)], [rng.choice(SIZES)])(number)


def assert_invariants(scenario):
    """Check a finished scenario. The server rejects orphaned calls and invalid reasoning state."""
    result, model, server = scenario.result, scenario.reader, scenario.server
    assert result.termination.kind == "completed", result.termination
    assert server.rejections == []
    assert len(model.turn_requests) == model.turns
    assert all(request.system == INSTRUCTIONS for request in server.requests)
    first_texts = [request.get_texts("user")[0] for request in model.turn_requests]
    assert all(f"{text}\n\n".startswith(f"{TASK}\n\n") for text in first_texts)  # may be merged
    assert all(TASK in request.text for request in model.summary_requests)
    assert [receipt.status for receipt in result.receipts] == ["ok"] * model.call_count
    assert len(result.messages) == 2 * model.turns
    assert result.usage.input_tokens == server.billed_usage.input_tokens
    assert result.usage.output_tokens == server.billed_usage.output_tokens
    assert scenario.compactions
    assert all(compaction.after < compaction.before for compaction in scenario.compactions)


@parametrize_protocols
async def test_run_completes_2000_turns_in_small_window(protocol):
    scenario = await ReadingScenario(protocol, ReaderModel(2_000), WINDOW).run(
        create_page_source(KINDS, (100, 300, 800))
    )
    assert_invariants(scenario)
    assert scenario.server.overflow_count == 0
    assert scenario.extension_ratio >= 0.85
    assert any(compaction.summary for compaction in scenario.compactions)
    prefix_changes = sum(
        not request.extends_previous for request in scenario.reader.turn_requests[1:]
    )
    assert prefix_changes == len(scenario.compactions)


async def test_bound_reasoning_is_resent_until_compaction_changes_its_prefix():
    scenario = ReadingScenario("anthropic", ReaderModel(200), WINDOW, model="claude-opus-4-7")
    await scenario.run(
        create_page_source(sizes=[1_000]), settings=ModelSettings(reasoning_effort="high")
    )
    assert_invariants(scenario)
    for previous, request in pairwise(scenario.reader.turn_requests):
        previous_count, current_count = (
            len(previous.get_texts("thinking")),
            len(request.get_texts("thinking")),
        )
        assert (
            current_count == previous_count + 1
            if request.extends_previous
            else current_count <= previous_count
        )


@parametrize_protocols
@pytest.mark.parametrize("tokenizer", ["gpt2", "smollm2"])
@pytest.mark.parametrize("calls_per_turn", [1, 3])
async def test_no_result_overflows_declared_window(protocol, tokenizer, calls_per_turn, tokenizers):
    scenario = ReadingScenario(
        protocol, ReaderModel(200, calls_per_turn), WINDOW, tokenizers[tokenizer]
    )
    assert_invariants(await scenario.run(get_random_page))
    assert scenario.server.overflow_count == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokenizer", ["gpt2", "smollm2"])
async def test_large_results_do_not_trigger_compaction_on_every_turn(kind, tokenizer, tokenizers):
    scenario = ReadingScenario("anthropic", ReaderModel(40), WINDOW, tokenizers[tokenizer])
    assert_invariants(await scenario.run(create_page_source([kind], [40_000])))
    assert scenario.server.overflow_count == 0
    assert len(scenario.compactions) <= 20


@parametrize_protocols
@pytest.mark.parametrize("declared_window", [None, 12_000, 1_000_000])
@pytest.mark.parametrize(
    "get_page", [create_page_source(), get_random_page], ids=["small", "random"]
)
async def test_misconfigured_window_overflows_at_most_twice(
    protocol, declared_window, get_page, tokenizers
):
    scenario = ReadingScenario(
        protocol, ReaderModel(120), WINDOW, tokenizers["smollm2"], context_window=declared_window
    )
    assert_invariants(await scenario.run(get_page))
    learned_windows = [event.tokens for event in scenario.events if isinstance(event, LimitLearned)]
    assert 1 <= scenario.server.overflow_count <= 2
    assert WINDOW / 2 <= learned_windows[-1] <= WINDOW * 1.25

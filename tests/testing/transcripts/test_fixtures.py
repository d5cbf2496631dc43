"""The transcripts in fixtures/ run through the loop, as a root and as a child."""

from dataclasses import astuple, replace

import pytest

from agentloop import AgentLoop, NodeInput, NodeSpec, TextDelta
from agentloop.testing import ReplayLoop, ScriptedProvider, Transcript, call
from agentloop.tools import delegate
from tests.testing.transcripts.cases import CASES, PROMPT, TRANSCRIPT_DIRECTORY

parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
CASES_BY_NAME = {case.name: case for case in CASES}


async def replay_case(case, **options):
    with ReplayLoop(Transcript.load(case.path), **options) as loop:
        return await loop.run_node(NodeInput(case.create_spec(), PROMPT))


def test_every_transcript_file_has_a_case():
    assert {path.stem for path in TRANSCRIPT_DIRECTORY.iterdir()} == CASES_BY_NAME.keys()


@parametrize_cases
@pytest.mark.parametrize("real_tools", [True, False], ids=["real", "recorded"])
async def test_fixture_produces_expected_result(case, real_tools):
    result = await replay_case(case, real_tools=real_tools)
    assert (result.termination.kind, result.output) == (case.kind, case.output)

    assert [(r.tool, r.arguments, r.status) for r in result.receipts] == [
        expected[:3] for expected in case.receipts
    ]
    for receipt, expected in zip(result.receipts, case.receipts, strict=True):
        assert expected[3] in receipt.result
    assert len({receipt.call_id for receipt in result.receipts}) == len(case.receipts)

    usage = result.usage
    assert (usage.model_calls, usage.tool_calls) == (case.model_calls, case.tool_calls)
    assert usage.total_tokens - usage.estimated_tokens == sum(case.tokens)
    assert bool(usage.estimated_tokens) == case.estimated
    if not case.estimated:
        assert (usage.input_tokens, usage.output_tokens) == case.tokens
        assert usage == Transcript.load(case.path).nodes["1"][-1].usage


async def test_streamed_chunks_and_usage_are_replayed():
    events = []
    result = await replay_case(CASES_BY_NAME["streamed_usage"], on_event=events.append)
    assert [e.text for e in events if isinstance(e, TextDelta)] == ["It ", "is ", "sunny."]
    usage = result.usage
    assert (usage.cache_read_tokens, usage.cache_write_tokens) == (128, 64)
    assert usage.reasoning_tokens == 30


async def test_compaction_shortens_request_and_keeps_messages():
    case = CASES_BY_NAME["compaction"]
    with case.create_provider() as provider:
        result = await AgentLoop(provider).run_node(NodeInput(case.create_spec(), PROMPT))
    last_request_text = "".join(message.text for message in provider.requests[-1].messages)
    assert (
        PROMPT in last_request_text
        and "Oslo and Rome are sunny" in last_request_text
        and "Day 1 in Oslo" not in last_request_text
    )
    assert "Day 1 in Oslo" in result.messages[1].text


def summarize_requests(provider):
    return [
        (astuple(request.preamble), request.messages, request.max_tokens, request.allow_tools)
        for request in provider.requests
    ]


@parametrize_cases
async def test_child_run_matches_root_run(case):
    with case.create_provider() as root_provider:
        job = NodeInput(
            case.create_spec(), PROMPT, run_id="lead/1"
        )  # a limit's scope names the run
        root = await AgentLoop(root_provider).run_node(job)

    script = [call("planner", {"task": PROMPT}), "Done."]
    with case.create_provider() as child_provider, ScriptedProvider(script) as lead_provider:
        lead = NodeSpec("lead", tools=[delegate(case.create_spec(model=child_provider))])
        [child] = (
            await AgentLoop(lead_provider).run_node(NodeInput(lead, "Go", run_id="lead"))
        ).children

    def normalize_receipts(result):
        return [replace(receipt, duration=0) for receipt in result.receipts]

    assert len(root_provider.requests) == len(case.load_answers())
    assert summarize_requests(child_provider) == summarize_requests(root_provider)
    assert normalize_receipts(child) == normalize_receipts(root)
    assert child.usage == root.usage
    assert child.termination == root.termination
    assert root.termination.kind == case.kind
    assert (child.output, child.text, child.messages) == (root.output, root.text, root.messages)

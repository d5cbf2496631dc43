"""A run that differs from its transcript fails with a diff."""

from dataclasses import replace

import pytest

from agentloop import (
    Budget,
    ModelSettings,
    NodeInput,
    NodeSpec,
)
from agentloop.testing import (
    RecordingLoop,
    ReplayLoop,
    ScriptedProvider,
    ScriptError,
    call,
    fake_tool,
)
from agentloop.tools import delegate
from tests.testing.transcripts.cases import weather
from tests.testing.transcripts.replay.support import (
    JOB,
    OSLO_CALL,
    UnreachableProvider,
    create_single_run,
    get_mismatch_message,
)


@pytest.fixture
async def transcript():
    loop = RecordingLoop(ScriptedProvider([OSLO_CALL, "Sunny"]))
    await loop.run_node(JOB)
    return loop.transcript


def replace_spec(**changes):
    return replace(JOB, spec=replace(JOB.spec, **changes))


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (replace(JOB, prompt="Rome?"), "Rome?"),
        (replace(JOB, context="It is May."), "It is May."),
        (replace_spec(instructions="Be wordy."), "Be wordy."),
        (replace_spec(tools=[weather, fake_tool("extra")]), "extra"),
        (replace_spec(tools=[replace(weather, description="Guess.")]), "Guess."),
        (replace_spec(settings=ModelSettings(temperature=0)), "temperature"),
        (replace_spec(model=UnreachableProvider([], name="other:model")), "other:model"),
        (replace(JOB, budget=Budget(turns=1)), "notice"),
    ],
)
async def test_changed_request_fails_with_diff(transcript, job, expected):
    heading, *lines = (await get_mismatch_message(transcript, job)).splitlines()
    assert heading == "Request 1 of node 1 differs from the transcript:"
    assert any(line.startswith("+") and expected in line for line in lines), lines


async def test_changed_result_fails_next_request(transcript):
    job = replace_spec(tools=[replace(weather, function=fake_tool("weather", "Rain").function)])
    result = '{"type": "result", "call": 1, "tool": "weather", "status": "ok", "text": '
    assert (await get_mismatch_message(transcript, job, real_tools=True)).splitlines()[:6] == [
        "Request 2 of node 1 differs from the transcript:",
        "--- transcript",
        "+++ this run",
        "@@ -1,2 +1,2 @@",
        f'-{result}"Sunny in Oslo"}}',
        f'+{result}"Rain"}}',
    ]


@pytest.mark.parametrize("separator", ["\n", " "])
async def test_diff_of_long_text_is_short(record, separator):
    text = separator.join(f"word{number}" for number in range(5000))
    _, transcript = await record(
        ScriptedProvider(["Ok"]), create_single_run(replace(JOB, prompt=text))
    )
    diff = await get_mismatch_message(
        transcript, replace(JOB, prompt=text.replace("word2500", "CHANGED"))
    )
    assert "word2500" in diff and "CHANGED" in diff and len(diff) < 700
    diff = await get_mismatch_message(transcript, replace(JOB, prompt=text.upper()))
    assert len(diff.splitlines()) <= 32 and len(diff) < 2000


async def test_child_mismatch_propagates_and_is_raised_again_by_assert_done(record):
    def create_job(instructions):
        child = NodeSpec("child", instructions=instructions)
        return NodeInput(NodeSpec("lead", tools=[delegate(child)]), "Go")

    script = [call("child", {"task": "Look"}), "Found", "Done"]
    _, transcript = await record(ScriptedProvider(script), create_single_run(create_job("Old")))
    loop = ReplayLoop(transcript)
    with pytest.raises(ScriptError, match="Request 1 of node 1/1 differs"):
        await loop.run_node(create_job("New"))
    with pytest.raises(ScriptError, match="Request 1 of node 1/1 differs"):
        loop.assert_done()


async def test_too_few_or_too_many_requests_fail(transcript):
    with pytest.raises(ScriptError, match="Run 1 of the transcript was never started"):
        ReplayLoop(transcript).assert_done()
    too_few = await get_mismatch_message(transcript, replace(JOB, budget=Budget(model_calls=1)))
    assert too_few.startswith("The termination of node 1 differs") and "budget_exhausted" in too_few
    too_many = await get_mismatch_message(transcript, replace_spec(validator=lambda text: False))
    assert too_many.startswith("Request 3 of node 1 differs") and '-{"type": "stop"' in too_many
    with ReplayLoop(transcript) as loop:
        await loop.run_node(JOB)
        with pytest.raises(ScriptError, match="no further run"):
            await loop.run_node(JOB)

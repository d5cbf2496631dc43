"""Recording, exporting and replaying whole runs."""

import itertools
import random
from dataclasses import replace
from decimal import Decimal

import anyio
import pytest

from agentloop import (
    AgentLoop,
    AttemptEnded,
    AttemptStarted,
    Budget,
    Compacted,
    Media,
    Message,
    MisuseError,
    NodeInput,
    NodeSpec,
    TextDelta,
    ToolContext,
    ToolError,
    Usage,
    tool,
)
from agentloop.messages import Opaque
from agentloop.providers import Price
from agentloop.stores import MemoryStore
from agentloop.testing import (
    Fault,
    RecordingLoop,
    ReplayLoop,
    Reply,
    ScriptedProvider,
    call,
    fake_tool,
    virtual_time,
)
from agentloop.tools import delegate
from tests.testing.transcripts.replay.support import (
    JOB,
    OSLO_CALL,
    UnreachableProvider,
    assert_replay_matches,
    create_single_run,
    get_mismatch_message,
)


async def test_only_tools_in_real_tools_are_executed(record):
    send, look = fake_tool("send", "sent"), fake_tool("look", "seen")
    scenario = create_single_run(NodeInput(NodeSpec("a", tools=[send, look]), "Go"))
    recording = await record(ScriptedProvider([[call("send"), call("look")], "Done"]), scenario)
    for real_tools, calls in [(False, (1, 1)), (["l*"], (1, 2)), (True, (2, 3))]:
        await assert_replay_matches(recording, scenario, real_tools=real_tools)
        assert (len(send.function.calls), len(look.function.calls)) == calls


async def test_all_result_types_are_replayed(record):
    @tool(read_only=True)
    async def draw(context: ToolContext) -> list:
        context.emit("sketch", {"text": ["a\nb"]})
        context.report_evidence("page-1")
        return ["Two\r\nlines", Media.from_bytes(b"png", "image/png")]

    tools = [
        draw,
        fake_tool("silent", None),
        fake_tool("raises", KeyError("gone")),
        fake_tool("uncertain", ToolError("The line dropped.", unknown=True)),
        fake_tool("denied"),
    ]
    reasoning_state = Opaque("scripted:model", {"signature": "abc"}, bound=True)
    first = Reply("So", [call(t.name) for t in tools], reasoning="Hm", state=reasoning_state)
    scenario = create_single_run(NodeInput(NodeSpec("a", tools=tools), "Go"))
    options = {"policy": lambda call: "deny" if call.tool == "denied" else "allow"}
    recording = await record(ScriptedProvider([first, "Done"]), scenario, **options)
    assert [r.status for r in recording[0].receipts] == ["ok", "ok", "error", "unknown", "denied"]
    await assert_replay_matches(recording, scenario, **options)
    assert "in the transcript it was denied" in await get_mismatch_message(
        recording[1], NodeInput(NodeSpec("a", tools=tools), "Go")
    )


async def test_recorded_timeout_replays_without_delay(record):
    tools = [fake_tool("read", delay=500, read_only=True), fake_tool("write", delay=500)]
    job = NodeInput(NodeSpec("a", tools=tools), "Go")
    _, transcript = await record(
        ScriptedProvider([[call("read"), call("write")], "Ok"]), create_single_run(job)
    )
    start_time = anyio.current_time()
    with ReplayLoop(transcript) as loop:
        result = await loop.run_node(job)
    assert [receipt.status for receipt in result.receipts] == ["timeout", "unknown"]
    assert anyio.current_time() - start_time < 0.001


async def test_read_result_of_truncated_result_replays(record):
    text = "".join(f"line {number}\n" for number in range(20_000))
    read_result_call = call(
        "read_result", {"call_id": "big", "offset": text.index("line 9000"), "length": 9}
    )
    scenario = create_single_run(NodeInput(NodeSpec("a", tools=[fake_tool("dump", text)]), "Go"))
    recording = await record(
        ScriptedProvider([call("dump", id="big"), read_result_call, "Done"]), scenario
    )
    assert recording[0].receipts[0].truncated
    assert recording[0].receipts[1].result.startswith("line 9000")
    await assert_replay_matches(recording, scenario)
    await assert_replay_matches(recording, scenario, real_tools=True)


RATE_LIMIT = Fault("rate_limit", "Slow down.", 429, retry_after=200)
SERVER_ERROR = Fault("server", "Oops.", 500)


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([SERVER_ERROR, Reply("Sun", finish=None), RATE_LIMIT, "Sunny"], "completed"),
        ([Reply("Sun", fault=SERVER_ERROR), Reply("Sun", finish="length"), "Sunny"], "completed"),
        ([Reply("Sun", delay=1000), Reply("Sunny", usage=Usage(90, 0))], "completed"),
        ([RATE_LIMIT, RATE_LIMIT], "provider_error"),
        (
            [SERVER_ERROR, SERVER_ERROR, SERVER_ERROR, SERVER_ERROR, OSLO_CALL] * 2
            + [SERVER_ERROR] * 4,
            "retry_storm",
        ),
        (
            [
                *[
                    SERVER_ERROR,
                    SERVER_ERROR,
                    SERVER_ERROR,
                    SERVER_ERROR,
                    Reply(calls=[OSLO_CALL], delay=99),
                ]
                * 3,
                "Ok",
            ],
            "completed",
        ),
        ([Fault("cap_too_large", "Too many.", 400, limit=100), "Sunny"], "completed"),
    ],
    ids=[
        "retries",
        "truncated",
        "stall",
        "retries exhausted",
        "retry storm",
        "no retry storm",
        "output limit",
    ],
)
async def test_failed_attempts_replay_without_delays(record, script, kind):
    with ScriptedProvider(script, price=Price(3, 15)) as provider:
        recording = await record(provider, create_single_run(JOB))
    assert recording[0].termination.kind == kind
    assert await assert_replay_matches(recording, create_single_run(JOB)) < 0.001


async def test_spec_providers_are_never_called(record):
    def create_job(create_provider):
        child = NodeSpec(
            "child", model=create_provider(["Found"], name="s:child", price=Price(1, 1))
        )
        fallback = create_provider(
            [call("child", {"task": "Look"}), "Done"], name="s:spare", price=Price(2, 2)
        )
        lead = NodeSpec("lead", tools=[delegate(child)], fallbacks=[fallback])
        return NodeInput(lead, "Go", budget=Budget(usd=1))

    provider = ScriptedProvider([Fault("auth", "No.", 401)], price=Price(3, 3))
    recording = await record(provider, create_single_run(create_job(ScriptedProvider)))
    assert recording[0].output == "Done" and recording[0].usage.cost_usd > Decimal(0)
    await assert_replay_matches(recording, create_single_run(create_job(UnreachableProvider)))


def create_identical_children(delays):
    """Return a provider and a scenario whose three children differ only in their call index."""

    @tool(read_only=True)
    async def look(context: ToolContext) -> str:
        call_number = int(context.run_id[-1])
        await anyio.sleep(delays[call_number - 1])
        return f"thing {call_number}"

    def generate_reply(request):
        last = request.messages[-1]
        if request.preamble.instructions == "lead":
            return "Done" if last.results else [call("child", {"task": "Look"})] * 3
        return last.results[0].text if last.results else call("look")

    lead = NodeSpec("lead", instructions="lead", tools=[delegate(NodeSpec("child", tools=[look]))])
    return ScriptedProvider(generate_reply), create_single_run(NodeInput(lead, "Go"))


async def test_concurrent_children_replay_in_any_order(record):
    first = await record(*create_identical_children((1, 2, 3)))
    assert [r.result for r in first[0].receipts] == ["thing 1", "thing 2", "thing 3"]
    assert list(first[1].nodes) == ["1", "1/1", "1/2", "1/3"]
    for delays in itertools.permutations((1, 2, 3)):
        provider, scenario = create_identical_children(delays)
        await assert_replay_matches(first, scenario, real_tools=True)
        await assert_replay_matches(first, scenario)
        assert (await record(provider, scenario))[1].dumps() == first[1].dumps()


@pytest.mark.parametrize("anyio_backend", [virtual_time("asyncio")], ids=["asyncio"])
@pytest.mark.parametrize("tokens", [8000, 10_000, 12_000])
async def test_children_sharing_a_budget_finish_in_recorded_order(record, tokens):
    """Skip trio, which shuffles the ready tasks that compete for the remaining budget."""
    delay, numbers = random.Random(tokens).random, itertools.count()

    @tool(read_only=True)
    async def look(n: int) -> str:
        await anyio.sleep(delay())
        return "thing " * 50

    def generate_reply(request):
        if request.preamble.instructions == "lead":
            return "Done" if request.messages[1:] else [call("child", {"task": "Look"})] * 4
        calls = [call("look", {"n": next(numbers)})] if request.allow_tools else []
        return Reply("So far, things.", calls, delay=delay())

    lead = NodeSpec("lead", instructions="lead", tools=[delegate(NodeSpec("child", tools=[look]))])
    scenario = create_single_run(NodeInput(lead, "Go", budget=Budget(tokens=tokens)))
    recording = await record(ScriptedProvider(generate_reply), scenario)
    assert [child.termination.kind for child in recording[0].children] == ["budget_exhausted"] * 4
    assert await assert_replay_matches(recording, scenario) == 0


@pytest.mark.parametrize("counts_tokens", [False, True])
async def test_compaction_and_resume_with_higher_limit_replay(record, counts_tokens):
    turns = itertools.count()

    def generate_reply(request):
        if not request.preamble.tools:
            return "Done: some pages."
        turn = next(turns)
        return Reply("I read on. " * 40, [call("page", {"n": turn})]) if turn < 20 else "The end"

    spec = NodeSpec("reader", tools=[fake_tool("page", "Some words here. " * 200)])
    events = []

    async def run_scenario(loop):
        job = NodeInput(spec, "Read", budget=Budget(tokens=6000), run_id="job")
        assert (await loop.run_node(job)).termination.kind == "budget_exhausted"
        return await loop.run_node(replace(job, budget=Budget(tokens=90_000)))

    provider = ScriptedProvider(generate_reply, context_window=2048, counts_tokens=counts_tokens)
    recording = await record(provider, run_scenario, on_event=events.append)
    assert recording[0].output == "The end"
    assert any(isinstance(event, Compacted) and event.summary for event in events)
    await assert_replay_matches(recording, run_scenario)


async def test_child_approval_pause_and_resume_replay(record):
    tools = [fake_tool("send", approval=True), fake_tool("wipe", approval=True)]
    job = NodeInput(NodeSpec("lead", tools=[delegate(NodeSpec("child", tools=tools))]), "Go")

    async def run_scenario(loop):
        send, wipe = (await loop.run_node(job)).pending
        return await loop.run_node(replace(job, decisions=[send.approve(), wipe.deny("No")]))

    script = [call("child", {"task": "Send"}), [call("send"), call("wipe")], "Sent", "Done"]
    recording = await record(ScriptedProvider(script), run_scenario)
    assert [r.status for r in recording[0].children[0].receipts] == ["ok", "denied"]
    await assert_replay_matches(recording, run_scenario)
    assert "awaiting_approval" in await get_mismatch_message(recording[1], job)


async def test_interrupted_and_resumed_run_replays_in_one_call(record):
    job = replace(JOB, run_id="job")

    async def run_scenario(loop):
        with anyio.move_on_after(15):
            await loop.run_node(job)
        return await loop.run_node(job)

    script = [OSLO_CALL, Reply(["Su", "nny"], delay=10), "Sunny"]
    recorded, transcript = await record(ScriptedProvider(script), run_scenario)
    with ReplayLoop(transcript) as loop:
        assert (await loop.run_node(job)).messages == recorded.messages


async def test_unsent_attempt_is_not_recorded(record):
    job, runs = replace(JOB, run_id="job"), []

    def stop_run(event):
        if isinstance(event, AttemptStarted) and runs:
            runs.pop().stop()

    async def run_scenario(loop):
        async with loop.stream(job) as run:
            runs.append(run)
            assert [e.fault.kind async for e in run if isinstance(e, AttemptEnded) and e.fault]
        return await loop.run_node(job)

    script = [Reply("", [OSLO_CALL], delay=1), "Sunny"]
    _, transcript = await record(ScriptedProvider(script), run_scenario, on_event=stop_run)
    assert "connection" not in transcript.dumps()


async def test_run_started_on_another_loop_cannot_be_recorded():
    job, store = replace(JOB, run_id="job", budget=Budget(turns=1)), MemoryStore()
    await AgentLoop(ScriptedProvider([OSLO_CALL]), store=store).run_node(job)
    with pytest.raises(MisuseError, match="started on another loop"):
        await RecordingLoop(ScriptedProvider([]), store=store).run_node(job)


async def test_steering_and_rejected_image_replay(record):
    image_message = Message.user("Where is this?", Media.from_bytes(b"png", "image/png"))
    job = replace(JOB, history=[image_message, Message.assistant("In Oslo.")])

    runs = []

    def steer_run(event):  # from a sink, since a stream's reader may lag behind the run
        if isinstance(event, AttemptEnded) and event.message.calls:
            runs[-1].steer("In Celsius.")

    async def run_scenario(loop):
        async with loop.stream(job) as run:
            runs.append(run)
            async for _ in run:
                pass
        return run.result

    script = [
        Fault("media_rejected", "No images.", 400),
        Reply("", [OSLO_CALL], delay=1),
        "21 degrees",
    ]
    recording = await record(ScriptedProvider(script), run_scenario, on_event=steer_run)
    assert recording[0].messages[-2].text == "In Celsius."
    await assert_replay_matches(recording, run_scenario, on_event=steer_run)
    assert '-{"type": "steering", "text": "In Celsius."}' in await get_mismatch_message(
        recording[1], job
    )


async def test_recording_that_ends_in_interruption_fails_without_hanging(record):
    job = replace(JOB, budget=Budget(seconds=5))
    _, transcript = await record(
        ScriptedProvider([Reply("Sunny", delay=10)]), create_single_run(job)
    )
    assert '-{"type": "stop", "kind": "budget_exhausted"}' in await get_mismatch_message(
        transcript, job
    )


async def test_stream_replays(record):
    _, transcript = await record(
        ScriptedProvider([OSLO_CALL, Reply(["Sun", "ny"])]), create_single_run(JOB)
    )
    with ReplayLoop(transcript) as loop:
        async with loop.stream(JOB) as run:
            assert [e.text async for e in run if isinstance(e, TextDelta)] == ["Sunny"]


async def test_concurrent_chats_share_one_transcript():
    async def run_scenario(loop, order):
        results = {}

        async def run_chat(name):
            first = await loop.run_node(NodeInput(JOB.spec, name))
            job = NodeInput(JOB.spec, f"{name} again", history=first.messages)
            results[name] = (await loop.run_node(job)).output

        async with anyio.create_task_group() as group:
            for name in order:
                group.start_soon(run_chat, name)
        return results

    recorder = RecordingLoop(ScriptedProvider(lambda request: request.messages[-1].text.upper()))
    assert await run_scenario(recorder, "ab") == {"a": "A AGAIN", "b": "B AGAIN"}
    with ReplayLoop(recorder.transcript) as loop:
        assert await run_scenario(loop, "ba") == {"a": "A AGAIN", "b": "B AGAIN"}


async def test_budget_sample_request_replays(record):
    spec = NodeSpec("a", tools=[fake_tool("read", "0123456789" * 2000)])
    scenario = create_single_run(NodeInput(spec, "Go", budget=Budget(tokens=15_000)))
    recording = await record(ScriptedProvider([call("read"), "Done"]), scenario)
    assert (recording[0].output, recording[0].usage.model_calls) == ("Done", 3)
    await assert_replay_matches(recording, scenario)

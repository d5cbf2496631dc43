"""Invalid use of `ReplayLoop` raises an error that names the cause."""

import pytest

from agentloop import MisuseError, NodeInput, NodeSpec
from agentloop.testing import (
    RecordingLoop,
    ReplayLoop,
    ScriptedProvider,
    ScriptError,
    call,
    fake_tool,
)
from agentloop.tools import delegate

CHILD = NodeSpec("child", tools=[fake_tool("search", read_only=True)])
JOB = NodeInput(NodeSpec("lead", tools=[delegate(CHILD)]), "Go.")


async def record_script(script):
    recorder = RecordingLoop(ScriptedProvider(script))
    await recorder.run_node(JOB)
    return recorder.transcript


def test_transcript_of_wrong_type_is_rejected():
    with pytest.raises(MisuseError, match="must be a Transcript"):
        ReplayLoop("run.json")


async def test_real_tools_glob_must_match_a_tool():
    transcript = await record_script(["Done."])
    with ReplayLoop(transcript, real_tools=["sea*"]) as loop:
        await loop.run_node(JOB)
    with (
        pytest.raises(ScriptError, match="'serach', which matches no tool"),
        ReplayLoop(transcript, real_tools=["serach"]) as loop,
    ):
        await loop.run_node(JOB)


async def test_mismatches_in_several_children_raise_one_error():
    transcript = await record_script(
        [[call("child", {"task": task}) for task in "ab"], "A", "B", "Done."]
    )
    changed_child = NodeSpec("child", instructions="Changed.", tools=CHILD.tools)
    with pytest.raises(ScriptError, match="Changed"):
        await ReplayLoop(transcript).run_node(
            NodeInput(NodeSpec("lead", tools=[delegate(changed_child)]), "Go.")
        )

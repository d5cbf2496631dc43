"""Scenarios and assertions that the replay tests share."""

from dataclasses import replace

import anyio
import pytest

from agentloop import (
    NodeInput,
    NodeSpec,
)
from agentloop.testing import (
    ReplayLoop,
    ScriptedProvider,
    ScriptError,
    call,
)
from tests.testing.transcripts.cases import weather

OSLO_CALL = call("weather", {"city": "Oslo"})
JOB = NodeInput(NodeSpec("forecaster", instructions="Be brief.", tools=[weather]), "Oslo?")


def create_single_run(job):
    return lambda loop: loop.run_node(job)


def summarize_result(result):
    return (
        result.termination.kind,
        result.output,
        result.usage,
        result.messages,
        result.artifacts,
        [replace(receipt, duration=0, traceback=None) for receipt in result.receipts],
        [summarize_result(child) for child in result.children],
    )


async def assert_replay_matches(recording, scenario, **options):
    recorded, transcript = recording
    start_time = anyio.current_time()
    with ReplayLoop(transcript, **options) as loop:
        replayed = await scenario(loop)
    assert summarize_result(replayed) == summarize_result(recorded)
    return anyio.current_time() - start_time


async def get_mismatch_message(transcript, job, **options):
    with pytest.raises(ScriptError) as caught, ReplayLoop(transcript, **options) as loop:
        await loop.run_node(job)
    return str(caught.value)


class UnreachableProvider(ScriptedProvider):
    async def describe(self, preamble):
        raise AssertionError("A replay called Provider.describe.")

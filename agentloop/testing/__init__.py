"""Test agents without a model or a network."""

from agentloop.provider import Fault
from agentloop.testing.fakes.clock import SeededClock, virtual_time
from agentloop.testing.fakes.context import FakeContext
from agentloop.testing.fakes.provider import Reply, ScriptedProvider, call
from agentloop.testing.fakes.tool import fake_tool
from agentloop.testing.transcripts.recording import RecordingLoop
from agentloop.testing.transcripts.replay.loop import ReplayLoop
from agentloop.testing.transcripts.transcript import Transcript, export_transcript
from agentloop.testing.verification import ScriptError

__all__ = [
    "FakeContext",
    "Fault",
    "RecordingLoop",
    "ReplayLoop",
    "Reply",
    "ScriptError",
    "ScriptedProvider",
    "SeededClock",
    "Transcript",
    "call",
    "export_transcript",
    "fake_tool",
    "virtual_time",
]

"""The spec and the expected result for each transcript in fixtures/transcripts.

`python -m tests.testing.transcripts.cases` regenerates a file's other steps from its answers.
"""

from dataclasses import dataclass, field
from pathlib import Path

import anyio
from pydantic import BaseModel

from agentloop import Budget, NodeInput, NodeSpec, RepeatedToolCall, tool
from agentloop.messages import Message
from agentloop.testing import RecordingLoop, Reply, ScriptedProvider, Transcript, virtual_time
from agentloop.testing.transcripts.steps import Answer, Model

TRANSCRIPT_DIRECTORY = Path(__file__).parents[3] / "fixtures" / "transcripts"


@tool(read_only=True)
async def weather(city: str) -> str:
    """Report the weather in a city."""
    return f"Sunny in {city}"


@tool
async def book(city: str, nights: int) -> dict:
    """Book a hotel."""
    if city == "Atlantis":
        raise LookupError("no hotel there")
    return {"city": city, "nights": nights}


@tool(read_only=True)
async def broken_text() -> str:
    """Return text that is not valid Unicode."""
    return "half \udc00 a pair"


class Forecast(BaseModel):
    city: str
    degrees: int


@dataclass
class Case:
    name: str
    kind: str
    output: object
    tokens: tuple[int, int]
    """The total input and output tokens that the file's answers report."""
    model_calls: int
    receipts: list = field(default_factory=list)
    tool_calls: int = 0
    estimated: bool = False
    options: dict = field(default_factory=dict)

    @property
    def path(self):
        return TRANSCRIPT_DIRECTORY / f"{self.name}.json"

    def create_spec(self, **overrides):
        options = {"tools": [weather, book], "wrap_up": False, **self.options, **overrides}
        return NodeSpec("planner", instructions="Plan trips.", **options)

    def load_answers(self):
        return [step for step in Transcript.load(self.path).nodes["1"] if isinstance(step, Answer)]

    def create_provider(self):
        """Return a provider that is scripted with the file's answers, for a plain `AgentLoop`."""
        steps = Transcript.load(self.path).nodes["1"]
        facts = next(step.facts for step in steps if isinstance(step, Model))
        return ScriptedProvider(
            map(_build_reply, self.load_answers()), context_window=facts.context_window
        )


def _build_reply(answer):
    message = Message("assistant", answer.parts)
    text_chunks = [part.text for part in answer.parts if part.type == "text"]
    return Reply(
        text_chunks, message.calls, finish=answer.finish, fault=answer.fault, usage=answer.usage
    )


PROMPT = "What is the weather in Oslo?"
SUNNY = "It is sunny."
OSLO = ("weather", {"city": "Oslo"}, "ok", "Sunny in Oslo")
ROME = ("weather", {"city": "Rome"}, "ok", "Sunny in Rome")
LIMA = ("weather", {"city": "Lima"}, "ok", "Sunny in Lima")
BOOKED = ("book", {"city": "Oslo", "nights": 2}, "ok", '{"city":"Oslo","nights":2}')
FORECAST = Forecast(city="Oslo", degrees=21)
TYPED = {"output": Forecast}

# The last item of a receipt is a substring of its result text.
CASES = [
    Case("plain_text", "completed", SUNNY, (200, 10), 1),
    Case("no_tools", "completed", "I cannot look that up.", (20, 10), 1, options={"tools": []}),
    Case("one_tool", "completed", SUNNY, (450, 30), 2, [OSLO], 1),
    Case("several_tools", "completed", SUNNY, (550, 70), 2, [OSLO, BOOKED, ROME], 3),
    Case("several_rounds", "completed", SUNNY, (1100, 70), 4, [OSLO, ROME, BOOKED], 3),
    Case("streamed_usage", "completed", SUNNY, (200, 40), 1),
    Case("missing_usage", "completed", SUNNY, (0, 0), 2, [OSLO], 1, estimated=True),
    Case("typed_output", "completed", FORECAST, (300, 15), 1, options=TYPED),
    Case("typed_output_corrected", "completed", FORECAST, (650, 30), 2, options=TYPED),
    Case("empty_reply", "completed", SUNNY, (430, 11), 2),
    Case("always_empty", "invalid_output", None, (980, 4), 4),
    Case(
        "turn_limit", "max_turns", None, (450, 40), 2, [OSLO, ROME], 2,
        options={"budget": Budget(turns=2)},
    ),
    Case(
        "turn_limit_wrap_up", "max_turns", None, (450, 30), 2, [OSLO], 1,
        options={"budget": Budget(turns=2), "wrap_up": True},
    ),
    Case(
        "unknown_tool", "completed", SUNNY, (750, 50), 3,
        [("forecast", {"city": "Oslo"}, "invalid", "There is no tool 'forecast'"), OSLO], 1,
    ),
    Case(
        "bad_arguments", "completed", SUNNY, (850, 70), 3,
        [
            ("book", {"city": "Oslo", "nights": "two"}, "invalid", "nights"),
            ("weather", '{"city": "Os', "invalid", "not a valid JSON object"),
            BOOKED,
        ],
        1,
    ),
    Case("duplicate_call_ids", "completed", SUNNY, (850, 70), 3, [OSLO, ROME, LIMA], 3),
    Case(
        "raising_tool", "completed", "Atlantis has no hotel.", (500, 50), 2,
        [("book", {"city": "Atlantis", "nights": 1}, "error", "LookupError: no hotel there"), OSLO],
        2,
    ),
    Case(
        "lone_surrogate", "completed", "Sunny \ufffd", (500, 50), 2,
        [
            ("weather", {"city": "Os\ufffd"}, "ok", "Sunny in Os\ufffd"),
            ("broken_text", {}, "ok", "half \ufffd a pair"),
        ],
        2,
        options={"tools": [weather, broken_text]},
    ),
    # Rejected requests are not charged: the five 503s add neither tokens nor calls.
    Case("failing_provider", "provider_error", None, (200, 20), 1, [OSLO], 1),
    Case("truncated_stream", "completed", SUNNY, (200, 10), 2, estimated=True),
    # 940 of 1,500 are spent, and the next call needs over 500 for its input, plus its reply.
    Case(
        "budget_stop", "budget_exhausted", None, (900, 40), 2, [OSLO, ROME], 2,
        options={"budget": Budget(tokens=1500)},
    ),
    Case("repeat_cycle", "loop_detected", None, (1500, 100), 5, [OSLO] * 5, 5),
    Case(
        "repeated_call", "loop_detected", None, (450, 40), 2, [OSLO] * 2, 2,
        options={"detectors": [RepeatedToolCall(times=2)]},
    ),
    # Four turns and one summary.
    Case(
        "compaction", "completed", SUNNY, (3300, 1240), 5, [OSLO, ROME, LIMA], 3,
        options={"max_context": 1200},
    ),
]  # fmt: skip


async def regenerate_transcript(case, provider, answers):
    loop = RecordingLoop(provider)
    await loop.run_node(NodeInput(case.create_spec(), PROMPT))
    transcript = loop.transcript
    recorded = [step for step in transcript.nodes["1"] if isinstance(step, Answer)]
    for step, source in zip(recorded, answers, strict=True):
        step.parts = source.parts  # the journal normalizes their ids and text
    transcript.save(case.path)


if __name__ == "__main__":
    backend, options = virtual_time("asyncio")
    for case in CASES:
        anyio.run(
            regenerate_transcript,
            case,
            case.create_provider(),
            case.load_answers(),
            backend_options=options,
        )

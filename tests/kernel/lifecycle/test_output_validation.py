"""Output parsing, validators and corrections."""

import json
from datetime import date
from enum import Enum
from math import inf
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from agentloop import Corrected, MisuseError, NodeResult, NodeSpec, fold
from agentloop.testing import Reply, call, fake_tool
from agentloop.tools import delegate
from tests.kernel.support import run_script

REPORT_JSON = '{"cityName": "Oslo", "day": "2027-01-04"}'


class Report(BaseModel):
    city: str = Field(alias="cityName")
    day: date


class Verdict(Enum):
    PASS = "pass"


type Answer = Report | str


async def validate_async(text): ...


@pytest.mark.parametrize(
    "reply",
    [
        REPORT_JSON,
        f"Here it is:\n```json\n{REPORT_JSON}\n```\nEnjoy {{it}}.",
        f"Here it is:\r\n```\r\n{REPORT_JSON}\r\n```",
        f"Here it is:\n{json.dumps(json.loads(REPORT_JSON), indent=2)}\nEnjoy.",
    ],
)
async def test_reply_with_one_json_value_is_accepted_without_a_correction(reply):
    harness = await run_script([reply], output=Report)
    assert harness.result.output == Report(cityName="Oslo", day=date(2027, 1, 4))
    assert "cityName" in harness.requests[0].preamble.instructions
    assert NodeResult.from_json(harness.result.to_json(), Report) == harness.result
    assert NodeResult.from_json(harness.result.to_json()).output == json.loads(REPORT_JSON)
    assert fold(await harness.loop.store.load("r")).output == json.loads(REPORT_JSON)


@pytest.mark.parametrize(
    ("reply", "expected_problem"),
    [
        ('{"cityName": "Oslo"}', "day: Field required"),
        (f"It might be {REPORT_JSON} or not.", "exactly one JSON value"),
        (f"{REPORT_JSON}\nor\n{REPORT_JSON}", "exactly one JSON value"),
        (f"```\n{REPORT_JSON}\n```\nor\n```\n{REPORT_JSON}\n```", "exactly one JSON value"),
        (f"```\n{REPORT_JSON}\n```\nor\n{REPORT_JSON}", "exactly one JSON value"),
        (f"Results:\n[{REPORT_JSON},\n{REPORT_JSON}\n]", "exactly one JSON value"),
        (f"Results:\n[\n{REPORT_JSON}\n]", "exactly one JSON value"),
        (f"```\n{REPORT_JSON}\n```\nCorrection: {REPORT_JSON}.", "exactly one JSON value"),
        ("[" * 70 + "]" * 70, "deeper than 64"),
        ("", "empty"),
        (Reply(" \n", reasoning="Hmm."), "empty"),
    ],
)
async def test_invalid_reply_triggers_a_correction(reply, expected_problem):
    harness = await run_script([reply, REPORT_JSON], output=Report)
    assert harness.result.output.city == "Oslo"
    assert expected_problem in harness.requests[1].messages[-1].text


async def test_output_type_can_be_a_list_or_optional():
    assert (await run_script(["[1, 2]"], output=list[int])).result.output == [1, 2]
    assert (await run_script(["null"], output=int | None)).result.unwrap() is None


async def test_exceeding_the_correction_limit_terminates_with_invalid_output():
    harness = await run_script([""] * 4)
    assert (harness.result.termination.kind, harness.result.output) == ("invalid_output", None)
    assert "empty" in harness.result.termination.detail.problem
    assert len(harness.get_events(Corrected)) == 3


async def test_correction_count_resets_after_a_tool_call():
    script = [step for index in range(3) for step in ("", "", call("work", {"n": index}))]
    assert (
        await run_script([*script, "Done."], tools=[fake_tool("work")])
    ).result.output == "Done."


async def test_validator_rejection_is_sent_as_a_correction():
    def validate_text(text):
        if "rude" in text:
            raise ValueError("be polite")
        return text != "short"

    harness = await run_script(["rude", "short", "Polite."], validator=validate_text)
    assert [correction.problem for correction in harness.get_events(Corrected)] == [
        "be polite",
        "the answer did not pass its check",
    ]
    assert harness.result.output == "Polite."


@pytest.mark.parametrize(
    "validator", [lambda text: 1 / 0, lambda text: validate_async(text), lambda text: "Too short."]
)
async def test_validator_exception_or_unsupported_return_value_fails_the_run(validator):
    result = (await run_script(["Done."], validator=validator)).result
    assert (result.termination.kind, result.termination.detail.stage) == ("failed", "validator")


async def test_validator_assertion_is_sent_as_a_correction():
    def validate_text(text):
        assert text != "rude", "be polite"
        return text

    harness = await run_script(["rude", "Polite."], validator=validate_text)
    assert harness.get_events(Corrected)[0].problem.startswith("be polite")


async def test_output_is_validated_once_and_serialized_as_the_original_json():
    is_valid = [True]

    class Share(BaseModel):
        fraction: Annotated[
            float, AfterValidator(lambda percent: percent / 100 if is_valid[0] else int("x"))
        ]
        secret: SecretStr = Field(validation_alias="key")
        id: UUID = Field(default_factory=uuid4)
        maximum: float = inf

    validated_outputs = []
    harness = await run_script(
        ['{"fraction": 50, "key": "k"}'], output=Share, validator=validated_outputs.append
    )
    restored_output = NodeResult.from_json(harness.result.to_json(), Share).output
    assert harness.result.output is validated_outputs[0]
    assert restored_output.fraction == 0.5
    assert restored_output.secret.get_secret_value() == "k"
    is_valid[0] = False
    with pytest.raises(MisuseError, match="no longer validates"):
        await harness.run()


@pytest.mark.parametrize(
    "reply",
    [
        "Which city?\n",
        '"Oslo" or "Bergen"?',
        "3.10",
        "true",
        "{city} is a placeholder.",
        "[1] See [the map](map.html).",
        "The day: unknown, cityName: too.",
        "The sum is:\n```\n42\n```",
        'Use this configuration:\n```json\n{"debug": true}\n```',
    ],
)
async def test_plain_text_is_the_str_member_of_a_union(reply):
    harness = await run_script([reply], output=Report | str)
    result = harness.result
    assert result.output == json.loads(result.output_json) == reply
    assert NodeResult.from_json(result.to_json(), Report | str).output == reply
    assert NodeResult.from_json(result.to_json()).output == reply
    assert fold(await harness.loop.store.load("r")).output == reply
    assert (await harness.run()).output == reply


@pytest.mark.parametrize(
    ("output", "reply", "expected"),
    [
        (Answer | None, "Which city?", "Which city?"),
        (Annotated[Answer, "An answer."], "Which city?", "Which city?"),
        (Answer, '"Which city?"', "Which city?"),
        (Answer, f"Done:\n{REPORT_JSON}", Report.model_validate_json(REPORT_JSON)),
        (Answer | None, "null", None),
        (str | None, '{"a": 1}', '{"a": 1}'),
        (int | str, "42", 42),
        (list[int] | str, "[1] is a footnote.", "[1] is a footnote."),
        (Report | Literal["unknown"], "unknown\n", "unknown"),
        (Verdict, " pass", Verdict.PASS),
        (date, "2027-01-04\n", date(2027, 1, 4)),
        (Annotated[str, Field(max_length=2)], "NO\n", "NO"),
        (Report, json.dumps(REPORT_JSON), Report.model_validate_json(REPORT_JSON)),
        (dict[str, list[str]] | str, '{"versions": "[3.10]"}', {"versions": ["3.10"]}),
    ],
)
async def test_reply_with_one_meaning_is_accepted_and_restored(output, reply, expected):
    harness = await run_script([reply], output=output)
    assert harness.result.unwrap() == expected
    assert (await harness.fold_stored_journal()).output == expected


@pytest.mark.parametrize(
    ("output", "reply"),
    [
        (Answer, '{"cityName": "Oslo"}'),
        (Answer, '{"town": "Oslo"}'),
        (Answer, REPORT_JSON[:-5]),
        (Answer, f"[{REPORT_JSON}]"),
        (Answer, "{'cityName': 'Oslo'}"),
        (Answer, "```json\n{town: Oslo}\n```"),
        (Answer, 'Here it is:\n```json\n{"city'),
        (Answer, f"It is {REPORT_JSON}, I think."),
        (Answer, "null"),
        (list[int] | str, "[1, 2"),
        (list[int] | str, 'Here:\n```\n["a"]\n```'),
        (dict[str, int] | str, 'Here:\n{"a": "b"}'),
        (Report | Literal["unknown"], "It is unknown."),
        (Annotated[str, Field(max_length=2)], '"Norway"'),
        (Path, "There is no such file."),
    ],
)
async def test_malformed_json_is_corrected_instead_of_becoming_text(output, reply):
    harness = await run_script([reply] * 4, output=output)
    assert harness.result.termination.kind == "invalid_output"
    assert len(harness.get_events(Corrected)) == 3


async def test_plain_text_output_of_a_child_is_restored():
    child = NodeSpec("child", output=Answer)
    script = [call("child", {"task": "Report."}), "Which city?", "Done."]
    harness = await run_script(script, tools=[delegate(child)])
    restored = NodeResult.from_json(harness.result.to_json(), harness.job.spec)
    assert harness.result.children[0].output == restored.children[0].output == "Which city?"
    assert "Which city?" in harness.result.receipts[0].result

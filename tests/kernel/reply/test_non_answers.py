"""Replies that are no answer: reasoning in a think block, and a tool call written as text."""

import pytest
from pydantic import BaseModel

from agentloop import Corrected, ReasoningDelta, TextDelta, Tuning
from agentloop.messages import Reasoning
from agentloop.testing import Reply, call, fake_tool
from tests.kernel.support import get_request_text, run_script

CALL = '{"name": "send", "arguments": {"to": "a"}}'


class Verdict(BaseModel):
    approved: bool


class Step(BaseModel):
    name: str
    arguments: dict


@pytest.mark.parametrize("chunk_length", [1, 2, 3, 5, 100])
@pytest.mark.parametrize(
    ("content", "expected_reasoning", "expected_text"),
    [
        ("<think>a < b</think>\n\nYes.", "a < b", "Yes."),
        ("\n <think></thin</think> <think>!</think>No <think>", "</thin!", "No <think>"),
        ("  <thing>Yes.", "", "  <thing>Yes."),
        ("Use <think>x</think>.", "", "Use <think>x</think>."),
        ("<th", "", "<th"),
    ],
)
async def test_leading_think_block_is_reasoning_in_deltas_and_in_the_reply(
    content, expected_reasoning, expected_text, chunk_length
):
    chunks = [content[i : i + chunk_length] for i in range(0, len(content), chunk_length)]
    harness = await run_script([Reply(chunks)])
    assert harness.result.output == expected_text
    assert "".join(e.text for e in harness.get_events(TextDelta)) == expected_text
    assert "".join(e.text for e in harness.get_events(ReasoningDelta)) == expected_reasoning
    first_part = harness.result.messages[-1].parts[0]
    assert (first_part == Reasoning(expected_reasoning)) == bool(expected_reasoning)


@pytest.mark.parametrize(
    "content",
    [
        '<think>\n{"approved": true}\n</think>',
        '<think>\n{"approved": true}\n</think>\nI cannot approve this.',
        '<think>\n```json\n{"approved": true}\n```\n</thi',
        'A draft:\n{"approved": true}\n</think>\nI cannot approve this.',
    ],
)
async def test_draft_in_a_think_block_is_not_the_output(content):
    harness = await run_script([content, '{"approved": false}'], output=Verdict)
    assert harness.result.output == Verdict(approved=False)
    assert "true" not in get_request_text(harness.requests[1])


@pytest.mark.parametrize(
    "text",
    [
        "End with </think>.",
        "Add this line:\n\n</think>\n\nThen restart.",
        "So:\n```\n</think>\n```",
        "A <think>\n</think>\nB",
    ],
)
async def test_answer_about_think_tags_stays_intact(text):
    assert (await run_script([text])).result.output == text


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"[{CALL}, 1]",
        f"{CALL}\n{CALL}",
        f"```json\n{CALL}\n```",
        f"<tool_call>\n{CALL}\n</tool_call>",
        f"<think>Send it.</think><tool_call>{CALL[:-1]}",
        f"I will send it now.\n<tool_call>{CALL}</tool_call>",
        f'{{"tool_calls": [{{"type": "function", "function": {CALL}}}]}}',
        '<|python_tag|>{"name": "send", "parameters": {}}',
        '[TOOL_CALLS]send[ARGS]{"to": "a"}',
        "<function=send>\n<parameter=to>a</parameter>\n</function>",
        '<function_calls><invoke name="send"></invoke></function_calls>',
        "<\uff5ctool\u2581call\u2581begin\uff5c>send<\uff5ctool\u2581sep\uff5c>{}",
        '<|channel|>commentary to=functions.send<|message|>{"to": "a"}',
        '[send(to="\\d")]',
        "send()",
        'send("a")',
        '```tool_code\nprint(default_api.send(to="a"))\n```',
        '{"name": "functions.send", "arguments": {}}',
        f"{CALL}; {CALL}",
        f"<TOOLCALL>[{CALL}]</TOOLCALL>",
        '<tool_call>{"arguments": {"to": "a"}, "name": "send"}</tool_call>',
        f"```json\n{'\n' * 100_000}{CALL}```",
    ],
    ids=lambda text: text[:40],
)
async def test_call_written_as_text_is_corrected_and_not_executed(text):
    send = fake_tool("send")
    harness = await run_script([text, call("send"), "Done."], tools=[send])
    (correction,) = harness.get_events(Corrected)
    assert "'send' written as text" in correction.problem
    assert (harness.result.output, send.function.calls) == ("Done.", [{}])


@pytest.mark.parametrize(
    "text",
    [
        CALL.replace("send", "other"),
        '{"name": "send", "purpose": "mail"}',
        f"The format is:\n```\n<tool_call>{CALL}</tool_call>\n```",
        f"The call {CALL} worked.",
        '{"example": "<tool_call>send</tool_call>"}',
        "Hermes wraps calls in <tool_call> tags. I can send an example (on request)",
        '{"name": "send", "description": "Send it.", "parameters": {"type": "object"}}',
        "[Sent] by send (twice)",
        "send(to=) failed (twice)",
    ],
)
async def test_answer_that_only_mentions_a_call_completes(text):
    assert (await run_script([text], tools=[fake_tool("send")])).result.output == text


async def test_call_syntax_is_an_answer_if_the_output_type_has_that_form_or_no_tool_is_offered():
    typed = await run_script([f"[{CALL}]"], tools=[fake_tool("send")], output=list[Step])
    assert typed.result.output == [Step(name="send", arguments={"to": "a"})]
    assert (await run_script([CALL])).result.output == CALL


async def test_call_written_as_text_is_not_a_permissive_typed_output():
    class Named(BaseModel):
        name: str

    harness = await run_script([CALL, '{"name": "Al"}'], tools=[fake_tool("send")], output=Named)
    assert harness.result.output == Named(name="Al")


@pytest.mark.parametrize("content", ["<thi", " <think>", "<think></think>\n\n"])
async def test_tags_of_an_incomplete_reply_are_charged(content):
    harness = await run_script([Reply(content, finish=None)], tuning=Tuning(retries=0))
    assert harness.result.usage.output_tokens >= len(content)

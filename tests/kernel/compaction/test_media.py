"""Media that fits reaches the model. Otherwise only the excess is omitted, and named."""

import struct

import pytest

from agentloop import Budget, Compacted, LimitLearned, Media, Message, Stripped, fold
from agentloop.testing import Fault, ScriptedProvider, call, fake_tool
from tests.kernel.support import Harness, run_script

TOO_LARGE = Fault("request_too_large", "The request exceeds 32 MB.", 413, billable=False)


def create_photo(padding=0):
    header = b"\x89PNG" + bytes(12) + struct.pack(">II", 4032, 3024)
    return Media.from_bytes(header + bytes(padding), "image/png")


def create_pdf(page_count):
    return Media.from_bytes(b"%PDF" + b"/Type /Page " * page_count, "application/pdf")


def list_sent_media(request):
    return [media for m in request.messages for result in m.results for media in result.media]


@pytest.mark.parametrize("has_older_step", [False, True])
@pytest.mark.parametrize(
    ("model", "media", "call_count"),
    [
        ("openai:gpt-4o", create_photo(), 40),
        ("openai:gpt-4o-mini", create_photo(), 3),
        ("openai:gpt-4o", create_pdf(45), 1),
        ("anthropic:claude-sonnet-5-6", create_pdf(15), 3),
    ],
)
async def test_media_that_fits_by_the_central_estimate_is_sent(
    model, media, call_count, has_older_step
):
    tools = [fake_tool("read", media, read_only=True), fake_tool("list")]
    script = [*[call("list")] * has_older_step, [call("read")] * call_count, "Done."]
    provider = ScriptedProvider(script, name=model, context_window=128_000)
    harness = await run_script([], model=provider, tools=tools)
    assert list_sent_media(provider.requests[-1]) == [media] * call_count
    assert not any(receipt.truncated for receipt in harness.result.receipts)


async def test_only_the_media_that_does_not_fit_is_omitted_and_named():
    media = [create_pdf(2), create_pdf(50), create_photo()]
    tools = [fake_tool("read", ["Three files.", *media], read_only=True)]
    harness = await run_script([call("read"), "Done."], tools=tools, context_window=16_000)
    (result,) = harness.requests[1].messages[-1].results
    assert result.media == (media[0], media[2])
    assert result.text.startswith("Three files.\n[Attachment 2 (application/pdf) of 3 was left out")
    (receipt,) = harness.result.receipts
    assert (receipt.result, receipt.truncated) == (result.text, True)


async def test_truncating_the_text_keeps_the_media():
    tools = [fake_tool("read", ["word " * 1500, create_photo()], read_only=True)]
    harness = await run_script([[call("read")] * 4, "Done."], tools=tools, context_window=12_000)
    assert all(receipt.truncated for receipt in harness.result.receipts)
    assert len(list_sent_media(harness.requests[1])) == 4


async def test_wrap_up_keeps_the_media_that_the_budget_can_afford():
    media = [create_pdf(1), create_pdf(20)]
    tools = [fake_tool("read", media, read_only=True)]
    script = [call("read"), "My answer."]
    harness = await run_script(script, tools=tools, wrap_up=True, budget=Budget(tokens=30_000))
    assert list_sent_media(harness.requests[-1]) == media[:1]
    assert harness.result.text == "My answer."


async def test_byte_limit_omits_the_oldest_media_first_and_learns_no_window():
    photos = [create_photo(padding) for padding in (3003, 3002, 3001, 3000)]
    tools = [fake_tool("read", *photos, read_only=True)]
    script = [*(call("read", {"n": n}) for n in range(4)), TOO_LARGE, "Done."]
    harness = await run_script(script, tools=tools)
    assert list_sent_media(harness.requests[-1]) == photos[2:]
    assert harness.get_events(LimitLearned) == []


async def test_byte_limit_strips_media_from_the_history():
    history = [Message.user("Look.", create_photo()), Message.assistant("Seen.")]
    harness = await run_script([TOO_LARGE, "Done."], history=history)
    assert [entry.what for entry in harness.get_events(Stripped)] == ["media"]


async def test_byte_limit_on_text_compacts_and_learns_no_window():
    def reply_to(request):
        if len(repr(request.messages)) > 20_000:
            return TOO_LARGE
        return call("read", {"n": len(harness.requests)}) if len(harness.requests) < 20 else "Done."

    harness = Harness(reply_to, tools=[fake_tool("read", "word " * 600, read_only=True)])
    assert (await harness.run()).output == "Done."
    assert {entry.trigger for entry in harness.get_events(Compacted)} == {"reactive"}
    assert harness.get_events(LimitLearned) == []


async def test_task_over_the_byte_limit_reports_that_limit():
    result = (await run_script([TOO_LARGE], prompt=["Compare.", create_photo()])).result
    assert (result.termination.kind, result.termination.detail.kind) == (
        "provider_error",
        "request_too_large",
    )
    assert "32 MB" in result.termination.message


async def test_byte_limit_omits_media_from_results_in_the_history():
    tools = [fake_tool("read", create_photo(), read_only=True)]
    history = (await run_script([call("read"), "Seen."], tools=tools)).result.messages
    harness = await run_script([TOO_LARGE, "Done."], history=history)
    assert [len(list_sent_media(request)) for request in harness.requests] == [1, 0]


async def test_stored_compaction_with_a_length_of_zero_removes_the_media():
    tools = [fake_tool("read", create_photo(), read_only=True)]
    harness = await run_script([call("read"), "Done."], tools=tools)
    entry = Compacted(run_id="r", trigger="budget", before=0, after=0, clipped=(("call_1", 0),))
    (receipt,) = fold([*await harness.loop.store.load("r"), entry]).receipts
    assert receipt.result.endswith("[An image or file was left out here.]")

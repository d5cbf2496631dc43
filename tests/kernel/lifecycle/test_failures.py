"""Store errors and other fatal errors that terminate a run as `failed`."""

from contextlib import suppress
from math import inf

import pytest

from agentloop import NodeSpec, RunStopped, ToolContext, tool
from agentloop.stores import MemoryStore
from agentloop.testing import call, fake_tool
from tests.kernel.support import Harness, get_statuses, run_script


class FailingStore(MemoryStore):
    """A store that raises `OSError` on append number `append_number`, counted from 1.

    With `after_write`, that append stores its entries first. With `is_permanent`, every later
    append also fails.
    """

    def __init__(self, append_number, after_write, is_permanent):
        super().__init__()
        self.appends_until_failure = append_number
        self.after_write = after_write
        self.is_permanent = is_permanent

    async def append(self, *arguments, **options):
        self.appends_until_failure -= 1
        should_fail = self.appends_until_failure == 0 or (
            self.appends_until_failure < 0 and self.is_permanent
        )
        if not should_fail or (self.after_write and self.appends_until_failure == 0):
            await super().append(*arguments, **options)
        if should_fail:
            raise OSError("disk full")


@pytest.mark.parametrize("is_permanent", [False, True])
@pytest.mark.parametrize("after_write", [False, True])
@pytest.mark.parametrize("append_number", range(1, 6))
async def test_append_failure_fails_the_run_and_resume_repeats_no_write(
    append_number, after_write, is_permanent
):
    work, store = fake_tool("work"), FailingStore(append_number, after_write, is_permanent)
    batch = [call("work", {"n": 1}), call("work", {"n": 2})]
    harness = Harness(
        lambda request: batch if len(request.messages) == 1 else "Done.", tools=[work], store=store
    )
    failed_result = await harness.run()
    assert failed_result.termination.kind == "failed"
    assert failed_result.termination.detail.stage == "store"
    assert failed_result.output is None
    assert "disk full" in failed_result.termination.message
    assert get_statuses(failed_result).count("ok") == len(work.function.calls)
    store.appends_until_failure = inf
    assert (await harness.run()).output == "Done."
    assert len(work.function.calls) == len({arguments["n"] for arguments in work.function.calls})


async def test_journal_is_not_written_after_a_load_failure():
    class UnreadableStore(MemoryStore):
        async def load(self, run_id):
            raise OSError("damaged")

    harness = await run_script([], store=UnreadableStore())
    assert (harness.result.termination.kind, await harness.loop.store.runs()) == ("failed", [])


async def test_tool_cannot_continue_the_run_by_suppressing_a_fatal_error():
    work = fake_tool("work")

    @tool(idempotent=True)
    async def suppress_failure(ctx: ToolContext[None]) -> None:
        with suppress(BaseException):
            await ctx.run_child(NodeSpec("child", tools=[work]), "Go.")

    script = [[call("suppress_failure"), call("work")], call("work")]
    harness = await run_script(
        script, tools=[suppress_failure, work], policy=lambda call: 1 / 0 if call.path else "allow"
    )
    assert (harness.result.termination.kind, len(harness.get_events(RunStopped))) == ("failed", 2)
    assert work.function.calls == []

"""Delivering events to sinks and logs."""

from math import inf

import anyio
import pytest
import structlog
from structlog.testing import capture_logs

from agentloop import Budget, RunStopped, TextDelta
from agentloop.testing import Fault, Reply, call, fake_tool
from tests.kernel.support import run_script


@pytest.fixture(autouse=True)
def default_structlog_config():
    structlog.reset_defaults()
    yield
    structlog.reset_defaults()


def run_script_with_secrets():
    secret_arguments = {"text": "SECRET"}
    script = [
        Fault("server", "SECRET", 500),
        call("bad"),
        *[call("work", secret_arguments)] * 3,
        call("ask", secret_arguments),
    ]
    tools = [
        fake_tool("work", "SECRET"),
        fake_tool("bad", OSError("disk")),
        fake_tool("ask", approval=True),
    ]
    return run_script(
        script, prompt="SECRET", instructions="SECRET", tools=tools, budget=Budget(turns=5)
    )


async def test_sink_exception_is_logged_and_does_not_fail_the_run():
    def raise_sync(event):
        raise RuntimeError("sync")

    async def raise_async(event):
        raise RuntimeError("async")

    for sink in (raise_sync, raise_async):
        assert (await run_script(["Done."], on_event=sink)).result.output == "Done."
        with capture_logs() as logs:
            harness = await run_script(["Done."], on_event=sink)
        failures = [record for record in logs if record["event"] == "event_sink_failed"]
        assert (len(failures), harness.result.output) == (len(harness.events), "Done.")


async def test_async_sink_receives_every_event_in_order():
    received_events = []

    async def handle_event(event):
        await anyio.sleep(1 / (len(received_events) + 1))
        received_events.append(event)

    tools = [fake_tool("work", read_only=True)]
    harness = await run_script(
        [[call("work")] * 3, Reply(["a", "b"])], tools=tools, on_event=handle_event
    )
    assert received_events == harness.events


async def test_logging_is_disabled_until_structlog_is_configured(capfd):
    await run_script_with_secrets()
    assert capfd.readouterr() == ("", "")


async def test_logs_include_the_run_id_and_exclude_message_content():
    with capture_logs() as logs:
        await run_script_with_secrets()
    assert {record["run_id"] for record in logs} == {"r"}
    assert {"budget_warning", "loop_warning", "approval_requested"} < {
        record["event"] for record in logs
    }
    assert "SECRET" not in repr(logs)
    (error_record,) = [record for record in logs if record["log_level"] == "error"]
    assert "OSError: disk" in error_record["exception"]
    assert logs[-1]["kind"] == "awaiting_approval"


async def test_logging_error_does_not_fail_the_run():
    def raise_broken_pipe(*arguments):
        raise BrokenPipeError

    structlog.configure(processors=[raise_broken_pipe])
    assert (await run_script(["Done."], on_event=lambda event: 1 / 0)).result.output == "Done."


@pytest.mark.parametrize(
    ("blocking_event_type", "expected_kind"),
    [(TextDelta, "budget_exhausted"), (RunStopped, "completed")],
)
async def test_hanging_sink_does_not_extend_the_deadline(blocking_event_type, expected_kind):
    async def handle_event(event):
        await anyio.sleep(inf if isinstance(event, blocking_event_type | RunStopped) else 0)

    start_time = anyio.current_time()
    result = (await run_script(["Done."], on_event=handle_event, budget=Budget(seconds=1))).result
    assert result.termination.kind == expected_kind
    assert anyio.current_time() - start_time == pytest.approx(1.1)

"""The commands that run a job: `run`, `resume`, `approve` and `deny`."""

from functools import partial
from typing import Any

import click

from agentloop import PendingCall
from agentloop.cli.commands.decorators import add_run_id_argument, wrap_store_command
from agentloop.cli.config.options import JobCommand
from agentloop.cli.storage import StoreLocation
lazy from agentloop.cli.runner.job_runner import resume_job, start_job

_add_calls_argument = click.argument("call_handles", metavar="[CALL]...", nargs=-1)


@click.command("run", cls=JobCommand)
@click.argument("prompt", required=False)
@click.option("--run-id", metavar="ID", help="The run's id. An existing id resumes that run.")
@wrap_store_command
async def start_run(location: StoreLocation, run_id: str | None, **flags: Any) -> int:
    """Run an agent on PROMPT, or on standard input.

    The answer is written to standard output, and all other output to standard error.
    """
    return await start_job(location, run_id, **flags)


@click.command("resume", cls=JobCommand)
@add_run_id_argument
@wrap_store_command
async def resume_run(location: StoreLocation, run_id: str, **flags: Any) -> int:
    """Resume a run. Flags override its stored settings."""
    return await resume_job(location, run_id, None, **flags)


@click.command("approve", cls=JobCommand)
@add_run_id_argument
@_add_calls_argument
@click.option("--remember", is_flag=True, help="Also approve identical calls later in this run.")
@wrap_store_command
async def approve_calls(location: StoreLocation, run_id: str, remember: bool, **flags: Any) -> int:
    """Approve a run's pending calls, or the named ones, and resume it."""
    approve_call = partial(PendingCall.approve, remember=remember)
    return await resume_job(location, run_id, approve_call, **flags)


@click.command("deny", cls=JobCommand)
@add_run_id_argument
@_add_calls_argument
@click.option("--reason", default="", help="The reason that is sent to the model.")
@wrap_store_command
async def deny_calls(location: StoreLocation, run_id: str, reason: str, **flags: Any) -> int:
    """Deny a run's pending calls, or the named ones, and resume it."""
    deny_call = partial(PendingCall.deny, reason=reason)
    return await resume_job(location, run_id, deny_call, **flags)


COMMANDS = start_run, resume_run, approve_calls, deny_calls

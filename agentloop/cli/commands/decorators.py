"""Decorators that the commands share."""

import sys
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

import anyio
import click

from agentloop import MisuseError
from agentloop.cli.formatting.advice import format_error
from agentloop.cli.formatting.text import escape_controls
from agentloop.cli.storage import StoreLocation
from agentloop.store import StoreError

_EXIT_INTERRUPTED = 130

add_run_id_argument = click.argument("run_id", metavar="ID")


def wrap_store_command(handler: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """Add `--store`, run `handler`, and convert its result or exception to an exit status."""

    @click.option(
        "--store",
        metavar="PATH|URL",
        envvar="AGENTLOOP_STORE",
        help="A SQLite file or PostgreSQL URL. Default: $AGENTLOOP_STORE, or your data directory.",
    )
    @wraps(handler)
    def run_handler(store: str | None, **arguments: Any) -> None:
        source = click.get_current_context().get_parameter_source("store")
        is_from_flag = source == click.core.ParameterSource.COMMANDLINE
        location = StoreLocation(store, is_from_flag)
        try:
            exit_status = anyio.run(partial(handler, location, **arguments))
        except KeyboardInterrupt:
            exit_status = _EXIT_INTERRUPTED
        except BrokenPipeError:
            raise  # click exits without a message
        except (MisuseError, StoreError, OSError) as error:
            click.echo(f"Error: {escape_controls(format_error(error))}", err=True)
            exit_status = 2 if isinstance(error, MisuseError) else 1
        sys.exit(exit_status or 0)

    return run_handler

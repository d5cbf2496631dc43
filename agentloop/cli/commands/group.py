"""The command group that is the entry point."""

import io
import sys

import click

from agentloop.cli.commands import jobs, stored_runs


@click.group(
    commands=[*jobs.COMMANDS, *stored_runs.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="agentloop-kernel", message="agentloop %(version)s")
def main() -> None:
    """Run agents within a budget, resume them, and inspect their runs."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding may reject the answer

"""The `agentloop` command. It uses only the journal and the public API."""

from agentloop.cli.commands.group import main

__all__ = ["main"]

"""Parsing of the command's output."""

import re


def extract_suggested_command(invocation, label):
    """Return the arguments of the `agentloop` command printed after `label`."""
    return re.search(rf"{label} +agentloop (.*)", invocation.stderr)[1]

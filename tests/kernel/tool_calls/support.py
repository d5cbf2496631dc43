"""Helpers for the approval and child run tests."""

from agentloop import NodeSpec
from agentloop.testing import ScriptedProvider, call, fake_tool
from tests.kernel.support import Harness


def make_approval_harness(*batches, **options):
    """Return a harness for `batches` and the list of arguments passed to the `publish` tool."""
    tools = [
        fake_tool("publish", approval=True),
        fake_tool("write"),
        fake_tool("read", read_only=True),
        fake_tool("peek", read_only=True, approval=True),
    ]
    return Harness([*batches, "Done."], tools=tools, **options), tools[0].function.calls


def make_publish_call(number=1, id=""):
    return call("publish", {"n": number}, id=id)


def make_delegate_call(name="child", text="Look."):
    return call(name, {"task": text})


def make_child_spec(script, name="child", **options):
    return NodeSpec(name, model=ScriptedProvider(script, name=f"{name}:model"), **options)

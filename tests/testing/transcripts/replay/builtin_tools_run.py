"""The two runs in fixtures/format-1/builtin_tools.json, which release 0.1.0 recorded."""

from pathlib import Path

from agentloop import Budget, NodeInput, NodeSpec
from agentloop.testing import ScriptedProvider, call, fake_tool
from agentloop.tools import delegate, file_tools, shell_tool

TRANSCRIPT_PATH = Path(__file__).parents[4] / "fixtures" / "format-1" / "builtin_tools.json"


def create_provider():
    return ScriptedProvider(
        [
            call("write_file", {"path": "src/a.txt", "content": "one\ntwo\n"}),
            [
                call("read_file", {"path": "src/a.txt"}),
                call("list_files", {"glob": "*.txt"}),
                call("search_files", {"pattern": "two"}),
                call("read_file", {"path": "src"}),
                call("read_file", {"path": "src/a.txt", "line": 0}),
                call("missing_tool"),
            ],
            [
                call("edit_file", {"path": "src/a.txt", "old": "two", "new": "2"}),
                call("shell", {"command": "cat src/a.txt"}, id="cat"),
                call("shell", {"command": "exit 3"}),
                call("read_result", {"call_id": "cat", "length": 3}),
                call("read_result", {"call_id": "absent"}),
                call("publish"),
                call("reviewer", {"task": "Review src/a.txt."}),
            ],
            call("lookup"),  # the child's only turn
            "",
            "Done.",
            "You are welcome.",
        ]
    )


def create_spec(root):
    lookup = fake_tool("lookup", "Found.", read_only=True)
    reviewer = NodeSpec("reviewer", tools=[lookup], budget=Budget(turns=1), wrap_up=False)
    tools = [*file_tools(root, write=True), shell_tool(root, approval=False)]
    return NodeSpec("editor", tools=[*tools, fake_tool("publish"), delegate(reviewer)])


def deny_publish(tool_call):
    return "deny" if tool_call.tool == "publish" else "allow"


def create_first_job(spec):
    return NodeInput(spec, "Edit the file.", budget=Budget(turns=5))


async def run_chat(loop, spec):
    """Return the results of a run and of a second run that has its messages as `history`."""
    first = await loop.run_node(create_first_job(spec))
    return first, await loop.run_node(NodeInput(spec, "Thanks.", history=first.messages))

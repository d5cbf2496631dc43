"""Review a git repository with a lead agent and two sub-agents, read-only and under one budget.

    python docs/examples/repository_review.py [REPOSITORY] [--model anthropic:claude-sonnet-5-6]

Without --model, a scripted provider calls the real tools and returns their results.
"""

import argparse
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
from pydantic import BaseModel

from agentloop import AgentLoop, Budget, Capability, NodeInput, NodeSpec, ToolError, tool
from agentloop.provider import Request
from agentloop.providers import connect
from agentloop.testing import ScriptedProvider, call
from agentloop.tools import delegate, file_tools


class Review(BaseModel):
    recent_work: str
    unfinished_work: str


def build_lead_spec(repository: Path) -> NodeSpec[Review]:
    @tool(read_only=True)
    async def git_log(count: int = 5) -> str:
        """List the latest commits, with the files that each changed."""
        command = ["git", "log", f"--max-count={count}", "--format=%h %s", "--stat"]
        process = await anyio.run_process(command, cwd=repository, check=False)
        if process.returncode:
            raise ToolError(process.stderr.decode(errors="replace"))
        return process.stdout.decode(errors="replace")

    historian = NodeSpec("historian", instructions="Explain a project's history.", tools=[git_log])
    inspector = NodeSpec(
        "inspector", instructions="Inspect code. Cite path:line.", tools=file_tools(repository)
    )
    return NodeSpec(
        "lead",
        instructions="Put your questions to both agents at once, then write the review.",
        tools=[
            delegate(historian, description="Answers questions about the commits."),
            delegate(inspector, description="Reads and searches the files."),
        ],
        output=Review,
    )


def generate_reply(request: Request):
    """Return the requesting agent's scripted reply: first its tool calls, then their results."""
    tool_names = {schema.name for schema in request.preamble.tools}
    tool_results = [result.text for result in request.messages[-1].results]
    if "historian" in tool_names and tool_results:
        review = Review(recent_work=tool_results[0], unfinished_work=tool_results[1])
        return review.model_dump_json()
    if "historian" in tool_names:
        return [
            call("historian", {"task": "What changed lately?"}),
            call("inspector", {"task": "What is marked as unfinished?"}),
        ]
    if tool_results:
        return tool_results[0]
    if "git_log" in tool_names:
        return call("git_log", {"count": 3})
    return call("search_files", {"pattern": r"\b(TODO|FIXME)\b"})


async def main(repository: Path, model: str | None) -> None:
    job = NodeInput(
        build_lead_spec(repository),
        "Review this repository: what changed lately, and what is unfinished?",
        budget=Budget(tokens=200_000, seconds=300),
        capability=Capability(read_only=True),
    )
    async with AsyncExitStack() as stack:
        provider = await stack.enter_async_context(connect(model)) if model else None
        result = await AgentLoop(provider or ScriptedProvider(generate_reply)).run_node(job)

    for child in result.children:
        calls = ", ".join(f"{receipt.tool} {receipt.status}" for receipt in child.receipts)
        print(f"{child.name}: {child.termination.kind} ({calls})")
    print(f"{result.usage.total_tokens:,} tokens in total")
    if result.output is None:
        sys.exit(result.termination.message)
    review = result.output
    report = f"\nRecent work\n{review.recent_work}\n\nLoose ends\n{review.unfinished_work}"
    # The report quotes files and commits, so remove control characters before printing it.
    print("".join(char for char in report if char.isprintable() or char in "\n\t"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("repository", nargs="?", type=Path, default=Path())
    parser.add_argument("--model", help="vendor:model; the key comes from the environment")
    options = parser.parse_args()
    if not (options.repository / ".git").exists():
        parser.error(f"{options.repository} is not the root directory of a git repository")
    anyio.run(main, options.repository, options.model)

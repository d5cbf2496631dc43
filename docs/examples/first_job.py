"""The job that `make run` executes: answer a question from a file that only a tool can read.

Environment variables: MODEL (required, such as `openai:gpt-6.2-sol`), BASE_URL and PROMPT
(optional).
"""

import os
import re
import sys

import anyio

from agentloop import (
    AgentLoop,
    AttemptDiscarded,
    Budget,
    CallStarted,
    MisuseError,
    NodeInput,
    NodeResult,
    NodeSpec,
    TextDelta,
    ToolError,
    tool,
)
from agentloop.providers import connect

FILES_DIRECTORY = anyio.Path(__file__).with_name("files")
DEFAULT_PROMPT = 'Read the file "meeting.txt". Where is the meeting?'


@tool(read_only=True)
async def read_file(filename: str) -> str:
    """Read a file."""
    files = {file.name: file async for file in FILES_DIRECTORY.iterdir()}
    if filename not in files:
        raise ToolError(f"File {filename} does not exist. Available files: {', '.join(files)}.")
    return await files[filename].read_text(encoding="utf-8")


reader = NodeSpec("reader", tools=[read_file], budget=Budget(turns=10, tokens=50_000))


async def run_job(model: str, base_url: str | None, prompt: str) -> NodeResult[str]:
    print_sanitized(f"{model} is asked: {prompt}\n\n")
    async with (
        connect(model, base_url=base_url) as provider,
        AgentLoop(provider).stream(NodeInput(reader, prompt)) as run,
    ):
        async for event in run:
            match event:
                case TextDelta(text=text):
                    print_sanitized(text)
                case CallStarted(tool=name, arguments=arguments):
                    print_sanitized(f"[calling {name} with {arguments}]\n")
                case AttemptDiscarded(reason=reason):
                    print_sanitized(f"[retrying: {reason}]\n")
        return run.result


def print_summary(result: NodeResult[str]) -> None:
    print_sanitized("\n\n")
    for receipt in result.receipts:
        print_sanitized(f"receipt      {receipt.tool} {receipt.arguments}: {receipt.status}\n")
    usage = result.usage
    print_sanitized(f"usage        {usage.input_tokens} tokens in, {usage.output_tokens} out, ")
    print_sanitized(f"{usage.model_calls} model calls\n")
    print_sanitized(f"termination  {result.termination.kind}: {result.termination.message}\n")


def print_sanitized(text: str) -> None:
    """Print `text` without control characters, to prevent terminal escape injection."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text), end="", flush=True)


if __name__ == "__main__":
    if not (model := os.getenv("MODEL")):
        sys.exit("Name the model in the MODEL variable, for example MODEL=openai-chat:NAME.")
    try:
        result = anyio.run(
            run_job, model, os.getenv("BASE_URL") or None, os.getenv("PROMPT") or DEFAULT_PROMPT
        )
    except MisuseError as error:
        sys.exit(str(error))
    print_summary(result)
    sys.exit(result.termination.kind != "completed")

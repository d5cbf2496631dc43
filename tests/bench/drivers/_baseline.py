"""The baseline: a minimal correct loop, with no validation, events, budgets or retries."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from orjson import dumps, loads

from tests.bench.spec import SYSTEM_PROMPT, PromptRunner, Setup, TextCallback

type PostFunction = Callable[[bytes], AsyncIterator[bytes]]
HEADERS = {"Authorization": "Bearer unused", "Content-Type": "application/json"}
PARAMETERS = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "What to look for."},
        "limit": {"type": "integer", "description": "The most hits to return."},
    },
    "required": ["query", "limit"],
}


def build_baseline_runner(setup: Setup, post_request: PostFunction) -> PromptRunner:
    tools = {tool.__name__: tool for tool in setup.tools}
    function_schema = {"description": "Search the index.", "parameters": PARAMETERS}
    request = {
        "model": setup.model,
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [
            {"type": "function", "function": {"name": name, **function_schema}} for name in tools
        ],
        "messages": [{"role": "system", "content": SYSTEM_PROMPT}],
    }
    prefix = dumps(request).removesuffix(b"]}")

    async def run_prompt(prompt: str, on_text: TextCallback) -> str:
        history = [prefix, dumps({"role": "user", "content": prompt})]  # each is encoded once
        while True:
            text_chunks: list[str] = []
            calls: dict[int, tuple[dict[str, Any], list[str]]] = {}
            buffer = b""
            async for data in post_request(b",".join(history) + b"]}"):
                *events, buffer = (buffer + data).split(b"\n\n")
                for event in events:
                    if event == b"data: [DONE]" or not (choices := loads(event[6:])["choices"]):
                        continue
                    delta = choices[0]["delta"]
                    if content := delta.get("content"):
                        text_chunks.append(content)
                        on_text(content)
                    for fragment in delta.get("tool_calls", ()):
                        if "id" in fragment:
                            calls[fragment.pop("index")] = (fragment, [])
                        else:
                            calls[fragment["index"]][1].append(fragment["function"]["arguments"])
            if not calls:
                return "".join(text_chunks)
            tool_calls, coroutines = [], []
            for call, fragments in calls.values():
                call["function"]["arguments"] = arguments = "".join(fragments)
                tool_calls.append(call)
                coroutines.append(tools[call["function"]["name"]](**loads(arguments)))
            results = await asyncio.gather(*coroutines) if coroutines[1:] else [await coroutines[0]]
            history.append(dumps({"role": "assistant", "tool_calls": tool_calls}))
            history += (
                dumps({"role": "tool", "tool_call_id": call["id"], "content": result})
                for call, result in zip(tool_calls, results, strict=True)
            )

    return run_prompt

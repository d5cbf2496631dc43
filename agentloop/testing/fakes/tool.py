"""A fake tool with scripted results."""

from collections.abc import Sequence
from typing import Any

import anyio

from agentloop.nodes.spec import Tool


class _FakeFunction:
    """The function of a `fake_tool`. `calls` lists the arguments of each call."""

    def __init__(self, results: Sequence[object], delay: float) -> None:
        self.calls: list[dict[str, Any]] = []
        self._results, self._delay = results or ["ok"], delay

    async def __call__(self, /, **arguments: Any) -> object:
        result = self._results[min(len(self.calls), len(self._results) - 1)]
        self.calls.append(arguments)
        await anyio.sleep(self._delay)
        if isinstance(result, BaseException):
            raise result
        return result


def fake_tool(name: str, /, *results: object, delay: float = 0.0, **options: Any) -> Tool:
    """Create a tool that takes any arguments and returns `results` in order, repeating the last.

    An exception in `results` is raised. `tool.function.calls` lists the arguments of each call.
    """
    return Tool(
        name, f"A fake {name}.", {"type": "object"}, _FakeFunction(results, delay), **options
    )

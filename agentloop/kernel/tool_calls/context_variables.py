"""Isolation of a tool's context variables, at less cost than a task."""

from collections.abc import Callable, Coroutine, Generator
from contextvars import copy_context
from types import coroutine
from typing import Any

from agentloop.util.cancellation import is_unrequested_cancellation


@coroutine
def await_in_copied_context[T](awaited: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    context = copy_context()
    resume: Callable[[Any], Any] = awaited.send
    value = None
    while True:
        try:
            request = context.run(resume, value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            resume, value = awaited.send, (yield request)
        except BaseException as error:
            is_unrequested_cancellation(error)  # caches the classification before the tool runs
            resume, value = awaited.throw, error

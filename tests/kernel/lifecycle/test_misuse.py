"""Invalid arguments that raise before a run starts."""

from datetime import datetime
from functools import partial
from math import inf, nan

import pytest
from pydantic import Field

from agentloop import (
    AgentLoop,
    Budget,
    Capability,
    Media,
    Message,
    MisuseError,
    ModelSettings,
    NodeInput,
    NodeSpec,
    RepeatCycle,
    RepeatedSearchQuery,
    RetryStorm,
    SharedBudget,
    ToolContext,
    Tuning,
    Workflow,
    tool,
)
from agentloop.testing import ScriptedProvider, fake_tool
from agentloop.values.usage import Price
from tests.kernel.support import Harness

SPEC = NodeSpec("n")
SHARED_BUDGET = SharedBudget("team", Budget(tokens=1))


def take_untyped_parameter(city): ...


def take_variadic_parameter(*cities: str): ...


def take_unresolved_type(city: Nowhere): ...  # noqa: F821


def take_non_json_type(loop: AgentLoop): ...


def take_two_contexts(first: ToolContext, second: ToolContext): ...


def take_duplicate_alias(city: str, town: str = Field(alias="city")): ...


def take_unpacked_tuple(*cities: *tuple[str, str]): ...


async def validate_async(output): ...


def yield_city(city: str):
    yield city


MISUSE_CASES = {
    "Rename the tool 'a'": lambda: NodeSpec("n", tools=[fake_tool("a"), fake_tool("a")]),
    "kernel's own tool": lambda: NodeSpec("n", tools=[fake_tool("read_result")]),
    "Add a type annotation to 'city'": lambda: tool(take_untyped_parameter),
    "Make 'cities' a plain named": lambda: tool(take_variadic_parameter),
    "Nowhere": lambda: tool(take_unresolved_type),
    "types that JSON can hold": lambda: tool(take_non_json_type),
    "Remove 'second'": lambda: tool(take_two_contexts),
    "Rename 'city'": lambda: tool(take_duplicate_alias),
    "'cities' a plain named parameter of": lambda: tool(take_unpacked_tuple),
    "Make 'options' a plain named": lambda: tool(lambda **options: None),
    "Add a type annotation to 'spec'": lambda: tool(lambda spec=SPEC: None),
    "no valid signature.*'town'": lambda: tool(partial(take_untyped_parameter, town="Oslo")),
    "not yield it": lambda: tool(yield_city),
    "bound method": lambda: tool(Harness.get_events),
    "must be a function": lambda: tool("name"),
    "Rename the tool 'a b'": lambda: fake_tool("a b"),
    "timeout of 'a'": lambda: fake_tool("a", timeout=0),
    "decorate a function with @tool": lambda: NodeSpec("n", tools=[take_untyped_parameter]),
    "printable name, not ''": lambda: NodeSpec(""),
    "max_context": lambda: NodeSpec("n", max_context=0),
    "not an async one": lambda: NodeSpec("n", validator=validate_async),
    "output must be str or": lambda: NodeSpec("n", output=AgentLoop),
    "Pass a Provider.*'openai:gpt'": lambda: NodeSpec("n", model="openai:gpt"),
    "Pass a Provider": lambda: AgentLoop("openai:gpt"),
    "store must be a Store": lambda: AgentLoop(ScriptedProvider([]), store="runs.db"),
    "on_event must be": lambda: AgentLoop(ScriptedProvider([]), on_event=[1]),
    "ceiling must be a Budget, not a dict": lambda: AgentLoop(ScriptedProvider([]), ceiling={}),
    "prompt is empty": lambda: NodeInput(SPEC, " \n"),
    "prompt must be": lambda: NodeInput(SPEC, 42),
    "history must be a list of Message": lambda: NodeInput(SPEC, "p", history=[{"role": "user"}]),
    "run_id must be": lambda: NodeInput(SPEC, "p", run_id="a\0"),
    "only once": lambda: NodeInput(SPEC, "p", shared_budgets=[SHARED_BUDGET, SHARED_BUDGET]),
    "turns cannot be shared": lambda: SharedBudget("team", Budget(turns=1)),
    "SharedBudget needs a printable": lambda: SharedBudget("", Budget()),
    "needs a Budget": lambda: SharedBudget("team", 5),
    "takes a mapping": lambda: Budget(calls_per_tool=5),
    r"calls_per_tool:a\*": lambda: Budget(calls_per_tool={"a*": 0}),
    "an integer above 0 or None, not 1.5": lambda: Budget(tokens=1.5),
    r"Capability\(tools=\)": lambda: Capability(tools="shell"),
    r"Capability\(paths=\)": lambda: Capability(paths="/srv"),
    "not a URL": lambda: Capability(hosts=["https://example.com"]),
    "time zone": lambda: Capability(expires=datetime(2027, 1, 1)),
    "max_tokens": lambda: ModelSettings(max_tokens=0),
    "reasoning_effort": lambda: ModelSettings(reasoning_effort="lots"),
    r"Price\(output=\)": lambda: Price(1, -1),
    r"Tuning\(retries=\)": lambda: Tuning(retries=-1),
    r"Tuning\(backoff=\)": lambda: Tuning(backoff=0),
    r"RepeatCycle\(times=\)": lambda: RepeatCycle(1),
    r"RetryStorm\(seconds=\)": lambda: RetryStorm(seconds=0),
    "at most 1": lambda: RepeatedSearchQuery(["search"], overlap=2),
    "image/bmp": lambda: Media("image/bmp", "AAAA"),
    "from_bytes": lambda: Media("image/png", b"raw"),
}


@pytest.mark.parametrize("message", MISUSE_CASES)
def test_misuse_error_describes_the_fix_in_one_line(message):
    with pytest.raises(MisuseError, match=message) as exc_info:
        MISUSE_CASES[message]()
    assert "\n" not in str(exc_info.value)


@pytest.mark.parametrize("value", [0, -1, nan, inf, True, "5"])
@pytest.mark.parametrize(
    "key",
    "tokens input_tokens output_tokens usd seconds turns model_calls tool_calls".split(),  # noqa: SIM905
)
def test_invalid_limit_error_names_the_key(key, value):
    with pytest.raises(MisuseError, match=f"limit {key} "):
        Budget(**{key: value})


def test_misspelled_limit_error_names_the_key():
    with pytest.raises(TypeError, match="tokenz"):
        Budget(tokenz=5)
    assert repr(Budget(tokens=5, usd=None)) == "Budget(tokens=5, usd=None)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared_budgets": [SHARED_BUDGET], "store": None}, "needs a store"),
        ({"workflow": Workflow("w", artifacts={"a": object()})}, "JSON-able"),
        ({"history": [Message("user", "Hi.")]}, r"history\[0\]"),
        ({"history": [Message("system", ())]}, r"history\[0\]"),
        (
            {"budget": Budget(calls_per_tool={"serach": 2}), "tools": [fake_tool("search")]},
            "serach",
        ),
        ({"budget": Budget(usd=1)}, "needs a price for scripted:model"),
        ({"budget": Budget(tokens=9000), "hosted_tools": True}, "hosted tools"),
        (
            {
                "shared_budgets": [SharedBudget("team", Budget(usd=1))],
                "price": Price(1, 1),
                "summary_model": ScriptedProvider([], name="cheap:model"),
            },
            "needs a price for cheap:model",
        ),
    ],
)
async def test_invalid_run_raises_before_any_request_or_store_write(options, message):
    harness = Harness([], **options)
    with pytest.raises(MisuseError, match=message):
        await harness.run()
    with pytest.raises(MisuseError, match=message):
        async with harness.loop.stream(harness.job):
            pytest.fail("the block was entered")
    assert (harness.requests, harness.events, await harness.loop.store.runs()) == ([], [], [])


async def test_run_node_requires_a_node_input():
    with pytest.raises(MisuseError, match="must be a NodeInput"):
        await Harness([]).loop.run_node("Hi.")

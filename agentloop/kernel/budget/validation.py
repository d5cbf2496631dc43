"""Rejection of limits that cannot be enforced, before anything is spent."""

from collections.abc import Iterable, Sequence
from typing import Any

from agentloop.errors import MisuseError
from agentloop.kernel.budget.limits import METERED_KEYS, resolve_limits
from agentloop.kernel.requests.preamble import get_preamble
from agentloop.kernel.runtime.config import LoopDependencies
from agentloop.kernel.runtime.model_info import DescribedModel, describe_model, list_providers
from agentloop.nodes.input import NodeInput
from agentloop.nodes.spec import READ_RESULT, NodeSpec
from agentloop.provider import ModelInfo, Preamble
from agentloop.values.budget import PER_TOOL_PREFIX, Limits
from agentloop.values.capability import UNLIMITED

_EMPTY_PREAMBLE = Preamble()


def check_shared_budgets(dependencies: LoopDependencies, input: NodeInput[Any]) -> None:
    if input.shared_budgets and dependencies.is_store_private:
        raise MisuseError(
            "A SharedBudget needs a store that outlives the loop: pass AgentLoop(store=...), "
            "such as a MemoryStore()."
        )


def check_tool_limits(input: NodeInput[Any]) -> None:
    """Reject a `calls_per_tool` name that matches no tool, because it would limit nothing."""
    budgets = filter(None, (input.spec.budget, input.budget))
    for key in [k for budget in budgets for k in budget.limits if k.startswith(PER_TOOL_PREFIX)]:
        name = key.removeprefix(PER_TOOL_PREFIX)
        if not (set(name) & set("*?[") or name == READ_RESULT or _may_call_tool(input.spec, name)):
            raise MisuseError(f"calls_per_tool names {name!r}, and no tool has that name.")


def _may_call_tool(spec: NodeSpec[Any], name: str) -> bool:
    # A tool that takes a context can run children that no spec declares.
    return any(
        tool.name == name
        or (_may_call_tool(tool.child, name) if tool.child else tool.context_parameter)
        for tool in spec.tools
    )


def list_metered_keys(all_limits: Iterable[Limits]) -> set[str]:
    return {key for limits in all_limits for key in METERED_KEYS if key in limits}


def check_model_limits(model_name: str, info: ModelInfo, metered_keys: set[str]) -> None:
    """Raise if a token or usd limit in `metered_keys` cannot bound the model."""
    if "usd" in metered_keys and info.price is None:
        raise MisuseError(
            f"A usd limit needs a price for {model_name}",
            advice="pass connect(..., price=Price(input=, output=)), or limit tokens instead",
            parameter="price",
        )
    if metered_keys and info.hosted_tools:
        raise MisuseError(
            f"The hosted tools of {model_name} have unbounded cost; remove them, or "
            "the token and usd limits."
        )


async def check_enforceable_limits(
    dependencies: LoopDependencies,
    spec: NodeSpec[Any],
    metered_keys: set[str],
    models: Sequence[DescribedModel],
) -> None:
    """Check `models` and all descendants' models. One that is not described is checked later."""
    if metered_keys and spec.summary_model is not None:
        models = [*models, await describe_model(spec.summary_model, _EMPTY_PREAMBLE)]
    for provider, info in models:
        if info is not None:
            check_model_limits(provider.name, info, metered_keys)
    for child in spec.iter_child_specs():
        limits = resolve_limits((dependencies.defaults, child.budget), dependencies.ceiling).limits
        if child_keys := metered_keys | list_metered_keys([limits]):
            preamble = get_preamble(child, UNLIMITED, 0).preamble
            providers = list_providers(child, dependencies.provider)
            child_models = [await describe_model(provider, preamble) for provider in providers]
            await check_enforceable_limits(dependencies, child, child_keys, child_models)

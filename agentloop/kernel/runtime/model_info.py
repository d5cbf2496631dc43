"""Calls of `Provider.describe`."""

from typing import Any, NamedTuple

import anyio

from agentloop.errors import MisuseError
from agentloop.nodes.spec import NodeSpec
from agentloop.provider import ModelInfo, Preamble, Provider

_DESCRIBE_TIMEOUT = 330.0  # a local server may load its model for the default stall timeout


class DescribedModel(NamedTuple):
    provider: Provider
    info: ModelInfo | None
    """`None` if `describe` failed or timed out. It is then called again before each attempt."""


def list_providers(spec: NodeSpec[Any], default_provider: Provider) -> tuple[Provider, ...]:
    """Return the model of `spec`, then its fallbacks."""
    return (spec.model or default_provider, *spec.fallbacks)


async def fetch_model_info(provider: Provider, preamble: Preamble) -> ModelInfo:
    with anyio.CancelScope(deadline=anyio.current_time() + _DESCRIBE_TIMEOUT):
        return await provider.describe(preamble)
    raise TimeoutError(f"describe did not return within {_DESCRIBE_TIMEOUT:g} seconds")


async def describe_model(provider: Provider, preamble: Preamble) -> DescribedModel:
    try:
        return DescribedModel(provider, await fetch_model_info(provider, preamble))
    except MisuseError:
        raise
    except Exception:
        return DescribedModel(provider, None)

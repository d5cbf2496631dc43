"""Building providers, tools and node specs from a job's settings."""

import re
import shlex
from contextlib import AsyncExitStack
from dataclasses import replace
from os.path import expanduser

from agentloop import (
    DEFAULT_DETECTORS,
    MisuseError,
    ModelSettings,
    NodeSpec,
    Provider,
    RepeatedToolCall,
    Tool,
)
from agentloop.cli.config.schema import AgentConfig, JobConfig, McpServerConfig, ProviderConfig
from agentloop.cli.config.secrets import expand_variables, protect_key_variables, read_variable
from agentloop.providers import Price, connect
from agentloop.tools import delegate, fetch_tool, file_tools, mcp_tools, shell_tool
from agentloop.util.globs import matches_any_glob


async def build_root_agent(job: JobConfig, stack: AsyncExitStack) -> tuple[Provider, NodeSpec[str]]:
    """Return the job's provider and root spec. Their connections close when `stack` exits."""
    stack.enter_context(protect_key_variables(job.list_key_variables()))
    provider = await _connect_provider(job, stack)
    specs: dict[str, NodeSpec[str]] = {}
    tool_names: set[str] = set()

    async def build_agent(name: str, agent: AgentConfig) -> NodeSpec[str]:
        tools = _create_builtin_tools(agent, job.root)
        for server in agent.mcp:
            tools += await _connect_mcp_server(server, stack)
        tools += [delegate(specs[c], description=job.agents[c].description) for c in agent.children]
        tool_names.update(tool.name for tool in tools)
        tools = [_apply_approval_rules(tool, job) for tool in tools]
        return await _build_spec(name, agent, tools, stack)

    for name in job.sort_agent_names():
        specs[name] = await build_agent(name, job.agents[name])
    root_spec = await build_agent(job.name, job)
    _validate_ask_globs(job.ask, tool_names)
    return provider, root_spec


def _validate_ask_globs(globs: list[str], tool_names: set[str]) -> None:
    """Reject a glob that matches no tool: a typo would let a call run without approval."""
    for glob in globs:
        if not any(matches_any_glob(name, [glob]) for name in tool_names):
            available = ", ".join(sorted(tool_names)) or "none"
            raise MisuseError(f"ask: no tool matches {glob!r}. The tools are: {available}.")


async def _build_spec(
    name: str, agent: AgentConfig, tools: list[Tool], stack: AsyncExitStack
) -> NodeSpec[str]:
    repeat_detectors = [RepeatedToolCall(agent.max_repeats)] if agent.max_repeats else []
    overrides_model = agent.model and not isinstance(agent, JobConfig)
    return NodeSpec(
        name,
        instructions=agent.instructions,
        tools=tools,
        model=await _connect_provider(agent, stack) if overrides_model else None,
        fallbacks=[await _connect_provider(fallback, stack) for fallback in agent.fallbacks],
        settings=ModelSettings(
            max_tokens=agent.max_tokens,
            temperature=agent.temperature,
            reasoning_effort=agent.reasoning_effort,
        ),
        budget=agent.budget.build_budget(),
        detectors=[*DEFAULT_DETECTORS, *repeat_detectors],
        max_context=agent.max_context,
        wrap_up=agent.wrap_up,
    )


async def _connect_provider(config: ProviderConfig, stack: AsyncExitStack) -> Provider:
    provider = connect(
        config.model or "",
        base_url=expand_variables(config.base_url) or None,
        api_key=read_variable(config.api_key_env) if config.api_key_env else None,
        context_window=config.context_window,
        price=Price(**config.price.model_dump()) if config.price else None,
    )
    return await stack.enter_async_context(provider)


def _create_builtin_tools(agent: AgentConfig, root: str) -> list[Tool]:
    tools = []
    if {"read", "write"} & set(agent.tools):
        tools += file_tools(root, write="write" in agent.tools)
    if "shell" in agent.tools:
        tools.append(shell_tool(root))
    if "fetch" in agent.tools:
        tools.append(fetch_tool())
    return tools


async def _connect_mcp_server(config: McpServerConfig, stack: AsyncExitStack) -> list[Tool]:
    is_url = re.match("(?i)https?://", config.server)
    tools = mcp_tools(
        expand_variables(config.server) if is_url else _parse_command(config.server),
        prefix=config.prefix,
        read_only=config.read_only,
        approval=True,
        cwd=None if is_url else config.cwd,
        env={name: expand_variables(value) for name, value in config.env.items()},
        headers={name: expand_variables(value) for name, value in config.headers.items()},
    )
    return await stack.enter_async_context(tools)


def _parse_command(command: str) -> list[str]:
    try:
        arguments = shlex.split(command)
    except ValueError as error:
        raise MisuseError(f"The MCP command {command!r} has invalid quotes: {error}.") from None
    # Expand after splitting, so that a value with spaces remains one argument.
    return [expand_variables(expanduser(argument)) for argument in arguments]


def _apply_approval_rules(tool: Tool, job: JobConfig) -> Tool:
    approval = matches_any_glob(tool.name, job.ask) or (
        tool.approval and not matches_any_glob(tool.name, job.allow)
    )
    return replace(tool, approval=approval)

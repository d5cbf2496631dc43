"""The schema that the job file, the flags and a run's stored settings share."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, model_validator

from agentloop import Budget
from agentloop.cli.config.secrets import reject_secret, reject_table_secrets
from agentloop.provider import Effort
from agentloop.util.validation import is_finite_number


def _create_limit_validator(*, integer_only: bool) -> PlainValidator:
    def validate_limit(value: Any) -> Any:
        is_positive = is_finite_number(value) and value > 0
        if value == "none" or (is_positive and not (integer_only and value % 1)):
            return value
        expected = "an integer" if integer_only else "a number"
        raise ValueError(f'must be {expected} above 0, or "none", not {value!r}')

    return PlainValidator(validate_limit)


def _validate_variable_name(name: str) -> str:
    if name and not (name.isidentifier() and name == name.upper()):
        raise ValueError("must be the NAME of an environment variable, not the key itself")
    return name


IntegerLimit = Annotated[Any, _create_limit_validator(integer_only=True)]
NumericLimit = Annotated[Any, _create_limit_validator(integer_only=False)]
TokenCount = Annotated[int, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
NonSecretString = Annotated[str, AfterValidator(reject_secret)]
NonSecretTable = Annotated[dict[str, str], AfterValidator(reject_table_secrets)]


class ConfigTable(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class CommonLimits(ConfigTable):
    """The limits that both a run and a session can have."""

    tokens: IntegerLimit = None
    input_tokens: IntegerLimit = None
    output_tokens: IntegerLimit = None
    usd: NumericLimit = None
    model_calls: IntegerLimit = None
    tool_calls: IntegerLimit = None
    calls_per_tool: dict[str, IntegerLimit] = {}

    def build_budget(self) -> Budget:
        limits = self.model_dump(exclude_defaults=True, exclude={"name"})
        return Budget(**_convert_none_strings(limits))


def _convert_none_strings(value: Any) -> Any:
    """Replace `"none"` with `None`, recursively."""
    if isinstance(value, Mapping):
        return {key: _convert_none_strings(item) for key, item in value.items()}
    return None if value == "none" else value


class BudgetConfig(CommonLimits):
    seconds: NumericLimit = None
    turns: IntegerLimit = None


class SessionConfig(CommonLimits):
    name: str

    @model_validator(mode="after")
    def _require_limit(self) -> Self:
        if not self.build_budget().limits:
            raise ValueError("needs a limit, such as usd or tokens: only its spend is stored")
        return self


class PriceConfig(ConfigTable):
    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


class McpServerConfig(ConfigTable):
    server: NonSecretString
    cwd: str = "."
    prefix: str = ""
    read_only: list[str] | None = None
    env: NonSecretTable = {}
    headers: NonSecretTable = {}


class ProviderConfig(ConfigTable):
    model: str | None = None
    base_url: NonSecretString = ""
    api_key_env: Annotated[str, AfterValidator(_validate_variable_name)] = ""
    context_window: TokenCount | None = None
    price: PriceConfig | None = None

    @model_validator(mode="after")
    def _require_model(self) -> Self:
        provider_keys = self.model_fields_set & ProviderConfig.model_fields.keys()
        if self.model is None and provider_keys:
            raise ValueError(f"has {min(provider_keys)}, so it needs a model too")
        return self


class FallbackConfig(ProviderConfig):
    model: str


class AgentConfig(ProviderConfig):
    description: str | None = None
    instructions: str = ""
    tools: list[Literal["read", "write", "shell", "fetch"]] = []
    mcp: list[McpServerConfig] = []
    children: list[str] = []
    fallbacks: list[FallbackConfig] = []
    budget: BudgetConfig = Field(default_factory=BudgetConfig)
    max_tokens: TokenCount | None = None
    temperature: NonNegativeFloat | None = None
    reasoning_effort: Effort | None = None
    max_context: TokenCount | None = None
    max_repeats: Annotated[int, Field(ge=2)] | None = None
    wrap_up: bool | None = None


class JobConfig(AgentConfig):
    """The root agent, and the settings that apply to all its descendants."""

    model: str
    name: str = "main"
    prompt: str
    root: str
    ask: list[str] = []
    allow: list[str] = []
    session: SessionConfig | None = None
    agents: dict[str, AgentConfig] = {}

    @model_validator(mode="after")
    def _validate_agent_graph(self) -> Self:
        child_lists = {f"agents.{name}.": agent.children for name, agent in self.agents.items()}
        for key_prefix, children in {"": self.children, **child_lists}.items():
            if undefined := [name for name in children if name not in self.agents]:
                raise ValueError(f"{key_prefix}children: there is no [agents.{undefined[0]}]")
        try:
            self.sort_agent_names()
        except CycleError as cycle:
            raise ValueError(f"children form a cycle: {', '.join(cycle.args[1])}") from None
        if unused := self.agents.keys() - set(self.children).union(*child_lists.values()):
            raise ValueError(f"agents.{min(unused)} is never used: add it to a list of children")
        return self

    def list_key_variables(self) -> list[str]:
        """Return the `api_key_env` of every agent and fallback that sets one."""
        agents = [self, *self.agents.values()]
        providers = [provider for agent in agents for provider in (agent, *agent.fallbacks)]
        return [provider.api_key_env for provider in providers if provider.api_key_env]

    def sort_agent_names(self) -> list[str]:
        """Return the keys of `agents` in topological order, each child before its parents."""
        graph = {name: agent.children for name, agent in self.agents.items()}
        return list(TopologicalSorter(graph).static_order())

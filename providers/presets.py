"""The vendors that `connect` supports: their URLs, credentials and protocol deviations."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from agentloop.provider import Effort


@dataclass(frozen=True, slots=True)
class ContextWindowProbe:
    """The endpoint that reports a local server's context window, and the parser of its response."""

    path: str
    parse_window: Callable[[Any, str], Any]
    load_path: str | None = None
    """The endpoint that loads the model, for servers that report only loaded models."""


@dataclass(frozen=True, slots=True)
class Preset:
    protocol: Literal["chat", "responses", "anthropic", "gemini"]
    url: str | Callable[[], str]
    """A URL, or a function that builds it and raises `KeyError` if a variable is unset."""
    domain: str | None
    """The domain suffix of the vendor's hosts, or `None` for a self-hosted server."""
    key_variables: tuple[str, ...] = ()
    url_variable: str | None = None
    key_header: str = "authorization"
    alternate_host_pattern: str | None = None
    """A regular expression for the vendor's hosts outside `domain`."""
    catalog_id: str | None = None
    """The vendor's id in genai-prices."""
    regional_host_pattern: str | None = None
    """A regular expression for hosts that charge more than the catalog's global rates."""
    max_tokens_fields: tuple[str, ...] = ("max_tokens",)
    """The output token limit fields for Chat Completions. An ignored field would break budgets."""
    structured_output: Literal["never", "without_tools", "by_model"] = "never"
    """When the server enforces the output schema. A grammar can prevent tool calls."""
    dialect: Literal["deepseek", "mistral", "openrouter", "together", "vertex"] | None = None
    efforts: tuple[Effort, ...] | None = None
    """The effort levels that the API accepts, if it rejects some for every model."""
    hides_reasoning: bool = False
    """Whether the vendor's new models are expected to reason without streaming it."""
    merges_user_messages: bool = False
    """Whether adjacent user messages are sent as one, because a chat template may reject them."""
    body: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    probe: ContextWindowProbe | None = None
    claude_preset: Preset | None = None
    """Replaces this preset for Claude models."""
    third_party_preset: Preset | None = None
    """Replaces this preset if the base URL is outside `domain`."""


def _build_azure_url() -> str:
    root = os.environ["AZURE_OPENAI_ENDPOINT"].rstrip("/").removesuffix("/openai/v1")
    return f"{root}/openai/v1"


def _create_bedrock_url_builder(path: str) -> Callable[[], str]:
    def build_url() -> str:
        region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
        return f"https://bedrock-mantle.{region or os.environ['AWS_REGION']}.api.aws/{path}"

    return build_url


def _build_vertex_url(project: str | None = None, location: str | None = None) -> str:
    project = project or os.environ["GOOGLE_CLOUD_PROJECT"]
    location = location or os.getenv("GOOGLE_CLOUD_LOCATION") or "global"
    multi_region_hosts = {
        "global": "aiplatform",
        "us": "aiplatform.us.rep",
        "eu": "aiplatform.eu.rep",
    }
    host = multi_region_hosts.get(location, f"{location}-aiplatform")
    return f"https://{host}.googleapis.com/v1/projects/{project}/locations/{location}"


def _build_vertex_claude_url() -> str:
    return _build_vertex_url(os.getenv("ANTHROPIC_VERTEX_PROJECT_ID"), os.getenv("CLOUD_ML_REGION"))


def _parse_llamacpp_window(props: Any, model: str) -> Any:
    return props["default_generation_settings"]["n_ctx"]


def _parse_vllm_window(listing: Any, model: str) -> Any:
    return {entry["id"]: entry for entry in listing["data"]}[model]["max_model_len"]


def _parse_ollama_window(loaded_models: Any, model: str) -> Any:
    tagged_name = model if ":" in model else f"{model}:latest"
    return {entry["name"]: entry for entry in loaded_models["models"]}[tagged_name][
        "context_length"
    ]


def _build_hosted_preset(
    url: str, domain: str, key_variable: str, catalog_id: str, **overrides: Any
) -> Preset:
    return Preset(
        "chat",
        url,
        domain,
        (key_variable,),
        catalog_id=catalog_id,
        merges_user_messages=True,
        **overrides,
    )


def _build_local_preset(port: int, variable_prefix: str, probe: ContextWindowProbe) -> Preset:
    return Preset(
        "chat",
        f"http://localhost:{port}/v1",
        None,
        (f"{variable_prefix}_API_KEY",),
        f"{variable_prefix}_BASE_URL",
        structured_output="without_tools",
        merges_user_messages=True,
        probe=probe,
    )


_OPENAI = Preset(
    "responses",
    "https://api.openai.com/v1",
    "api.openai.com",
    ("OPENAI_API_KEY",),
    "OPENAI_BASE_URL",
    catalog_id="openai",
    regional_host_pattern=r"\.api\.openai\.com$",
    max_tokens_fields=("max_completion_tokens",),
    structured_output="by_model",
    hides_reasoning=True,
)
# An unknown server may ignore either output token limit field, so both are sent.
_COMPATIBLE = replace(
    _OPENAI,
    max_tokens_fields=("max_tokens", "max_completion_tokens"),
    structured_output="never",
    merges_user_messages=True,
)
_AZURE = replace(
    _OPENAI,
    url=_build_azure_url,
    domain="azure.com",
    key_variables=("AZURE_OPENAI_API_KEY",),
    url_variable=None,
    key_header="api-key",
    catalog_id="azure",
)
_ANTHROPIC = Preset(
    "anthropic",
    "https://api.anthropic.com",
    "api.anthropic.com",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "ANTHROPIC_BASE_URL",
    key_header="x-api-key",
    catalog_id="anthropic",
    structured_output="by_model",
    hides_reasoning=True,
)
_BEDROCK = Preset(
    "responses",
    _create_bedrock_url_builder("openai/v1"),
    "api.aws",
    ("AWS_BEARER_TOKEN_BEDROCK",),
    alternate_host_pattern=r"bedrock-runtime(-fips)?\.[a-z]{2}(-[a-z]+)+-\d+\.amazonaws\.com",
    catalog_id="aws",
    hides_reasoning=True,
)
_VERTEX = Preset(
    "gemini",
    _build_vertex_url,
    "googleapis.com",
    catalog_id="google",
    regional_host_pattern=r"-aiplatform\.|\.rep\.",
    structured_output="by_model",
    dialect="vertex",
    hides_reasoning=True,
)

BEARER_TOKEN_VARIABLES = {"ANTHROPIC_AUTH_TOKEN"}

PRESETS = {
    "openai": replace(_OPENAI, third_party_preset=_COMPATIBLE),
    "openai-chat": replace(
        _OPENAI, protocol="chat", third_party_preset=replace(_COMPATIBLE, protocol="chat")
    ),
    "anthropic": replace(
        _ANTHROPIC,
        third_party_preset=replace(
            _ANTHROPIC, structured_output="never", merges_user_messages=True
        ),
    ),
    "gemini": Preset(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta",
        "generativelanguage.googleapis.com",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL",
        key_header="x-goog-api-key",
        catalog_id="google",
        structured_output="by_model",
        hides_reasoning=True,
    ),
    "azure": _AZURE,
    "azure-chat": replace(_AZURE, protocol="chat"),
    "bedrock": replace(
        _BEDROCK,
        claude_preset=replace(
            _BEDROCK,
            protocol="anthropic",
            url=_create_bedrock_url_builder("anthropic"),
            structured_output="by_model",
        ),
    ),
    "vertex": replace(
        _VERTEX,
        key_header="x-goog-api-key",
        claude_preset=replace(_VERTEX, protocol="anthropic", url=_build_vertex_claude_url),
    ),
    "deepseek": _build_hosted_preset(
        "https://api.deepseek.com",
        "api.deepseek.com",
        "DEEPSEEK_API_KEY",
        "deepseek",
        dialect="deepseek",
    ),
    "groq": _build_hosted_preset(
        "https://api.groq.com/openai/v1",
        "api.groq.com",
        "GROQ_API_KEY",
        "groq",
        efforts=("none", "low", "medium", "high"),
        max_tokens_fields=("max_completion_tokens",),
    ),
    "mistral": _build_hosted_preset(
        "https://api.mistral.ai/v1",
        "api.mistral.ai",
        "MISTRAL_API_KEY",
        "mistral",
        dialect="mistral",
        structured_output="without_tools",
    ),
    "openrouter": _build_hosted_preset(
        "https://openrouter.ai/api/v1",
        "openrouter.ai",
        "OPENROUTER_API_KEY",
        "openrouter",
        dialect="openrouter",
        # Context compression can silently drop the middle of a long prompt.
        body={"plugins": [{"id": "context-compression", "enabled": False}]},
    ),
    "together": _build_hosted_preset(
        "https://api.together.xyz/v1",
        "api.together.xyz",
        "TOGETHER_API_KEY",
        "together",
        alternate_host_pattern=r"api\.together\.ai",
        dialect="together",
        efforts=("none", "low", "medium", "high"),
    ),
    "xai": _build_hosted_preset(
        "https://api.x.ai/v1",
        "api.x.ai",
        "XAI_API_KEY",
        "x-ai",
        efforts=("none", "low", "medium", "high", "xhigh"),
        hides_reasoning=True,
        max_tokens_fields=("max_completion_tokens",),
        structured_output="without_tools",
    ),
    "llamacpp": replace(
        _build_local_preset(8080, "LLAMACPP", ContextWindowProbe("/props", _parse_llamacpp_window)),
        # The server closes the connection after each stream, without a `Connection: close` header.
        headers={"connection": "close"},
    ),
    "ollama": _build_local_preset(
        11434, "OLLAMA", ContextWindowProbe("/api/ps", _parse_ollama_window, "/api/generate")
    ),
    "vllm": _build_local_preset(8000, "VLLM", ContextWindowProbe("/v1/models", _parse_vllm_window)),
}

"""`connect`, which builds an adapter from a model name and the environment."""

import os
import re
from collections.abc import Callable, Mapping
from functools import wraps
from importlib.util import find_spec
from traceback import clear_frames
from typing import Any, Literal, Protocol, cast

import httpx

from agentloop.errors import MisuseError
from agentloop.providers.catalog.models import (
    PRESUMED_TRAITS,
    UNLISTED_TRAITS,
    ModelTraits,
    get_model_traits,
)
from agentloop.providers.presets import BEARER_TOKEN_VARIABLES, PRESETS, Preset
from agentloop.providers.protocols.adapter import Adapter
from agentloop.providers.protocols.target import Target
from agentloop.providers.transport.channel import get_client_library
from agentloop.providers.transport.http import ApiKey, HttpClient, is_secret_name
from agentloop.util.validation import check_type, is_finite_number, is_valid_name
from agentloop.values.usage import Price
lazy from agentloop.providers.protocols.anthropic import AnthropicAdapter
lazy from agentloop.providers.protocols.chat import ChatAdapter
lazy from agentloop.providers.protocols.gemini import GeminiAdapter
lazy from agentloop.providers.protocols.responses import ResponsesAdapter

_GOOGLE_API_KEY_PREFIXES = ("AIza", "AQ.")
_GOOGLE_TOKEN_PREFIXES = ("ya29.", "eyJ")


class AsyncHttpClient(Protocol):
    """An `httpx.AsyncClient` or `httpx2.AsyncClient`. httpx2 need not be installed."""

    async def send(self, request: Any, *, stream: bool) -> Any: ...


def _clear_locals_on_error[**P](function: Callable[P, Adapter]) -> Callable[P, Adapter]:
    """Clear frame locals on an exception, so that tracebacks with locals omit the API key."""

    @wraps(function)
    def call_and_clear_locals(*arguments: P.args, **options: P.kwargs) -> Adapter:
        try:
            return function(*arguments, **options)
        except Exception as error:
            del arguments, options
            clear_frames(error.__traceback__)
            raise

    return call_and_clear_locals


@_clear_locals_on_error
def connect(
    model: str,
    *,
    base_url: str | None = None,
    api_key: ApiKey | None = None,
    context_window: int | None = None,
    max_output_tokens: int | None = None,
    price: Price | None = None,
    stall_timeout: float = 300.0,
    headers: Mapping[str, str] | None = None,
    http_client: AsyncHttpClient | None = None,
    transport: Literal["httpx", "aiohttp"] = "httpx",
) -> Adapter:
    """Create the provider for `"vendor:model"`, without sending a request.

    Args:
        model: Such as `"anthropic:claude-sonnet-5-6"` or `"ollama:qwen3:8b"`.
        base_url: Overrides the vendor's URL. Another host never receives a key from the
            environment.
        api_key: A key, or a sync or async function that returns a bearer token for each request.
        context_window: The context window in tokens. Overrides the catalog and the server.
        max_output_tokens: The model's output token limit for one reply.
        price: The model's rates. Overrides the catalog.
        stall_timeout: Seconds without content after which an attempt fails.
        headers: Sent with every request.
        http_client: An `AsyncClient` of httpx or httpx2 that replaces the built-in connection
            pools. The provider does not close it.
        transport: `"aiohttp"` uses less CPU; it requires asyncio and the `aiohttp` extra.
    """
    vendor, name, preset = _parse_model(model)
    _check_limits(context_window, max_output_tokens, stall_timeout)
    _check_transport(transport, http_client)
    client = cast(httpx.AsyncClient | None, http_client)
    check_type("price", price, Price | None)
    check_type("headers", headers, Mapping | None)
    url = _resolve_base_url(vendor, preset, base_url)
    is_vendor_host = _is_vendor_host(preset, url)
    key, key_header = _resolve_credentials(preset, url, api_key, is_default_url=base_url is None)
    if is_vendor_host and key is None and not _has_custom_auth(headers, client):
        raise _build_missing_key_error(vendor, preset, url, base_url)
    if not is_vendor_host:
        preset = preset.third_party_preset or preset
    target = Target(
        name=f"{vendor}:{name}",
        model=name,
        host=url.host,
        preset=preset,
        traits=_resolve_traits(name, preset, is_vendor_host),
        is_vendor_host=is_vendor_host,
        is_regional_host=bool(
            preset.regional_host_pattern and re.search(preset.regional_host_pattern, url.host)
        ),
        context_window=context_window,
        max_output_tokens=max_output_tokens,
        price=price,
        stall_timeout=stall_timeout,
    )
    http = HttpClient(url, key, key_header, headers or {}, client, transport)
    return _get_adapter_class(preset)(target, http)


def _get_adapter_class(preset: Preset) -> type[Adapter]:
    """Return the adapter for `preset.protocol`, importing only that protocol's module."""
    match preset.protocol:
        case "anthropic":
            return AnthropicAdapter
        case "chat":
            return ChatAdapter
        case "gemini":
            return GeminiAdapter
        case "responses":
            return ResponsesAdapter


def _resolve_traits(model: str, preset: Preset, is_vendor_host: bool) -> ModelTraits:
    is_openai_host = is_vendor_host and preset.catalog_id in ("openai", "azure")
    traits = get_model_traits(model, PRESUMED_TRAITS if is_openai_host else UNLISTED_TRAITS)
    if preset.domain is None:
        return ModelTraits(reasons=traits.reasons, is_listed=traits.is_listed)
    is_openai_model = is_openai_host or ("gpt-" in model and preset.dialect != "openrouter")
    if preset.protocol == "chat" and is_openai_model:  # Only Responses accepts "max".
        traits = traits.restrict_efforts(set(traits.efforts) - {"max"})
    return traits.restrict_efforts(preset.efforts or traits.efforts)


def _parse_model(model: str) -> tuple[str, str, Preset]:
    check_type("The model", model, str)
    vendor, _, name = (part.strip() for part in model.partition(":"))
    if vendor not in PRESETS or not is_valid_name(name):
        raise MisuseError(
            f'model must have the format "vendor:model", not {model!r}, '
            f"with one of these vendors: {', '.join(sorted(PRESETS))}."
        )
    preset = PRESETS[vendor]
    return (
        vendor,
        name,
        preset.claude_preset if preset.claude_preset and "claude" in name else preset,
    )


def _check_limits(
    context_window: int | None, max_output_tokens: int | None, stall_timeout: float
) -> None:
    for parameter, value in (
        ("context_window", context_window),
        ("max_output_tokens", max_output_tokens),
    ):
        if value is not None and (type(value) is not int or value < 1):
            raise MisuseError(f"{parameter} must be a positive integer, not {value!r}.")
    if not (is_finite_number(stall_timeout) and stall_timeout > 0):
        raise MisuseError(
            f"stall_timeout must be a positive number of seconds, not {stall_timeout!r}."
        )


def _check_transport(transport: str, client: object) -> None:
    if client is not None and get_client_library(client) is None:
        type_name = f"{type(client).__module__}.{type(client).__name__}"
        raise MisuseError(
            f"http_client must be an httpx.AsyncClient or httpx2.AsyncClient, not {type_name}."
        )
    if transport not in ("httpx", "aiohttp"):
        raise MisuseError(f'transport must be "httpx" or "aiohttp", not {transport!r}.')
    if transport == "aiohttp" and client is not None:
        raise MisuseError("Pass either http_client or transport: a client has its own transport.")
    if transport == "aiohttp" and find_spec("httpx_aiohttp") is None:
        raise MisuseError(
            'transport="aiohttp" requires the aiohttp extra: pip install ".[aiohttp]".'
        )


def _get_default_url(preset: Preset) -> str:
    return preset.url if isinstance(preset.url, str) else preset.url()


def _resolve_base_url(vendor: str, preset: Preset, base_url: str | None) -> httpx.URL:
    parameter, raw_url = "base_url", base_url
    if raw_url is None and preset.url_variable and os.getenv(preset.url_variable):
        parameter, raw_url = preset.url_variable, os.environ[preset.url_variable]
    try:
        url = httpx.URL(str(_get_default_url(preset) if raw_url is None else raw_url).strip())
    except KeyError as error:
        raise MisuseError(
            f"{vendor} needs a base URL, and {error.args[0]} is not set",
            advice="set it, or pass base_url=",
            parameter="base_url",
        ) from None
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65_535:
        raise MisuseError(f"{parameter} must be a URL such as http://localhost:8080/v1.")
    return url.copy_with(path="/v1") if preset.domain is None and url.path == "/" else url


def _resolve_credentials(
    preset: Preset, url: httpx.URL, api_key: ApiKey | None, is_default_url: bool
) -> tuple[ApiKey | None, str]:
    """Return the API key and the name of its header."""
    if callable(api_key):
        return api_key, "authorization"
    if api_key is not None:
        check_type("api_key", api_key, str)
        return api_key or None, _select_key_header(preset, url, api_key.strip())
    if is_default_url or _is_configured_url(preset, url):
        for variable in preset.key_variables:
            if key := os.getenv(variable, "").strip():
                return (
                    key,
                    "authorization" if variable in BEARER_TOKEN_VARIABLES else preset.key_header,
                )
    return None, preset.key_header


def _select_key_header(preset: Preset, url: httpx.URL, key: str) -> str:
    """Vertex accepts an API key or an OAuth token, and a gateway in front of it a bearer token."""
    if preset.dialect != "vertex" or key.startswith(_GOOGLE_API_KEY_PREFIXES):
        return preset.key_header
    is_token = key.startswith(_GOOGLE_TOKEN_PREFIXES) or not _is_vendor_host(preset, url)
    return "authorization" if is_token else preset.key_header


def _is_vendor_host(preset: Preset, url: httpx.URL) -> bool:
    is_in_domain = preset.domain is not None and f".{url.host}".endswith(f".{preset.domain}")
    return is_in_domain or _is_alternate_host(preset, url)


def _is_alternate_host(preset: Preset, url: httpx.URL) -> bool:
    pattern = preset.alternate_host_pattern
    return bool(pattern and url.scheme == "https" and re.fullmatch(pattern, url.netloc.decode()))


def _is_configured_url(preset: Preset, url: httpx.URL) -> bool:
    """Return whether `url` may receive the API key from the environment."""
    configured_url = preset.url_variable and os.getenv(preset.url_variable)
    if configured_url and configured_url.rstrip("/") == str(url).rstrip("/"):
        return True
    if _is_alternate_host(preset, url):
        return True
    try:
        default_url = httpx.URL(_get_default_url(preset))
    except KeyError, httpx.InvalidURL:
        return False
    return (url.scheme, url.netloc) == (default_url.scheme, default_url.netloc)


def _has_custom_auth(headers: Mapping[str, str] | None, client: httpx.AsyncClient | None) -> bool:
    header_names = [*(headers or ()), *(client.headers if client else ())]
    return bool(client and client.auth) or any(map(is_secret_name, header_names))


def _build_missing_key_error(
    vendor: str, preset: Preset, url: httpx.URL, base_url: str | None
) -> MisuseError:
    problem = f"{vendor} needs an API key for this URL"
    advice = "pass api_key=, a key or a function that returns a token"
    if preset.key_variables and (base_url is None or _is_configured_url(preset, url)):
        problem = f"{vendor} needs an API key, and {' or '.join(preset.key_variables)} is not set"
        advice = "set it, or pass api_key="
    return MisuseError(problem, advice=advice, parameter="api_key")

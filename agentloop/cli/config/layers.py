"""Reading the job file, and merging it with stored settings and flags."""

import tomllib
from pathlib import Path
from typing import Any

from agentloop import MisuseError
from agentloop.cli.config.paths import resolve_directory
from agentloop.cli.config.schema import JobConfig
from agentloop.cli.config.validation import validate_job

type ConfigLayer = dict[str, Any]
"""A subset of a job's keys, as plain data."""

_MAX_FILE_BYTES = 1 << 20


def read_job_file(path: Path) -> ConfigLayer:
    """Parse and validate `path`. Relative directories are resolved against its parent."""
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise MisuseError(f"{path} is over 1 MiB, the size limit of a job file.")
    try:
        layer = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise MisuseError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = " It contains a no-break space; replace it." if "\xa0".encode() in data else ""
        raise MisuseError(f"{path} is not valid TOML: {error}.{hint}") from None
    job = validate_job({"model": "", "prompt": "", "root": ""} | layer, f"{path}: ")
    job.root = resolve_directory(job.root, path.parent)
    for server in (server for agent in (job, *job.agents.values()) for server in agent.mcp):
        server.cwd = resolve_directory(server.cwd, path.parent)
    return job.model_dump(include=set(layer), exclude_unset=True)


def merge_layers(*layers: ConfigLayer) -> JobConfig:
    """Merge `layers` key by key and validate the result. Later layers take precedence."""
    settings: ConfigLayer = {"root": resolve_directory(".")}
    for layer in layers:
        settings = _apply_overrides(settings, layer)
    if "model" not in settings:
        raise MisuseError("A model is required, such as --model anthropic:claude-sonnet-5-6.")
    return validate_job(settings)


def _apply_overrides(base: ConfigLayer, overrides: ConfigLayer) -> ConfigLayer:
    merged = dict(base)
    # api_key_env is valid for one endpoint; price and context_window are valid for one model.
    if _get_endpoint(base) not in ("", _get_endpoint(base | overrides)):
        merged.pop("api_key_env", None)
    if base.get("model") not in (None, (base | overrides).get("model")):
        merged.pop("price", None)
        merged.pop("context_window", None)
    for key, value in overrides.items():
        is_merged_by_key = key in ("budget", "session", "calls_per_tool") and key in base
        merged[key] = _apply_overrides(base[key], value) if is_merged_by_key else value
    return merged


def _get_endpoint(settings: ConfigLayer) -> str:
    """Return the base URL, or the vendor if there is none."""
    return str(settings.get("base_url") or settings.get("model", "").partition(":")[0])

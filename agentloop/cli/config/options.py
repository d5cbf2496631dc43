"""The flags that configure a job. Each corresponds to a key of the job file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from agentloop import TerminationKind
from agentloop.cli.config.paths import resolve_directory
from agentloop.cli.formatting.advice import format_flag
from agentloop.provider import Effort

_LIMIT_HELP = {
    "tokens": "Input and output tokens.",
    "input_tokens": "Input tokens.",
    "output_tokens": "Output tokens.",
    "usd": "US dollars.",
    "seconds": "Running time.",
    "turns": "Turns of the main agent. Default: 100.",
    "model_calls": "Model calls, including retries.",
    "tool_calls": "Tool calls.",
}
_SESSION_LIMIT_KEYS = [key for key in _LIMIT_HELP if key not in ("seconds", "turns")]


def _parse_limit(text: str) -> int | float | str:
    if text.strip().lower() == "none":
        return "none"
    try:
        number = float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number, such as 50000 or 0.25, or none.") from None
    return int(number) if number.is_integer() else number


def _parse_tool_limit(text: str) -> tuple[str, int | float | str]:
    glob, _, count = text.rpartition("=")
    if not glob:
        raise ValueError(f"expected GLOB=N, such as 'search_*=5', not {text!r}.")
    return glob, _parse_limit(count)


def _parse_price(text: str) -> dict[str, float]:
    if not 2 <= len(rates := text.split(",")) <= 4:
        raise ValueError("expected INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE]], such as 3,15.")
    keys = "input", "output", "cache_read", "cache_write"
    return dict(zip(keys, map(float, rates), strict=False))


class _GroupedOption(click.Option):
    """An option that `--help` lists under `heading`."""

    def __init__(self, *args: Any, heading: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


class JobCommand(click.Command):
    """A command that runs a job and accepts all job flags."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += [
            *_build_general_options(),
            *_build_model_options(),
            *_build_limit_options(),
            *_build_tool_options(),
        ]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "heading", "Options"), []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def _create_option_factory(heading: str) -> Callable[..., _GroupedOption]:
    def create_option(names: str, metavar: str | None, help: str, **kwargs: Any) -> _GroupedOption:
        return _GroupedOption(names.split(), heading=heading, metavar=metavar, help=help, **kwargs)

    return create_option


def _build_general_options() -> list[_GroupedOption]:
    create_option = _create_option_factory("Options")
    return [
        create_option(
            "-c --config config_path",
            "FILE",
            "A TOML job file. Flags override it.",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
        ),
        create_option("--json as_json", None, "Print only the result, as JSON.", is_flag=True),
        create_option(
            "--expect expected_kind",
            "KIND",
            "The termination kind that exits with 0. Default: completed.",
            type=click.Choice([kind.value for kind in TerminationKind]),
            default="completed",
        ),
    ]


def _build_model_options() -> list[_GroupedOption]:
    create_option = _create_option_factory("Model")
    efforts = get_args(Effort)
    return [
        create_option("-m --model", "VENDOR:MODEL", "Such as anthropic:claude-sonnet-5-6."),
        create_option("--base-url", "URL", "A gateway or a local server."),
        create_option("--api-key-env", "NAME", "The environment variable with the API key."),
        create_option(
            "--price", "INPUT,OUTPUT", "US dollars per million tokens.", type=_parse_price
        ),
        create_option("--context-window", "N", "The context window, if it is unknown.", type=int),
        create_option("--instructions", "TEXT", "The system prompt."),
        create_option("--max-tokens", "N", "The output token limit of one reply.", type=int),
        create_option("--max-context", "N", "Compact above this many input tokens.", type=int),
        create_option("--temperature", "X", "The sampling temperature.", type=float),
        create_option(
            "--reasoning-effort", "LEVEL", f"{', '.join(efforts)}.", type=click.Choice(efforts)
        ),
    ]


def _build_limit_options() -> list[_GroupedOption]:
    create_option = _create_option_factory("Limits (for the whole run; 'none' removes a limit)")
    per_tool_kwargs = {"type": _parse_tool_limit, "multiple": True}
    return [
        *(
            create_option(format_flag(key), "N", help, type=_parse_limit)
            for key, help in _LIMIT_HELP.items()
        ),
        create_option(
            "--calls-per-tool", "GLOB=N", "Calls of matching tools. Repeatable.", **per_tool_kwargs
        ),
        create_option(
            "--max-repeats", "N", "Stop at the Nth consecutive identical tool call.", type=int
        ),
        create_option(
            "--wrap-up/--no-wrap-up", None, "Reserve budget for a final answer.", default=None
        ),
        create_option(
            "--session",
            "NAME",
            "A budget shared by all runs with this session name. "
            "Limit it with --session-usd, --session-tokens and so on.",
        ),
        *(
            create_option(format_flag(f"session_{key}"), "N", "", type=_parse_limit, hidden=True)
            for key in _SESSION_LIMIT_KEYS
        ),
        create_option("--session-calls-per-tool", "GLOB=N", "", hidden=True, **per_tool_kwargs),
    ]


def _build_tool_options() -> list[_GroupedOption]:
    create_option = _create_option_factory("Tools (none by default; 'none' clears a stored list)")
    return [
        create_option("--tools", "LIST", "Any of read,write,shell,fetch.", multiple=True),
        create_option("--root", "DIRECTORY", "The tools' directory. Default: the current one."),
        create_option("--mcp", "COMMAND|URL", "An MCP server. Repeatable.", multiple=True),
        create_option("--ask", "GLOB", "Tools that need approval. Repeatable.", multiple=True),
        create_option("--allow", "GLOB", "Tools that need no approval. Repeatable.", multiple=True),
    ]


def convert_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Convert the flags that were set to the structure of the job file."""
    settings: dict[str, Any] = {}
    for key, value in flags.items():
        if value is None or value == ():
            continue
        if key.endswith("calls_per_tool"):
            value = dict(value)
        if key.startswith("session"):
            settings.setdefault("session", {})[key.partition("_")[2] or "name"] = value
        elif key in (*_LIMIT_HELP, "calls_per_tool"):
            settings.setdefault("budget", {})[key] = value
        else:
            settings[key] = _convert_flag_value(key, value)
    return settings


def _convert_flag_value(key: str, value: Any) -> Any:
    if key == "root":
        return resolve_directory(value)
    if key == "mcp":
        return [{"server": server, "cwd": str(Path.cwd())} for server in value if server != "none"]
    if key in ("tools", "ask", "allow"):
        return [item for item in ",".join(value).replace(",", " ").split() if item != "none"]
    return value

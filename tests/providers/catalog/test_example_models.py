"""The hosted models in examples are listed by their vendor's SDK, and are not deprecated."""

import ast
import re
from pathlib import Path

from tests.providers.catalog.sdk_models import load_current_models

ROOT = Path(__file__).parents[3]
SOURCE_DIRECTORIES = ("agentloop", "providers", "tools")
MODEL_REFERENCE = re.compile(r"(?<![\w-])([a-z-]+):([a-z][\w.-]*\w)")
VENDORS_BY_PRESET = {
    "anthropic": "anthropic",
    "azure": "openai",
    "azure-chat": "openai",
    "gemini": "google",
    "openai": "openai",
    "openai-chat": "openai",
}
# These presets also connect to compatible servers and to Azure deployments, whose model names are
# arbitrary. For them, only a name in one of OpenAI's families refers to a hosted model.
CUSTOM_NAME_PRESETS = {"azure", "azure-chat", "openai-chat"}
OPENAI_FAMILIES = re.compile(r"gpt-|chatgpt-|codex-|o\d")


def find_hosted_models(text):
    """Return the (vendor, model name) pairs of the `preset:model` references in `text`."""
    return {
        (VENDORS_BY_PRESET[preset], name)
        for preset, name in MODEL_REFERENCE.findall(text)
        if preset in VENDORS_BY_PRESET
        and (preset not in CUSTOM_NAME_PRESETS or OPENAI_FAMILIES.match(name))
    }


def iter_example_texts():
    """Yield (path, text) for the manual's files and for each string literal in the source."""
    for path in [ROOT / "README.md", *(ROOT / "docs").rglob("*")]:
        if path.is_file() and "__pycache__" not in path.parts:
            yield path, path.read_text(encoding="utf-8", errors="replace")
    for directory in SOURCE_DIRECTORIES:
        for path in (ROOT / directory).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield path, node.value


def test_example_models_are_current():
    current_models = load_current_models()
    examples = {
        (str(path.relative_to(ROOT)), vendor, name)
        for path, text in iter_example_texts()
        for vendor, name in find_hosted_models(text)
    }
    outdated = [
        f"{path}: {name}" for path, vendor, name in examples if name not in current_models[vendor]
    ]
    assert examples
    assert not outdated, "Unlisted or deprecated models:\n" + "\n".join(sorted(outdated))


def test_current_models_exclude_retired_and_deprecated_names():
    current_models = load_current_models()
    assert all(current_models.values())
    assert not {"claude-sonnet-4-5", "claude-opus-4-5"} & current_models["anthropic"]
    assert not {"gpt-5", "gpt-4o"} & current_models["openai"]


def test_only_hosted_model_references_are_found():
    text = (
        "Such as anthropic:claude-x-1. Or `openai-chat:gpt-9.1`, [gemini:gemini-9], "
        "but not openai-chat:house-model, openai:MODEL or ollama:qwen3:8b."
    )
    assert find_hosted_models(text) == {
        ("anthropic", "claude-x-1"),
        ("openai", "gpt-9.1"),
        ("google", "gemini-9"),
    }

"""The model lists of the vendors' SDKs, which are slow to import."""

import inspect
import re
from typing import get_args

lazy from anthropic.resources.messages import DEPRECATED_MODELS
lazy from anthropic.types import Model as AnthropicModel
lazy from google.genai._gaos.types.interactions.model import Model as GeminiModel
lazy from openai.types.shared import AllModels, all_models, chat_model


def get_literal_values(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return {value for member in get_args(annotation) for value in get_literal_values(member)}


def find_deprecated_openai_models():
    """Return the names under "Deprecated values", which the SDK has only in docstrings."""
    sources = [inspect.getsource(module) for module in (chat_model, all_models)]
    notices = "".join(source.partition("Deprecated values:")[2] for source in sources)
    return set(re.findall(r'"([\w.-]+)"', notices))


def load_current_models():
    """Return the listed, non-deprecated names by vendor. Google's SDK marks no deprecations."""
    return {
        "anthropic": get_literal_values(AnthropicModel) - DEPRECATED_MODELS.keys(),
        "openai": get_literal_values(AllModels) - find_deprecated_openai_models(),
        "google": get_literal_values(GeminiModel),
    }

import os

import pytest

from agentloop.providers.presets import PRESETS


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    """Unset the developer's API key, base URL and proxy variables."""
    preset_variables = {
        name for preset in PRESETS.values() for name in (*preset.key_variables, preset.url_variable)
    }
    for name in list(os.environ):
        is_cloud_variable = name.startswith(
            ("AWS_", "AZURE_", "GOOGLE_", "CLOUD_ML_", "ANTHROPIC_VERTEX_")
        )
        if name in preset_variables or is_cloud_variable or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


CLOUD_VARIABLES = {
    "AZURE_OPENAI_ENDPOINT": "https://mine.openai.azure.com/",
    "AWS_REGION": "eu-west-1",
    "GOOGLE_CLOUD_PROJECT": "p",
    "GOOGLE_CLOUD_LOCATION": "us-east5",
}


@pytest.fixture
def cloud_environment(monkeypatch):
    for name, value in CLOUD_VARIABLES.items():
        monkeypatch.setenv(name, value)

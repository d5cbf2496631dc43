"""Check that the API reference is complete and that the manual's links resolve."""

import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest

import agentloop

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/observability.md").read_text()
DOCUMENTED_NAMES = set(re.findall(r"\w+", " ".join(re.findall(r"(?<!`)`([^`\n]+)`", REFERENCE))))


@pytest.mark.parametrize("module", ["", ".providers", ".stores", ".testing", ".tools"])
def test_every_public_name_is_in_the_reference(module):
    assert set(import_module(f"agentloop{module}").__all__) - DOCUMENTED_NAMES == set()


@pytest.mark.parametrize(
    "name", ["NodeSpec", "NodeInput", "NodeResult", "Receipt", "Usage", "ModelSettings"]
)
def test_every_field_is_in_the_reference(name):
    field_names = {field.name for field in fields(getattr(agentloop, name)) if field.init}
    assert field_names - DOCUMENTED_NAMES == set()


def test_documented_tuning_defaults_match_the_code():
    for field in fields(agentloop.Tuning):
        assert f"| `{field.name}` | {field.default:,g} |" in REFERENCE


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_existing_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in slugs

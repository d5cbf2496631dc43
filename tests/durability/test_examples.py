"""The two orchestrators in docs/examples, run with the commands in their docstrings."""

import json
import os
import subprocess
import sys

import anyio
import pytest

from tests.durability.model_server import get_message_text, serve_model
from tests.durability.processes import ROOT, spawn_python
from tests.stores.support import create_schema_dsn, create_store

EXAMPLES_DIRECTORY = ROOT / "docs" / "examples"
QUESTION = "Tides or wind for an island?"
EXPECTED_REVIEW = "Review(accepted=True, comment='Read up on tides. Read up on wind.')"


def get_research_reply(request):
    instructions, prompt, *rest = map(get_message_text, request["messages"])
    match instructions.split()[0], rest[1::2]:
        case "Split", []:
            return None, '{"topics": ["tides", "wind"]}'
        case "Look", []:
            return None, [("a", "look_up", {"topic": prompt})]
        case "Look", [page]:
            return None, [("b", "draft_note", {"text": page})]
        case "Look", _:
            return None, f"Read up on {prompt}."
        case "Read", []:
            return None, [("c", "read_findings", {})]
        case "Read", [findings]:
            comment = " ".join(json.loads(findings).values())
            return None, json.dumps({"accepted": True, "comment": comment})


@pytest.fixture
def model():
    with serve_model(get_research_reply) as model:
        yield model


@pytest.fixture
def process_options(model, tmp_path):
    variables = {"MODEL": "openai-chat:local", "BASE_URL": model.base_url}
    return {"cwd": tmp_path, "env": os.environ | variables}


def run_example(example, *arguments, **process_options):
    command = [sys.executable, EXAMPLES_DIRECTORY / example, *arguments]
    return subprocess.check_output(command, text=True, timeout=90, **process_options).strip()


def read_note_first_words(directory):
    return sorted(file.read_text().split()[0] for file in (directory / "notes").iterdir())


def test_anyio_example_completes_and_repeats_no_work_on_rerun(model, process_options, tmp_path):
    for _ in range(2):
        output = run_example("research_anyio.py", "report-1", QUESTION, **process_options)
        assert output == f"{EXPECTED_REVIEW} {model.get_billed_tokens('local')} tokens"
        assert len(model.charges["local"]) == 9
        assert read_note_first_words(tmp_path) == ["Offshore", "Tidal"]


def test_temporal_example_completes_and_charges_the_shared_budget(
    model, process_options, tmp_path, temporal, postgres
):
    async def get_spent_tokens():
        async with create_store(dsn) as store:
            return (await store.balance("report-1")).spent["tokens"]

    process_options["env"] |= {
        "TEMPORAL_ADDRESS": temporal.address,
        "DSN": (dsn := create_schema_dsn(postgres)),
    }
    with spawn_python(EXAMPLES_DIRECTORY / "research_temporal.py", "work", **process_options):
        assert (
            run_example("research_temporal.py", "ask", "report-1", QUESTION, **process_options)
            == EXPECTED_REVIEW
        )
    assert read_note_first_words(tmp_path) == ["Offshore", "Tidal"]
    assert anyio.run(get_spent_tokens) == model.get_billed_tokens("local")

"""`show`, `report` and `export` accept the journals of simulated runs, also incomplete ones."""

import anyio
import pytest

from agentloop import RunOpened, fold
from agentloop.cli.journal import get_run_status
from agentloop.cli.report.renderer import render_report
from agentloop.cli.terminal.run_history import print_stored_run
from agentloop.testing import Transcript, export_transcript
from tests.simulation.run import run_seed


@pytest.mark.parametrize("seed", [*range(40), 190])  # seed 190 has a sample call
def test_simulated_journal_is_shown_reported_and_exported(seed, capsys):
    world, journals = run_seed(seed, allows_secondary_faults=True)
    for journal in filter(None, journals):
        min_length = next(
            length for length, entry in enumerate(journal, 1) if isinstance(entry, RunOpened)
        )
        for entries in (journal, journal[: max(min_length, len(journal) // 2)]):
            print_stored_run(entries, None, as_json=False)
            tokens = fold(entries).usage.total_tokens
            assert f"{get_run_status(entries)}  tokens: {tokens}" in capsys.readouterr().out
            assert f"{tokens:,}" in render_report(entries)
        transcript = anyio.run(export_transcript, world.store, journal[0].run_id)
        transcript.save("run.json")
        assert Transcript.load("run.json").dumps() == transcript.dumps()

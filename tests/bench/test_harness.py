"""The benchmark runs, and each driver passes the worker's checks. No timing is asserted."""

import sys

import pytest

from tests.bench.harness import collect_sample, serve_scripted_model
from tests.bench.page import replace_sections
from tests.bench.report import compute_speedups, find_missed_targets, format_speedup_table


@pytest.fixture(scope="module")
def base_url():
    with serve_scripted_model() as url:
        yield url


@pytest.mark.parametrize(
    "driver",
    [
        *("agentloop", "agentloop:stream", "agentloop:sqlite+aiohttp", "agentloop:catalogue"),
        *("agentloop:aiohttp", "floor_httpx:sharded", "floor_aiohttp"),
    ],
)
def test_driver_completes_workload_on_one_connection(driver, base_url):
    metrics = collect_sample(sys.executable, driver, "cold", base_url)
    assert "error" not in metrics, metrics["error"]
    assert metrics["connects"] == 1


def test_failing_driver_returns_error_without_metrics(base_url):
    metrics = collect_sample(sys.executable, "floor_httpx:no_such_variant", "cold", base_url)
    assert list(metrics) == ["error"]
    assert "no_such_variant" in metrics["error"]


def test_speedup_is_relative_to_fastest_successful_peer():
    cells = {
        "agentloop": {"cpu_ms_per_run": 4.0},
        "floor_httpx": {"cpu_ms_per_run": 2.0},
        "agno": {"cpu_ms_per_run": 12.0},
        "strands": {"cpu_ms_per_run": 10.0},
        "langchain": {"error": "timed out"},
    }
    lines = format_speedup_table({"short": cells}).splitlines()[2:]
    rows = [line.replace("|", "").split() for line in lines]
    assert rows == [["agentloop", "2.50", "(2.3)"], ["floor_httpx", "5.00"]]


def test_speedup_ignores_peer_variants():
    cpu_ms = {"agentloop": 4, "agentloop:aiohttp": 2, "agno": 8, "agno:aiohttp": 5}
    cells = {driver: {"cpu_ms_per_run": cpu_ms[driver]} for driver in cpu_ms}
    assert compute_speedups(cells) == {"agentloop": 2, "agentloop:aiohttp": 4}
    assert find_missed_targets("short", cells) == {"agentloop": 2.3}


def test_replace_sections_changes_only_text_between_markers():
    page = "Before <!-- a -->old<!-- /a --> between <!-- b -->kept<!-- /b -->"
    updated_page = replace_sections(page, {"a": r"new \1"})
    assert updated_page == page.replace("old", "\n\nnew \\1\n\n")
    assert replace_sections(updated_page, {"a": r"new \1"}) == updated_page
    with pytest.raises(SystemExit, match="has no markers"):
        replace_sections(page, {"c": "text"})

"""Write the latest results into docs/performance.md and its chart: `make bench-docs`."""

import json
import re
import sys

from tests.bench import report
from tests.bench.chart import render_chart
from tests.bench.features.tables import (
    format_command_table,
    format_feature_table,
    format_load_table,
)
from tests.bench.harness import CACHE_DIRECTORY, PROJECT_ROOT
from tests.bench.spec import TARGET_SPEEDUPS

PAGE_PATH = PROJECT_ROOT / "docs" / "performance.md"


def load_record(file_name, command):
    path = CACHE_DIRECTORY / file_name
    if not path.exists() or not (record := json.loads(path.read_text())).get("complete"):
        sys.exit(f"Run `{command}` first, with no filter and no failure.")
    return record


def format_headline(results):
    def format_range(driver):
        speedups = [report.compute_speedups(results[name])[driver] for name in TARGET_SPEEDUPS]
        return f"{min(speedups):.1f} to {max(speedups):.1f} times"

    return (
        f"The fastest of five other agent loops takes {format_range('agentloop')} agentloop's CPU, "
        f"by workload,\nor {format_range('agentloop:aiohttp')} when agentloop uses the aiohttp "
        "transport."
    )


def build_sections(peer_record, feature_record):
    results = peer_record["results"]
    machines = dict.fromkeys([peer_record["machine"], feature_record["machine"]])
    versions = (f"- `{name}`: {', '.join(pins)}" for name, pins in peer_record["peers"].items())
    return {
        "headline": format_headline(results),
        "leads": report.format_speedup_table(results),
        "cpu": report.format_cpu_table(results),
        "misses": report.format_missed_target_table(results),
        "concurrency": report.format_concurrency_table(results),
        "load": format_load_table(feature_record["load"]),
        "features": format_feature_table(feature_record["features"]),
        "protocols": format_feature_table(feature_record["protocols"]),
        "commands": format_command_table(feature_record["commands"]),
        "machine": " ".join(f"{machine}." for machine in machines),
        "versions": "\n".join(versions),
    }


def replace_sections(page, sections):
    """Return `page` with each section's text between `<!-- name -->` and `<!-- /name -->`."""
    for name, text in sections.items():
        if not (match := re.search(f"<!-- {name} -->(.*?)<!-- /{name} -->", page, re.DOTALL)):
            sys.exit(f"The page has no markers for section {name!r}.")
        page = f"{page[: match.start(1)]}\n\n{text}\n\n{page[match.end(1) :]}"
    return page


def main():
    peer_record = load_record("results.json", "make bench")
    sections = build_sections(peer_record, load_record("features.json", "make bench-features"))
    PAGE_PATH.write_text(replace_sections(PAGE_PATH.read_text("utf-8"), sections), "utf-8")
    PAGE_PATH.with_suffix(".svg").write_text(render_chart(peer_record["results"]), "utf-8")
    print(sections["headline"])


if __name__ == "__main__":
    main()

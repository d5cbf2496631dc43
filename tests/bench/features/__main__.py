"""Time each feature at its base size and at ten times that size, and run the load tests.

The exit status is 1 if the cost of any feature grows superlinearly.
"""

import argparse
import asyncio
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.bench.features import commands, load, protocols, runs
from tests.bench.features.meter import MODES, measure_feature, measure_unit_costs
from tests.bench.features.tables import (
    compute_growth,
    format_command_table,
    format_feature_table,
    format_load_table,
)
from tests.bench.harness import CACHE_DIRECTORY, describe_machine, serve_scripted_model
from tests.bench.spec import raise_open_file_limit
from tests.services import find_postgres, serve_postgres
from tests.stores.support import create_schema_dsn

MAX_GROWTH = 1.5


def iter_matching(items, get_name, name_filter):
    for item in items:
        if name_filter.lower() in get_name(item).lower():
            print(get_name(item), file=sys.stderr)
            yield item


def run_load_tests(base_url, name_filter):
    metrics = {}
    for run_load_test in iter_matching(load.LOAD_TESTS, lambda test: test.__name__, name_filter):
        for transport in ("httpx", "aiohttp"):
            for label, value in asyncio.run(run_load_test(base_url, transport)).items():
                metrics.setdefault(label, {})[transport] = value
    return metrics


def measure_all_modes(feature):
    return {
        f"{backend}, {entry_point}": measure_feature(feature, backend, entry_point)
        for backend, entry_point in MODES
        if backend in feature.backends
    }


def measure_command(feature):
    return {"cli": measure_unit_costs(feature.run_case, feature.size)}


def build_rows(features, measure_costs, name_filter):
    return [
        {"name": f.name, "unit": f.unit, "size": f.size, "costs": measure_costs(f)}
        for f in iter_matching(features, lambda feature: feature.name, name_filter)
    ]


def run_benchmarks(exit_stack, name_filter):
    base_url = exit_stack.enter_context(serve_scripted_model())
    origin = exit_stack.enter_context(protocols.serve_chunks())
    directory = Path(exit_stack.enter_context(TemporaryDirectory()))
    store_locations = {"SQLite": directory / "features.db"}
    if postgres_binaries := find_postgres():
        postgres = exit_stack.enter_context(serve_postgres(postgres_binaries))
        store_locations["PostgreSQL"] = create_schema_dsn(postgres)
    else:
        print("PostgreSQL is not installed, so its store is skipped.", file=sys.stderr)
    return {
        "machine": describe_machine(),
        "load": run_load_tests(base_url, name_filter),  # first, while peak memory is still low
        "features": build_rows(runs.iter_features(store_locations), measure_all_modes, name_filter),
        "protocols": build_rows(protocols.iter_features(origin), measure_all_modes, name_filter),
        "commands": build_rows(
            commands.iter_features(directory, base_url), measure_command, name_filter
        ),
    }


def main():
    parser = argparse.ArgumentParser("python -m tests.bench.features", description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run only the cases whose name contains TEXT"
    )
    parser.add_argument("--out", type=Path, default=CACHE_DIRECTORY / "features.json")
    arguments = parser.parse_args()
    raise_open_file_limit()
    with ExitStack() as exit_stack:
        record = run_benchmarks(exit_stack, arguments.only) | {"complete": not arguments.only}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(record, indent=1) + "\n")
    feature_rows, command_rows = [*record["features"], *record["protocols"]], record["commands"]
    print(
        format_feature_table(feature_rows),
        format_command_table(command_rows),
        format_load_table(record["load"]),
        sep="\n\n",
    )
    superlinear_names = [
        row["name"]
        for row in feature_rows + command_rows
        if compute_growth(row["costs"]) > MAX_GROWTH
    ]
    return (
        f"Growth exceeds {MAX_GROWTH}: {'; '.join(superlinear_names)}" if superlinear_names else 0
    )


if __name__ == "__main__":
    sys.exit(main())

"""Compare agent loops' CPU time, wall time and memory against a scripted model server on loopback.

Model time is not included. Compare only results from the same benchmark run.
"""

import argparse
import json
import sys
from pathlib import Path

from tests.bench.harness import (
    CACHE_DIRECTORY,
    collect_profile,
    collect_sample,
    describe_machine,
    measure_workload,
    serve_scripted_model,
)
from tests.bench.peers import PEERS, prepare_interpreter
from tests.bench.report import CPU_METRIC, find_missed_targets, iter_tables
from tests.bench.spec import WORKLOADS

AGENTLOOP_DRIVERS = ["agentloop", "agentloop:stream", "agentloop:aiohttp"]
BASELINE_DRIVERS = ["floor_httpx:sharded", "floor_aiohttp"]
# These drivers run only the listed workloads.
RESTRICTED_DRIVERS = {
    "agentloop:read_only": ["wide"],
    "agentloop:catalogue": ["cold"],
    "agentloop:sqlite": ["fanout1000"],
    "agentloop:sqlite+aiohttp": ["fanout1000"],
}
ALL_DRIVERS = [*AGENTLOOP_DRIVERS, *RESTRICTED_DRIVERS, *BASELINE_DRIVERS, *PEERS, "agno:aiohttp"]


def validate_driver(driver):
    names = sorted(path.stem for path in Path(__file__).with_name("drivers").glob("[!_]*.py"))
    if driver.partition(":")[0] not in names:
        raise argparse.ArgumentTypeError(f"{driver!r} is not one of {', '.join(names)}")
    return driver


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.bench", description=__doc__)
    parser.add_argument(
        "--drivers", nargs="+", default=ALL_DRIVERS, type=validate_driver, metavar="NAME[:VARIANT]"
    )
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--repeat", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--out", type=Path, default=CACHE_DIRECTORY / "results.json")
    return parser.parse_args()


def select_drivers(drivers, workload, results):
    """Return the `drivers` that run `workload`.

    Slow peers take minutes on `fanout1000`, so only the two fastest on `fanout200` run it.
    """
    excluded = [d for d, workloads in RESTRICTED_DRIVERS.items() if workload not in workloads]
    if workload == "fanout1000":
        cells = results.get("fanout200", {})
        finished_peers = [peer for peer in PEERS if CPU_METRIC in cells.get(peer, {})]
        excluded += sorted(finished_peers, key=lambda peer: cells[peer][CPU_METRIC])[2:]
    return [driver for driver in drivers if driver not in excluded]


def main():
    arguments = parse_arguments()
    interpreters = {driver: prepare_interpreter(driver) for driver in arguments.drivers}
    results = {}
    with serve_scripted_model() as base_url:
        for driver, interpreter in interpreters.items():
            collect_sample(interpreter, driver, "cold", base_url)  # fills the bytecode cache
        for workload in arguments.workloads:
            drivers = select_drivers(interpreters, workload, results)
            selected_interpreters = {driver: interpreters[driver] for driver in drivers}
            cells = results[workload] = measure_workload(
                selected_interpreters, workload, base_url, arguments.repeat, PEERS
            )
            for driver in find_missed_targets(workload, cells):
                ticks = collect_profile(interpreters[driver], driver, workload, base_url)
                cells[driver]["ticks"] = ticks
    has_failure = any("error" in cell for cells in results.values() for cell in cells.values())
    is_full_matrix = set(interpreters) >= set(ALL_DRIVERS) and set(results) == set(WORKLOADS)
    record = {
        "machine": describe_machine(),
        "peers": PEERS,
        "complete": is_full_matrix and not has_failure,
        "results": results,
    }
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(record, indent=1) + "\n")
    print(*iter_tables(results), f"All samples are in {arguments.out}", sep="\n\n")
    return has_failure


if __name__ == "__main__":
    sys.exit(main())

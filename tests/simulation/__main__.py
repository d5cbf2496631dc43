"""Run a range of seeds, and print each seed that violates an invariant."""

import argparse
import signal
import sys
import time
import traceback
from collections import Counter
from multiprocessing import Pool

from tests.simulation.run import simulate

_SEED_TIMEOUT = 120  # wall-clock seconds, in case the kernel spins or blocks in a shielded scope
_MAX_FULL_REPORTS = 20  # later failures print only their first line


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=_parse_positive_int, default=300, help="number of seeds")
    parser.add_argument("--first", type=int, default=0, help="first seed")
    parser.add_argument("--jobs", type=_parse_positive_int, default=1, help="number of processes")
    parser.add_argument("--reached", action="store_true", help="count seeds by coverage label")
    parser.add_argument("--trace", action="store_true", help="print each seed's plan and trace")
    options = parser.parse_args(arguments)
    seeds = range(options.first, options.first + options.seeds)
    if options.trace:
        return max(map(_print_trace, seeds))
    if options.jobs == 1:
        return _print_report(map(_check_seed, seeds), options)
    with Pool(options.jobs) as pool:
        return _print_report(pool.imap(_check_seed, seeds, chunksize=20), options)


def _parse_positive_int(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _check_seed(seed):
    def raise_timeout(*_):
        raise TimeoutError(f"Seed {seed} timed out after {_SEED_TIMEOUT} wall-clock seconds.")

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, _SEED_TIMEOUT, 1)
    start_time = time.process_time()
    try:
        world = simulate(seed)
        error, coverage = str(world.violations[0]) if world.violations else None, world.coverage
    except Exception:
        error, coverage = traceback.format_exc(), ()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    return seed, error, coverage, time.process_time() - start_time


def _print_report(outcomes, options):
    failed_seeds, seed_counts, total_cpu_seconds = [], Counter(), 0.0
    for seed, error, coverage, cpu_seconds in outcomes:
        seed_counts.update(coverage)
        total_cpu_seconds += cpu_seconds
        if error:
            failed_seeds.append(seed)
            message = error if len(failed_seeds) <= _MAX_FULL_REPORTS else error.partition("\n")[0]
            print(f"seed {seed}: {message}", flush=True)
    for label in sorted(seed_counts) if options.reached else ():
        print(f"{seed_counts[label]:8,}  {label}")
    cpu_ms_per_seed = 1000 * total_cpu_seconds / options.seeds
    print(
        f"{options.seeds:,} seeds, {len(failed_seeds):,} with a violation, "
        f"{cpu_ms_per_seed:.1f} ms of CPU each"
    )
    if failed_seeds:
        print(f"To reproduce: make simulate SEEDS=1 FIRST={failed_seeds[0]}")
    return int(bool(failed_seeds))


def _print_trace(seed):
    world = simulate(seed)
    print({key: value for key, value in vars(world.plan).items() if not key.startswith("_")})
    for timestamp, *fields in world.trace:
        print(f"{timestamp:9.3f}", *fields)
    for violation in world.violations:
        print(f"seed {seed}: {violation}")
    return int(bool(world.violations))


if __name__ == "__main__":
    sys.exit(main())

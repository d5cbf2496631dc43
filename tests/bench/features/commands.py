"""Benchmarks of the `agentloop` CLI, invoked in this process to exclude Python's startup."""

from functools import cache

import anyio
from click.testing import CliRunner

from agentloop.cli import main
from agentloop.stores import SqliteStore
from tests.bench.features.meter import Feature, Meter
from tests.bench.spec import TEXT_DELTA, Script
from tests.bench.stores import build_job, run_jobs
from tests.cli.sample_runs import record_long_run, run_in_virtual_time


def time_command(*arguments, is_valid_output):
    meter = Meter()
    with meter.measure_cpu():
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0 and is_valid_output(result.stdout), result.output[-1000:]
    return meter.cpu_seconds


async def create_store_file(path, populate_store):
    async with SqliteStore(path) as store:
        await populate_store(store)
    return path


def iter_features(directory, base_url):
    """Yield a `Feature` per command. Its `run_case` takes only `size`, and returns CPU seconds."""

    @cache
    def create_many_runs(run_count):
        jobs = [build_job(1) for _ in range(run_count)]
        path = directory / f"runs-{run_count}.db"
        return anyio.run(create_store_file, path, lambda store: run_jobs(store, jobs))

    @cache
    def create_long_run(turn_count):
        entries = run_in_virtual_time(record_long_run, turn_count)
        path = directory / f"turns-{turn_count}.db"
        return anyio.run(create_store_file, path, lambda store: store.append("sample", 0, entries))

    def time_run_command(size):
        model = f"openai-chat:{Script(turn_count=1, text_chunks=size).model}"
        options = ["-m", model, "--base-url", base_url, "--store", directory / "run.db"]
        word = TEXT_DELTA[1:]
        return time_command(
            "run", "Talk.", *options, is_valid_output=lambda output: output.count(word) == size
        )

    def time_runs_command(size):
        options = ["--store", create_many_runs(size)]
        return time_command(
            "runs", *options, is_valid_output=lambda output: output.count("\n") == size + 1
        )

    def time_show_command(size):
        options = ["--store", create_long_run(size)]
        return time_command(
            "show", "sample", *options, is_valid_output=lambda output: "Done." in output
        )

    def time_report_command(size):
        report_path = directory / "report.html"
        report_path.unlink(missing_ok=True)
        options = ["-o", report_path, "--store", create_long_run(size)]
        return time_command(
            "report", "sample", *options, is_valid_output=lambda _: report_path.exists()
        )

    yield Feature("`agentloop run`", "chunk", 2000, time_run_command)
    yield Feature("`agentloop runs`", "run", 200, time_runs_command)
    yield Feature("`agentloop show`", "turn", 200, time_show_command)
    yield Feature("`agentloop report`", "turn", 200, time_report_command)

"""Benchmarks of the loop's features on an in-process model, with one 1 KB tool result per turn."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from agentloop import AgentLoop, Budget, Compacted, NodeSpec, ToolContext, Tuning, tool
from agentloop.integrations.otel import OpenTelemetrySink
from agentloop.providers import Price
from agentloop.stores import MemoryStore
from agentloop.testing import RecordingLoop, ReplayLoop, ScriptedProvider, Transcript, call
from tests.bench.compaction import create_minimal_handler
from tests.bench.features import results
from tests.bench.features.meter import Feature
from tests.bench.stores import (
    READER_SPEC,
    SHARED_BUDGETS,
    WRITER_SPEC,
    InProcessModel,
    build_job,
    fetch,
)
from tests.compaction.scenario import create_page_source, create_reading_job
from tests.providers.support import connect_mock
from tests.stores.support import create_store

TURN_COUNT = 50
PRICE = Price(3, 15)
CHILD_SPEC = NodeSpec("child")


class PricedModel(InProcessModel):
    async def describe(self, preamble):
        return replace(await super().describe(preamble), price=lambda _: PRICE)


def fetch_in_thread(page: int) -> str:
    """Fetch a page."""
    return f"{page:9} " * 100


async def fetch_with_child(page: int, context: ToolContext) -> str:
    """Fetch a page."""
    (await context.run_child(CHILD_SPEC, "1")).unwrap()
    return await fetch(page)


SYNC_SPEC = replace(READER_SPEC, tools=[tool(fetch_in_thread, name="fetch", read_only=True)])
PARENT_SPEC = replace(READER_SPEC, tools=[tool(fetch_with_child, name="fetch", read_only=True)])


def assert_calls_succeeded(result, call_count):
    assert [receipt.status for receipt in result.receipts] == ["ok"] * call_count


async def measure_turns(
    meter, size, spec=READER_SPEC, model_class=InProcessModel, store=None, on_event=None, **options
):
    loop = AgentLoop(model_class(), store=store, on_event=on_event)
    result = await meter.measure_job(loop, build_job(size, spec, **options))
    assert_calls_succeeded(result, size - 1)


async def measure_batch(meter, size, spec):
    calls = [call("fetch", {"page": page}) for page in range(size)]
    loop = AgentLoop(ScriptedProvider([calls, "Done."], context_window=10**7))
    assert_calls_succeeded(await meter.measure_job(loop, build_job(2, spec)), size)


async def measure_concurrent_runs(meter, size, spec=READER_SPEC, turn_count=3, store=None):
    async def complete_job(job):
        (await meter.run_job(loop, job)).unwrap()

    loop = AgentLoop(InProcessModel(), store=store)
    jobs = [build_job(turn_count, spec) for _ in range(size)]
    with meter.measure_cpu():
        async with anyio.create_task_group() as task_group:
            for job in jobs:
                task_group.start_soon(complete_job, job)


async def measure_sequential_runs(meter, size):
    loop = AgentLoop(InProcessModel())
    for _ in range(size):
        await meter.measure_job(loop, replace(build_job(1, CHILD_SPEC), run_id=None))


async def measure_delegations(meter, size):
    """Measure a parent with `size` children, minus the cost of the parent's own turns."""
    loop = AgentLoop(InProcessModel(), tuning=Tuning(max_children=size))
    result = await meter.measure_job(loop, build_job(size + 1, PARENT_SPEC))
    assert [child.output for child in result.children] == ["Done."] * size
    with meter.measure_cpu(weight=-1):
        (await meter.run_job(loop, build_job(size + 1))).unwrap()


async def measure_compaction(meter, size):
    events, handler, url = [], create_minimal_handler(size), "http://bench.test/v1"
    provider = connect_mock("openai-chat:bench", handler, base_url=url, context_window=8_000)
    loop = AgentLoop(provider, on_event=events.append)
    job = create_reading_job(create_page_source(sizes=[1_000]), size)
    assert_calls_succeeded(await meter.measure_job(loop, job), size - 1)
    assert any(isinstance(event, Compacted) for event in events)


async def measure_resume(meter, size, store):
    loop = AgentLoop(InProcessModel(), store=store)
    stopped_job = build_job(10**6, budget=Budget(turns=size))
    await loop.run_node(stopped_job)
    with meter.measure_cpu():
        result = await meter.run_job(loop, replace(stopped_job, budget=Budget(turns=size + 1)))
    assert result.usage.model_calls == size + 1


async def measure_transcript(meter, size, is_replay=False):
    recording_loop, job = RecordingLoop(InProcessModel()), build_job(size)
    with TemporaryDirectory() as directory:
        with meter.measure_cpu(weight=0 if is_replay else 1):
            assert_calls_succeeded(await meter.run_job(recording_loop, job), size - 1)
            recording_loop.transcript.save(path := Path(directory, "run.json"))
        if is_replay:
            with meter.measure_cpu(), ReplayLoop(Transcript.load(path)) as replay_loop:
                assert_calls_succeeded(await meter.run_job(replay_loop, job), size - 1)


async def measure_tracing(meter, size):
    meter_provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    tracer_provider = TracerProvider(shutdown_on_exit=False)
    sink = OpenTelemetrySink(tracer_provider=tracer_provider, meter_provider=meter_provider)
    await measure_turns(meter, size, on_event=sink)
    assert reader.get_metrics_data().resource_metrics


def bind_store(run_case, location, **options):
    """Return `run_case` bound to the store at `location`, or to a `MemoryStore` if it is `None`."""

    async def run_with_store(meter, size):
        if location is None:
            return await run_case(meter, size, store=MemoryStore(), **options)
        async with create_store(location) as store:
            return await run_case(meter, size, store=store, **options)

    return run_with_store


def iter_features(store_locations):
    for name, run_case in {
        "An async read-only tool": measure_turns,
        "An async writing tool": partial(measure_turns, spec=WRITER_SPEC),
        "A sync tool": partial(measure_turns, spec=SYNC_SPEC),
        "A budget in tokens": partial(measure_turns, budget=Budget(tokens=10**12)),
        "A budget in dollars": partial(
            measure_turns, model_class=PricedModel, budget=Budget(usd=10**6)
        ),
        "A shared budget": bind_store(measure_turns, None, shared_budgets=SHARED_BUDGETS),
        "Compaction, through an adapter": measure_compaction,
        "Tracing, with no exporter": measure_tracing,
        "Recording": measure_transcript,
        "Replay": partial(measure_transcript, is_replay=True),
    }.items():
        yield Feature(name, "turn", TURN_COUNT, run_case)
    for name, spec in {"Reading": READER_SPEC, "Writing": WRITER_SPEC}.items():
        yield Feature(f"{name} calls in one reply", "call", 16, partial(measure_batch, spec=spec))
    yield Feature("Runs of one turn, in a row", "run", 50, measure_sequential_runs)
    yield Feature("Runs of three turns, at once", "run", 100, measure_concurrent_runs)
    yield Feature("A child, with its one turn", "delegation", 20, measure_delegations)
    yield from results.iter_features()
    for name, location in {"Memory": None, **store_locations}.items():
        run_case = bind_store(measure_turns, location, spec=WRITER_SPEC)
        yield Feature(f"{name}: a writing tool", "turn", 20, run_case)
        yield Feature(f"{name}: resuming", "stored turn", 20, bind_store(measure_resume, location))
    for name, location in store_locations.items():
        run_case = bind_store(measure_concurrent_runs, location, spec=WRITER_SPEC)
        yield Feature(f"{name}: runs of three turns, at once", "run", 100, run_case, ("asyncio",))

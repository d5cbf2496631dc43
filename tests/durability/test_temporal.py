"""A real Temporal server, with PostgreSQL as the store."""

import os
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

import anyio
import pytest
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError, WorkflowUpdateFailedError
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    PayloadCodec,
    StorageDriver,
    StorageDriverClaim,
    WithSerializationContext,
)
from temporalio.exceptions import CancelledError

from agentloop import AgentLoop, Budget, ModelSettings, NodeSpec
from agentloop.errors import MisuseError
from agentloop.events import ApprovalRequested, CallFinished, RunOpened
from agentloop.integrations.temporal import decide, node_activity, pending_calls
from agentloop.store import StoreError
from agentloop.testing import ScriptedProvider
from tests.durability import workflows
from tests.durability.agents import EffectLog, accountant, build_call, lead, pay, publish, read
from tests.durability.model_server import build_prompt, connect_provider
from tests.durability.processes import receive_message, spawn_python, wait_until
from tests.stores.support import create_schema_dsn, create_store


@dataclass
class Deployment:
    client: Client
    queue: str
    loop: AgentLoop
    effect_log: EffectLog
    worker_command: list

    async def start_workflow(self, workflow_class, *arguments):
        return await self.client.start_workflow(
            workflow_class.run,
            args=arguments,
            id=self.queue,
            task_queue=self.queue,
            execution_timeout=timedelta(seconds=90),
            task_timeout=timedelta(seconds=3),
        )

    def create_worker(self, **options):
        return workflows.create_worker(
            self.client, self.queue, self.loop, self.effect_log, **options
        )

    def spawn_two_workers(self, stack):
        workers = [stack.enter_context(spawn_python(*self.worker_command)) for _ in range(2)]
        assert [receive_message(worker) for worker in workers] == ["ready"] * 2
        return {worker.pid: worker for worker in workers}

    async def wait_for_effect(self, label):
        async def find_effects():
            return [effect for effect in self.effect_log.read_effects() if effect["label"] == label]

        return (await wait_until(find_effects))[0]

    async def load_entries(self, run_id, entry_type):
        return [
            entry for entry in await self.loop.store.load(run_id) if isinstance(entry, entry_type)
        ]

    async def load_statuses(self, run_id):
        return [entry.result.status for entry in await self.load_entries(run_id, CallFinished)]


@pytest.fixture
async def deployment(temporal, postgres, model, tmp_path):
    queue, dsn = os.urandom(6).hex(), create_schema_dsn(postgres)
    effect_log = EffectLog(tmp_path / "effects")
    worker_arguments = [temporal.address, queue, dsn, model.base_url, effect_log.path]
    worker_command = ["-m", workflows.__name__, *worker_arguments]
    client = await Client.connect(temporal.address)
    async with connect_provider(model.base_url, queue) as provider, create_store(dsn) as store:
        yield Deployment(
            client, queue, AgentLoop(provider, store=store), effect_log, worker_command
        )


def get_root_cause(error):
    return get_root_cause(error.cause) if getattr(error, "cause", None) else error


async def test_second_worker_resumes_the_run_of_a_killed_worker(deployment, model):
    prompt = build_prompt(
        "paid", [build_call(pay, "a"), build_call(pay, "hang"), build_call(pay, "c")]
    )
    with ExitStack() as stack:
        workers = deployment.spawn_two_workers(stack)
        handle = await deployment.start_workflow(workflows.LeadWorkflow, [prompt])
        workers.pop((await deployment.wait_for_effect("hang"))["pid"]).kill()
        ((run_id, output),) = await handle.result()
    assert output == "paid"
    assert deployment.effect_log.read_labels() == ["a", "hang", "c"]
    assert deployment.effect_log.read_effects()[-1]["pid"] in workers
    assert await deployment.load_statuses(run_id) == ["ok", "unknown", "ok"]
    assert len(model.charges[deployment.queue]) == 2


async def test_approval_survives_killing_all_workers(deployment):
    prompt = build_prompt(
        "out",
        [build_call(pay, "a")],
        [build_call(publish, "first")],
        [build_call(publish, "second")],
    )
    with ExitStack() as stack:
        deployment.spawn_two_workers(stack)
        handle = await deployment.start_workflow(workflows.LeadWorkflow, [prompt])
        (first_call,) = await wait_until(partial(pending_calls, handle))
    await handle.signal("agentloop_decide", first_call.approve())  # while no worker is running
    with ExitStack() as stack:
        deployment.spawn_two_workers(stack)
        (second_call,) = await wait_until(partial(pending_calls, handle))
        assert second_call.arguments == {"label": "second"}
        await decide(handle, second_call.approve())
        assert await handle.result() == [[first_call.run_id, "out"]]
    assert deployment.effect_log.read_labels() == ["a", "first", "second"]


async def test_decision_applies_only_to_its_own_call(deployment):
    child_call = "helper", {"task": build_prompt("child", [build_call(publish, "yes")])}
    prompts = [build_prompt("one", [child_call]), build_prompt("two", [build_call(publish, "no")])]

    async def get_both_pending_calls():
        calls = await pending_calls(handle)
        return len(calls) == 2 and {call.arguments["label"]: call for call in calls}

    async with deployment.create_worker():
        handle = await deployment.start_workflow(workflows.LeadWorkflow, prompts)
        calls = await wait_until(get_both_pending_calls)
        altered = replace(calls["no"], arguments={"label": "else"}).approve()
        await handle.signal("agentloop_decide", altered)
        with pytest.raises(WorkflowUpdateFailedError) as raised:
            await decide(handle, replace(calls["no"], call_id="other").approve())
        assert "No call of 'publish'" in str(raised.value.cause)
        for _ in range(2):
            await decide(handle, calls["no"].deny("Not now."))
        with pytest.raises(WorkflowUpdateFailedError) as raised:
            await decide(handle, calls["no"].approve())
        assert "opposite decision" in str(raised.value.cause)
        assert await pending_calls(handle) == [calls["yes"]]
        await decide(handle, calls["yes"].approve())
        assert [output for _, output in await handle.result()] == ["one", "two"]
    assert deployment.effect_log.read_labels() == ["yes"]
    assert await deployment.load_statuses(calls["no"].run_id) == ["denied"]


async def test_signal_sent_before_the_call_is_pending_is_applied(deployment, model):
    async def approve_immediately(event):
        if isinstance(event, ApprovalRequested):
            handle = deployment.client.get_workflow_handle(deployment.queue)
            await handle.signal("agentloop_decide", event.call.approve())

    async with connect_provider(model.base_url, deployment.queue) as provider:
        deployment.loop = AgentLoop(
            provider, store=deployment.loop.store, on_event=approve_immediately
        )
        async with deployment.create_worker():
            prompt = build_prompt("out", [build_call(publish, "a")])
            handle = await deployment.start_workflow(workflows.LeadWorkflow, [prompt])
            await handle.result()
    assert deployment.effect_log.read_labels() == ["a"]


async def test_heartbeats_deliver_cancellation_and_the_started_write_finishes(deployment):
    async def finish_after_cancellation(label):
        await activity.wait_for_cancelled()
        await anyio.sleep(0.2)

    deployment.effect_log.after_effect = finish_after_cancellation
    async with deployment.create_worker():
        handle = await deployment.start_workflow(
            workflows.LeadWorkflow,
            [build_prompt("paid", [build_call(pay, "a"), build_call(pay, "b")])],
        )
        await deployment.wait_for_effect("a")
        await anyio.sleep(4)  # past the heartbeat timeout
        await handle.cancel()
        with pytest.raises(WorkflowFailureError) as raised:
            await handle.result()
        assert isinstance(get_root_cause(raised.value), CancelledError)
        (run,) = await deployment.loop.store.runs()
    assert run.status == "cancelled"
    assert len(await deployment.load_entries(run.run_id, RunOpened)) == 1
    assert deployment.effect_log.read_labels() == ["a"]
    result = (await deployment.load_entries(run.run_id, CallFinished))[0].result
    assert (result.status, result.text) == ("ok", "Done: a")


async def test_activity_is_retried_until_a_worker_has_its_spec(deployment):
    async def get_last_failure():
        activities = (await handle.describe()).raw_description.pending_activities
        return activities and activities[0].last_failure.message

    async with deployment.create_worker(specs=[accountant]):
        prompt = build_prompt("paid", [build_call(pay, "a")])
        handle = await deployment.start_workflow(workflows.LeadWorkflow, [prompt])
        assert "no spec 'lead'" in await wait_until(get_last_failure)
    async with deployment.create_worker():
        ((_, output),) = await handle.result()
    assert (output, deployment.effect_log.read_labels()) == ("paid", ["a"])


class ZlibCodec(PayloadCodec):
    def __init__(self, level):
        self.level = level

    async def encode(self, payloads):
        return [
            Payload(data=zlib.compress(payload.SerializeToString(), self.level))
            for payload in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(payload.data)) for payload in payloads]


class ContextualCodec(ZlibCodec, WithSerializationContext):
    """Fails without a serialization context, like a codec with one key per workflow."""

    def with_context(self, context):
        return ZlibCodec(self.level)

    async def encode(self, payloads):
        raise LookupError("The codec has no serialization context.")


class MemoryDriver(StorageDriver):
    def __init__(self):
        self.payloads = []

    def name(self):
        return "memory"

    async def store(self, context, payloads):
        first_index = len(self.payloads)
        self.payloads += [Payload.FromString(payload.SerializeToString()) for payload in payloads]
        indexes = range(first_index, len(self.payloads))
        return [StorageDriverClaim(claim_data={"index": str(index)}) for index in indexes]

    async def retrieve(self, context, claims):
        return [self.payloads[int(claim.claim_data["index"])] for claim in claims]


async def run_large_payloads(deployment, converter, input_length, output_length):
    """Return the length of the output that reaches the workflow. A character takes 6 bytes."""
    deployment.client = Client(**deployment.client.config() | {"data_converter": converter})
    provider = ScriptedProvider(
        ["中" * output_length], context_window=10**8, max_output_tokens=10**7
    )
    deployment.loop = AgentLoop(provider, store=deployment.loop.store)
    spec = NodeSpec(
        lead.name, budget=Budget(tokens=10**8), settings=ModelSettings(max_tokens=10**6)
    )
    async with deployment.create_worker(specs=[spec]):
        handle = await deployment.start_workflow(workflows.LargePayloadWorkflow, input_length)
        return await handle.result()


@pytest.mark.parametrize(
    "converter",
    [
        DataConverter(payload_codec=ZlibCodec(level=1)),
        DataConverter(payload_codec=ContextualCodec(level=1)),
        DataConverter(external_storage=ExternalStorage(drivers=[MemoryDriver()])),
    ],
    ids=["codec", "contextual_codec", "external_storage"],
)
async def test_large_payloads_pass_if_the_data_converter_can_send_them(deployment, converter):
    assert await run_large_payloads(deployment, converter, 400_000, 200_000) == 200_000


@pytest.mark.parametrize(
    ("codec", "lengths", "message"),
    [
        (None, (1, 200_000), "The summary of the stored run"),
        (ZlibCodec(level=0), (1, 200_000), "The summary of the stored run"),
        (ZlibCodec(level=0), (400_000, 1), "The input of 'lead'"),
    ],
)
async def test_large_payload_fails_without_compression(deployment, codec, lengths, message):
    with pytest.raises(WorkflowFailureError) as raised:
        await run_large_payloads(deployment, DataConverter(payload_codec=codec), *lengths)
    cause = get_root_cause(raised.value)
    assert cause.type == "PayloadTooLarge"
    assert message in cause.message


async def test_store_failure_is_retried_and_journal_stays_out_of_workflow_history(deployment):
    async def inject_store_failure(label):
        async def fail_append_once(*arguments, **options):
            del store.append
            raise StoreError("The store is unavailable.")

        if label == "a":
            store.append = fail_append_once

    store, deployment.effect_log.after_effect = deployment.loop.store, inject_store_failure
    prompt = build_prompt(
        "paid",
        [build_call(pay, "a")],
        [build_call(read, "page", words=600_000)],
        [build_call(pay, "b")],
    )
    async with deployment.create_worker():
        handle = await deployment.start_workflow(workflows.LeadWorkflow, [prompt])
        ((run_id, output),) = await handle.result()
    assert (output, deployment.effect_log.read_labels()) == ("paid", ["a", "page", "b"])
    assert len(await deployment.load_entries(run_id, RunOpened)) == 2
    assert sum(event.ByteSize() for event in (await handle.fetch_history()).events) < 10_000


async def test_every_input_field_reaches_the_worker_and_output_is_typed(deployment):
    async def record_input(job):
        received_inputs.append(job)
        return await run_node(job)

    received_inputs, run_node = [], deployment.loop.run_node
    deployment.loop.run_node = record_input
    prompt = workflows.INVOICE_PROMPT
    async with deployment.create_worker():
        handle = await deployment.start_workflow(workflows.TypedOutputWorkflow, prompt)
        output = await handle.result()
    assert output == "(Invoice(due=datetime.date(2030, 1, 2), total=Decimal('0.10')), 'Decimal')"
    sent_input = workflows.build_full_input(prompt)
    assert received_inputs == [
        replace(sent_input, prompt=[prompt], context=["Context"], deps=deployment.effect_log)
    ]


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("deps", "MisuseError", "deps cannot be serialized"),
        ("size", "PayloadTooLarge", "The input of 'lead' is 2,400"),
        ("output", "MisuseError", "does not match spec.output"),
        ("turns", "max_turns", "turn"),
    ],
)
async def test_non_retryable_error_fails_the_workflow(deployment, fault, kind, message):
    async with deployment.create_worker():
        handle = await deployment.start_workflow(
            workflows.FailingWorkflow,
            fault,
            build_prompt("x", [build_call(read, "a")], [build_call(read, "b")]),
        )
        with pytest.raises(WorkflowFailureError) as raised:
            await handle.result()
    cause = get_root_cause(raised.value)
    assert cause.type == kind
    assert message in cause.message


async def test_loop_without_a_durable_store_is_rejected(model):
    async with connect_provider(model.base_url, "unused") as provider:
        with pytest.raises(MisuseError, match="PostgresStore"):
            node_activity(AgentLoop(provider), [lead])

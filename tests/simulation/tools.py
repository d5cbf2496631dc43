"""The body of a simulated tool: its work on a remote service, its failures and its results."""

from contextlib import nullcontext

import anyio
import httpx

from agentloop import Media, ToolError
from tests.simulation.checks import service
from tests.simulation.world import CURRENT_WORKER, URL_PASSWORD

ONE_PIXEL_IMAGE = Media(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==",
)
UNKNOWN_OUTCOME_MESSAGE = "The line went dead."


async def simulate_work(plan, context, task, effect):
    worker = CURRENT_WORKER.get()
    world, rng = worker.world, worker.world.rng
    if worker.draw_fault("early_artifact"):
        _emit_artifact(context, effect, "progress", {"serial": world.allocate_id()})
    if effect.is_write and worker.draw_fault("stop_during_write"):
        worker.interrupt_write()
        await anyio.sleep(world.secondary_rng.choice((0.5, 1.5, 8.0)))
    await worker.simulate_latency(rng.choice((None, 0, 1.0, 3.0)))
    if worker.draw_fault("tool_hangs"):
        await anyio.sleep_forever()
    worker.advance_tick()
    if worker.draw_fault("tool_error"):
        suffix = worker.draw_secret_suffix()
        raise rng.choice(
            (ToolError(f"No such thing.{suffix}"), OSError(f"The disk is full.{suffix}"))
        )
    if plan.kind == "plain":
        _call_service(worker, plan, effect)
    if worker.draw_fault("unknown_outcome"):
        async with anyio.create_task_group() if len(task) % 3 == 0 else nullcontext():
            raise ToolError(UNKNOWN_OUTCOME_MESSAGE, unknown=True)
    if rng.draw_bool(0.1):
        _emit_artifact(context, effect, "draft", {"task": task})
    return _add_secret(worker, context, _draw_result(worker, task))


def _emit_artifact(context, effect, name, content):
    context.emit(name, content)
    effect.artifacts[name] = content


def _draw_result(worker, task):
    world, rng = worker.world, worker.world.rng
    if worker.draw_fault("media"):
        return ["A picture.", ONE_PIXEL_IMAGE]
    if worker.draw_fault("large_result") or (world.plan.has_small_context and rng.draw_bool(0.6)):
        return rng.draw_words(rng.draw_log_uniform(60, 1000))
    return ("Done.", None, {"rows": [1, 2]}, "Odd \x00 \ud800 text.")[len(task) % 4]


def _add_secret(worker, context, value):
    if not (suffix := worker.draw_secret_suffix()):
        return value
    context.emit("log", [suffix])
    context.report_evidence(suffix)
    return value + suffix if isinstance(value, str) else {"value": value, "log": (suffix.encode(),)}


def _call_service(worker, plan, effect):
    """Commit `effect`, or fail before or after the commit."""
    rng = worker.world.secondary_rng
    if worker.draw_fault("connect_fails"):
        effect.service_fault = "connect_fails"
        raise _wrap_error(worker, rng.choice(_build_connect_errors()))
    if effect.is_write:
        service.commit_write(effect)
    if worker.draw_fault("response_lost"):
        effect.service_fault = "response_lost"
        raise _wrap_error(worker, rng.choice(_build_response_errors()))
    # Without deduplication, no client can make a retry after an arbitrary exception safe.
    if plan.deduplicates and worker.draw_fault("fails_after_effect"):
        effect.service_fault = "fails_after_effect"
        raise rng.choice((KeyError, ValueError))(f"receipt_id{worker.draw_secret_suffix()}")


def _build_connect_errors():
    return (
        ConnectionRefusedError("Connection refused."),
        _set_cause(httpx.ConnectError("All attempts failed."), ConnectionRefusedError()),
        _set_cause(httpx.ConnectTimeout("Timed out."), TimeoutError()),
        httpx.PoolTimeout("No connection is free."),
    )


def _build_response_errors():
    return (
        TimeoutError(),
        ConnectionResetError("Connection reset by peer."),
        _set_cause(httpx.ReadTimeout("Timed out."), TimeoutError()),
        httpx.RemoteProtocolError("Server disconnected."),
        _set_cause(httpx.ReadError(""), anyio.BrokenResourceError()),
    )


def _wrap_error(worker, error):
    """Return `error` inside up to three of the wrappers that clients and tools add."""
    rng = worker.world.secondary_rng
    for _ in range(rng.randint(0, 3)):
        message = "The request failed."
        if suffix := worker.draw_secret_suffix():
            message += f"{suffix} URL: https://user:{URL_PASSWORD}@a.test/orders"
        match rng.choice(("cause", "context", "tool_error", "group")):
            case "cause":
                error = _set_cause(RuntimeError(message), error)
            case "tool_error":
                error = _set_cause(ToolError(message), error)
            case "context":
                error, context = RuntimeError(message), error
                error.__context__, error.__suppress_context__ = context, rng.draw_bool(0.5)
            case "group":
                error = ExceptionGroup(message, [error])
    return error


def _set_cause(error, cause):
    error.__cause__ = cause
    return error

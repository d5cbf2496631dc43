"""Invariant 3: `completed` only follows a complete, valid final reply."""

from tests.simulation.checks import iter_node_results
from tests.simulation.world import Invariant


def check_result(world, job, root_result):
    for node, result in iter_node_results(job, root_result):
        if error := _find_result_error(job, node, result):
            world.add_violation(Invariant.SUCCESS, f"{result.run_id} {error}.")


def _find_result_error(job, node, result):
    incomplete_run_ids = {c.run_id for c in result.children if c.termination.kind != "completed"}
    delegates = {tool.name for tool in node.agent.tools if tool.kind == "delegate"}
    ok_call_ids = {r.call_id for r in result.receipts if r.status == "ok" and r.tool in delegates}
    if any(
        call_id in ok_call_ids and child.run_id in incomplete_run_ids
        for (call_id, _), child in node.children.items()
    ):
        return "has an ok receipt for a child that did not complete"
    if result.termination.kind != "completed":
        return None if result.output is None else "has an output, but did not complete"
    reply = result.messages[-1]
    if reply.role != "assistant" or reply.calls or reply.text not in node.answers:
        return f"completed without a complete, valid reply: {reply.text[:80]!r}"
    expected_output, user_messages = node.answers[reply.text]
    if node.parent and isinstance(result.output, dict):  # only a delegate's output type is known
        expected_output = expected_output.model_dump()
    if result.output != expected_output or result.text != reply.text:
        return f"completed with {result.output!r}; expected {expected_output!r}"
    if node is job.root and not user_messages.issuperset(job.steering_messages):
        return "completed without answering a steering message"
    return None


def check_steering(worker):
    """Check that each message accepted by `steer` is in the result, for any termination."""
    if worker.alive and worker.result is not None:
        message_texts = {message.text for message in worker.result.messages}
        if not message_texts.issuperset(worker.steering_messages):
            worker.world.add_violation(Invariant.SUCCESS, "A steering message was lost.")

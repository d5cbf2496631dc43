"""Invariant 1: billed usage is within every limit, and counted usage is at least billed usage."""

from fnmatch import fnmatchcase

import anyio

from agentloop import Overspent
from tests.simulation.checks import iter_node_results
from tests.simulation.plan import PER_TOOL_PREFIX
from tests.simulation.world import EPOCH, Invariant

_METERED_KEYS = ("tokens", "input_tokens", "output_tokens", "usd")
_DESCRIBE_FAULTS = {"describe_fails", "describe_hangs"}
TIME_TOLERANCE = 0.001  # seconds


def resolve_limits(job, node):
    merged_limits = job.default_limits | node.agent.limits | node.requested_limits
    limits = {key: limit for key, limit in merged_limits.items() if limit is not None}
    return limits | {
        key: min(maximum, limits.get(key, maximum)) for key, maximum in job.max_limits.items()
    }


def _get_accounts(job, node):
    """Return (account, limits) for each account that the usage of `node` is billed to."""
    node_accounts = [(owner, resolve_limits(job, owner)) for owner in node.self_and_ancestors]
    return node_accounts + [(account, account.requested_limits) for account in job.shared_accounts]


def _convert_usage(usage):
    """Return the amounts in `usage` by budget key."""
    return {
        "tokens": usage.total_tokens,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "usd": usage.cost_usd or 0,
        "model_calls": usage.model_calls,
        "tool_calls": usage.tool_calls,
    }


def _convert_request_usage(usage):
    return _convert_usage(usage) | {"model_calls": 1}


def _get_billed_amount(account, key):
    if key.startswith(PER_TOOL_PREFIX):
        return sum(count for name, count in account.billed.items() if fnmatchcase(name, key))
    return account.billed[key]


def check_request(worker, node):
    """Check that a request has its own stored reservation, and return that `AttemptStarted`."""
    world, attempt = worker.world, worker.stored_attempts.pop(node, None)
    check_deadlines(worker, node)
    if attempt is None:
        message = "A request was sent before its reservation was stored."
        world.add_violation(Invariant.BUDGET, message)
        return None
    # An overspend takes several store calls to propagate to a shared budget.
    grace_period = 10 * (world.plan.store_latency or 0) + TIME_TOLERANCE
    for account, limits in _get_accounts(worker.job, node) if world.is_billing_knowable else ():
        for (key, limit), exceeded_at in account.exceeded_at.items():
            if limits.get(key) == limit and attempt.at - EPOCH > exceeded_at + grace_period:
                message = f"A model call started after {account.scope} exceeded its {key} limit."
                world.add_violation(Invariant.BUDGET, message)
    return attempt


def add_in_flight_request(worker, node, max_usage):
    """Add `max_usage` to each account, and check its limits against the worst-case total."""
    world = worker.world
    for account, limits in _get_accounts(worker.job, node):
        account.max_in_flight.update(_convert_request_usage(max_usage))
        for key in () if world.plan.overbilling else account.max_in_flight:
            max_total = account.billed[key] + account.max_in_flight[key]
            if key in limits and max_total > limits[key]:
                message = f"{account.scope} could be billed {max_total} of {limits[key]} {key}."
                world.add_violation(Invariant.BUDGET, message)


def charge_request(worker, node, attempt, usage, max_usage):
    world = worker.world
    for account, _ in _get_accounts(worker.job, node):
        account.max_in_flight.subtract(_convert_request_usage(max_usage))
    amounts = _convert_request_usage(usage)
    world.add_trace(worker.name, node.run_id, "billed", amounts)
    reserved_amounts = _convert_usage(attempt.hold) if attempt else amounts
    if _may_be_undescribed(worker, node):
        world.is_billing_knowable = False
    elif any(amounts[key] > reserved_amounts[key] for key in _METERED_KEYS):
        if not world.plan.overbilling:
            message = f"A model call cost {amounts}, but reserved {reserved_amounts}."
            world.add_violation(Invariant.BUDGET, message)
        for account, _ in _get_accounts(worker.job, node):
            account.is_underestimated = True
    _charge_accounts(worker, node, amounts)
    check_deadlines(worker, node)


def _may_be_undescribed(worker, node):
    """Without a token or usd limit, a request may be sent although the model's price is unknown."""
    if worker.injected_faults.isdisjoint(_DESCRIBE_FAULTS):
        return False
    accounts = _get_accounts(worker.job, node)
    return not any(key in limits for _, limits in accounts for key in _METERED_KEYS)


def check_describe_time(worker, started_at):
    """Check a call of `describe` as it ends. The root's deadline also covers its start-up."""
    root, now = worker.job.root, anyio.current_time()
    limit = resolve_limits(worker.job, root).get("seconds")
    if limit is not None and now > max(started_at, worker.started_at + limit) + TIME_TOLERANCE:
        message = f"A call of describe outlasted the limit of {limit} seconds."
        worker.world.add_violation(Invariant.BUDGET, message)


def charge_call(worker, node, tool_name, is_first_execution):
    check_deadlines(worker, node)
    if is_first_execution:
        _charge_accounts(worker, node, {"tool_calls": 1, PER_TOOL_PREFIX + tool_name: 1})


def _charge_accounts(worker, node, amounts):
    world = worker.world
    for account, limits in _get_accounts(worker.job, node):
        account.billed.update(amounts)
        for key, limit in limits.items():
            if (total := _get_billed_amount(account, key)) <= limit:
                if total >= 0.8 * float(limit):
                    world.coverage.add(f"budget: near the limit on {key.partition(':')[0]}")
            elif account.is_underestimated and key in _METERED_KEYS:
                account.exceeded_at.setdefault((key, limit), anyio.current_time())
            else:
                message = f"{account.scope} was billed {total} of {limit} {key}."
                world.add_violation(Invariant.BUDGET, message)


def check_deadlines(worker, node):
    for owner in node.self_and_ancestors:
        limit = resolve_limits(worker.job, owner).get("seconds")
        if limit is not None and owner in worker.opened_nodes:
            opened_at, previous_seconds = worker.opened_nodes[owner]
            elapsed = previous_seconds + EPOCH + anyio.current_time() - opened_at
            if elapsed > limit + TIME_TOLERANCE:
                message = f"{owner.scope} was still running after {elapsed:.3f} of {limit} seconds."
                worker.world.add_violation(Invariant.BUDGET, message)


def check_result(world, job, root_result):
    for node, result in iter_node_results(job, root_result):
        counted_amounts = _convert_usage(result.usage)
        if result.usage.cost_usd is None and _DESCRIBE_FAULTS & world.injected_faults:
            del counted_amounts["usd"]  # an attempt with no known price makes the total unknown
        _check_counted_usage(world, node, counted_amounts)
        history_length = len(job.history) if node is job.root else 0
        turn_count = sum(m.role == "assistant" for m in result.messages[history_length:])
        if turn_count > (limit := resolve_limits(job, node).get("turns", turn_count)):
            message = f"{node.scope} used {turn_count} of {limit} turns."
            world.add_violation(Invariant.BUDGET, message)
        _check_overspend_reported(world, node, root_result.overspent)


async def check_shared_accounts(world):
    reports = [
        entry.detail
        for job in world.jobs
        for entry in await world.store.load(job.run_id)
        if isinstance(entry, Overspent)
    ]
    for name, account in world.shared_accounts.items():
        balance = await world.store.balance(name)
        counted_amounts = {
            key: balance.spent.get(key, 0) + balance.held.get(key, 0) for key in account.billed
        }
        _check_counted_usage(world, account, counted_amounts)
        _check_overspend_reported(world, account, reports)


def _check_counted_usage(world, account, counted_amounts):
    for key, amount in counted_amounts.items():
        billed_amount = account.billed[key]
        if amount < billed_amount and (world.is_billing_knowable or key not in _METERED_KEYS):
            message = f"{account.scope} counted {amount} {key}, but was billed {billed_amount}."
            world.add_violation(Invariant.BUDGET, message)


def _check_overspend_reported(world, account, reports):
    for key, _ in account.exceeded_at if world.is_billing_knowable else ():
        world.coverage.add("budget: an overspend that must be reported")
        if not any((report.scope, report.key) == (account.scope, key) for report in reports):
            message = f"{account.scope} exceeded its {key} limit, and that was not reported."
            world.add_violation(Invariant.BUDGET, message)

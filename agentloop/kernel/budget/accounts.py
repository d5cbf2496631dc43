"""Budget arithmetic: what a call can afford from the accounts that it is charged to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from agentloop.kernel.budget.limits import INPUT_KEYS, METERED_KEYS, MODEL_KEYS
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.terminations import build_limit_termination
from agentloop.termination import LimitDetail, Termination
from agentloop.values.budget import Amount, Limits, Spend, get_usage_spend, get_used_amount

_INPUT_BOUND_PER_OUTPUT_TOKEN = Decimal("1.5")


@dataclass(slots=True, eq=False, repr=False)
class BudgetAccount:
    """A snapshot of the budget of one run, or of a shared budget, for one caller."""

    scope: str
    limits: Limits
    spent: Spend
    reserved: Spend = field(default_factory=dict)
    """By calls in flight. A caller can wait for it to be released."""
    headroom: Spend = field(default_factory=dict)
    """For the next calls of parents and for other nodes' wrap-ups. Waiting does not release it."""
    concurrent_run_count: int = 1
    clamped_keys: tuple[str, ...] = ()

    def get_remaining(self, key: str) -> Amount:
        return self.limits[key] - get_used_amount(self.spent, key) - self.headroom.get(key, 0)

    def build_detail(self, key: str) -> LimitDetail:
        name, _, pattern = key.partition(":")
        used = get_used_amount(self.spent, key)
        return LimitDetail(name, self.limits[key], used, self.scope, pattern or None)


type Accounts = Sequence[BudgetAccount]


class InsufficientBudget(NamedTuple):
    account: BudgetAccount
    key: str
    is_estimated: bool = False
    """It depends on an upper bound of the input, which may be too high."""

    def build_termination(self) -> Termination:
        is_clamped = self.key in self.account.clamped_keys
        return build_limit_termination(self.account.build_detail(self.key), is_clamped)


class Blocked:
    """The call is affordable once other calls release their reservations."""


def compute_affordable_output_tokens(
    accounts: Accounts, planned: PlannedRequest, headroom: Spend | None
) -> int | InsufficientBudget | Blocked:
    """Return the largest `max_tokens` that fits every account after subtracting `headroom`."""
    if not accounts:
        return planned.request.max_tokens
    input_spend = _compute_max_spend(planned, planned.size.high, 0)
    token_spend = _compute_spend_per_output_token(planned, is_resent=headroom is not None)
    max_tokens, is_blocked = planned.request.max_tokens, False
    for key, account in _list_limits(accounts, MODEL_KEYS):
        fixed = input_spend[key] + (headroom[key] if headroom else 0)
        minimum = fixed + planned.min_output_tokens * token_spend[key]
        remaining = account.get_remaining(key)
        if minimum > remaining:
            return InsufficientBudget(
                account, key, key in INPUT_KEYS and not planned.has_exact_count
            )
        unreserved = remaining - account.reserved.get(key, 0)
        if minimum > unreserved:
            is_blocked = True
        elif token_spend[key]:
            share = max(Decimal(remaining) / account.concurrent_run_count, minimum)
            max_tokens = min(max_tokens, int((min(share, unreserved) - fixed) // token_spend[key]))
    return Blocked() if is_blocked else max_tokens


def is_near_limit(accounts: Accounts, planned: PlannedRequest) -> bool:
    """Return whether an error in the estimate could change the decision or exceed a limit."""
    if planned.has_exact_count or not accounts:
        return False
    if planned.model.baseline:
        spend = _compute_max_spend(planned, planned.size.high * 2, planned.min_output_tokens)
    else:
        spend = _compute_max_spend(planned, planned.size.high * 4, planned.request.max_tokens)
    limits = _list_limits(accounts, INPUT_KEYS)
    return any(spend[key] > account.get_remaining(key) for key, account in limits)


def is_within_fair_share(accounts: Accounts, planned: PlannedRequest) -> bool:
    """Return whether each concurrent run could also afford the minimum of this call."""
    minimum = _compute_max_spend(planned, planned.size.high, planned.min_output_tokens)
    return all(
        minimum[key] * account.concurrent_run_count <= account.get_remaining(key)
        for key, account in _list_limits(accounts, METERED_KEYS)
    )


def find_tool_call_limit(accounts: Accounts, spend: Spend) -> InsufficientBudget | None:
    """Return the limit that the `spend` of one more tool call would exceed."""
    for account in accounts:
        for key in account.limits:
            if (amount := get_used_amount(spend, key)) and amount > account.get_remaining(key):
                return InsufficientBudget(account, key)
    return None


def iter_low_limits(
    accounts: Accounts, planned: PlannedRequest, headroom: Spend | None, threshold: float
) -> Iterator[LimitDetail]:
    """Yield each limit whose spent fraction reaches `threshold`, or that allows no further call."""
    this_call = _compute_max_spend(planned, planned.size.likely, 0)
    next_call = _compute_max_spend(planned, planned.size.high, planned.min_output_tokens)
    for key, account in _list_limits(accounts, METERED_KEYS):
        required = this_call[key] + next_call[key] + (headroom[key] if headroom else 0)
        if account.get_remaining(key) < required or (
            get_used_amount(account.spent, key) >= Decimal(str(threshold)) * account.limits[key]
        ):
            yield account.build_detail(key)


def iter_exceeded_limits(accounts: Accounts) -> Iterator[LimitDetail]:
    for key, account in _list_limits(accounts, METERED_KEYS):
        if get_used_amount(account.spent, key) > account.limits[key]:
            yield account.build_detail(key)


def _list_limits(accounts: Accounts, keys: Sequence[str]) -> list[tuple[str, BudgetAccount]]:
    return [(key, account) for key in keys for account in accounts if key in account.limits]


def _compute_max_spend(planned: PlannedRequest, input_tokens: int, output_tokens: int) -> Spend:
    return get_usage_spend(planned.model.compute_max_usage(input_tokens, output_tokens))


def _compute_spend_per_output_token(planned: PlannedRequest, is_resent: bool) -> Spend:
    """With `is_resent`, the token is also reserved as input of the next call."""
    input_price, output_price = planned.model.get_max_token_prices(planned.size.high)
    input_tokens = _INPUT_BOUND_PER_OUTPUT_TOKEN if is_resent else 0
    return {
        "usd": output_price + input_tokens * input_price,
        "tokens": 1 + input_tokens,
        "input_tokens": input_tokens,
        "output_tokens": 1,
        "model_calls": 0,
    }

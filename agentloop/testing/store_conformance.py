"""The `Store` contract, as checks that need no test framework.

Each of `CHECKS` is an async function. It takes an open, empty store, and raises `AssertionError`
if the store violates the contract. The checks do not test persistence across processes.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import partial
from reprlib import Repr

import anyio

from agentloop.events import CallStarted, Entry, RunOpened, RunStarted, RunStopped, Steered
from agentloop.messages import Media, Message
from agentloop.store import Conflict, Hold, RunInfo, Store
from agentloop.termination import LimitDetail, Termination, TerminationKind
from agentloop.values.budget import Amount, Spend
from agentloop.values.usage import Usage

__all__ = ["CHECKS"]

type Check = Callable[[Store], Awaitable[None]]

CHECKS: list[Check] = []

_SPECIAL_CHARACTERS = 'it\'s "%s?" \\ \n\r\u2028; -- 中文 🙂'
_USAGE = Usage(10, 5, model_calls=1, cost_usd=Decimal("0.000000123456789012345"))


def _register_check(check: Check) -> Check:
    CHECKS.append(check)
    return check


@_register_check
async def check_journal_round_trip(store: Store) -> None:
    run_id = "o'brien/%_?中"
    prompt = Message.user(_SPECIAL_CHARACTERS, Media.from_bytes(b"\x89PNG", "image/png"))
    call = CallStarted(
        run_id="a child",
        path=("child",),
        call_id="1",
        tool="pay",
        arguments={"z": [1, 2.5, None, 10**30], "a": _SPECIAL_CHARACTERS},
        permission="approved",
        read_only=False,
        repeatable=False,
    )
    entries = [
        replace(_build_run_started(run_id), prompt=prompt),
        _build_run_opened(run_id),
        call,
        _build_run_stopped(run_id),
    ]
    _assert_equal([*await store.load(run_id)], [], "an unknown run")
    await store.append(run_id, 0, entries[:2])
    await store.append(run_id, 2, entries[2:3], sync=True)
    await store.append(run_id, 3, entries[3:])
    _assert_equal([*await store.load(run_id)], entries, "the journal")
    _assert_equal([*await store.load(run_id.upper())], [], "the journal of an id in another case")
    _assert_equal(
        [*await store.load("a child")], [], "a child's id, which has no journal of its own"
    )


@_register_check
async def check_append_requires_current_revision(store: Store) -> None:
    _assert_equal(
        await _try_append(store, 1, _build_entry("early")), False, "an append past an empty journal"
    )
    _assert_equal([*await store.runs()], [], "the runs after a rejected append")
    await store.append("run", 0, [_build_entry("a"), _build_entry("b")])
    for revision in (0, 1, 3):
        _assert_equal(
            await _try_append(store, revision, _build_entry("c")),
            False,
            f"an append at {revision} of 2",
        )
    _assert_equal([*await store.load("run")], [_build_entry("a"), _build_entry("b")], "the journal")


@_register_check
async def check_append_is_idempotent(store: Store) -> None:
    a, b, c = map(_build_entry, "abc")
    for revision, entries in [(0, [a, b]), (0, [a, b]), (2, [c]), (2, [c]), (0, [a, b]), (1, [b])]:
        await store.append("run", revision, entries)
    _assert_equal([*await store.load("run")], [a, b, c], "the journal")
    _assert_equal([info.revision for info in await store.runs()], [3], "the listed revision")


@_register_check
async def check_concurrent_appends_have_one_winner(store: Store) -> None:
    winners = []
    for revision in range(3):
        entries = [_build_entry(f"{revision} by {writer}") for writer in range(12)]
        succeeded = await _run_concurrently(
            partial(_try_append, store, revision, entry) for entry in entries
        )
        _assert_equal(sum(succeeded), 1, f"successful appends at revision {revision}")
        winners.append(entries[succeeded.index(True)])
    _assert_equal([*await store.load("run")], winners, "the journal")


@_register_check
async def check_cancelled_writes_can_be_retried(store: Store) -> None:
    entries = [_build_entry(str(index)) for index in range(30)]
    for index, entry in enumerate(entries):
        for write in (
            partial(store.append, "run", index, [entry]),
            partial(store.reserve, _build_reservation(str(index), {"tokens": 5}, tokens=1000)),
            partial(store.settle, str(index), {"tokens": 2}),
        ):
            with anyio.move_on_after(index / 20_000):
                await write()
            await write()
    _assert_equal([*await store.load("run")], entries, "the journal")
    await _assert_balance(store, spent={"tokens": 60})


@_register_check
async def check_settle_releases_cancelled_reservation(store: Store) -> None:
    for index in range(60):
        with anyio.move_on_after(index / 20_000):
            await store.reserve(_build_reservation(str(index), {"tokens": 5}, tokens=1000))
        await store.settle(str(index), {})
    await anyio.sleep(0.05)
    await _assert_balance(store)


@_register_check
async def check_runs_are_listed_latest_first(store: Store) -> None:
    await store.append("old", 0, [_build_run_started("old"), _build_run_stopped("old", at=10.25)])
    await store.append("new", 0, [_build_run_started("new")])
    await store.append(
        "new",
        1,
        [replace(_build_run_started("child"), name="x"), _build_run_stopped("child", at=20)],
    )
    old = RunInfo("old", "agent", "budget_exhausted", _USAGE, 10.25, 2)
    new = RunInfo("new", "agent", "running", Usage(), 20, 3)
    _assert_equal([*await store.runs()], [new, old], "the runs")
    _assert_equal([*await store.runs(1)], [new], "the latest run")
    _assert_equal([*await store.runs(0)], [], "the runs with limit 0")
    await store.append("old", 2, [_build_run_opened("old", at=1_800_000_000.123456)])
    resumed = replace(old, status="running", updated=1_800_000_000.123456, revision=3)
    _assert_equal([*await store.runs()], [resumed, new], "the runs after a resume")


@_register_check
async def check_delete_removes_one_run_and_its_texts(store: Store) -> None:
    for run_id in ("run", "run/2"):
        await store.append(run_id, 0, [_build_entry("a")])
        await store.put_text(run_id, "key", "text")
    await store.put_text("only a text", "key", "text")
    deleted = [await store.delete(run_id) for run_id in ("run", "run", "only a text", "%")]
    _assert_equal(deleted, [True, False, True, False], "the results of delete")
    _assert_equal([*await store.load("run")], [], "a deleted journal")
    _assert_equal(
        [await store.get_text(r, "key") for r in ("run", "run/2")], [None, "text"], "texts"
    )
    _assert_equal([info.run_id for info in await store.runs()], ["run/2"], "the runs")
    _assert_equal(
        await _try_append(store, 1, _build_entry("b")),
        False,
        "an append by the deleted run's writer",
    )
    _assert_equal(
        await _try_append(store, 0, _build_entry("b")), True, "a new run under the deleted id"
    )


@_register_check
async def check_text_ranges_count_characters(store: Store) -> None:
    text = "".join(f"{index}{_SPECIAL_CHARACTERS}" for index in range(5000))
    await store.put_text("run", "key", text)
    for start in (0, 1, 16_383, 16_384, 65_530, len(text) - 1, len(text), 10**7, 10**30):
        for length in (0, 1, 40_000, 10**30, None):
            actual = await store.get_text("run", "key", start, length)
            _assert_equal(actual, text[start:][:length], f"{length} characters from {start}")


@_register_check
async def check_texts_are_replaced_and_isolated(store: Store) -> None:
    for text in ("long" * 20_000, "short", ""):
        await store.put_text("run", "key", text)
        _assert_equal(await store.get_text("run", "key"), text, "a text that replaced another")
    _assert_equal(await store.get_text("run", "other", 5), None, "an unknown key")
    _assert_equal(await store.get_text("other", "key"), None, "another run's key")
    candidates = [letter * 20_000 * index for index, letter in enumerate("abcd", 1)]
    await _run_concurrently(partial(store.put_text, "run", "key", text) for text in candidates)
    _assert_equal(
        await store.get_text("run", "key") in candidates,
        True,
        "whether one concurrent write is intact",
    )


@_register_check
async def check_flag_is_set_once(store: Store) -> None:
    key = ",".join(map(str, range(5000)))
    _assert_equal(await store.remembers(key), False, "an unset flag")
    _assert_equal(
        sum(await _run_concurrently([partial(store.remember, key)] * 8)),
        1,
        "the calls that set the flag",
    )
    _assert_equal([await store.remembers(k) for k in (key, key + ".")], [True, False], "the flags")


@_register_check
async def check_reserve_and_settle_are_idempotent(store: Store) -> None:
    reservation = _build_reservation("a", {"tokens": 70}, tokens=100)
    await _assert_balance(store)
    _assert_equal(
        await _run_concurrently([partial(store.reserve, reservation)] * 4),
        [True] * 4,
        "a repeated reservation",
    )
    _assert_equal(
        await store.reserve(_build_reservation("b", {"tokens": 31}, tokens=100)),
        False,
        "a reservation 1 over the limit",
    )
    _assert_equal(
        await store.reserve(_build_reservation("c", {"tokens": 30}, tokens=100)),
        True,
        "a reservation up to the limit",
    )
    await _assert_balance(store, reserved={"tokens": 100})
    await _run_concurrently([partial(store.settle, "a", {"tokens": 90})] * 4)
    await store.settle("b", {"tokens": 1})
    await store.renew("a")
    await _assert_balance(store, spent={"tokens": 90}, reserved={"tokens": 30})


@_register_check
async def check_reservation_is_atomic_across_budgets(store: Store) -> None:
    limits = {"budget": {"tokens": 100}, "small": {"tokens": 10}, "unlimited": {}}
    _assert_equal(
        await store.reserve(Hold("a", "agent", {"tokens": 11}, limits)),
        False,
        "a large reservation",
    )
    await _assert_balance(store)
    _assert_equal(
        await store.reserve(Hold("b", "agent", {"tokens": 10}, limits)), True, "a small reservation"
    )
    await store.settle("b", {"tokens": 7})
    for name in limits:
        await _assert_balance(store, name, spent={"tokens": 7})


@_register_check
async def check_concurrent_reservations_respect_limit(store: Store) -> None:
    budgets = [("budget", {"tokens": 100}), ("other", {"tokens": 1000})]
    limit_orders = [dict(budgets), dict(reversed(budgets))] * 20
    reservations = [
        Hold(str(index), "agent", {"tokens": 7}, limits)
        for index, limits in enumerate(limit_orders)
    ]
    _assert_equal(
        sum(
            await _run_concurrently(
                partial(store.reserve, reservation) for reservation in reservations
            )
        ),
        14,
        "accepted reservations",
    )
    await _run_concurrently(
        partial(store.settle, reservation.id, {"tokens": 3}) for reservation in reservations
    )
    await _assert_balance(store, spent={"tokens": 42})


@_register_check
async def check_usd_is_exact_and_tracked_by_agent(store: Store) -> None:
    cost = Decimal("0.10000000000000000001")
    for index, agent in enumerate(("a", "b", "a")):
        reservation = replace(
            _build_reservation(str(index), {"usd": cost}, usd=3 * cost), agent=agent
        )
        _assert_equal(await store.reserve(reservation), True, "a reservation up to the exact limit")
        await store.settle(reservation.id, {"usd": cost, "tokens": 2**60 + 1})
    excess = _build_reservation("over", {"usd": Decimal("1e-20")}, usd=3 * cost)
    _assert_equal(await store.reserve(excess), False, "a reservation on an exhausted budget")
    await _assert_balance(store, spent={"usd": 3 * cost, "tokens": 3 * 2**60 + 3})
    by_agent = (await store.balance("budget")).by_agent
    _assert_equal(
        {a: spent["usd"] for a, spent in by_agent.items()}, {"a": 2 * cost, "b": cost}, "spend"
    )


@_register_check
async def check_pattern_limit_counts_all_matching_tools(store: Store) -> None:
    limits = {"calls_per_tool:search_*": 2}
    tools = ("search_web", "search_news", "search_web", "fetch")
    reservations = [
        _build_reservation(str(index), {f"calls_per_tool:{t}": 1}, **limits)
        for index, t in enumerate(tools)
    ]
    _assert_equal(
        [await store.reserve(reservation) for reservation in reservations],
        [True, True, False, True],
        "the reservations",
    )


@_register_check
async def check_expired_reservation_counts_as_spent(store: Store) -> None:
    await store.reserve(replace(_build_reservation("a", {"tokens": 60}, tokens=100), lease=0.01))
    await anyio.sleep(0.05)
    await _assert_balance(store, spent={"tokens": 60})
    _assert_equal(
        (await store.balance("budget")).by_agent, {"agent": {"tokens": 60}}, "spend by agent"
    )
    _assert_equal(
        await store.reserve(_build_reservation("b", {"tokens": 41}, tokens=100)),
        False,
        "a reservation 1 over the limit",
    )
    await store.settle("a", {"tokens": 5})
    await _assert_balance(store, spent={"tokens": 5})


@_register_check
async def check_renew_restarts_lease(store: Store) -> None:
    await store.reserve(replace(_build_reservation("a", {"tokens": 60}, tokens=100), lease=0.6))
    await anyio.sleep(0.65)
    await store.renew("a")
    await _assert_balance(store, reserved={"tokens": 60})


def _build_entry(text: str) -> Entry:
    return Steered(run_id="run", text=text)


def _build_run_started(run_id: str) -> RunStarted:
    return RunStarted(run_id=run_id, name="agent", prompt=Message.user("Go."))


def _build_run_opened(run_id: str, at: float = 0.0) -> Entry:
    limits: dict[str, Amount] = {"usd": Decimal("0.1"), "turns": 3}
    return RunOpened(
        run_id=run_id, at=at, writer="w", model="m", instructions="", tools=(), limits=limits
    )


def _build_run_stopped(run_id: str, at: float = 0.0) -> Entry:
    detail = LimitDetail("usd", Decimal("0.1"), Decimal("0.09"), "run:run")
    termination = Termination(TerminationKind.BUDGET_EXHAUSTED, "Spent.", detail)
    return RunStopped(run_id=run_id, at=at, termination=termination, usage=_USAGE)


def _build_reservation(reservation_id: str, amount: Spend, **limits: Amount) -> Hold:
    return Hold(reservation_id, "agent", amount, {"budget": limits})


async def _try_append(store: Store, revision: int, entry: Entry) -> bool:
    try:
        await store.append("run", revision, [entry])
    except Conflict:
        return False
    return True


async def _run_concurrently[T](calls: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    results: dict[int, T] = {}

    async def collect_result(index: int, call: Callable[[], Awaitable[T]]) -> None:
        results[index] = await call()

    async with anyio.create_task_group() as group:
        for index, call in enumerate(calls):
            group.start_soon(collect_result, index, call)
    return [results[index] for index in sorted(results)]


async def _assert_balance(
    store: Store, name: str = "budget", *, spent: Spend | None = None, reserved: Spend | None = None
) -> None:
    balance = await store.balance(name)
    _assert_equal(_drop_zero_amounts(balance.spent), spent or {}, f"the spent amount of {name!r}")
    _assert_equal(
        _drop_zero_amounts(balance.held), reserved or {}, f"the reserved amount of {name!r}"
    )


def _drop_zero_amounts(amounts: Mapping[str, Amount]) -> Spend:
    return {key: amount for key, amount in amounts.items() if amount}


def _assert_equal(actual: object, expected: object, label: str) -> None:
    if actual != expected:
        short_repr = Repr()
        short_repr.maxstring = short_repr.maxother = 400
        raise AssertionError(
            f"{label}: expected {short_repr.repr(expected)}, got {short_repr.repr(actual)}"
        )

"""Shared budgets in SQL. Each has running totals, so no write reads other runs' reservations.

Amounts are stored as JSON, with money as decimal strings. All arithmetic on them is in Python.
"""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from pydantic_core import from_json, to_json

from agentloop.store import Balance, Hold
from agentloop.stores.database import Transaction
from agentloop.values.budget import Amount, Spend, add_spend


def get_balance(db: Transaction, name: str) -> Balance:
    """Return the balance of the budget `name`, with expired reservations counted as spent."""
    totals = _load_totals(db, name)
    expired_query = (
        f"SELECT agent, amount FROM agentloop_holds WHERE budget = ? AND expires <= {db.now_sql}"
    )
    for agent, amount_json in db.execute(expired_query, name).fetchall():
        amount = _parse_amounts(from_json(amount_json))
        _apply_settlement(totals, agent, reserved=amount, spent=amount)
    return totals


def add_reservation(db: Transaction, reservation: Hold) -> bool:
    _lock_reservation(db, reservation.id)
    if db.execute("SELECT 1 FROM agentloop_holds WHERE id = ?", reservation.id).fetchall():
        return True
    totals_by_name = _lock_and_load_totals(db, reservation.limits)
    if not reservation.fits(totals_by_name):
        return False
    insert = f"INSERT INTO agentloop_holds VALUES (?, ?, ?, ?, ?, {db.now_sql} + ?)"
    amount_json, lease = to_json(dict(reservation.amount)).decode(), reservation.lease
    for name, totals in totals_by_name.items():
        db.execute(insert, reservation.id, name, reservation.agent, amount_json, lease, lease)
        add_spend(totals.held, reservation.amount)
        _save_totals(db, name, totals)
    return True


def renew_reservation(db: Transaction, reservation_id: str) -> None:
    update = f"UPDATE agentloop_holds SET expires = {db.now_sql} + lease WHERE id = ?"
    db.execute(update, reservation_id)


def settle_reservation(db: Transaction, reservation_id: str, spend: Spend) -> None:
    _lock_reservation(db, reservation_id)  # a cancelled `add_reservation` may still be committing
    query = "SELECT budget, agent, amount FROM agentloop_holds WHERE id = ?"
    rows = db.execute(query, reservation_id).fetchall()
    db.execute("DELETE FROM agentloop_holds WHERE id = ?", reservation_id)
    totals_by_name = _lock_and_load_totals(db, [name for name, _, _ in rows])
    for name, agent, amount_json in rows:
        reserved = _parse_amounts(from_json(amount_json))
        _apply_settlement(totals_by_name[name], agent, reserved=reserved, spent=spend)
        _save_totals(db, name, totals_by_name[name])


def _apply_settlement(totals: Balance, agent: str, *, reserved: Spend, spent: Spend) -> None:
    add_spend(totals.held, reserved, -1)
    for key in reserved:
        if not totals.held[key]:
            del totals.held[key]
    add_spend(totals.spent, spent)
    add_spend(totals.by_agent.setdefault(agent, {}), spent)


def _lock_reservation(db: Transaction, reservation_id: str) -> None:
    # Workers on different releases can share a database, so lock names must not change.
    db.acquire_lock(f"hold {reservation_id}")


def _lock_and_load_totals(db: Transaction, names: Iterable[str]) -> dict[str, Balance]:
    for name in (sorted_names := sorted(names)):  # a global lock order prevents deadlocks
        db.acquire_lock(f"budget {name}")
    return {name: _load_totals(db, name) for name in sorted_names}


def _load_totals(db: Transaction, name: str) -> Balance:
    """Return the stored totals. `held` includes every unsettled reservation, even if expired."""
    row = db.execute("SELECT totals FROM agentloop_budgets WHERE name = ?", name).fetchone()
    if row is None:
        return Balance()
    stored = from_json(row[0])
    by_agent = {agent: _parse_amounts(spent) for agent, spent in stored["by_agent"].items()}
    return Balance(_parse_amounts(stored["spent"]), _parse_amounts(stored["held"]), by_agent)


def _save_totals(db: Transaction, name: str, totals: Balance) -> None:
    upsert = """INSERT INTO agentloop_budgets VALUES (?, ?)
        ON CONFLICT (name) DO UPDATE SET totals = excluded.totals"""
    db.execute(upsert, name, to_json(totals).decode())


def _parse_amounts(stored: dict[str, Any]) -> dict[str, Amount]:
    return {
        key: value if isinstance(value, int) else Decimal(value) for key, value in stored.items()
    }

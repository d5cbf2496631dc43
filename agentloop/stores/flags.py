"""Permanent flags in SQL, for `Store.remember` and `Store.remembers`."""

from agentloop.stores.database import Transaction, hash_key


def set_flag(db: Transaction, key: str, setter_id: str) -> bool:
    """Set the flag `key`, and return whether `setter_id` set it first. This is idempotent."""
    insert = "INSERT INTO agentloop_marks VALUES (?, ?) ON CONFLICT DO NOTHING"
    db.execute(insert, hash_key(key), setter_id)
    return get_setter_id(db, key) == setter_id


def get_setter_id(db: Transaction, key: str) -> str | None:
    cursor = db.execute("SELECT setter FROM agentloop_marks WHERE digest = ?", hash_key(key))
    return next((setter_id for (setter_id,) in cursor.fetchall()), None)

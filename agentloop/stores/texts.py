"""Large texts in SQL. A text is stored in chunks, so a range read loads only the chunks in it."""

from agentloop.stores.database import Transaction, hash_key

CHUNK_CHARACTERS = 16_384
_MAX_OFFSET = 1 << 60  # larger than any text, and within a 64-bit SQL integer


def put_text(db: Transaction, run_id: str, key: str, text: str) -> None:
    digest = hash_key(key)
    db.acquire_lock(f"texts {run_id}")
    db.execute("DELETE FROM agentloop_texts WHERE run_id = ? AND digest = ?", run_id, digest)
    for index, start in enumerate(range(0, len(text) or 1, CHUNK_CHARACTERS)):
        chunk = text[start : start + CHUNK_CHARACTERS].encode()
        db.execute("INSERT INTO agentloop_texts VALUES (?, ?, ?, ?)", run_id, digest, index, chunk)


def get_text(db: Transaction, run_id: str, key: str, start: int, length: int | None) -> str | None:
    start = min(start, _MAX_OFFSET)
    end = _MAX_OFFSET if length is None else min(start + length, _MAX_OFFSET)
    query = """SELECT content FROM agentloop_texts
        WHERE run_id = ? AND digest = ? AND part BETWEEN ? AND ? ORDER BY part"""
    digest = hash_key(key)
    first_index, last_index = start // CHUNK_CHARACTERS, end // CHUNK_CHARACTERS
    if rows := db.execute(query, run_id, digest, first_index, last_index).fetchall():
        text: str = b"".join([chunk for (chunk,) in rows]).decode()
        return text[start % CHUNK_CHARACTERS :][: end - start]
    return "" if db.execute(query, run_id, digest, 0, 0).fetchall() else None


def delete_texts(db: Transaction, run_id: str) -> bool:
    db.acquire_lock(f"texts {run_id}")
    return db.execute("DELETE FROM agentloop_texts WHERE run_id = ?", run_id).rowcount > 0

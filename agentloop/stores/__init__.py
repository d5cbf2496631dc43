"""Implementations of `Store`: in memory, on SQLite and on PostgreSQL."""

from agentloop.memory_store import MemoryStore
from agentloop.stores.durable import PostgresStore, SqliteStore

__all__ = ["MemoryStore", "PostgresStore", "SqliteStore"]

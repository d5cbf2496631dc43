"""Store creation and fault injection. A location is a DSN or a SQLite file path."""

import os
import resource
import sqlite3
from contextlib import closing, contextmanager

import psycopg

from agentloop.events import Steered
from agentloop.stores import PostgresStore, SqliteStore


def create_store(location, **options):
    return (PostgresStore if "://" in str(location) else SqliteStore)(location, **options)


def create_schema_dsn(postgres):
    """Create an empty schema, which is much faster than a database, and return its DSN."""
    schema = f"test_{os.urandom(6).hex()}"
    execute_sql(postgres.dsn, f"CREATE SCHEMA {schema}")
    return f"{postgres.dsn}?options=-csearch_path%3D{schema}"


def create_store_location(kind, request):
    if kind == "postgres":
        return create_schema_dsn(request.getfixturevalue("postgres"))
    return str(request.getfixturevalue("tmp_path_factory").mktemp("store") / "runs.db")


def execute_sql(location, sql):
    """Execute `sql` on a separate connection, bypassing the store, and return any rows."""
    connect = psycopg.connect if "://" in str(location) else sqlite3.connect
    with closing(connect(location)) as connection:
        cursor = connection.execute(sql)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
        return rows


def build_entry(text, run_id="run"):
    return Steered(run_id=run_id, text=str(text))


@contextmanager
def lock_sqlite_file(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: in the block, writes beyond `max_bytes` in any file fail."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

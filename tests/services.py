"""Real servers on loopback, started and stopped by the tests that use them."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

lazy import psycopg

CACHE_DIRECTORY = Path(__file__).parents[1] / ".cache"
STARTUP_TIMEOUT_SECONDS = 60


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def find_program(name, *directories):
    """Return the path of the executable `name`, searching `directories` and then PATH, or None."""
    return shutil.which(name, path=os.pathsep.join([*map(str, directories), *os.get_exec_path()]))


class Daemon:
    """A server process that is ready on entering the block and stopped on exit."""

    def __init__(self, command, *, is_ready, **popen_options):
        self._command = [str(argument) for argument in command]
        self._is_ready = is_ready
        self._popen_options = popen_options

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, **self._popen_options
            )
            try:
                self._wait_until_ready(log)
            except BaseException:
                self.stop()
                raise

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # on SIGTERM, PostgreSQL waits for its clients
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _wait_until_ready(self, log):
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                output = log.read().decode(errors="replace")
                raise RuntimeError(f"{self._command[0]} did not start:\n{output[-4000:]}")
            time.sleep(0.05)


def _is_command_successful(*command, env=None):
    return subprocess.run(command, capture_output=True, env=env).returncode == 0


class Postgres:
    """A running PostgreSQL server. `dsn` connects to its `postgres` database, as the superuser."""

    def __init__(self, port, daemon):
        self.port = port
        self.dsn = self._build_dsn("postgres")
        self._daemon = daemon
        self._database_numbers = itertools.count()

    def create_database(self):
        """Create an empty database and return its DSN."""
        name = f"test_{next(self._database_numbers)}"
        with psycopg.connect(self.dsn, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._build_dsn(name)

    @contextmanager
    def stop_temporarily(self):
        """Stop the server for the duration of the block, then restart it on the same port."""
        self._daemon.stop()
        try:
            yield
        finally:
            self._daemon.start()

    def restart(self):
        self._daemon.stop()
        self._daemon.start()

    def _build_dsn(self, database):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"


def find_postgres():
    """Return the directory of PostgreSQL's executables, or None. Debian omits it from PATH."""
    initdb = find_program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin")))
    return initdb and Path(initdb).resolve().parent


@contextmanager
def serve_postgres(bin_directory):
    port = find_free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory(prefix="postgres-") as data_directory:
        if user:
            shutil.chown(data_directory, user)
        initdb = [bin_directory / "initdb", "-D", data_directory, "-U", "postgres", "-A", "trust"]
        initdb += ["--no-sync", "--encoding=UTF8", "--no-locale"]
        subprocess.run(initdb, user=user, cwd=data_directory, stdout=subprocess.DEVNULL, check=True)
        address = ["-h", "127.0.0.1", "-p", str(port)]
        options = ["-D", data_directory, "-k", data_directory, "-N", 300]
        with Daemon(
            [bin_directory / "postgres", *options, *address],
            is_ready=lambda: _is_command_successful(bin_directory / "pg_isready", *address),
            user=user,
            cwd=data_directory,
        ) as daemon:
            yield Postgres(port, daemon)


class Temporal:
    """A running Temporal development server, with the namespace `default`."""

    def __init__(self, port):
        self.address = f"127.0.0.1:{port}"


def find_recent_git():
    """Return the path of a git that has `git config list`, which mcp-server-git needs, or None."""
    git = find_program("git", CACHE_DIRECTORY / "git" / "bin")
    probe = git and subprocess.run([git, "config", "list"], capture_output=True)
    return git if probe and probe.returncode == 0 else None


def find_temporal():
    return find_program("temporal", CACHE_DIRECTORY / "temporal" / "bin")


@contextmanager
def serve_temporal(program):
    port = find_free_port()
    temporal = Temporal(port)
    offline_env = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    no_user_config = ("--disable-config-file", "--disable-config-env")
    command = [
        *(program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port),
        *("--dynamic-config-value", "frontend.enableServerVersionCheck=false", *no_user_config),
    ]
    probe = [program, "workflow", "list", "--address", temporal.address, *no_user_config]
    with Daemon(
        command, is_ready=lambda: _is_command_successful(*probe, env=offline_env), env=offline_env
    ):
        yield temporal

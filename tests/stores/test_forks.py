"""An open store across `os.fork`. The scenarios and their assertions are in `fork_worker`."""

import subprocess

import pytest

from tests.durability.processes import spawn_python


def run_scenario(scenario, location):
    """Return the exit status and the standard error."""
    options = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]
    arguments = ["-m", "tests.stores.fork_worker", scenario, location]
    with spawn_python(*options, *arguments, stderr=subprocess.PIPE) as process:
        _, errors = process.communicate()
    return process.returncode, errors


@pytest.mark.parametrize(
    "scenario", ["share_with_children", "outlive_parent_connection", "fork_during_transactions"]
)
def test_sql_store_works_in_parent_and_children(location, scenario):
    assert run_scenario(scenario, location) == (0, "")


def test_child_inherits_an_unlocked_copy_of_a_memory_store():
    assert run_scenario("fork_during_transactions", "memory") == (0, "")

"""Invariant 7: no secret reaches a request, an entry, an event or a result."""

from tests.simulation.world import SECRET_PREFIX, Invariant


def check_value(world, description, value):
    """Search for the secrets' common prefix, so that a truncated secret is found too."""
    if "secret" in world.injected_faults and SECRET_PREFIX in (text := repr(value)):
        index = text.index(SECRET_PREFIX)
        message = f"A secret reached {description}: {text[max(index - 80, 0) : index + 40]}"
        world.add_violation(Invariant.SECRETS, message)


def check_worker(worker):
    check_value(worker.world, "an entry", worker.written_entries)
    check_value(worker.world, "an event", worker.events)
    check_value(worker.world, "a result", worker.result)

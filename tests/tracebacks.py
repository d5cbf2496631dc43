"""Traceback formatting with frame locals, as in Sentry or rich."""

from traceback import TracebackException


def format_traceback_with_locals(error):
    """Format the traceback below the test's own frame, with each frame's local variables."""
    traceback = error.__traceback__.tb_next
    return "".join(TracebackException(type(error), error, traceback, capture_locals=True).format())

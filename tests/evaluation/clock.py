"""A clock for deadlines, so that a test's outcome does not depend on the machine's speed."""

from contextlib import contextmanager

from ldai._concurrency import call_context, scheduler


def advance_clock_when(monkeypatch, condition, seconds=1000, cleanup_seconds=20):
    """Stop the clock of all deadlines, and move it forward by `seconds` once `condition()` holds.

    A scheduler reads the clock again after each timeout, so use a short one.
    """
    monkeypatch.setattr(call_context, "perf_counter", lambda: seconds if condition() else 0)
    monkeypatch.setattr(scheduler, "_CLEANUP_SECONDS", cleanup_seconds)


@contextmanager
def throttle_call(is_throttled):
    """Count the block as throttle time, and set the event `is_throttled` inside it."""
    with call_context.get_call_context().deadline.track_throttle_time():
        is_throttled.set()
        yield

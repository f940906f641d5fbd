"""Delays a fork until this process's SQLite connections are closed, as it corrupts their locks."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ldai._concurrency.lifecycle import register_around_fork, register_for_reset_after_fork

_MAX_FORK_DELAY_SECONDS = 8


class ForkGuard:
    """Counts the open SQLite connections of this process."""

    def __init__(self) -> None:
        self.reset_after_fork()
        register_for_reset_after_fork(self)
        register_around_fork(self._before_fork, lambda: self._lock.release())

    def reset_after_fork(self) -> None:
        """Start with no connections."""
        self._lock = threading.Lock()
        self._connections: set[object] = set()

    @contextmanager
    def track_connection(self) -> Iterator[None]:
        """Delay forks while the block runs."""
        token = object()
        with self._lock:
            self._connections.add(token)
        try:
            yield
        finally:
            self._connections.discard(token)

    def _before_fork(self) -> None:
        self._lock.acquire()
        deadline = time.monotonic() + _MAX_FORK_DELAY_SECONDS
        while self._connections and time.monotonic() < deadline:
            time.sleep(0.001)


fork_guard = ForkGuard()

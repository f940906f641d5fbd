"""Delivers a burst of events that would overflow the base client's buffers."""

import threading
from collections import deque
from collections.abc import Sequence
from time import monotonic, sleep

lazy from ldclient import Config

from ldai._concurrency.lifecycle import start_daemon_thread
from ldai._logging import RateLimitedLogger, log
from ldai.tracker._base_client import Event, get_batch_size, post_events

MAX_QUEUED_EVENTS = 100_000
"""The limit for scores, and separately for other events."""

_MAX_SENDERS = 8
_BATCHING_DELAY_SECONDS = 0.25
_POLL_SECONDS = 0.01
# Longer than the base SDK's default read timeout, so `drain` outlasts any post that can succeed.
_DRAIN_TIMEOUT_SECONDS = 20
# A faster producer, such as a backfill, would leave the senders too little of the GIL.
_MAX_EVENTS_PER_SECOND = 32_000
_MAX_DELAY_SECONDS = 0.05


class BurstQueue:
    """A bounded, thread-safe queue of events, with sender threads that start on demand.

    An event leaves the queue only when a sender takes it, so neither a slow endpoint nor a slow
    machine loses one. Scores are sent first.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._batch_size = get_batch_size(config)
        self._scores: deque[Event] = deque()
        self._metrics: deque[Event] = deque()
        self._lock = threading.RLock()
        self._sender_count = 0
        self._accepted_at = 0.0
        self._conforms_at = 0.0
        self._warnings = RateLimitedLogger(60)

    def __len__(self) -> int:
        return len(self._scores) + len(self._metrics)

    def put(self, events: Sequence[Event], is_score: bool) -> None:
        """Queue `events`, or drop them with a warning if the queue is full."""
        queue = self._scores if is_score else self._metrics
        if len(queue) >= MAX_QUEUED_EVENTS:
            self._warnings.warn("Some events were dropped: %d are queued.", MAX_QUEUED_EVENTS)
            return
        with self._lock:
            queue.extend(events)
            duration = len(events) / _MAX_EVENTS_PER_SECOND
            self._conforms_at = max(self._conforms_at, monotonic()) + duration
            if self._sender_count < min(_MAX_SENDERS, 1 + len(self) // self._batch_size):
                start_daemon_thread(self._send_batches, "ldai-events")
                self._sender_count += 1

    def get_delay_seconds(self) -> float:
        """Return how long a producer above the maximum rate should pause, once half full.

        The delay does not grow with the backlog, so a failing endpoint slows no request.
        """
        if len(self) < MAX_QUEUED_EVENTS / 2:
            return 0
        now = monotonic()
        self._conforms_at = min(self._conforms_at, now + _MAX_DELAY_SECONDS)
        delay = self._conforms_at - now
        return delay if delay > _MAX_DELAY_SECONDS / 2 else 0

    def drain(self) -> None:
        """Wait until the queue is empty, for as long as LaunchDarkly keeps accepting posts."""
        started_at = monotonic()
        # It polls, because under gevent a condition does not wake a waiter on another thread.
        while self._sender_count:
            if monotonic() - max(started_at, self._accepted_at) > _DRAIN_TIMEOUT_SECONDS:
                log.warning("The last events may be lost: LaunchDarkly accepts no posts.")
                return
            sleep(_POLL_SECONDS)

    def _send_batches(self) -> None:
        while batch := self._take_batch():
            try:
                if post_events(self._config, batch):
                    self._accepted_at = monotonic()
            except Exception as error:  # A sender that ended here would still be counted.
                log.warning("%d events were dropped: %s.", len(batch), type(error).__name__)

    def _take_batch(self) -> list[Event]:
        """Return the next batch. If it is empty, the calling sender must stop."""
        if 0 < len(self) < self._batch_size:
            sleep(_BATCHING_DELAY_SECONDS)
        with self._lock:
            count = min(len(self), self._batch_size)
            if not count:
                self._sender_count -= 1
            return [(self._scores or self._metrics).popleft() for _ in range(count)]

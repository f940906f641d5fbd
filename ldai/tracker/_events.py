"""Event sinks: every event passes through one, which keeps the base SDK's buffers within bounds."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic, sleep
from typing import Any, Self, cast

lazy from ldclient import Context

from ldai._concurrency.event_loop import get_running_loop
from ldai._concurrency.lifecycle import (
    ShutdownStage,
    register_for_reset_after_fork,
    register_shutdown_hook,
)
from ldai._version import __version__
from ldai.models import JudgeResult
from ldai.tracker._base_client import (
    create_event,
    get_base_config,
    get_batch_size,
    post_events,
    to_event_context,
)
from ldai.tracker._event_values import build_score_events
lazy from ldai.tracker._burst_queue import BurstQueue

type Metrics = Sequence[tuple[str, float]]
"""The names and values of events that share a context and data."""

_DEFAULT_BATCH_SIZE = 2_500
# At this interval the base client's five senders and its buffer outlast posts of 10 seconds.
_MIN_BATCH_SECONDS = 2
# Longer than two attempts at a post, so the base client has recovered from the burst by then.
_BURST_COOLDOWN_SECONDS = 60
# The base SDK makes two attempts, one second apart.
_SCORE_POST_TIMEOUT_SECONDS = 4

events_suppressed = ContextVar("ldai_events_suppressed", default=False)


@contextmanager
def suppress_events() -> Iterator[None]:
    """Send no events from inside the block, so that an experiment does not affect live metrics.

    It covers this thread or task, and the tasks and judge calls started from it. Other requests
    are still recorded, and a tracker's `get_summary` still works.

    Example:
        with suppress_events():
            judge.evaluate("2 + 2?", "4")
    """
    with events_suppressed.set(True):
        yield


class EventSink(ABC):
    """Passes events to one base client. All AI clients over that client share the sink.

    The base client drops events that do not fit its buffers, and does not expose their depth. So
    the sink counts the entries that it adds, and flushes after each batch. Once a batch fills too
    quickly for that to be safe, it sends events through a `BurstQueue` until the burst is over.
    """

    def __init__(self, ld_client: Any) -> None:
        self.ld_client = ld_client
        self._has_announced = False
        config = get_base_config(ld_client)
        self._batch_size = get_batch_size(config) if config else _DEFAULT_BATCH_SIZE
        # Only the default event processor has an endpoint to post to.
        uses_default_processor = (
            config and config.send_events and not (config.offline or config.event_processor_class)
        )
        self._config = config if uses_default_processor else None
        self._last_contexts: tuple[Context, Context] = (None, None)  # type: ignore[assignment]
        self.reset_after_fork()
        register_for_reset_after_fork(self)

    def reset_after_fork(self) -> None:
        """Discard the parent process's state."""
        self._burst_queue: BurstQueue | None = None
        self._burst_ends_at = 0.0
        self._burst_lock = threading.RLock()
        self._entry_count = 0
        self._batch_started_at = monotonic()

    @classmethod
    def for_client(cls, ld_client: object) -> Self:
        """Return the sink of `ld_client`, creating it on first use."""
        return cast(Self, sinks.get(ld_client) or sinks.add(cls(ld_client)))

    def announce(self) -> None:
        """Send the event that identifies this SDK, once for each base client."""
        if self._has_announced or events_suppressed.get():
            return
        self._has_announced = True
        context = Context.builder("ld-internal-tracking").kind("ld_ai").anonymous(True).build()
        info = {"aiSdkName": "ldai-sdk", "aiSdkVersion": __version__, "aiSdkLanguage": "python"}
        self.send("$ld:ai:sdk:info", context, info)

    def get_event_context(self, context: Context) -> Context:
        """Return `to_event_context(context)`, computed once for a request's several calls."""
        last_context, event_context = self._last_contexts
        if context is not last_context:
            event_context = to_event_context(context)
            self._last_contexts = context, event_context
            self._entry_count += 1  # Its index event.
        return event_context

    def send(self, name: str, context: Context, data: object, value: float = 1) -> None:
        """Send the usage event of a lookup."""
        self._entry_count += 1  # Its flag evaluation, which always goes to the base client.
        self.record(context, data, ((name, value),))

    def record(
        self, context: Context, data: object, metrics: Metrics, is_score: bool = False
    ) -> None:
        """Send a run's events. Scores have priority in a burst."""
        if events_suppressed.get():
            return
        context = self.get_event_context(context)
        queue = self._burst_queue
        if queue is not None and monotonic() < self._burst_ends_at and context.valid:
            events = [create_event(name, context, data, value) for name, value in metrics]
            queue.put(events, is_score)
            # A sleep on an event loop would block every request that it serves.
            if (delay := queue.get_delay_seconds()) and get_running_loop() is None:
                sleep(delay)
        else:
            for name, value in metrics:
                self._track(name, context, data, value)
            self._entry_count += len(metrics)
        if self._entry_count >= self._batch_size:
            self._entry_count = 0
            self._end_batch()

    def post_scores(
        self, context: Context, run_data: Mapping[str, Any], results: Iterable[JudgeResult]
    ) -> bool:
        """Send scores in a request of their own, and block for up to 9 seconds for the response.

        Returns:
            `False` if LaunchDarkly did not accept them. A custom event processor gives no
            response, so it counts as accepting.
        """
        scores = build_score_events(dict(run_data), results)
        if not scores or events_suppressed.get():
            return True
        if self._config is None or not context.valid:
            for name, data, score in scores:
                self.record(context, data, [(name, score)], is_score=True)
            self.flush()
            return True
        context = self.get_event_context(context)
        events = [create_event(name, context, data, score) for name, data, score in scores]
        return post_events(self._config, events, _SCORE_POST_TIMEOUT_SECONDS)

    def drain(self) -> None:
        """Wait until the events of a burst are delivered."""
        self._burst_ends_at = 0.0
        if self._burst_queue is not None:
            self._burst_queue.drain()

    @abstractmethod
    def flush(self) -> None:
        """Start delivery without waiting for it."""

    @abstractmethod
    def deliver_at_exit(self) -> None:
        """Wait for delivery, if this kind of client can still deliver."""

    @abstractmethod
    def _track(self, name: str, context: Context, data: object, value: float) -> None:
        """Pass an event to the base client."""

    @abstractmethod
    def _drain_before_close(self) -> None:
        """Make the base client's `close` call `drain`. The base client has no hook for it."""

    def _end_batch(self) -> None:
        self.flush()
        with self._burst_lock:
            started_at, self._batch_started_at = self._batch_started_at, monotonic()
            if not self._config or self._batch_started_at - started_at >= _MIN_BATCH_SECONDS:
                return
            self._burst_ends_at = self._batch_started_at + _BURST_COOLDOWN_SECONDS
            if self._burst_queue is None:
                self._drain_before_close()
                # For a `close` that was bound earlier, as `atexit.register(ld_client.close)` is.
                register_shutdown_hook(ShutdownStage.EVENTS, _drain_sinks)
                self._burst_queue = BurstQueue(self._config)


class BlockingSink(EventSink):
    """The sink for `LDClient`."""

    def flush(self) -> None:
        self.ld_client.flush()

    def deliver_at_exit(self) -> None:
        self.ld_client.close()

    def _track(self, name: str, context: Context, data: object, value: float) -> None:
        self.ld_client.track(name, context, data, value)

    def _drain_before_close(self) -> None:
        close_client = self.ld_client.close

        def close() -> None:
            self.drain()
            close_client()

        self.ld_client.close = close


class SinkRegistry:
    """The sinks in use, one for each base client."""

    def __init__(self) -> None:
        self._by_client: weakref.WeakValueDictionary[int, EventSink] = weakref.WeakValueDictionary()
        # A sink must outlive an AI client made for one request, and still exist at exit.
        self._most_recent: deque[EventSink] = deque(maxlen=64)

    def get(self, ld_client: object) -> EventSink | None:
        """Return the sink of `ld_client`, if it has one."""
        return self._by_client.get(id(ld_client))

    def add(self, sink: EventSink) -> EventSink:
        """Register `sink` unless its client already has one, and return the registered one."""
        registered = self._by_client.setdefault(id(sink.ld_client), sink)
        if registered is sink:
            self._most_recent.append(sink)
        return registered

    def __iter__(self) -> Iterator[EventSink]:
        # `valuerefs` copies atomically, so other threads may add sinks meanwhile.
        return filter(None, (reference() for reference in self._by_client.valuerefs()))


def _drain_sinks(timeout: float | None) -> None:
    for sink in sinks:
        sink.drain()


sinks = SinkRegistry()

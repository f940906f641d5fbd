"""Delays one model's requests to stay within its rate limit, from any thread or event loop.

Each priority has its own schedule. Interactive requests and their responses count in both, and
background ones only in their own, so a background call never makes an interactive one wait.
"""

import asyncio
import heapq
import math
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from itertools import count
from typing import NamedTuple

from ldai._concurrency.call_context import Priority
from ldai._concurrency.event_loop import get_sdk_loop
from ldai.providers._adapters.rate_limit_headers import RateLimitStatus
from ldai.providers._rate_estimator import MIN_BACKOFF_SECONDS, AdaptiveRateEstimator

MAX_HEADER_DELAY_SECONDS = 60.0

# The fraction of a bucket that background requests leave unused, with and without recent
# interactive requests. It does not apply to buckets that refill slowly, such as daily ones.
_ACTIVE_RESERVE, _IDLE_RESERVE = 0.2, 0.02
_MAX_RESERVE_RESET_SECONDS = 120.0
# A 429 is attributed to background traffic for this many interactive requests after each
# background request, up to the maximum.
_ATTRIBUTED_PER_REQUEST, _MAX_ATTRIBUTED = 4, 50
# After an interactive request's 429, background requests pause this long, so that its retry fits.
_PAUSE_SECONDS = 1.0
_RATE_LIMITED_EXPIRY_SECONDS = 15.0

type _SentCounts = tuple[int, int]
"""The numbers of requests and of input tokens that have been charged to a schedule."""


class Permit(NamedTuple):
    """The permission to send one request.

    Attributes:
        sequence_number: Orders all of the model's requests.
        sent_counts: For each priority's schedule, its counts with this request included.
    """

    sequence_number: int
    priority: Priority
    sent_counts: tuple[_SentCounts, _SentCounts]


class _PrioritySchedule:
    """One priority's view of the limit: an estimated rate, and the latest rate limit headers."""

    def __init__(self) -> None:
        self.estimator = AdaptiveRateEstimator()
        self.sent_counts = self.sent_counts_at_headers = (0, 0)
        self.statuses: Sequence[RateLimitStatus] = ()
        self.headers_received_at = 0.0

    def charge_request(self, sequence_number: int, token_count: int) -> None:
        self.sent_counts = (sequence_number, self.sent_counts[1] + token_count)


class RateSchedule:
    """Decides when a request can be sent. It has no clock, lock or queue."""

    def __init__(self) -> None:
        self._schedules = (_PrioritySchedule(), _PrioritySchedule())  # Indexed by priority.
        self._attributed_count = 0

    def get_send_time(self, now: float, priority: Priority, token_count: int) -> float:
        """Return the earliest time for a request with `token_count` input tokens."""
        next_send_at = self._schedules[priority].estimator.next_send_at
        return max(next_send_at, self.get_refill_time(now, priority, token_count))

    def get_refill_time(self, now: float, priority: Priority, token_count: int) -> float:
        """Return the time at which the buckets in the rate limit headers allow a request."""
        schedule, reserve, seconds = self._schedules[priority], 0.0, 0.0
        if priority is Priority.BACKGROUND:
            reserve = _ACTIVE_RESERVE if schedule.estimator.is_yielding(now) else _IDLE_RESERVE
        for status in schedule.statuses:
            fraction = reserve if status.reset_seconds <= _MAX_RESERVE_RESET_SECONDS else 0
            spent = map(
                operator.sub, schedule.sent_counts, schedule.sent_counts_at_headers, strict=True
            )
            seconds = max(seconds, status.get_refill_seconds(token_count, fraction, *spent))
        return schedule.headers_received_at + min(seconds, MAX_HEADER_DELAY_SECONDS)

    def record_request(
        self, now: float, priority: Priority, token_count: int, *, was_delayed: bool
    ) -> Permit:
        """Count a request that is sent at `now`."""
        interactive, background = self._schedules
        number = self._schedules[priority].estimator.record_request(now, was_delayed=was_delayed)
        if priority is Priority.INTERACTIVE:
            interactive.charge_request(number, token_count)
            number = background.estimator.record_priority_request(now)
            self._attributed_count = max(self._attributed_count - 1, 0)
        else:
            self._attributed_count = min(
                self._attributed_count + _ATTRIBUTED_PER_REQUEST, _MAX_ATTRIBUTED
            )
        background.charge_request(number, token_count)
        return Permit(number, priority, (interactive.sent_counts, background.sent_counts))

    def record_headers(
        self, now: float, permit: Permit, statuses: Sequence[RateLimitStatus]
    ) -> None:
        """Replace the known buckets, unless a later request has already reported them."""
        for index in range(permit.priority, len(self._schedules)):
            schedule, sent_counts = self._schedules[index], permit.sent_counts[index]
            if sent_counts >= schedule.sent_counts_at_headers:
                schedule.statuses, schedule.headers_received_at = statuses, now
                schedule.sent_counts_at_headers = sent_counts

    def record_rejection(
        self, now: float, permit: Permit, retry_after: float | None, *, is_starved: bool
    ) -> float:
        """Record a 429, and return the seconds that the rejected call itself must wait."""
        interactive, background = (schedule.estimator for schedule in self._schedules)
        background.record_rejection(now, permit.sequence_number, retry_after, is_starved=is_starved)
        if permit.priority is Priority.INTERACTIVE:
            background.pause_until(now + (retry_after or 0) + _PAUSE_SECONDS)
            if self._attributed_count:
                # Background requests used the capacity, so other interactive ones are not slowed.
                return retry_after or MIN_BACKOFF_SECONDS
            number, _ = permit.sent_counts[Priority.INTERACTIVE]
            interactive.record_rejection(now, number, retry_after, is_starved=is_starved)
        return retry_after or 0


class _QueuedRequest(NamedTuple):
    """A heap entry. The first three fields are its sort key."""

    priority: Priority
    eligible_at: float
    arrival_number: int
    token_count: int
    future: asyncio.Future[Permit]


class RateLimiter:
    """Issues permits on a `RateSchedule`, by priority and then in order of arrival.

    Queued requests are served on the SDK's event loop, so a caller whose own loop is busy does
    not block the others.

    Attributes:
        rate_limited_since: The time of the first 429 after the last accepted request, if any.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.rate_limited_since: float | None = None
        self._clock = clock
        self._lock = threading.Lock()
        self._schedule = RateSchedule()
        self._queue: list[_QueuedRequest] = []
        self._arrival_numbers = count()
        self._timer: asyncio.TimerHandle | None = None
        self._rate_limited_until = self._last_retry_after = 0.0

    def try_acquire(self, priority: Priority, token_count: int) -> Permit | None:
        """Return a permit if the request need not wait."""
        with self._lock:
            now = self._clock()
            if self._queue and self._queue[0].priority <= priority:
                return None
            if now < self._schedule.get_send_time(now, priority, token_count):
                return None
            return self._schedule.record_request(now, priority, token_count, was_delayed=False)

    def enqueue(
        self, priority: Priority, token_count: int, started_at: float
    ) -> asyncio.Future[Permit]:
        """Queue a request of a call that started at `started_at`. Remove it with `cancel`."""
        future: asyncio.Future[Permit] = asyncio.get_running_loop().create_future()
        with self._lock:
            now = self._clock()
            # While a large request waits for its tokens, smaller ones that fit go ahead of it.
            refill_seconds = max(
                0, self._schedule.get_refill_time(now, priority, token_count) - now
            )
            sort_key = (priority, started_at + refill_seconds, next(self._arrival_numbers))
            heapq.heappush(self._queue, _QueuedRequest(*sort_key, token_count, future))
        self._schedule_dispatch()
        return future

    def cancel(self, future: asyncio.Future[Permit]) -> None:
        """Remove a queued request, if it has no permit yet."""
        if future.cancel():
            self._schedule_dispatch()

    def get_delay(self, priority: Priority, token_count: int) -> float:
        """Return the minimum number of seconds until a request can be sent."""
        with self._lock:
            now = self._clock()
            return max(0, self._schedule.get_send_time(now, priority, token_count) - now)

    def record_headers(self, permit: Permit, statuses: Sequence[RateLimitStatus]) -> None:
        """Apply a response's rate limit headers, also to the requests that are already queued."""
        with self._lock:
            self._schedule.record_headers(self._clock(), permit, statuses)
        self._schedule_dispatch()

    def record_rejection(
        self, permit: Permit, retry_after: float | None, *, is_starved: bool
    ) -> float:
        """Record a 429, and return the seconds that the rejected call itself must wait."""
        with self._lock:
            now = self._clock()
            delay = self._schedule.record_rejection(now, permit, retry_after, is_starved=is_starved)
            if self.rate_limited_since is None or now > self._rate_limited_until:
                self.rate_limited_since = now
            next_send_at = max(now + delay, self._schedule.get_send_time(now, permit.priority, 0))
            self._rate_limited_until = next_send_at + _RATE_LIMITED_EXPIRY_SECONDS
            self._last_retry_after = retry_after or 0
            return delay

    def record_acceptance(self) -> None:
        """Record a response other than a 429."""
        self.rate_limited_since = None

    def get_retry_deadline(self, timeout: float) -> float:
        """Return the monotonic time at which continuous 429 responses exceed `timeout` seconds.

        Returns `math.inf` if the endpoint is not currently rate limited.
        """
        since = self.rate_limited_since
        if since is None or self._clock() > self._rate_limited_until:
            return math.inf
        return since + max(timeout, 2 * self._last_retry_after)

    def _schedule_dispatch(self) -> None:
        if self._queue:
            get_sdk_loop().call_soon_threadsafe(self._dispatch_permits, context=Context())

    def _dispatch_permits(self) -> None:
        if self._timer:
            self._timer.cancel()
        with self._lock:
            now = self._clock()
            while self._queue:
                priority, _, _, token_count, future = self._queue[0]
                if not future.done():
                    delay = self._schedule.get_send_time(now, priority, token_count) - now
                    if delay > 0:
                        self._timer = get_sdk_loop().call_later(delay, self._dispatch_permits)
                        return
                    permit = self._schedule.record_request(
                        now, priority, token_count, was_delayed=True
                    )
                    with suppress(RuntimeError):  # Its event loop has closed.
                        future.get_loop().call_soon_threadsafe(_set_permit, future, permit)
                heapq.heappop(self._queue)


def _set_permit(future: asyncio.Future[Permit], permit: Permit) -> None:
    if not future.done():
        future.set_result(permit)

"""Estimates a provider's request rate limit from its HTTP 429 responses.

The provider's bucket is empty at each 429, so the requests accepted between two of them measure
its limit. The rate is set near that, and then increases slowly in case the limit has been raised.
This module has no clock, lock or queue: `_rate_limiter.py` adds those.
"""

import math
from collections import deque
from typing import NamedTuple

# The relative rate increase for each request, and the decrease for each 429.
_INCREASE = 0.007
_DECREASE = 0.2
# The increase while probing, or after a long streak without a 429.
_FAST_INCREASE = 0.14
_LONG_STREAK_SECONDS = 0.9
_MIN_LONG_STREAK, _MAX_LONG_STREAK = 4, 27
# At shorter intervals, many requests are sent before a 429 arrives, so the steps are scaled down.
_FEEDBACK_DELAY_SECONDS = 0.04

# Each time that the rate reaches the limit, a request of a higher priority can be rejected. So
# after one of those, a 429 adds a margin to the interval. The margin shrinks to 0 over the
# recovery period, and the rate hardly increases before its end. That period doubles each time that
# a recovery finds the limit again, so the rate returns quickly after a temporary overload.
_YIELD_SECONDS = 300.0
_YIELD_MARGIN = 0.3
_MIN_RECOVERY_SECONDS, _MAX_RECOVERY_SECONDS = 40.0, 200.0
# Those requests postpone the next request by this many intervals at most, to prevent starvation.
_MAX_YIELDED_INTERVALS = 5

# The accepted rate is measured over this many requests, or else over this many seconds.
_MIN_MEASURED_REQUESTS = 8
_MIN_MEASURED_SECONDS = 0.5

_INITIAL_INTERVAL_SECONDS = 0.1
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 0.0002, 30.0
_LIMIT_EXPIRY_SECONDS = 120.0
_TIMER_TOLERANCE_SECONDS = 0.01

_ISOLATED_REJECTION_DISTANCE = 30
_REJECTIONS_BEFORE_BACKOFF = 3
_REJECTIONS_TO_END_PROBING = 5
MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.12, 4.0


class _Counters(NamedTuple):
    time: float
    accepted_count: int
    rejected_count: int


class AdaptiveRateEstimator:
    """Computes the interval between requests. A rejection is an HTTP 429 response.

    Attributes:
        interval: The seconds between requests. It is 0, or unlimited, until the first rejection.
        next_send_at: The earliest time for the next request.
    """

    def __init__(self) -> None:
        self.interval = 0.0
        self.next_send_at = 0.0
        self._last_scheduled_at = self._last_sent_at = self._yields_until = -math.inf
        self._sent_count = self._rejected_count = 0
        self._last_rejected_number = self._consecutive_rejections = 0
        self._last_rejected_at = 0.0
        self._recovery_seconds = _MIN_RECOVERY_SECONDS
        self._sent_count_at_start = self._sent_count_at_backoff = 0
        self._backoff = MIN_BACKOFF_SECONDS
        self._counters_at_rejections: deque[_Counters] = deque(maxlen=256)
        self._counters_by_second = deque([_Counters(-math.inf, 0, 0)], maxlen=2)
        # Probing increases the rate quickly, and ignores rejections that are not consecutive.
        self._is_probing = False
        self._confirmed_interval = math.inf

    def record_request(self, now: float, *, was_delayed: bool) -> int:
        """Count a request that is sent at `now`, and return its sequence number."""
        self._last_scheduled_at = now
        return self._count_request(now, was_delayed=was_delayed)

    def record_priority_request(self, now: float) -> int:
        """Count a request that uses the same limit without waiting, and return its number."""
        self._yields_until, next_send_at = now + _YIELD_SECONDS, self.next_send_at
        sequence_number = self._count_request(now, was_delayed=now < next_send_at)
        latest = self._last_scheduled_at + _MAX_YIELDED_INTERVALS * self.interval
        self.next_send_at = max(next_send_at, min(self.next_send_at, latest))
        return sequence_number

    def is_yielding(self, now: float) -> bool:
        """Return whether there has recently been a request of a higher priority."""
        return now < self._yields_until

    def record_rejection(
        self, now: float, sequence_number: int, retry_after: float | None, *, is_starved: bool
    ) -> None:
        """Update the estimate for a 429.

        Args:
            now: The current time.
            sequence_number: What `record_request` returned for the rejected request.
            retry_after: The delay that the provider specified, in seconds.
            is_starved: Whether this call is rejected repeatedly, as a large one can be.
        """
        distance = sequence_number - self._last_rejected_number
        if self._is_probing or not self.interval:
            self._recovery_seconds = _MIN_RECOVERY_SECONDS
        elif distance > _ISOLATED_REJECTION_DISTANCE and self._get_recovery(now) > 0.5:
            self._recovery_seconds = min(2 * self._recovery_seconds, _MAX_RECOVERY_SECONDS)
        self._rejected_count += 1
        self._last_rejected_at = now
        self._last_rejected_number = max(sequence_number, self._last_rejected_number)
        if distance > _ISOLATED_REJECTION_DISTANCE:  # A real limit soon causes another.
            self._consecutive_rejections = 0
            if self.interval:
                retry_after = self._compute_pause(sequence_number, retry_after, is_starved)
            self.pause_until(now + (retry_after or 0))
            return
        self._consecutive_rejections = self._consecutive_rejections + 1 if distance <= 1 else 1
        if not self.interval:
            self._sent_count_at_start = self._sent_count
        if sequence_number <= self._sent_count_at_start:  # It was sent before there was a limit.
            self._start_limiting(now, retry_after)
            return

        pause = self._compute_pause(sequence_number, retry_after, is_starved)
        self.pause_until(now + pause)
        if self._is_probing:
            is_confirmed = self._consecutive_rejections >= _REJECTIONS_TO_END_PROBING
            if is_confirmed or pause > 2 * self.interval:
                self._decrease_rate(now)
                self._is_probing, self._confirmed_interval = False, self.interval
        elif self._consecutive_rejections == 1:
            self._decrease_rate(now)
            # An overloaded provider rejects some requests at any rate, which would decrease the
            # rate indefinitely. So probe after a large decrease: a real limit soon ends that.
            self._confirmed_interval = min(self.interval, self._confirmed_interval)
            self._is_probing = self.interval > 3 * self._confirmed_interval
        if pause > self.interval and not self._is_probing:
            self._confirmed_interval = self.interval
        self._save_counters(now)

    def pause_until(self, time: float) -> None:
        """Allow no request before `time`."""
        self.next_send_at = max(self.next_send_at, time)

    def _count_request(self, now: float, *, was_delayed: bool) -> int:
        if (elapsed := now - self._counters_by_second[-1].time) >= 1:
            if elapsed >= 2:
                self._counters_by_second.clear()
            self._counters_by_second.append(self._get_counters(now))
        self._sent_count, self._last_sent_at = self._sent_count + 1, now
        if self.interval:
            if was_delayed:
                self._increase_rate(now)
            elif now > self.next_send_at + 1:  # An idle period does not measure the limit.
                self._counters_at_rejections.clear()
            expiry = 3 * self._recovery_seconds if self.is_yielding(now) else _LIMIT_EXPIRY_SECONDS
            if now > self._last_rejected_at + expiry or self.interval < _MIN_INTERVAL_SECONDS:
                self.interval = 0.0
            self.pause_until(now - _TIMER_TOLERANCE_SECONDS)
            margin = _YIELD_MARGIN * max(0, 1 - self._get_recovery(now))
            self.next_send_at += self.interval * (1 + margin if self.is_yielding(now) else 1)
        return self._sent_count

    @property
    def _accepted_count(self) -> int:
        return self._sent_count - self._rejected_count

    @property
    def _step_scale(self) -> float:
        return min(1.0, self.interval / _FEEDBACK_DELAY_SECONDS)

    def _get_recovery(self, now: float) -> float:
        return (now - self._last_rejected_at) / self._recovery_seconds

    def _get_counters(self, now: float) -> _Counters:
        return _Counters(now, self._accepted_count, self._rejected_count)

    def _save_counters(self, now: float) -> None:
        history = self._counters_at_rejections
        if not history or self._accepted_count > history[-1].accepted_count:
            history.append(self._get_counters(now))

    def _start_limiting(self, now: float, retry_after: float | None) -> None:
        """Pause all requests, and estimate the interval from the last two seconds."""
        start = self._counters_by_second[0]
        accepted_count = self._accepted_count - start.accepted_count
        self._is_probing = accepted_count < 10
        if self._is_probing:
            self.interval = _INITIAL_INTERVAL_SECONDS
        else:
            seconds = max(self._last_sent_at - start.time, retry_after or 0, 1)
            self.interval = seconds / accepted_count
        self._confirmed_interval = self.interval
        self.pause_until(now + (MIN_BACKOFF_SECONDS if retry_after is None else retry_after))
        self._counters_at_rejections.clear()
        self._save_counters(now)

    def _compute_pause(
        self, sequence_number: int, retry_after: float | None, is_starved: bool
    ) -> float:
        """Return the seconds for which all requests pause after this rejection."""
        # Whole seconds are rounded up, so capacity can be available up to a second earlier.
        pause = retry_after - 1 if retry_after and retry_after % 1 == 0 else retry_after or 0
        if self._consecutive_rejections == 1:
            self._backoff = MIN_BACKOFF_SECONDS
        threshold = _REJECTIONS_TO_END_PROBING if self._is_probing else _REJECTIONS_BEFORE_BACKOFF
        is_after_backoff = sequence_number > self._sent_count_at_backoff
        if self._consecutive_rejections >= threshold and is_after_backoff:
            pause = max(pause, self._backoff)
            self._backoff = min(self._backoff * 1.5, _MAX_BACKOFF_SECONDS)
            self._sent_count_at_backoff = self._sent_count
        elif is_starved and not self._is_probing:
            pause = max(pause, retry_after or 2 * self.interval)
        return pause

    def _increase_rate(self, now: float) -> None:
        if self._is_probing:
            increase = _FAST_INCREASE * (2 if self.interval > 4 * _INITIAL_INTERVAL_SECONDS else 1)
        elif self.is_yielding(now):
            elapsed_fraction = max(self.interval, _FEEDBACK_DELAY_SECONDS) / self._recovery_seconds
            increase = min(elapsed_fraction * self._get_recovery(now) ** 3, _FAST_INCREASE)
        else:
            long_streak = _LONG_STREAK_SECONDS / self.interval
            long_streak = min(max(long_streak, _MIN_LONG_STREAK), _MAX_LONG_STREAK)
            streak_ratio = (self._sent_count - self._last_rejected_number) / long_streak
            increase = min(_INCREASE * max(1, streak_ratio) ** 3, _FAST_INCREASE)
        self.interval /= math.exp(increase * self._step_scale)

    def _decrease_rate(self, now: float) -> None:
        interval = self.interval * math.exp(_DECREASE * self._step_scale)
        for start in reversed(self._counters_at_rejections):
            seconds = now - start.time
            accepted_count = self._accepted_count - start.accepted_count
            if accepted_count >= (
                1 if seconds >= _MIN_MEASURED_SECONDS else _MIN_MEASURED_REQUESTS
            ):
                # With few rejections, some capacity may have been unused, so the limit is higher.
                rejected_count = self._rejected_count - start.rejected_count
                utilization = 0.87 if rejected_count > max(1, accepted_count / 4) else 0.6
                interval = max(interval, utilization * seconds / accepted_count)
                break
        self.interval = min(interval, _MAX_INTERVAL_SECONDS)

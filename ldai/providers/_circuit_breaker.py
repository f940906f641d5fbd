"""A circuit breaker, which stops requests to a model that keeps failing or timing out."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from typing import NamedTuple

from ldai._logging import log

NO_RESPONSE = "no response"

_MIN_FAILED_CALLS = 3
# A model that fails a smaller fraction of its requests is not in an outage.
_MIN_FAILURE_RATE = 0.75
_OUTAGE_EXPIRY_SECONDS = 10.0
_OPEN_AFTER_SECONDS = 30.0
_PROBE_INTERVAL_SECONDS = 0.5


class TimingPolicy(NamedTuple):
    """The timing settings that tests replace.

    Attributes:
        clock: The time for the circuit breaker, the rate limiter and the caches.
        open_after_if_never_reached: For how many seconds an outage counts as transient if the
            model has never responded, which makes a misconfiguration more likely.
    """

    clock: Callable[[], float] = monotonic
    open_after_if_never_reached: float = 10.0


class CircuitState(Enum):
    """Which requests are sent. In every state, a periodic probe is.

    Attributes:
        CLOSED: All requests are sent.
        TRANSIENT_OUTAGE: Requests that can wait are delayed, and the others are sent.
        OPEN: Requests fail immediately.
    """

    CLOSED = auto()
    TRANSIENT_OUTAGE = auto()
    OPEN = auto()


class Admission(Enum):
    """The circuit breaker's decision on one request."""

    SEND = auto()
    DELAY = auto()
    REJECT = auto()


class RequestAttempt(NamedTuple):
    """One HTTP request. `sequence_number` orders the requests to one model by send time."""

    sequence_number: int
    sent_at: float
    is_first_attempt: bool


@dataclass(slots=True)
class _Outage:
    """The failures since the last request that got a response."""

    first_attempt: RequestAttempt
    last_sequence_number: int
    expires_at: float = 0.0
    attempt_count: int = 0
    call_count: int = 0
    timeout_count: int = 0
    max_timeout_seconds: float = 0.0
    is_confirmed: bool = False
    is_reported_as_transient: bool = False
    is_circuit_open: bool = False
    next_probe_at: float = 0.0


class CircuitBreaker:
    """Tracks one model. Requests are ordered by when they were sent, not by when they ended."""

    def __init__(self, label: str, timing: TimingPolicy) -> None:
        self.last_failure = ""
        self._label = label
        self._clock, self._open_after_if_never_reached = timing
        self._lock = threading.Lock()
        self._last_response_number = 0
        self._outage: _Outage | None = None

    @property
    def state(self) -> CircuitState:
        """The current state."""
        outage, now = self._outage, self._clock()
        if outage is None or not outage.is_confirmed or now > outage.expires_at:
            return CircuitState.CLOSED
        if outage.is_circuit_open:
            return CircuitState.OPEN
        # After the transient period, requests are sent until a new call's failure opens it.
        is_transient = now < self._get_open_time(outage)
        return CircuitState.TRANSIENT_OUTAGE if is_transient else CircuitState.CLOSED

    def admit_request(self, *, can_wait: bool, get_timeout: Callable[[], float]) -> Admission:
        """Return whether a request is sent, delayed or rejected in the current state.

        Args:
            can_wait: Whether the request is delayed during a transient outage.
            get_timeout: Returns the request's remaining timeout in seconds.
        """
        if self._outage is None:
            return Admission.SEND
        with self._lock:
            outage, state = self._outage, self.state
            is_delayed = can_wait and state is CircuitState.TRANSIENT_OUTAGE
            if outage is None or not (is_delayed or state is CircuitState.OPEN):
                return Admission.SEND
            # The model may only be slow, and this request has a longer timeout than the others.
            mostly_timeouts = outage.timeout_count > outage.attempt_count / 2
            if mostly_timeouts and get_timeout() > 1.5 * outage.max_timeout_seconds:
                return Admission.SEND
            if (now := self._clock()) >= outage.next_probe_at:
                outage.next_probe_at = now + _PROBE_INTERVAL_SECONDS
                return Admission.SEND
            return Admission.DELAY if is_delayed else Admission.REJECT

    def record_response(self, attempt: RequestAttempt) -> None:
        """Record that the model responded, even if it rejected the request."""
        with self._lock:
            self._last_response_number = max(self._last_response_number, attempt.sequence_number)
            if self._outage and attempt > self._outage.first_attempt:
                if self._outage.is_circuit_open:
                    log.warning("%s is responding again: the circuit is closed.", self._label)
                self._outage = None

    def record_failure(
        self, attempt: RequestAttempt, description: str, *, is_transient: bool = False
    ) -> None:
        """Record a timeout, a connection error or a server error.

        Args:
            attempt: The request that failed.
            description: Appears in other calls' errors, so it must not quote judged text.
            is_transient: Whether the status code says that the server is temporarily unavailable.
        """
        with self._lock:
            if attempt.sequence_number < self._last_response_number:
                return
            now, outage = self._clock(), self._outage
            if outage is None or now > outage.expires_at:
                outage = self._outage = _Outage(attempt, attempt.sequence_number)
            self.last_failure = description
            duration = now - attempt.sent_at
            outage.first_attempt = min(outage.first_attempt, attempt)
            outage.last_sequence_number = max(outage.last_sequence_number, attempt.sequence_number)
            # A probe of an unresponsive model takes as long to fail as this attempt did.
            outage.expires_at = max(outage.expires_at, now + _OUTAGE_EXPIRY_SECONDS + duration)
            outage.is_reported_as_transient |= is_transient
            outage.attempt_count += 1
            outage.call_count += attempt.is_first_attempt
            if description == NO_RESPONSE:
                outage.timeout_count += 1
                outage.max_timeout_seconds = max(outage.max_timeout_seconds, duration)
            sent_count = outage.last_sequence_number - outage.first_attempt.sequence_number + 1
            outage.is_confirmed |= (
                outage.call_count >= _MIN_FAILED_CALLS
                and outage.attempt_count >= _MIN_FAILURE_RATE * sent_count
            )
            # Only a new call opens the circuit, since a server can fail on specific inputs.
            is_late = attempt.is_first_attempt and attempt.sent_at >= self._get_open_time(outage)
            if outage.is_confirmed and is_late and not outage.is_circuit_open:
                outage.is_circuit_open = True
                log.warning("%s is not responding: its calls now fail immediately.", self._label)

    def _get_open_time(self, outage: _Outage) -> float:
        was_reached = self._last_response_number or outage.is_reported_as_transient
        delay = _OPEN_AFTER_SECONDS if was_reached else self._open_after_if_never_reached
        return outage.first_attempt.sent_at + delay

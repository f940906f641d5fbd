"""The retry loop: rate limiting, circuit breaking and exponential backoff within one deadline."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from ldai._concurrency.call_context import Deadline, Priority, current_call, get_call_context
from ldai.errors import RunError
from ldai.providers._adapters.errors import ProviderError
from ldai.providers._circuit_breaker import NO_RESPONSE, Admission, CircuitState, RequestAttempt
from ldai.providers._endpoint_state import EndpointState
from ldai.providers._rate_limiter import MAX_HEADER_DELAY_SECONDS, Permit

MAX_RETRY_AFTER_SECONDS = 120.0

# A request that is cancelled sooner does not count as a timeout of the model.
_MIN_TIMEOUT_SECONDS = 0.05
_TRANSIENT_OUTAGE_STATUSES = (502, 503, 504, 529)
_OUTAGE_POLL_SECONDS = 0.1
_MAX_CACHE_WAIT_SECONDS = 20.0
# Failing just before the caller's deadline reports the cause `rate_limit` instead of `timeout`.
_MAX_MARGIN_SECONDS, _MARGIN_FRACTION = 0.3, 0.1
_STARVED_REJECTION_COUNT = 3
_MAX_SELECTIVE_REJECTIONS = 20


class RetryLoop:
    """Sends the requests of one call, which share a deadline and a number of attempts.

    A background call waits through a transient outage, and its throttle time does not count
    towards its deadline.
    """

    def __init__(self, state: EndpointState, timeout: float, max_attempts: int) -> None:
        call = get_call_context()
        self.priority = call.priority
        self.deadline = Deadline(
            timeout,
            excludes_throttle_time=call.deadline.excludes_throttle_time,
            parents=[call.deadline],
        )
        self._caller_deadline = call.deadline
        self._label, self._clock = state.label, state.timing.clock
        self._limiter, self._breaker = state.rate_limiter, state.circuit_breaker
        self._max_attempts = max_attempts
        self._waits_for_outage = max_attempts > 1 and self.priority is Priority.BACKGROUND
        self._started_at = self._clock()
        self._failure_count = self._rejection_count = 0
        # The 429s of this call between which other requests were accepted.
        self._selective_rejection_count = 0
        self._rate_limited_since: float | None = None
        self._last_rejection: ProviderError | None = None

    async def run[T](
        self,
        send: Callable[[Permit], Awaitable[T]],
        token_count: int,
        intercept: Callable[[], T | None] | None = None,
    ) -> T:
        """Call `send` until it succeeds, or raise its last error.

        Args:
            send: Sends the request once.
            token_count: The request's estimated input tokens.
            intercept: Called before each attempt. A result other than `None` replaces the attempt.
        """
        while True:
            if intercept and (result := intercept()) is not None:
                return result
            if self._get_admission() is not Admission.SEND:
                await self._wait_for_circuit()
            permit = self._limiter.try_acquire(self.priority, token_count)
            permit = permit or await self._wait_for_permit(token_count)
            try:
                return await self._send_once(send, permit)
            except ProviderError as error:
                if error.cause == "rate_limit":
                    await self._wait_after_rejection(error, permit, token_count)
                else:
                    await self._wait_after_failure(error)

    async def wait_for_cache_write(self, write: asyncio.Future[None]) -> None:
        """Wait for another call to write the prompt cache, for a tenth of the timeout at most."""
        seconds = min(self._get_max_throttle_seconds() / 10, _MAX_CACHE_WAIT_SECONDS)
        await self._wait_throttled(seconds, until=write)

    async def _send_once[T](self, send: Callable[[Permit], Awaitable[T]], permit: Permit) -> T:
        attempt = RequestAttempt(permit.sequence_number, self._clock(), not self._failure_count)
        try:
            # A pooled connection keeps the context that opened it, which references the sample.
            with current_call.set(None):
                async with self._create_timeout():
                    result = await send(permit)
        except TimeoutError, asyncio.CancelledError:
            if self._clock() - attempt.sent_at >= _MIN_TIMEOUT_SECONDS:
                self._breaker.record_failure(attempt, NO_RESPONSE)
            raise
        except RunError as error:
            self._record_error(attempt, error)
            raise
        self._limiter.record_acceptance()
        self._breaker.record_response(attempt)
        return result

    def _create_timeout(self) -> AbstractAsyncContextManager[object]:
        caller = self._caller_deadline
        if (
            caller.timeout <= self.deadline.timeout
            and caller.enforced_task is asyncio.current_task()
        ):
            return nullcontext()  # The caller's timer expires first.
        return asyncio.timeout(self.deadline.get_remaining_seconds())

    def _record_error(self, attempt: RequestAttempt, error: RunError) -> None:
        if error.cause in ("connection", "server"):
            description = f"HTTP {error.status}" if error.status else f"{error.cause} error"
            is_transient = error.status in _TRANSIENT_OUTAGE_STATUSES
            self._breaker.record_failure(attempt, description, is_transient=is_transient)
        elif error.cause != "config":
            self._breaker.record_response(attempt)
            if error.cause != "rate_limit":
                self._limiter.record_acceptance()

    def _is_retryable(self, error: ProviderError) -> bool:
        is_delay_acceptable = (error.retry_after or 0) <= MAX_RETRY_AFTER_SECONDS
        return error.retryable and self._max_attempts > 1 and is_delay_acceptable

    async def _wait_after_failure(self, error: ProviderError) -> None:
        """Sleep until the next attempt, or raise `error` if there is none."""
        if not self._is_retryable(error):
            raise error
        self._failure_count += 1
        if self._waits_for_outage and self._breaker.state is CircuitState.TRANSIENT_OUTAGE:
            self._max_attempts += 1  # A failure during an outage is not specific to this call.
            await self._wait_throttled(max(error.retry_after or 0, _OUTAGE_POLL_SECONDS))
            return
        delay = _compute_backoff(error.retry_after, self._failure_count)
        is_too_late = delay > self.deadline.get_remaining_seconds()
        if is_too_late or self._failure_count >= self._max_attempts:
            raise error
        await asyncio.sleep(delay)

    async def _wait_after_rejection(
        self, error: ProviderError, permit: Permit, token_count: int
    ) -> None:
        """Record a 429 and wait for its retry delay, or raise `error` if that is too long."""
        self._last_rejection = error
        self._rejection_count += 1
        if (error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
            raise error
        delay = self._record_rejection(error, permit, token_count)
        self._selective_rejection_count += (
            self._limiter.rate_limited_since != self._rate_limited_since
        )
        self._rate_limited_since = self._limiter.rate_limited_since
        if (
            not self._is_retryable(error)
            or self._selective_rejection_count > _MAX_SELECTIVE_REJECTIONS
            or delay >= self._get_max_limiter_delay()
        ):
            raise error
        if delay > self._limiter.get_delay(self.priority, token_count) + 0.001:
            await self._wait_throttled(delay)

    def _record_rejection(self, error: ProviderError, permit: Permit, token_count: int) -> float:
        """Pass a 429 to the rate limiter, and return this call's retry delay in seconds."""
        retry_after = error.retry_after
        is_starved = self._rejection_count >= _STARVED_REJECTION_COUNT
        if exhausted := [s for s in error.rate_limits if s.get_refill_seconds(token_count)]:
            if retry_after is None:
                # Most buckets refill continuously, but some only at their reset time.
                delays = (
                    status.reset_seconds if is_starved else status.get_refill_seconds(token_count)
                    for status in exhausted
                )
                retry_after = min(max(delays), MAX_HEADER_DELAY_SECONDS)
            if self._rejection_count == 1:
                # The headers already delay each request by its size, so the rate is unchanged.
                return retry_after
        return self._limiter.record_rejection(permit, retry_after, is_starved=is_starved)

    async def _wait_for_permit(self, token_count: int) -> Permit:
        self._check_limiter_delay(token_count)
        future = self._limiter.enqueue(self.priority, token_count, self._started_at)
        try:
            while True:
                seconds = min(self._get_max_limiter_delay(), self.deadline.timeout)
                await self._wait_throttled(seconds, until=future)
                if future.done():
                    return future.result()
                self._check_limiter_delay(token_count)
        finally:
            self._limiter.cancel(future)

    def _check_limiter_delay(self, token_count: int) -> None:
        delay = self._limiter.get_delay(self.priority, token_count)
        if delay >= (max_delay := self._get_max_limiter_delay()):
            raise self._last_rejection or RunError(
                f"request to {self._label} not sent: the rate limiter delay (at least "
                f"{delay:.1f} s) exceeds the remaining timeout ({max(max_delay, 0):.1f} s)",
                "rate_limit",
            )

    def _get_max_limiter_delay(self) -> float:
        """Return how many more seconds this call can wait for the rate limiter."""
        if self.deadline.excludes_throttle_time:
            return self._limiter.get_retry_deadline(self.deadline.timeout) - self._clock()
        timeout = min(self.deadline.timeout, self._caller_deadline.timeout)
        margin = min(_MAX_MARGIN_SECONDS, _MARGIN_FRACTION * timeout)
        return self._get_max_throttle_seconds() - margin

    def _get_max_throttle_seconds(self) -> float:
        caller_seconds = self._caller_deadline.get_max_throttle_seconds()
        return min(self.deadline.get_max_throttle_seconds(), caller_seconds)

    def _get_remaining_seconds(self) -> float:
        caller_seconds = self._caller_deadline.get_remaining_seconds()
        return min(self.deadline.get_remaining_seconds(), caller_seconds)

    def _get_admission(self) -> Admission:
        return self._breaker.admit_request(
            can_wait=self._waits_for_outage, get_timeout=self._get_remaining_seconds
        )

    async def _wait_for_circuit(self) -> None:
        while (admission := self._get_admission()) is Admission.DELAY:
            await self._wait_throttled(_OUTAGE_POLL_SECONDS * random.uniform(0.5, 1.5))
        if admission is Admission.REJECT:
            raise RunError(
                f"request to {self._label} not sent: the circuit breaker is open after repeated "
                f"failures ({self._breaker.last_failure}), and closes when a probe succeeds",
                "unavailable",
            )

    async def _wait_throttled(
        self, seconds: float, until: asyncio.Future[Any] | None = None
    ) -> None:
        """Wait for `seconds`, or until `until` is done, and count that as throttle time."""
        with self.deadline.track_throttle_time():
            await (asyncio.wait([until], timeout=seconds) if until else asyncio.sleep(seconds))


def _compute_backoff(retry_after: float | None, failure_count: int) -> float:
    # Jitter prevents callers that failed together from retrying together.
    if retry_after is not None:
        return retry_after + min(retry_after / 4, 1) * random.random()
    return min(0.25 * 2.0 ** min(failure_count, 10), 8) * random.uniform(0.5, 1)

"""Counters for each judge, and the hourly token budget."""

import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from time import monotonic

from ldai._concurrency.lifecycle import register_for_reset_after_fork
from ldai.models import JudgeResult, TokenUsage

# Vendors' prices, as multiples of the price of an uncached input token.
_CACHE_READ_PRICE = 0.1
_CACHE_WRITE_PRICE = 1.25


@dataclass(frozen=True, slots=True)
class JudgeStats:
    """The health of one judge. Each submitted response is in exactly one of the counts.

    Attributes:
        scored: Responses that got a score.
        not_applicable: Responses that got a label which maps to no score.
        skipped: Responses that were not sampled.
        dropped: Sampled responses that the queue rejected, or that were unfinished at `close`.
        queue_depth: Responses that are waiting or being judged.
        failures: The number of failed judgments for each `error_cause`.
        last_success_time: When the judge last gave a verdict, in UTC, or `None` if it never has.
    """

    scored: int = 0
    not_applicable: int = 0
    skipped: int = 0
    dropped: int = 0
    queue_depth: int = 0
    failures: Mapping[str, int] = field(default_factory=dict)
    last_success_time: datetime | None = None

    @property
    def failed(self) -> int:
        """The number of failed judgments, of any cause."""
        return sum(self.failures.values())


class JudgeCounters:
    """Thread-safe counters behind `JudgeStats`. Each update is also applied to `parent`."""

    def __init__(self, parent: JudgeCounters | None = None) -> None:
        self._parent = parent
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        """Start from zero."""
        self._lock = threading.RLock()
        self._counts: defaultdict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        self._failures: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._success_times: dict[str, datetime] = {}

    def add_count(self, field_name: str, judge_keys: Sequence[str], delta: int = 1) -> None:
        """Add `delta` to one field of `JudgeStats`, for each judge."""
        with self._lock:
            for key in judge_keys:
                self._counts[key][field_name] += delta
        if self._parent:
            self._parent.add_count(field_name, judge_keys, delta)

    def record_result(self, judge_key: str, result: JudgeResult) -> None:
        """Count `result` as a failure, a score, not applicable or skipped."""
        with self._lock:
            counts = self._counts[judge_key]
            if result.error_kind:
                self._failures[judge_key][result.error_cause or result.error_kind] += 1
            elif result.success or result.not_applicable:
                counts["scored" if result.success else "not_applicable"] += 1
                self._success_times[judge_key] = datetime.now(UTC)
            else:
                counts["skipped"] += 1
        if self._parent:
            self._parent.record_result(judge_key, result)

    def get_stats(self) -> dict[str, JudgeStats]:
        """Return a snapshot, by judge key."""
        with self._lock:
            return {
                key: JudgeStats(
                    **counts,
                    failures=dict(self._failures[key]),
                    last_success_time=self._success_times.get(key),
                )
                for key, counts in self._counts.items()
            }


process_counters = JudgeCounters()
"""The totals of this process's background evaluators and jobs, for OpenTelemetry."""
register_for_reset_after_fork(process_counters)


class TokenBudget:
    """A sliding one-hour window of tokens, weighted by price so that cached ones count less."""

    def __init__(self, tokens_per_hour: int | None) -> None:
        self._limit = tokens_per_hour
        self._totals_by_minute: dict[float, float] = {}

    def add_usage(self, tokens: TokenUsage | None) -> None:
        """Count the tokens of one result. Only the SDK's event loop calls this."""
        if self._limit is None or tokens is None:
            return
        weighted = (tokens.total or 0) + tokens.cached * (_CACHE_READ_PRICE - 1)
        weighted += tokens.cache_write * (_CACHE_WRITE_PRICE - 1)
        minute = monotonic() // 60
        totals = {m: total for m, total in self._totals_by_minute.items() if m >= minute - 60}
        totals[minute] = totals.get(minute, 0) + weighted
        self._totals_by_minute = totals  # Replaced whole, so that other threads need no lock.

    def is_exhausted(self) -> bool:
        """Return whether the last hour's usage has reached the limit."""
        if self._limit is None:
            return False
        oldest_minute = monotonic() // 60 - 60
        totals = self._totals_by_minute.items()
        return sum(total for minute, total in totals if minute >= oldest_minute) >= self._limit

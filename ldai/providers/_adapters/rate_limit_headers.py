"""Parses `Retry-After` and the vendors' rate limit headers."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple
lazy from email.utils import parsedate_to_datetime

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
_DURATION_PART = re.compile(r"(\d{1,9}(?:\.\d+)?)(ms|s|m|h|$)")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern}){{1,4}}")
# OpenAI and Azure, then Anthropic.
_REMAINING_HEADER = re.compile(r"x-ratelimit-remaining-(.+)|anthropic-ratelimit-(.+)-remaining")
_MAX_QUOTA = 10**15


class RateLimitStatus(NamedTuple):
    """The state of one of a vendor's token buckets, according to one reply's headers.

    Attributes:
        counts_input_tokens: Whether a request costs its input tokens. If not, it costs 1.
        limit: The capacity of the bucket, or 0 if the vendor does not report it.
        reset_seconds: The time until the bucket is full.
    """

    counts_input_tokens: bool
    limit: int
    remaining: int
    reset_seconds: float

    def get_refill_seconds(
        self, token_count: int, reserve: float = 0, spent_requests: int = 0, spent_tokens: int = 0
    ) -> float:
        """Return the time from these headers until the bucket has capacity for a request.

        Args:
            token_count: The estimated input tokens of the request.
            reserve: The fraction of the bucket that the request must leave unused.
            spent_requests: The requests that were sent after the one that got these headers.
            spent_tokens: The estimated input tokens of those requests.
        """
        required = reserve * self.limit
        if self.counts_input_tokens:
            # The count is an estimate, so a request never waits for a completely full bucket.
            required = min(required + token_count, 0.9 * self.limit or math.inf) + spent_tokens
        else:
            required += 1 + spent_requests
        deficit = required - self.remaining
        if deficit <= 0:
            return 0.0
        return self.reset_seconds * deficit / max(self.limit - self.remaining, deficit)


def parse_rate_limit_headers(headers: Mapping[str, str]) -> list[RateLimitStatus]:
    """Return the status of each bucket that `headers`, a case-insensitive mapping, describes."""
    statuses = []
    for header in filter(None, map(_get_bucket_headers, headers)):
        counts_input_tokens, limit_name, remaining_name, reset_name = header
        with suppress(KeyError, ValueError, OverflowError):
            limit, remaining = int(headers.get(limit_name, 0)), int(headers[remaining_name])
            reset_seconds = _parse_reset(headers[reset_name].strip())
            # Azure sends -1 and 0 for unknown values.
            if 0 <= remaining < _MAX_QUOTA and limit < _MAX_QUOTA and reset_seconds > 0:
                statuses.append(
                    RateLimitStatus(counts_input_tokens, max(limit, 0), remaining, reset_seconds)
                )
    return statuses


@lru_cache(maxsize=256)
def _get_bucket_headers(name: str) -> tuple[bool, str, str, str] | None:
    """Return a bucket's unit and header names, if `name` is its "remaining" header."""
    if (match := _REMAINING_HEADER.fullmatch(name := name.lower())) is None:
        return None
    bucket = match[1] or match[2]
    counts_input_tokens = "tokens" in bucket and "output" not in bucket
    limit_name, reset_name = (name.replace("remaining", field) for field in ("limit", "reset"))
    return counts_input_tokens, limit_name, name, reset_name


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the retry delay in seconds, or `None` if the server gives none."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) / units_per_second) >= 0:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as `17s`, `1m20.5s`, `20ms` or `3`."""
    if not _DURATION.fullmatch(text):
        return None
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def _parse_reset(text: str) -> float:
    seconds = parse_duration(text)
    return datetime.fromisoformat(text).timestamp() - time.time() if seconds is None else seconds

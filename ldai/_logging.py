"""The SDK's logger. Judged text, error messages and credentials are never logged."""

import logging
from collections.abc import Hashable
from time import monotonic

log = logging.getLogger("ldai")

_MAX_KEYS = 10_000


class RateLimitedLogger:
    """Logs a warning at most once per `interval_seconds` for each topic."""

    def __init__(self, interval_seconds: float = 3600) -> None:
        self._interval_seconds = interval_seconds
        self._suppressed_until: dict[Hashable, float] = {}

    def warn(self, message: str, *args: Hashable, topic: Hashable = None) -> None:
        """Log a warning unless `topic` is suppressed. It defaults to `message` and `args`."""
        topic = topic or (message, args)
        now = monotonic()
        if now < self._suppressed_until.get(topic, now):
            return
        if len(self._suppressed_until) >= _MAX_KEYS:
            self._suppressed_until.clear()
        self._suppressed_until[topic] = now + self._interval_seconds
        log.warning(message, *args)

"""Builds events from values that it validates and deduplicates.

The base SDK serializes a batch as one JSON document, so one value that JSON cannot represent would
drop every other caller's events. Such a value is converted, or omitted with a warning. Nothing here
raises, because analytics must not break a reply.
"""

from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from numbers import Integral, Number
from operator import index
from typing import Any
from uuid import UUID

from ldai._logging import RateLimitedLogger, log
from ldai.models import JudgeResult, TokenUsage

# Beyond this, a JSON number loses its exact value.
_MAX_AMOUNT = 2**53

_warnings = RateLimitedLogger(60)


def to_amount(value: object, field_name: str) -> float | None:
    """Return a duration or count as a plain number, or `None` if it is absent or invalid."""
    if (type(value) is int or type(value) is float) and 0 <= value <= _MAX_AMOUNT:
        return value
    if value is None:
        return None
    if (number := to_plain_number(value)) is not None and 0 <= number <= _MAX_AMOUNT:
        return number
    _warn_invalid(field_name, "a finite number, 0 or more", value)
    return None


def to_plain_number(value: object) -> float | None:
    """Return any kind of number, such as numpy's or a `Decimal`, as a plain one, or else `None`."""
    if isinstance(value, Number) and not isinstance(value, bool):
        with suppress(TypeError, ValueError, OverflowError):
            # Unlike `int`, `index` rejects numpy's timedelta, whose unit may not be milliseconds.
            return index(value) if isinstance(value, Integral) else float(value)  # type: ignore[arg-type]
    return None


def to_key(value: object, field_name: str) -> str | None:
    """Return the name of a tool, agent or metric as a `str`, or `None` if it is invalid."""
    if type(value) is str:
        return value
    if isinstance(value, Enum):
        value = value.value
    is_id = isinstance(value, Integral) and abs(int(value)) <= _MAX_AMOUNT
    if is_id or isinstance(value, (str, UUID)):
        return str(value)
    _warn_invalid(field_name, "a str", value)
    return None


def is_token_usage(tokens: object) -> bool:
    """Whether this has the fields of a `TokenUsage`, unlike a bare number or a vendor's object."""
    if hasattr(tokens, "total") and hasattr(tokens, "input") and hasattr(tokens, "output"):
        return True
    _warn_invalid("token usage", "a TokenUsage", tokens)
    return False


def record_once(recorded: dict[str, Any], metric: str, value: object) -> bool:
    """Store `value` as `recorded[metric]` and return `True`, unless that metric has one."""
    # `setdefault` is atomic, so exactly one thread gets its own entry back.
    entry = (value,)
    if recorded.setdefault(metric, entry) is entry:
        return True
    log.warning("Dropped a duplicate: %s is already recorded for this run.", metric)
    return False


def build_run_events(
    recorded: dict[str, Any],
    duration: float | None,
    success: bool | None,
    tokens: TokenUsage | None,
) -> list[tuple[str, float]]:
    """Return the name and value of an event for each metric that is not yet in `recorded`."""
    events: list[tuple[str, float]] = []
    duration = to_amount(duration, "duration")
    if duration is not None and record_once(recorded, "duration", duration):
        events.append(("$ld:ai:duration:total", duration))
    if success is not None and record_once(recorded, "success or error", success):
        events.append(("$ld:ai:generation:success" if success else "$ld:ai:generation:error", 1))
    if (
        tokens is not None
        and is_token_usage(tokens)
        and record_once(recorded, "token usage", tokens)
    ):
        if count := to_amount(tokens.total, "token count"):
            events.append(("$ld:ai:tokens:total", count))
        if count := to_amount(tokens.input, "token count"):
            events.append(("$ld:ai:tokens:input", count))
        if count := to_amount(tokens.output, "token count"):
            events.append(("$ld:ai:tokens:output", count))
    return events


def build_score_events(
    run_data: dict[str, Any], results: Iterable[JudgeResult]
) -> list[tuple[str, dict[str, Any], float]]:
    """Return the name, data and value of an event for each successful result."""
    events = []
    for result in results:
        if not result.success:
            continue
        key, score = result.judge_config_key, result.score
        if type(score) is not float:
            score = to_plain_number(score)
        if score is None or not 0 <= score <= 1:
            log.warning("The result of %r was not recorded: its score is not from 0 to 1.", key)
        elif not result.metric_key:
            log.warning("The result of %r was not recorded: it has no metric key.", key)
        elif metric_key := to_key(result.metric_key, "metric key"):
            judge_key = key and to_key(key, "judge key")
            data = {**run_data, "judgeConfigKey": judge_key} if judge_key else run_data
            events.append((metric_key, data, float(score)))
    return events


def _warn_invalid(field_name: str, expected: str, value: object) -> None:
    _warnings.warn(
        "The %s was not recorded: it must be %s, got a value of type %s.",
        field_name,
        expected,
        type(value).__name__,
    )

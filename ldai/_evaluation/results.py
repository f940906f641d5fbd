"""A check's `Verdict`, and the `JudgeResult` of each outcome: a verdict, a failure or a skip."""

import math
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Protocol

from ldai._concurrency.call_context import get_call_context
from ldai._json import to_text
from ldai._values import validate_score
from ldai.errors import RunError, format_error, get_error_tokens
from ldai.models import DEFAULT_THRESHOLD, Direction, ErrorKind, JudgeResult, TokenUsage

_ERROR_KINDS: dict[str, ErrorKind] = {
    "config": "config",
    "timeout": "timeout",
    "verdict": "verdict",
}
_NUMERIC_STRING = re.compile(r"\s*+[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?\s*+", re.ASCII)


@dataclass(slots=True, unsafe_hash=True)  # A frozen one takes five times as long to create.
class Verdict:
    """The return value of a criterion's `check`.

    Attributes:
        score: A number from 0 to 1. It is `None` only with `not_applicable`.
        reasoning: The explanation of the score.
        value: The answer on the criterion's own scale, such as 4 or `"partly"`.
        tokens: The token usage. Judges that the check calls are counted without this.
        parts: The results that it aggregates. Default: those that the check evaluated.
        not_applicable: The criterion does not apply to this sample: no score and no error.
    """

    score: float | None
    reasoning: str | None = None
    _: KW_ONLY
    value: float | str | None = None
    tokens: TokenUsage | None = None
    parts: Sequence[JudgeResult] = ()
    not_applicable: bool = False


class ResultSource(Protocol):
    """The attributes of a `Criterion` that its results carry."""

    key: str
    metric_key: str | None
    lower_is_better: bool
    direction: Direction
    threshold: float
    config_error: str | None
    returns_scores: ClassVar[bool]

    @property
    def judge_fingerprint(self) -> str | None: ...


def build_verdict_result(criterion: ResultSource, verdict: object) -> JudgeResult:
    """Build the result of a check's return value, or raise `ValueError` if that is invalid."""
    if not isinstance(verdict, Verdict):
        raise ValueError(f"a check must return a Verdict, got {type(verdict).__name__}")
    result = _build_result(criterion, True)
    result.metric_key = (result.metric_key or criterion.key) if criterion.returns_scores else None
    if verdict.not_applicable:
        result.not_applicable = True
    else:
        result.score, result.success = parse_score(verdict.score), True
    result.tokens = tokens = verdict.tokens
    if not isinstance(tokens, TokenUsage) and tokens is not None:
        raise ValueError(
            f"Verdict.tokens must be a TokenUsage or None, got {type(tokens).__name__}"
        )
    # Any other type would make a results file or a journal unreadable.
    reasoning, value = verdict.reasoning, verdict.value
    result.reasoning = (
        reasoning if type(reasoning) is str or reasoning is None else to_text(reasoning)
    )
    result.value = value if value is result.score else _to_storable_value(value)
    if verdict.parts:  # Members' `check` methods return verdicts, which are accepted too.
        result.parts = tuple(
            part if isinstance(part, JudgeResult) else build_verdict_result(criterion, part)
            for part in verdict.parts
        )
    return result


def build_failed_result(criterion: ResultSource, error: Exception, *, sampled: bool) -> JudgeResult:
    """Build the result of an evaluation that failed with `error`."""
    result = _build_result(criterion, sampled)
    result.error_cause = error.cause if isinstance(error, RunError) else "runner"
    result.error_kind = _ERROR_KINDS.get(result.error_cause, "runner")
    result.error_message, result.tokens = format_error(error), get_error_tokens(error)
    return result


def build_config_failure(criterion: ResultSource) -> JudgeResult:
    """Build the result of a criterion that has a `config_error`."""
    error = RunError(criterion.config_error or "", "config")
    result = build_failed_result(criterion, error, sampled=False)
    get_call_context().results.append(result)
    return result


def build_skipped_result(criterion: ResultSource, sampled: bool) -> JudgeResult | None:
    """Return the result of a criterion that is misconfigured or not sampled, or else `None`."""
    if criterion.config_error is not None:
        return build_config_failure(criterion)
    return None if sampled else _build_result(criterion, sampled=False)


def get_threshold(criterion: ResultSource) -> float:
    """Return the score that passes. A subclass may use `threshold` for, say, a word count."""
    threshold = criterion.threshold
    if isinstance(threshold, (float, int)) and 0.0 <= threshold <= 1.0:
        return threshold
    return DEFAULT_THRESHOLD


def parse_number(value: object) -> object:
    """Convert a numeric string to a float, and return any other value unchanged."""
    return float(value) if isinstance(value, str) and _NUMERIC_STRING.fullmatch(value) else value


def parse_score(value: object, name: str = "the score") -> float:
    """Return a number or a numeric string as a float, or raise `ValueError` unless it is 0 to 1."""
    if (type(value) is float or type(value) is int) and 0 <= value <= 1:
        return float(value)
    try:
        return validate_score(parse_number(value))
    except ValueError:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r:.80}") from None


def _to_storable_value(value: object) -> float | str | None:
    if isinstance(value, (float, int)) and not isinstance(value, bool) and math.isfinite(value):
        return value
    return None if value is None else to_text(value)


def _build_result(criterion: ResultSource, sampled: bool) -> JudgeResult:
    result = JudgeResult(criterion.key, criterion.metric_key, sampled)
    result.threshold, result.lower_is_better = get_threshold(criterion), criterion.lower_is_better
    result.direction, result.judge_fingerprint = criterion.direction, criterion.judge_fingerprint
    return result

"""The outcome of an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ldai._values import drop_none
from ldai.models._runs import TokenUsage

Cause = Literal[
    "auth",
    "config",
    "connection",
    "content_filter",
    "quota",
    "model",
    "rate_limit",
    "refusal",
    "reply",
    "request",
    "runner",
    "server",
    "timeout",
    "truncated",
    "turns",
    "unavailable",
    "verdict",
]
ErrorKind = Literal["config", "runner", "verdict", "timeout"]
Direction = Literal["declared", "assumed", "suspect"]
"""How `lower_is_better` is known. `"suspect"`: it is assumed, and the rubric suggests otherwise."""

DEFAULT_THRESHOLD = 0.5


@dataclass(slots=True)
class JudgeResult:
    """The outcome of one evaluation: a score, a failure, a skip or "not applicable".

    Attributes:
        judge_config_key: The criterion's key.
        metric_key: The metric that `track_judge_result` records the score under.
        sampled: False if the criterion did not run.
        success: Whether there is a score.
        score: A number from 0 to 1.
        reasoning: The explanation of the score.
        tokens: The token usage of all model calls, failed ones included.
        duration_ms: The duration, excluding time spent waiting for a rate limit.
        error_kind: The category of a failure. A failure never has a score.
        error_message: The details of a failure. It can quote judged text, so do not log it.
        error_cause: The specific cause of a failure, which is safe to log.
        value: The model's answer on the judge's own scale, such as 4 or `"partly"`.
        parts: The results that this one aggregates, such as those of a panel's judges.
        threshold: The score that passes.
        lower_is_better: Whether scores below `threshold` pass.
        direction: Whether `lower_is_better` was declared or assumed.
        judge_fingerprint: A short hash of the rubric, scale, model and parameters.
        not_applicable: The model chose a label that maps to `None`: no score and no error.
    """

    judge_config_key: str | None = None
    metric_key: str | None = None
    sampled: bool = False
    success: bool = False
    score: float | None = None
    reasoning: str | None = None
    tokens: TokenUsage | None = None
    duration_ms: float | None = None
    error_kind: ErrorKind | None = None
    error_message: str | None = None
    error_cause: Cause | None = None
    value: float | str | None = None
    parts: Sequence[JudgeResult] = ()
    threshold: float = DEFAULT_THRESHOLD
    lower_is_better: bool = False
    direction: Direction = "assumed"
    judge_fingerprint: str | None = None
    not_applicable: bool = False

    @property
    def passed(self) -> bool | None:
        """Whether `score` meets `threshold`. `None` without a score, or for a suspect direction."""
        if self.score is None or self.direction == "suspect":
            return None
        return meets_threshold(self.score, self.threshold, self.lower_is_better)

    @property
    def members(self) -> list[JudgeResult]:
        """The parts, as a list."""
        return list(self.parts)

    @property
    def spread(self) -> float | None:
        """The difference between the highest and the lowest score in `parts`."""
        scores = [part.score for part in self.parts if part.score is not None]
        return max(scores) - min(scores) if scores else None

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible dict. Fields that are `None` are omitted."""
        return drop_none(
            judgeConfigKey=self.judge_config_key,
            metricKey=self.metric_key,
            sampled=self.sampled,
            success=self.success,
            score=self.score,
            reasoning=self.reasoning,
            tokens=self.tokens and self.tokens.to_dict(),
            durationMs=self.duration_ms,
            errorKind=self.error_kind,
            errorMessage=self.error_message,
            errorCause=self.error_cause,
            value=None if self.value == self.score else self.value,
            members=[part.to_dict() for part in self.parts] or None,
            spread=self.spread,
            passed=self.passed,
            judgeFingerprint=self.judge_fingerprint,
            notApplicable=self.not_applicable or None,
        )


def meets_threshold(score: float, threshold: float, lower_is_better: bool) -> bool:
    """Return whether `score` passes. A score equal to `threshold` passes in both directions."""
    return score <= threshold if lower_is_better else score >= threshold

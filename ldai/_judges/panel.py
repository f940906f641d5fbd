"""Several judges as one criterion, so that no model family grades only itself."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal, get_args
lazy from fractions import Fraction
lazy from statistics import mean, median

from ldai._evaluation.criterion import Criterion, compute_short_hash
from ldai._evaluation.evaluator import Evaluator
from ldai._evaluation.protocols import find_sample_error, get_fingerprint
from ldai._evaluation.results import Verdict, get_threshold
from ldai._messages.sample import Sample
from ldai.errors import RunError
from ldai.models import JudgeResult, meets_threshold

Aggregate = Literal["median", "mean", "majority"]


class Panel(Criterion):
    """Runs several judges concurrently, and aggregates the scores of those that succeed.

    Args:
        judges: The members. They must agree on `lower_is_better`.
        aggregate: How their scores become one. For `"majority"`, each judge votes by `threshold`,
            the score is 1 or 0, and a tie fails.
        quorum: How many must score, or the panel fails. Default: more than half.
        threshold: The score that passes, for a vote and for the panel. Default: the judges' own.
        timeout: Seconds for the judges: by default what an enclosing Evaluator allows, or else 60.
        sampling_rate: The panel samples for its members, whose own rates are not used.
        key: Its name in results.
        metric_key: It defaults to the one that the judges share, or else to `key`.

    Example:
        Panel([by_gpt, by_claude, by_gemini], "majority").evaluate("2 + 2?", "4")
    """

    runs_on_any_loop = True

    def __init__(
        self,
        judges: Iterable[Criterion],
        aggregate: Aggregate = "median",
        quorum: int | None = None,
        *,
        threshold: float | None = None,
        timeout: float | None = None,
        sampling_rate: float = 1.0,
        key: str = "panel",
        metric_key: str | None = None,
    ) -> None:
        self._evaluator = Evaluator(judges, timeout=timeout or None)
        self.judges = self._evaluator.criteria
        self.quorum = len(self.judges) // 2 + 1 if quorum is None else quorum
        if aggregate not in get_args(Aggregate):
            raise ValueError(f"aggregate must be one of {get_args(Aggregate)}, got {aggregate!r}")
        if not 1 <= self.quorum <= len(self.judges):
            raise ValueError(f"quorum must be from 1 to {len(self.judges)}, got {self.quorum}")
        thresholds = {*map(get_threshold, self.judges)} if threshold is None else {threshold}
        if len(thresholds) > 1:
            raise ValueError(f"the judges' thresholds differ ({thresholds}): pass threshold=")
        if len({judge.lower_is_better for judge in self.judges}) > 1:
            raise ValueError("a panel's judges must agree on lower_is_better")
        metric_keys = {judge.metric_key for judge in self.judges}
        metric_key = metric_key or (metric_keys.pop() if len(metric_keys) == 1 else None)
        super().__init__(key, metric_key, self.judges[0].lower_is_better, thresholds.pop())
        directions = {judge.direction for judge in self.judges}
        self.direction = next(d for d in ("suspect", "assumed", "declared") if d in directions)
        self.aggregate = aggregate
        self.sampling_rate = sampling_rate
        names = [judge.variable_names for judge in self.judges]
        if None not in names:
            self.variable_names = {name for each in names for name in each or ()}

    async def check_async(self, sample: Sample) -> Verdict:
        """Run every judge, and aggregate their scores."""
        results = await self._evaluator.evaluate_sample_async(sample)
        reasoning = "\n".join(map(_format_member, results))
        scores = [result.score for result in results if result.score is not None]
        if len(scores) >= self.quorum:
            return Verdict(self._aggregate(scores), reasoning, parts=results)
        if len(scores) + sum(result.not_applicable for result in results) >= self.quorum:
            return Verdict(None, reasoning, parts=results, not_applicable=True)
        details = "; ".join(_format_member(result) for result in results if result.score is None)
        raise RunError(f"{len(scores)} judges scored, below the quorum of {self.quorum}: {details}")

    def fingerprint(self) -> str | None:
        """Describe the judges and the rule, or return `None` if a judge has no fingerprint."""
        judges = list(map(get_fingerprint, self.judges))
        rule = [self.aggregate, self.quorum, self.threshold, self.lower_is_better]
        return None if None in judges else json.dumps([judges, rule])

    @cached_property
    def judge_fingerprint(self) -> str | None:
        """A short hash of the judges and the rule."""
        judges = [judge.judge_fingerprint or judge.key for judge in self.judges]
        vote = [self.threshold, self.lower_is_better] if self.aggregate == "majority" else None
        return compute_short_hash(json.dumps([judges, self.aggregate, self.quorum, vote]))

    def validate_sample(self, sample: Sample) -> None:
        """Raise a `config` failure if fewer judges than the quorum could score `sample`."""
        errors = list(filter(None, (find_sample_error(judge, sample) for judge in self.judges)))
        if len(self.judges) - len(errors) < self.quorum:
            raise RunError(errors[0], "config")

    def _aggregate(self, scores: Sequence[float]) -> float:
        if self.aggregate != "majority":
            # In floating point, the mean of three scores of 0.7 misses a threshold of 0.7.
            decimals = [Fraction(str(score)) for score in scores]
            return float(median(decimals) if self.aggregate == "median" else mean(decimals))
        pass_count = sum(meets_threshold(s, self.threshold, self.lower_is_better) for s in scores)
        if 2 * pass_count == len(scores):
            raise RunError(f"the vote is tied at {pass_count} each", "verdict")
        return float((2 * pass_count > len(scores)) != self.lower_is_better)


def _format_member(result: JudgeResult) -> str:
    key, reasoning = result.judge_config_key, result.reasoning or "no reasoning"
    if result.not_applicable:
        return f"{key} is not applicable: {reasoning}"
    if result.score is None:
        return f"{key} failed: {result.error_message}"
    return f"{key} scored {result.score:g}: {reasoning}"

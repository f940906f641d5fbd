"""The statistics of one judge on one model, in one variant or on one side."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter, not_
from typing import Any, NamedTuple

from ldai.batch._results import Generation, RecordEntry, Results, Series
from ldai.batch._statistics.agreement import AnnotatorAgreement
from ldai.batch._statistics.bias import LengthBias
from ldai.batch._statistics.calibration import Calibration, ReferenceComparison, calibrate_series
from ldai.batch._statistics.intervals import Interval, compute_mean_interval
from ldai.batch._statistics.scores import (
    Scores,
    compute_mean,
    compute_percentiles,
    format_row_name,
    get_cluster_ids,
    quote_question,
)
from ldai.models import Direction, TokenUsage
lazy from ldai.batch._runner.prices import LIST_PRICES

MAX_FAILING_ROWS = 10


class PassAtK(NamedTuple):
    """The probability that any, and that all, of `k` trials of a row pass.

    Both are unbiased estimates from the `rows` that have at least `k` scored trials.
    """

    k: int
    rows: int
    pass_at_k: float | None
    pass_at_k_interval: Interval
    pass_all_k: float | None
    pass_all_k_interval: Interval


class FailingRow(NamedTuple):
    """A response whose score missed the threshold."""

    name: str
    score: float
    reasoning: str | None


@dataclass(frozen=True)
class SeriesSummary:
    """The statistics of one series. Intervals are 95% and cluster-robust; `None` is undefined.

    Attributes:
        scored: The responses that have a score, however often each was judged.
        cluster_count: The independent clusters among them.
        errors: The judge's failed calls, out of `calls`. They enter no other statistic.
        not_applicable: The calls that had neither a score nor an error.
        direction: Whether `lower_is_better` was "declared", or is "assumed" or "suspect".
        labels: The agreement with the labels.
        unresolved: The rows whose annotators are evenly split. They count as unlabelled.
        corrected_withheld: Why there is no corrected pass rate although there are labels.
        pass_at_k: The probability that any of a row's `trials` passes.
        pass_all_k: The probability that all of them pass.
        pass_by_k: Both, for each k from 1 to `trials`.
        failing_rows: The worst responses that did not pass.
        groups: The same statistics for each value of a column, weakest first.
    """

    series: Series
    lower_is_better: bool
    direction: Direction
    threshold: float
    scored: int
    cluster_count: int
    calls: int
    errors: int
    errors_by_cause: dict[str, int]
    first_error: str | None
    not_applicable: int
    mean: float | None
    mean_interval: Interval
    pass_rate: float | None
    pass_rate_interval: Interval
    histogram: list[int]
    latency_ms: dict[str, float] | None
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    labels: ReferenceComparison | None
    unresolved: Sequence[str]
    corrected_pass_rate: float | None
    corrected_interval: Interval
    corrected_withheld: str | None
    flip_rate: float | None
    length_bias: LengthBias | None
    annotators: AnnotatorAgreement | None
    trials: int
    pass_at_k: float | None
    pass_at_k_interval: Interval
    pass_all_k: float | None
    pass_all_k_interval: Interval
    pass_by_k: list[PassAtK]
    failing_rows: list[FailingRow] = field(default_factory=list, repr=False)
    groups: Mapping[str, SeriesSummary] = field(default_factory=dict, repr=False)

    @property
    def oriented_mean(self) -> float | None:
        """The mean, inverted if necessary so that higher is better."""
        return 1 - self.mean if self.lower_is_better and self.mean is not None else self.mean

    def to_dict(self) -> dict[str, Any]:
        """Return the statistics as JSON values."""
        excluded = ("series", "labels", "failing_rows")
        return {
            **self.series._asdict(),
            **{name: value for name, value in vars(self).items() if name not in excluded},
            "agreement": self.labels and self.labels.to_dict(),
            "length_bias": self.length_bias and self.length_bias._asdict(),
            "annotators": self.annotators and self.annotators._asdict(),
            "pass_by_k": [estimate._asdict() for estimate in self.pass_by_k],
            "groups": {name: group.to_dict() for name, group in self.groups.items()},
        }


def summarize_series(results: Results, series: Series, scores: Scores) -> SeriesSummary:
    """Compute the statistics of a series, or of one group of its entries."""
    entries = scores.all_entries
    unscored = [e for e in entries if e.score is None] if len(scores) < len(entries) else []
    called = [entry for entry in unscored if not (entry.generation and entry.generation.failed)]
    failed = [entry for entry in called if not entry.not_applicable]
    mean = scores.mean if scores else None
    pass_rate = scores.pass_rate if scores else None
    is_labelled = scores.annotations or any(entry.annotations for entry in unscored)
    calibration = calibrate_series(results, scores) if is_labelled else Calibration()
    histogram = [0] * 10
    for score, count in scores.frequencies.items():
        histogram[min(int(score * 10 + 1e-9), 9)] += count
    flips = [len(set(scores.apply_threshold(own))) > 1 for own in scores.repeats if len(own) > 1]
    pass_by_k = list(_estimate_pass_by_k(scores, results.trials)) if results.trials > 1 else []
    all_trials = pass_by_k[-1] if pass_by_k else PassAtK(1, 0, None, None, None, None)
    input_tokens, output_tokens, cost_usd = sum_usage(entries, series.model)
    return SeriesSummary(
        series=series,
        lower_is_better=scores.lower_is_better,
        direction=scores.direction,
        threshold=scores.threshold,
        scored=len(scores),
        cluster_count=mean.cluster_count if mean else 0,
        calls=len(entries) - len(unscored) + len(called),
        errors=len(failed),
        errors_by_cause=dict(Counter(e.error_cause or "other" for e in failed).most_common()),
        first_error=read_first_error(results, failed),
        not_applicable=len(called) - len(failed),
        mean=mean.mean if mean else None,
        mean_interval=mean.compute_interval() if mean else None,
        pass_rate=pass_rate.mean if pass_rate else None,
        pass_rate_interval=pass_rate.compute_interval() if pass_rate else None,
        histogram=histogram,
        latency_ms=compute_percentiles(
            [e.duration_ms for e in entries if e.duration_ms is not None and e.score is not None]
        ),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cost_usd=cost_usd,
        labels=calibration.comparison,
        unresolved=calibration.unresolved,
        corrected_pass_rate=calibration.corrected.rate,
        corrected_interval=calibration.corrected.interval,
        corrected_withheld=calibration.corrected.unavailable_reason,
        flip_rate=compute_mean(flips),
        length_bias=calibration.length_bias,
        annotators=calibration.annotators,
        trials=results.trials,
        pass_at_k=all_trials.pass_at_k,
        pass_at_k_interval=all_trials.pass_at_k_interval,
        pass_all_k=all_trials.pass_all_k,
        pass_all_k_interval=all_trials.pass_all_k_interval,
        pass_by_k=pass_by_k,
    )


def read_failing_rows(results: Results, scores: Scores) -> list[FailingRow]:
    """Return the worst responses that did not pass, with the judge's reasoning.

    In live traffic, the newest of equal scores come first, and the question replaces the random id.
    """
    is_live = bool(scores) and scores.entries[0].time is not None
    failing = list(compress(scores.entries, map(not_, scores.passed)))[:: -1 if is_live else 1]
    failing.sort(key=attrgetter("score"), reverse=scores.lower_is_better)
    entries = failing[:MAX_FAILING_ROWS]
    return [
        FailingRow(
            quote_question(record) if is_live else format_row_name(entry),
            entry.score or 0.0,
            record.reasoning,
        )
        for entry, record in zip(entries, results.read(entries), strict=True)
    ]


def read_first_error(results: Results, failed: Sequence[RecordEntry]) -> str | None:
    """Return the error message of the first of these entries."""
    return next((record.error_message for record in results.read(failed[:1])), None)


def sum_usage(
    calls: Sequence[RecordEntry] | Sequence[Generation], model: str | None = None
) -> tuple[int, int, float | None]:
    """Return the input tokens, output tokens and cost. The cost is `None` if any is unknown."""
    input_tokens = sum([call.input_tokens or 0 for call in calls])
    output_tokens = sum([call.output_tokens or 0 for call in calls])
    costs = [call.cost_usd for call in calls if call.cost_usd is not None]
    for call in calls if len(costs) < len(calls) else ():
        if call.cost_usd is None and call.input_tokens is not None:  # As in results of format 1.
            count_in, count_out = call.input_tokens, call.output_tokens or 0
            usage = TokenUsage(total=count_in + count_out, input=count_in, output=count_out)
            if (cost := LIST_PRICES.compute_call_cost(model, usage)) is None:
                return input_tokens, output_tokens, None
            costs.append(cost)
    return input_tokens, output_tokens, math.fsum(costs) if costs else None


def _estimate_pass_by_k(scores: Scores, trial_count: int) -> Iterator[PassAtK]:
    """Average, for each row, over all subsets of k of its trials (Chen et al., 2021)."""
    rows = [
        (scores.entries[indices[0]], len(indices), sum(scores.passed[i] for i in indices))
        for indices in scores.group_by_row()
    ]
    for k in range(1, trial_count + 1):
        rows = [row for row in rows if row[1] >= k]
        clusters = get_cluster_ids([entry for entry, _, _ in rows])
        any_pass = [1 - math.comb(n - passes, k) / math.comb(n, k) for _, n, passes in rows]
        all_pass = [math.comb(passes, k) / math.comb(n, k) for _, n, passes in rows]
        yield PassAtK(
            k,
            len(rows),
            compute_mean(any_pass),
            compute_mean_interval(any_pass, clusters),
            compute_mean(all_pass),
            compute_mean_interval(all_pass, clusters),
        )

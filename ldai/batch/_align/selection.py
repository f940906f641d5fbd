"""Measures candidates against the labels, and selects one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ldai.batch._align.candidates import Candidate
from ldai.batch._align.scoring import RowScore
from ldai.batch._align.splits import LabelledRow
from ldai.batch._statistics.agreement import (
    compare_kappas,
    compute_kappa,
    compute_kappa_interval,
    fit_threshold,
)
from ldai.batch._statistics.intervals import encode_clusters
from ldai.models import meets_threshold

type Interval = tuple[float, float]

MAX_FAILURE_RATE = 0.1


@dataclass(frozen=True)
class Measurement:
    """One candidate's results on one split, at one threshold. Failed rows are left out."""

    candidate: Candidate
    rows: Sequence[LabelledRow]
    results: Sequence[RowScore]
    lower_is_better: bool
    threshold: float

    @property
    def verdicts(self) -> dict[LabelledRow, bool]:
        """Whether each row that has a score passes."""
        return {
            row: meets_threshold(result.score, self.threshold, self.lower_is_better)
            for row, result in zip(self.rows, self.results, strict=True)
            if result.score is not None
        }

    @property
    def disagreements(self) -> list[LabelledRow]:
        """The rows whose verdict differs from their label."""
        return [row for row, passed in self.verdicts.items() if passed != row.is_good]

    @property
    def failure_count(self) -> int:
        """The number of rows on which the judge failed."""
        return sum(result.is_failure for result in self.results)

    @property
    def is_reliable(self) -> bool:
        """Whether it scored enough rows to be deployed."""
        return self.failure_count <= MAX_FAILURE_RATE * len(self.rows)

    @property
    def kappa(self) -> float | None:
        """Cohen's kappa with the labels."""
        verdicts = self.verdicts
        return compute_kappa(list(verdicts.values()), _get_labels(verdicts))

    @property
    def kappa_interval(self) -> Interval | None:
        """The 95% confidence interval of `kappa`."""
        verdicts = self.verdicts
        passed, truth = list(verdicts.values()), _get_labels(verdicts)
        return compute_kappa_interval(passed, truth, encode_clusters(r.cluster for r in verdicts))

    @property
    def cost_per_1000(self) -> float | None:
        """The cost in USD of 1,000 verdicts, or `None` if the price is unknown."""
        costs = [result.cost_usd for result in self.results if result.token_count]
        return 1000 * sum(filter(None, costs)) / len(costs) if costs and None not in costs else None

    def with_fitted_threshold(self) -> Measurement:
        """Return the measurement at the threshold of highest kappa. A tie keeps the current one."""
        scores = [result.score for result in self.results if result.score is not None]
        threshold = fit_threshold(scores, _get_labels(self.verdicts), self.lower_is_better)
        if threshold is None:
            return self
        fitted = replace(self, threshold=threshold)
        # Passing every row has a kappa of 0, but no rewrite could do better at such a threshold.
        return fitted if _get_kappa(fitted) > max(_get_kappa(self), 0) else self


def compare_measurements(a: Measurement, b: Measurement) -> tuple[float, Interval] | None:
    """Return `a`'s kappa less `b`'s on the rows that both scored, and its 95% interval."""
    verdicts_a, verdicts_b = a.verdicts, b.verdicts
    rows = [row for row in verdicts_a if row in verdicts_b]
    passed_a, passed_b = ([each[row] for row in rows] for each in (verdicts_a, verdicts_b))
    clusters = encode_clusters(row.cluster for row in rows)
    return compare_kappas(passed_a, passed_b, _get_labels(rows), clusters)


def select_candidate(
    original: Measurement, candidates: Sequence[Measurement]
) -> Measurement | None:
    """Return the cheapest candidate that is not significantly worse than the best.

    Only those with a higher kappa than the original's take part, and there may be none.
    """
    eligible = [c for c in candidates if c.is_reliable and _get_kappa(c) > _get_kappa(original)]
    if not eligible:
        return None
    best = max(eligible, key=_get_kappa)

    def is_significantly_worse(candidate: Measurement) -> bool:
        comparison = compare_measurements(best, candidate)
        return comparison is not None and comparison[1][0] > 0

    return min((c for c in eligible if not is_significantly_worse(c)), key=_get_cost_rank)


def _get_cost_rank(measurement: Measurement) -> tuple[float, float, float]:
    """Rank by cost, with unknown prices last and by tokens. Of equal costs, the best is first."""
    cost, results = measurement.cost_per_1000, measurement.results
    token_count = sum(result.token_count for result in results) if cost is None else 0
    return math.inf if cost is None else cost, token_count, -_get_kappa(measurement)


def _get_kappa(measurement: Measurement) -> float:
    return measurement.kappa or 0.0


def _get_labels(rows: Iterable[LabelledRow]) -> list[bool]:
    return [row.is_good for row in rows]

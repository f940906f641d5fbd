"""Measures a judge's bias against human labels: in its pass rate, and towards long responses."""

import math
from itertools import compress
from typing import NamedTuple

lazy import numpy as np

from ldai.batch._data.labels import GOOD_LABEL
from ldai.batch._statistics.agreement import Numbers, Verdicts, compute_design_effect
from ldai.batch._statistics.intervals import (
    ClusteredMean,
    Clusters,
    Interval,
    compute_t_quantile,
    compute_wilson_interval,
)

MIN_LABELS = 10

_MAX_G_STATISTIC = 10.83  # p = 0.001 at one degree of freedom.
_UNSEEN_ERRORS = 0.25  # A judge that made no error on a few labels still makes some.
_LABEL_LEVELS = 20


class CorrectedRate(NamedTuple):
    """An estimate of the fraction of all responses that annotators would pass."""

    rate: float | None = None
    interval: Interval = None
    unavailable_reason: str | None = None


class LengthBias(NamedTuple):
    """The change in score when a response is twice as long and has the same label."""

    slope: float
    interval: tuple[float, float]

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes 0."""
        return round(self.interval[0], 9) > 0 or round(self.interval[1], 9) < 0


def _select_clusters(clusters: Clusters, mask: Verdicts) -> Clusters:
    """Return the clusters of the rows where `mask` is true."""
    return None if clusters is None else list(compress(clusters, mask.tolist()))


def compute_corrected_rate(
    scores: Numbers, passed: Verdicts, labels: Numbers, clusters: Clusters = None
) -> CorrectedRate:
    """Adjust a pass rate by the judge's errors on the labelled rows. NaN is a missing label."""
    labelled = ~np.isnan(labels)
    if labelled.sum() < MIN_LABELS:
        return CorrectedRate(unavailable_reason=f"it needs {MIN_LABELS} labelled rows or more")
    if not _is_random_sample(scores, passed, labelled, clusters):
        reason = "the labelled rows score unlike the rest, so they are not a random sample"
        return CorrectedRate(unavailable_reason=reason)
    return _estimate_prediction_powered(passed, labelled, labels[labelled] >= GOOD_LABEL, clusters)


def _estimate_prediction_powered(
    passed: Verdicts, labelled: Verdicts, good: Verdicts, clusters: Clusters
) -> CorrectedRate:
    """Estimate the rate of `good` by power-tuned prediction-powered inference (PPI++)."""
    judged, label_count, row_count = passed[labelled], len(good), len(passed)
    labels_only = ClusteredMean.from_values(good.tolist(), _select_clusters(clusters, labelled))
    label_rate, judge_rate = labels_only.mean, float(passed.mean())
    min_count = labels_only.compute_effective_count()
    label_low, label_high = compute_wilson_interval(label_rate, min_count)
    if_passed, if_failed = good[judged], good[~judged]
    # The weight with the least variance: 1 for a perfect judge, and 0 for a useless one.
    weight = float(if_passed.mean() - if_failed.mean()) if 0 < judged.sum() < label_count else 0.0
    if weight <= 0 or label_count == row_count:
        return CorrectedRate(label_rate, (label_low, label_high))
    rate = min(max(label_rate + weight * (judge_rate - float(judged.mean())), 0.0), 1.0)
    residuals = good - weight * judged
    influence = weight * (passed - judge_rate) / row_count
    influence[labelled] += (residuals - residuals.mean()) / label_count
    variance = compute_design_effect(influence, clusters) * (
        judge_rate**2 * _compute_rate_variance(if_passed)
        + (1 - judge_rate) ** 2 * _compute_rate_variance(if_failed)
        + weight**2 * judge_rate * (1 - judge_rate) / row_count
    )
    # This many independent labels would be as precise without the judge.
    effective_count = min(max(rate * (1 - rate) / variance, min_count), row_count)
    low, high = compute_wilson_interval(rate, effective_count)
    scale = min(1.0, (label_high - label_low) / (high - low))
    return CorrectedRate(rate, (rate - (rate - low) * scale, rate + (high - rate) * scale))


def _compute_rate_variance(verdicts: Verdicts) -> float:
    rate = (int(verdicts.sum()) + _UNSEEN_ERRORS) / (len(verdicts) + 2 * _UNSEEN_ERRORS)
    return rate * (1 - rate) / len(verdicts)


def _is_random_sample(
    scores: Numbers, passed: Verdicts, labelled: Verdicts, clusters: Clusters
) -> bool:
    """Test whether labelling is independent of the verdict and of the score's quartile."""
    first_quartile, third_quartile = np.quantile(scores, (0.25, 0.75))
    is_low, is_high = scores < first_quartile, scores > third_quartile
    for feature in (passed, is_low, is_high, is_low | is_high):
        observed = np.bincount(2 * labelled + feature, minlength=4).reshape(2, 2)
        expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / len(scores)
        counts = observed[observed > 0]
        g_statistic = 2 * float(counts @ np.log(counts / expected[observed > 0]))
        if g_statistic > _MAX_G_STATISTIC:
            influence = (labelled - labelled.mean()) * (feature - feature.mean())
            design_effect = compute_design_effect(influence - influence.mean(), clusters)
            if g_statistic / design_effect > _MAX_G_STATISTIC:
                return False
    return True


def compute_length_bias(
    scores: Numbers, labels: Numbers, lengths: Numbers, clusters: Clusters = None
) -> LengthBias | None:
    """Regress the score on log length among rows with the same label. NaN is an unknown length."""
    included = lengths > 0
    levels = np.round(labels[included] * _LABEL_LEVELS).astype(int)
    has_peers = np.bincount(levels)[levels] > 2
    included[np.flatnonzero(included)] = has_peers
    levels = levels[has_peers]
    if len(levels) < 2 * MIN_LABELS:
        return None
    level_sizes = np.bincount(levels)[levels]
    log_lengths, score = (
        values - np.bincount(levels, values)[levels] / level_sizes
        for values in (np.log2(lengths[included]), scores[included])
    )
    sum_of_squares = float(log_lengths @ log_lengths)
    if sum_of_squares < 1e-9:
        return None
    leverage = 1 / level_sizes + log_lengths**2 / sum_of_squares
    if leverage.max() > 1 - 1e-9:  # One row alone would decide the slope.
        return None
    slope = float(log_lengths @ score) / sum_of_squares
    # HC3 standard errors, since scores vary more at some labels and lengths than at others.
    influence = log_lengths * (score - slope * log_lengths) / (1 - leverage) / sum_of_squares
    clusters = _select_clusters(clusters, included)
    variance = float(influence @ influence) * compute_design_effect(influence, clusters)
    degrees = len(levels) - len(np.unique(levels)) - 1
    if clusters is not None:
        degrees = max(min(degrees, len(set(clusters)) - 1), 1)
    radius = compute_t_quantile(degrees) * math.sqrt(variance)
    return LengthBias(slope, (slope - radius, slope + radius))

"""Agreement of a judge with labels or with another model, and of annotators with each other."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

lazy import numpy as np
lazy from numpy.typing import ArrayLike, NDArray

from ldai.batch._data.labels import GOOD_LABEL
from ldai.batch._statistics.intervals import (
    ClusteredMean,
    Clusters,
    Interval,
    compute_mean_interval,
    encode_clusters,
)

type Numbers = NDArray[np.float64]
type Verdicts = NDArray[np.bool_]

_RESAMPLE_COUNT = 4000
_FOLD_COUNT = 10


class Confusion(NamedTuple):
    """A confusion matrix. "Positive" is a pass, and the reference decides "true"."""

    true_positive: int
    false_positive: int
    false_negative: int
    true_negative: int


@dataclass(frozen=True)
class Agreement:
    """The agreement of scores with a reference: human labels, or another model's scores.

    A statistic that is undefined is `None`.

    Attributes:
        n: The number of responses compared.
        rank_correlation: Spearman's, if the reference is graded and not all 0 and 1.
        weighted_kappa: Kappa with quadratic weights, if the reference is graded.
        best_threshold: The threshold with the highest kappa on these rows.
        best_kappa: The kappa to expect from that threshold on other rows, by cross-validation.
    """

    n: int
    accuracy: float | None
    accuracy_interval: Interval
    kappa: float | None
    kappa_interval: Interval
    confusion: Confusion
    roc_auc: float | None
    rank_correlation: float | None
    best_threshold: float | None
    best_kappa: float | None
    weighted_kappa: float | None = None


class AnnotatorAgreement(NamedTuple):
    """The agreement between annotators, which is about the most to expect of a judge.

    Attributes:
        n: The number of responses with two labels or more.
        alpha: Krippendorff's alpha on those responses.
        judge_alpha: The same statistic between the judge and each of those labels.
        kappa: Cohen's kappa between the two annotators who share the most responses.
    """

    n: int
    alpha: float | None
    judge_alpha: float | None
    kappa: float | None


def compute_agreement(
    scores: Numbers,
    passed: Verdicts,
    reference: Numbers,
    truth: Verdicts,
    lower_is_better: bool,
    clusters: Clusters = None,
) -> Agreement:
    """Compare scores and verdicts with a reference that is higher for better responses."""
    count = len(scores)
    oriented = 1 - scores if lower_is_better else scores
    correct = passed == truth
    is_graded, has_both_classes = not _is_binary(reference), 0 < truth.sum() < count
    return Agreement(
        n=count,
        accuracy=float(correct.mean()) if count else None,
        accuracy_interval=compute_mean_interval(correct.tolist(), clusters),
        kappa=compute_kappa(passed, truth),
        kappa_interval=compute_kappa_interval(passed, truth, clusters),
        confusion=_count_confusion(passed, truth),
        roc_auc=_compute_roc_auc(oriented, truth) if has_both_classes else None,
        rank_correlation=_compute_spearman(oriented, reference) if is_graded else None,
        best_threshold=fit_threshold(scores, truth, lower_is_better),
        best_kappa=_cross_validate_kappa(oriented, truth, clusters),
        weighted_kappa=_compute_weighted_kappa(oriented, reference) if is_graded else None,
    )


def compute_annotator_agreement(
    labels: Numbers, oriented_scores: Numbers, passed: Verdicts
) -> AnnotatorAgreement:
    """Compare annotators on responses that each have two labels or more.

    `labels` has one column for each annotator, with NaN for a missing label. Against labels of 0
    and 1, the judge's verdicts are used in place of its scores.
    """
    present = ~np.isnan(labels)
    judged = passed if _is_binary(labels[present]) else oriented_scores
    judge_and_label = np.column_stack([np.repeat(judged, present.sum(axis=1)), labels[present]])
    overlaps = np.triu(present.T.astype(float) @ present, 1)
    first, second = np.unravel_index(overlaps.argmax(), overlaps.shape)
    good = labels[present[:, first] & present[:, second]] >= GOOD_LABEL
    return AnnotatorAgreement(
        len(labels),
        _compute_alpha(labels),
        _compute_alpha(judge_and_label),
        compute_kappa(good[:, first], good[:, second]),
    )


def compute_kappa(passed: ArrayLike, truth: ArrayLike) -> float | None:
    """Return Cohen's kappa, or `None` if both give the same verdict on every row."""
    kappa = _compute_kappas(*_count_confusion(passed, truth))
    return float(kappa) if np.isfinite(kappa) else None


def compute_kappa_interval(
    passed: ArrayLike, truth: ArrayLike, clusters: Clusters = None
) -> Interval:
    """Return the 95% interval of kappa, by a Bayesian bootstrap at the effective sample size.

    Jeffreys' prior keeps the interval from collapsing when a cell of the matrix is empty.
    """
    if (kappa := compute_kappa(passed, truth)) is None:
        return None
    influence, _ = _compute_kappa_influence(passed, truth, kappa)
    counts = np.divide(_count_confusion(passed, truth), compute_design_effect(influence, clusters))
    matrices = np.random.default_rng(0).dirichlet(counts + 0.5, _RESAMPLE_COUNT)
    low, high = np.quantile(_compute_kappas(*matrices.T), (0.025, 0.975))
    return min(float(low), kappa), max(float(high), kappa)


def compare_kappas(
    passed_a: ArrayLike, passed_b: ArrayLike, truth: ArrayLike, clusters: Clusters = None
) -> tuple[float, tuple[float, float]] | None:
    """Return `kappa_a - kappa_b` on the same rows with its 95% interval, by the delta method."""
    kappa_a, kappa_b = compute_kappa(passed_a, truth), compute_kappa(passed_b, truth)
    if kappa_a is None or kappa_b is None:
        return None
    influence_a, scale_a = _compute_kappa_influence(passed_a, truth, kappa_a)
    influence_b, scale_b = _compute_kappa_influence(passed_b, truth, kappa_b)
    influence = ClusteredMean.from_values((influence_a - influence_b).tolist(), clusters)
    if influence.cluster_count < 2:
        return None
    difference, radius = kappa_a - kappa_b, influence.compute_radius(unseen=max(scale_a, scale_b))
    return difference, (max(difference - radius, -2.0), min(difference + radius, 2.0))


def fit_threshold(
    scores: ArrayLike, truth: ArrayLike, lower_is_better: bool = False
) -> float | None:
    """Return the threshold with the highest kappa, or `None` if `truth` has only one class."""
    values, good = np.asarray(scores, float), np.asarray(truth, bool)
    if good.all() or not good.any():
        return None
    return abs(_find_best_cutoff(-values if lower_is_better else values, good))


def compute_design_effect(influence: Numbers, clusters: Clusters) -> float:
    """Return the factor, at least 1, by which clustering raises an estimate's variance.

    `influence` is each row's first-order contribution to the estimate's error.
    """
    if clusters is None:
        return 1.0
    indices = np.array(encode_clusters(clusters))
    sizes = np.bincount(indices)
    if (independent := float(influence @ influence)) < 1e-12:
        return float(sizes @ sizes) / len(indices)  # No evidence, so assume full correlation.
    totals = np.bincount(indices, influence)
    return max(float(totals @ totals) / independent, 1.0)


def _compute_kappa_influence(
    passed: ArrayLike, truth: ArrayLike, kappa: float
) -> tuple[Numbers, float]:
    """Return each row's influence on kappa, and the influence of one changed verdict."""
    first, second = np.asarray(passed, float), np.asarray(truth, float)
    first_rate, second_rate = first.mean(), second.mean()
    scale = 1 / float(first_rate + second_rate - 2 * first_rate * second_rate)
    by_chance = first * (1 - 2 * second_rate) + second * (1 - 2 * first_rate)
    influence = scale * ((1 - kappa) * by_chance - np.abs(first - second))
    return influence - influence.mean(), scale


def _is_binary(values: Numbers) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _count_confusion(passed: ArrayLike, truth: ArrayLike) -> Confusion:
    judged, good = np.asarray(passed, bool), np.asarray(truth, bool)
    cells = (judged & good, judged & ~good, ~judged & good, ~judged & ~good)
    return Confusion(*(int(cell.sum()) for cell in cells))


def _compute_kappas(tp: Any, fp: Any, fn: Any, tn: Any) -> Any:
    """Return the kappa of one confusion matrix or of arrays of them; NaN where it is undefined."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(2.0 * (tp * tn - fp * fn), (tp + fp) * (fp + tn) + (tp + fn) * (fn + tn))


def _compute_alpha(labels: Numbers) -> float | None:
    """Return Krippendorff's alpha for interval data, which on 0 and 1 is the nominal alpha."""
    if np.nanmin(labels) == np.nanmax(labels):
        return None
    counts = (~np.isnan(labels)).sum(axis=1)
    within_rows = np.average(np.nanvar(labels, axis=1, ddof=1), weights=counts)
    return float(1 - within_rows / np.nanvar(labels, ddof=1))


def _compute_weighted_kappa(first: Numbers, second: Numbers) -> float | None:
    """Return kappa with quadratic weights, in the form that needs no categories."""
    by_chance = first.var() + second.var() + (first.mean() - second.mean()) ** 2
    return float(1 - np.mean((first - second) ** 2) / by_chance) if by_chance > 1e-12 else None


def _compute_ranks(values: Numbers) -> Numbers:
    """Rank from 1. Ties get their mean rank."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[indices]


def _compute_roc_auc(oriented: Numbers, truth: Verdicts) -> float:
    good_count = int(truth.sum())
    wins = _compute_ranks(oriented)[truth].sum() - math.comb(good_count + 1, 2)
    return float(wins / (good_count * (len(truth) - good_count)))


def _compute_spearman(first: Numbers, second: Numbers) -> float | None:
    if len(first) < 2 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return None
    return float(np.corrcoef(_compute_ranks(first), _compute_ranks(second))[0, 1])


def _find_best_cutoff(oriented: Numbers, truth: Verdicts) -> float:
    cutoffs = np.unique(oriented)
    good, bad = np.sort(oriented[truth]), np.sort(oriented[~truth])
    fn, tn = np.searchsorted(good, cutoffs), np.searchsorted(bad, cutoffs)
    best = int(np.nan_to_num(_compute_kappas(len(good) - fn, len(bad) - tn, fn, tn)).argmax())
    # Halfway to the next worse score, so that rounding it for display changes no verdict.
    return float(cutoffs[max(best - 1, 0)] + cutoffs[best]) / 2


def _cross_validate_kappa(oriented: Numbers, truth: Verdicts, clusters: Clusters) -> float | None:
    """Judge each row by the best cutoff of the other folds. A cluster stays in one fold."""
    if min(truth.sum(), (~truth).sum()) < 2:
        return None
    indices = np.arange(len(truth)) if clusters is None else np.array(encode_clusters(clusters))
    good_rates = np.bincount(indices, truth) / np.bincount(indices)
    if len(good_rates) < 2:
        return None
    # Stratified, so that both classes remain when any one fold is held out.
    order = np.lexsort((np.random.default_rng(0).random(len(good_rates)), good_rates))
    folds = (order.argsort() % _FOLD_COUNT)[indices]
    cutoffs = [
        _find_best_cutoff(oriented[folds != n], truth[folds != n]) for n in range(_FOLD_COUNT)
    ]
    return compute_kappa(oriented >= np.array(cutoffs)[folds], truth)

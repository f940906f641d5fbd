"""Statistics of live traffic: sequential comparison with a control, and drops over time."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import combinations, compress
from typing import Any, NamedTuple

lazy import numpy as np

from ldai.batch._results import Record, Results, Series
from ldai.batch._statistics.changes import Change, compute_length_ratio
from ldai.batch._statistics.intervals import (
    UNSEEN_CLUSTERS,
    ClusteredMean,
    compute_independent_interval,
    compute_sequence_quantile,
    encode_clusters,
)
from ldai.batch._statistics.scores import Scores, find_current_entry, get_cluster_ids

LIVE_ALPHA = 0.05
"""The probability that a live gate ever raises a false alarm, over all its comparisons."""

_BLOCK_SIZE = 25
_MEDIAN_START = 200  # The blocks up to this one get half of the error rate for late falls.
_MIN_PERIOD_DROP = 0.1
_MAX_BUCKETS = 100
_HOUR, _DAY = 3600, 86_400


class PeriodDrop(NamedTuple):
    """A period, in Unix time, in which a series passed significantly less often than before it."""

    series: Series
    start: float
    end: float
    pass_rate: float
    other_pass_rate: float


class SequentialEstimate(NamedTuple):
    """Both arms' means from the response at index `start`, and the radius of their difference."""

    start: int
    control_mean: float
    variation_mean: float
    radius: float


def split_judge_versions(results: Results) -> Results:
    """Give each fingerprint of a judge its own series, so that their scores are never pooled.

    If a judge and model have several fingerprints, `model` becomes `MODEL@FINGERPRINT`. A version
    that never scored, such as a broken flag edit, has no series: its failures count in another.
    """
    versions: dict[tuple[str, str | None], set[str | None]] = {}
    current: dict[str, tuple[str | None, str | None]] = {}
    for (judge, model, _), entries in results.entries.items():
        fingerprints = {entry.judge_fingerprint for entry in entries if entry.score is not None}
        versions.setdefault((judge, model), set()).update(fingerprints)
        if fingerprints and (entry := find_current_entry(entries)):
            current[judge] = model, entry.judge_fingerprint
    if all(len(own) == 1 or judge not in current for (judge, _), own in versions.items()):
        return results

    def rename_model(record: Record) -> Record:
        has_scored = record.judge_fingerprint in versions[record.judge, record.model]
        if not has_scored and record.judge in current:
            record.model, record.judge_fingerprint = current[record.judge]
        if len(versions[record.judge, record.model]) > 1:
            record.model = f"{record.model or ''}@{(record.judge_fingerprint or 'unknown')[:8]}"
        return record

    rubrics = {s: text for s, text in results.rubrics.items() if len(versions[s[:2]]) == 1}
    return Results.from_records(map(rename_model, results), rubrics=rubrics)


def compute_live_change(
    old: Series, new: Series, control: Scores, variation: Scores, alpha: float
) -> Change:
    """Compare a variation with its control, with a false alarm rate of `alpha` over all looks."""
    if not control or not variation:
        return Change(old, new, variation.lower_is_better, False, len(control), len(variation))
    entries = control.entries + variation.entries
    order = np.lexsort(([entry.row for entry in entries], [entry.time or 0 for entry in entries]))
    is_variation = order >= len(control)
    clusters = np.array(encode_clusters(get_cluster_ids(entries) or range(len(entries))))
    sign = -1 if variation.lower_is_better else 1
    scores = sign * np.array(control.means + variation.means)
    estimate = estimate_sequentially(scores[order], is_variation, clusters[order], alpha)
    old_mean, new_mean = abs(estimate.control_mean), abs(estimate.variation_mean)
    difference = new_mean - old_mean
    new_rows = int(is_variation[estimate.start :].sum())
    return Change(
        old,
        new,
        variation.lower_is_better,
        paired=False,
        old_rows=len(entries) - estimate.start - new_rows,
        new_rows=new_rows,
        old_mean=old_mean,
        new_mean=new_mean,
        estimate=difference,
        interval=(max(difference - estimate.radius, -1.0), min(difference + estimate.radius, 1.0)),
        length_ratio=compute_length_ratio(control.entries, variation.entries),
        anytime_valid=True,
        since=entries[order[estimate.start]].time if estimate.start else None,
    )


def estimate_sequentially(
    scores: Any, is_variation: Any, clusters: Any, alpha: float
) -> SequentialEstimate:
    """Return the estimate for the whole period, or from the start of a significant fall.

    The arguments are arrays in time order, and higher scores are better. Time is cut into blocks,
    each of which has the same weight in both arms, so a change in the traffic split cannot turn a
    trend that affects both arms into a difference. A confidence sequence begins at each block. The
    first gets half of `alpha`, and the others share the rest, so a late fall is not diluted by a
    long good history.
    """
    arms = np.flatnonzero(~is_variation), np.flatnonzero(is_variation)
    starts = _find_block_starts(*arms)
    offsets = [np.searchsorted(arm, starts) for arm in arms]
    sizes = [np.diff(offset, append=len(arm)) for arm, offset in zip(arms, offsets, strict=True)]
    block_weights = sizes[0] * sizes[1] / (sizes[0] + sizes[1])
    means, variances, counts = np.stack(
        [
            _compute_suffix_moments(
                scores[arm], np.repeat(block_weights / size, size), clusters[arm], offset
            )
            for arm, offset, size in zip(arms, offsets, sizes, strict=True)
        ],
        axis=1,
    )
    # A small arm may not have seen a rare failure yet, so it gets at least the pooled variance.
    pooled = (variances * counts**2).sum(axis=0) / counts.sum(axis=0)
    variance = (np.maximum(variances, pooled / counts) + UNSEEN_CLUSTERS / counts**2).sum(axis=0)
    remaining = _MEDIAN_START / (_MEDIAN_START + np.arange(len(starts)))
    shares = np.append(1, -np.diff(remaining)) / 2
    quantiles = map(
        compute_sequence_quantile, counts.min(axis=0).tolist(), alpha * shares, strict=True
    )
    radii = np.sqrt(variance) * list(quantiles)
    evidence = (means[0] - means[1]) / radii
    index = int(evidence.argmax()) if evidence.max() > 1 else 0
    control_mean, variation_mean = means[:, index].tolist()
    return SequentialEstimate(starts[index], control_mean, variation_mean, float(radii[index]))


def _find_block_starts(control: Any, variation: Any) -> list[int]:
    """Cut the time order into blocks with `_BLOCK_SIZE` or more responses of each arm.

    Later responses never move an earlier start, which the error bound depends on.
    """
    boundaries = [0]
    while True:
        last_control = control.searchsorted(boundaries[-1]) + _BLOCK_SIZE - 1
        last_variation = variation.searchsorted(boundaries[-1]) + _BLOCK_SIZE - 1
        if last_control >= len(control) or last_variation >= len(variation):
            return boundaries[:-1] or [0]  # The incomplete block joins the one before it.
        boundaries.append(int(max(control[last_control], variation[last_variation])) + 1)


def _compute_suffix_moments(scores: Any, weights: Any, clusters: Any, offsets: Any) -> Any:
    """Return the weighted mean, its cluster-robust variance and the effective cluster count of
    the scores from each offset to the end, in one pass from the newest to the oldest."""
    scores, weights, clusters = scores[::-1], weights[::-1], clusters[::-1]
    order = np.argsort(clusters, kind="stable")
    first_of_cluster = np.searchsorted(clusters[order], clusters[order])

    def sum_within_clusters(values: Any) -> Any:
        totals, running = np.append(0, values[order].cumsum()), np.empty(len(values))
        running[order] = totals[1:] - totals[first_of_cluster]
        return running

    def sum_suffixes(values: Any) -> Any:
        return values.cumsum()[len(scores) - 1 - offsets]

    weighted = weights * scores
    total, size = sum_within_clusters(weighted), sum_within_clusters(weights)
    # Each score changes its own cluster's term in a sum over clusters.
    total_squares = sum_suffixes(total**2 - (total - weighted) ** 2)
    products = sum_suffixes(total * size - (total - weighted) * (size - weights))
    size_squares = sum_suffixes(size**2 - (size - weights) ** 2)
    weight = sum_suffixes(weights)
    mean, count = sum_suffixes(weighted) / weight, np.round(weight**2 / size_squares, 6)
    squares = np.maximum(total_squares - 2 * mean * products + mean**2 * size_squares, 0)
    return np.array([mean, squares / weight**2 * count / np.maximum(count - 1, 1), count])


def find_period_drop(series: Series, scores: Scores, alpha: float) -> PeriodDrop | None:
    """Find the run of hours or days whose pass rate is most clearly below the earlier rate."""
    times = [entry.time for entry in scores.entries if entry.time is not None]
    if not times or len(times) < len(scores):
        return None
    all_times, pass_times = sorted(times), sorted(compress(times, scores.passed))
    span = all_times[-1] - all_times[0]
    width = _HOUR if span <= 2 * _DAY else _DAY * math.ceil(span / _DAY / _MAX_BUCKETS)
    edges = range(int(all_times[0] // width * width), int(all_times[-1]) + width + 1, width)
    # The start of each bucket that has a score, and the end of the last one.
    starts = list({bisect_left(all_times, edge): edge for edge in edges}.values())
    counts = [bisect_left(all_times, start) for start in starts]
    passes = [bisect_left(pass_times, start) for start in starts]

    def score_periods() -> Iterator[tuple[float, int, int]]:
        for start, end in combinations(range(1, len(starts)), 2):
            count = counts[end] - counts[start]
            drop = passes[start] / counts[start] - (passes[end] - passes[start]) / count
            if drop >= _MIN_PERIOD_DROP:
                yield (
                    drop / math.sqrt(1 / counts[start] + 1 / count),
                    starts[start],
                    starts[end - 1] + width,
                )

    if not (best := max(score_periods(), default=None)):
        return None
    _, start, end = best

    def estimate_rate(low: int, high: int) -> ClusteredMean:
        mask = [low <= time < high for time in times]
        clusters = scores.clusters and list(compress(scores.clusters, mask))
        return ClusteredMean.from_values(list(compress(scores.passed, mask)), clusters)

    before, during = estimate_rate(0, start), estimate_rate(start, end)
    interval = compute_independent_interval(before, during, alpha / math.comb(len(starts) - 1, 2))
    if interval is None or interval[1] >= 0:
        return None
    return PeriodDrop(series, start, end, during.mean, before.mean)

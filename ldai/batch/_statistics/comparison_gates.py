"""The gates that compare scores: with a baseline, with the first side, or with a live control."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import replace
from enum import Enum, auto

from ldai.batch._reports.formatting import format_against_limit, format_count, format_time
from ldai.batch._results import Results, Series
from ldai.batch._statistics.baseline import (
    TOO_FEW_ROWS,
    find_baseline_series,
    get_judge_info,
    get_row_entries,
    map_baseline_rows,
    validate_baseline,
    validate_same_requests,
)
from ldai.batch._statistics.changes import (
    EARLY_PASS_ALPHA,
    Change,
    add_details,
    compute_paired_change,
    pair_scores,
)
from ldai.batch._statistics.gate_result import Coverage, GateResult
from ldai.batch._statistics.gate_settings import Gate
from ldai.batch._statistics.groups import split_entries
from ldai.batch._statistics.intervals import (
    ALPHA,
    MIN_SEQUENCE_CLUSTERS,
    ROUNDING_TOLERANCE,
    UNSEEN_CLUSTERS,
    ClusteredMean,
    compute_t_quantile,
)
from ldai.batch._statistics.scores import Scores, get_cluster_ids
from ldai.batch._statistics.summary import Summary
from ldai.errors import DataError

FAMILY_ALPHA = 0.075
"""The probability that any significance test of a run fails it although nothing changed."""

_MAX_ESTIMATED_ROWS = 1_000_000
_REMOVED_CRITERION = (
    "the baseline has this criterion, but this run does not; "
    "restore it, or write the baseline again without it"
)


class Decision(Enum):
    """What the rows show about a regression."""

    SIGNIFICANT = auto()
    EXCEEDS_MARGIN = auto()
    RULED_OUT = auto()
    INCONCLUSIVE = auto()


def check_comparisons(
    results: Results, summary: Summary, gated: Collection[Series], gate: Gate
) -> list[GateResult]:
    """Decide the comparisons of the `gated` series together, so that false alarms do not add up."""
    if summary.control is not None:
        return list(_check_live(summary, gate))
    pending = [
        _compare_with_first_side(results, change, gate)
        for change in summary.changes
        if change.new in gated and change.paired
    ]
    if baseline := gate.baseline:
        pending += [_compare_with_baseline(results, summary, s, baseline, gate) for s in gated]
        keys = {series.judge for series in gated}
        pending += [
            GateResult(Series(key), "baseline", False, _REMOVED_CRITERION, None, gate.margin)
            for key in dict.fromkeys(series.judge for series in get_judge_info(baseline))
            if key not in keys
        ]
    count = sum(result.change is not None for result in pending)
    return [_decide_paired(result, count, gate) for result in pending]


def decide_regression(improvement: ClusteredMean, margin: float, comparison_count: int) -> Decision:
    """Decide on a complete run, which has `comparison_count` comparisons in all.

    Both ways to fail are adjusted for that count: the significance level by Bonferroni's rule, and
    the estimate that fails without significance in proportion. The bounds are monotone, so a run
    that is worse on every row never gets a better decision.
    """
    alpha = min(ALPHA, FAMILY_ALPHA / comparison_count)
    if improvement.mean < 0 and improvement.negated.compute_monotone_lower_bound(alpha) > 0:
        return Decision.SIGNIFICANT
    if round(improvement.mean + margin * comparison_count, ROUNDING_TOLERANCE) < 0:
        return Decision.EXCEEDS_MARGIN
    # An unseen row could regress by the whole scale, however little the seen ones changed.
    if improvement.compute_monotone_lower_bound(unseen=1) >= -margin or (
        improvement.mean > 0 and improvement.compute_monotone_lower_bound() > 0
    ):
        return Decision.RULED_OUT
    return Decision.INCONCLUSIVE


def decide_sequentially(
    improvement: ClusteredMean, margin: float, comparison_count: int
) -> Decision:
    """Decide on the rows so far, with error rates that hold however often this is called."""
    if improvement.mean + improvement.compute_sequence_radius(ALPHA / comparison_count) < 0:
        return Decision.SIGNIFICANT
    # A pass needs every comparison to pass, so this level needs no adjustment.
    if improvement.mean - improvement.compute_sequence_radius(EARLY_PASS_ALPHA) >= -margin:
        return Decision.RULED_OUT
    return Decision.INCONCLUSIVE


def _compare_with_first_side(results: Results, change: Change, gate: Gate) -> GateResult:
    row_count = len(get_row_entries(results.entries[change.new]))
    exempt = _list_inapplicable(results, change.old) & _list_inapplicable(results, change.new)
    return _prepare_gate(change, Coverage(change.new_rows, row_count, row_count), len(exempt), gate)


def _compare_with_baseline(
    results: Results, summary: Summary, series: Series, baseline: Results, gate: Gate
) -> GateResult:
    entries, judges = results.entries[series], get_judge_info(results)
    try:
        validate_baseline(baseline, judges)
        old = find_baseline_series(series, judges[series], results.legacy_hashes, baseline)
        if old is None:
            detail = "it is new, so the baseline has no scores to compare with"
            return GateResult(series, "baseline", True, detail, None, gate.margin, is_new=True)
        rows, old_rows = get_row_entries(entries), get_row_entries(baseline.entries[old])
        row_numbers = map_baseline_rows(results, rows, old_rows)
        validate_same_requests(results, series, old_rows)
    except DataError as error:
        return GateResult(series, "baseline", False, str(error), None, gate.margin)
    old_scores = Scores(baseline.entries[old])
    pairs = pair_scores(old_scores, Scores(entries), row_numbers)
    coverage, all_old = Coverage(len(pairs), len(rows), len(old_rows)), None
    # The rows are a random sample of the baseline's, unless the data set changed or calls failed.
    if results.stopped_early and (len(pairs), len(old_rows)) == (len(rows), results.planned_rows):
        scored_rows, means = old_scores.average_trials()
        all_old = ClusteredMean.from_values(means, get_cluster_ids(scored_rows))
    options = judges[series].lower_is_better, results.stopped_early
    by_row = {pair.new.row: pair for pair in pairs} if summary.by else {}
    groups = {
        name: compute_paired_change(
            old, series, [by_row[entry.row] for entry in own if entry.row in by_row], *options
        )
        for name, own in split_entries(results, rows, summary.by).items()
    }
    change = add_details(
        compute_paired_change(old, series, pairs, *options, all_old), groups, results
    )
    exempt = _list_inapplicable(baseline, old) & {
        row_numbers.get(row) for row in _list_inapplicable(results, series)
    }
    return _prepare_gate(replace(change, with_baseline=True), coverage, len(exempt), gate)


def _list_inapplicable(results: Results, series: Series) -> set[int]:
    return {entry.row for entry in results.entries[series] if entry.not_applicable}


def _prepare_gate(change: Change, coverage: Coverage, exempt_count: int, gate: Gate) -> GateResult:
    """Return a result that has a `change` to decide on, or that fails for lack of rows.

    `exempt_count` is the number of rows to which the judge applies on neither side.
    """
    result = GateResult(change.new, "baseline", False, "", None, gate.margin, coverage=coverage)
    if 2 * coverage.paired_rows < coverage.new_rows - exempt_count:
        return result._replace(
            detail=f"only {coverage.paired_rows:,} of {coverage.new_rows:,} rows are scored on "
            "both sides, and half must be"
        )
    if change.interval is None:
        return result._replace(detail=TOO_FEW_ROWS)
    return result._replace(value=change.estimate, change=change)


def _decide_paired(result: GateResult, comparison_count: int, gate: Gate) -> GateResult:
    if (change := result.change) is None or (improvement := change.improvement) is None:
        return result
    decide = decide_sequentially if change.anytime_valid else decide_regression
    decision = decide(improvement, gate.margin, comparison_count)
    if decision is Decision.INCONCLUSIVE and not change.anytime_valid:
        result = result._replace(rows_needed=_estimate_rows_needed(improvement, gate.margin))
    return _apply_decision(result, change, decision, gate)


def _estimate_rows_needed(improvement: ClusteredMean, margin: float) -> int | None:
    """Return how many rows like these would rule out `margin`, or `None` above a million."""

    def is_sufficient(row_count: int) -> bool:
        factor = row_count / improvement.count
        cluster_count = improvement.effective_clusters * factor
        variance = improvement.variance / factor + UNSEEN_CLUSTERS / cluster_count**2
        radius = compute_t_quantile(max(round(cluster_count) - 1, 1)) * math.sqrt(variance)
        return improvement.mean - radius >= -margin

    row_counts = range(improvement.count, _MAX_ESTIMATED_ROWS + 1)
    index = bisect_left(row_counts, True, key=is_sufficient)
    return row_counts[index] if index < len(row_counts) else None


def _check_live(summary: Summary, gate: Gate) -> Iterator[GateResult]:
    changes = {change.new: change for change in summary.changes}
    variations = [s.series for s in summary.judges if s.series.variant != summary.control]
    for series in variations or [summary.judges[0].series]:
        result = GateResult(series, "live", not gate.conclusive, "", None, gate.margin)
        if (change := changes.get(series)) and change.interval:
            # The interval is already adjusted for the number of comparisons.
            is_ruled_out = min(map(change.orient_difference, change.interval)) >= -gate.margin
            decision = Decision.RULED_OUT if is_ruled_out else Decision.INCONCLUSIVE
            decision = Decision.SIGNIFICANT if change.direction == "worse" else decision
            result = result._replace(value=change.estimate, change=change)
            yield _apply_decision(result, change, decision, gate)
        else:
            detail = (
                f"this version of the judge has not scored both it and {summary.control}"
                if variations
                else f"no variation other than {summary.control} has scores yet"
            )
            yield result._replace(detail=detail, inconclusive=True)


def _apply_decision(
    result: GateResult, change: Change, decision: Decision, gate: Gate
) -> GateResult:
    noun = "rise" if change.lower_is_better else "drop"
    if decision is Decision.SIGNIFICANT:
        since = f" since {format_time(change.since)}" if change.since else ""
        return result._replace(passed=False, detail=f"the scores got worse beyond doubt{since}")
    if decision is Decision.EXCEEDS_MARGIN:
        size = format_against_limit(abs(change.estimate or 0), gate.margin)
        detail = (
            f"a {noun} of {size} exceeds the margin of {gate.margin:g}, though it may be chance"
        )
        return result._replace(passed=False, detail=detail)
    if decision is Decision.RULED_OUT:
        return result._replace(passed=True, detail=f"a {noun} of {gate.margin:g} is ruled out")
    detail = f"{format_count(change.new_rows, 'row')} cannot rule out a {noun} of {gate.margin:g}"
    if result.rows_needed:
        detail += f"; about {result.rows_needed:,} rows would"
    elif change.anytime_valid and change.interval == (-1, 1):
        detail += f"; each side needs {MIN_SEQUENCE_CLUSTERS} or more independent clusters"
    return result._replace(passed=not gate.conclusive, detail=detail, inconclusive=True)

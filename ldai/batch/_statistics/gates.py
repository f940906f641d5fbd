"""Decides whether a run passes."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from ldai.batch._reports.formatting import format_against_limit, format_count
from ldai.batch._results import RecordEntry, Results, Series
from ldai.batch._statistics.agreement import Agreement
from ldai.batch._statistics.baseline import (
    get_judge_info,
    get_row_entries,
    map_baseline_rows,
    select_last_run,
)
from ldai.batch._statistics.bias import MIN_LABELS
from ldai.batch._statistics.changes import EARLY_PASS_ALPHA
from ldai.batch._statistics.gate_result import ASSUMED_DIRECTION_NOTE, GateResult
from ldai.batch._statistics.gate_settings import Gate, resolve_limits, validate_gate
from ldai.batch._statistics.intervals import ALPHA, ROUNDING_TOLERANCE, ClusteredMean
from ldai.batch._statistics.scores import Scores, get_cluster_ids
from ldai.batch._statistics.series_summary import SeriesSummary
from ldai.batch._statistics.sides import Side, list_generated_entries
from ldai.batch._statistics.summary import Summary, get_summarized_results
from ldai.errors import DataError
lazy from ldai.batch._statistics.comparison_gates import check_comparisons

__all__ = ["GateResult", "check_gates"]


def check_gates(results: Results, summary: Summary, gate: Gate) -> list[GateResult]:
    """Check a run against a gate. The run passes if every result has `passed`.

    An incomplete run, and a series that scored nothing, always fail on errors. Of several
    generated sides, the first is the old one: the others are compared with it, and no limit
    applies to it.

    Args:
        results: The return value of `run` or `load_results`.
        summary: The return value of `summarize` for them.
        gate: The limits.

    Returns:
        One result for each gate of each series and side.

    Raises:
        DataError: If a limit cannot apply to this run, or a gated judge's direction is in doubt.

    Example:
        >>> gates = check_gates(results, summarize(results), Gate(fail_under=0.7))
        >>> assert all(gate.passed for gate in gates), [gate.detail for gate in gates]
    """
    results = select_last_run(get_summarized_results(results, summary))
    judges = get_judge_info(results)
    validate_gate(gate, judges, sides=results.sides, is_live=summary.control is not None)
    limits = resolve_limits(gate, judges)
    # A poor old side must not block the change that fixes it.
    gated = [s for s in judges if not any(c.paired and c.old == s for c in summary.changes)]
    is_comparison = gate.baseline or summary.changes or summary.control is not None
    comparisons = check_comparisons(results, summary, gated, gate) if is_comparison else []
    agreements = {} if gate.min_kappa is None else _list_agreements(summary, judges)
    checked = [_check_generation(side, gate.max_error_rate) for side in summary.sides]
    for side in summary.sides[1:] or summary.sides:
        if gate.max_cost_increase is not None:
            checked += _check_costs(results, side, gate.baseline, gate.max_cost_increase)
        if gate.max_p95_ms is not None:
            checked.append(_check_latency(results, side, gate.max_p95_ms))
    for s in summary.judges:
        if s.series in judges:
            checked.append(_check_errors(s, summary, gate.max_error_rate))
        if s.series in gated:
            own = [_check_mean(results, s, limits[s.series])] if s.series in limits else []
            own += [_check_kappa(s, agreements[s.series], gate)] if s.series in agreements else []
            own += [result for result in comparisons if result.series == s.series]
            checked += (_note_direction(result, s) for result in own)
    checked += [result for result in comparisons if result.series not in judges]
    if results.stopped_early and all(result.passed for result in checked):
        # The run stopped for other limits than these, and the rows that it skipped could fail them.
        return [result._replace(passed=not result.inconclusive) for result in checked]
    return checked


def _note_direction(result: GateResult, summary: SeriesSummary) -> GateResult:
    if summary.direction == "declared" or result.value is None:
        return result
    return result._replace(detail=result.detail + ASSUMED_DIRECTION_NOTE)


def _check_limit(
    result: GateResult, subject: str, *, is_maximum: bool, unit: str = "", digits: int = 3
) -> GateResult:
    """Compare a result's value with its limit, and describe the outcome."""
    scale = 100 if unit == "%" else 1
    value, limit = (result.value or 0) * scale, (result.limit or 0) * scale
    excess = round(value - limit, ROUNDING_TOLERANCE)
    passed = excess <= 0 if is_maximum else excess >= 0
    if is_maximum:
        relation = "is within the maximum" if passed else "is above the maximum"
    else:
        relation = "meets the minimum" if passed else "is below the minimum"
    measured = format_against_limit(value, limit, digits)
    detail = f"{subject} of {measured}{unit} {relation} of {limit:g}{unit}"
    return result._replace(passed=passed, detail=detail)


def _require_evidence(result: GateResult, estimate: ClusteredMean, bound: float) -> GateResult:
    """After an early stop, keep a verdict only if a confidence sequence excludes `bound`."""
    alpha = EARLY_PASS_ALPHA if result.passed else ALPHA
    if abs(estimate.mean - bound) > estimate.compute_sequence_radius(alpha):
        return result
    detail = f"{result.detail}, but the run stopped before that was certain"
    return result._replace(passed=True, inconclusive=True, detail=detail)


def _describe_error_rate(count: int, total: int, outcome: str, limit: float) -> str:
    if not count:
        return f"0 of {total:,} {outcome}"
    relation = "within" if count / total <= limit else "above"
    return f"{count:,} of {total:,} {outcome}, {relation} the maximum of {100 * limit:g}%"


def _check_generation(side: Side, limit: float) -> GateResult:
    total = side.responses + side.errors
    rate = side.errors / total if total else None
    detail = _describe_error_rate(side.errors, total, "responses could not be generated", limit)
    passed = bool(side.responses) and (rate or 0) <= limit
    return GateResult(
        Series("generate", None, side.name), "generation", passed, detail, rate, limit
    )


def _check_errors(s: SeriesSummary, summary: Summary, limit: float) -> GateResult:
    rate = s.errors / s.calls if s.calls else None
    detail = f"{s.errors:,} of {s.calls:,} calls failed" if s.calls else "no call was made"
    if summary.incomplete:
        passed, detail = False, f"{detail}, and the run stopped early"
    elif not (s.scored or s.not_applicable or (summary.period and limit == 1)):
        passed, detail = False, f"{detail}, and nothing was scored"
    else:
        passed = (rate or 0) <= limit
        detail = _describe_error_rate(s.errors, s.calls, "calls failed", limit)
    return GateResult(s.series, "errors", passed, detail, rate, limit)


def _check_mean(results: Results, s: SeriesSummary, limit: float) -> GateResult:
    result = GateResult(s.series, "mean", False, "the mean is undefined", s.mean, limit)
    if s.mean is None:
        return result
    result = _check_limit(result, "the mean", is_maximum=s.lower_is_better)
    if not results.stopped_early:
        return result
    return _require_evidence(result, Scores(results.entries[s.series]).mean, limit)


def _list_agreements(summary: Summary, judges: Collection[Series]) -> dict[Series, list[Agreement]]:
    """Return the agreements that gate each series: with its labels, or else with other models."""
    pairs = {
        pair: c for pair, c in summary.between_models.items() if all(s in judges for s in pair)
    }
    # A plain check is not calibrated, unless the run has no model.
    calibrated = [series for series in judges if series.model] or judges
    agreements = {
        s.series: [s.labels.agreement]
        if s.labels
        else [comparison.agreement for pair, comparison in pairs.items() if s.series in pair]
        for s in summary.judges
        if s.series in calibrated
    }
    # If no series has a reference, all are gated, so that they fail.
    return {series: own for series, own in agreements.items() if own} or agreements


def _check_kappa(s: SeriesSummary, agreements: Sequence[Agreement], gate: Gate) -> GateResult:
    kappas = [agreement.kappa for agreement in agreements if agreement.kappa is not None]
    row_count = min((agreement.n for agreement in agreements), default=0)
    result = GateResult(s.series, "kappa", False, "", None, gate.min_kappa)
    if row_count < MIN_LABELS:
        noun = "rows scored by both models" if agreements and not s.labels else "labels"
        detail = f"too few {noun} for a kappa: {row_count}, and it needs {MIN_LABELS} or more"
        return result._replace(detail=detail)
    if len(kappas) < len(agreements):
        return result._replace(detail="kappa is undefined, since every verdict is the same")
    subject = f"on {format_count(row_count, 'row')}, the kappa"
    return _check_limit(result._replace(value=min(kappas)), subject, is_maximum=False)


def _check_latency(results: Results, side: Side, limit: float) -> GateResult:
    p95 = side.latency_ms["p95"] if side.latency_ms else None
    series = Series("generate", None, side.name)
    result = GateResult(series, "latency", False, "the latency is unknown", p95, limit)
    if p95 is None:
        return result
    result = _check_limit(result, "the p95 latency", is_maximum=True, unit=" ms", digits=0)
    if not results.stopped_early:
        return result
    entries = list_generated_entries(results, side.name)
    is_slow = [((e.generation and e.generation.duration_ms) or 0) > limit for e in entries]
    slow_rate = ClusteredMean.from_values(is_slow, get_cluster_ids(entries))
    return _require_evidence(result, slow_rate, 0.05)


def _check_costs(
    results: Results, side: Side, baseline: Results | None, limit: float
) -> Iterator[GateResult]:
    """Compare a side's cost with that of each old side, on the rows that both answered."""
    result = GateResult(Series("generate", None, side.name), "cost", False, "", None, limit)
    entries = list_generated_entries(results, side.name)
    if len(results.sides) > 1:
        old_entries = list_generated_entries(results, results.sides[0])
        yield _check_cost(result, results, entries, old_entries, {e.row: e.row for e in entries})
    if baseline and baseline.sides:
        old_side = side.name if side.name in baseline.sides else baseline.sides[-1]
        old_entries = list_generated_entries(select_last_run(baseline), old_side)
        try:
            old_rows = map_baseline_rows(results, *map(get_row_entries, (entries, old_entries)))
        except DataError:  # The baseline gate gives the reason.
            old_rows = {}
        yield _check_cost(result, results, entries, old_entries, old_rows)


def _check_cost(
    result: GateResult,
    results: Results,
    entries: Sequence[RecordEntry],
    old_entries: Sequence[RecordEntry],
    old_rows: Mapping[int, int],
) -> GateResult:
    old_costs, new_costs = _compute_row_costs(old_entries), _compute_row_costs(entries)
    rows = [
        e
        for e in get_row_entries(entries)
        if e.row in new_costs and old_rows.get(e.row) in old_costs
    ]
    if not rows:
        return result._replace(detail="no rows could be compared, so the cost increase is unknown")
    before, after = [old_costs[old_rows[e.row]] for e in rows], [new_costs[e.row] for e in rows]
    if math.isnan(sum(before + after)):
        return result._replace(detail="the cost of generation is unknown; pass --prices FILE")
    if not any(before):
        detail = "the old side cost nothing" + ", but this one did not" * any(after)
        return result._replace(
            passed=not any(after), detail=detail, value=None if any(after) else 0.0
        )
    result = result._replace(value=sum(after) / sum(before) - 1)
    result = _check_limit(result, "the cost increase", is_maximum=True, unit="%", digits=1)
    if not results.stopped_early:
        return result
    factor, scale = 1 + (result.limit or 0), max(before + after)
    excess = [(new - factor * old) / scale for old, new in zip(before, after, strict=True)]
    return _require_evidence(result, ClusteredMean.from_values(excess, get_cluster_ids(rows)), 0)


def _compute_row_costs(entries: Sequence[RecordEntry]) -> dict[int, float]:
    """Return the mean cost of each row's generated responses, which is NaN if one is unknown."""
    costs: dict[int, list[float]] = {}
    for entry in entries:
        if (generation := entry.generation) and not generation.failed:
            cost = math.nan if generation.cost_usd is None else generation.cost_usd
            costs.setdefault(entry.row, []).append(cost)
    return {row: sum(values) / len(values) for row, values in costs.items()}

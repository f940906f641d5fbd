"""The sentences that open every report: the verdict, the results, and the warnings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from ldai.batch._reports.formatting import (
    build_names_without_variant,
    build_short_names,
    format_change,
    format_count,
    format_estimate,
    format_percent,
    format_time,
    truncate_text,
)
from ldai.batch._results import Series
from ldai.batch._statistics.bias import MIN_LABELS
from ldai.batch._statistics.changes import Change
from ldai.batch._statistics.gate_result import ASSUMED_DIRECTION_NOTE, GateResult
from ldai.batch._statistics.series_summary import SeriesSummary
from ldai.batch._statistics.summary import Summary

_MAX_REASONS = 3
_MAX_LISTED_NAMES = 5
_MAX_ERROR_LENGTH = 200
_MIN_WARNING_LENGTH_RATIO = 1.25
_MIN_KAPPA = 0.4
_MIN_ALPHA = 0.667  # Krippendorff's lowest limit for drawing conclusions.
_MIN_WARNING_FLIP_RATE = 0.1
_MIN_WARNING_SLOPE = 0.02

type _Names = Mapping[Series, str]


class Finding(NamedTuple):
    """A sentence or two of plain text. It can quote users' text, so escape it for display."""

    kind: Literal["passed", "failed", "result", "warning"]
    text: str


def findings(summary: Summary, gates: Sequence[GateResult] = ()) -> list[Finding]:
    """Describe a run: whether it passed and why, what it found, and what limits its reliability.

    Args:
        summary: The return value of `summarize`.
        gates: The return value of `check_gates`. With no gate on quality there is a verdict only
            if the run is incomplete or has too many errors.

    Returns:
        The verdict, the results and the warnings, in that order.

    Example:
        >>> for finding in findings(summary, gates):
        ...     print(finding.text)
    """
    names = build_short_names(s.series for s in summary.judges)
    changes = list_changes(summary, gates)
    compared = {series for change in changes for series in (change.old, change.new)}
    results = [
        *_describe_drops(summary, names),
        *_describe_ranking(summary),
        *(_describe_change(change, names) for change in changes),
        *_describe_kappa_comparisons(summary, names),
        *(
            _describe_pass_rate(s, names[s.series], summary.by)
            for s in summary.judges
            if s.scored and (s.corrected_interval or s.trials > 1 or s.series not in compared)
        ),
    ]
    if summary.period:
        start, end = map(format_time, summary.period)
        results.append(f"The responses are from {start.removesuffix(' UTC')} to {end}.")
    warnings = [
        *_describe_directions(summary),
        *_describe_errors(summary, gates, names),
        *_describe_comparison_limits(summary, gates, names),
        *_describe_missing_corrections(summary, names),
        *(text for s in summary.judges for text in _describe_reliability(s, names[s.series])),
    ]
    return [
        *_build_verdict(summary, gates, names),
        *(Finding("result", text) for text in results),
        *(Finding("warning", text) for text in dict.fromkeys(warnings)),
    ]


def list_changes(summary: Summary, gates: Iterable[GateResult] = ()) -> list[Change]:
    """Return every comparison that has an estimate. Those that failed their gate come first."""
    gated = [(gate.change, gate.passed) for gate in gates if gate.change]
    changes = [change for change in summary.changes if change.estimate is not None]
    changes += [change for change, _ in gated if change.with_baseline]
    failed = {change.key for change, passed in gated if not passed}
    return sorted(changes, key=lambda change: change.key not in failed)


def get_candidate_names(change: Change) -> tuple[str, str]:
    """Return the display names of the old and the new side of a comparison."""
    if change.with_baseline:
        return "the baseline", "this run"
    return str(change.old.variant), str(change.new.variant)


def _join_names(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    text = ", ".join(truncate_text(name, 60) for name in unique[:_MAX_LISTED_NAMES])
    extra_count = len(unique) - _MAX_LISTED_NAMES
    return f"{text} and {extra_count:,} more" if extra_count > 0 else text


def _get_gate_name(gate: GateResult, names: _Names) -> str:
    return names.get(gate.series) or gate.series.variant or gate.series.judge


def _build_verdict(
    summary: Summary, gates: Sequence[GateResult], names: _Names
) -> Iterator[Finding]:
    if summary.incomplete:
        opening = "FAILED" if gates else "INCOMPLETE"
        reason = truncate_text(summary.incomplete, 2 * _MAX_ERROR_LENGTH)
        yield Finding("failed", f"{opening}. {reason}")
        return
    scope = list(_describe_coverage(summary, gates))
    if failed := [gate for gate in gates if not gate.passed]:
        reasons = _group_reasons(sorted(failed, key=lambda gate: not gate.is_error), names)
        sentences = list(reasons.values())[:_MAX_REASONS]
        if others := list(reasons)[_MAX_REASONS:]:
            sentences.append(f"Also failed: {_join_names(others)}.")
        yield Finding("failed", " ".join(["FAILED.", *scope, *sentences]))
    elif quality := [gate for gate in gates if not gate.is_error and not gate.is_new]:
        sentences = list(_group_reasons(quality, names).values())
        if len(quality) >= _MAX_REASONS:
            sentences = [f"All {len(quality)} gates passed."]
        yield Finding("passed", " ".join(["PASSED.", *scope, *sentences]))


def _describe_coverage(summary: Summary, gates: Sequence[GateResult]) -> Iterator[str]:
    if summary.stopped_early:
        yield f"Decided after {summary.rows:,} of {summary.planned_rows or 0:,} rows."
    compared = [(g.coverage, g.change.with_baseline) for g in gates if g.coverage and g.change]
    if not compared:
        return
    (paired, new, old), with_baseline = min(compared, key=lambda c: c[0].paired_rows / max(c[0]))
    if with_baseline:
        extra = f", and of this run's {new:,}" if new != paired else ""
        yield f"Compared {paired:,} of the baseline's {old:,} rows{extra}."
    elif paired < new:
        yield f"Compared {paired:,} of {new:,} rows."


def _group_reasons(gates: Iterable[GateResult], names: _Names) -> dict[str, str]:
    """Return one sentence for each name, with the reasons of all its gates."""
    reasons: dict[str, list[str]] = {}
    for gate in gates:
        # A warning gives the details of an inconclusive pass, and states an assumed direction.
        reason = gate.detail.removesuffix(ASSUMED_DIRECTION_NOTE)
        if gate.passed and gate.inconclusive:
            reason = "the scores are not clearly worse" if gate.change else "nothing is decided"
        reasons.setdefault(_get_gate_name(gate, names), []).append(reason)
    return {name: f"{name}: {', and '.join(clauses)}." for name, clauses in reasons.items()}


def _describe_drops(summary: Summary, names: _Names) -> Iterator[str]:
    for drop in summary.drops:
        end = min(drop.end, summary.period[1]) if summary.period else drop.end
        yield (
            f"The pass rate of {names[drop.series]} fell from "
            f"{format_percent(drop.other_pass_rate)} to {format_percent(drop.pass_rate)} between "
            f"{format_time(drop.start).removesuffix(' UTC')} and {format_time(end)}."
        )


def _describe_ranking(summary: Summary) -> Iterator[str]:
    if not summary.ranking:
        return
    by_quality = _join_names(rank.name for rank in summary.ranking)
    text = f"From best to worst quality: {by_quality}."
    for adjective, field in (("Cheapest", "cost_rank"), ("Fastest", "latency_rank")):
        if leaders := [rank.name for rank in summary.ranking if getattr(rank, field) == 1]:
            text += f" {adjective}: {_join_names(leaders)}."
    yield f"{text} The baseline is {summary.sides[0].name}."


def _describe_change(change: Change, names: _Names) -> str:
    old, new = get_candidate_names(change)
    judge = build_names_without_variant(names)[change.new]
    is_unclear = change.direction == "unclear"
    relation = "not clearly different from" if is_unclear else f"{change.direction} than"
    rows = (
        f"Of {format_count(change.new_rows, 'row')}, {len(change.worse):,} got worse and "
        f"{len(change.better):,} better."
        if change.paired
        else f"They have {change.new_rows:,} and {change.old_rows:,} rows."
    )
    since = f" since {format_time(change.since)}" if change.since else ""
    return (
        f"On {judge}, {new} is {relation} {old}{since}: "
        f"{format_estimate(change.new_mean)} against {format_estimate(change.old_mean)}, "
        f"a change of {format_change(change.estimate, change.interval)}. {rows}"
    )


def _describe_kappa_comparisons(summary: Summary, names: _Names) -> Iterator[str]:
    for best, other, _, difference, (low, high) in summary.kappa_comparisons:
        if difference < 0:  # The order can differ on the rows that both scored.
            best, other, difference, low, high = other, best, -difference, -high, -low
        relation = "better than" if low > 0 else "not clearly better than"
        yield (
            f"{names[best]} agrees with the labels {relation} {names[other]}: their kappa differs "
            f"by {format_change(difference, (low, high))}."
        )


def _describe_pass_rate(s: SeriesSummary, name: str, by: str | None) -> str:
    text = f"{name} passes {format_percent(s.pass_rate, s.pass_rate_interval)}"
    text += f" of {format_count(s.scored, 'response' if s.trials > 1 else 'row')}"
    text += f" in {format_count(s.cluster_count, 'cluster')}." * (s.cluster_count < s.scored) or "."
    if s.pass_at_k is not None:
        text += (
            f" pass@{s.trials} is {format_percent(s.pass_at_k, s.pass_at_k_interval)}, and "
            f"pass^{s.trials} is {format_percent(s.pass_all_k, s.pass_all_k_interval)}."
        )
    if s.labels and s.corrected_pass_rate is not None:
        rate = format_percent(s.corrected_pass_rate, s.corrected_interval)
        count = s.labels.agreement.n
        text += (
            f" The labels pass {rate}."
            if count == s.scored
            else f" Corrected by {count:,} labels, assumed to be a random sample, it is {rate}."
        )
    groups = {name: group for name, group in s.groups.items() if group.scored}
    if len({group.mean for group in groups.values()}) > 1:
        group_name, worst_group = next(iter(groups.items()))
        text += f" By {by}, the weakest is {truncate_text(group_name, 40)}, with a mean of"
        text += f" {format_estimate(worst_group.mean)} on"
        text += f" {format_count(worst_group.scored, 'row')}."
    return text


def _describe_directions(summary: Summary) -> Iterator[str]:
    if suspect := [s.series.judge for s in summary.judges if s.direction == "suspect"]:
        yield (
            f"Higher is assumed to be better for {_join_names(suspect)}, but the rubric or key "
            "suggests otherwise; pass --lower-is-better or --higher-is-better."
        )
    if assumed := [s.series.judge for s in summary.judges if s.direction == "assumed"]:
        yield f"Higher is assumed to be better for {_join_names(assumed)}."


def _describe_errors(summary: Summary, gates: Sequence[GateResult], names: _Names) -> Iterator[str]:
    """A failed gate has given the count already, but not the cause."""
    counted = {_get_gate_name(gate, names) for gate in gates if gate.is_error and not gate.passed}
    failures: list[tuple[str, int, str, str | None, dict[str, int]]]
    failures = [(s.name, s.errors, "generation", s.first_error, {}) for s in summary.sides]
    failures += [
        (names[s.series], s.errors, "call", s.first_error, s.errors_by_cause)
        for s in summary.judges
    ]
    reported = summary.incomplete or ""
    for name, count, noun, first_error, causes in failures:
        message = truncate_text(first_error or "no message", _MAX_ERROR_LENGTH)
        if len(causes) > 1:
            counts = ", ".join(f"{n:,} {cause}" for cause, n in causes.items())
            message = f"{counts}. The first: {message}"
        if count and name not in counted:
            errors = format_count(count, f"failed {noun}")
            yield f"The statistics leave out {errors} of {name}: {message}"
        elif count and message[:50] not in reported:
            reported += message
            yield f"The {'errors' if len(causes) > 1 else 'first error'} of {name}: {message}"


def _describe_comparison_limits(
    summary: Summary, gates: Sequence[GateResult], names: _Names
) -> Iterator[str]:
    if new := [gate.series.judge for gate in gates if gate.is_new]:
        yield f"New, and so not compared with the baseline: {_join_names(new)}."
    inconclusive = [gate for gate in gates if gate.inconclusive and gate.passed]
    if inconclusive and summary.stopped_early:
        undecided = _join_names(_get_gate_name(gate, names) for gate in inconclusive)
        yield f"The run stopped before it decided every gate of {undecided}."
    elif len(inconclusive) > 1 and all(gate.change for gate in inconclusive):
        needed = max(gate.rows_needed or 0 for gate in inconclusive)
        hint = f"; about {needed:,} rows would" * all(gate.rows_needed for gate in inconclusive)
        yield (
            f"{_join_names(_get_gate_name(gate, names) for gate in inconclusive)} are inconclusive:"
            f" the rows cannot rule out a regression of {inconclusive[0].limit:g}{hint}."
        )
    else:
        for gate in inconclusive:
            detail = gate.detail.removesuffix(ASSUMED_DIRECTION_NOTE)
            yield f"{_get_gate_name(gate, names)} is inconclusive: {detail}."
    for gate in gates:
        if gate.passed and gate.change and gate.change.direction == "worse":
            yield (
                f"{_get_gate_name(gate, names)} passed although it is worse: among this many "
                "comparisons, one change of that size can be chance."
            )
        pair = gate.change.pairs[0] if gate.change and gate.change.with_baseline else None
        if pair and gate.series.model and not (pair.old.judge_hash and pair.new.judge_hash):
            yield (
                f"The runner of {_get_gate_name(gate, names)} has no fingerprint, so ldai cannot "
                "tell whether the baseline was judged by the same rubric."
            )
    for change in list_changes(summary, gates):
        if change.direction != "unclear" and change.length_ratio:
            ratio = change.length_ratio ** (1 if change.direction == "better" else -1)
            if ratio >= _MIN_WARNING_LENGTH_RATIO:
                yield (
                    f"The side that wins on {change.new.judge} is also much longer, at {ratio:.1f} "
                    "times the length, and judges tend to favour longer responses."
                )


def _describe_missing_corrections(summary: Summary, names: _Names) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for s in summary.judges:
        if s.labels and s.corrected_withheld:
            by_reason.setdefault(s.corrected_withheld, []).append(names[s.series])
    for reason, affected in by_reason.items():
        yield f"There is no corrected pass rate for {_join_names(affected)}: {reason}."


def _describe_reliability(s: SeriesSummary, name: str) -> Iterator[str]:
    a = s.labels and s.labels.agreement
    if a and a.n >= MIN_LABELS and a.kappa is not None and a.kappa < _MIN_KAPPA:
        kappa = format_estimate(a.kappa, a.kappa_interval)
        yield f"{name} agrees poorly with the labels: kappa is {kappa}."
    if s.unresolved:
        yield (
            f"The annotators are evenly split on {format_count(len(s.unresolved), 'row')}, left "
            f"unresolved: {_join_names(s.unresolved)}."
        )
    if s.annotators and (alpha := s.annotators.alpha) is not None and alpha < _MIN_ALPHA:
        yield f"The annotators often disagree (alpha {alpha:.2f}), which limits any judge's kappa."
    if (bias := s.length_bias) and bias.is_significant and abs(bias.slope) >= _MIN_WARNING_SLOPE:
        preferred_length = "longer" if (bias.slope > 0) != s.lower_is_better else "shorter"
        yield (
            f"{name} favours {preferred_length} responses: at equal labels, "
            "twice the length moves its "
            f"score by {format_change(bias.slope, bias.interval)}."
        )
    if s.flip_rate is not None and s.flip_rate >= _MIN_WARNING_FLIP_RATE:
        yield f"{name} is unstable: its verdict flipped on {format_percent(s.flip_rate)} of rows."

"""Computes a run's statistics: for each judge, between models, and from old responses to new."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from typing import Any

from ldai.batch._results import Results, Series
from ldai.batch._statistics.baseline import select_last_run
from ldai.batch._statistics.calibration import (
    KappaComparison,
    ReferenceComparison,
    compare_models,
    compare_with_best,
)
from ldai.batch._statistics.changes import (
    Change,
    add_details,
    compute_independent_change,
    compute_paired_change,
    pair_scores,
)
from ldai.batch._statistics.gate_settings import validate_range
from ldai.batch._statistics.groups import split_entries, validate_column
from ldai.batch._statistics.intervals import ALPHA
from ldai.batch._statistics.live import (
    LIVE_ALPHA,
    PeriodDrop,
    compute_live_change,
    find_period_drop,
    split_judge_versions,
)
from ldai.batch._statistics.scores import Scores
from ldai.batch._statistics.series_summary import (
    SeriesSummary,
    read_failing_rows,
    summarize_series,
)
from ldai.batch._statistics.sides import CandidateRank, Side, rank_candidates, summarize_candidate
from ldai.errors import DataError


@dataclass(frozen=True, repr=False)
class Summary:
    """All statistics of a run.

    Attributes:
        threshold: The score that passes, or `None` if the judges have different ones.
        between_models: The agreement of each pair of models. The second is the reference.
        kappa_comparisons: Each labelled series against the best one that has the same labels.
        changes: Each later side against the first, or each variation against `control`.
        ranking: The sides from best to worst, if there are three or more.
        rows: The number of rows that have a result, out of `planned_rows`.
        incomplete: Why the results are not the whole run, if they are not.
        stopped_early: Whether the run ended because its gates were decided.
        period: In live traffic, the Unix times of the first and the last response.
        drops: In live traffic, the periods in which a pass rate fell.
    """

    threshold: float | None
    judges: list[SeriesSummary]
    between_models: dict[tuple[Series, Series], ReferenceComparison]
    kappa_comparisons: list[KappaComparison]
    changes: list[Change]
    sides: list[Side]
    ranking: list[CandidateRank]
    by: str | None
    control: str | None
    rows: int
    planned_rows: int | None
    stopped: str | None
    incomplete: str | None
    stopped_early: bool
    period: tuple[float, float] | None
    drops: list[PeriodDrop]

    def to_dict(self) -> dict[str, Any]:
        """Return the statistics as JSON values, as `--json` prints them."""
        model_pairs = [
            {"a": a._asdict(), "b": b._asdict(), "agreement": comparison.to_dict()}
            for (a, b), comparison in self.between_models.items()
        ]
        return {
            **vars(self),
            "judges": [summary.to_dict() for summary in self.judges],
            "between_models": model_pairs,
            "kappa_comparisons": [comparison.to_dict() for comparison in self.kappa_comparisons],
            "changes": [change.to_dict() for change in self.changes],
            "sides": [asdict(side) for side in self.sides],
            "ranking": [rank._asdict() for rank in self.ranking],
            "drops": [{**drop._asdict(), "series": drop.series._asdict()} for drop in self.drops],
        }

    def __repr__(self) -> str:
        lines = [f"Summary of {self.rows:,} rows" + (", incomplete" if self.incomplete else "")]
        for s in self.judges:
            scores = "no scores" if s.mean is None else f"mean {s.mean:.3f}, {s.pass_rate:.0%} pass"
            lines.append(f"  {s.series}: {scores}, {s.errors:,} errors")
        return "\n".join(lines)


def summarize(
    results: Results,
    threshold: float | None = None,
    *,
    by: str | None = None,
    independent: bool = False,
    control: str | None = None,
) -> Summary:
    """Compute all statistics of a run.

    Args:
        results: The return value of `run` or `load_results`.
        threshold: The score that passes. The default is each judge's own.
        by: A column of the data. Each statistic is then also given for each of its values.
        independent: Compare each judge's variants as samples that share no rows, as variations
            in live traffic are. By default only generated sides are compared, row by row.
        control: The variant that a live gate compares the others with. It implies `independent`.

    Returns:
        The statistics.

    Raises:
        DataError: If `threshold` is out of range, or no result has the column `by` or the variant
            `control`.

    Example:
        >>> summary = summarize(results, by="topic")
        >>> weakest_topic = next(iter(summary.judges[0].groups))
    """
    if threshold is not None:
        validate_range("threshold", threshold)
    if by is not None:
        validate_column(results, by)
    if independent := independent or control is not None:
        results = split_judge_versions(results)
    scores = {series: Scores(entries, threshold) for series, entries in results.entries.items()}
    group_scores = {
        series: {
            name: own.select_entries(members)
            for name, members in split_entries(results, own.all_entries, by).items()
        }
        for series, own in scores.items()
    }
    judges = [_summarize_with_groups(results, s, scores[s], group_scores[s]) for s in scores]

    def share_responses(a: Series, b: Series) -> bool:
        return a.variant == b.variant or not (results.sides or independent)

    kappas = {s.series: s.labels.agreement.kappa for s in judges if s.labels}
    ranked = sorted((s for s in kappas if kappas[s] is not None), key=lambda s: -(kappas[s] or 0))
    thresholds = {summary.threshold for summary in judges}
    last_run = select_last_run(results)
    sides = [] if independent else [summarize_candidate(last_run, name) for name in results.sides]
    row_count = len(set().union(*(scores[series].rows for series in last_run.entries)))
    period = _get_period(results) if independent else None
    drops = (find_period_drop(s, scores[s], ALPHA / len(scores)) for s in scores if period)
    return Summary(
        threshold=thresholds.pop() if len(thresholds) == 1 else threshold,
        judges=judges,
        between_models={
            (a, b): compare_models(results, scores[a], scores[b])
            for a, b in combinations(scores, 2)
            if a.judge == b.judge and a.model and b.model and share_responses(a, b)
            if not independent  # In live traffic, one version of a judge scores each response.
        },
        kappa_comparisons=list(compare_with_best({s: scores[s] for s in ranked}, share_responses)),
        changes=list(_compare_variants(results, scores, group_scores, independent, control)),
        sides=sides,
        ranking=rank_candidates(sides, judges) if len(sides) > 2 else [],
        by=by,
        control=control,
        rows=row_count,
        planned_rows=results.planned_rows,
        stopped=results.stopped,
        incomplete=_describe_incomplete(results, row_count),
        stopped_early=results.stopped_early,
        period=period,
        drops=list(filter(None, drops)),
    )


def get_summarized_results(results: Results, summary: Summary) -> Results:
    """Return `results` with the series of their `summary`, which may have split or merged some."""
    has_same_series = results.entries.keys() == {s.series for s in summary.judges}
    return results if has_same_series else split_judge_versions(results)


def _summarize_with_groups(
    results: Results, series: Series, scores: Scores, group_scores: Mapping[str, Scores]
) -> SeriesSummary:
    groups = {name: summarize_series(results, series, own) for name, own in group_scores.items()}
    sorted_groups = sorted(groups.items(), key=lambda g: (g[1].scored > 0, g[1].oriented_mean))
    return replace(
        summarize_series(results, series, scores),
        groups=dict(sorted_groups),
        failing_rows=read_failing_rows(results, scores),
    )


def _get_period(results: Results) -> tuple[float, float] | None:
    times = [e.time for entries in results.entries.values() for e in entries if e.time is not None]
    return (min(times), max(times)) if times else None


def _compare_variants(
    results: Results,
    scores: Mapping[Series, Scores],
    group_scores: Mapping[Series, Mapping[str, Scores]],
    independent: bool,
    control: str | None,
) -> Iterator[Change]:
    """Compare each series with the same judge's series of the control, or of the first variant."""
    variants = list(results.sides)
    if independent and not variants:
        variants = list(dict.fromkeys(series.variant for series in scores if series.variant))
    if control is not None and control not in variants:
        raise DataError(f"the control {control!r:.80} has no results; these do: {variants[:20]}")
    comparisons = []
    for new in scores:
        candidates = (new._replace(variant=name) for name in ([control] if control else variants))
        old = next((series for series in candidates if series in scores), new)
        if new.variant in variants and old != new:
            comparisons.append((old, new))

    def compare(old: Series, new: Series, before: Scores, after: Scores) -> Change:
        if control is not None:
            return compute_live_change(old, new, before, after, LIVE_ALPHA / len(comparisons))
        if independent:
            return compute_independent_change(old, new, before, after)
        pairs = pair_scores(before, after)
        return compute_paired_change(old, new, pairs, after.lower_is_better, results.stopped_early)

    for old, new in comparisons:
        groups = {
            name: compare(old, new, group_scores[old][name], after)
            for name, after in group_scores[new].items()
            if name in group_scores[old]
        }
        yield add_details(compare(old, new, scores[old], scores[new]), groups, results)


def _describe_incomplete(results: Results, row_count: int) -> str | None:
    planned = results.planned_rows
    if results.finished and (results.stopped_early or row_count >= (planned or 0)):
        return None
    extent = f"at {row_count:,} of {planned:,} rows" if planned else f"after {row_count:,} rows"
    return f"The run stopped early, {extent}. {results.stopped or ''}".strip()

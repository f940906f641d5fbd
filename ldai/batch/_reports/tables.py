"""The tables of the terminal and Markdown reports, as plain text that each of them escapes."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from ldai.batch._reports.findings import list_changes
from ldai.batch._reports.formatting import (
    build_short_names,
    format_change,
    format_dollars,
    format_estimate,
    format_percent,
    truncate_text,
)
from ldai.batch._statistics.agreement import Agreement
from ldai.batch._statistics.changes import Change
from ldai.batch._statistics.gate_result import GateResult
from ldai.batch._statistics.scores import format_row_name
from ldai.batch._statistics.series_summary import SeriesSummary
from ldai.batch._statistics.summary import Summary

_MAX_NAME_LENGTH = 40
_MAX_TEXT_LENGTH = 200

type _Cells = dict[str, str]


class Table(NamedTuple):
    """A table whose first heading is its title. `omitted_count` rows are left out."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    omitted_count: int = 0

    @property
    def title(self) -> str:
        """The first heading, with the row count if some are left out."""
        count = len(self.rows)
        suffix = f" ({count} of {count + self.omitted_count:,})" if self.omitted_count else ""
        return self.headings[0] + suffix

    def truncate(self, max_rows: int) -> Table:
        """Return the table with at most `max_rows` rows."""
        omitted_count = self.omitted_count + max(len(self.rows) - max_rows, 0)
        return Table(self.headings, self.rows[:max_rows], omitted_count)


def build_main_tables(summary: Summary, gates: Sequence[GateResult] = ()) -> list[Table]:
    """Return the main statistics, with a row for each series, each agreement and each side."""
    names = build_short_names(s.series for s in summary.judges)
    failed = {gate.series for gate in gates if not gate.passed}
    changes = {change.new: change for change in reversed(list_changes(summary, gates))}
    scores = []
    for s in sorted(summary.judges, key=lambda s: len(names) > 2 and s.series not in failed):
        cells = _format_scores(names[s.series], s)
        if len(names) > 2:  # The sentences above the table may not all fit on a screen.
            change = changes.get(s.series)
            cells["Change"] = format_change(change.estimate) if change else ""
            cells["Gate"] = "FAIL" if s.series in failed else ""
        scores.append(cells)
    agreements = [
        _format_kappa(f"{names[s.series]} with labels", s.labels.agreement)
        | {
            "Alpha": format_estimate(s.annotators.judge_alpha) if s.annotators else "",
            "Annotators'": format_estimate(s.annotators.alpha) if s.annotators else "",
        }
        for s in sorted(summary.judges, key=_get_kappa, reverse=True)
        if s.labels
    ]
    agreements += [
        _format_kappa(f"{names[a]} with {names[b].removeprefix(f'{b.judge} / ')}", c.agreement)
        for (a, b), c in summary.between_models.items()
    ]
    return [
        _build_table(rows) for rows in (scores, agreements, _format_candidates(summary)) if rows
    ]


def build_statistics_tables(summary: Summary, max_columns: int) -> Iterator[Table]:
    """Yield every statistic, in tables with a column for each of at most `max_columns` series."""
    names = build_short_names(s.series for s in summary.judges)
    judges = {_add_direction(str(s.series), s): _format_statistics(s) for s in summary.judges}
    pairs = {
        f"{names[a]} with {names[b]}": _format_agreement(comparison.agreement)
        for (a, b), comparison in summary.between_models.items()
    }
    yield from _build_column_tables("Judge", judges, max_columns)
    yield from _build_column_tables("Agreement of", pairs, max_columns)
    if summary.sides:
        yield _build_table(_format_candidates(summary))


def build_list_tables(
    summary: Summary, gates: Sequence[GateResult], *, include_compared: bool = False
) -> list[Table]:
    """Return the tables of rows and of groups, in the order in which to read them.

    A series that is compared gets the change in each group in place of the group's scores, or with
    `include_compared` as well.
    """
    changes = list_changes(summary, gates)
    failed = [gate for gate in gates if not gate.passed]
    failed_changes = {gate.change.key for gate in failed if gate.change}
    names = build_short_names(s.series for s in summary.judges)
    worse = [change for change in changes if change.worse]
    urgent = [_build_worse_table(c, changes) for c in worse if c.key in failed_changes]
    others = [_build_worse_table(c, changes) for c in worse if c.key not in failed_changes]
    explained = {change.new for change in worse if change.key in failed_changes}
    unexplained = {gate.series for gate in failed if gate.gate in ("mean", "live")} - explained
    urgent += (
        _build_failing_table(s, names[s.series])
        for s in summary.judges
        if s.series in unexplained and s.failing_rows
    )
    if urgent:
        title, *headings = urgent[0].headings
        urgent[0] = urgent[0]._replace(headings=(f"Read first: {title}", *headings))
    rows = urgent + others
    return [*rows[:1], *_build_group_tables(summary, changes, include_compared), *rows[1:]]


def _build_failing_table(s: SeriesSummary, name: str) -> Table:
    rows = [
        (_format_name(row.name), format_estimate(row.score), _format_text(row.reasoning))
        for row in s.failing_rows
    ]
    omitted_count = round((1 - (s.pass_rate or 0)) * s.scored) - len(rows)
    return Table((f"Worst on {name}", "Score", "Reasoning"), rows, omitted_count)


def _build_group_tables(
    summary: Summary, changes: Sequence[Change], include_compared: bool
) -> Iterator[Table]:
    names = build_short_names(s.series for s in summary.judges)
    compared = {series for change in changes for series in (change.old, change.new)}
    for change in changes:
        rows = [
            (
                _format_name(name),
                f"{group.new_rows:,}",
                format_estimate(group.old_mean),
                format_estimate(group.new_mean),
                format_change(group.estimate, group.interval),
            )
            for name, group in change.groups.items()
        ]
        if rows:
            title = f"{_get_change_name(change, changes)} by {summary.by}"
            yield Table((title, "Rows", "Old", "New", "Change"), rows)
    for s in summary.judges:
        if s.groups and (include_compared or s.series not in compared):
            title = f"{names[s.series]} by {summary.by}"
            yield _build_table([_format_group(title, *group) for group in s.groups.items()])


def build_disagreement_tables(summary: Summary) -> Iterator[Table]:
    """Yield the rows on which a judge is furthest from the labels, or from another model."""
    names = build_short_names(s.series for s in summary.judges)
    compared = [(names[s.series], "Label", s.labels) for s in summary.judges if s.labels]
    if not compared:
        compared = [(names[a], names[b], c) for (a, b), c in summary.between_models.items()]
    for name, reference, comparison in compared:
        rows = [
            (
                _format_name(row.id or f"row {row.row}"),
                format_estimate(row.score),
                format_estimate(row.reference),
                _format_text(row.reasoning),
            )
            for row in comparison.worst
        ]
        counts = comparison.agreement.confusion
        if rows:
            omitted_count = counts.false_positive + counts.false_negative - len(rows)
            yield Table(("Disagreement", name, reference, "Reasoning"), rows, omitted_count)


def build_gate_table(gates: Sequence[GateResult]) -> Table:
    """Return every gate's result."""

    def format_outcome(gate: GateResult) -> str:
        if not gate.passed:
            return "FAIL"
        return "new" if gate.is_new else "inconclusive" if gate.inconclusive else "pass"

    rows = [(str(gate.series), gate.gate, format_outcome(gate), gate.detail) for gate in gates]
    return Table(("Gates of", "Gate", "Result", "Detail"), rows)


def _build_worse_table(change: Change, changes: Sequence[Change]) -> Table:
    worse = change.worse
    rows = [
        (
            _format_name(format_row_name(pair.new)),
            format_estimate(pair.old_score),
            format_estimate(pair.new_score),
            _format_text(change.inputs[pair.new.row]),
        )
        for pair in worse[: len(change.inputs)]
    ]
    headings = (f"Worse on {_get_change_name(change, changes)}", "Old", "New", "Input")
    return Table(headings, rows, len(worse) - len(rows))


def _build_column_tables(
    title: str, columns: dict[str, _Cells], max_columns: int
) -> Iterator[Table]:
    """Give each name a column, and each statistic that any of them has a row."""
    for names in batched(columns, max_columns, strict=False):
        chunk = [columns[name] for name in names]
        keys = dict.fromkeys(key for cells in sorted(chunk, key=len)[::-1] for key in cells)
        rows = [(key, *(cells.get(key, "") for cells in chunk)) for key in keys]
        yield Table((title, *names), rows)


def _build_table(rows: list[_Cells]) -> Table:
    """Build a table from the columns that are filled in any row."""
    headings = [heading for heading in rows[0] if any(row.get(heading) for row in rows)]
    return Table(headings, [[row.get(heading, "") for heading in headings] for row in rows])


def _get_change_name(change: Change, changes: Sequence[Change]) -> str:
    name = build_short_names(other.new for other in changes)[change.new]
    has_candidates = not all(other.with_baseline for other in changes)
    return f"{name} against the baseline" if change.with_baseline and has_candidates else name


def _get_kappa(s: SeriesSummary) -> float:
    return -2 if s.labels is None or s.labels.agreement.kappa is None else s.labels.agreement.kappa


def _format_name(name: str) -> str:
    return truncate_text(name, _MAX_NAME_LENGTH)


def _format_text(text: str | None) -> str:
    return truncate_text(text or "", _MAX_TEXT_LENGTH)


def _add_direction(name: str, s: SeriesSummary) -> str:
    return f"{name} (lower is better)" if s.lower_is_better else name


def _format_scores(name: str, s: SeriesSummary) -> _Cells:
    return {
        "Judge": _add_direction(name, s),
        "Responses" if s.trials > 1 else "Rows": f"{s.scored:,}",
        "Errors": f"{s.errors:,}" if s.errors else "",
        "N/A": f"{s.not_applicable:,}" if s.not_applicable else "",
        "Mean [95%]": format_estimate(s.mean, s.mean_interval),
        "Pass": format_percent(s.pass_rate),
        f"pass^{s.trials}": format_percent(s.pass_all_k) if s.trials > 1 else "",
        "Flips": "" if s.flip_rate is None else format_percent(s.flip_rate),
        "Cost": format_dollars(s.cost_usd) if s.input_tokens or s.cost_usd else "",
    }


def _format_kappa(name: str, a: Agreement) -> _Cells:
    kappa = format_estimate(a.kappa, a.kappa_interval)
    return {"Agreement": name, "Rows": f"{a.n:,}", "Kappa [95%]": kappa}


def _format_statistics(s: SeriesSummary) -> _Cells:
    direction = "or less" if s.lower_is_better else "or more"
    cells = {
        "Rows scored": f"{s.scored:,}",
        "Clusters": f"{s.cluster_count:,}",
        "Failed calls": f"{s.errors:,}",
        "Mean": format_estimate(s.mean, s.mean_interval),
        "Passes at": f"{s.threshold:g} {direction}" + " (assumed)" * (s.direction != "declared"),
        "Pass rate": format_percent(s.pass_rate, s.pass_rate_interval),
    }
    if s.not_applicable:
        cells["Not applicable"] = f"{s.not_applicable:,}"
    for estimate in s.pass_by_k[1:]:
        cells[f"pass@{estimate.k}"] = format_percent(
            estimate.pass_at_k, estimate.pass_at_k_interval
        )
        cells[f"pass^{estimate.k}"] = format_percent(
            estimate.pass_all_k, estimate.pass_all_k_interval
        )
    if s.corrected_pass_rate is not None:
        cells["Corrected pass rate"] = format_percent(s.corrected_pass_rate, s.corrected_interval)
    if s.labels:
        cells |= _format_agreement(s.labels.agreement)
    if s.unresolved:
        cells["Unresolved labels"] = f"{len(s.unresolved):,}"
    if annotators := s.annotators:
        cells["Alpha with annotators"] = format_estimate(annotators.judge_alpha)
        cells["Annotators' alpha"] = format_estimate(annotators.alpha)
        cells["Annotators' kappa"] = format_estimate(annotators.kappa)
    if s.length_bias:
        cells["Length bias"] = format_change(s.length_bias.slope, s.length_bias.interval)
    if s.flip_rate is not None:
        cells["Flip rate"] = format_percent(s.flip_rate)
    if s.input_tokens:
        cells["Tokens"] = f"{s.input_tokens:,} in, {s.output_tokens:,} out"
        cells["Cost"] = format_dollars(s.cost_usd)
    if s.latency_ms:
        cells["Median latency"] = "{p50:,.0f} ms (p95 {p95:,.0f})".format(**s.latency_ms)
    return cells


def _format_agreement(a: Agreement) -> _Cells:
    best = f"{format_estimate(a.best_threshold)}, kappa {format_estimate(a.best_kappa)}"
    cells = {
        "Rows compared": f"{a.n:,}",
        "Kappa": format_estimate(a.kappa, a.kappa_interval),
        "Accuracy": format_percent(a.accuracy, a.accuracy_interval),
        "Wrongly passed": f"{a.confusion.false_positive:,}",
        "Wrongly failed": f"{a.confusion.false_negative:,}",
        "ROC AUC": format_estimate(a.roc_auc),
        "Best threshold": best,
    }
    if a.weighted_kappa is not None:
        cells["Weighted kappa"] = format_estimate(a.weighted_kappa)
        cells["Rank correlation"] = format_estimate(a.rank_correlation)
    return cells


def _format_candidates(summary: Summary) -> list[_Cells]:
    """Return a row for each side, in the order of their ranking if there is one."""
    ranks = {rank.name: rank for rank in summary.ranking}
    sides = {side.name: side for side in summary.sides}
    rows = []
    for name in ranks or sides:
        side, rank = sides[name], ranks.get(name)
        token_count = side.input_tokens + side.output_tokens
        rows.append(
            {
                "Generated by": f"{name} (baseline)" if rank and rank.is_baseline else name,
                "Quality": format_estimate(rank.quality) if rank else "",
                "Errors": f"{side.errors:,}" if side.errors else "",
                "Characters": "" if side.mean_length is None else f"{side.mean_length:,.0f}",
                "Median ms": f"{side.latency_ms['p50']:,.0f}" if side.latency_ms else "",
                "Tokens": f"{token_count:,}" if token_count else "",
                "Cost": format_dollars(side.cost_usd) if token_count else "",
            }
        )
    return rows


def _format_group(title: str, name: str, s: SeriesSummary) -> _Cells:
    return {
        title: _format_name(name),
        "Rows": f"{s.scored:,}",
        "Mean": format_estimate(s.mean, s.mean_interval),
        "Pass rate": format_percent(s.pass_rate, s.pass_rate_interval),
        "Kappa": format_estimate(s.labels.agreement.kappa) if s.labels else "",
    }

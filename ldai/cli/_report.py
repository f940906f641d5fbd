"""`ldai report`: summarizes and gates results that exist already."""

from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from ldai._values import drop_none
from ldai.cli import _journal
from ldai.errors import DataError
lazy from ldai import batch
lazy from ldai.batch._data import labels
lazy from ldai.batch._results import RecordEntry
lazy from ldai.batch._statistics import gate_settings, groups
lazy from ldai.batch._statistics.intervals import MIN_SEQUENCE_CLUSTERS
lazy from ldai.batch._statistics.live import split_judge_versions
lazy from ldai.cli._export import export_rows, validate_export_path
lazy from ldai.cli._outputs import ReportOptions, get_exit_status

type _Options = Mapping[str, Any]

# The field of `JournalQuery` for each option that selects responses.
_QUERY_FIELDS = {
    **{name: name for name in ("since", "until", "worst", "feedback")},
    **{name: f"{name}s" for name in ("judge", "config", "variation", "config_version", "session")},
    "user": "context_keys",
}
_LISTING_OPTIONS = {*_QUERY_FIELDS, "results", "as_json", "export", "no_gates"}
_REPORT_OPTIONS = {"as_json", "details", "junit", "html", "markdown"}
_COMPARISON_OPTIONS = {"margin", "conclusive"}
_GATE_OPTIONS = {*_COMPARISON_OPTIONS, "min_kappa", "max_error_rate", "max_p95_ms"}


def run_report(options: _Options) -> int:
    """Run `ldai report` with the options that were given, and return the exit status."""
    source, export = options["results"], options.get("export")
    is_journal = _journal.is_journal(source)
    if "failed" in options and (is_journal or export is None):
        raise DataError("--failed needs a results file and --export FILE")
    filters = {field: options[name] for name, field in _QUERY_FIELDS.items() if name in options}
    query = _journal.JournalQuery(**filters, export=export if is_journal else None)
    if is_journal and query.lists_responses and options.keys() <= _LISTING_OPTIONS:
        _journal.print_responses(source, query, as_json="as_json" in options)
        return 0
    outputs = ReportOptions(**{name: options[name] for name in _REPORT_OPTIONS & options.keys()})
    _validate_options(options, outputs)
    if is_journal:
        return _report_on_journal(source, query, options, outputs)
    query.raise_if_set(Path(source))
    return _report_on_results(Path(source), options, outputs)


def _validate_options(options: _Options, outputs: ReportOptions) -> None:
    """Raise `DataError` for options that contradict each other, whatever the results are."""
    if "threshold" in options:
        gate_settings.validate_range("--threshold", options["threshold"])
    if "labels" not in options and options.keys() & {"label", "positive", "label_scale"}:
        raise DataError("--label, --positive and --label-scale need --labels, a file of labels")
    if both := set(options.get("lower_is_better", ())) & set(options.get("higher_is_better", ())):
        raise DataError(f"--lower-is-better and --higher-is-better both name {min(both)!r}")
    inputs = [Path(options["results"]), *options.get("labels", ()), options.get("baseline")]
    outputs.validate_paths(export := options.get("export"), *inputs)
    if export and export.resolve() in {path.resolve() for path in inputs if path}:
        raise DataError(f"--export cannot be written to {export}, which the report reads")


def _parse_gate_fields(options: _Options) -> dict[str, Any]:
    """Return the fields of `Gate` that the options set."""
    fields = {name: options[name] for name in _GATE_OPTIONS & options.keys()}
    return fields | drop_none(
        fail_under=gate_settings.parse_limits("--fail-under", options.get("fail_under")),
        fail_over=gate_settings.parse_limits("--fail-over", options.get("fail_over")),
        max_cost_increase=gate_settings.parse_percentage(
            "--max-cost-increase", options.get("max_cost_increase")
        ),
        baseline=batch.load_results(options["baseline"]) if "baseline" in options else None,
    )


def _report_on_results(path: Path, options: _Options, outputs: ReportOptions) -> int:
    """Report on a results file with the gates of its run."""
    if "control" in options:
        raise DataError(f"--control is for a journal, which {path} is not")
    if export := options.get("export"):
        validate_export_path(export)
    overrides, results = _parse_gate_fields(options), batch.load_results(path)
    stored = {} if "no_gates" in options else results.gate_settings
    gate = (
        gate_settings.load_gate(stored, results, path, overrides) if stored or overrides else None
    )
    baseline = gate.baseline if gate else None
    if options.keys() & _COMPARISON_OPTIONS and not (baseline or results.sides[1:]):
        raise DataError("--margin and --conclusive need --baseline, or two sides to compare")
    if gate and (ungated := sorted(map(str, results.entries.keys() - results.run_series))):
        note = f"No gate applies to {', '.join(ungated):.200}: the last run did not include it."
        outputs.print_notes([note])
    _apply_options(results, baseline, options, outputs)
    by = results.gate_settings.get("by")
    if by and all(groups.get_group(record.columns, by) is None for record in results):
        by = None  # The run ignored it too, since no task returned that column.
    summary = batch.summarize(results, by=options.get("by") or by)
    gates = batch.check_gates(results, summary, gate) if gate else []
    outputs.write_reports(results, summary, path.name, gates, baseline)
    if export:
        outputs.print_notes([export_rows(results, export, failed="failed" in options)])
    return get_exit_status(gates)


def _report_on_journal(
    source: str, query: _journal.JournalQuery, options: _Options, outputs: ReportOptions
) -> int:
    control = options.get("control")
    by = options.get("by") or (None if control is None else "variation")
    if outputs.as_json and query.worst is not None:
        raise DataError("--json prints either the statistics or the --worst, but not both")
    if "baseline" in options:
        raise DataError("--baseline is for a results file; in a journal, compare with --control")
    if options.keys() & _COMPARISON_OPTIONS and control is None:
        raise DataError("--margin and --conclusive need --control, for a journal")
    fields = _parse_gate_fields(options)
    # In production, some judge calls always fail, and that says nothing about a variation.
    gate = batch.Gate(**{"max_error_rate": 1.0, **fields})
    results = split_judge_versions(_journal.load_results(source, query, by))
    has_variants = any(series.variant for series in results.entries)
    if control is not None and not has_variants:
        raise DataError(f"--control needs --by variation, model or config_version, got {by}")
    if control is not None and "cluster" not in options:
        # Targeting assigns whole users to a variation, so their sessions are not independent.
        groups.assign_clusters(results, "user", min_cluster_count=2 * MIN_SEQUENCE_CLUSTERS)
    _apply_options(results, None, options, outputs)
    by = None if has_variants else by
    summary = batch.summarize(results, by=by, independent=True, control=control)
    gates = batch.check_gates(results, summary, gate) if fields or control is not None else []
    outputs.write_reports(results, summary, _journal.get_journal_name(source), gates)
    if query.worst is None:
        _journal.export_responses(source, query, as_json=outputs.as_json)
    else:
        print()
        _journal.print_responses(source, query, as_json=False)
    return get_exit_status(gates)


def _apply_options(
    results: batch.Results,
    baseline: batch.Results | None,
    options: _Options,
    outputs: ReportOptions,
) -> None:
    """Change the labels, thresholds, clusters and directions of the results in memory."""
    if "labels" in options:
        outputs.print_notes(list(_replace_labels(results, options)))
    if "threshold" in options:
        for entry in chain.from_iterable(results.entries.values()):
            entry.threshold = options["threshold"]
    if "cluster" in options:
        groups.validate_column(results, options["cluster"])
        groups.assign_clusters(results, options["cluster"])
    directions = dict.fromkeys(options.get("lower_is_better", ()), True)
    directions |= dict.fromkeys(options.get("higher_is_better", ()), False)
    keys = {series.judge for series in results.entries}
    if unknown := directions.keys() - keys:
        raise DataError(f"a direction is given for {min(unknown)!r:.80}; there are {sorted(keys)}")
    for series, entries in chain(
        results.entries.items(), baseline.entries.items() if baseline else ()
    ):
        for entry in entries if series.judge in directions else ():
            entry.lower_is_better, entry.direction = directions[series.judge], "declared"


def _replace_labels(results: batch.Results, options: _Options) -> Iterator[str]:
    """Replace the labels of the results with those of the files, and yield what was joined."""
    judges = {series.judge for series in results.entries}
    columns = options.get("label", ())
    labels.validate_label_judges((labels.parse_label_column(name)[0] for name in columns), judges)
    responses: dict[tuple[int, int, str | None], list[tuple[str, RecordEntry]]] = {}
    for series, entries in results.entries.items():
        for entry in entries:
            key = entry.row, entry.trial, series.variant if results.sides else None
            responses.setdefault(key, []).append((series.judge, entry))
    if any(entry.annotations for group in responses.values() for _, entry in group):
        # They may be an older copy of the same annotator's, who would then count twice.
        yield "The labels in the results are not used, since --labels replaces them."
    firsts = [group[0][1] for group in responses.values()]
    joined: dict[int, tuple[batch.Label, ...]] = {}
    for path in options["labels"]:
        file = batch.LabelFile(
            path, columns, options.get("positive", ()), options.get("label_scale")
        )
        if (len(results.sides) > 1 or results.trials > 1) and not file.has_response_hashes:
            raise DataError(
                f"--labels cannot tell which side's or trial's response a label is about, since "
                f"{path} has no response_hash column"
            )
        indices = [index for index, e in enumerate(firsts) if file.has_id(e.id or e.row)]
        records = results.read(firsts[index] for index in indices)
        matched = file.match(
            (index + 1, record.id or str(record.row), labels.compute_response_hash(record.output))
            for index, record in zip(indices, records, strict=True)
        )
        for number, row_labels in matched.items():
            joined[number] = joined.get(number, ()) + row_labels
        yield from file.describe()
        yield from labels.describe_unknown_judges(file.judges, judges)
    for number, group in enumerate(responses.values(), 1):
        for judge, entry in group:
            entry.annotations = (
                labels.select_labels(joined[number], judge, judges) if number in joined else ()
            )

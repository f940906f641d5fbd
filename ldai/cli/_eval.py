"""`ldai eval`: validates all input, then runs the plan, then reports."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from ldai import batch
from ldai._concurrency.call_context import count_throttled_calls
from ldai._evaluation.criterion import Criterion
from ldai.batch._data.labels import (
    describe_unknown_judges,
    parse_label_column,
    select_labels,
    validate_label_judges,
)
from ldai.batch._runner.cache_keys import get_series
from ldai.batch._runner.executor import execute_plan
from ldai.batch._runner.plan import Plan
from ldai.batch._runner.prices import load_prices
from ldai.batch._runner.settings import RunSettings
from ldai.batch._statistics.gate_settings import (
    ALL_JUDGES,
    dump_settings,
    parse_percentage,
    validate_direction,
    validate_label_count,
)
from ldai.cli import _terminal
from ldai.cli._criterion_factory import CriterionFactory
from ldai.cli._outputs import PASSED, ReportOptions, get_exit_status
from ldai.cli._process import resume_collector
from ldai.cli._settings_merge import ResolvedCriterion, resolve_criteria
from ldai.cli._suite import Suite, load_suite
from ldai.errors import DataError
lazy from ldai.batch._runner.estimates import estimate_plan
lazy from ldai.batch._statistics.groups import get_group
lazy from ldai.cli._export import export_rows, validate_export_path

_THROTTLE_POLL_SECONDS = 0.5
_REPORT_OPTIONS = ("as_json", "details", "junit", "html", "markdown")

type _Criteria = list[tuple[Criterion, ResolvedCriterion]]


def evaluate_suite(options: Mapping[str, Any]) -> int:
    """Run `ldai eval` with the options that were given, and return the exit status."""
    suite_path: Path | None = options.get("suite")
    suite = load_suite(suite_path, options)
    outputs = ReportOptions(**{name: options[name] for name in _REPORT_OPTIONS if name in options})
    _validate_paths(suite, options, outputs)
    module_directories = [Path(), *([suite_path.parent] if suite_path else [])]
    run = suite.run
    with CriterionFactory(run.flags, run.context, run.timeout, module_directories) as factory:
        with redirect_stdout(sys.stderr):  # What imported modules print must not corrupt --json.
            candidates = factory.build_candidates(suite.generate)
            criteria = _build_criteria(suite, options, factory)
        resume_collector()
        rows = _open_data(suite, criteria)
        outputs.print_notes(rows.describe())
        if suite.data.labels:
            label_judges = (label.judge for row in rows for label in row.annotations)
            outputs.print_notes(describe_unknown_judges(label_judges, {c.key for c, _ in criteria}))
        for generator in factory.config_generators:
            factory.notes += generator.validate_rows(rows)
        outputs.print_notes(dict.fromkeys(factory.notes))
        variants: dict[Any, list[Criterion]] = {}
        for criterion, resolved in criteria:
            variants.setdefault(resolved.variant, []).append(criterion)
        by_series = {
            get_series(criterion, variant): (criterion, resolved)
            for criterion, resolved in criteria
            for variant in candidates.keys() or [resolved.variant]
        }
        gate = _build_gate(suite, options, by_series, len(candidates))
        plan = Plan(
            rows,
            variants,
            task=candidates or None,
            prices=load_prices(suite.prices, options.get("prices")),
            gate=gate,
            stop_early=suite.gate.stop_early,
            thresholds={
                series: resolved.settings.threshold
                for series, (_, resolved) in by_series.items()
                if resolved.settings.threshold is not None
            },
            on_batch_status=_terminal.print_warning,
            before_calls=factory.providers.check_credentials,
            **run.model_dump(include=set(RunSettings.model_fields)),
        )
        if gate.min_kappa is not None:
            _validate_kappa_gate(plan)
        outputs.print_notes(_describe_plan(plan))
        if options.get("dry_run"):
            _terminal.show_estimates(estimate_plan(plan), outputs.as_json, run.batch_api)
            return PASSED
        plan.gate_settings = dump_settings(
            gate, by=suite.data.by, baseline_path=suite.gate.baseline, results_path=run.out
        )
        result_count = (plan.row_count or 0) * len(plan.scorers) * run.trials * run.repeat
        with _show_progress(result_count) as bar:
            plan.on_progress = bar.advance
            results = execute_plan(plan)

    by = suite.data.by
    if by and all(get_group(record.columns, by) is None for record in results):
        outputs.print_notes([f"--by {by} is ignored: neither the rows nor the tasks have it."])
        by = None
    summary = batch.summarize(results, by=by)
    gates = batch.check_gates(results, summary, gate)
    outputs.write_reports(results, summary, rows.path.name, gates, gate.baseline)
    if export_path := options.get("export"):
        outputs.print_notes([export_rows(results, export_path, failed="failed" in options)])
    return get_exit_status(gates)


def _validate_paths(suite: Suite, options: Mapping[str, Any], outputs: ReportOptions) -> None:
    """Reject any output file that would overwrite an input or another output."""
    paths = [*suite.list_input_paths(), *filter(None, map(options.get, ("suite", "prices")))]
    if "failed" in options and "export" not in options:
        raise DataError("--failed needs --export FILE")
    for option, path in (("--out", suite.run.out), ("--export", options.get("export"))):
        if path and path.resolve() in map(Path.resolve, paths):
            raise DataError(f"{option} cannot be {path}, which the run uses; name another file")
        paths += [path] if path else []
    if "export" in options:
        validate_export_path(options["export"])
    outputs.validate_paths(*paths)


def _describe_plan(plan: Plan) -> Iterator[str]:
    if plan.subset_of:
        yield f"Running {plan.row_count:,} of the {plan.subset_of:,} rows."
    names = [name for name, generator in plan.generators.items() if not generator.is_reusable]
    if names and plan.settings.out:
        yield (
            f"The responses of {', '.join(names)} are not reused, even after an interruption, "
            "until each task or tool function has a `fingerprint` attribute."
        )


def _build_criteria(
    suite: Suite, options: Mapping[str, Any], factory: CriterionFactory
) -> _Criteria:
    if not (suite.judges or options.keys() & {"judges", "rubrics"}):
        options = {**options, "judges": factory.list_attached_judges()}
    lower, higher = (set(options.get(f"{word}_is_better", ())) for word in ("lower", "higher"))
    if both := lower & higher:
        raise DataError(f"--lower-is-better and --higher-is-better both name {sorted(both)}")
    criteria = []
    for resolved in resolve_criteria(suite, options):
        criterion = factory.build_criterion(resolved)
        if criterion.key in lower | higher:  # An imported criterion's key is known only now.
            resolved.settings.lower_is_better = criterion.key in lower
            criterion = factory.build_criterion(resolved)
        if "failed" in options:
            validate_direction(criterion.key, criterion.direction)
        criteria.append((criterion, resolved))
    keys = {criterion.key for criterion, _ in criteria}
    for option, names in (("--lower-is-better", lower), ("--higher-is-better", higher)):
        if unknown := names - keys:
            raise DataError(f"{option} names no judge of this run: {sorted(unknown)}")
    validate_label_judges((parse_label_column(label)[0] for label in suite.data.label), keys)
    return criteria


def _open_data(suite: Suite, criteria: _Criteria) -> batch.DataFile:
    data = suite.data
    if data.path is None:
        raise DataError("pass a data file, or a suite with data.path")
    bound_labels = [f"{c.key}={column}" for c, own in criteria for column in own.settings.label]
    label_columns = list(dict.fromkeys([*data.label, *bound_labels]))
    if (data.positive or data.label_scale) and not (label_columns or data.labels):
        raise DataError("--positive and --label-scale need --label or --labels")
    columns = batch.Columns(
        input=data.input_column,
        output=data.output_column,
        id=data.id_column,
        expected=data.expected_column,
        documents=data.documents_column,
        expected_tools=data.expected_tools_column,
        image=data.image_column or None,
        cluster=data.cluster,
        label=label_columns or None,
        positive=data.positive,
        label_scale=data.label_scale,
    )
    rows = batch.DataFile(
        data.path,
        columns,
        rows=data.rows,
        sheet=data.sheet,
        skip_empty=data.skip_empty,
        labels=data.labels,
        outputs=not (suite.generate.configs or suite.generate.tasks),
    )
    may_gain_columns = bool(suite.generate.tasks)
    if (
        data.by
        and not may_gain_columns
        and all(get_group(row.variables, data.by) is None for row in rows)
    ):
        others = list(next(iter(rows)).variables)
        raise DataError(f"--by {data.by} names none of the data's other columns: {others!s:.200}")
    return rows


def _build_gate(
    suite: Suite,
    options: Mapping[str, Any],
    by_series: Mapping[batch.Series, tuple[Criterion, ResolvedCriterion]],
    side_count: int,
) -> batch.Gate:
    table = suite.gate
    if (table.conclusive or "margin" in options) and not (table.baseline or side_count > 1):
        raise DataError("--margin and --conclusive need --baseline, or two sides to compare")
    has_minimums = any(not criterion.lower_is_better for criterion, _ in by_series.values())
    limits = {}
    for series, (criterion, resolved) in by_series.items():
        own = resolved.settings
        if own.fail_over is not None:
            if not criterion.lower_is_better:
                raise DataError(f"{series} has fail_over, which needs lower_is_better = true")
            limits[series] = own.fail_over
        elif own.fail_under is not None:
            # Where lower is better it is a maximum, and other criteria's minimum is a lax one.
            if not (has_minimums and criterion.lower_is_better and resolved.inherits_fail_under):
                limits[series] = own.fail_under
            elif not table.fail_over.keys() & {series.judge, ALL_JUDGES}:
                raise DataError(
                    f"the default fail_under = {own.fail_under:g} cannot apply to {series}, for "
                    "which lower is better; give it a fail_over"
                )
    return batch.Gate(
        fail_under=table.fail_under or None,
        fail_over=table.fail_over or None,
        limits=limits,
        baseline=batch.load_results(table.baseline) if table.baseline else None,
        max_cost_increase=parse_percentage("--max-cost-increase", table.max_cost_increase),
        **table.model_dump(
            include={"min_kappa", "max_error_rate", "margin", "conclusive", "max_p95_ms"}
        ),
    )


def _validate_kappa_gate(plan: Plan) -> None:
    """Raise `DataError` unless there are enough labels, or two models to compare."""
    if row_labels := [row.annotations for _, row in plan.iter_rows() if row.annotations]:
        keys = {scorer.series.judge for scorer in plan.scorers}
        validate_label_count(
            max(sum(bool(select_labels(own, key, keys)) for own in row_labels) for key in keys)
        )
        return
    judges = [
        (scorer.series.judge, scorer.series.variant if plan.generators else None)
        for scorer in plan.scorers
        if scorer.series.model
    ]
    if len(set(judges)) == len(judges):
        labels = "labels, which generated responses lack" if plan.generators else "--label"
        raise DataError(f"--min-kappa needs {labels}, or two models to compare")


@contextmanager
def _show_progress(total: int) -> Iterator[_terminal.ProgressBar]:
    """Show a progress bar that also says when a provider's rate limit is delaying calls."""
    finished = threading.Event()
    with _terminal.show_progress(total) as bar, redirect_stdout(sys.stderr):

        def poll_throttling() -> None:
            while not finished.wait(_THROTTLE_POLL_SECONDS):
                bar.set_throttled(count_throttled_calls() > 0)

        thread = threading.Thread(target=poll_throttling, name="ldai-progress", daemon=True)
        thread.start()
        try:
            yield bar
        finally:
            finished.set()
            thread.join()

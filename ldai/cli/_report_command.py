"""The options of `ldai report`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ldai.cli import _options as options
from ldai.cli._errors import report_errors
from ldai.cli._options import GATES_PANEL, REPORTS_PANEL, make_option
lazy from ldai.cli._report import run_report


def _make_journal_option(help: str, metavar: str) -> Any:
    return make_option(help, metavar=metavar, panel="Journal")


def _make_filter(subject: str, metavar: str) -> Any:
    return _make_journal_option(f"Only this {subject}. Can be repeated. Default: all.", metavar)


def report(
    # A string, since `Path` would collapse the slashes of a URL.
    results: Annotated[
        str, typer.Argument(help="A file written by `ldai eval --out`, or a journal's file or URL.")
    ],
    since: Annotated[
        str | None,
        _make_journal_option("Start of the period: 24h, 7d or a date. Default: none.", "WHEN"),
    ] = None,
    until: Annotated[
        str | None, _make_journal_option("End of the period. Default: now.", "WHEN")
    ] = None,
    judge: Annotated[list[str] | None, _make_filter("judge", "KEY")] = None,
    config: Annotated[list[str] | None, _make_filter("config", "KEY")] = None,
    variation: Annotated[list[str] | None, _make_filter("variation", "KEY")] = None,
    config_version: Annotated[list[int] | None, _make_filter("config version", "N")] = None,
    session: Annotated[list[str] | None, _make_filter("session", "ID")] = None,
    user: Annotated[list[str] | None, _make_filter("context key", "KEY")] = None,
    feedback: Annotated[
        str | None,
        _make_journal_option(
            "Only responses with this user feedback. Default: all.", "positive|negative"
        ),
    ] = None,
    worst: Annotated[
        int | None, _make_journal_option("List the N worst responses. Default: no list.", "N")
    ] = None,
    labels: options.Labels = None,
    label: options.Label = None,
    label_scale: options.LabelScale = None,
    positive: options.Positive = None,
    threshold: options.Threshold = None,
    lower_is_better: options.LowerIsBetter = None,
    higher_is_better: options.HigherIsBetter = None,
    control: Annotated[
        str | None,
        make_option(
            "Fail if a variation in a journal is worse than this one. Default: no live gate.",
            metavar="KEY",
            panel=GATES_PANEL,
        ),
    ] = None,
    fail_under: options.FailUnder = None,
    fail_over: options.FailOver = None,
    min_kappa: options.MinKappa = None,
    max_error_rate: options.MaxErrorRate = None,
    baseline: options.Baseline = None,
    margin: options.Margin = None,
    conclusive: options.Conclusive = False,
    max_cost_increase: options.MaxCostIncrease = None,
    max_p95_ms: options.MaxP95Ms = None,
    no_gates: Annotated[
        bool,
        make_option(
            "Ignore the gates stored in a results file. Default: apply them.",
            "--no-gates",
            panel=GATES_PANEL,
        ),
    ] = False,
    by: options.By = None,
    cluster: options.Cluster = None,
    details: options.Details = False,
    as_json: options.AsJson = False,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    html: options.Html = None,
    export: Annotated[
        Path | None,
        make_option(
            "Save the responses as a .jsonl or .csv data set. Default: no file.",
            metavar="FILE",
            panel=REPORTS_PANEL,
        ),
    ] = None,
    failed: Annotated[
        bool,
        make_option(
            "Export only the rows of a results file that miss a threshold. Default: all rows.",
            "--failed",
            panel=REPORTS_PANEL,
        ),
    ] = False,
) -> None:
    """Summarize and gate a results file or a journal of live traffic, without calling any model.

    A results file gets the thresholds, gates and exit status of its run, unless options replace
    them. For a journal, `--by variation` and `--by model` compare those.
    """
    given = {k: v for k, v in locals().items() if v is not None and v is not False and v != []}
    with report_errors():
        status = run_report(given)
    raise typer.Exit(status)

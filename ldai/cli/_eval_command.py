"""The options of `ldai eval`. A parameter that a suite also has is named as the suite's key."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ldai.cli import _options as shared
from ldai.cli._errors import report_errors
from ldai.cli._options import make_option
lazy from ldai.cli._eval import evaluate_suite

_suite = partial(make_option, panel="Suite")
_judges = partial(make_option, panel="Judges and checks")
_generation = partial(make_option, panel="Generated responses")
_data = partial(make_option, panel="Data")
_subset = partial(make_option, panel="Subset of rows")
_execution = partial(make_option, panel="Execution")
_reports = partial(make_option, panel=shared.REPORTS_PANEL)


def _make_column_option(content: str) -> Any:
    return _data(f"Column of {content}. Default: detected from the header.", metavar="COLUMN")


def eval_command(
    path: Annotated[
        Path | None,
        typer.Argument(
            help="JSON Lines, JSON, CSV, TSV, Excel or Parquet file. Default: the suite's.",
            metavar="DATA",
            show_default=False,
        ),
    ] = None,
    suite: Annotated[
        Path | None,
        _suite("TOML suite, which options here override. Default: none.", metavar="FILE"),
    ] = None,
    variants: Annotated[
        list[str] | None,
        _suite("Variant to run. Can be repeated. Default: none.", "--variant", metavar="NAME"),
    ] = None,
    defines: Annotated[
        list[str] | None,
        _suite(
            "Setting, such as judge.parameters.temperature=0. Can be repeated. Default: none.",
            "-D",
            metavar="TYPE.KEY=VALUE",
        ),
    ] = None,
    flags: shared.Flags = None,
    context: Annotated[
        str | None,
        make_option(
            'Context that flags are evaluated for. Default: user "ldai-eval".', metavar="JSON"
        ),
    ] = None,
    judges: Annotated[
        list[str] | None,
        _judges(
            "Judge's flag key, or a ready-made rubric. Can be repeated. "
            "Default: the judges attached to --generate.",
            "--judge",
            metavar="KEY",
        ),
    ] = None,
    rubrics: Annotated[
        list[str] | None,
        _judges(
            "Rubric of a judge without a flag. Can be repeated. Default: none.",
            "--rubric",
            metavar="TEXT",
        ),
    ] = None,
    checks: Annotated[
        list[str] | None,
        _judges(
            "Criterion, or function of a Sample. Can be repeated. Default: none.",
            "--check",
            metavar="MODULE:NAME",
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        _judges(
            "Judge model. Can be repeated, to compare models. Default: the flag's.",
            "--model",
            metavar="ROUTE:NAME",
        ),
    ] = None,
    scale: Annotated[
        str | None,
        _judges(
            "Judges' scale, such as 1:5, 1:5:0.5 or yes=1,no=0. Default: the rubric's.",
            metavar="SCALE",
        ),
    ] = None,
    omit_media: Annotated[
        bool,
        _judges("Send judges placeholders for images and PDFs. Default: off.", "--omit-media"),
    ] = False,
    combine: Annotated[
        bool, _judges("Make one call for judges that share a model. Default: off.", "--combine")
    ] = False,
    configs: Annotated[
        list[str] | None,
        _generation(
            "Config that generates the responses. Repeat it to compare with the first. "
            "Default: the data's responses are judged.",
            "--generate",
            metavar="KEY[@FILE]",
        ),
    ] = None,
    tasks: Annotated[
        list[str] | None,
        _generation(
            "Function that generates the responses. Can be repeated. Default: none.",
            "--task",
            metavar="MODULE:FUNCTION",
        ),
    ] = None,
    variables: Annotated[
        str | None,
        _generation("Prompt variables besides the columns. Default: none.", metavar="JSON"),
    ] = None,
    tools: Annotated[
        str | None,
        _generation("Module with an agent's tool functions. Default: none.", metavar="MODULE"),
    ] = None,
    trials: Annotated[
        int | None,
        _generation("Responses per row, for pass@k and pass^k. Default: 1.", metavar="N"),
    ] = None,
    input_column: Annotated[str | None, _make_column_option("inputs")] = None,
    output_column: Annotated[str | None, _make_column_option("responses")] = None,
    id_column: Annotated[str | None, _make_column_option("row ids")] = None,
    expected_column: Annotated[str | None, _make_column_option("expected answers")] = None,
    documents_column: Annotated[str | None, _make_column_option("retrieved documents")] = None,
    expected_tools_column: Annotated[str | None, _make_column_option("expected tool calls")] = None,
    image_column: Annotated[
        list[str] | None,
        _data(
            "Column of images, as URLs, data URLs or paths under the data file's directory. "
            "Can be repeated. Default: none.",
            metavar="COLUMN",
        ),
    ] = None,
    rows: Annotated[
        str | None,
        _data("Dotted path of the rows in a JSON object. Default: its only list.", metavar="PATH"),
    ] = None,
    sheet: Annotated[
        str | None, _data("Workbook sheet. Default: the only one with rows.", metavar="NAME")
    ] = None,
    skip_empty: Annotated[
        bool, _data("Skip rows without a response. Default: off.", "--skip-empty")
    ] = False,
    sample: Annotated[
        int | None, _subset("Number of rows to choose at random. Default: all.", metavar="N")
    ] = None,
    seed: Annotated[
        int | None, _subset("Random seed of --sample and --stop-early. Default: 0.", metavar="N")
    ] = None,
    ids: Annotated[
        list[str] | None,
        _subset("Id of a row to run. Can be repeated. Default: all.", "--id", metavar="ID"),
    ] = None,
    label: shared.Label = None,
    labels: shared.Labels = None,
    label_scale: shared.LabelScale = None,
    positive: shared.Positive = None,
    out: Annotated[
        Path | None,
        _execution("Results file, from which a rerun resumes. Default: no file.", metavar="FILE"),
    ] = None,
    repeat: Annotated[
        int | None, _execution("Times to judge each response. Default: 1.", metavar="N")
    ] = None,
    concurrency: Annotated[
        int | None, _execution("Maximum concurrent calls. Default: 16.", metavar="N")
    ] = None,
    rate: Annotated[
        float | None, _execution("Maximum model calls per second. Default: none.", metavar="X")
    ] = None,
    timeout: Annotated[
        float | None, _execution("Timeout of each call. Default: 300.", metavar="SECONDS")
    ] = None,
    batch_api: Annotated[
        bool,
        _execution(
            "Use OpenAI's or Anthropic's batch API, at half price. Needs --out. Default: off.",
            "--batch-api",
        ),
    ] = False,
    prices: Annotated[
        Path | None,
        _execution("TOML or JSON file of model prices. Default: list prices.", metavar="FILE"),
    ] = None,
    dry_run: Annotated[
        bool, _execution("Only estimate the calls and their cost. Default: off.", "--dry-run")
    ] = False,
    threshold: shared.Threshold = None,
    lower_is_better: shared.LowerIsBetter = None,
    higher_is_better: shared.HigherIsBetter = None,
    fail_under: shared.FailUnder = None,
    fail_over: shared.FailOver = None,
    min_kappa: shared.MinKappa = None,
    max_error_rate: shared.MaxErrorRate = None,
    baseline: shared.Baseline = None,
    margin: shared.Margin = None,
    conclusive: shared.Conclusive = False,
    max_cost_increase: shared.MaxCostIncrease = None,
    max_p95_ms: shared.MaxP95Ms = None,
    stop_early: shared.StopEarly = False,
    by: shared.By = None,
    cluster: shared.Cluster = None,
    details: shared.Details = False,
    as_json: shared.AsJson = False,
    junit: shared.Junit = None,
    markdown: shared.Markdown = None,
    html: shared.Html = None,
    export: Annotated[
        Path | None,
        _reports("Write the rows as a .jsonl or .csv data set. Default: no file.", metavar="FILE"),
    ] = None,
    failed: Annotated[
        bool, _reports("Export only the rows that failed. Default: every row.", "--failed")
    ] = False,
) -> None:
    """Score a data set's responses, or new ones from a config or function.

    The exit status is 0 for a pass, 1 for a failed gate, 2 for bad input, and 3 for too many
    errors.
    """
    # An option that was not given must not override the suite's value.
    options = {k: v for k, v in locals().items() if v is not None and v is not False and v != []}
    with report_errors():
        status = evaluate_suite(options)
    raise typer.Exit(status)

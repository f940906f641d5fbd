"""`ldai align`: validates the options, runs the alignment, and writes its outputs."""

import json
import math
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from ldai.cli._errors import report_errors
from ldai.cli._options import (
    AsJson,
    HigherIsBetter,
    Label,
    Labels,
    LabelScale,
    LowerIsBetter,
    Positive,
    make_option,
)
lazy from ldai.batch import Columns, DataFile
lazy from ldai.batch._align import report
lazy from ldai.batch._align.candidates import JudgeFlag
lazy from ldai.batch._align.limits import MAX_TOKENS_HINT, Budget, Usage
lazy from ldai.batch._align.run import Alignment, AlignmentRun
lazy from ldai.batch._align.scoring import AlignmentStoppedError, CandidateScorer
lazy from ldai.batch._align.splits import Splits, select_labelled_rows, split_rows
lazy from ldai.batch._data.labels import describe_unknown_judges
lazy from ldai.batch._runner.prices import load_prices
lazy from ldai.cli._flags import read_flags
lazy from ldai.cli._flags_file import write_flags
lazy from ldai.cli._outputs import TOO_MANY_ERRORS, ReportOptions, validate_output_path
lazy from ldai.cli._terminal import print_table, print_warning, show_progress
lazy from ldai.errors import DataError
lazy from ldai.providers import Providers

_MISSING_GEPA = (
    "No rubric will be rewritten, because the align extra is not installed. Run `uv pip install"
    " gepa`, or `pip install --ignore-requires-python gepa`."
)
_DATA_PANEL, _LIMITS_PANEL = "Data", "Limits"


def _make_column_option(content: str) -> Any:
    help = f"Name of the {content} column. Default: detected from the header."
    return make_option(help, metavar="COLUMN", panel=_DATA_PANEL)


def _make_limit_option(help: str, metavar: str, **options: Any) -> Any:
    return make_option(help, metavar=metavar, panel=_LIMITS_PANEL, **options)


def align_command(
    data: Annotated[Path, typer.Argument(help="A data set, in any format of `ldai eval`.")],
    flags: Annotated[Path, make_option("Flags file that holds the judge.", metavar="FILE")],
    judge: Annotated[str, make_option("Key of the judge's flag.", metavar="KEY")],
    model: Annotated[
        list[str] | None,
        make_option("Model to try. Can be repeated. Default: the flag's.", metavar="ROUTE:NAME"),
    ] = None,
    rewrites: Annotated[
        int,
        make_option("Maximum rubrics to propose for each model. Default: 4.", metavar="N", min=0),
    ] = 4,
    rewrite_model: Annotated[
        str | None,
        make_option("Model that proposes rubrics. Default: each --model.", metavar="ROUTE:NAME"),
    ] = None,
    write: Annotated[
        Path | None,
        make_option("Write the flags with the selected judge. Default: no file.", metavar="FILE"),
    ] = None,
    out: Annotated[
        Path | None,
        make_option(
            "Directory of the paid results, from which a rerun resumes. Default: DATA.align.",
            metavar="DIRECTORY",
        ),
    ] = None,
    label: Label = None,
    labels: Labels = None,
    label_scale: LabelScale = None,
    positive: Positive = None,
    lower_is_better: LowerIsBetter = None,
    higher_is_better: HigherIsBetter = None,
    input_column: Annotated[str | None, _make_column_option("input")] = None,
    output_column: Annotated[str | None, _make_column_option("response")] = None,
    id_column: Annotated[str | None, _make_column_option("id")] = None,
    expected_column: Annotated[str | None, _make_column_option("expected answer")] = None,
    documents_column: Annotated[str | None, _make_column_option("documents")] = None,
    image_column: Annotated[
        list[str] | None,
        make_option("Column of images. Default: none.", metavar="COLUMN", panel=_DATA_PANEL),
    ] = None,
    rows: Annotated[
        str | None,
        make_option(
            "List of rows in a JSON object. Default: the only one.",
            metavar="PATH",
            panel=_DATA_PANEL,
        ),
    ] = None,
    sheet: Annotated[
        str | None,
        make_option(
            "Sheet of a workbook. Default: the only one.", metavar="NAME", panel=_DATA_PANEL
        ),
    ] = None,
    skip_empty: Annotated[
        bool,
        make_option("Skip rows with no response. Default: off.", "--skip-empty", panel=_DATA_PANEL),
    ] = False,
    cluster: Annotated[
        str | None,
        make_option(
            "Column whose equal values keep rows in one split. Default: identical inputs.",
            metavar="COLUMN",
            panel=_DATA_PANEL,
        ),
    ] = None,
    seed: Annotated[
        int, make_option("Seed of the split. Default: 0.", metavar="N", panel=_DATA_PANEL)
    ] = 0,
    max_cost: Annotated[
        float | None, _make_limit_option("Hard limit on the cost. Default: none.", "USD", min=0)
    ] = None,
    max_calls: Annotated[
        int | None, _make_limit_option("Hard limit on model calls. Default: none.", "N", min=0)
    ] = None,
    prices: Annotated[
        Path | None, _make_limit_option("Prices of unlisted models. Default: none.", "FILE")
    ] = None,
    concurrency: Annotated[
        int, _make_limit_option("Maximum simultaneous calls. Default: 16.", "N", min=1)
    ] = 16,
    timeout: Annotated[
        float, _make_limit_option("Timeout of each call. Default: 300.", "SECONDS")
    ] = 300,
    dry_run: Annotated[
        bool,
        make_option(
            "Only estimate the calls and cost. Default: off.", "--dry-run", panel=_LIMITS_PANEL
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Find the model, rubric and threshold with which a judge agrees best with human labels."""
    with report_errors():
        outputs, directory = (
            ReportOptions(as_json=as_json),
            out or data.with_name(f"{data.name}.align"),
        )
        if not timeout > 0:
            raise DataError(f"--timeout must be > 0 seconds, got {timeout!r}")
        limit = Usage(*(math.inf if each is None else each for each in (max_calls, max_cost)))
        if math.isnan(limit.cost_usd):
            raise DataError("--max-cost must be a number of USD, got nan")
        _validate_paths(directory, write, inputs=[data, flags, prices, *(labels or ())])
        if judge not in (values := read_flags(flags)):
            raise DataError(f"{flags} has no judge {judge!r}; it has {sorted(values)!s:.300}")
        direction = _parse_direction(judge, lower_is_better or [], higher_is_better or [])
        flag = JudgeFlag(judge, values[judge], direction)
        columns = Columns(
            input=input_column,
            output=output_column,
            id=id_column,
            expected=expected_column,
            label=label or None,
            positive=positive or (),
            documents=documents_column,
            label_scale=label_scale,
            cluster=cluster,
            image=image_column or None,
        )
        data_file = DataFile(
            data, columns, rows=rows, sheet=sheet, skip_empty=skip_empty, labels=labels
        )
        splits = _split_data(data_file, judge, seed, outputs)
        if rewrites and not find_spec("gepa"):
            print_warning(_MISSING_GEPA)
            rewrites = 0

        with Providers(timeout=timeout, defer_credentials=True) as providers:
            scorer = CandidateScorer(flag, providers, directory, load_prices(prices), Budget(limit))
            scorer.run_options.update(
                concurrency=concurrency, timeout=timeout, before_calls=providers.check_credentials
            )
            run = AlignmentRun(scorer, splits, model or [], rewrites, rewrite_model, seed)
            if dry_run:
                estimate = report.build_dry_run(run)
                print(
                    json.dumps(estimate, indent=2) if as_json else report.format_dry_run(estimate)
                )
                return
            run.validate_limits()
            outputs.print_notes([f"Results are stored in {directory}; a rerun resumes there."])
            alignment = _run_with_progress(run)

        if write:
            value = flag.build_value(alignment.selected.candidate, alignment.selected.threshold)
            write_flags(write, {**values, judge: value}, template=flags)
        spent = scorer.budget.spent
        if as_json:
            print(json.dumps(report.build_summary(flag, alignment, splits, spent), indent=2))
        else:
            print_table(report.build_candidate_table(alignment))
            outputs.print_notes(report.format_report(flag, alignment, spent))
        outputs.print_notes([f"Wrote {write}."] if write else [])


def _validate_paths(directory: Path, write: Path | None, inputs: Iterable[Path | None]) -> None:
    if directory.exists() and not directory.is_dir():
        raise DataError(f"--out must be a directory, got the file {directory}")
    if write:
        if write.is_dir() or write.resolve() in {path.resolve() for path in inputs if path}:
            raise DataError(f"--write cannot be {write}, which is a directory or an input")
        validate_output_path("--write", write)


def _parse_direction(judge: str, lower_keys: list[str], higher_keys: list[str]) -> bool | None:
    """Return the `lower_is_better` that the options declare, if any."""
    for key in (*lower_keys, *higher_keys):
        if key != judge:
            raise DataError(f"a direction is given for {key!r}, but --judge is {judge!r}")
    if lower_keys and higher_keys:
        raise DataError("give only one of --lower-is-better and --higher-is-better")
    return bool(lower_keys) if lower_keys or higher_keys else None


def _split_data(data: DataFile, judge: str, seed: int, outputs: ReportOptions) -> Splits:
    label_judges = (label.judge for row in data for label in row.annotations)
    outputs.print_notes(describe_unknown_judges(label_judges, [judge]))
    splits = split_rows(select_labelled_rows(data, judge), seed)
    sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in splits._asdict().items())
    outputs.print_notes([*data.describe(), f"Split by cluster into {sizes} rows."])
    return splits


def _run_with_progress(run: AlignmentRun) -> Alignment:
    call_count = min(run.estimate_usage()[1].calls, run.scorer.budget.limit.calls)
    try:
        with show_progress(int(call_count)) as bar:
            run.scorer.run_options["on_progress"] = bar.advance
            return run.run()
    except AlignmentStoppedError as error:
        hint = f" Raise the limit, or {MAX_TOKENS_HINT}." if "--max-cost" in str(error) else ""
        print_warning(f"Stopped: {error}. The results so far are stored.{hint}")
        raise typer.Exit(TOO_MANY_ERRORS) from None

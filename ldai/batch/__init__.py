"""Evaluate a data set with judges, calibrate them, and gate CI. Requires the `cli` extra."""

from importlib.util import find_spec

from ldai.errors import build_missing_extra_error
lazy from ldai.batch._data.export import write_rows
lazy from ldai.batch._data.labels import LabelFile
lazy from ldai.batch._data.rows import Columns, DataFile, Row, as_rows
lazy from ldai.batch._records import Generation, Label, Record, Series
lazy from ldai.batch._reports.findings import Finding, findings
lazy from ldai.batch._reports.junit import junit_report
lazy from ldai.batch._reports.markdown import markdown_report
lazy from ldai.batch._reports.report import html_report
lazy from ldai.batch._results import Results, load_results
lazy from ldai.batch._runner.estimates import Estimate, estimate
lazy from ldai.batch._runner.run import run, run_async
lazy from ldai.batch._statistics.agreement import Agreement
lazy from ldai.batch._statistics.changes import Change
lazy from ldai.batch._statistics.gate_settings import Gate
lazy from ldai.batch._statistics.gates import GateResult, check_gates
lazy from ldai.batch._statistics.series_summary import SeriesSummary
lazy from ldai.batch._statistics.sides import Side
lazy from ldai.batch._statistics.summary import Summary, summarize

# The imports above are lazy, so without this a missing package would surface in mid-run.
if not all(map(find_spec, ("filelock", "genai_prices", "jinja2", "numpy"))):
    raise build_missing_extra_error("cli", "ldai.batch")

__all__ = [
    "Agreement",
    "Change",
    "Columns",
    "DataFile",
    "Estimate",
    "Finding",
    "Gate",
    "GateResult",
    "Generation",
    "Label",
    "LabelFile",
    "Record",
    "Results",
    "Row",
    "Series",
    "SeriesSummary",
    "Side",
    "Summary",
    "as_rows",
    "check_gates",
    "estimate",
    "findings",
    "html_report",
    "junit_report",
    "load_results",
    "markdown_report",
    "run",
    "run_async",
    "summarize",
    "write_rows",
]

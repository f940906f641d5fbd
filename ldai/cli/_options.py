"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

LABELS_PANEL, GATES_PANEL, REPORTS_PANEL = "Labels", "Gates", "Reports"


def make_option(help: str, *names: str, panel: str | None = None, **options: Any) -> Any:
    """Declare an option, which `--help` lists under the heading `panel`."""
    return typer.Option(*names, help=help, show_default=False, rich_help_panel=panel, **options)


Flags = Annotated[
    Path | None,
    make_option(
        'Flags file of {"flagValues": {...}}. Default: LaunchDarkly, with LAUNCHDARKLY_SDK_KEY.',
        metavar="FILE",
    ),
]

Label = Annotated[
    list[str] | None,
    make_option(
        "Column of human labels, optionally bound to a judge. Can be repeated. Default: none.",
        "--label",
        metavar="[JUDGE=]COLUMN",
        panel=LABELS_PANEL,
    ),
]
Labels = Annotated[
    list[Path] | None,
    make_option(
        "File of labels, joined to the rows by id. Can be repeated. Default: none.",
        metavar="FILE",
        panel=LABELS_PANEL,
    ),
]
LabelScale = Annotated[
    str | None,
    make_option(
        "Worst and best rating of the labels, such as 1:5. Default: 0:1.",
        metavar="WORST:BEST",
        panel=LABELS_PANEL,
    ),
]
Positive = Annotated[
    list[str] | None,
    make_option(
        "Label that means good. Can be repeated. Default: yes, true, pass, good and the like.",
        metavar="WORD",
        panel=LABELS_PANEL,
    ),
]


def _make_gate_option(help: str, metavar: str) -> Any:
    return make_option(help, metavar=metavar, panel=GATES_PANEL)


Threshold = Annotated[
    float | None,
    _make_gate_option("Score at which a row passes. Default: the judge's own, or 0.5.", "X"),
]
LowerIsBetter = Annotated[
    list[str] | None,
    _make_gate_option(
        "Declare that a judge's low scores are good. Can be repeated. Default: as its flag says.",
        "JUDGE",
    ),
]
HigherIsBetter = Annotated[
    list[str] | None,
    _make_gate_option(
        "Declare that a judge's high scores are good. Can be repeated. Default: as its flag says.",
        "JUDGE",
    ),
]
FailUnder = Annotated[
    list[str] | None,
    _make_gate_option(
        "Minimum mean score of every judge, or of one. Can be repeated. Default: none.",
        "[JUDGE=]X",
    ),
]
FailOver = Annotated[
    list[str] | None,
    _make_gate_option(
        "Maximum mean score where lower is better. Can be repeated. Default: none.", "[JUDGE=]X"
    ),
]
MinKappa = Annotated[
    float | None,
    _make_gate_option("Minimum kappa with the labels, or between models. Default: none.", "X"),
]
MaxErrorRate = Annotated[
    float | None,
    _make_gate_option(
        "Fraction of calls that may fail; above it, exit with 3. Default: 0 (any, for a journal).",
        "X",
    ),
]
Baseline = Annotated[
    Path | None,
    _make_gate_option("Earlier results to compare with, row by row. Default: none.", "FILE"),
]
Margin = Annotated[
    float | None,
    _make_gate_option("Largest allowed regression of a mean score. Default: 0.05.", "X"),
]
Conclusive = Annotated[
    bool,
    make_option(
        "Also fail unless a regression of --margin is ruled out. Default: off.",
        "--conclusive",
        panel=GATES_PANEL,
    ),
]
MaxCostIncrease = Annotated[
    str | None,
    _make_gate_option(
        "Largest allowed increase in the cost of generation, such as 20%. Default: none.", "PERCENT"
    ),
]
MaxP95Ms = Annotated[
    float | None,
    _make_gate_option("Maximum 95th percentile of generation latency, in ms. Default: none.", "MS"),
]
StopEarly = Annotated[
    bool,
    make_option(
        "Judge rows in random order, and stop once the gates are decided. Default: off.",
        "--stop-early",
        panel=GATES_PANEL,
    ),
]


def _make_report_option(help: str, metavar: str) -> Any:
    return make_option(help, metavar=metavar, panel=REPORTS_PANEL)


By = Annotated[
    str | None, _make_report_option("Column to group the statistics by. Default: none.", "COLUMN")
]
Cluster = Annotated[
    str | None,
    _make_report_option(
        "Column whose equal values mark rows that are not independent. "
        "Default: identical inputs; in a journal, the session or else the context key.",
        "COLUMN",
    ),
]
Details = Annotated[
    bool,
    make_option(
        "Print every statistic and gate. Default: a one-screen summary.",
        "--details",
        panel=REPORTS_PANEL,
    ),
]
AsJson = Annotated[
    bool, make_option("Print only JSON on stdout. Default: text.", "--json", panel=REPORTS_PANEL)
]
Junit = Annotated[
    Path | None, _make_report_option("Write the gates as JUnit XML. Default: no file.", "FILE")
]
Markdown = Annotated[
    Path | None, _make_report_option("Write a pull request summary. Default: no file.", "FILE")
]
Html = Annotated[
    Path | None,
    _make_report_option("Write a self-contained HTML report. Default: no file.", "FILE"),
]

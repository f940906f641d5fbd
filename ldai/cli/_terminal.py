"""Terminal output. Users' text is never interpreted as markup or as escape codes."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.segment import SegmentLines
from rich.table import Column, Table
from rich.text import Text
lazy from rich.progress import MofNCompleteColumn, Progress

from ldai._values import escape_control_characters
from ldai.batch._reports import tables
from ldai.batch._reports.findings import Finding, findings
from ldai.batch._reports.formatting import format_count
from ldai.batch._statistics.gate_result import GateResult
from ldai.batch._statistics.summary import Summary
lazy from ldai.batch._runner.estimates import Estimate, format_estimates

_MAX_LINES = 22  # Of 24: one more line says what was read, and one is the prompt.
_COLUMN_WIDTH = 28
_STYLES = {"passed": "bold green", "failed": "bold red", "result": "", "warning": "yellow"}


class _TableLayout(NamedTuple):
    """The size limits of one rendering of the summary. `None` is no limit."""

    list_rows: int
    lists: int | None = None
    results: int | None = None
    warnings: int | None = None
    main_tables: int | None = None
    wraps_warnings: bool = True


# From the longest to the shortest. The first that fits on a screen is printed.
_LAYOUTS = (
    *(_TableLayout(rows) for rows in (15, 10, 6, 3)),
    _TableLayout(3, lists=1),
    _TableLayout(3, lists=1, results=2),
    _TableLayout(2, lists=1, results=1),
    _TableLayout(2, lists=1, results=1, wraps_warnings=False),
    _TableLayout(1, lists=1, results=1, warnings=4, main_tables=1, wraps_warnings=False),
    _TableLayout(1, lists=1, results=0, warnings=3, main_tables=1, wraps_warnings=False),
)


class ProgressBar:
    """A progress bar on stderr. Without a `display`, as in a log, it only explains throttling."""

    def __init__(self, display: Progress | None, total: int) -> None:
        self._display = display
        self._has_explained = False
        if display is not None:
            self._task = display.add_task("Scoring", total=total)

    def advance(self) -> None:
        """Count one more result."""
        if self._display is not None:
            self._display.advance(self._task)

    def set_throttled(self, is_throttled: bool = True) -> None:
        """Show whether a provider's rate limit is delaying the run."""
        if self._display is not None:
            label = "Scoring (throttled by the provider)" if is_throttled else "Scoring"
            self._display.update(self._task, description=label)
        elif is_throttled and not self._has_explained:
            self._has_explained = True
            print_warning("The run is being throttled by the provider's rate limit.")


def print_warning(message: str) -> None:
    """Print a message on stderr."""
    print(escape_control_characters(message), file=sys.stderr)


@contextmanager
def show_progress(total: int) -> Iterator[ProgressBar]:
    """Show a progress bar until the block ends, and then remove it."""
    if not (console := Console(stderr=True)).is_terminal:
        yield ProgressBar(None, total)
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, redirect_stdout=False, transient=True) as display:
        yield ProgressBar(display, total)


def print_table(table: tables.Table) -> None:
    """Print a table after a blank line."""
    Console().print(_render_table(table))


def show_estimates(estimates: Sequence[Estimate], as_json: bool, batch_api: bool = False) -> None:
    """Print the calls that a run would make, and their cost."""
    if as_json:
        judges = [
            {**e.series._asdict(), **{k: v for k, v in vars(e).items() if k != "series"}}
            for e in estimates
        ]
        print(json.dumps({"dry_run": True, "judges": judges}, indent=2))
        return
    headline, headings, rows = format_estimates(estimates, batch_api)
    Console().print(Text(headline, "bold"))
    print_table(tables.Table(headings, rows))


def show_summary(
    summary: Summary, gates: Sequence[GateResult], reused: int, *, details: bool = False
) -> None:
    """Print the findings and main statistics on one screen, or with `details` everything."""
    console = Console()
    all_findings = findings(summary, gates)
    lists = tables.build_list_tables(summary, gates, include_compared=details)
    disagreements = list(tables.build_disagreement_tables(summary))
    notes = [f"{reused:,} reused."] if reused else []
    if details:
        statistics = tables.build_statistics_tables(summary, max(2, console.width // _COLUMN_WIDTH))
        all_tables = (*statistics, *lists, *disagreements, tables.build_gate_table(gates))
        rendered = (_render_table(table) for table in all_tables if table.rows)
        console.print(Group(*map(_render_finding, all_findings), *rendered, *notes))
        return
    # Where there are several models, the tables name them.
    if len(models := {s.series.model for s in summary.judges} - {None}) == 1:
        notes.insert(0, f"Judged by {models.pop()}.")
    main_tables = tables.build_main_tables(summary, gates)
    lists = lists or [table.truncate(3) for table in disagreements]
    for layout in _LAYOUTS:
        if summary.by and layout.lists:  # The second table has the requested groups.
            layout = layout._replace(lists=2)
        report = _render_summary(layout, all_findings, main_tables, lists, notes)
        if len(lines := console.render_lines(report, pad=False)) <= _MAX_LINES:
            break
    console.print(SegmentLines(lines, new_lines=True), end="")


def _render_summary(
    layout: _TableLayout,
    all_findings: Sequence[Finding],
    main_tables: Sequence[tables.Table],
    lists: Sequence[tables.Table],
    notes: Sequence[str],
) -> Group:
    visible = [
        *(f for f in all_findings if f.kind in ("passed", "failed")),
        *[f for f in all_findings if f.kind == "result"][: layout.results],
        *[f for f in all_findings if f.kind == "warning"][: layout.warnings],
    ]
    visible_tables = [
        *main_tables[: layout.main_tables],
        *(table.truncate(layout.list_rows) for table in lists[: layout.lists]),
    ]
    omitted_count = len(all_findings) - len(visible)
    more = format_count(omitted_count, "more finding") if omitted_count else "more"
    return Group(
        *(_render_finding(finding, layout.wraps_warnings) for finding in visible),
        *(_render_table(table, wraps_text=False) for table in visible_tables),
        _render_text(" ".join([*notes, f"Add --details for {more}."]), "dim"),
    )


def _render_finding(finding: Finding, wraps_warnings: bool = True) -> Text:
    if finding.kind != "warning":
        return _render_text(finding.text, _STYLES[finding.kind])
    return _render_text(f"Warning: {finding.text}", _STYLES[finding.kind], wraps=wraps_warnings)


def _render_table(table: tables.Table, *, wraps_text: bool = True) -> RenderableType:
    """Render a table after a blank line. Without `wraps_text`, quoted text is cut to one line."""
    columns = [
        Column(_render_text(heading), overflow="fold")
        for heading in (table.title, *table.headings[1:])
    ]
    has_text = table.headings[-1] in ("Input", "Reasoning", "Detail")
    if has_text:
        columns[-1].ratio = 1
    grid = Table(*columns, box=None, pad_edge=False, header_style="bold", expand=has_text)
    for *cells, last in table.rows:
        grid.add_row(
            *map(_render_text, cells), _render_text(last, wraps=wraps_text or not has_text)
        )
    return Group(Text(), grid)


def _render_text(text: str, style: str = "", *, wraps: bool = True) -> Text:
    line = " ".join(escape_control_characters(text).split())
    return Text(line, style, no_wrap=not wraps, overflow="fold" if wraps else "ellipsis")

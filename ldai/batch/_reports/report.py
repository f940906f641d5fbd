"""Renders results as one self-contained HTML page."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ldai._values import escape_control_characters
from ldai.batch._reports import formatting
from ldai.batch._reports.findings import findings, get_candidate_names, list_changes
from ldai.batch._reports.page import charts
from ldai.batch._reports.page.data import PageSerializer
from ldai.batch._reports.page.selection import select_rows
from ldai.batch._reports.tables import build_statistics_tables
from ldai.batch._results import Results
from ldai.batch._statistics.gate_result import GateResult
from ldai.batch._statistics.summary import Summary, get_summarized_results, summarize

_PAGE_PACKAGE = "ldai.batch._reports.page"
_DATA_PLACEHOLDER = "<ldai-rows>"  # Users' text is escaped, so it cannot contain this.
_MAX_TABLE_COLUMNS = 4
_STYLES = ("base", "summary", "rows", "labelling")
# Concatenated into one module. Top-level code can use only what the earlier files define.
_SCRIPTS = (
    *("dom", "data", "url-state", "search", "diff", "text", "evidence", "marks", "selection"),
    *("query", "list", "row", "labelling", "main"),
)


def html_report(
    results: Results,
    threshold: float | None = None,
    title: str = "Evaluation report",
    *,
    summary: Summary | None = None,
    gates: Sequence[GateResult] = (),
    baseline: Results | None = None,
) -> str:
    """Render a run as one HTML page, which needs no server and makes no network request.

    The page contains the rows' texts, so share it only with those who may read the data.

    Args:
        results: The return value of `run` or `load_results`.
        threshold: The score that passes. The default is each judge's own. `summary` overrides it.
        title: The page's heading.
        summary: The return value of `summarize`, to reuse it or to show groups.
        gates: The return value of `check_gates`. With gates, the page opens with pass or fail.
        baseline: The gate's baseline, whose responses are then shown beside the new ones.

    Returns:
        The HTML document.

    Example:
        >>> page = html_report(results, summary=summary, gates=gates)
        >>> Path("report.html").write_text(page, encoding="utf-8")
    """
    summary = summary or summarize(results, threshold)
    results = get_summarized_results(results, summary)
    changes = list_changes(summary, gates)
    serializer = PageSerializer(results, summary, changes, baseline)
    selection = select_rows(results, changes, serializer.read_rows)
    style, script = _read_assets("styles", _STYLES, "css"), _read_assets("scripts", _SCRIPTS, "js")
    names = formatting.build_short_names(stats.series for stats in summary.judges)
    template = _create_environment().get_template("report.html")
    document = template.render(
        title=title,
        summary=summary,
        gates=gates,
        findings=findings(summary, gates),
        changes=changes,
        names=names,
        names_without_variant=formatting.build_names_without_variant(names),
        statistics_tables=build_statistics_tables(summary, _MAX_TABLE_COLUMNS),
        timeline=charts.build_timeline(results),
        selection=selection,
        data=_DATA_PLACEHOLDER,
        style=style,
        script=script,
        content_security_policy=_build_content_security_policy(style, script),
    )
    # The rows are most of the page, so they bypass the template, which would copy them repeatedly.
    before, _, after = document.partition(_DATA_PLACEHOLDER)
    data = _encode_script_json(serializer.serialize_page(selection))
    del serializer, selection
    return "".join((before, data, after))


def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(_PAGE_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.globals.update(
        formatting=formatting, charts=charts, get_candidate_names=get_candidate_names
    )
    return environment


def _read_assets(directory: str, names: Sequence[str], suffix: str) -> str:
    paths = (files(_PAGE_PACKAGE) / directory / f"{name}.{suffix}" for name in names)
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def _encode_script_json(data: dict[str, Any]) -> str:
    """Encode JSON in which no text can close the `script` element that contains it."""
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _build_content_security_policy(style: str, script: str) -> str:
    """Allow only the page's own style, script and images: no request, and no injected markup."""
    style_hash, script_hash = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for text in (style, script)
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )

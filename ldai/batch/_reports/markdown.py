"""Writes a summary in GitHub's Markdown, for a pull request or a job's page."""

import re
from collections.abc import Iterable, Sequence

from ldai._values import escape_control_characters
from ldai.batch._reports import tables
from ldai.batch._reports.findings import Finding, findings
from ldai.batch._reports.formatting import format_count
from ldai.batch._statistics.gate_result import GateResult
from ldai.batch._statistics.summary import Summary

MAX_LENGTH = 60_000  # GitHub refuses a comment of more than 65,536 characters.

_MAX_COLUMNS = 4
_MAX_VISIBLE_FINDINGS = 3  # Of each kind.
_MAX_VISIBLE_ROWS, _MAX_FOLDED_ROWS = 5, 20
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#!]|^[-+](?= )")
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)] )")
# GitHub creates mentions, links and emoji after it has read the escapes, so these need splitting.
_AUTOLINK = re.compile(r"[@#](?=\w)|:(?=//|[\w+-]+:)|www(?=\.)|GH(?=-\d)", re.IGNORECASE)
_WORD_JOINER = "\u2060"


def markdown_report(
    summary: Summary, gates: Sequence[GateResult] = (), title: str = "Evaluation report"
) -> str:
    """Format a run as Markdown: one screen of findings and tables, with the rest folded.

    Users' text stays text: it creates no markup, link, image or mention.

    Args:
        summary: The return value of `summarize`.
        gates: The return value of `check_gates`.
        title: The heading.

    Returns:
        A text that is short enough for a comment on a pull request.

    Example:
        >>> Path("summary.md").write_text(markdown_report(summary, gates), encoding="utf-8")
    """
    by_kind: dict[str, list[Finding]] = {}
    for finding in findings(summary, gates):
        by_kind.setdefault(finding.kind, []).append(finding)
    visible = [f for group in by_kind.values() for f in group[:_MAX_VISIBLE_FINDINGS]]
    folded = [f for group in by_kind.values() for f in group[_MAX_VISIBLE_FINDINGS:]]
    lists = tables.build_list_tables(summary, gates)
    folded_tables = [
        tables.build_gate_table(gates),
        *(
            table.truncate(_MAX_FOLDED_ROWS)
            for index, table in enumerate(lists)
            if index or len(table.rows) > _MAX_VISIBLE_ROWS
        ),
        *tables.build_statistics_tables(summary, _MAX_COLUMNS),
        *tables.build_disagreement_tables(summary),
    ]
    more = format_count(len(folded), "more finding")
    caption = "Every gate and statistic" + f", and {more}" * bool(folded)
    return _join_within_limit(
        [
            f"## {_escape_markdown(title)}",
            *map(_format_finding, visible),
            *map(_format_table, tables.build_main_tables(summary, gates)),
            *(_format_table(table.truncate(_MAX_VISIBLE_ROWS)) for table in lists[:1]),
            f"<details><summary>{caption}</summary>",
            *map(_format_finding, folded),
            *(_format_table(table) for table in folded_tables if table.rows),
            "</details>",
        ]
    )


def _join_within_limit(blocks: Iterable[str]) -> str:
    text = ""
    for block in blocks:
        if len(text) + len(block) > MAX_LENGTH:
            return f"{text}The rest is too long to show here.\n"
        text += f"{block}\n\n"
    return text[:-1]


def _format_finding(finding: Finding) -> str:
    template = {"warning": "**Warning:** {}", "result": "{}"}.get(finding.kind, "**{}**")
    return template.format(_escape_markdown(finding.text))


def _format_table(table: tables.Table) -> str:
    headings = (table.title, *table.headings[1:])
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in (headings, *table.rows)]
    lines.insert(1, "|---" * len(table.headings) + "|")
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    line = " ".join(escape_control_characters(text).split())
    unlinked = _AUTOLINK.sub(rf"\g<0>{_WORD_JOINER}", line)
    return _LIST_NUMBER.sub(r"\1\\", _MARKUP.sub(r"\\\g<0>", unlinked))

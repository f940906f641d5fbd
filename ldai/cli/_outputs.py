"""A command's outputs: the terminal or JSON, report files, and the exit status."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ldai import batch
from ldai._values import escape_control_characters
from ldai.errors import DataError
lazy from ldai.cli._terminal import print_warning, show_summary

PASSED, MISSED_GATE, TOO_MANY_ERRORS = 0, 1, 3


@dataclass(frozen=True)
class ReportOptions:
    """The reports that the user requested."""

    as_json: bool = False
    details: bool = False
    junit: Path | None = None
    html: Path | None = None
    markdown: Path | None = None

    def validate_paths(self, *inputs: Path | None) -> None:
        """Raise `DataError` if a report could not be written, or would overwrite an input."""
        in_use = {path.resolve() for path in inputs if path}
        for path in filter(None, (self.junit, self.html, self.markdown)):
            if path.resolve() in in_use:
                raise DataError(f"a report cannot be written to {path}, which is in use already")
            validate_output_path("a report", path)
            in_use.add(path.resolve())

    def print_notes(self, lines: Iterable[str]) -> None:
        """Print informational lines, on stderr if stdout is reserved for JSON."""
        for line in lines:
            if self.as_json:
                print_warning(line)
            else:
                print(escape_control_characters(line))

    def write_reports(
        self,
        results: batch.Results,
        summary: batch.Summary,
        title: str,
        gates: Sequence[batch.GateResult] = (),
        baseline: batch.Results | None = None,
    ) -> None:
        """Print the summary, and write each requested file."""
        if self.as_json:
            report = {
                **summary.to_dict(),
                "reused": results.reused,
                "gates": [gate.to_dict() for gate in gates],
                "findings": [finding.text for finding in batch.findings(summary, gates)],
            }
            print(json.dumps(report, indent=2))
            if results.stopped:
                print_warning(f"The run stopped early. {results.stopped}")
        else:
            show_summary(summary, gates, results.reused, details=self.details)
        if self.junit:
            _write_file(self.junit, batch.junit_report(gates))
        if self.markdown:
            _write_file(self.markdown, batch.markdown_report(summary, gates, title))
        if self.html:
            page = batch.html_report(
                results, title=title, summary=summary, gates=gates, baseline=baseline
            )
            _write_file(self.html, page)


def validate_output_path(subject: str, path: Path) -> None:
    """Raise `DataError` if `path` is a directory, or is under a file."""
    if path.is_dir():
        raise DataError(f"{subject} cannot be written to {path}, which is a directory")
    if not (parent := next(filter(Path.exists, path.resolve().parents))).is_dir():
        raise DataError(f"{subject} cannot be written to {path}, since {parent} is a file")


def _write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace")


def get_exit_status(gates: Iterable[batch.GateResult]) -> int:
    """Return the exit status. Errors take precedence, as they make the other gates unreliable."""
    failed = [gate for gate in gates if not gate.passed]
    if any(gate.is_error for gate in failed):
        return TOO_MANY_ERRORS
    return MISSED_GATE if failed else PASSED

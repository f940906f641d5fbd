"""Writes gate results as JUnit XML, which CI systems display."""

from collections.abc import Iterable
from xml.etree import ElementTree

from ldai._values import escape_control_characters
from ldai.batch._results import Series
from ldai.batch._statistics.gate_result import GateResult


def junit_report(gates: Iterable[GateResult]) -> str:
    """Format gate results as JUnit XML that agrees with the exit status.

    Args:
        gates: The return value of `check_gates`.

    Returns:
        A document with a test suite for each series, and a test case for each gate.
    """
    by_series: dict[Series, list[GateResult]] = {}
    for result in gates:
        by_series.setdefault(result.series, []).append(result)
    root = ElementTree.Element("testsuites", name="ldai eval")
    for series, results in by_series.items():
        name = escape_control_characters(str(series))
        failed = [result for result in results if not result.passed]
        errors = sum(result.is_error for result in failed)
        counts = {"tests": len(results), "failures": len(failed) - errors, "errors": errors}
        suite = ElementTree.SubElement(
            root, "testsuite", {key: str(count) for key, count in counts.items()}, name=name
        )
        for result in results:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=result.gate)
            detail = escape_control_characters(result.detail)
            if not result.passed:
                tag = "error" if result.is_error else "failure"
                ElementTree.SubElement(case, tag, message=detail)
            ElementTree.SubElement(case, "system-out").text = detail
    return ElementTree.tostring(root, encoding="unicode")

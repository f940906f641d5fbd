"""Reports an alignment as text or as JSON."""

import math
from collections.abc import Iterator
from difflib import unified_diff
from typing import Any

from ldai.batch._align.candidates import Candidate, JudgeFlag
from ldai.batch._align.limits import Usage
from ldai.batch._align.run import Alignment, AlignmentRun
from ldai.batch._align.selection import Measurement
from ldai.batch._align.splits import Splits
from ldai.batch._reports.formatting import (
    format_change,
    format_count,
    format_dollars,
    format_estimate,
)
from ldai.batch._reports.tables import Table


def build_dry_run(run: AlignmentRun) -> dict[str, Any]:
    """Return the content of `--dry-run --json`."""
    required, total = run.estimate_usage()
    return {
        "dry_run": True,
        "min_calls": required.calls,
        "calls": total.calls,
        "min_cost_usd": _to_optional(required.cost_usd),
        "cost_usd": _to_optional(total.cost_usd),
        "reserve_usd": _to_optional(run.estimate_reserve()),
    }


def format_dry_run(estimate: dict[str, Any]) -> str:
    """Format the result of `build_dry_run`."""
    return (
        f"Estimate: up to {estimate['calls']:,.0f} calls,"
        f" cost {format_dollars(estimate['cost_usd'])}."
        f" With no examples or rewrites: {estimate['min_calls']:,.0f},"
        f" cost {format_dollars(estimate['min_cost_usd'])}."
        " --max-cost must also cover the longest possible reply:"
        f" {format_dollars(estimate['reserve_usd'])}. Nothing was called."
    )


def build_summary(
    flag: JudgeFlag, alignment: Alignment, splits: Splits, spent: Usage
) -> dict[str, Any]:
    """Return the content of `--json`."""
    gain, gain_interval = alignment.gain or (None, None)
    return {
        "judge": flag.key,
        "improved": alignment.improved,
        "original": _to_json(alignment.original, "test"),
        "selected": _to_json(alignment.selected, "test"),
        "challenger": alignment.challenger and _to_json(alignment.challenger, "test"),
        "test_kappa_gain": gain,
        "test_kappa_gain_interval": gain_interval,
        "rubric_diff": "\n".join(_diff_rubrics(flag.original, alignment.selected.candidate)),
        "candidates": [_to_json(each, "validation") for each in alignment.candidates[1:]],
        "rows": {name: len(rows) for name, rows in splits._asdict().items()},
        "calls": spent.calls,
        "cost_usd": _to_optional(spent.cost_usd),
        "notes": list(_iter_notes(flag, alignment)),
    }


def build_candidate_table(alignment: Alignment) -> Table:
    """Return each candidate's figures on the validation rows."""
    names = ["unchanged", *(str(each.candidate) for each in alignment.candidates[1:])]
    rows = [
        (name, f"{m.threshold:.3g}", format_estimate(m.kappa), format_dollars(m.cost_per_1000))
        for name, m in zip(names, alignment.candidates, strict=True)
    ]
    return Table(("Candidate", "Threshold", "Validation kappa", "Cost per 1,000"), rows)


def format_report(flag: JudgeFlag, alignment: Alignment, spent: Usage) -> Iterator[str]:
    """Yield the lines of the rubric's diff, the test results and the conclusion."""
    if diff := _diff_rubrics(flag.original, alignment.selected.candidate):
        yield from ("", *diff)
    yield from ("", f"On {len(alignment.original.rows):,} test rows, with 95% intervals:")
    yield f"  Before: {_describe_test(alignment.original)}"
    if alignment.challenger:
        heading = "After" if alignment.improved else "Tried"
        yield f"  {heading}:  {_describe_test(alignment.challenger)}"
    gain = format_change(*alignment.gain or (None,))
    if alignment.improved:
        yield f"IMPROVED. Kappa changed by {gain}."
    elif alignment.challenger:
        yield f"NOT IMPROVED. Kappa changed by {gain}, which proves no gain. The original is kept."
    else:
        yield "NOT IMPROVED. No candidate did better on the validation rows. The original is kept."
    yield from (f"{note}." for note in _iter_notes(flag, alignment))
    cost = format_dollars(_to_optional(spent.cost_usd))
    yield f"Used {format_count(int(spent.calls), 'call')}, cost {cost}."


def _iter_notes(flag: JudgeFlag, alignment: Alignment) -> Iterator[str]:
    selected = alignment.selected.candidate
    if selected.example_ids:
        ids = ", ".join(selected.example_ids)
        yield f"Review the rubric before you share it: it now contains the text of rows {ids}"
    elif selected.kind == "rewrite":
        yield "Review the rubric before you share it: a model wrote it, and may quote rows"
    if flag.is_direction_assumed:
        yield "The direction is assumed: higher scores are better"
    if alignment.challenger and not alignment.challenger.is_reliable:
        yield f"{alignment.challenger.candidate} failed on too many test rows to be deployed"
    yield from alignment.notes


def _describe_test(measurement: Measurement) -> str:
    scored_count = len(measurement.verdicts)
    failures = f", {measurement.failure_count} failed" if measurement.failure_count else ""
    return (
        f"kappa {format_estimate(measurement.kappa, measurement.kappa_interval)},"
        f" agreed on {scored_count - len(measurement.disagreements)} of {scored_count}{failures};"
        f" {measurement.candidate}, threshold {measurement.threshold:.3g};"
        f" 1,000 verdicts cost {format_dollars(measurement.cost_per_1000)}"
    )


def _to_json(measurement: Measurement, split_name: str) -> dict[str, Any]:
    return {
        "model": measurement.candidate.model,
        "rubric": measurement.candidate.kind,
        "example_ids": measurement.candidate.example_ids,
        "threshold": measurement.threshold,
        f"{split_name}_kappa": measurement.kappa,
        f"{split_name}_kappa_interval": measurement.kappa_interval,
        "errors": measurement.failure_count,
        "cost_per_1000": measurement.cost_per_1000,
    }


def _diff_rubrics(original: Candidate, selected: Candidate) -> list[str]:
    old, new = (
        "\n".join(text for _, text in c.messages).splitlines() for c in (original, selected)
    )
    return list(unified_diff(old, new, "original rubric", "selected rubric", lineterm=""))


def _to_optional(cost_usd: float) -> float | None:
    return None if math.isnan(cost_usd) else cost_usd

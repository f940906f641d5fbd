"""Computes the coordinates of the charts and the cells of the gate table, for the templates."""

import math
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from ldai.batch._reports.formatting import format_against_limit
from ldai.batch._results import RecordEntry, Results, Series
from ldai.batch._statistics.changes import Change
from ldai.batch._statistics.gate_result import GateResult
from ldai.batch._statistics.intervals import Interval, compute_mean_interval
from ldai.batch._statistics.scores import get_cluster_ids

_MAX_PERIODS = 48
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_PERIOD_NAMES = {
    _MINUTE: "minute",
    5 * _MINUTE: "5 minutes",
    15 * _MINUTE: "15 minutes",
    _HOUR: "hour",
    3 * _HOUR: "3 hours",
    6 * _HOUR: "6 hours",
    _DAY: "day",
    7 * _DAY: "week",
    30 * _DAY: "30 days",
    365 * _DAY: "365 days",
}
# The name, the unit, and the factor from a gate's value to that unit.
_GATE_FORMATS = {
    "errors": ("Failed calls", "%", 100),
    "generation": ("Failed generations", "%", 100),
    "mean": ("Mean score", "", 1),
    "kappa": ("Agreement (kappa)", "", 1),
    "baseline": ("Change in mean", "", 1),
    "live": ("Change from control", "", 1),
    "cost": ("Cost increase", "%", 100),
    "latency": ("95th percentile latency", " ms", 1),
}


class TimelinePoint(NamedTuple):
    """The scores of the period from `start` to `end`, in Unix time."""

    start: float
    end: float
    score_count: int
    mean: float
    interval: Interval


class Timeline(NamedTuple):
    """Each series' mean score in each period, on one time axis from `start` to `end`."""

    period_name: str
    start: float
    end: float
    lines: Mapping[Series, list[TimelinePoint]]

    def to_fraction(self, time: float) -> float:
        """Return the position of a time on the axis, from 0 to 1."""
        return min(max((time - self.start) / (self.end - self.start), 0), 1)


def build_timeline(results: Results) -> Timeline | None:
    """Average the scores by period, or return `None` if they have no time."""
    timed = {
        series: [entry for entry in entries if entry.time is not None and entry.score is not None]
        for series, entries in results.entries.items()
    }
    if not (times := [entry.time or 0 for entries in timed.values() for entry in entries]):
        return None
    first, last = min(times), max(times)
    step = next((s for s in _PERIOD_NAMES if last - first < s * _MAX_PERIODS), max(_PERIOD_NAMES))
    lines: dict[Series, list[TimelinePoint]] = {}
    for series, entries in timed.items():
        by_start: dict[float, list[RecordEntry]] = {}
        for entry in entries:
            by_start.setdefault((entry.time or 0) // step * step, []).append(entry)
        for start, members in sorted(by_start.items()):
            scores = [entry.score or 0.0 for entry in members]
            interval = compute_mean_interval(scores, get_cluster_ids(members))
            point = TimelinePoint(
                start, start + step, len(scores), math.fsum(scores) / len(scores), interval
            )
            lines.setdefault(series, []).append(point)
    return Timeline(_PERIOD_NAMES[step], first // step * step, (last // step + 1) * step, lines)


def format_iso_minute(time: float) -> str:
    """Format a Unix time as the page's time filter takes it, in UTC."""
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M}"


def compute_axis_limit(changes: Iterable[Change], margins: Iterable[float]) -> float:
    """Return a multiple of 0.05 that exceeds the magnitude of every change, bound and margin."""
    plotted = [part for change in changes for part in (change, *change.groups.values())]
    values = [value for part in plotted for value in (part.estimate or 0, *(part.interval or ()))]
    return (math.floor(max(map(abs, (*values, *margins))) * 20) + 1) / 20


class GateRow(NamedTuple):
    """A row of the gate table. `note` explains a result that the numbers do not."""

    name: str
    value: str
    limit: str
    note: str


def build_gate_row(gate: GateResult, lower_is_better: bool) -> GateRow:
    """Format a gate's value and limit so that rounding never contradicts its result."""
    name, unit, factor = _GATE_FORMATS.get(gate.gate, (gate.gate, "", 1))
    note = f"{gate.detail[:1].upper()}{gate.detail[1:]}."
    is_maximum = bool(unit) or (lower_is_better and gate.gate != "kappa")
    limit = (gate.limit or 0.0) * factor
    is_change = gate.gate in ("baseline", "live")
    if is_change and not is_maximum:
        limit = 0 - limit  # Unlike negation, this never gives -0.
    bound = f"at {'most' if is_maximum else 'least'} {limit:g}{unit}"
    if gate.value is None:
        return GateRow(name, "none", bound, note)
    value = gate.value * factor
    text = format_against_limit(value, limit, 1 if unit else 3)
    is_within_limit = float(text) <= limit if is_maximum else float(text) >= limit
    is_evident = gate.passed == is_within_limit and not gate.inconclusive
    sign = "+" if is_change and value > 0 else ""
    return GateRow(name, f"{sign}{text}{unit}", bound, "" if is_evident else note)

"""The limits of a gate: their parsing, their validation before a run, and their storage."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from numbers import Real
from pathlib import Path
from typing import Any

from ldai.batch._results import Results, Series, load_results
from ldai.batch._statistics.baseline import (
    JudgeInfo,
    RowKey,
    find_baseline_series,
    get_judge_info,
    get_row_entries,
    pair_rows,
    validate_baseline,
)
from ldai.errors import DataError
from ldai.models import Direction
lazy from ldai.batch._statistics.bias import MIN_LABELS

ALL_JUDGES = "*"

type Limits = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Gate:
    """The limits that a run must meet to pass.

    Args:
        fail_under: The minimum mean score, or a dict of minimums by judge key, in which `"*"` is
            every other judge. If lower is better for all the judges, one number is a maximum.
        min_kappa: The minimum agreement of each model with the labels, or, where there are none,
            with the other models.
        max_error_rate: The fraction of a judge's calls, or of a side's generations, that may fail.
        baseline: Earlier results from the same judges, to compare with row by row.
        limits: A limit on the mean of single series, in each one's own direction.
        margin: The largest allowed regression of a mean.
        conclusive: Also fail when the rows are too few to rule out a regression of `margin`.
        fail_over: Like `fail_under`, the maximum mean of judges for which lower is better.
        max_cost_increase: The largest allowed increase in the cost of generation over the first
            side or the baseline, as a fraction.
        max_p95_ms: The maximum 95th percentile of generation latency.

    Raises:
        DataError: If a limit is out of range, or NaN.

    Example:
        >>> gate = Gate(fail_under=0.7, baseline=load_results("main.jsonl"), margin=0.02)
    """

    fail_under: Limits = None
    min_kappa: float | None = None
    max_error_rate: float = 0.0
    baseline: Results | None = None
    limits: Mapping[Series, float] = field(default_factory=dict)
    margin: float = 0.05
    conclusive: bool = False
    fail_over: Limits = None
    max_cost_increase: float | None = None
    max_p95_ms: float | None = None

    def __post_init__(self) -> None:
        validate_range("max_error_rate", self.max_error_rate)
        validate_range("margin", self.margin)
        for name in ("fail_under", "fail_over"):
            for limit in _to_mapping(getattr(self, name)).values():
                validate_range(name, limit)
        for name, bounds in _OPTIONAL_RANGES.items():
            if (value := getattr(self, name)) is not None:
                validate_range(name, value, *bounds)
        for series, limit in self.limits.items():
            validate_range(f"the limit of {series}", limit)
        if not isinstance(self.baseline, Results | None):
            raise DataError(
                f"baseline must be Results, got {self.baseline!r:.80}; "
                "read a file with batch.load_results(path)"
            )


_OPTIONAL_RANGES = {
    "min_kappa": (-1, 1),
    "max_cost_increase": (-1, math.inf),
    "max_p95_ms": (0, math.inf),
}


def validate_range(name: str, value: object, minimum: float = 0.0, maximum: float = 1.0) -> None:
    """Raise `DataError` unless `value` is a finite number from `minimum` to `maximum`."""
    if not (isinstance(value, Real) and minimum <= float(value) <= maximum and value != math.inf):
        upper = "up" if maximum == math.inf else f"to {maximum:g}"
        raise DataError(f"{name} must be a number from {minimum:g} {upper}, got {value!r:.40}")


def parse_limits(option: str, values: Sequence[str] | None) -> dict[str, float] | None:
    """Parse the values of a repeatable `[JUDGE=]X` option. A bare `X` gets the key `"*"`."""
    limits: dict[str, float] = {}
    for value in values or ():
        judge, _, number = value.rpartition("=")
        try:
            limit = float(number)
        except ValueError:
            raise DataError(f"{option} takes X or JUDGE=X, got {value!r:.80}") from None
        validate_range(option, limit)
        limits[judge.strip() or ALL_JUDGES] = limit
    return limits or None


def parse_percentage(option: str, value: str | float | None) -> float | None:
    """Parse `20%` or `0.2` as 0.2. A bare number above 1 is refused, as it could be either."""
    if value is None:
        return None
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if text.endswith("%") and -100 <= number < math.inf:
        return number / 100
    if -1 <= number <= 1:
        return number
    raise DataError(f"{option} takes a percentage such as 20%, got {value!r:.40}")


def resolve_limits(gate: Gate, judges: Mapping[Series, JudgeInfo]) -> dict[Series, float]:
    """Return the limit on each series' mean: a minimum, or a maximum where lower is better.

    Raises:
        DataError: If a limit names an unknown judge, or bounds a judge on its good side.
    """
    minimums, maximums = _to_mapping(gate.fail_under), _to_mapping(gate.fail_over)
    keys = {series.judge for series in judges}
    for option, named in (("--fail-under", minimums), ("--fail-over", maximums)):
        if unknown := named.keys() - keys - {ALL_JUDGES}:
            raise DataError(f"{option} names {min(unknown)!r:.80}, but the run has {sorted(keys)}")
    for series in gate.limits:
        if series not in judges:
            raise DataError(f"a limit is set for {series!r}, but the run has {[*judges]}")
    directions = {judge.lower_is_better for judge in judges.values()}
    if ALL_JUDGES in maximums and True not in directions:
        raise DataError(
            "--fail-over applies where lower is better, and no judge is declared so; "
            "pass --lower-is-better JUDGE, or use --fail-under"
        )
    limits = {}
    for series, judge in judges.items():
        key = series.judge
        own, opposite = (maximums, minimums) if judge.lower_is_better else (minimums, maximums)
        if key in opposite:
            raise DataError(
                f"--fail-under {key}= sets a minimum, but lower is better for it; use --fail-over"
                if judge.lower_is_better
                else f"--fail-over {key}= sets a maximum, but higher is better for it; "
                f"use --fail-under, or pass --lower-is-better {key}"
            )
        limit = own.get(key, gate.limits.get(series, own.get(ALL_JUDGES)))
        if limit is None and judge.lower_is_better and ALL_JUDGES in minimums:
            if False in directions:
                raise DataError(
                    f"--fail-under {minimums[ALL_JUDGES]:g} cannot apply to every judge, since "
                    f"lower is better for {key}; add --fail-over {key}=X, or pass "
                    "--fail-under JUDGE=X for each of the others"
                )
            limit = minimums[ALL_JUDGES]
        if limit is not None:
            limits[series] = limit
    return limits


def validate_gate(
    gate: Gate,
    judges: Mapping[Series, JudgeInfo],
    rows: Sequence[RowKey] = (),
    *,
    sides: Sequence[str] = (),
    legacy_hashes: Mapping[str, Collection[str]] = frozendict(),
    stop_early: bool = False,
    is_subset: bool = False,
    is_live: bool = False,
) -> None:
    """Raise `DataError` if the gate could not be decided for a run. This calls no model.

    Args:
        gate: The limits.
        judges: The judge of each series of the run.
        rows: The run's rows. If given, they and the judges are checked against the baseline.
        sides: The names of the sides that generate responses.
        legacy_hashes: As in `Results`.
        stop_early: Whether the run is to stop once its gates are decided.
        is_subset: Whether the rows are a sample of their data set.
        is_live: Whether variations are compared with a control.
    """
    limits = resolve_limits(gate, judges)
    is_comparison = gate.baseline is not None or len(sides) > 1 or is_live
    for series, judge in judges.items():
        if is_comparison or series in limits or gate.min_kappa is not None:
            validate_direction(series.judge, judge.direction)
    if gate.max_p95_ms is not None and not sides:
        raise DataError("--max-p95-ms needs generated responses; pass --generate or --task")
    has_cost_reference = len(sides) > 1 or (sides and gate.baseline and gate.baseline.sides)
    if gate.max_cost_increase is not None and not has_cost_reference:
        raise DataError(
            "--max-cost-increase needs two generated sides, or one and a generated --baseline"
        )
    if stop_early and gate.min_kappa is not None:
        raise DataError("--stop-early cannot decide --min-kappa, which needs every labelled row")
    if stop_early and not (is_comparison or limits or gate.max_p95_ms is not None):
        raise DataError(
            "--stop-early needs a gate to decide: --baseline, --fail-under, or two sides"
        )
    if gate.baseline is not None and rows:
        validate_baseline(gate.baseline, judges)
        for series, judge in judges.items():
            if old := find_baseline_series(series, judge, legacy_hashes, gate.baseline):
                pair_rows(rows, get_row_entries(gate.baseline.entries[old]), is_subset=is_subset)


def validate_direction(key: str, direction: Direction) -> None:
    """Raise `DataError` if it is in doubt which scores of the judge `key` pass."""
    if direction == "suspect":
        raise DataError(
            f"the direction of {key} is not declared, and its rubric or key suggests that lower is "
            f"better; pass --lower-is-better {key} or --higher-is-better {key}"
        )


def validate_label_count(labelled_row_count: int) -> None:
    """Raise `DataError` if there are too few labelled rows to gate on kappa."""
    if labelled_row_count < MIN_LABELS:
        raise DataError(
            f"too few labels to gate on kappa: {labelled_row_count}, "
            f"and it needs {MIN_LABELS} or more"
        )


def dump_settings(
    gate: Gate,
    *,
    by: str | None = None,
    baseline_path: str | os.PathLike[str] | None = None,
    results_path: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Convert a run's gate and grouping to JSON values, for `Results.gate_settings`.

    The baseline is stored as its path relative to the results file, and a digest of its scores.
    """
    settings = {
        **vars(gate),
        "fail_under": _to_mapping(gate.fail_under),
        "fail_over": _to_mapping(gate.fail_over),
        "limits": [[*series, limit] for series, limit in gate.limits.items()],
        "by": by,
    }
    if gate.baseline is not None:
        directory = Path(results_path).parent if results_path else Path()
        path = Path(baseline_path).resolve() if baseline_path else None
        relative = path and path.relative_to(directory.resolve(), walk_up=True).as_posix()
        settings["baseline"] = {"path": relative, "digest": _compute_digest(gate.baseline)}
    return settings


def load_gate(
    settings: Mapping[str, Any], results: Results, results_path: Path, overrides: Mapping[str, Any]
) -> Gate:
    """Rebuild the gate that `dump_settings` stored, with `overrides` in place of its fields.

    Raises:
        DataError: If the settings are invalid, or the baseline is missing or has changed.
    """
    try:
        fields = {name: settings[name] for name in vars(Gate()) if name in settings}
        fields["limits"] = {Series(*key): limit for *key, limit in fields.get("limits", ())}
        if (stored := fields.get("baseline")) and "baseline" not in overrides:
            fields["baseline"] = _load_baseline(results_path, stored["path"], stored["digest"])
    except DataError:
        raise
    except (TypeError, KeyError, ValueError) as error:
        raise DataError(f"{results_path} has invalid gate settings: {error!r:.200}") from None
    judges = get_judge_info(results)
    directions = {judge.lower_is_better for judge in judges.values()}
    for name, lower_is_better in (("fail_under", directions == {True}), ("fail_over", True)):
        if ALL_JUDGES in _to_mapping(overrides.get(name)):
            # A bare limit replaces every stored limit of its direction, named ones included.
            fields["fail_over" if lower_is_better else "fail_under"] = None
            fields["limits"] = {
                series: limit
                for series, limit in fields["limits"].items()
                if series in judges and judges[series].lower_is_better != lower_is_better
            }
    merged = {
        name: _to_mapping(fields.get(name)) | _to_mapping(overrides.get(name))
        for name in ("fail_under", "fail_over")
    }
    return Gate(**{**fields, **overrides, **merged})


def _load_baseline(results_path: Path, relative_path: str | None, digest: str) -> Results:
    path = relative_path and results_path.parent / relative_path
    if path and path.is_file():
        if _compute_digest(baseline := load_results(path)) == digest:
            return baseline
        state = f"{path}, which has changed since"
    else:
        state = f"{path}, which is missing" if path else "results whose file is not recorded"
    raise DataError(
        f"{results_path} was gated against {state}; "
        "pass --baseline FILE, or --no-gates for the statistics alone"
    )


def _compute_digest(results: Results) -> str:
    digest = sha256()
    for series in sorted(results.entries, key=str):
        scores = [(entry.input_hash, entry.score) for entry in results.entries[series]]
        digest.update(ascii((str(series), scores)).encode())
    return digest.hexdigest()[:24]


def _to_mapping(limits: Limits) -> dict[str, float]:
    if limits is None:
        return {}
    return dict(limits) if isinstance(limits, Mapping) else {ALL_JUDGES: limits}

"""`--export`: writes the rows of a run as a data set."""

from pathlib import Path

from ldai import batch
from ldai.batch._results import RecordEntry
from ldai.batch._statistics.baseline import get_judge_info
from ldai.batch._statistics.gate_settings import validate_direction
from ldai.cli._outputs import validate_output_path
from ldai.errors import DataError


def validate_export_path(path: Path) -> None:
    """Raise `DataError` unless a data set can be written to `path`."""
    if path.is_dir() or path.suffix.lower() not in (".jsonl", ".csv"):
        raise DataError(f"--export must name a .jsonl or .csv file, got {path}")
    validate_output_path("--export", path)


def export_rows(results: batch.Results, path: Path, *, failed: bool) -> str:
    """Write one response for each row, and return a line that says so.

    Of a row's trials and candidates, the first failure is written: a response that misses a
    threshold or could not be generated. The baseline candidate of a comparison is left out.

    Args:
        results: The results of a run.
        path: The data set to write.
        failed: Write only the rows that have a failure. A judge's error is not one.
    """
    for series, judge in get_judge_info(results).items() if failed else ():
        validate_direction(series.judge, judge.direction)
    baseline_side = results.sides[0] if len(results.sides) > 1 else None
    entries = [
        entry
        for series in results.run_series
        if baseline_side is None or series.variant != baseline_side
        for entry in results.entries.get(series, ())
        if not failed or _is_failure(entry)
    ]
    selected: dict[int, RecordEntry] = {}
    for entry in sorted(entries, key=lambda entry: not _is_failure(entry)):
        selected.setdefault(entry.row, entry)
    records = results.read(entry for _, entry in sorted(selected.items()))
    path.parent.mkdir(parents=True, exist_ok=True)
    batch.write_rows(path, map(_build_row, records))
    return f"Wrote {len(selected):,} {'failed ' * failed}row{'s' * (len(selected) != 1)} to {path}."


def _is_failure(entry: RecordEntry) -> bool:
    return entry.passed is False or (entry.generation is not None and entry.generation.failed)


def _build_row(record: batch.Record) -> batch.Row:
    if record.is_partial:
        raise DataError("results of format version 1 hold only excerpts; rerun them to export")
    return batch.Row.from_sample(
        record.sample,
        id=record.id or str(record.row),
        variables=record.columns,
        annotations=record.annotations,
    )

"""Reads a results file as a data set, so that its responses can be judged again."""

import gzip
import re
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ldai._messages.sample import Sample
from ldai.batch._data.records import Records, RecordSource, is_gzip
from ldai.batch._records import Record
from ldai.batch._results import RecordEntry, Results, load_results
from ldai.errors import DataError
lazy from ldai.batch._data.export_format import (
    FORMAT_COLUMN,
    FORMAT_VERSION,
    LABELS_COLUMN,
    build_variable_columns,
)

_FIRST_LINE = re.compile(
    rb'\{"version": ?\d+, ?"(?:unfinished":|run":|row": ?\d+, ?"id":.*"judge":)'
)


def is_results_file(path: Path) -> bool:
    """Return whether a run wrote this file."""
    try:
        with (gzip.open if is_gzip(path) else open)(path, "rb") as file:
            return _FIRST_LINE.match(file.read(2**16).lstrip(b"\xef\xbb\xbf \r\n")) is not None
    except OSError, EOFError, zlib.error:  # `open_records` reports the cause.
        return False


def open_results(path: Path, side: str | None) -> RecordSource:
    """Return one record for each response. `side` selects among several sets of responses."""
    if is_gzip(path):
        raise DataError(f"{path} is a results file; decompress it first")
    results = load_results(path)
    if results.stopped:
        raise DataError(f"{path} lacks rows, because its run did not finish. {results.stopped}")
    entries = _select_entries(results, side, path)

    def read_records() -> Records:
        for record in results.read(entries):
            yield f"row {record.row}", to_data_record(record)

    return read_records


def to_data_record(record: Record) -> dict[str, Any]:
    """Convert a result to the data set record that it was judged from."""
    sample = record.sample
    is_text = not sample.is_conversation and sample.messages == (
        Sample(record.input, record.output, tool_calls=record.tool_calls).messages
    )
    return {
        "id": record.id,
        "input": record.input if is_text else sample,
        "output": None if record.generation and record.generation.failed else record.output,
        "expected": sample.expected,
        "documents": sample.documents if sample.has_documents else None,
        "tool_calls": record.tool_calls,
        "expected_tools": sample.expected_tools,
        "label": [label.value for label in record.annotations if label.judge is None],
        **build_variable_columns(record.columns),
        LABELS_COLUMN: list(map(asdict, record.annotations)),
        FORMAT_COLUMN: FORMAT_VERSION,
    }


def _select_entries(results: Results, side: str | None, path: Path) -> list[RecordEntry]:
    """Return the entries of one series, since every judge and repeat has the same rows."""
    complete = {
        series: [entry for entry in entries if not entry.repeat]
        for series, entries in results.entries.items()
        if not next(results.read(entries)).is_partial
    }
    if not complete:
        raise DataError(
            f"{path} is a results file of format version 1, which holds only excerpts of the "
            "texts and no expected answers. Pass the data set that it was made from"
        )
    selected = [entries for series, entries in complete.items() if side is None or side in series]
    if len({tuple(entry.row_hash for entry in entries) for entries in selected}) != 1:
        names = list(dict.fromkeys(series.variant or series.judge for series in complete))
        raise DataError(f"{path} holds the responses of {names!r:.300}; name one with --rows")
    return selected[0]

"""Writes a data set that `DataFile` reads back to the same rows."""

import csv
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

from ldai._messages.sample import Sample
from ldai._storage import dump_sample, encode_media
from ldai._values import drop_none
from ldai.batch._data.cells import to_json_value
from ldai.batch._data.export_format import (
    CONVERSATION_COLUMN,
    FORMAT_COLUMN,
    FORMAT_VERSION,
    LABELS_COLUMN,
    MEDIA_COLUMN,
    build_variable_columns,
    encode_csv_row,
    encode_json_line,
)
from ldai.batch._data.files import read_frame
from ldai.batch._data.labels import build_labels
from ldai.batch._data.rows import Row, as_rows
from ldai.errors import DataError


def write_rows(path: str | PathLike[str], rows: Iterable[Any]) -> int:
    """Save rows as JSON Lines or CSV, with their messages, media and labels.

    The file is replaced atomically. In CSV, a cell that begins like a formula gets a leading
    apostrophe, which `DataFile` removes again.

    Args:
        path: The file to write. Its suffix is `.jsonl` or `.csv`.
        rows: `Row`s, dicts, a `DataFile` or a data frame.

    Returns:
        The number of rows that were written.

    Raises:
        DataError: If `path` has another suffix, or a row is invalid.

    Example:
        write_rows("worst.csv", [{"input": "2 + 2?", "output": "=4", "topic": "sums"}])
    """
    path = Path(path)
    write = {".jsonl": _write_json_lines, ".csv": _write_csv}.get(path.suffix.lower())
    if write is None:
        raise DataError(f"{path} must end in .jsonl or .csv")
    with TemporaryDirectory(dir=path.parent, prefix=".ldai-") as directory:
        temporary_path = Path(directory, path.name)
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            row_count = write(file, map(dump_row, _read_rows(rows)))
        temporary_path.replace(path)
    return row_count


def _read_rows(items: Iterable[Any]) -> Iterator[Row]:
    """Convert `items` to rows. A `Row` is not validated, since it may have no output yet."""
    for item in read_frame(items) or items:
        yield from [item] if isinstance(item, Row) else as_rows([item])


def dump_row(row: Row) -> dict[str, Any]:
    """Return a row in the export format, without the column of the format version."""
    fields = drop_none(id=row.id, input=row.input, output=row.output)
    tool_calls = row.tool_calls
    if (parsed := row.parsed) and not isinstance(row.history, str):
        if row.output not in (None, parsed.output):
            parsed = Sample(row.history, row.output)
        media: dict[str, bytes] = {}
        stored = dump_sample(parsed, media)
        fields.update({name: stored[name] for name in ("input", "output") if name in fields})
        metadata = {MEDIA_COLUMN: encode_media(media), CONVERSATION_COLUMN: parsed.is_conversation}
        fields.update({name: value for name, value in metadata.items() if value})
        tool_calls = () if tool_calls == parsed.tool_calls else tool_calls
    is_anonymous = not row.annotations or row.annotations == build_labels(row.labels, "label")
    optional_fields = {
        "expected": row.expected,
        "documents": row.documents if row.documents or row.has_documents else None,
        "label": row.labels if len(row.labels) > 1 else row.label,
        "tool_calls": tool_calls or None,
        "expected_tools": row.expected_tools,
        LABELS_COLUMN: None if is_anonymous else list(map(asdict, row.annotations)),
    }
    fields.update(to_json_value(drop_none(**optional_fields)))
    return {**fields, **build_variable_columns(to_json_value(row.variables))}


def _write_json_lines(file: IO[str], rows: Iterator[dict[str, Any]]) -> int:
    row_count = 0
    for fields in rows:
        file.write(encode_json_line({**fields, FORMAT_COLUMN: FORMAT_VERSION}) + "\n")
        row_count += 1
    return row_count


def _write_csv(file: IO[str], rows: Iterator[dict[str, Any]]) -> int:
    # The header is known only after the last row, so the rows are buffered on disk.
    header: dict[str, None] = {}
    row_count = 0
    with TemporaryFile("w+", encoding="ascii") as buffer:
        for cells in map(encode_csv_row, rows):
            header.update(dict.fromkeys(cells))
            buffer.write(json.dumps(cells) + "\n")
            row_count += 1
        header.pop(FORMAT_COLUMN, None)
        buffer.seek(0)
        file.write("\ufeff")  # Excel detects UTF-8 only by the byte order mark.
        # Quoted, so that a spreadsheet that splits at semicolons cannot find a formula in a cell.
        names = [*(header or ("input", "output")), FORMAT_COLUMN]
        writer = csv.DictWriter(file, names, quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(map(json.loads, buffer))
    return row_count

"""Detects a file's format from its content, and reads Parquet files and data frames."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

lazy from pyarrow import ArrowException
lazy from pyarrow.parquet import ParquetFile

from ldai.batch._data.cells import mark_duplicate_columns
from ldai.batch._data.json_files import open_json, read_json_lines
from ldai.batch._data.records import (
    HeaderMatcher,
    Records,
    RecordSource,
    TableRecord,
    is_gzip,
    read_chunks,
    read_magic_bytes,
    validate_gzip,
    validate_uncompressed_size,
)
from ldai.errors import DataError, build_missing_extra_error
lazy from ldai.batch._data.tables import open_delimited_file, open_workbook

_WORKBOOK_MAGIC_BYTES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PARQUET_MAGIC_BYTES = b"PAR1\x15"
# Small, because a string that Parquet stores once is copied for each row of a batch.
_PARQUET_BATCH_SIZE = 64


def open_records(
    path: Path, matcher: HeaderMatcher, *, rows: str | None = None, sheet: str | None = None
) -> RecordSource:
    """Detect the file's format once, and return a function that streams its records."""
    if not path.is_file():
        raise DataError(f"{path} is not a file")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    magic_bytes = read_magic_bytes(path)
    is_workbook = magic_bytes.startswith(_WORKBOOK_MAGIC_BYTES)
    is_parquet = magic_bytes.startswith(b"PAR1" if suffix == ".parquet" else _PARQUET_MAGIC_BYTES)
    prefix = "" if is_workbook or is_parquet else _read_prefix(path)
    if sheet is not None and not is_workbook:
        raise DataError(f"{path} is not a workbook, so it has no sheet {sheet!r}")
    if prefix and suffix not in (".csv", ".tsv") and (prefix[0] in "{[" or "json" in suffix):
        is_json_lines = suffix in (".jsonl", ".ndjson") and not prefix.startswith(("[", "{\n"))
        if is_json_lines and rows is None:
            return lambda: read_json_lines(path)
        return open_json(path, matcher, rows)
    if rows is not None:
        raise DataError(f"{path} is not JSON, so it has no list {rows!r}")
    if is_parquet:
        return lambda: _read_parquet(path)
    if is_workbook:
        return open_workbook(path, matcher, sheet)
    return open_delimited_file(path, matcher)


def is_compressed(path: Path) -> bool:
    """Return whether the file's content may be much larger than the file."""
    return is_gzip(path) or read_magic_bytes(path).startswith((*_WORKBOOK_MAGIC_BYTES, b"PAR1"))


def _read_prefix(path: Path) -> str:
    """Return a chunk of a text file that starts at its first character other than whitespace."""
    if is_gzip(path):
        validate_gzip(path)
    for chunk in filter(str.strip, read_chunks(path)):
        return chunk.lstrip()
    raise DataError(f"{path} is empty")


def _read_parquet(path: Path) -> Records:
    try:
        read_errors = (ArrowException, OSError, KeyError, UnicodeError)
    except ModuleNotFoundError as error:
        raise build_missing_extra_error("parquet", "reading Parquet") from error
    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for index in range(file.num_row_groups):
                validate_uncompressed_size(path, file.metadata.row_group(index).total_byte_size)
            batches = file.iter_batches(_PARQUET_BATCH_SIZE, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(rows, 1):
                yield f"row {number}", TableRecord(row)
    except read_errors as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from None


def read_frame(frame: Any) -> Iterator[TableRecord] | None:
    """Return the records of a pandas or polars frame, or `None` if `frame` is neither.

    Frames are duck-typed, so that neither package is imported.
    """
    if hasattr(frame, "collect_schema") and hasattr(frame, "collect"):  # A polars LazyFrame.
        frame = frame.collect()
    if hasattr(frame, "iter_rows"):
        return _build_records(frame.columns, frame.iter_rows())
    if hasattr(frame, "itertuples"):
        # A named index level counts as a column. Most often it is the id.
        if levels := [name for name in frame.index.names if name and name not in frame.columns]:
            frame = frame.reset_index(levels)
        columns = [_restore_integers(column) for _, column in frame.items()]
        return _build_records(frame.columns, zip(*columns, strict=True))
    return None


def _restore_integers(column: Any) -> Any:
    """Undo pandas' cast to float of integers with a missing value: "4.0" does not equal "4"."""
    was_cast = column.dtype.kind == "f" and column.hasnans and (column.dropna() % 1 == 0).all()
    return column.convert_dtypes() if was_cast else column


def _build_records(
    columns: Iterable[Any], rows: Iterable[tuple[Any, ...]]
) -> Iterator[TableRecord]:
    names = list(map(str, columns))
    duplicates = mark_duplicate_columns(names)
    return (TableRecord(zip(names, row, strict=True), **duplicates) for row in rows)

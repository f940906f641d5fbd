"""Reads rows under a header: CSV, TSV, and the sheets of Excel and OpenDocument workbooks."""

import importlib.util
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
lazy import zipfile

lazy import python_calamine

from ldai.batch._data.cells import mark_duplicate_columns
from ldai.batch._data.columns import normalize_column_name
from ldai.batch._data.records import (
    MAX_LINE_LENGTH,
    HeaderMatcher,
    Records,
    RecordSource,
    TableRecord,
    read_lines,
    validate_uncompressed_size,
)
from ldai.errors import DataError, build_missing_extra_error

MAX_LINES_ABOVE_HEADER = 50
MAX_HEADER_LENGTH = 100_000

_DELIMITERS = ",;\t|"


def _load_csv_parser() -> Any:
    """Return a private instance of the standard library's CSV parser, without its 128 KiB limit.

    The field size limit is module state, so setting it on `csv` would change it for the
    application too.
    """
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_LINE_LENGTH)
    return module


_csv = _load_csv_parser()


class _Header:
    """Converts each row under a header to a record."""

    def __init__(self, cells: Sequence[str], matcher: HeaderMatcher) -> None:
        self._cells = cells
        self.names = names = [cell.strip() for cell in cells]
        required = matcher.get_required_columns(list(dict.fromkeys(names)))
        self._min_width = 1 + max(map(names.index, required), default=0)
        self._duplicates = mark_duplicate_columns(names)

    def build_record(self, cells: Sequence[str]) -> TableRecord | None:
        """Return the record, or `None` for a blank row or a repeated header."""
        if cells == self._cells or not any(map(str.strip, cells)):
            return None
        width = len(self.names)
        if len(cells) < self._min_width or any(map(str.strip, cells[width:])):
            raise _csv.Error(f"{len(cells)} cells, but the header has {width}")
        record = TableRecord(zip(self.names, cells, strict=False))
        record.update(self._duplicates)
        return record


def _build_header_error(
    path: Path, rows: Iterable[Sequence[str]], matcher: HeaderMatcher
) -> DataError:
    nonblank = [names for cells in rows if (names := [cell for cell in cells if cell.strip()])]
    header = next((names for names in nonblank if len(names) > 1), nonblank[0] if nonblank else [])
    return DataError(
        f"{path} has no header with {matcher.description}. It seems to have {header!r:.300}; "
        f"{matcher.hint}"
    )


class _DelimitedFile(NamedTuple):
    path: Path
    header_line_number: int
    matcher: HeaderMatcher
    dialect: dict[str, Any]

    def read_records(self) -> Records:
        lines = islice(read_lines(self.path), self.header_line_number - 1, None)
        reader = _csv.reader(lines, strict=True, **self.dialect)
        line_number = self.header_line_number
        try:
            header = _Header(next(reader), self.matcher)
            line_number = self.header_line_number + reader.line_num
            for cells in reader:
                if record := header.build_record(cells):
                    yield f"line {line_number}", record
                line_number = self.header_line_number + reader.line_num
        except _csv.Error as error:
            raise DataError(f"{self.path}, line {line_number}: {error}; check its quotes") from None


def open_delimited_file(path: Path, matcher: HeaderMatcher) -> RecordSource:
    """Detect the header line and the delimiter of a CSV or TSV file."""
    first_lines = islice(read_lines(path), MAX_LINES_ABOVE_HEADER + 1)
    candidates = [
        (cells, number, line, delimiter)
        for number, line in enumerate((line[:MAX_HEADER_LENGTH] for line in first_lines), 1)
        for delimiter in _DELIMITERS
        for cells in _csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    cells, line_number, line, delimiter = max(candidates, key=lambda each: matcher.rank(each[0]))
    if not matcher.rank(cells):
        raise _build_header_error(path, (each[0] for each in candidates), matcher)
    if len(cells) == 1 and path.name.lower().endswith((".tsv", ".tsv.gz")):
        delimiter = "\t"
    # A space after a delimiter is content, unless every delimiter of the header has one.
    is_padded = 0 < line.count(f"{delimiter} ") == line.count(delimiter)
    dialect = {"delimiter": delimiter, "skipinitialspace": is_padded}
    file = _DelimitedFile(path, line_number, matcher, dialect)
    return (_detect_quoting(file) if delimiter == "\t" else file).read_records


def _detect_quoting(quoted: _DelimitedFile) -> _DelimitedFile:
    """Choose the quoting of a TSV file: spreadsheets quote cells, and other tools do not."""
    unquoted = quoted._replace(dialect={**quoted.dialect, "quoting": _csv.QUOTE_NONE})
    quoted_widths, unquoted_widths = _count_row_widths(quoted), _count_row_widths(unquoted)
    if not quoted_widths:
        return unquoted if unquoted_widths else quoted
    # Without quoting, a quoted cell's line breaks nearly always leave rows of the wrong width.
    quoted_count, unquoted_count = quoted_widths.total(), unquoted_widths.total()
    if unquoted_widths.keys() == quoted_widths.keys() and unquoted_count != quoted_count:
        raise DataError(
            f"{quoted.path} is ambiguous: it has {quoted_count} rows if quotes enclose cells, "
            f"and {unquoted_count} if they are literal text. Save it as CSV or JSON Lines"
        )
    return quoted


def _count_row_widths(file: _DelimitedFile) -> Counter[int]:
    """Count the rows of each width. The result is empty if the file is invalid in this dialect."""
    try:
        return Counter(len(record) for _, record in file.read_records())
    except ValueError:
        return Counter()


type _Grid = list[list[Any]]


def open_workbook(path: Path, matcher: HeaderMatcher, sheet: str | None) -> RecordSource:
    """Open the sheet named `sheet`, or else the only one that has a matching header."""
    grids = _load_sheets(path, sheet)
    first_rows = {
        name: [list(map(_format_sheet_cell, row)) for row in grid[: MAX_LINES_ABOVE_HEADER + 1]]
        for name, grid in grids.items()
    }
    names = [name for name, rows in first_rows.items() if any(map(matcher.rank, rows))]
    if len(names) > 1:
        raise DataError(f"{path} has several sheets of rows, {names!r:.300}; name one with --sheet")
    if not names:
        all_rows = (row for rows in first_rows.values() for row in rows)
        raise _build_header_error(path, all_rows, matcher)
    [name] = names
    cells = max(first_rows[name], key=matcher.rank)
    start = first_rows[name].index(cells) + 1
    return partial(_read_sheet, name, grids[name], _Header(cells, matcher), start)


def _read_sheet(name: str, grid: _Grid, header: _Header, start: int) -> Records:
    for number, row in enumerate(grid[start:], start + 1):
        # One stray cell at the bottom of a sheet adds up to a million blank rows.
        if row.count("") < len(row) and (
            record := header.build_record(list(map(_format_sheet_cell, row)))
        ):
            # An error such as #N/A is a missing value, and not an empty response to judge.
            for column, cell in zip(header.names, row, strict=True):
                if isinstance(cell, python_calamine.CellError):
                    record[column] = None
            yield f"sheet {name!r}, row {number}", record


def _load_sheets(path: Path, sheet: str | None) -> dict[str, _Grid]:
    try:
        workbook_type = python_calamine.CalamineWorkbook
    except ModuleNotFoundError as error:
        raise build_missing_extra_error("cli", "reading a workbook") from error
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                validate_uncompressed_size(path, sum(info.file_size for info in archive.infolist()))
        with path.open("rb") as file, workbook_type.from_filelike(file) as workbook:
            all_names = workbook.sheet_names
            key = sheet and normalize_column_name(sheet)
            names = [name for name in all_names if key in (None, normalize_column_name(name))]
            if not names:
                raise DataError(f"{path} has no sheet {sheet!r}; its sheets are {all_names!r:.300}")
            return {n: _load_grid(workbook, n) for n in ([sheet] if sheet in names else names)}
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} cannot be read as a workbook ({error}). "
            "Save its rows as CSV, or extract it if it is an archive"
        ) from None


def _load_grid(workbook: python_calamine.CalamineWorkbook, name: str) -> _Grid:
    """Return a sheet's cells. A cell that is merged over several rows is copied to each."""
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
    except python_calamine.MergedCellsNotSupported:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    grid: _Grid = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            if column < len(row) and any(cell != "" for cell in row):
                row[column] = grid[top][column]
    return grid


def _format_sheet_cell(cell: Any) -> str:
    """Format a cell as a spreadsheet does when it saves CSV, with at most 15 digits."""
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n")
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e21 else f"{cell:.15g}"
    return str(cell)

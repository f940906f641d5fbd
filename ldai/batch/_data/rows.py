"""Reads a data set from a file (`DataFile`) or from Python objects (`as_rows`)."""

from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from ldai._values import to_list
from ldai.batch._data.cells import is_blank
from ldai.batch._data.columns import Columns, find_aliases, locate_column, map_columns, rank_header
from ldai.batch._data.files import is_compressed, open_records, read_frame
from ldai.batch._data.labels import (
    LabelFile,
    compute_response_hash,
    parse_label_column,
    read_label_columns,
)
from ldai.batch._data.reader import RowReader
from ldai.batch._data.records import HeaderMatcher
from ldai.batch._data.results_files import is_results_file, open_results
from ldai.batch._data.row import Row
from ldai.errors import DataError
lazy from ldai.batch._reports.formatting import format_count

__all__ = ["Columns", "DataFile", "Row", "as_rows"]

type FilePath = str | PathLike[str]

_MAX_CACHED_BYTES = 4_000_000
_RESPONSE_FIELDS = ("output", "tool_calls", "label")


class DataFile:
    """A data set in a JSON Lines, JSON, CSV, TSV, Excel or Parquet file. Iterate it for each `Row`.

    The constructor validates every row, so that an error is raised before any paid call. Each
    iteration streams a large file again.

    Args:
        path: The file. A text format may be gzip-compressed.
        columns: The column names, where they cannot be detected.
        rows: In a JSON object with several lists, the dotted name of the list of rows.
        sheet: In a workbook with several sheets of rows, the sheet to read.
        skip_empty: Skip the rows that have no response.
        labels: One or more label files to join to the rows by id.
        outputs: If `False`, no response is read, because new ones will be generated.

    Raises:
        DataError: If the file or a row is invalid. The message has the line and the cause.

    Example:
        data = DataFile("replies.xlsx", Columns(output="reply"), labels="labels.csv")
        print(*data.describe(), sep="\\n")
    """

    def __init__(
        self,
        path: FilePath,
        columns: Columns | None = None,
        *,
        rows: str | None = None,
        sheet: str | None = None,
        skip_empty: bool = False,
        labels: FilePath | Iterable[FilePath] | None = None,
        outputs: bool = True,
    ) -> None:
        self.path = Path(path)
        self._reopen = partial(
            DataFile, path, columns, rows=rows, sheet=sheet, skip_empty=skip_empty
        )
        self._outputs, self._skip_empty = outputs, skip_empty
        self._label_files, self._columns = _open_label_files(labels, columns or Columns())
        if sheet is None and self.path.is_file() and is_results_file(self.path):
            self._read_records = open_results(self.path, rows)
        else:
            matcher = _build_header_matcher(self._columns, outputs)
            self._read_records = open_records(self.path, matcher, rows=rows, sheet=sheet)
        self._first_pass = reader = self._create_reader()
        self._file_state = self._get_file_state()
        # A run iterates its rows several times, so a small file is parsed only once.
        is_small = self._file_state[0] <= _MAX_CACHED_BYTES and not is_compressed(self.path)
        is_cached = is_small and not self._columns.image
        label_keys, cached_fields = [], []
        for fields in reader.read_records(self._read_records(), self.path):
            if is_cached:
                cached_fields.append(fields)
            id = fields.get("id")
            if self._label_files and any(
                file.has_id(id or reader.row_count) for file in self._label_files
            ):
                response_hash = compute_response_hash(fields["output"] or "")
                label_keys.append((reader.row_count, id, response_hash))
        reader.validate_data_set(self.path)
        if not reader.row_count:
            raise DataError(f"{self.path} has no rows")
        self._file_labels = [file.match(label_keys) for file in self._label_files]
        # For each file, the annotators of its unbound labels, which index `Row.labels`.
        self._annotators = [
            dict.fromkeys(
                x.annotator.casefold() for labels in rows.values() for x in labels if not x.judge
            )
            for rows in self._file_labels
        ]
        self._cached_rows = [self._build_row(f, n) for n, f in enumerate(cached_fields, 1)]

    @property
    def mapping(self) -> dict[str, str]:
        """The column of each field, as in `{"input": "user_input", ...}`."""
        return self._first_pass.mapping

    @property
    def skipped(self) -> int:
        """The number of rows that `skip_empty` skipped."""
        return self._first_pass.skipped_count

    def __len__(self) -> int:
        return self._first_pass.row_count

    def __iter__(self) -> Iterator[Row]:
        if self._cached_rows and self._get_file_state() == self._file_state:
            yield from self._cached_rows
            return
        reader = self._create_reader()
        for fields in reader.read_records(self._read_records(), self.path):
            if reader.row_count > len(self):
                break
            yield self._build_row(fields, reader.row_count)
        if reader.row_count != len(self):
            raise DataError(f"{self.path} changed while it was read: it had {len(self):,} rows")

    def without_outputs(self) -> DataFile:
        """Return the same data set as it is read to generate new responses."""
        return self._reopen(outputs=False) if self._outputs else self

    def describe(self) -> list[str]:
        """Return a few lines that say how the file was read, and what was skipped."""
        reader, mapping = self._first_pass, self.mapping
        if not self._outputs:
            mapping = {key: name for key, name in mapping.items() if key not in _RESPONSE_FIELDS}
        elif reader.last_turn_count == len(self):
            mapping["output"] = "the last assistant turn"
        sources = ", ".join(
            key if key == name else f"{key} from {name}" for key, name in mapping.items()
        )
        lines = [f"Read {format_count(len(self), 'row')} of {self.path.name}: {sources}."]
        if names := [name for name in reader.variable_names if name not in mapping.values()]:
            lines[0] += f" Other columns: {', '.join(names):.200}."
        notes = {
            "The last assistant turn is judged in {}.": reader.last_turn_count % len(self),
            "Skipped {} with no response.": reader.skipped_count,
            "The input is empty in {}.": reader.empty_input_count,
            "The response is empty in {}, and is judged as it is. --skip-empty skips such rows.": (
                reader.empty_output_count
            ),
        }
        lines += [note.format(format_count(count, "row")) for note, count in notes.items() if count]
        return lines + self._describe_unused_columns() + self._describe_labels()

    def _describe_unused_columns(self) -> list[str]:
        names = self._first_pass.variable_names
        candidates = {
            "expected": [*find_aliases("expected", names), *names.keys() & {"answer"}],
            "documents": [*names.keys() & {"context"}],
            "image": [*names.keys() & {"image", "images", "image_url", "image_path"}],
        }
        return [
            f"A judge sees {name!r} only if its rubric has {{{{{name}}}}}, "
            f"or with --{key}-column {name}."
            for key, columns in candidates.items()
            if key not in self.mapping and getattr(self._columns, key) is None
            for name in columns
        ]

    def _describe_labels(self) -> list[str]:
        has_labels = self._label_files or self._columns.label
        if not self._outputs:
            return ["The labels are not used: they are about other responses."] * bool(has_labels)
        if "label" in self._first_pass.variable_names and not has_labels:
            return ["The column 'label' is read as human labels only with --label label."]
        return [line for file in self._label_files for line in file.describe()]

    def _create_reader(self) -> RowReader:
        return RowReader(
            self._columns,
            outputs=self._outputs,
            skip_empty=self._skip_empty,
            detects_labels=False,
            directory=self.path.parent,
        )

    def _get_file_state(self) -> tuple[int, int]:
        stat = self.path.stat()
        return stat.st_size, stat.st_mtime_ns

    def _build_row(self, fields: dict[str, Any], row_number: int) -> Row:
        if not (self._outputs and (self._first_pass.annotator_count or self._label_files)):
            return Row(**fields)
        values, annotations = fields.pop("labels", ()), fields.pop("annotations", ())
        values += (None,) * (self._first_pass.annotator_count - len(values))
        for rows, annotators in zip(self._file_labels, self._annotators, strict=True):
            labels = rows.get(row_number, ())
            by_annotator = {x.annotator.casefold(): x.value for x in labels if not x.judge}
            values += tuple(map(by_annotator.get, annotators))
            annotations += labels
        return Row(**fields, labels=values, annotations=annotations)


def _build_header_matcher(columns: Columns, outputs: bool) -> HeaderMatcher:
    def get_required_columns(names: Sequence[str]) -> list[str]:
        try:
            paths = map_columns(names, columns, outputs=outputs)
        except ValueError:  # The reader reports this error with the first row's location.
            return []
        return [paths[key].column for key in ("input", "output") if key in paths]

    return HeaderMatcher(
        partial(rank_header, settings=columns),
        get_required_columns,
        f"the column {columns.input or 'input'!r}",
        "name the columns with --input-column and --output-column",
    )


def _open_label_files(
    paths: FilePath | Iterable[FilePath] | None, columns: Columns
) -> tuple[list[LabelFile], Columns]:
    """Open each file with the label columns that it has. The data set must have the others."""
    options = to_list(columns.label or ())
    files, options_in_files = [], set[str]()
    for path in [paths] if isinstance(paths, (str, PathLike)) else paths or ():
        header = read_label_columns(path, columns.id) if options else []
        file_options = [
            option
            for option in options
            if any(locate_column(parse_label_column(option)[1], [name]) for name in header)
        ]
        options_in_files.update(file_options)
        # A scale that was given for another file's column does not apply to this file.
        is_configured = file_options or not options
        positive, scale = (columns.positive, columns.label_scale) if is_configured else ((), None)
        files.append(LabelFile(path, file_options, positive, scale, id_column=columns.id))
    if not files:
        return [], columns
    return files, replace(columns, label=[o for o in options if o not in options_in_files])


class FrameRows(list[Row]):
    """The rows of a pandas frame. `frame_index` is the frame's index without the skipped rows."""

    frame_index: Any


def as_rows(
    rows: Iterable[Any],
    columns: Columns | None = None,
    *,
    outputs: bool = True,
    skip_empty: bool = False,
) -> Iterable[Row]:
    """Read dicts, `Row`s, or a pandas or polars frame, as `DataFile` reads a file.

    Args:
        rows: The data. A column named `label` is read without being named. Image paths are
            relative to the working directory, and confined to it.
        columns: The column names, where they cannot be detected.
        outputs: If `False`, no response is read, because new ones will be generated.
        skip_empty: Skip the rows that have no response.

    Returns:
        A validated list for a sequence or a frame, and otherwise a lazy iterator.

    Raises:
        DataError: If a row is invalid. The message has its number and the cause.

    Example:
        rows = as_rows(frame, Columns(input="prompt", output="reply"))
    """
    if isinstance(rows, (str, PathLike)):
        raise DataError(f"rows cannot be a path; pass batch.DataFile({str(rows)!r:.200})")
    if isinstance(rows, DataFile):
        if columns or skip_empty:
            raise DataError("rows is a DataFile; pass columns and skip_empty to its constructor")
        return rows if outputs else rows.without_outputs()
    records = read_frame(rows)
    indexed = _read_items(records or rows, columns or Columns(), outputs, skip_empty)
    if not (records or isinstance(rows, Sequence)):
        return (row for _, row in indexed)
    by_index = dict(indexed)
    frame_index = getattr(rows, "index" if hasattr(rows, "itertuples") else "frame_index", None)
    if frame_index is None:
        return list(by_index.values())
    frame_rows = FrameRows(by_index.values())
    frame_rows.frame_index = frame_index[list(by_index)]
    return frame_rows


def _read_items(
    items: Iterable[Any], columns: Columns, outputs: bool, skip_empty: bool
) -> Iterator[tuple[int, Row]]:
    """Yield each row that is not skipped, with its index in `items`."""
    options = {"outputs": outputs, "skip_empty": skip_empty, "detects_labels": True}
    dict_reader = RowReader(columns, directory=Path(), **options)
    row_reader = RowReader(Columns(), directory=Path(), parses_text=False, **options)
    for index, item in enumerate(items):
        if outputs and _is_text_pair(item):
            yield index, item
            continue
        if not isinstance(item, Row):
            fields = dict_reader.read_record(item, f"row {index + 1}")
        elif fields := row_reader.read_record(_to_record(item), f"row {index + 1}"):
            names = ["names", "document_is_text", "has_documents", "cluster"]
            if outputs:
                names.append("annotations")
            if fields["input"] == item.input and item.messages is not None:
                names += ["messages", "input_cell"]
            fields.update({name: getattr(item, name) for name in names})
        if fields:
            yield index, Row(**fields)
    if dict_reader.row_count > dict_reader.empty_output_count or dict_reader.skipped_count:
        dict_reader.validate_data_set("the data")


def _is_text_pair(item: object) -> bool:
    """Return whether `item` is a row that has only two nonblank strings, and needs no parsing."""
    return (
        type(item) is Row
        and type(item.input) is type(item.output) is str
        and not (is_blank(item.input) or is_blank(item.output) or item.parsed)
        and item == Row(item.input, item.output)
    )


def _to_record(row: Row) -> dict[str, Any]:
    """Convert a row to a dict, since a user-built `Row` may hold anything that a dict may."""
    names = ("input", "output", "id", "expected", "documents", "tool_calls", "expected_tools")
    record = {name: getattr(row, name) for name in names}
    if row.parsed and not isinstance(row.history, str):
        is_current = row.output in (None, row.parsed.output)
        record["input"] = row.parsed if is_current else row.history
    return {**record, "label": row.labels, "variables": dict(row.variables)}

"""Converts the records of one data set to the fields of rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ldai._messages.sample import Sample
from ldai._messages.types import MediaPart, Message
from ldai._values import to_list
from ldai.batch._data.cells import (
    DUPLICATE_COLUMN,
    MISSING_WORDS,
    format_cell,
    is_blank,
    parse_cell,
    to_json_value,
)
from ldai.batch._data.columns import (
    FIELD_ALIASES,
    INDEX_COLUMN_PATTERN,
    ColumnPath,
    Columns,
    is_export,
    is_trace_column,
    list_dotted_names,
    locate_column,
    map_columns,
    normalize_column_name,
    remove_nested_key,
)
from ldai.batch._data.labels import Label, LabelReader, build_labels, parse_label_column
from ldai.batch._data.records import Records, TableRecord
from ldai.batch._data.sample_cells import (
    InputCell,
    format_content,
    load_images,
    parse_documents,
    parse_expected,
    parse_expected_tools,
    parse_input,
    parse_output,
    parse_tool_calls,
)
from ldai.errors import DataError, MisuseError
lazy from ldai.batch._data.export_format import decode_export_record

_MAX_VARIABLE_NAMES = 100
_MESSAGE_FIELDS = frozenset({"input", "output"})
_OPTIONAL_FIELDS = ("id", "expected", "documents", "expected_tools", "cluster")


class _LabelColumn(NamedTuple):
    judge: str | None
    name: str
    path: ColumnPath | None


class _Layout(NamedTuple):
    """The column mapping of all records that have the same columns.

    Attributes:
        paths: The column of each field, such as "input".
        names: The same as strings, without the fields that are selected inside a cell.
    """

    paths: dict[str, ColumnPath]
    names: dict[str, str]
    labels: list[_LabelColumn]
    images: dict[str, ColumnPath]
    cluster: ColumnPath | None
    variables: list[Any]
    is_trace: bool


class RowReader:
    """Reads one data set from its first record, and counts what it reads.

    Args:
        settings: The column names that the user gave.
        outputs: Whether responses are read. If `False`, they will be generated.
        skip_empty: Whether rows without a response are skipped.
        detects_labels: Whether a column named `label` is read without being named.
        parses_text: Whether a string that serializes a conversation or a response is decoded.
        directory: The directory that image paths are relative to, and confined to.
    """

    def __init__(
        self,
        settings: Columns,
        *,
        outputs: bool,
        skip_empty: bool,
        detects_labels: bool,
        directory: Path,
        parses_text: bool = True,
    ) -> None:
        self.row_count = self.skipped_count = self.annotator_count = 0
        self.empty_input_count = self.empty_output_count = self.last_turn_count = 0
        self.variable_names: dict[str, None] = {}
        self._settings, self._directory = settings, directory.resolve()
        self._outputs, self._skip_empty, self._detects_labels = outputs, skip_empty, detects_labels
        self._parses_text = parses_text
        self._mapping: dict[str, str] = {}
        options = dict.fromkeys(filter(None, to_list(settings.label or ())))
        self._label_columns = list(map(parse_label_column, options))
        self._label_reader = LabelReader(settings.positive, settings.label_scale)
        self._image_names = list(filter(None, to_list(settings.image or ())))
        # The fields, and the label and image columns, that have a value in at least one row.
        self._filled_fields = set(_MESSAGE_FIELDS)
        self._filled_columns: set[str] = set()
        # For each detected column, the first cell that could not be parsed.
        self._parse_errors: dict[str, str] = {}
        self._location = ""
        self._get_layout = lru_cache(maxsize=256)(self._build_layout)

    @property
    def mapping(self) -> dict[str, str]:
        """The column of each field that has a value in at least one row."""
        fields = (*FIELD_ALIASES, "image", "label")
        return {f: self._mapping[f] for f in fields if f in self._filled_fields & {*self._mapping}}

    def read_records(self, records: Records, path: Path) -> Iterator[dict[str, Any]]:
        """Yield each row's fields. An invalid record raises `DataError` with its location."""
        for location, record in records:
            if fields := self.read_record(record, f"{path}, {location}"):
                yield fields

    def read_record(self, record: object, location: str) -> dict[str, Any] | None:
        """Return one row's fields, or `None` if the row is skipped."""
        self._location = location
        try:
            fields = self._parse_record(record)
        except (ValueError, MisuseError, RecursionError) as error:
            raise DataError(f"{location}: {error}") from None
        # Other rows show what the column holds, so this cell is damaged, and not another type.
        for field in self._parse_errors.keys() & self._filled_fields:
            raise DataError(self._parse_errors[field])
        self.row_count += fields is not None
        self.skipped_count += fields is None
        return fields

    def validate_data_set(self, source: object) -> None:
        """Raise `DataError` for the errors that show only after the last row."""
        if self.skipped_count and not self.row_count:
            raise DataError(f"{source} has no response in any row; see --output-column")
        if not self.row_count:
            return
        if self.empty_output_count == self.row_count > 1:
            raise DataError(
                f"{source} has no response in any row. Name their column with --output-column, "
                "or generate them with --generate or --task"
            )
        names = [
            *(getattr(self._settings, f) for f in _OPTIONAL_FIELDS if f not in self._filled_fields),
            *(name for _, name in self._label_columns if name not in self._filled_columns),
            *(name for name in self._image_names if name not in self._filled_columns),
        ]
        for name in filter(None, names):
            raise DataError(f"{source} has no column {name!r}, or it is blank in every row")
        if self._label_columns:
            self._label_reader.check_positive_was_seen(source)

    def _build_layout(self, columns: tuple[Any, ...], detects_labels: bool) -> _Layout:
        settings = self._settings
        paths = map_columns(columns, settings, outputs=self._outputs)
        for field, path in paths.items():
            previous = self._mapping.setdefault(field, str(path))
            # A row that lacks its output column must not fall back to another column.
            is_same = normalize_column_name(previous) == normalize_column_name(str(path))
            if field in _MESSAGE_FIELDS and not is_same:
                raise ValueError(
                    f"the {field} would be {str(path)!r} here, but was {previous!r} in an earlier "
                    f"row; name one with --{field}-column"
                )
        labels = [
            _LabelColumn(j, name, locate_column(name, columns)) for j, name in self._label_columns
        ]
        if detects_labels and settings.label is None and (label := locate_column("label", columns)):
            labels = [_LabelColumn(None, "label", label)]
        images = {n: image for n in self._image_names if (image := locate_column(n, columns))}
        # The cluster column stays a variable, for --by and for rubrics.
        excluded = [*paths.values(), *images.values(), *(label.path for label in labels)]
        variables = [
            column
            for column in columns
            if ColumnPath(column) not in excluded
            and not INDEX_COLUMN_PATTERN.fullmatch(str(column))
        ]
        names = {field: str(path) for field, path in paths.items() if not path.keys}
        cluster = locate_column(settings.cluster, columns) if settings.cluster else None
        is_trace = not settings.input and "input" in paths and is_trace_column(paths["input"])
        return _Layout(paths, names, labels, images, cluster, variables, is_trace)

    def _parse_record(self, record: object) -> dict[str, Any] | None:
        if not isinstance(record, Mapping):
            raise ValueError(f"a row must be an object, got {type(record).__name__}")
        stored_labels: tuple[Label, ...] = ()
        if is_exported := is_export(tuple(record)):
            record, stored_labels = decode_export_record(record)
        layout = self._get_layout(tuple(record), self._detects_labels or is_exported)
        cells = {field: path.get_value(record) for field, path in layout.paths.items()}
        is_table = isinstance(record, TableRecord)
        parses_text = self._parses_text and not is_exported
        fields = self._read_messages(cells, record, layout, parses_text)
        if fields is None:
            return None
        if self._outputs and is_blank(fields["output"]):
            if self._skip_empty:
                return None
            self.empty_output_count += 1
        self.empty_input_count += is_blank(fields["input"])
        variables = _read_variables(record, layout, is_table)
        fields.update(variables=variables, names=layout.names)
        if not cells.keys() <= _MESSAGE_FIELDS:
            cells["output"] = None if is_exported else cells.get("output")
            self._add_optional_fields(fields, cells, is_table)
        if parses_text and cells.get("expected_tools") and "expected_tools" in layout.names:
            # A rubric may show the expected calls by the column's name.
            tools = to_json_value(parse_cell(cells["expected_tools"]))
            variables[layout.names["expected_tools"]] = tools
        if layout.cluster and not is_blank(cluster := layout.cluster.get_value(record)):
            fields["cluster"] = format_cell(cluster).strip()
            self._filled_fields.add("cluster")
        if layout.labels or stored_labels:
            fields |= self._read_labels(record, layout, stored_labels)
        if variables and len(self.variable_names) < _MAX_VARIABLE_NAMES:
            self.variable_names.update(dict.fromkeys(variables))
        return fields

    def _add_optional_fields(
        self, fields: dict[str, Any], cells: dict[str, Any], is_table: bool
    ) -> None:
        documents_cell = cells.get("documents")
        documents = self._parse_list_field("documents", parse_documents, documents_cell, fields)
        calls = self._parse_list_field(
            "tool_calls", parse_tool_calls, cells.get("tool_calls"), fields
        )
        fields.update(
            id=format_content(cells.get("id")).strip() or None,
            expected=parse_expected(cells.get("expected"), cells["output"], parses_text=is_table),
            documents=documents or (),
            has_documents=documents is not None,
            document_is_text=isinstance(documents_cell, str)
            and documents in (None, (documents_cell,)),
            expected_tools=parse_expected_tools(cells.get("expected_tools")),
        )
        if calls and self._outputs:
            if (parsed := fields.get("parsed")) and calls != parsed.tool_calls:
                calls = replace(parsed, tool_calls=calls).tool_calls
            fields["tool_calls"] = calls
        self._filled_fields.update(name for name in _OPTIONAL_FIELDS if fields.get(name))
        if fields["expected_tools"] is not None:
            self._filled_fields.add("expected_tools")

    def _read_messages(
        self, cells: dict[str, Any], record: Mapping[Any, Any], layout: _Layout, parses_text: bool
    ) -> dict[str, Any] | None:
        """Return the fields that the input, output and image cells give, or `None` to skip."""
        input_cell, output_cell = cells.get("input"), cells.get("output")
        media = self._load_media(record, layout)
        is_output_blank = is_blank(output_cell)
        if not media and (input_cell is None or (is_blank(input_cell) and is_output_blank)):
            if self._skip_empty and "input" in cells:
                return None
            if input_cell is None or (input_cell == "" and not output_cell):
                raise ValueError(self._format_missing_field("input", cells, record))
        input = parse_input(input_cell, parses_text=parses_text)
        # An exported sample has its response, unless --output-column names another column.
        is_stored = isinstance(input_cell, Sample) and layout.names.get("output") == "output"
        output = None
        if not self._outputs:
            has_old_steps = input.ends_with_response() if is_output_blank else is_stored
            input = input.drop_response() if has_old_steps else input
        elif is_output_blank and not is_stored and (split := self._split_last_turn(input, cells)):
            input, output = split
            self.last_turn_count += 1
        elif output_cell is None:
            if self._skip_empty:
                return None
            raise ValueError(self._format_missing_field("output", cells, record))
        elif is_stored:
            output = cells["input"].response
        else:
            output = parse_output(output_cell, parses_text=parses_text)
        if layout.is_trace:
            _reject_unparsed_object("input", input.content, layout)
            _reject_unparsed_object("output", None if self._settings.output else output, layout)
        if media:
            input = input.add_media(media)
        elif isinstance(input.content, str) and isinstance(output, str | None):
            return {"input": input.content, "output": output}
        is_unchanged = self._outputs and not media
        parsed = (
            cells["input"] if is_stored and is_unchanged else Sample(input.content, output or "")
        )
        is_legacy = is_unchanged and not is_output_blank and isinstance(record, TableRecord)
        return {
            "input": parsed.input,
            "output": parsed.output if self._outputs else None,
            "parsed": parsed,
            "tool_calls": parsed.tool_calls,
            "messages": input.get_messages(),
            "input_cell": input.get_legacy_key(input_cell) if is_legacy else None,
        }

    def _split_last_turn(
        self, input: InputCell, cells: dict[str, Any]
    ) -> tuple[InputCell, Message] | None:
        """Return the history and the last assistant turn, if that turn is the response."""
        # Beside a blank output cell, a conversation that ends with the user has no response.
        is_allowed = input.ends_with_response() if "output" in cells else not self._settings.output
        return input.split_response() if is_allowed else None

    def _load_media(self, record: Mapping[Any, Any], layout: _Layout) -> list[MediaPart]:
        media = []
        for name, path in layout.images.items():
            if images := load_images(path.get_value(record), self._directory):
                self._add_filled_column("image", name, self._image_names)
                media += images
        return media

    def _add_filled_column(self, field: str, name: str, all_names: Iterable[str]) -> None:
        self._filled_columns.add(name)
        self._filled_fields.add(field)
        self._mapping.setdefault(field, ", ".join(all_names))

    def _format_missing_field(
        self, field: str, cells: dict[str, Any], record: Mapping[Any, Any]
    ) -> str:
        if field in cells:
            return f"its {self._mapping[field]!r} is empty; --skip-empty skips such rows"
        name = getattr(self._settings, field) or self._mapping.get(field, field)
        hint = f"Name the {field} with --{field}-column"
        if field == "output":
            hint += ", skip such rows with --skip-empty, or generate responses with --generate"
        return f"it has no {name!r}; its columns are {list_dotted_names(record)!r:.300}. {hint}"

    def _parse_list_field(
        self,
        field: str,
        parse: Callable[[Any], tuple[Any, ...]],
        cell: Any,
        fields: dict[str, Any],
    ) -> tuple[Any, ...] | None:
        """Parse an optional list. A detected column that holds another type becomes a variable."""
        if is_blank(cell):
            return None
        try:
            items = parse(cell)
        except (ValueError, MisuseError) as error:
            if getattr(self._settings, field, None):
                raise
            if cell and str(cell).strip().casefold() not in MISSING_WORDS:
                self._parse_errors.setdefault(field, f"{self._location}: {error}")
            fields["variables"][fields["names"][field]] = to_json_value(cell)
            return None
        if items:
            self._filled_fields.add(field)
        return items

    def _read_labels(
        self, record: Mapping[Any, Any], layout: _Layout, stored_labels: tuple[Label, ...]
    ) -> dict[str, Any]:
        unbound_values: tuple[float | None, ...] = ()
        annotations: tuple[Label, ...] = ()
        for judge, name, path in layout.labels:
            values = self._label_reader.read(path and path.get_value(record))
            if labels := build_labels(values, name, judge):
                self._add_filled_column("label", name, (each.name for each in layout.labels))
            annotations += labels
            unbound_values += values if judge is None else ()
        self.annotator_count = max(self.annotator_count, len(unbound_values))
        if not self._outputs:  # The labels are about the data set's response, not a generated one.
            return {}
        if stored_labels and self._settings.label is None:
            annotations = stored_labels  # `Row` replaces the unbound ones if `label` was edited.
            unbound_values = unbound_values or (None,)
        return {"labels": unbound_values, "annotations": annotations}


def _reject_unparsed_object(field: str, value: object, layout: _Layout) -> None:
    """Raise `ValueError` if a trace's cell is an object of an unknown shape."""
    if isinstance(value, str) and isinstance(content := parse_cell(value), Mapping):
        column = layout.names[field]
        raise ValueError(
            f"{column!r} is not a known message format; its keys are {[*content]!r:.200}. Select "
            f"one with --{field}-column {column}.KEY, or omit .KEY to judge the JSON"
        )


def _read_variables(record: Mapping[Any, Any], layout: _Layout, is_table: bool) -> dict[str, Any]:
    variables = {
        str(name): to_json_value(parse_cell(record[name]) if is_table else record[name])
        for name in layout.variables
        if record[name] is not DUPLICATE_COLUMN
    }
    label_paths = (label.path for label in layout.labels)
    for path in (*layout.paths.values(), *layout.images.values(), *label_paths):
        if path and path.keys:
            remove_nested_key(variables, (str(path.column), *path.keys))
    if isinstance(variables.get("variables"), dict):
        variables.update(variables.pop("variables"))
    return variables

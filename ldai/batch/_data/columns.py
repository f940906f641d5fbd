"""Maps the columns of a data set to the fields of a row."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ldai.batch._data.cells import DUPLICATE_COLUMN, normalize_cell, parse_cell, to_json_value


@dataclass(frozen=True)
class Columns:
    """The column names of a data set, where they cannot be detected from the header.

    Names match regardless of case and spacing, and a dotted name such as `input.question` selects
    a value inside a cell. `None` detects the column, and `""` means that there is no such column.

    Args:
        input: The question or the conversation.
        output: The response to judge.
        id: The row's identifier, for pairing runs and joining labels.
        expected: The correct answer, or a list of acceptable answers.
        label: Human labels, one column for each annotator. `"JUDGE=COLUMN"` binds a column to one
            judge.
        positive: The label values that mean good. Any unknown word is then bad.
        documents: The retrieved documents.
        label_scale: The worst and the best rating, as `(1, 5)` or `"1:5"`.
        cluster: A value that is equal in rows that are not independent, such as a user's id.
        expected_tools: The tool calls that the row expects, for `CallsTools`.
        image: One or more columns of images or PDFs that are added to the last user message. Each
            is a data URL, an HTTP URL, or a path under the data file's directory.

    Example:
        Columns(input="prompt", output="reply", label=["ann", "bo"], label_scale=(1, 5))
    """

    input: str | None = None
    output: str | None = None
    id: str | None = None
    expected: str | None = None
    label: str | Sequence[str] | None = None
    positive: Sequence[str] = ()
    documents: str | None = None
    label_scale: tuple[float, float] | str | None = None
    _: KW_ONLY
    cluster: str | None = None
    expected_tools: str | None = None
    image: str | Sequence[str] | None = None


# The names that ragas, deepeval, Google's ADK and chat logs use. A field's own name has priority.
FIELD_ALIASES = {
    "input": ("user_input", "question", "messages", "conversation", "conversations", "turns"),
    "output": ("response", "actual_output", "prediction"),
    "id": (),
    "expected": ("reference", "ground_truth", "ground_truths", "expected_output"),
    "documents": ("retrieved_contexts", "retrieval_context", "contexts"),
    "tool_calls": ("tools_called",),
    "expected_tools": ("expected_tool_calls", "reference_tool_calls", "expected_tool_use"),
}

# The input and output columns of tracing tools. They apply only if no other input column exists.
_TRACE_COLUMNS = (
    ("inputs", "outputs"),  # LangSmith
    ("inputs", "output"),  # Weave
    ("request", "response"),  # MLflow
    ("input.value", "output.value"),  # OpenInference
    ("attributes.input.value", "attributes.output.value"),  # Phoenix
    ("gen_ai.input.messages", "gen_ai.output.messages"),  # OpenTelemetry
    ("attributes.gen_ai.input.messages", "attributes.gen_ai.output.messages"),
)

FORMAT_COLUMN = "ldai_format"
"""The column that marks an exported row, and holds the version of its format."""

# The names that pandas gives its index when it writes or reads a file.
INDEX_COLUMN_PATTERN = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return a column name in lower case, with `_` for each run of spaces, `-` and `_`."""
    return "_".join(re.split(r"[\s_-]+", name.strip().casefold()))


@lru_cache(maxsize=256)
def is_export(columns: tuple[Any, ...]) -> bool:
    """Return whether a record with these columns is an exported row."""
    return any(normalize_column_name(str(column)) == FORMAT_COLUMN for column in columns)


class ColumnPath(NamedTuple):
    """A column, and the keys of a dotted name that select a value inside its cell."""

    column: Any
    keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((str(self.column).strip(), *self.keys))

    def get_value(self, record: Mapping[Any, Any]) -> Any:
        """Return the value at this path in `record`, or `None`."""
        value = normalize_cell(record.get(self.column))
        if value is DUPLICATE_COLUMN:
            raise _build_duplicate_error(self.column)
        if not self.keys:
            return value
        value = parse_cell(value)
        if isinstance(value, (list, tuple)) and re.fullmatch(r"-?\d{1,9}", self.keys[0]):
            index = int(self.keys[0])
            item = value[index] if -len(value) <= index < len(value) else None
            return ColumnPath(index, self.keys[1:]).get_value({index: item})
        path = locate_column(".".join(self.keys), value) if isinstance(value, Mapping) else None
        return path and path.get_value(value)


def _build_duplicate_error(name: object) -> ValueError:
    return ValueError(f"more than one column is named {normalize_column_name(str(name))!r}")


def locate_column(name: str, columns: Iterable[Any]) -> ColumnPath | None:
    """Find a column by name. A column whose name has dots has priority over a key in a cell."""
    segments = name.split(".")
    for length in range(len(segments), 0, -1):
        key = normalize_column_name(".".join(segments[:length]))
        matches = [column for column in columns if normalize_column_name(str(column)) == key]
        if len(matches) > 1:
            raise _build_duplicate_error(key)
        if matches:
            return ColumnPath(matches[0], tuple(segments[length:]))
    return None


def remove_nested_key(values: dict[str, Any], keys: Sequence[str]) -> None:
    """Remove the value of a dotted name, and any object that this leaves empty."""
    if (path := locate_column(".".join(keys), values)) is None:
        return
    child = to_json_value(parse_cell(values[path.column]))
    if path.keys and isinstance(child, dict):
        remove_nested_key(child, path.keys)
        values[path.column] = child
    if not path.keys or not child:
        del values[path.column]


def list_dotted_names(record: Mapping[Any, Any]) -> list[str]:
    """List a record's columns for an error message, with a dotted name for each key in a cell."""
    names: list[str] = []
    for name, cell in record.items():
        keys = value if isinstance(value := parse_cell(cell), Mapping) else ()
        names += [f"{name}.{key}" for key in keys] or [str(name)]
    return names


def find_aliases(field: str, columns: Iterable[Any]) -> list[Any]:
    """Return the columns that are an alias of `field`, in snake case or camel case."""
    aliases = {alias.replace("_", "") for alias in FIELD_ALIASES[field]}
    return [c for c in columns if normalize_column_name(str(c)).replace("_", "") in aliases]


def _find_trace_columns(columns: Iterable[Any]) -> tuple[Any, Any] | None:
    by_name = {normalize_column_name(str(column)): column for column in columns}
    pairs = (pair for pair in _TRACE_COLUMNS if by_name.keys() >= set(pair))
    return next(((by_name[input], by_name[output]) for input, output in pairs), None)


def is_trace_column(path: ColumnPath) -> bool:
    """Return whether `path` is a tracing tool's input column."""
    return any(normalize_column_name(str(path)) == input for input, _ in _TRACE_COLUMNS)


def rank_header(cells: Sequence[str], settings: Columns) -> int:
    """Score how likely `cells` is the header. 0 means that it has no input column."""
    names = list(dict.fromkeys(map(normalize_column_name, cells)))

    def rank_field(field: str) -> int:
        name = getattr(settings, field)
        if locate_column(name or field, names):
            return 2
        return int(not name and bool(find_aliases(field, names) or _find_trace_columns(names)))

    return rank_field("input") and rank_field("input") + rank_field("output") + (len(names) > 1)


def map_columns(
    columns: Sequence[Any], settings: Columns, *, outputs: bool
) -> dict[str, ColumnPath]:
    """Return the column of each field, or raise `ValueError` if a name is ambiguous."""
    paths: dict[str, ColumnPath] = {}
    for field in FIELD_ALIASES:
        if (name := getattr(settings, field, None)) and (path := locate_column(name, columns)):
            paths[field] = path

    def list_unused() -> list[Any]:
        return [column for column in columns if ColumnPath(column) not in paths.values()]

    def is_unmapped(field: str) -> bool:
        return getattr(settings, field, None) is None and field not in paths

    for field in FIELD_ALIASES:
        if is_unmapped(field) and (path := locate_column(field, list_unused())):
            paths[field] = path

    def map_alias(field: str) -> bool:
        aliases = find_aliases(field, list_unused()) if is_unmapped(field) else []
        if len(aliases) > 1:
            raise ValueError(
                f"{aliases[0]!r} and {aliases[1]!r} could each be the {field}; "
                f"name one with --{field.replace('_', '-')}-column"
            )
        if aliases:
            paths[field] = ColumnPath(aliases[0])
        return bool(aliases)

    uses_aliases = map_alias("input") | map_alias("output")
    if is_unmapped("input") and (trace_columns := _find_trace_columns(columns)):
        paths["input"] = ColumnPath(trace_columns[0])
        if is_unmapped("output"):
            paths["output"] = ColumnPath(trace_columns[1])
    if "input" not in paths:
        return paths
    uses_aliases |= "output" not in paths or not outputs
    map_alias("tool_calls")
    map_alias("expected_tools")
    # Beside an explicit input and output, `reference` could be anything, such as a ticket number.
    # Sending it to the judge would also invalidate the results of earlier runs.
    if map_alias("documents") or uses_aliases:
        map_alias("expected")
    if uses_aliases and (answer := locate_column("answer", list_unused())):
        if is_unmapped("output") and "expected" in paths:
            paths["output"] = answer
        elif is_unmapped("output") or is_unmapped("expected"):
            raise ValueError(_format_answer_ambiguity(str(answer), is_unmapped("output")))
    return paths


def _format_answer_ambiguity(name: str, could_be_output: bool) -> str:
    if could_be_output:
        return (
            f"the column {name!r} could be the model's response or the expected answer; "
            f"pass --output-column {name} or --expected-column {name}"
        )
    return (
        f"the column {name!r} could be the expected answer; "
        f"pass --expected-column {name}, or --expected-column '' if it is not"
    )

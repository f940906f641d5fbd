"""The export format, which is safe to open in a spreadsheet and loads without loss.

Each row has a column `ldai_format` with the version. In CSV, the names of the row's JSON cells
follow the version. A leading apostrophe is an escape only in such a row: in any other file it is
part of the text.

In version 2, `input` and `output` have the stored schema of a sample, and `ldai_media` has the
row's media by hash. In version 1, `input` is flattened text or a vendor's messages.
The HTML report's download (`scripts/selection.js`) writes version 2 too.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ldai._storage import decode_media, load_sample, migrate_sample
from ldai._values import escape_control_characters, validate_score
from ldai.batch._data.cells import decode_json
from ldai.batch._data.columns import (
    FIELD_ALIASES,
    INDEX_COLUMN_PATTERN,
    find_aliases,
    normalize_column_name,
)
from ldai.batch._data.columns import FORMAT_COLUMN as FORMAT_COLUMN
from ldai.batch._data.labels import Label
from ldai.batch._data.records import TableRecord
lazy from ldai._messages.parsing.tool_calls import read_tool_calls

MEDIA_COLUMN = "ldai_media"
LABELS_COLUMN = "ldai_labels"
CONVERSATION_COLUMN = "ldai_is_conversation"
FORMAT_VERSION = "v2"
_METADATA_COLUMNS = (FORMAT_COLUMN, MEDIA_COLUMN, LABELS_COLUMN, CONVERSATION_COLUMN)

_RESERVED_NAMES = {*FIELD_ALIASES, "answer", "label", "variables", *_METADATA_COLUMNS}
_UNSAFE_CHARACTERS = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_FORMULA_PREFIX = re.compile(r"'|\s*[=+\-@＝＋－＠]|\t")  # noqa: RUF001


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def build_variable_columns(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Give each variable a column. Those with reserved names go in the column `variables`."""
    columns = {name: value for name, value in variables.items() if _is_safe_column_name(name)}
    reserved = {name: value for name, value in variables.items() if name not in columns}
    return {**columns, "variables": reserved} if reserved else columns


@lru_cache(maxsize=1024)
def _is_safe_column_name(name: str) -> bool:
    """Return whether a column of this name loads as a variable, and not as a field of the row."""
    return (
        name.isprintable()
        and name == name.strip()
        and not INDEX_COLUMN_PATTERN.fullmatch(name)
        and normalize_column_name(name) not in _RESERVED_NAMES
        and not any(find_aliases(field, [name]) for field in FIELD_ALIASES)
    )


def encode_csv_row(fields: Mapping[str, Any]) -> dict[str, str]:
    """Encode a row's values as CSV cells."""
    json_names = [name for name, value in fields.items() if not _is_literal_text(value)]
    cells = {**fields, **{name: encode_json_line(fields[name]) for name in json_names}}
    cells[FORMAT_COLUMN] = FORMAT_VERSION + (
        f" {encode_json_line(json_names)}" if json_names else ""
    )
    return {escape_formula(name): escape_formula(text) for name, text in cells.items()}


def _is_literal_text(value: Any) -> bool:
    # An empty cell means that the row lacks the column.
    return isinstance(value, str) and value != "" and escape_control_characters(value) == value


def encode_json_line(value: Any) -> str:
    """Encode JSON in which every character that a reader may take for a line break is escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _restore_name(name: str) -> str:
    """Undo a change of case or spacing in the name of one of the format's own columns."""
    key = normalize_column_name(name)
    return key if key in _RESERVED_NAMES else name


def decode_export_record(record: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[Label, ...]]:
    """Return the cells of an exported row, and its labels.

    If the row has structured messages, its `input` cell is a `Sample`.
    """
    cells = {_restore_name(str(name)): cell for name, cell in record.items()}
    version, _, json_names = str(cells[FORMAT_COLUMN]).partition(" ")
    if version not in ("v1", FORMAT_VERSION, ""):  # It is empty in a row that a user appended.
        raise ValueError(f"the export's format is {version!r:.20}; upgrade ldai to read it")
    if isinstance(record, TableRecord):
        cells = _decode_csv_row(cells, json_names)
    _, media, labels, is_conversation = (cells.pop(name, None) for name in _METADATA_COLUMNS)
    input, output = cells.get("input"), cells.get("output")
    if version == "v1":
        # Its flattened text may show the calls of `tool_calls`, which must not be added again.
        texts = [text for text in (input, output) if isinstance(text, str) and "[calls " in text]
        if texts and isinstance(output, str) and cells.get("tool_calls"):
            calls = read_tool_calls(cells["tool_calls"])
            cells["input"] = migrate_sample(cells["input"], output, tool_calls=calls)
    elif isinstance(input, list) or (isinstance(input, str) and isinstance(output, dict)):
        stored = {"input": input, "output": output or "", "is_conversation": bool(is_conversation)}
        cells["input"] = load_sample(stored, decode_media(media or {}))
    return cells, _load_labels(labels or ())


def _decode_csv_row(record: Mapping[str, Any], json_names: str) -> dict[str, Any]:
    cells = {
        name.removeprefix("'"): cell.removeprefix("'") if isinstance(cell, str) else cell
        for name, cell in record.items()
        if cell != ""
    }
    for name in map(decode_json, re.findall(r'"(?:[^"\\]|\\.)*+"', json_names)):
        if isinstance(cell := cells.get(name), str):
            with suppress(ValueError):  # An edited cell, such as a label, may no longer be JSON.
                cells[name] = decode_json(cell)
    return cells


def _load_labels(items: Any) -> tuple[Label, ...]:
    try:
        return tuple(
            Label(
                validate_score(item["value"]),
                str(item["annotator"]),
                item["judge"] and str(item["judge"]),
                item["note"] and str(item["note"]),
                str(item["column"]),
            )
            for item in items
        )
    except TypeError, KeyError, ValueError:
        raise ValueError(f"{LABELS_COLUMN} is not a list of labels as ldai writes it") from None

"""Streams the rows of JSON Lines and JSON files."""

import json
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ldai.batch._data.cells import JSON_DECODER, decode_json
from ldai.batch._data.columns import normalize_column_name
from ldai.batch._data.records import (
    MAX_LINE_LENGTH,
    HeaderMatcher,
    Records,
    RecordSource,
    read_chunks,
    read_lines,
)
from ldai.errors import DataError

MAX_WRAPPER_DEPTH = 3

_WHITESPACE = re.compile(r"[\s\ufeff]*")
# A number or a keyword that ends this close to the end of the buffer may be incomplete.
_BUFFER_MARGIN = 64

type _KeyPath = tuple[str, ...]


def read_json_lines(path: Path) -> Records:
    """Stream a file that has one JSON value on each line."""
    for number, line in enumerate(read_lines(path), 1):
        if line := line.strip().removeprefix("\ufeff"):
            try:
                record = decode_json(line)
            except json.JSONDecodeError as error:
                raise _build_syntax_error(path, number, error.colno, error.msg) from None
            except ValueError, RecursionError:
                raise _build_depth_error(path, number) from None
            yield f"line {number}", record


def open_json(path: Path, matcher: HeaderMatcher, rows: str | None) -> RecordSource:
    """Locate the rows: a list, concatenated objects, or the list `rows` in a wrapper object."""
    stream = _JsonStream(path)
    if stream.peek() == "{":
        keys: list[str] = []
        list_columns: dict[_KeyPath, list[str]] = {}
        for key in stream.read_keys():
            keys.append(key)
            for key_path, items in _find_lists(stream, (key,)):
                first_item = next(items, None)
                list_columns[key_path] = list(first_item) if isinstance(first_item, dict) else []
        if not stream.peek():
            if selected := _select_list(list_columns, matcher.rank(keys), path, matcher, rows):
                return lambda: _number_items(_read_list(path, selected))
            return lambda: _number_items(iter(_to_rows(_JsonStream(path).read_value(), matcher)))
    if rows is not None:
        raise DataError(f"{path} is not one JSON object, so it has no list {rows!r}")
    return lambda: _number_items(_read_top_level(path))


def _number_items(items: Iterator[Any]) -> Records:
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _read_top_level(path: Path) -> Iterator[Any]:
    stream = _JsonStream(path)
    while character := stream.peek():
        yield from stream.read_items() if character == "[" else [stream.read_value()]


def _find_lists(
    stream: _JsonStream, key_path: _KeyPath
) -> Iterator[tuple[_KeyPath, Iterator[Any]]]:
    """Consume the next value, and yield each list in it with its key path."""
    if stream.peek() == "[":
        items = stream.read_items()
        yield key_path, items
        deque(items, maxlen=0)
    elif stream.peek() == "{" and len(key_path) < MAX_WRAPPER_DEPTH:
        for key in stream.read_keys():
            yield from _find_lists(stream, (*key_path, key))
    else:
        stream.read_value()


def _read_list(path: Path, selected: _KeyPath) -> Iterator[Any]:
    lists = _find_lists(_JsonStream(path), ())
    return next((items for key_path, items in lists if key_path == selected), iter(()))


def _select_list(
    list_columns: dict[_KeyPath, list[str]],
    object_rank: int,
    path: Path,
    matcher: HeaderMatcher,
    rows: str | None,
) -> _KeyPath | None:
    """Return the key path of the list of rows, or `None` if the object is not a wrapper."""
    key_paths = {".".join(keys): keys for keys, columns in list_columns.items() if columns}
    if rows is not None:
        for name, keys in key_paths.items():
            if normalize_column_name(name) == normalize_column_name(rows):
                return keys
        raise DataError(f"{path} has no list of rows {rows!r}; its lists are {[*key_paths]!r:.300}")
    ranks = {name: matcher.rank(list_columns[keys]) for name, keys in key_paths.items()}
    max_rank = max(ranks.values(), default=0)
    if object_rank > max_rank:
        return None
    names = [name for name, rank in ranks.items() if rank or not max_rank]
    if len(names) > 1:
        raise DataError(f"{path} has several lists of rows, {names!r:.300}; name one with --rows")
    return key_paths[names[0]] if names else None


def _to_rows(document: dict[str, Any], matcher: HeaderMatcher) -> list[Any]:
    """Return the rows of an object that is one row, or a pandas frame by column or by index."""
    values = list(document.values())
    if not matcher.rank(list(document)):
        if values and all(isinstance(row, dict) and matcher.rank(list(row)) for row in values):
            return values
        return [] if values in ([], [[]]) else [document]
    columns = [_index_column(value) for value in values]
    if columns[0] and all(column.keys() == columns[0].keys() for column in columns):
        pairs = list(zip(document, columns, strict=True))
        return [{name: column[index] for name, column in pairs} for index in columns[0]]
    return [document]


def _index_column(value: Any) -> dict[Any, Any]:
    """Return a column's cells by index. A message or a list of messages is not a column."""
    if isinstance(value, list) and not (value and isinstance(value[0], dict)):
        return dict(enumerate(value))
    return value if isinstance(value, dict) and "role" not in value else {}


def _build_syntax_error(path: Path, line: int, column: int, reason: str) -> DataError:
    return DataError(f"{path}, line {line}, column {column}: not valid JSON ({reason})")


def _build_depth_error(path: Path, line: int) -> DataError:
    return DataError(f"{path}, line {line}: the JSON is nested too deeply, or a number is too long")


class _JsonStream:
    """A cursor in a JSON file that decodes one value at a time with the standard decoder.

    ijson is not used: it rejects the `NaN` that Python writes, replaces a lone surrogate with `?`,
    and needs memory that is quadratic in the nesting depth.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._chunks = path, read_chunks(path)
        self._buffer, self._offset = "", 0
        self._buffer_start = (1, 1)  # The line and column of the buffer's first character.

    def peek(self) -> str:
        """Return the next character that is not whitespace, or "" at the end of the file."""
        while True:
            self._offset = _WHITESPACE.match(self._buffer, self._offset).end()  # type: ignore[union-attr]
            if self._offset < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def read_value(self) -> Any:
        """Decode the next value."""
        self.peek()
        while True:
            try:
                value, end = JSON_DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                is_partial = error.msg.startswith("Unterminated") or self._is_near_end(error.pos)
                if not (is_partial and self._fill_buffer()):
                    location = self._get_location(error.pos)
                    raise _build_syntax_error(self._path, *location, error.msg) from None
            except ValueError, RecursionError:
                raise _build_depth_error(self._path, self._get_location(self._offset)[0]) from None
            else:
                if not (self._is_near_end(end) and self._fill_buffer()):
                    self._offset = end
                    return value

    def read_items(self) -> Iterator[Any]:
        """Yield each item of the next value, which is a list."""
        return (self.read_value() for _ in self._iterate_entries("]"))

    def read_keys(self) -> Iterator[str]:
        """Yield each key of the next value, which is an object. The caller reads each value."""
        for _ in self._iterate_entries("}"):
            if self.peek() != '"':
                raise self._build_token_error("a name in double quotes")
            key = self.read_value()
            self._consume_token(":")
            yield key

    def _iterate_entries(self, closing_bracket: str) -> Iterator[None]:
        self.peek()
        self._offset += 1
        while self.peek() != closing_bracket:
            yield
            if self.peek() != closing_bracket:
                self._consume_token(",")
        self._offset += 1

    def _consume_token(self, character: str) -> None:
        if self.peek() != character:
            raise self._build_token_error(repr(character))
        self._offset += 1

    def _build_token_error(self, expected: str) -> DataError:
        location = self._get_location(self._offset)
        return _build_syntax_error(self._path, *location, f"Expecting {expected}")

    def _is_near_end(self, offset: int) -> bool:
        return offset > len(self._buffer) - _BUFFER_MARGIN

    def _fill_buffer(self) -> bool:
        """Drop consumed text and at least double the rest, which keeps decoding retries linear."""
        chunks = [self._buffer[self._offset :]]
        length = unread_length = len(chunks[0])
        if unread_length > MAX_LINE_LENGTH:
            raise DataError(
                f"{self._path}, line {self._get_location(self._offset)[0]}: "
                f"one value is longer than {MAX_LINE_LENGTH:,} characters"
            )
        target_length = min(2 * unread_length, MAX_LINE_LENGTH)
        while length <= target_length and (chunk := next(self._chunks, "")):
            chunks.append(chunk)
            length += len(chunk)
        if length > unread_length:
            self._buffer_start = self._get_location(self._offset)
            self._buffer, self._offset = "".join(chunks), 0
        return length > unread_length

    def _get_location(self, offset: int) -> tuple[int, int]:
        line, column = self._buffer_start
        if newline_count := self._buffer.count("\n", 0, offset):
            return line + newline_count, offset - self._buffer.rfind("\n", 0, offset)
        return line, column + offset

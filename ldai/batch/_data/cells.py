"""Reads single cells: missing values, JSON values, and lists that were serialized as text."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Number
from typing import Any

from ldai._json import to_data, to_text
from ldai._values import MAX_JSON_DEPTH

DUPLICATE_COLUMN: object = sentinel("DUPLICATE_COLUMN")
"""The value of a column whose name occurs more than once in the header."""

# JSON parsers reject numbers of over 4,300 digits, so larger integers are stored as strings.
_MAX_INTEGER_BITS = 14_000

MISSING_WORDS = ("", "n/a", "#n/a", "na", "<na>", "nan", "null", "none", "-", "?")
"""What people and tools write for a missing value, in lower case."""


class NumberLiteral(float):
    """A JSON number that keeps its source text, so that an output of `1.10` is not `1.1`."""

    def __init__(self, text: str) -> None:
        self.text = text


JSON_DECODER = json.JSONDecoder(parse_float=NumberLiteral, strict=False)
decode_json = JSON_DECODER.decode


def mark_duplicate_columns(names: Iterable[str]) -> dict[str, object]:
    """Map each name that occurs more than once to `DUPLICATE_COLUMN`."""
    return {name: DUPLICATE_COLUMN for name, count in Counter(names).items() if count > 1}


def normalize_cell(value: Any) -> Any:
    """Convert every kind of missing value to `None`, and numpy values to built-in types."""
    if value is None or type(value) is str:
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):
        value = value.tolist()
    return None if isinstance(value, Number) and value != value else value


def is_blank(value: Any) -> bool:
    """Return whether a cell is missing or contains only whitespace."""
    return value is None or (isinstance(value, str) and not value.strip())


def format_cell(value: Any) -> str:
    """Return a string unchanged, a number as its source text, and any other value as JSON."""
    return value.text if isinstance(value, NumberLiteral) else to_text(value)


def to_json_value(value: Any, max_depth: int = MAX_JSON_DEPTH) -> Any:
    """Convert a cell to values that JSON can represent."""
    value = normalize_cell(value)
    if value is None or type(value) in (str, bool):
        return value
    if type(value) is int:
        return value if value.bit_length() <= _MAX_INTEGER_BITS else str(Decimal(value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if max_depth == 0:
        raise ValueError(f"a cell is nested more than {MAX_JSON_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item, max_depth - 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json_value(item, max_depth - 1) for item in value]
    return to_data(value)


def parse_list(cell: Any) -> Any:
    """Return the list that a string serializes, or else `cell` unchanged."""
    return value if isinstance(value := parse_cell(cell), list) else cell


def parse_cell(cell: Any) -> Any:
    """Return the list or dict that a string serializes, or else `cell` unchanged.

    The string may be JSON, or the `repr` of a Python or numpy value, as pandas writes it.
    """
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{", "array([")):
        return cell
    try:
        return decode_json(text)
    except ValueError, RecursionError:
        pass
    try:
        return _parse_repr(text)
    except ValueError, TypeError, IndexError:
        return cell


_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"""
_TOKEN_PATTERN = rf"""(?x)[\s,:]*+(?:
        (?P<open>[\[{{(])
      | (?P<close>[\]}})])
      | (?P<call>(?:array|list|np\.\w++)\()
      | (?P<dtype>dtype=[^)]{{1,20}}+)
      | (?:
            (?P<string>'(?:[^'\\]++|{_ESCAPE})*+'|"(?:[^"\\]++|{_ESCAPE})*+")
          | (?P<number>-?(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?+(?:e[-+]?[0-9]++)?+)
          | (?P<keyword>None|nan|<NA>|True|False)
        )(?=[\s,:\]}})])
    )"""
_KEYWORDS = {"True": True, "False": False}
_CLOSING_BRACKETS = {"[": "]", "{": "}"}


def _parse_repr(text: str) -> Any:
    """Parse a `repr`. `ast.literal_eval` would read numpy's `['a' 'b']` as `['ab']`."""
    stack: list[tuple[str, list[Any]]] = []
    offset, pattern = 0, re.compile(_TOKEN_PATTERN)  # Few runs need it, so it is compiled here.
    while token := pattern.match(text, offset):
        offset, kind = token.end(), token.lastgroup or ""
        if kind in ("open", "call"):
            stack.append((token[kind], []))
            if len(stack) > MAX_JSON_DEPTH:
                break
        elif kind != "dtype":
            is_end = kind == "close"
            value = _build_container(*stack.pop(), token[kind]) if is_end else _parse_scalar(token)
            if stack:
                stack[-1][1].append(value)
            elif offset == len(text):
                return value
            else:
                break
    raise ValueError("not the repr of a Python value")


def _build_container(opening_bracket: str, items: list[Any], closing_bracket: str) -> Any:
    if closing_bracket != _CLOSING_BRACKETS.get(opening_bracket, ")"):
        raise ValueError(f"{closing_bracket!r} does not close {opening_bracket!r}")
    if opening_bracket == "{":
        return dict(zip(items[::2], items[1::2], strict=True))
    return items if opening_bracket in ("[", "(") else items[0]


def _parse_scalar(token: re.Match[str]) -> Any:
    if literal := token["string"]:
        return literal[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    if number := token["number"]:
        return int(number) if number.lstrip("-").isdigit() else NumberLiteral(number)
    return _KEYWORDS.get(token["keyword"])

"""Helpers that copy, validate and format plain values."""

import inspect
import marshal
import re
from annotationlib import Format
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any

lazy from pydantic_core import ValidationError

MAX_JSON_DEPTH = 100

_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def validate_score(value: object) -> float:
    """Return `value` as a float, or raise `ValueError` if it is not a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)) or not 0 <= value <= 1:  # type: ignore[operator]
        raise ValueError("a score is a number from 0 to 1")
    return float(value)


def copy_json(value: Any, depth: int = MAX_JSON_DEPTH) -> Any:
    """Deep-copy dicts and lists. Raises `ValueError` if they nest deeper than `depth`."""
    if not isinstance(value, (dict, list, tuple)):
        return value
    if depth == 0:
        raise ValueError(f"nested more than {MAX_JSON_DEPTH} levels deep")
    if isinstance(value, dict):
        return {k: v if type(v) is str else copy_json(v, depth - 1) for k, v in value.items()}
    return [copy_json(item, depth - 1) for item in value]


def make_copy_function(value: object) -> Callable[[], Any]:
    """Return a function that deep-copies `value`. Unmarshalling is the fastest way to do so."""
    try:
        return partial(marshal.loads, marshal.dumps(value))  # type: ignore[arg-type]
    except ValueError:  # A default or an override may contain non-JSON types.
        return partial(copy_json, value)


def to_list(names: Iterable[str]) -> list[str]:
    """Return `names` as a list. A single `str` is one item, not a sequence of characters."""
    return [names] if isinstance(names, str) else list(names)


def drop_none(**fields: Any) -> dict[str, Any]:
    """Return the fields that are not `None`."""
    return {name: value for name, value in fields.items() if value is not None}


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a terminal or an XML parser cannot interpret them."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def format_validation_error(error: ValidationError) -> str:
    """List the invalid fields and their errors, omitting the input values."""
    details = error.errors(include_input=False)[:5]
    return "; ".join(
        f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}".removeprefix(": ")
        for detail in details
    )


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, even if an annotation names an undefined type."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)

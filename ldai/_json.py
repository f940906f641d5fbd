"""Serializes any Python value as JSON or text."""

import json
from typing import Any

lazy from pydantic_core import to_jsonable_python


def to_data(value: Any) -> Any:
    """Convert `value` to JSON types. An object of an unknown type becomes its public fields."""
    return to_jsonable_python(value, fallback=_convert_unknown_type, bytes_mode="base64")


def to_text(value: Any) -> str:
    """Return a `str` unchanged, `""` for `None`, and JSON for any other value."""
    if not isinstance(value, (str, dict, list, int, float)):
        value = to_data(value)
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value)


to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=to_data).encode


def _convert_unknown_type(value: object) -> object:
    if hasattr(value, "tolist"):  # A numpy array or scalar.
        return value.tolist()
    if type(value).__str__ is not object.__str__:
        return str(value)
    fields = {name: v for name, v in getattr(value, "__dict__", {}).items() if name[0] != "_"}
    return fields or repr(value)

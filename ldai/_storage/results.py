"""Converts a `JudgeResult` to and from JSON values.

The keys are the names of the fields that differ from their defaults. "tokens" is
`[total, input, output, cached, cache_write]`, "requests" is a list of its `BilledRequest`s as
lists, and "parts" is a list of results.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ldai.models import BilledRequest, JudgeResult, TokenUsage

_DEFAULTS = {f.name: f.default for f in fields(JudgeResult) if f.name not in ("tokens", "parts")}
_TYPES: dict[str, tuple[type, ...]] = {
    **{
        name: (bool,) if isinstance(default, bool) else (str,)
        for name, default in _DEFAULTS.items()
    },
    **dict.fromkeys(("score", "duration_ms", "threshold"), (int, float)),
    "value": (int, float, str),
}


def dump_result(result: JudgeResult) -> dict[str, Any]:
    """Return `result` as JSON values."""
    data = {
        name: value
        for name, default in _DEFAULTS.items()
        if (value := getattr(result, name)) != default
    }
    if usage := result.tokens:
        data["tokens"] = [usage.total, usage.input, usage.output, usage.cached, usage.cache_write]
        if usage.requests:
            data["requests"] = list(map(list, usage.requests))
    if result.parts:
        data["parts"] = list(map(dump_result, result.parts))
    return data


def load_result(data: Any) -> JudgeResult:
    """Load what `dump_result` returned, or raise a `ValueError` that names the invalid field."""
    if not isinstance(data, Mapping):
        raise ValueError(f"a stored result must be an object, got {type(data).__name__}")
    values = {name: value for name, value in data.items() if name in _TYPES and value is not None}
    for name, value in values.items():
        if not isinstance(value, _TYPES[name]):
            raise ValueError(
                f"a stored result's {name} has the invalid type {type(value).__name__}"
            )
    if not 0 <= values.get("score", 0) <= 1:
        raise ValueError(f"a stored result's score must be from 0 to 1, got {values['score']!r}")
    try:
        requests = tuple(BilledRequest(*request) for request in data.get("requests", ()))
        tokens = TokenUsage(*data["tokens"], requests=requests) if "tokens" in data else None
        parts = tuple(map(load_result, data.get("parts", ())))
    except TypeError:
        raise ValueError("a stored result's tokens, requests or parts are invalid") from None
    return JudgeResult(**values, tokens=tokens, parts=parts)

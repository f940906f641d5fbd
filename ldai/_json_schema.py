"""Validation against the JSON Schemas that flags supply."""

import json
from typing import Any

lazy import jsonschema_rs

from ldai.errors import RunError


def find_schema_violation(schema: dict[str, Any], value: object) -> str | None:
    """Return the JSON path and description of a violation, or `None` if `value` is valid.

    Raises:
        RunError: With the cause `config` if `schema` is invalid, or `timeout` if one of its
            patterns exceeds the backtracking limit.
    """
    try:
        validator = _compile_schema(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        message = getattr(error, "message", error)
        raise RunError(f"invalid JSON Schema in the config: {message!s:.200}", "config") from None
    try:
        if validator.is_valid(value):
            return None
        # Listing the errors of every branch takes time exponential in the depth of a recursive
        # union, so the description comes from a schema whose unions report no branch errors.
        summary_schema = json.loads(json.dumps(schema), object_hook=_make_unions_opaque)
        _compile_schema(summary_schema).validate(value)
    except jsonschema_rs.ValidationError as violation:
        return _describe_violation(violation)
    except ValueError, jsonschema_rs.ReferencingError:  # A lone surrogate, or a moved `$ref`.
        pass
    return "$: the value does not match the schema"


def needs_object_wrapper(schema: dict[str, Any]) -> bool:
    """Return whether `schema` is not an object, which vendors require of arguments and replies."""
    return bool(schema.get("type", "object") != "object" or "anyOf" in schema or "enum" in schema)


def wrap_in_object(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of an object whose one property, `value`, follows `schema`."""
    definitions = {key: value for key, value in schema.items() if key in ("$defs", "definitions")}
    inner = {name: value for name, value in schema.items() if name not in definitions}
    return {"type": "object", "properties": {"value": inner}, "required": ["value"], **definitions}


def _compile_schema(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_cls_for(schema)(
        schema,
        offline=True,  # A `$ref` in a flag must not fetch a URL or read a file.
        validate_formats=False,
        # In ECMA-262 syntax, `\w` and `\d` would match only ASCII.
        pattern_options=jsonschema_rs.FancyRegexOptions(syntax="engine"),
    )


def _make_unions_opaque(schema: dict[str, Any]) -> dict[str, Any]:
    """Negate each union twice: `not` tests its subschema without collecting errors."""
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            negated = {"not": {"not": {keyword: schema.pop(keyword)}}}
            schema["allOf"] = [*schema.get("allOf", ()), negated]
    return schema


def _describe_violation(violation: jsonschema_rs.ValidationError) -> str:
    kind, message = violation.kind, violation.message
    if isinstance(kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded):
        raise RunError("a pattern in a JSON Schema exceeded the backtracking limit", "timeout")
    negated = kind.schema if isinstance(kind, jsonschema_rs.ValidationErrorKind.Not) else None
    if isinstance(negated, dict) and "not" in negated:
        message = f"the value does not match {json.dumps(negated['not'])}"
    steps = (f"[{s}]" if isinstance(s, int) else f".{s}" for s in violation.instance_path)
    return f"${''.join(steps)}: {message:.500}"

"""Structured output: the schema to request, and the validation of the reply."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

lazy from pydantic import TypeAdapter, ValidationError

from ldai._json import to_json
from ldai._json_schema import find_schema_violation
from ldai._messages.reply_json import find_objects, strip_thinking
from ldai._values import copy_json, format_validation_error
from ldai.errors import RunError
from ldai.models import RunnerResult

type OutputType = type[Any] | dict[str, Any] | None
"""A pydantic model, another type that pydantic can validate, or a JSON Schema."""


class OutputParser:
    """Validates a managed run's reply against a type or a JSON Schema."""

    _adapter: TypeAdapter[Any] | None
    _schema: dict[str, Any]

    def __init__(self, output_type: Any) -> None:
        self._adapter, self._schema = (
            (None, output_type)
            if isinstance(output_type, dict)
            else _create_type_adapter(output_type)
        )

    @property
    def schema(self) -> dict[str, Any]:
        """A copy of the JSON Schema."""
        schema: dict[str, Any] = copy_json(self._schema)
        return schema

    def validate(self, value: Any) -> Any:
        """Return `value` as the output type, or raise a `ValueError` that says why it is not."""
        if self._adapter is None:
            if violation := find_schema_violation(self._schema, value):
                raise ValueError(violation)
            return value
        try:
            return self._adapter.validate_json(to_json(value))
        except ValidationError as error:
            raise ValueError(format_validation_error(error)) from None

    def parse_reply(self, reply: RunnerResult) -> Any:
        """Return the reply's value, or raise a `reply` failure."""
        try:
            return self.validate(
                _extract_json(reply.content) if reply.parsed is None else reply.parsed
            )
        except ValueError as error:
            failure = RunError(f"the reply does not match output_type: {error}", "reply")
        except RunError as error:
            failure = error
        failure.tokens = reply.metrics.tokens
        raise failure


@lru_cache(maxsize=256)
def _create_type_adapter(output_type: Any) -> tuple[TypeAdapter[Any] | None, dict[str, Any]]:
    adapter = TypeAdapter(output_type)
    return adapter, adapter.json_schema()


def _extract_json(content: str) -> Any:
    text = strip_thinking(content)
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(parts := text.split("```")) == 3:
        with suppress(ValueError, RecursionError):
            return json.loads(parts[1].removeprefix("json"))
    values = [match.value for match in find_objects(text)]
    if len(values) != 1 or values[0] is None:
        raise ValueError("it is not exactly one complete JSON value")
    return values[0]

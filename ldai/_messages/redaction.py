"""Applies an application's `str -> str` redactor to every text of a sample."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import replace
from typing import Any

from ldai._json import to_json
from ldai._messages.sample import Sample
from ldai._messages.types import (
    MediaPart,
    Message,
    Part,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
from ldai._values import MAX_JSON_DEPTH
from ldai.models import ToolCall
lazy from ldai._template_data import to_data

type Redactor = Callable[[str], str]


def redact_sample(sample: Sample, redact: Redactor) -> Sample:
    """Return a copy of `sample` with `redact` applied to each text. Media content is unchanged.

    Raises:
        TypeError: `redact` returned something other than a `str`. Its own exceptions propagate.
    """
    changes: dict[str, Any] = {
        "expected": redact_value(sample.expected, redact),
        "documents": redact_value(sample.documents, redact) if sample.has_documents else None,
        "variables": redact_value(sample.variables, redact),
    }
    if sample.expected_tools is not None:
        changes["expected_tools"] = [
            ToolCall(call.name, redact_value(call.arguments, redact))
            for call in sample.expected_tools
        ]
    if sample.is_string_pair:
        changes["input"], changes["output"] = redact_value([sample.input, sample.output], redact)
    elif sample.is_conversation:
        messages = _redact_messages(sample.messages, redact)
        return Sample.from_conversation(messages, workspace=sample.workspace, **changes)
    else:
        *changes["input"], changes["output"] = _redact_messages(sample.messages, redact)
    return replace(sample, **changes)


def _redact_messages(messages: Iterable[Message], redact: Redactor) -> tuple[Message, ...]:
    return tuple(
        replace(message, parts=tuple(_redact_part(part, redact) for part in message.parts))
        for message in messages
    )


def redact_value(value: Any, redact: Redactor, depth: int = MAX_JSON_DEPTH) -> Any:
    """Copy `value` as the JSON values that a template sees, with `redact` applied to each string.

    A number is redacted as text, and stays a number unless `redact` changes it. The keys of the
    outermost mapping are names that a template or a tool refers to, and stay as they are.
    """
    if isinstance(value, str):
        redacted = redact(value)
        if not isinstance(redacted, str):
            raise TypeError(f"redact must return a str, got {type(redacted).__name__}")
        return redacted
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, (int, float)):
        redacted = redact_value(str(value), redact)
        return value if redacted == str(value) else redacted
    if depth == 0:
        raise ValueError(f"cannot redact a value nested more than {MAX_JSON_DEPTH} levels deep")
    if isinstance(value, (list, tuple)):
        return [redact_value(item, redact, depth - 1) for item in value]
    if not isinstance(value, Mapping):
        return redact_value(to_data(value), redact, depth)
    copy: dict[Any, Any] = {}
    for key, item in value.items():
        if depth < MAX_JSON_DEPTH and (key := redact_value(key, redact)) in copy:
            key = f"{key} ({len(copy) + 1})"  # Two keys were redacted to the same text.
        copy[key] = redact_value(item, redact, depth - 1)
    return copy


def _redact_part(part: Part, redact: Redactor) -> Any:
    match part:
        case TextPart() | ThinkingPart():
            return type(part)(redact_value(part.text, redact)) if part.text else part
        case ToolCallPart(arguments=str(text)):
            return replace(part, arguments=_redact_program_text(text, redact))
        case ToolCallPart():
            return replace(part, arguments=redact_value(part.arguments, redact))
        case ToolResultPart():
            parts = [
                TextPart(_redact_program_text(item.text, redact))
                if isinstance(item, TextPart)
                else _redact_part(item, redact)
                for item in part.parts
            ]
            return replace(part, parts=tuple(parts))
        case MediaPart(name=name, url=url) if name or url:
            name, url = redact_value([name or None, url], redact)
            return replace(part, name=name or "", url=url)
    return part


def _redact_program_text(text: str, redact: Redactor) -> Any:
    """Redact text that may be JSON, whose escapes (`\\u00e9`, `\\n`) can hide a match."""
    value = None
    if "\\" in text and text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
    if value is not None and (redacted := redact_value(value, redact)) != value:
        return to_json(redacted)
    return redact_value(text, redact)

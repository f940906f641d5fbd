"""Reads a list of tool calls that is given separately from a conversation."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ldai._json import to_text
from ldai._messages.binary import to_readable_json
from ldai._messages.field_access import get_fields, get_first_field, is_model, to_identifier
from ldai._messages.parsing.base import describe_shape
from ldai.errors import MisuseError
from ldai.models import ToolCall

# In order: ldai and OpenAI; LangChain, ragas and the ADK; Anthropic; deepeval; the ADK's test files
_ARGUMENT_FIELDS = ("arguments", "args", "input", "input_parameters", "tool_input", "parameters")
_WRAPPER_FIELDS = ("function", "custom", "function_call", "tool_use")
_OTHER_FIELDS = frozenset(
    {"name", "tool_name", "id", "call_id", "tool_call_id", "type", "result", "output", "is_error"}
    | {"description", "reasoning", "status", "index", "mock_tool_output", "will_continue"}
    | set(_WRAPPER_FIELDS)
)


def read_tool_calls(calls: Any, parameter: str = "tool_calls") -> tuple[ToolCall, ...]:
    """Read `ToolCall`s, tool names, or the calls of a vendor or an evaluation framework.

    Args:
        calls: A list of calls, or one call.
        parameter: The name of `calls` in an error message.

    Raises:
        MisuseError: A call has no name, or has an unknown shape.
    """
    return tuple(
        _read_tool_call(call, f"{parameter}[{index}]")
        for index, call in enumerate(_list_calls(calls))
    )


def read_expected_tools(calls: Any) -> tuple[ToolCall, ...]:
    """Read the calls that an agent should make. Arguments of `None` match any arguments.

    Raises:
        MisuseError: A call has no name, or has arguments that are not a JSON object.
    """
    expected = []
    for index, raw_call in enumerate(_list_calls(calls)):
        location = f"expected_tools[{index}]"
        call = _read_tool_call(raw_call, location)
        arguments = call.arguments
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        if arguments is not None and not isinstance(arguments, Mapping):
            raise MisuseError(
                f"{location}: the arguments of {call.name!r:.60} must be a JSON object, "
                f"got {type(arguments).__name__}"
            )
        # A misspelled `arguments` would otherwise match any arguments.
        fields = get_fields(raw_call) if isinstance(raw_call, Mapping) else {}
        if arguments is None and (unknown := fields.keys() - _OTHER_FIELDS):
            raise MisuseError(f"{location} has the unknown field {min(unknown)!r:.60}")
        expected.append(ToolCall(call.name, to_readable_json(arguments)))
    return tuple(expected)


def _list_calls(calls: Any) -> Iterable[Any]:
    if "tool_uses" in (fields := get_fields(calls)):  # The ADK's `intermediate_data`
        calls = fields["tool_uses"]
    is_single = isinstance(calls, (str, bytes, Mapping)) or is_model(calls)
    return [calls] if is_single or not isinstance(calls, Iterable) else calls


def _read_tool_call(call: Any, location: str) -> ToolCall:
    fields = {"name": call} if isinstance(call, str) else get_fields(call)
    fields |= get_fields(get_first_field(fields, *_WRAPPER_FIELDS))
    name = get_first_field(fields, "name", "tool_name")
    if not isinstance(name, str) or not name.strip():
        raise MisuseError(
            f"{location} must be a ToolCall, a tool's name or a dict with a name, "
            f"got {describe_shape(call)}"
        )
    if isinstance(call, ToolCall):
        return call
    result = get_first_field(fields, "result", "output")
    return ToolCall(
        name,
        get_first_field(fields, *_ARGUMENT_FIELDS),
        to_identifier(get_first_field(fields, "call_id", "tool_call_id", "id")) or None,
        result if result is None or isinstance(result, str) else to_text(to_readable_json(result)),
        fields.get("is_error") is True,
    )

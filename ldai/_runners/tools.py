"""Binds plain functions to tool definitions, and calls them with a model's arguments."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

lazy from pydantic import PydanticUserError, TypeAdapter, ValidationError, validate_call

from ldai._concurrency.event_loop import call_async
from ldai._json import to_text
from ldai._json_schema import find_schema_violation
from ldai._logging import log
from ldai._messages.reply_json import parse_whole_object
from ldai._values import format_validation_error, get_signature
from ldai.errors import MisuseError, ToolError
from ldai.models import LDTool, ToolCall

type Tools = Mapping[str, Callable[..., Any]] | Iterable[Callable[..., Any]] | None
"""Functions by name, or a list of functions that are named by `__name__`."""

MAX_TOOL_OUTPUT = 100_000


def index_tools_by_name(tools: Tools) -> dict[str, Callable[..., Any]]:
    """Return the functions by their tool names."""
    if not isinstance(tools, Mapping):
        functions = list(tools or ())
        tools = {getattr(function, "__name__", ""): function for function in functions}
        if len(tools) < len(functions) or not all(name.isidentifier() for name in tools):
            raise MisuseError(
                f"tools in a list need unique function names, got {list(tools)}; or pass a dict"
            )
    if invalid := [name for name, function in tools.items() if not callable(function)]:
        raise MisuseError(f"each tool must be a function, and {invalid} are not")
    return dict(tools)


def parse_arguments(call: ToolCall) -> dict[str, Any]:
    """Return the call's arguments as an object, or raise `ValueError`."""
    arguments = call.arguments or {}
    arguments = parse_whole_object(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not a JSON object")
    return arguments


def build_error_result(call: ToolCall, error: object) -> ToolCall:
    """Return the call with an error as its result."""
    return replace(call, result=_truncate(f"Error: {error}"), is_error=True)


def _truncate(text: str) -> str:
    if len(text) <= MAX_TOOL_OUTPUT:
        return text
    return f"{text[:MAX_TOOL_OUTPUT]}\n[cut off: {len(text):,} characters in all]"


@dataclass(frozen=True)
class Tool:
    """A function, and the definition that describes it to a model."""

    definition: LDTool
    function: Callable[..., Any]

    @classmethod
    def from_signature(cls, name: str, function: Callable[..., Any]) -> Tool:
        """Define a tool by its function's type hints and docstring."""
        try:
            schema = TypeAdapter(function).json_schema()  # type: ignore[arg-type]
        except (PydanticUserError, NameError) as error:
            raise MisuseError(f"the parameters of the tool {name!r} have no JSON Schema") from error
        return cls(LDTool(name, inspect.getdoc(function), parameters=schema), function)

    async def call(self, call: ToolCall) -> ToolCall:
        """Return the call with its result. Errors become a result too, for the model to read."""
        try:
            function_call = _bind_arguments(
                self.function, self._validate_arguments(parse_arguments(call))
            )
        except ValueError as error:
            return build_error_result(call, error)
        try:
            text = to_text(await call_async(f"tool {call.name}", function_call))
        except MisuseError:
            raise
        except ToolError as error:
            return build_error_result(call, error)
        except Exception as error:
            kind = type(error).__name__
            log.warning("The tool %r raised %s.", self.definition.name, kind)
            return build_error_result(call, f"the tool raised {kind}")
        return replace(call, result=_truncate(text) if text.strip() else "(no output)")

    def _validate_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # A model must not reach a parameter that was not offered, or one that the code has bound.
        schema = self.definition.parameters or {}
        if schema.get("properties"):
            schema = {"additionalProperties": False, **schema}
            reserved = set(getattr(self.function, "keywords", ()))
        else:  # The schema declares nothing, so only required parameters may be set.
            reserved = {
                *getattr(self.function, "keywords", ()),
                *_get_optional_parameters(self.function),
            }
        if rejected := arguments.keys() & reserved:
            raise ValueError(f"{sorted(rejected)} cannot be set")
        if violation := find_schema_violation(schema, arguments):
            raise ValueError(violation)
        return arguments


def _get_optional_parameters(function: Callable[..., Any]) -> list[str]:
    parameters = get_signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is not parameter.empty]


def _bind_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[], Any]:
    """Bind the arguments, checked and converted by the type hints that pydantic can read.

    This is separate from the call, so that a `ValidationError` inside the tool stays private.
    """

    def bind(*args: Any, **kwargs: Any) -> Callable[[], Any]:
        return partial(function, *args, **kwargs)

    try:
        signature = inspect.signature(function, eval_str=True)
        hints = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        bind.__annotations__ = {
            name: hint for name, hint in hints.items() if hint is not signature.empty
        }
        bind.__signature__ = signature  # type: ignore[attr-defined]
        validated_bind = validate_call(config={"arbitrary_types_allowed": True})(bind)
    except PydanticUserError, NameError, ValueError:
        return partial(function, **arguments)
    try:
        return validated_bind(**arguments)
    except ValidationError as error:
        raise ValueError(format_validation_error(error)) from None

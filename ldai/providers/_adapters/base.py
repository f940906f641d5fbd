"""The adapter interface, its request and response types, and helpers that adapters share."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from ldai._messages.types import MediaPart
from ldai._messages.usage import get_token_count
from ldai._values import drop_none
from ldai.errors import RunError
from ldai.models import LDTool, ToolCall

type Json = dict[str, Any]

MALFORMED_REPLY_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What an adapter's parsers raise for a reply that does not have the expected structure."""

_DEFAULT_MAX_TOKENS = 8192


class CacheUse(Enum):
    """How a judge's request uses the vendor's prompt cache.

    Attributes:
        OFF: The rubric is too short to cache, so nothing is cached.
        UNMARKED: Other requests may mark the rubric, but this one caches nothing.
        MARKED: The rubric has a cache breakpoint.
    """

    OFF = auto()
    UNMARKED = auto()
    MARKED = auto()


@dataclass(slots=True)
class ModelRequest:
    """The input from which an adapter builds a request body.

    Attributes:
        messages: The conversation without the system prompt, already in the API's format.
        parameters: The model parameters, under their canonical names.
        media: The images and PDFs that `messages` contains.
        default_max_tokens: Replaces the computed default. 0 means that the model rejected it.
        cache: `None` leaves prompt caching to the vendor.
        rubric_message_count: How many leading `messages` are part of the rubric.
    """

    model: str
    system: str
    messages: list[Json]
    parameters: Mapping[str, Any]
    tools: Sequence[LDTool] = ()
    media: Sequence[MediaPart] = ()
    forced_tool: str | None = None
    schema: Json | None = None
    stream: bool = False
    default_max_tokens: int | None = None
    cache: CacheUse | None = None
    rubric_message_count: int = 0


@dataclass(slots=True)
class ModelResponse:
    """One parsed reply of a model.

    Attributes:
        echo: The reply as messages that the vendor accepts in the next request.
        reasoning: A Chat server's reasoning text, if the reply has no other content.
        is_paused: The server interrupted its hosted tools, and resumes when `echo` is sent back.
    """

    text: str
    tool_calls: list[ToolCall] = field(default_factory=list)
    echo: list[Json] = field(default_factory=list)
    raw: Any = None
    reasoning: str = ""
    is_paused: bool = False


class EventDecoder(Protocol):
    """Decodes one byte stream into events, independently of its chunk boundaries."""

    def decode_chunk(self, chunk: bytes) -> Iterator[Json]:
        """Yield the events that `chunk` completes. An empty chunk ends the stream."""


class ApiAdapter(Protocol):
    """Translates between ldai's types and one API format."""

    @property
    def PARAMETER_PATHS(self) -> Mapping[str, str]:
        """The dotted path in the body of each canonical parameter that this format supports."""

    def get_path(self, request: ModelRequest) -> str:
        """Return the URL path, relative to the base URL."""

    def build_body(self, request: ModelRequest) -> Json:
        """Return the request body."""

    def build_text_message(self, role: str, text: str) -> Json:
        """Return a message that contains only `text`."""

    def build_text_block(self, text: str) -> Json:
        """Return a content block of a user message."""

    def build_media_block(self, part: MediaPart, index: int) -> Json:
        """Return the content block for the request's `index`-th image or PDF."""

    def validate_media(self, media: Sequence[MediaPart]) -> None:
        """Raise `RunError` if a request's media exceeds the limits of this format."""

    def build_tool_call_messages(self, text: str, calls: Sequence[ToolCall]) -> list[Json]:
        """Return an assistant turn that has optional `text`, and calls tools."""

    def build_tool_result_messages(self, results: Sequence[ToolCall]) -> list[Json]:
        """Return the messages that pass tool results to the model."""

    def parse_reply(self, reply: Json, request: ModelRequest) -> ModelResponse:
        """Parse a reply body. Raises `RunError` if it was refused, filtered or truncated."""

    @property
    def EVENT_DECODER(self) -> Callable[[], EventDecoder]:
        """The decoder class for this format's streams."""

    def read_event(self, event: Json, state: Json) -> str | None:
        """Update `state`, which is empty at first, and return the event's text delta, if any."""

    def build_streamed_reply(self, state: Json, text: str) -> Json | None:
        """Return the equivalent unstreamed reply, or `None` if the terminal event is missing."""


def add_parameters(body: Json, request: ModelRequest, paths: Mapping[str, str]) -> Json:
    """Set each of the request's parameters at its path in `body`, and return `body`."""
    for name, value in request.parameters.items():
        *parents, key = paths[name].split(".")
        container = body
        for parent in parents:
            container = container.setdefault(parent, {})
        container[key] = value
    return body


def get_default_max_tokens(request: ModelRequest) -> int:
    """Return the output limit for formats that require one. It includes the thinking budget."""
    if request.default_max_tokens is not None:
        return request.default_max_tokens
    return _DEFAULT_MAX_TOKENS + get_thinking_budget(request)


def get_thinking_budget(request: ModelRequest) -> int:
    """Return `thinking.budget_tokens`, or 0 if it is not set."""
    thinking = request.parameters.get("thinking")
    return get_token_count(thinking, "budget_tokens") if isinstance(thinking, dict) else 0


def list_marked_messages(
    request: ModelRequest, system_messages: list[Json], add_mark: Callable[[Any], list[Json]]
) -> list[Json]:
    """Return all messages, with `add_mark` applied to the end of a rubric that is to be cached."""
    messages = [*system_messages, *request.messages]
    index = len(system_messages) + request.rubric_message_count - 1
    if request.cache is CacheUse.MARKED and index >= 0:
        messages[index] = {**messages[index], "content": add_mark(messages[index]["content"])}
    return messages


def build_identity_paths(*names: str) -> dict[str, str]:
    """Return the paths of top-level parameters that keep their canonical names."""
    return {name: name for name in names}


def build_string_message(role: str, text: str) -> Json:
    """Return a message whose content is a string."""
    return {"role": role, "content": text}


def get_hosted_tool(tool: LDTool, definitions: Mapping[str, Json]) -> Json:
    """Return the vendor's definition of a tool that the vendor runs.

    The flag's settings are not copied, so a flag cannot pass a URL to the vendor.
    """
    tool_type = tool.type or ""
    definition = definitions.get(re.sub(r"_(preview|[0-9_]+)$", "", tool_type))
    if definition is None:
        raise RunError(
            f"this route has no hosted tool of type {tool_type!r:.100} "
            f"(supported types: {', '.join(definitions) or 'none'})",
            "config",
        )
    return dict(definition)


def build_tool_fields(tool: LDTool) -> Json:
    """Return a tool's name and description."""
    return drop_none(name=tool.name, description=tool.description or None)


def build_tool_schema(tool: LDTool) -> Json:
    """Return the schema of a tool's arguments. Vendors require one even if it is empty."""
    return {"type": "object", "properties": {}, **(tool.parameters or {})}


def encode_tool_arguments(call: ToolCall) -> str:
    """Return a tool call's arguments as JSON text."""
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments or {})


def decode_tool_arguments(call: ToolCall) -> Json:
    """Return a tool call's arguments as an object, which is empty if they are malformed."""
    with suppress(ValueError):
        if isinstance(arguments := json.loads(encode_tool_arguments(call)), dict):
            return arguments
    return {}


def require_string(value: object) -> str:
    """Return `value`, or raise `TypeError` if it is not a `str`."""
    if not isinstance(value, str):
        raise TypeError(f"expected str, got {type(value).__name__}")
    return value

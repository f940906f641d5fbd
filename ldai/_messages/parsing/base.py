"""Dispatches each value to the first reader that recognizes its shape.

Formats nest: a LangChain message may hold Anthropic's parts. So the readers call these functions
for the content of a message, and are imported lazily.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ldai._json import to_json, to_text
from ldai._messages.binary import get_attachment_kind, hide_base64, to_readable_json
from ldai._messages.field_access import (
    Fields,
    get_fields,
    is_list,
    is_model,
    to_identifier,
    to_items,
)
from ldai._messages.parsing.builders import convert_tool_call
from ldai._messages.types import (
    MediaPart,
    Message,
    OmittedPart,
    Part,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
from ldai.errors import MisuseError
from ldai.models import ToolCall
lazy from ldai._messages.parsing.formats import (
    CONVERSATION_READERS,
    MESSAGE_READERS,
    PART_READERS,
    RESPONSE_READERS,
)

_PART_TYPES = (TextPart, ThinkingPart, ToolCallPart, ToolResultPart, MediaPart, OmittedPart)
# An item of a tool's result that has any other field is the tool's own record, not a part.
_RESULT_PART_FIELDS = frozenset(
    {"type", "kind", "id", "text", "cache_control", "citations", "annotations", "meta", "detail"}
    | {"source", "image_url", "file_id", "image", "document", "video", "inline_data", "file_data"}
    | {"filename", "file_url", "file", "title"}
)


class StepTextPart(TextPart):
    """Text that is never part of an answer: a progress note, or the JSON of an unknown part."""

    __slots__ = ()


class RefusalPart(TextPart):
    """The text of a refusal. Like `StepTextPart`, it leaves the parser as a plain `TextPart`."""

    __slots__ = ()


def mark_as_steps(parts: Iterable[Part]) -> list[Part]:
    """Return `parts` with their text excluded from the answer."""
    return [StepTextPart(part.text) if isinstance(part, TextPart) else part for part in parts]


@dataclass(slots=True)
class Choice:
    """One choice of a response, or one run of an agent.

    Attributes:
        entries: Its messages, in any format.
        stop_reason: The vendor's reason for ending, in lower case.
        usages: The vendor's token counts for each model call.
        answer: The final output, if a framework reports it separately from `entries`.
        is_agent_run: `entries` may start with the conversation that preceded the run.
    """

    entries: list[Any]
    stop_reason: str = ""
    usages: list[Any] = field(default_factory=list)
    answer: Any = None
    is_agent_run: bool = False


@lru_cache(maxsize=256)
def _find_part_readers(part_type: str) -> list[Callable[[Fields], Sequence[Part] | None]]:
    return [read for read, pattern in PART_READERS if re.fullmatch(pattern, part_type)]


@lru_cache(maxsize=256)
def _find_message_readers(
    names: tuple[str, ...],
) -> list[Callable[[Fields], Sequence[Message] | None]]:
    return [read for read, fields in MESSAGE_READERS if not fields.isdisjoint(names)]


def open_known_conversation(value: object) -> list[Any] | None:
    """Return the entries in a container of a known format, or `None`."""
    return _try_readers(CONVERSATION_READERS, get_fields(value))


def open_known_response(value: object) -> list[Choice] | None:
    """Return the choices in a response of a known format, or `None`."""
    return _try_readers(RESPONSE_READERS, get_fields(value), value)


def read_entries(entries: Iterable[Any], author: str = "user") -> list[Message]:
    """Read a conversation. `author` is the role of text that is outside any message."""
    messages: list[Message] = []
    for number, entry in enumerate(entries, 1):
        try:
            messages += read_entry(entry, author)
        except MisuseError as error:
            raise MisuseError(f"{error} (message {number})") from None
    return messages


def read_entry(entry: Any, author: str = "user") -> Sequence[Message]:
    """Read a message, or a part outside any message, as OpenAI's Responses API has them."""
    if (messages := read_message(entry)) is not None:
        return messages
    fields = get_fields(entry)
    parts = (entry,) if type(entry) in _PART_TYPES else read_known_part(fields)
    if parts is None and to_identifier(fields.get("type")):
        return [Message("item", (_describe_unknown_part(entry),))]
    if parts is None:
        raise MisuseError(
            "each message must be an LDMessage, a dict with a role and content, or a "
            f"vendor's message, got {describe_shape(entry)}"
        )
    if parts and not isinstance(parts[0], (TextPart, MediaPart)):
        author = "tool" if isinstance(parts[0], ToolResultPart) else "assistant"
    return [Message(author, tuple(parts))] if parts else []


def read_message(entry: Any) -> Sequence[Message] | None:
    """Read a message of any format, or return `None` if `entry` is no message."""
    cls = type(entry)
    if cls is Message:
        return (_validate_message(entry),)
    if cls is ToolCall:
        return (Message("assistant", convert_tool_call(entry)),)
    if cls in (tuple, list) and len(entry) == 2 and isinstance(entry[0], str):
        entry = {"type": entry[0].lower(), "content": entry[1]}  # LangChain's short form
    fields = get_fields(entry)
    return _try_readers(_find_message_readers(tuple(fields)), fields)


def read_known_part(part: Fields) -> Sequence[Part] | None:
    """Read a part of any format, or return `None` if no reader recognizes it."""
    return _try_readers(_find_part_readers(to_identifier(part.get("type"))), part)


def read_content(content: Any) -> list[Part]:
    """Read a message's content: a string, one part, or a list of parts."""
    if isinstance(content, str):
        return [TextPart(str(content))] if content else []
    if content is not None and not (is_list(content) or isinstance(content, _PART_TYPES)):
        fields = get_fields(content)
        is_record = "text" in fields and "type" not in fields and len(fields) > 1
        known = None if is_record else read_known_part(fields)
        # Anything else is the application's own data, such as a structured answer.
        return [TextPart(_describe_unknown_part(content).text)] if known is None else [*known]
    parts: list[Part] = []
    for item in to_items(content):
        if isinstance(item, str):
            parts.append(TextPart(item))
        elif type(item) in _PART_TYPES:
            parts.append(item)
        elif (known := read_known_part(get_fields(item))) is not None:
            parts += known
        elif item is not None:
            parts.append(_describe_unknown_part(item))
    return parts


def read_tool_result(
    content: Any,
    id: object = "",
    name: object = "",
    *,
    is_error: bool = False,
    from_vendor: bool = False,
) -> ToolResultPart:
    """Read a tool's result, which is either a list of parts or the tool's own data."""
    parts: list[TextPart | MediaPart] = []
    if isinstance(content, str):
        parts = [TextPart(hide_base64(content))]
    elif any(item_parts := list(map(_read_result_item, items := to_items(content)))):
        for item, known in zip(items, item_parts, strict=True):
            parts += known or [_convert_data(item, from_vendor)]
    else:
        parts = [_convert_data(content, from_vendor)]
    return ToolResultPart(tuple(parts), to_identifier(id), to_identifier(name), is_error)


def _read_result_item(item: object) -> list[TextPart | MediaPart] | None:
    if isinstance(item, (TextPart, MediaPart)):
        return [item]
    fields = get_fields(item)
    if len(fields) == 1 and "json" in fields:  # Bedrock
        return [TextPart(to_json(to_readable_json(fields["json"])))]
    is_part = (
        fields.keys() <= _RESULT_PART_FIELDS
        and not isinstance(fields.get("source"), str)
        and not fields.keys() <= {"type", "kind", "id", "title", "filename"}
        and ("text" not in fields or len(fields) == 1 or _is_text_part(fields))
    )
    if not (is_part or fields.get("kind") in _MEDIA_URL_KINDS or get_attachment_kind(fields)):
        return None
    return [
        TextPart(hide_base64(part.text)) if isinstance(part, TextPart) else part
        for part in read_known_part(fields) or ()
        if isinstance(part, (TextPart, MediaPart))
    ]


_MEDIA_URL_KINDS = ("image-url", "document-url", "audio-url", "video-url")


def _is_text_part(fields: Fields) -> bool:
    return "type" in fields and fields.keys().isdisjoint(("title", "filename", "file"))


def _try_readers[T](readers: Sequence[Callable[..., T | None]], *arguments: Any) -> T | None:
    try:
        for read in readers:
            if (result := read(*arguments)) is not None:
                return result
    except RecursionError:  # Wrappers around wrappers
        raise MisuseError("a message is nested too deeply") from None
    return None


def _validate_message(message: Message) -> Message:
    """Check a message that the application built, and normalize its `parts` and `is_raw`."""
    parts: Any = message.parts
    if not isinstance(message.role, str):
        raise MisuseError(f"Message.role must be a str, got {type(message.role).__name__}")
    if not isinstance(parts, (tuple, list)) or not all(map(_is_valid_part, parts)):
        raise MisuseError(
            "Message.parts must be a tuple of parts, such as TextPart(str) and MediaPart.from_bytes"
        )
    is_raw = message.is_raw and len(parts) == 1 and isinstance(parts[0], TextPart)
    if type(parts) is tuple and is_raw == message.is_raw:
        return message
    return Message(message.role, tuple(parts), is_raw, message.name)


def _is_valid_part(part: object) -> bool:
    match part:
        case TextPart(str()) | ThinkingPart(str()) | ToolCallPart(str()) | OmittedPart(str()):
            return True
        case ToolResultPart(tuple(items)):
            return all(isinstance(i, (TextPart, MediaPart)) and _is_valid_part(i) for i in items)
    return isinstance(part, MediaPart) and isinstance(part.data, bytes | None)


def _convert_data(value: object, from_vendor: bool) -> TextPart:
    return TextPart(to_text(to_readable_json(value, from_vendor=from_vendor)))


def _describe_unknown_part(part: object) -> StepTextPart:
    return StepTextPart(to_text(to_readable_json(part, from_vendor=True)))


def describe_shape(value: object) -> str:
    """Name a value's type and fields for an error message, without their content."""
    names = ", ".join(f"{name:.30}" for name in list(get_fields(value))[:8])
    return f"{type(value).__name__} with the fields {names}" if names else type(value).__name__


def list_entries(conversation: Any) -> list[Any]:
    """Return a conversation's entries, or raise `MisuseError` if it is not an iterable of them."""
    is_single = isinstance(conversation, (str, bytes, Mapping)) or is_model(conversation)
    if is_single or not isinstance(conversation, Iterable):
        raise MisuseError(f"expected a list of messages, got {describe_shape(conversation)}")
    return list(conversation)

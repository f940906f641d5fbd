"""Builds parts from the fields that several formats have in common."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ldai._json import to_text
from ldai._messages.binary import to_readable_json
from ldai._messages.field_access import (
    Fields,
    get_fields,
    get_first_field,
    to_identifier,
    to_items,
)
from ldai._messages.types import (
    MediaKind,
    MediaPart,
    Part,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
    decode_base64,
    get_media_kind,
)
from ldai.errors import MisuseError
from ldai.models import ToolCall


def build_system_entries(system: object) -> list[Any]:
    """Return the entry for a request's separate system prompt, if it has one."""
    content = get_fields(system).get("parts", system)
    return [{"role": "system", "content": content}] if system else []


def build_tool_call(
    name: object, arguments: object, id: object = "", *, is_hosted: bool = False
) -> ToolCallPart:
    """Build a call from a vendor's fields, or raise `MisuseError` if it has no name."""
    if not (name := to_identifier(name)):
        raise MisuseError("a tool call has no name")
    return ToolCallPart(name, to_readable_json(arguments), to_identifier(id), is_hosted)


def read_listed_call(call: object) -> ToolCallPart:
    """Read an item of a message's `tool_calls`, in OpenAI's shape or as a flat record."""
    if not (fields := get_fields(call)):
        raise MisuseError(f"each of tool_calls must be a dict, got {type(call).__name__}")
    function = get_fields(get_first_field(fields, "function", "custom")) or fields
    return build_tool_call(
        get_first_field(function, "name", "tool_name"),
        get_first_field(function, "arguments", "args", "input"),
        get_first_field(fields, "call_id", "tool_call_id", "id"),
    )


def convert_tool_call(call: ToolCall) -> tuple[Part, ...]:
    """Convert a `ToolCall` to a call part, followed by its result if it has one."""
    part = build_tool_call(call.name, call.arguments, call.id)
    result: object = call.result
    if result is None and not call.is_error:
        return (part,)
    if not isinstance(result, MediaPart):
        result = TextPart(result if isinstance(result, str) else to_text(to_readable_json(result)))
    return part, ToolResultPart((result,), part.id, part.name, bool(call.is_error))


def build_thinking(summary: object) -> ThinkingPart:
    """Build a thinking part from a string, or from a list of strings or text parts."""
    texts = [
        item if isinstance(item, str) else get_fields(item).get("text")
        for item in to_items(summary)
    ]
    return ThinkingPart("\n".join(text for text in texts if isinstance(text, str)))


def build_document(text: str, title: object = "") -> TextPart:
    """Build the part for an attached document that is plain text."""
    title = to_identifier(title)
    return TextPart(f"[document{title and ' '}{title}]\n{text}")


def build_media(
    kind: MediaKind,
    *,
    data: object = None,
    url: object = None,
    mime_type: object = "",
    name: object = "",
    detail: object = "",
) -> MediaPart | TextPart:
    """Build the part for an attachment.

    Args:
        kind: Used if neither `mime_type` nor the content tells the kind.
        data: Bytes, base64 or a data URL.
        url: A URL or a data URL.
        mime_type: The declared MIME type.
        name: The file name or title.
        detail: OpenAI's `detail` setting.

    Returns:
        The text of a plain-text file, else a media part. That has no content if `data` is invalid.
    """
    mime_type = to_identifier(mime_type)
    if isinstance(data, str) and data.startswith(("data:", "https://", "http://")):
        data, url = None, data
    if isinstance(data, str):
        data = decode_base64(data)
    if data and isinstance(data, (bytes, bytearray)):
        media = MediaPart.from_bytes(bytes(data), mime_type)
    elif url and isinstance(url, str):
        media = MediaPart.from_url(url, mime_type)
    else:
        media = MediaPart(get_media_kind(mime_type), mime_type)
    if media.data and media.mime_type.startswith("text/"):
        return build_document(media.data.decode(errors="replace"), name)
    return replace(
        media,
        kind=media.kind if media.mime_type else kind,
        name=to_identifier(name),
        detail=to_identifier(detail),
    )


def join_text_parts(parts: Iterable[Part]) -> list[Part]:
    """Join adjacent text parts without a separator, for a vendor that splits mid-sentence."""
    joined: list[Part] = []
    texts: list[str] = []
    for part in [*parts, None]:
        if type(part) is TextPart:
            texts.append(part.text)
            continue
        if text := "".join(texts):
            joined.append(TextPart(text))
        if part is not None:
            joined.append(part)
        texts = []
    return joined


def get_stop_reason(fields: Fields) -> str:
    """Return the reason that a response, a choice or a message gives for ending, or ""."""
    metadata = get_fields(fields.get("response_metadata"))  # LangChain
    reason = get_first_field(metadata | fields, "finish_reason", "stop_reason", "done_reason")
    return to_identifier(reason).lower() or get_status(metadata)


def get_status(fields: Fields) -> str:
    """Return the status of an OpenAI Responses object, or its reason for being incomplete."""
    reason = get_fields(fields.get("incomplete_details")).get("reason")
    return to_identifier(reason or fields.get("status"))

"""The formats of tracing tools and data sets: OpenTelemetry, OpenInference, deepeval, ShareGPT."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ldai._json import to_text
from ldai._messages.binary import hide_base64
from ldai._messages.field_access import Fields, get_fields, get_first_field, to_identifier, to_items
from ldai._messages.parsing.base import Choice, read_entry, read_message, read_tool_result
from ldai._messages.parsing.builders import (
    build_media,
    build_system_entries,
    build_tool_call,
    convert_tool_call,
    read_listed_call,
)
from ldai._messages.parsing.tool_calls import read_tool_calls
from ldai._messages.types import Message, Part, TextPart, get_canonical_role, get_media_kind
from ldai.errors import MisuseError


def read_opentelemetry_part(part: Fields) -> Sequence[Part] | None:
    match part:
        case {"type": "text" | "transcription", "content": str(text)}:
            return [TextPart(text)]
        case {"type": "tool_call_response" | "server_tool_call_response"}:
            content = get_first_field(part, "response", "result", "server_tool_call_response")
            return [read_tool_result(content, part.get("id"), part.get("name"))]
        case {"type": "blob" | "uri" | "binary" | "image-url"} | {
            "type": "file",
            "modality": _,
        }:
            media = build_media(
                get_media_kind(to_identifier(part.get("modality", part["type"]))),
                data=part.get("content"),
                url=get_first_field(part, "uri", "url"),
                mime_type=get_first_field(part, "mime_type", "media_type"),
            )
            return [media]
    return None


def open_opentelemetry_conversation(container: Fields) -> list[Any] | None:
    if (messages := _decode_attribute(container, "gen_ai.input.messages")) is None:
        return None
    system = _decode_attribute(container, "gen_ai.system_instructions")
    return build_system_entries(system) + to_items(messages)


def open_opentelemetry_response(response: Fields, value: Any) -> list[Choice] | None:
    if (messages := _decode_attribute(response, "gen_ai.output.messages")) is None:
        return None
    return [
        Choice([message], to_identifier(get_fields(message).get("finish_reason")))
        for message in to_items(messages)
    ] or [Choice([], "no choices")]


def _decode_attribute(attributes: Fields, name: str) -> Any:
    # An exporter without structured attributes writes JSON text.
    if isinstance(value := attributes.get(name), str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def read_openinference_message(entry: Fields) -> Sequence[Message] | None:
    """Read a message as Phoenix exports it, with nested or with dotted keys."""
    message = _unwrap_fields(entry, "message")
    if "role" not in message or not ("message.role" in entry or len(entry) == 1):
        return None
    if contents := message.pop("contents", None):
        message["content"] = list(map(_convert_content, _to_indexed_items(contents)))
    calls = [_unwrap_fields(c, "tool_call") for c in _to_indexed_items(message.get("tool_calls"))]
    if name := message.get("function_call_name"):
        calls.append({"name": name, "arguments": message.get("function_call_arguments_json")})
    return read_message({**message, "tool_calls": calls or None})


def _unwrap_fields(value: object, wrapper: str) -> Fields:
    """Return the fields under `wrapper`, with dotted keys expanded to nested dicts."""
    nested: Fields = {}
    for key, item in get_fields(value).items():
        *parents, name = key.split(".")
        target = nested
        for parent in parents:
            target[parent] = get_fields(target.get(parent))
            target = target[parent]
        target[name] = item
    return get_fields(nested.get(wrapper)) or nested


def _to_indexed_items(value: object) -> list[Any]:
    """Return a list's items. Dotted keys such as `contents.0.text` expand to a dict of indices."""
    fields = get_fields(value)
    if fields and all(key.isdecimal() and len(key) < 10 for key in fields):
        return [fields[key] for key in sorted(fields, key=int)]
    return to_items(value)


def _convert_content(value: object) -> object:
    content = _unwrap_fields(value, "message_content")
    match content.get("type"):
        case "image":
            return build_media(
                "image", url=_unwrap_fields(content.get("image"), "image").get("url")
            )
        case "tool_use":
            return read_listed_call(_unwrap_fields(value, "tool_call"))
    return content


def read_deepeval_message(entry: Fields) -> Sequence[Message] | None:
    """Read a turn, whose retrieved passages and tool calls precede its text."""
    if "role" not in entry:
        return None
    messages = []
    if passages := entry.get("retrieval_context"):
        content = [{"type": "text", "text": to_text(item)} for item in to_items(passages)]
        result = read_tool_result(content, name="retrieval_context")
        messages.append(Message("tool", (result,)))
    for call in read_tool_calls(entry.get("tools_called", ()), "tools_called"):
        # The tool has already run, so a call with no recorded output is not the answer.
        part = build_tool_call(call.name, call.arguments, call.id, is_hosted=True)
        parts = (part,) if call.result is None else convert_tool_call(call)
        messages.append(Message("assistant", parts))
    turn = {"role": entry["role"], "content": entry.get("content", "")}
    return [*messages, *read_entry(turn)]


def open_deepeval_conversation(container: Fields) -> list[Any] | None:
    turns = container.get("turns")
    return turns if isinstance(turns, list) else None


def read_sharegpt_message(entry: Fields) -> Sequence[Message] | None:
    if "value" not in entry:
        return None
    role, value = to_identifier(entry["from"]), entry["value"]
    if role != "function_call":
        return read_message({"role": get_canonical_role(role), "content": value})
    try:
        calls = to_items(json.loads(value) if isinstance(value, str) else value)
        return [Message("assistant", tuple(map(read_listed_call, calls)))]
    except ValueError, RecursionError, MisuseError:
        return [Message("assistant", (TextPart(hide_base64(to_text(value))),))]


def open_sharegpt_conversation(container: Fields) -> list[Any] | None:
    if not isinstance(turns := container.get("conversations"), list):
        return None
    return build_system_entries(container.get("system")) + turns

"""Converts a sample to and from JSON values.

    {"input": str | [message], "output": str | message,
     "expected"?, "documents"?, "expected_tools"?, "variables"?, "is_conversation"?}

A message is `{"role", "content": str}` or `{"role", "parts": [part]}`, with an optional "name". A
string in place of the first message is a raw input. A part has a "type", and the fields of its
class that are set. A media part has the "sha256" of its data in place of the data.
"""

import binascii
import json
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any
lazy from hashlib import sha256

from ldai._messages.binary import to_readable_json
from ldai._messages.sample import Sample, read_text_history
from ldai._messages.types import (
    MediaPart,
    Message,
    OmittedPart,
    Part,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
    decode_base64,
)
from ldai.errors import MisuseError
lazy from ldai._template_data import to_template_json

type MediaSink = MutableMapping[str, bytes]
type MediaSource = Mapping[str, bytes] | None


def dump_sample(sample: Sample, media: MediaSink) -> dict[str, Any]:
    """Return `sample` as JSON values, and add its media's data to `media`. It has no workspace."""
    input: Any = sample.text_history
    output: Any = sample.output
    if not sample.is_string_pair:
        if input is None:
            input = _dump_history(sample.messages[:-1], media)
        elif not isinstance(input, str):
            input = [_dump_text_message(role, text) for role, text in input]
        response = _dump_message(sample.response, media)
        is_text = response.keys() == {"role", "content"} and not sample.is_conversation
        output = response["content"] if is_text else response
    data = {"input": input, "output": output}
    if sample.expected is not None:
        data["expected"] = (
            sample.expected if isinstance(sample.expected, str) else [*sample.expected]
        )
    if sample.has_documents:
        data["documents"] = list(sample.documents)
    if sample.expected_tools is not None:
        calls = sample.expected_tools
        data["expected_tools"] = [_drop_unset(name=c.name, arguments=c.arguments) for c in calls]
    if sample.variables:
        data["variables"] = dump_variables(sample.variables)
    if sample.is_conversation:
        data["is_conversation"] = True
    return data


def load_sample(data: Mapping[str, Any], media: MediaSource) -> Sample:
    """Load what `dump_sample` returned. Other keys of `data` are ignored.

    Args:
        data: The stored sample.
        media: The data of each media file, by hash. With `None`, media parts have no data.

    Raises:
        ValueError: A field is invalid, or `media` lacks a file.
    """
    if not isinstance(data, Mapping):
        raise ValueError(f"a stored sample must be an object, got {type(data).__name__}")
    input: Any = data.get("input")
    output = data.get("output")
    # `Sample` reads plain chat messages fastest, but would drop the part of an empty one.
    turns = read_text_history(input)
    if turns is None or not (isinstance(turns, str) or all(text for _, text in turns)):
        input = _load_messages(input, media)
    if not isinstance(output, str):
        output = _load_message(output, media, "output")
    fields = {n: data.get(n) for n in ("expected", "documents", "variables", "expected_tools")}
    try:
        if not data.get("is_conversation"):
            return Sample(input, output, **fields)
        history = _load_messages([input], media) if isinstance(input, str) else input
        return Sample.from_conversation([*history, output], **fields)
    except MisuseError as error:
        raise ValueError(str(error)) from None


def dump_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return `variables` as the JSON values that a template sees."""
    return json.loads(to_template_json(dict(variables)))  # type: ignore[no-any-return]


def _dump_history(history: Sequence[Message], media: MediaSink) -> str | list[Any]:
    stored: list[Any] = [_dump_message(message, media) for message in history]
    if history and history[0].is_raw:
        return [history[0].text, *stored[1:]] if len(stored) > 1 else history[0].text
    return stored


def _dump_message(message: Message, media: MediaSink) -> dict[str, Any]:
    data = {"role": message.role, "name": message.name} if message.name else {"role": message.role}
    match message.parts:
        case [TextPart(text)]:
            return {**data, "content": text}
    return {**data, "parts": [_dump_part(part, media) for part in message.parts]}


def _dump_text_message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": text} if text else {"role": role, "parts": []}


def _load_messages(data: Any, media: MediaSource) -> tuple[Message, ...]:
    if not isinstance(data, (list, tuple)):
        raise ValueError(f"input must be a string or a list of messages, got {type(data).__name__}")
    return tuple(
        Message("user", (TextPart(item),), is_raw=True)
        if index == 0 and isinstance(item, str)
        else _load_message(item, media, f"input[{index}]")
        for index, item in enumerate(data)
    )


def _drop_unset(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None and value != ""}


def _dump_part(part: Part, media: MediaSink) -> dict[str, Any]:
    match part:
        case TextPart():
            return {"type": "text", "text": part.text}
        case ThinkingPart():
            return {"type": "thinking", "text": part.text}
        case OmittedPart():
            return {"type": "omitted", "description": part.description}
        case ToolCallPart():
            data = _drop_unset(id=part.id, is_hosted=part.is_hosted or None)
            arguments = to_readable_json(part.arguments)
            return {"type": "tool_call", "name": part.name, "arguments": arguments, **data}
        case ToolResultPart():
            data = _drop_unset(id=part.id, name=part.name, is_error=part.is_error or None)
            return {
                "type": "tool_result",
                "parts": [_dump_part(p, media) for p in part.parts],
                **data,
            }
        case MediaPart():
            data = _drop_unset(
                mime_type=part.mime_type, url=part.url, name=part.name, detail=part.detail
            )
            if part.data:
                media[part.sha256], data["sha256"] = part.data, part.sha256
            return {"type": "media", "kind": part.kind, **data}


def _load_message(data: Any, media: MediaSource, location: str) -> Message:
    parts: tuple[Part, ...]
    match data:
        case {"role": str(role), "content": str(text)}:
            parts = (TextPart(text),)
        case {"role": str(role), "parts": list(items)}:
            parts = tuple([_load_part(item, media, location) for item in items])
        case _:
            raise ValueError(f"{location} must be a message with a role, and content or parts")
    return Message(role, parts, name=_get_string(data, "name", location))


def _load_part(data: Any, media: MediaSource, location: str) -> Part:
    match data:
        case {"type": "thinking", "text": str(text)}:
            return ThinkingPart(text)
        case {"type": "omitted", "description": str(description)}:
            return OmittedPart(description)
        case {"type": "tool_call", "name": str(name)}:
            id = _get_string(data, "id", location)
            return ToolCallPart(name, data.get("arguments"), id, data.get("is_hosted") is True)
        case {"type": "tool_result", "parts": list(items)}:
            parts = tuple([_load_content_part(item, media, location) for item in items])
            id, name = _get_string(data, "id", location), _get_string(data, "name", location)
            return ToolResultPart(parts, id, name, data.get("is_error") is True)
    return _load_content_part(data, media, location)


def _load_content_part(data: Any, media: MediaSource, location: str) -> TextPart | MediaPart:
    match data:
        case {"type": "text", "text": str(text)}:
            return TextPart(text)
        case {"type": "media", "kind": "image" | "file" | "audio" | "video" as kind}:
            hash, mime_type, url, name, detail = (
                _get_string(data, key, location)
                for key in ("sha256", "mime_type", "url", "name", "detail")
            )
            content = media.get(hash) if hash and media is not None else None
            if hash and media is not None and content is None:
                raise ValueError(
                    f"{location} refers to the media file {hash:.64}, which is missing"
                )
            return MediaPart(kind, mime_type, content, url or None, name, detail)
    part_type = data.get("type") if isinstance(data, Mapping) else type(data).__name__
    raise ValueError(f"{location} has an invalid part of type {part_type!r:.40}")


def _get_string(data: Mapping[str, Any], key: str, location: str) -> str:
    if not isinstance(value := data.get(key, ""), str):
        raise ValueError(f"{location}: {key} must be a string, got {type(value).__name__}")
    return value


def get_media_hashes(data: Mapping[str, Any]) -> list[str]:
    """Return the hash of each media file that a stored sample refers to, once."""
    hashes: dict[str, None] = {}
    stack = [data.get("output"), data.get("input")]
    while stack:
        match stack.pop():
            case list(items) | {"parts": list(items)}:
                stack += reversed(items)
            case {"type": "media", "sha256": str(hash)}:
                hashes[hash] = None
    return list(hashes)


def encode_media(media: Mapping[str, bytes]) -> dict[str, str]:
    """Encode each file of `media` in base64, for a JSON container."""
    return {hash: binascii.b2a_base64(data, newline=False).decode() for hash, data in media.items()}


def decode_media(value: object) -> dict[str, bytes]:
    """Decode what `encode_media` returned, or raise `ValueError` if a file has another hash."""
    if not isinstance(value, Mapping):
        raise ValueError(f"media must be an object, got {type(value).__name__}")
    media = {}
    for hash, text in value.items():
        data = decode_base64(text) if isinstance(text, str) else None
        if data is None or sha256(data).hexdigest() != hash:
            raise ValueError(f"the media file {hash!s:.64} is corrupt: its SHA-256 hash differs")
        media[hash] = data
    return media

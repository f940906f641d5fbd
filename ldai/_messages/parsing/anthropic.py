"""The content blocks of Anthropic's Messages API and of Amazon Bedrock's Converse API."""

from collections.abc import Sequence
from typing import Any

from ldai._messages.field_access import Fields, get_fields, to_identifier, to_items
from ldai._messages.parsing.base import Choice, read_content, read_tool_result
from ldai._messages.parsing.builders import (
    build_document,
    build_media,
    build_thinking,
    build_tool_call,
    get_stop_reason,
    join_text_parts,
)
from ldai._messages.types import MediaKind, Message, Part, TextPart, ThinkingPart


def read_anthropic_part(part: Fields) -> Sequence[Part] | None:
    match part:
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use"}:
            return [build_tool_call(part.get("name"), part.get("input"), part.get("id"))]
        case {"type": str(block_type), "tool_use_id": id} if block_type.endswith("tool_result"):
            content = part.get("content")
            is_hosted = block_type != "tool_result"
            content_type = to_identifier(get_fields(content).get("type")) if is_hosted else ""
            result = read_tool_result(
                content,
                id,
                is_error=part.get("is_error") is True or content_type.endswith("result_error"),
                from_vendor=is_hosted,
            )
            return [result]
        case {"type": "thinking" | "redacted_thinking"}:
            return [build_thinking(part.get("thinking") or part.get("content"))]
        case {"type": "image" | "document", "source": source}:
            return [_read_anthropic_attachment(part, get_fields(source))]
    return None


def _read_anthropic_attachment(part: Fields, source: Fields) -> Part:
    title = part.get("title")
    match source:
        case {"type": "text", "data": str(text)}:
            return build_document(text, title)
        case {"type": "content", "content": content}:
            return build_document(read_tool_result(content).text, title)
    is_image = part["type"] == "image"
    return build_media(
        "image" if is_image else "file",
        data=source.get("data"),
        url=source.get("url"),
        mime_type=source.get("media_type", "" if is_image else "application/pdf"),
        name=title,
    )


_TEXT_DOCUMENT_FORMATS = ("txt", "md", "csv", "html")
_BEDROCK_MEDIA: dict[str, MediaKind] = {
    "image": "image",
    "audio": "audio",
    "video": "video",
    "document": "file",
}


def read_bedrock_part(part: Fields) -> Sequence[Part] | None:
    """Read a content block of Converse, in which the name of the only field is its type."""
    if len(part) != 1:
        return None
    ((block_type, value),) = part.items()
    block = get_fields(value)
    match block_type:
        case "tool_use":
            id = block.get("tool_use_id")
            return [build_tool_call(block.get("name"), block.get("input"), id)]
        case "tool_result":
            content, id = block.get("content"), block.get("tool_use_id")
            is_error = block.get("status") == "error"
            return [read_tool_result(content, id, is_error=is_error)]
        case "reasoning_content":
            text = get_fields(block.get("reasoning_text")).get("text", block.get("text"))
            return [ThinkingPart(value) if isinstance(value, str) else build_thinking(text)]
        case "citations_content":
            return join_text_parts(read_content(block.get("content")))
        case "guard_content":
            text = get_fields(block.get("text")).get("text")
            return [TextPart(text)] if isinstance(text, str) else read_bedrock_part(block)
        case "cache_point":
            return []
        case _ if block_type in _BEDROCK_MEDIA and "source" in block:
            return [_read_bedrock_attachment(_BEDROCK_MEDIA[block_type], block)]
    return None


def _read_bedrock_attachment(kind: MediaKind, block: Fields) -> Part:
    source, name = get_fields(block["source"]), block.get("name")
    if "text" in source or "content" in source:
        result = read_tool_result(source.get("text", source.get("content")))
        return build_document(result.text, name)
    format = to_identifier(block.get("format"))
    family = "text" if format in _TEXT_DOCUMENT_FORMATS else kind.replace("file", "application")
    return build_media(kind, data=source.get("bytes"), mime_type=f"{family}/{format}", name=name)


def read_bedrock_message(entry: Fields) -> Sequence[Message] | None:
    """Read a reply with citations, whose text is split at each citation."""
    content = entry.get("content")
    if type(content) is not list or entry.get("role") != "assistant":
        return None
    if not any(type(block) is dict and "citationsContent" in block for block in content):
        return None
    return [Message("assistant", tuple(join_text_parts(read_content(content))))]


def open_bedrock_response(response: Fields, value: Any) -> list[Choice] | None:
    if message := get_fields(response.get("output")).get("message"):
        return [Choice([message], get_stop_reason(response), to_items(response.get("usage")))]
    return None

"""OpenAI's Chat Completions and Responses formats, and the OpenAI Agents SDK."""

from collections.abc import Sequence
from typing import Any

from ldai._json import to_text
from ldai._messages.binary import to_readable_json
from ldai._messages.field_access import (
    Fields,
    get_fields,
    get_first_field,
    get_public_fields,
    to_identifier,
    to_items,
)
from ldai._messages.parsing.base import (
    Choice,
    RefusalPart,
    describe_shape,
    list_entries,
    mark_as_steps,
    read_content,
    read_entry,
    read_known_part,
    read_message,
    read_tool_result,
)
from ldai._messages.parsing.builders import (
    build_media,
    build_system_entries,
    build_thinking,
    build_tool_call,
    get_status,
    get_stop_reason,
    join_text_parts,
    read_listed_call,
)
from ldai._messages.types import (
    CANONICAL_ROLES,
    MediaPart,
    Message,
    Part,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
    get_canonical_role,
)
from ldai.errors import MisuseError

_PDF = "application/pdf"
_BODY_FIELDS = frozenset(("content", "tool_calls", "function_call", "refusal", "audio"))
_BUILTIN_ARGUMENT_FIELDS = (
    "arguments",
    "input",
    "action",
    "actions",
    "queries",
    "code",
    "operation",
)


def read_chat_part(part: Fields) -> Sequence[Part] | None:
    match part:
        case {"type": "text", "text": str(text)}:
            return [TextPart(text)]
        case {"type": "refusal", "refusal": str(text)}:
            return [RefusalPart(text)]
        case {"type": "image_url"}:
            fields = get_fields(image := part.get("image_url")) or {"url": image}
            return [build_media("image", url=fields.get("url"), detail=fields.get("detail"))]
        case {"type": "document_url"}:  # Mistral
            return [build_media("file", url=part.get("document_url"), mime_type=_PDF)]
        case {"type": "file", "file": file}:
            fields = get_fields(file)
            data, name = fields.get("file_data"), fields.get("filename")
            return [build_media("file", data=data, name=name)]
        case {"type": "input_audio" | "output_audio" | "audio_url"}:
            transcript = part.get("transcript")
            return [TextPart(transcript) if isinstance(transcript, str) else MediaPart("audio")]
        case {"type": "input_video" | "video_url"}:
            return [MediaPart("video")]
    return None


def read_chat_message(entry: Fields) -> Sequence[Message] | None:
    """Read a message with a `role` and `content`, which most other formats share."""
    if not isinstance(entry.get("role"), str):
        return None
    role = to_identifier(entry["role"])
    if _BODY_FIELDS.isdisjoint(entry):
        return _read_without_content(role, entry)
    canonical_role = get_canonical_role(role)
    content = entry.get("content")
    if canonical_role == "tool":
        return [Message(role, _read_tool_content(content, entry))]
    parts = read_content(content)
    # Anthropic splits its text at each citation.
    if len(parts) > 1 and any(get_fields(part).get("citations") for part in to_items(content)):
        parts = join_text_parts(parts)
    if len(entry) > 2 or content is None:
        parts = _add_other_fields(parts, entry)
    name = to_identifier(entry.get("name")) if canonical_role == "assistant" else ""
    return [Message(role, tuple(parts), name=name)]


def _read_tool_content(content: Any, entry: Fields) -> tuple[Part, ...]:
    if not isinstance(content, str):
        wrapped = [read_known_part(get_fields(item)) for item in to_items(content)]
        if any(parts and isinstance(parts[0], ToolResultPart) for parts in wrapped):
            return tuple(read_content(content))
    result = read_tool_result(
        content,
        get_first_field(entry, "tool_call_id", "call_id", "tool_use_id"),
        get_first_field(entry, "name", "tool_name"),
        is_error=entry.get("is_error") is True or entry.get("status") == "error",
    )
    return (result,)


def _read_without_content(role: str, entry: Fields) -> Sequence[Message] | None:
    """Read a message that is empty, or that has its text under another name."""
    if role.lower() not in CANONICAL_ROLES:
        return None
    if isinstance(text := get_first_field(entry, "text", "message", "value"), str):
        return [Message(role, (TextPart(text),))]
    parts = _add_other_fields([], entry)
    metadata_fields = ("role", "name", "id", "type", "tool_call_id", "status")
    if not parts and any(value for name, value in entry.items() if name not in metadata_fields):
        raise MisuseError(f"a message has a role but no content: {describe_shape(entry)}")
    return [Message(role, tuple(parts))]


def open_chat_conversation(container: Fields) -> list[Any] | None:
    if "messages" not in container:
        return None
    # Anthropic's and Bedrock's requests have the system prompt beside the messages.
    return build_system_entries(container.get("system")) + list_entries(container["messages"])


def open_chat_response(response: Fields, value: Any) -> list[Choice] | None:
    if "choices" in response:
        choices = [_read_choice(get_fields(item)) for item in to_items(response["choices"])]
    elif "message" in response and read_message(response["message"]):
        # One choice, or Ollama's response, whose token counts are top-level fields.
        return [Choice([response["message"]], get_stop_reason(response), [response])]
    elif "message" in get_fields(response.get("error")):  # A gateway's error, with status 200
        choices = [Choice([], "error")]
    elif "choices" in get_public_fields(value):  # A gateway sends null if its provider failed.
        choices = []
    else:
        return None
    choices = choices or [Choice([], "no choices")]
    choices[0].usages = to_items(response.get("usage"))
    return choices


def _add_other_fields(parts: list[Part], message: Fields) -> list[Part]:
    """Add the thinking, refusal, media and tool calls that a message has beside its content."""
    thinking = get_first_field(message, "reasoning_content", "reasoning", "thinking")
    if thinking and isinstance(thinking, str):
        parts.insert(0, ThinkingPart(thinking))
    if message.get("phase") == "commentary":
        parts = mark_as_steps(parts)
    if refusal := message.get("refusal"):
        parts.append(RefusalPart(to_text(refusal)))
    if audio := message.get("audio"):
        transcript = to_identifier(get_fields(audio).get("transcript"))
        parts.append(TextPart(transcript) if transcript else MediaPart("audio"))
    for image in to_items(message.get("images")):  # Ollama and OpenRouter
        fields = get_fields(image)
        url = get_fields(fields.get("image_url")).get("url")
        parts.append(build_media("image", data=fields.get("value", image), url=url))
    if "tool_calls" in message or "function_call" in message:
        listed = to_items(message.get("tool_calls")) + to_items(message.get("function_call"))
        calls = list(map(read_listed_call, listed))
        if parts:  # LangChain lists a call both here and in the content.
            ids = {call.id for call in calls if call.id}
            parts = [p for p in parts if not (isinstance(p, ToolCallPart) and p.id in ids)]
        parts += calls
    return parts


def _read_choice(choice: Fields) -> Choice:
    if "delta" in choice:
        raise MisuseError("expected a whole response, got one chunk of a stream")
    message = get_first_field(choice, "message", "text")
    if message is None and choice.keys().isdisjoint(("finish_reason", "index")):
        raise MisuseError("the response's choices have no message; pass other data as JSON text")
    if isinstance(message, str):
        message = {"role": "assistant", "content": message}
    is_empty = not any(value for name, value in get_fields(message).items() if name != "role")
    return Choice([] if is_empty else [message], get_stop_reason(choice))


def read_responses_part(part: Fields) -> Sequence[Part] | None:
    match part:
        case {"type": "input_text" | "output_text" | "summary_text", "text": str(text)}:
            return [TextPart(text)]
        case {"type": "input_image" | "computer_screenshot"}:
            return [build_media("image", url=part.get("image_url"), detail=part.get("detail"))]
        case {"type": "input_file"}:
            data, url = part.get("file_data"), part.get("file_url")
            # The API takes only PDFs by URL.
            mime_type, name = _PDF if url else "", part.get("filename")
            return [build_media("file", data=data, url=url, mime_type=mime_type, name=name)]
        case {"type": "image_generation_call"}:
            return [build_media("image", data=part.get("result"))]
        case {"type": "reasoning"}:  # LangChain's and the AI SDK's block has the same type.
            text = get_first_field(part, "reasoning", "text")
            return [build_thinking(text or part.get("content") or part.get("summary"))]
        case {"type": "function_call" | "custom_tool_call"}:
            return [read_listed_call(part)]
        case {"type": str(item_type)} if item_type.endswith("_call_output"):
            id = get_first_field(part, "call_id", "id")
            is_error = part.get("status") == "failed"
            return [read_tool_result(part.get("output"), id, is_error=is_error)]
        case {"type": str(item_type)} if item_type.endswith("_call"):
            return _read_builtin_call(item_type.removesuffix("_call"), part)
    return None


def _read_builtin_call(tool_type: str, item: Fields) -> Sequence[Part]:
    arguments = get_first_field(item, *_BUILTIN_ARGUMENT_FIELDS)
    # A hosted tool has no `call_id`, since the application does not answer it.
    call = build_tool_call(
        item.get("name") or tool_type,
        to_readable_json(arguments, from_vendor="name" not in item),
        get_first_field(item, "call_id", "id"),
        is_hosted="call_id" not in item,
    )
    output = get_first_field(item, "error", "output", "outputs", "results")
    is_error = "error" in item or item.get("status") == "failed"
    if not call.is_hosted or (output is None and not is_error):
        return [call]
    read_result = read_tool_result
    return [call, read_result(output, call.id, call.name, is_error=is_error, from_vendor=True)]


def open_responses_conversation(container: Fields) -> list[Any] | None:
    """Read a request. Gemini's Interactions API has the same shape."""
    system = get_first_field(container, "instructions", "system_instruction")
    if "input" not in container or not (system or "model" in container):
        return None
    entries = container["input"]
    if isinstance(entries, str):
        entries = {"role": "user", "content": entries}
    return build_system_entries(system) + to_items(entries)


def open_responses_response(response: Fields, value: Any) -> list[Choice] | None:
    output = response.get("output")
    if not isinstance(output, list) or not all("type" in get_fields(item) for item in output):
        return None
    return [Choice(list(output), get_status(response), to_items(response.get("usage")))]


def read_agents_message(entry: Fields) -> Sequence[Message] | None:
    name = to_identifier(getattr(entry.get("agent"), "name", None))
    return [
        Message(message.role, message.parts, name=name if message.role == "assistant" else "")
        for message in read_entry(entry["raw_item"], "assistant")
    ]


def open_agents_response(response: Fields, value: Any) -> list[Choice] | None:
    if "new_items" not in response:
        return None
    usages = [get_fields(call).get("usage") for call in to_items(response.get("raw_responses"))]
    items, answer = to_items(response["new_items"]), response.get("final_output")
    return [Choice(items, "", usages, answer, is_agent_run=True)]

"""The formats of agent frameworks: LangChain, pydantic-ai, AutoGen, LlamaIndex and the AI SDK."""

from collections.abc import Sequence
from typing import Any

from ldai._json import to_text
from ldai._messages.field_access import Fields, get_fields, get_first_field, to_identifier, to_items
from ldai._messages.parsing.base import (
    Choice,
    mark_as_steps,
    open_known_response,
    read_content,
    read_known_part,
    read_message,
    read_tool_result,
)
from ldai._messages.parsing.builders import (
    build_document,
    build_media,
    build_thinking,
    build_tool_call,
    get_stop_reason,
    read_listed_call,
)
from ldai._messages.types import (
    CANONICAL_ROLES,
    MediaKind,
    Message,
    Part,
    TextPart,
    ToolResultPart,
    get_media_kind,
)


def unwrap_langchain_dump(entry: Fields) -> Fields:
    """Return a message's fields from inside `dumpd`'s or `messages_to_dict`'s wrapper."""
    if "lc" in entry:
        class_name = to_identifier(to_items(entry.get("id") or "")[-1]).removesuffix("Message")
        return {"type": class_name, **get_fields(entry.get("kwargs"))}
    if len(entry) == 2 and "type" in entry and (data := get_fields(entry.get("data"))):
        return {"type": entry["type"], **data}
    return entry


def build_run(entries: list[Any], answer: Any = None) -> Choice:
    """Build the choice for an agent's messages, each of which may have its own token counts."""
    messages = [unwrap_langchain_dump(get_fields(entry)) for entry in entries]
    usages = [get_first_field(m, "usage_metadata", "usage", "models_usage") for m in messages]
    stop_reason = get_stop_reason(messages[-1]) if messages else ""
    return Choice(entries, stop_reason, usages, answer, is_agent_run=True)


def read_langchain_part(part: Fields) -> Sequence[Part] | None:
    """Read a standard content block. MCP's and the Interactions API's media have its shape."""
    match part:
        case {"type": "server_tool_call", "server_tool_call": arguments}:  # OpenTelemetry
            return [build_tool_call(part.get("name"), arguments, part.get("id"), is_hosted=True)]
        case {"type": "tool_call" | "invalid_tool_call" | "server_tool_call"}:
            return [read_listed_call(part)]
        case {"type": "server_tool_result"}:
            output, id = part.get("output"), part.get("tool_call_id")
            is_error = part.get("status") == "error"
            return [read_tool_result(output, id, is_error=is_error, from_vendor=True)]
        case {"type": "text-plain" | "file", "text": str(text)}:
            return [TextPart(text) if part["type"] != "file" else build_document(text)]
        case {"type": "reasoning_content", "reasoning_content": content}:
            return [build_thinking(content)]
        case {"type": "non_standard", "value": value}:
            return read_known_part(get_fields(value))
        case {"type": "image" | "audio" | "video" | "file" | "document" | "media"} if (
            part.keys().isdisjoint(("source", "file", "modality"))  # Those are other formats.
        ):
            media = build_media(
                get_media_kind(part["type"]),
                data=get_first_field(part, "base64", "data", "image"),
                url=get_first_field(part, "url", "uri", "file_uri"),
                mime_type=get_first_field(part, "mime_type", "media_type"),
                name=part.get("filename"),
            )
            return [media]
    return None


def read_langchain_message(entry: Fields) -> Sequence[Message] | None:
    """Read a message or its dump. ragas's messages have the same shape."""
    entry = unwrap_langchain_dump(entry)
    role = CANONICAL_ROLES.get(to_identifier(entry["type"]).lower())
    if "content" not in entry or not (role or entry["type"] == "chat"):
        return None
    match entry["content"]:
        case {"text": str(text), "tool_calls": list(listed), **others} if not others:  # ragas
            entry = {**entry, "content": text, "tool_calls": listed}
    extra = get_fields(entry.get("additional_kwargs"))
    calls = to_items(entry.get("tool_calls")) + to_items(entry.get("invalid_tool_calls"))
    message = {
        **entry,
        "role": entry.get("role", role),
        "refusal": extra.get("refusal"),
        "audio": extra.get("audio"),
        "tool_calls": calls or get_first_field(extra, "tool_calls", "function_call"),
    }
    del message["type"]
    return read_message(message)


def open_langchain_response(response: Fields, value: Any) -> list[Choice] | None:
    if response.keys() == {"value", "interrupts"}:  # LangGraph's wrapper of a state
        return open_known_response(response["value"])
    if isinstance(response.get("messages"), (list, tuple)):
        return [build_run(list(response["messages"]), response.get("structured_response"))]
    if isinstance(generations := response.get("generations"), list) and generations:
        # An LLMResult, as LangSmith stores the output of a model call.
        choices = to_items(generations[0]) if type(generations[0]) is list else generations
        messages = [unwrap_langchain_dump(get_fields(choice)).get("message") for choice in choices]
        return [build_run([message]) for message in messages] if all(messages) else None
    return None


def open_langchain_conversation(container: Fields) -> list[Any] | None:
    match container.get("messages"):
        case [[first_message, *_] as batch] if not isinstance(first_message, str):
            return list(batch)  # LangSmith stores a model call's input as a batch of one.
    return None


_PYDANTIC_AI_MEDIA: dict[str, MediaKind] = {
    "image-url": "image",
    "audio-url": "audio",
    "video-url": "video",
    "document-url": "file",
    "uploaded-file": "file",
    "binary": "file",
}
_PYDANTIC_AI_SYSTEM_PARTS = ("system-prompt", "instruction", "instruction-delta", "capability")
# Records for the framework itself, which the model does not read.
_PYDANTIC_AI_MARKERS = (
    *("cache-point", "instruction-baseline", "instruction-digest", "model-settings-delta"),
    *("capability-load-delta", "tool-availability-delta"),
)
_PYDANTIC_AI_FAILURES = ("failed", "denied", "retried", "interrupted")


def read_pydantic_ai_part(part: Fields) -> Sequence[Part] | None:
    content = part.get("content")
    match to_identifier(get_first_field(part, "part_kind", "kind")):
        case "text" | "text-content" | "structured-content" if isinstance(content, str):
            return [TextPart(content)]
        case "thinking":
            return [build_thinking(content)]
        case "file":
            return read_content(content)
        case "speech":
            return read_content(get_first_field(part, "transcript", "audio"))
        # A structured answer arrives as a call of a synthetic tool, which the agent never runs.
        case "tool-call" if part.get("tool_kind") == "output":
            return [TextPart(to_text(part.get("args")))]
        case "tool-call" | "builtin-tool-call":
            return [read_listed_call(part)]
        case "tool-return" | "builtin-tool-return" | "retry-prompt" as kind:
            return (
                [] if part.get("tool_kind") == "output" else [_read_pydantic_ai_result(kind, part)]
            )
        case kind if kind in _PYDANTIC_AI_MEDIA:
            data, url, mime_type = part.get("data"), part.get("url"), part.get("media_type")
            return [build_media(_PYDANTIC_AI_MEDIA[kind], data=data, url=url, mime_type=mime_type)]
        case kind if kind in _PYDANTIC_AI_MARKERS:
            return []
    return None


def _read_pydantic_ai_result(kind: str, part: Fields) -> ToolResultPart:
    is_error = kind == "retry-prompt" or part.get("outcome") in _PYDANTIC_AI_FAILURES
    return read_tool_result(
        part.get("content"), part.get("tool_call_id"), part.get("tool_name"), is_error=is_error
    )


def read_pydantic_ai_message(entry: Fields) -> Sequence[Message] | None:
    match entry:
        case {"kind": "response", "parts": parts}:
            return [Message("assistant", tuple(read_content(to_items(parts))))]
        case {"kind": "request", "parts": parts}:
            instructions = to_text(entry.get("instructions", ""))
            messages = [_read_request_part(part) for part in to_items(parts)]
            if instructions:
                messages.insert(0, InstructionsMessage("system", (TextPart(instructions),)))
            return [message for message in messages if message.parts]
    return None


def _read_request_part(part: object) -> Message:
    fields = get_fields(part)
    if "tool_name" in fields or "content" not in fields:
        role = "tool" if "tool_name" in fields else "user"
        return Message(role, tuple(read_content([part])))
    role = "system" if fields.get("part_kind") in _PYDANTIC_AI_SYSTEM_PARTS else "user"
    return Message(role, tuple(read_content(fields["content"])))


def open_pydantic_ai_response(response: Fields, value: Any) -> list[Choice] | None:
    if "output" in response and callable(getattr(value, "new_messages", None)):
        return [build_run(value.new_messages(), response["output"])]
    return None


class InstructionsMessage(Message):
    """An agent's instructions, which pydantic-ai repeats in every request."""

    __slots__ = ()


def read_autogen_message(entry: Fields) -> Sequence[Message] | None:
    """Read a message or an event of AgentChat. Its `TaskResult` has them in `messages`."""
    source, message_type, content = entry["source"], entry.get("type"), entry.get("content")
    if not (isinstance(source, str) and isinstance(message_type, str) and content is not None):
        return None
    parts: Sequence[Part]
    if message_type == "ToolCallExecutionEvent":
        return [Message("tool", tuple(map(_read_autogen_result, to_items(content))))]
    if message_type == "ToolCallRequestEvent":
        parts = list(map(read_listed_call, to_items(content)))
    elif message_type == "ThoughtEvent":
        parts = [build_thinking(content)]
    elif message_type == "MultiModalMessage":
        parts = list(map(_read_autogen_item, to_items(content)))
    elif message_type.endswith("Message") or message_type.startswith("StructuredMessage"):
        parts = read_content(content)
    else:
        return [] if message_type.endswith("Event") else None
    role, name = ("user", "") if source == "user" else ("assistant", source)
    return [Message(role, tuple(parts), name=name)]


def _read_autogen_result(result: object) -> ToolResultPart:
    fields = get_fields(result)
    arguments = fields.get("content"), fields.get("call_id"), fields.get("name")
    return read_tool_result(*arguments, is_error=fields.get("is_error") is True)


def _read_autogen_item(item: Any) -> Part:
    if isinstance(item, str):
        return TextPart(item)
    data = item.to_base64() if hasattr(item, "to_base64") else get_fields(item).get("data")
    return build_media("image", data=data)


def read_llama_index_part(part: Fields) -> Sequence[Part] | None:
    match part.get("block_type"):
        case "thinking":
            return [build_thinking(part.get("content"))]
        case "tool_call":
            name, id = part.get("tool_name"), part.get("tool_call_id")
            return [build_tool_call(name, part.get("tool_kwargs"), id)]
        case "cache":
            return []
        case "image" | "audio" | "video" | "document" as kind:
            data = get_first_field(part, kind, "data")  # Base64, as bytes
            media = build_media(
                get_media_kind(kind),
                data=data.decode("latin-1") if isinstance(data, bytes) else data,
                url=to_text(part.get("url")),
                mime_type=part.get(f"{kind}_mimetype"),
            )
            return [media]
    return None


def read_llama_index_message(entry: Fields) -> Sequence[Message] | None:
    """Read a `ChatMessage`, which has `blocks` in place of `content`."""
    if "role" not in entry:
        return None
    blocks = [
        fields.get("text", block) if (fields := get_fields(block)) else block
        for block in to_items(entry["blocks"])
    ]
    message = {**get_fields(entry.get("additional_kwargs")), "role": entry["role"]}
    is_text = len(blocks) == 1 and isinstance(blocks[0], str)
    return read_message({**message, "content": blocks[0] if is_text else blocks})


_VERCEL_STEP_START = {"type": "step-start"}


def read_vercel_message(entry: Fields) -> Sequence[Message] | None:
    """Read a UI message of the Vercel AI SDK. It holds a whole run, whose last step answers."""
    parts = to_items(entry["parts"])
    if _VERCEL_STEP_START not in parts:
        return None
    last_step = len(parts) - parts[::-1].index(_VERCEL_STEP_START)
    steps = mark_as_steps(read_content(parts[:last_step]))
    return [Message("assistant", (*steps, *read_content(parts[last_step:])))]


def read_vercel_file(part: Fields) -> Sequence[Part] | None:
    """Read a file of the Vercel AI SDK whose `data` is tagged, or a file in a tool's output."""
    source, name = get_fields(part.get("data")), part.get("filename")
    if part["type"] == "file" and not source:
        return None
    if isinstance(text := source.get("text"), str):
        return [build_document(text, name)]
    data, url = (source or part).get("data"), (source or part).get("url")
    kind = get_media_kind(part["type"])
    return [build_media(kind, data=data, url=url, mime_type=part.get("media_type"), name=name)]


def read_vercel_part(part: Fields) -> Sequence[Part] | None:
    """Read a tool part of the Vercel AI SDK's UI messages, model messages or step content."""
    id, name = part.get("tool_call_id"), part.get("tool_name")
    match part:
        case {"type": str(part_type), "tool_call_id": _, "state": str(state)}:
            name = name or part_type.removeprefix("tool-")
            call = build_tool_call(name, get_first_field(part, "input", "raw_input"), id)
            if not state.startswith("output-"):
                return [call]
            output = get_first_field(part, "error_text", "output")
            return [call, read_tool_result(output, id, name, is_error=state != "output-available")]
        case {"type": "tool-call"}:
            return [read_listed_call(part)]
        case {"type": "tool-result", "tool_call_id": _}:
            output, is_error = _unwrap_vercel_output(get_first_field(part, "output", "result"))
            return [read_tool_result(output, id, name, is_error=is_error)]
        case {"type": "tool-error", "tool_call_id": _}:
            return [read_tool_result(part.get("error"), id, name, is_error=True)]
        case {"type": "step-start"}:
            return []
    return None


def _unwrap_vercel_output(output: object) -> tuple[object, bool]:
    """Return a tool's result without its wrapper, and whether the call failed."""
    fields = get_fields(output)
    output_type = to_identifier(fields.get("type"))
    is_error = output_type.startswith("error-") or output_type == "execution-denied"
    if fields.keys() - {"provider_options"} != {"type", "value"}:
        return output, is_error
    if output_type == "content":
        return [_read_vercel_output_item(item) for item in to_items(fields["value"])], is_error
    return fields["value"], is_error


def _read_vercel_output_item(item: object) -> object:
    match get_fields(item):
        case {"type": "text", "text": text}:
            return {"text": text}
    return next(iter(read_known_part(get_fields(item)) or ()), item)

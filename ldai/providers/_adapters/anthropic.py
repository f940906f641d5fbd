"""Anthropic Messages."""

import re
from collections.abc import Sequence

from ldai._messages.types import MediaPart
from ldai._messages.usage import check_stop_reason
from ldai._values import drop_none
from ldai.models import LDTool, ToolCall
from ldai.providers._adapters.base import (
    Json,
    ModelRequest,
    ModelResponse,
    add_parameters,
    build_identity_paths,
    build_string_message,
    build_tool_fields,
    build_tool_schema,
    decode_tool_arguments,
    get_default_max_tokens,
    get_hosted_tool,
    list_marked_messages,
    require_string,
)
from ldai.providers._adapters.framing import ServerSentEventDecoder
from ldai.providers._adapters.media import check_limit, get_max_image_side
from ldai.providers._adapters.schemas import build_claude_schema

# Version 2026-10-21 rejects `temperature` on every model.
API_VERSION = "2023-06-01"
PARAMETER_PATHS = {
    **build_identity_paths(
        "max_tokens", "temperature", "top_p", "top_k", "thinking", "service_tier"
    ),
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
}
EVENT_DECODER = ServerSentEventDecoder
# `max_tokens` is required, and every model accepts this value.
_FALLBACK_MAX_TOKENS = 4096
_CODE_EXECUTION = {"type": "code_execution_20250825", "name": "code_execution"}
_HOSTED_TOOLS = {
    "web_search": {"type": "web_search_20250305", "name": "web_search"},
    "web_fetch": {"type": "web_fetch_20250910", "name": "web_fetch"},
    "code_execution": _CODE_EXECUTION,
    "code_interpreter": _CODE_EXECUTION,
}

build_text_message = build_string_message


def get_path(request: ModelRequest) -> str:
    return "/v1/messages"


def build_body(request: ModelRequest) -> Json:
    max_tokens = get_default_max_tokens(request) or _FALLBACK_MAX_TOKENS
    system = build_text_message("system", request.system)
    system, *messages = list_marked_messages(request, [system], _add_cache_mark)
    body: Json = {"model": request.model, "max_tokens": max_tokens, "messages": messages}
    if request.system:
        body["system"] = system["content"]
    if request.tools:
        body["tools"] = list(map(_build_tool, request.tools))
    if request.forced_tool:
        body["tool_choice"] = {"type": "tool", "name": request.forced_tool}
    if request.schema:
        schema = build_claude_schema(request.schema)
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    if request.stream:
        body["stream"] = True
    return add_parameters(body, request, PARAMETER_PATHS)


def _add_cache_mark(text: str) -> list[Json]:
    return [{**build_text_block(text), "cache_control": {"type": "ephemeral"}}]


def _build_tool(tool: LDTool) -> Json:
    if not tool.hosted:
        return {**build_tool_fields(tool), "input_schema": build_tool_schema(tool)}
    definition = get_hosted_tool(tool, _HOSTED_TOOLS)
    if re.fullmatch(rf"{definition['name']}_[0-9]{{8}}", tool.type or ""):
        definition["type"] = tool.type  # The flag selects a version.
    return definition


def build_text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def build_media_block(part: MediaPart, index: int) -> Json:
    source = (
        {"type": "url", "url": part.url}
        if part.data is None
        else {"type": "base64", "media_type": part.mime_type, "data": part.base64}
    )
    return {"type": "document" if part.is_pdf else "image", "source": source}


def validate_media(media: Sequence[MediaPart]) -> None:
    images = [part for part in media if not part.is_pdf]
    max_pixels = 2000 if len(images) > 20 else 8000
    quantity = f"pixels per image side in a request with {len(images)} image(s)"
    check_limit(get_max_image_side(images), max_pixels, quantity, "Anthropic Messages")


def build_tool_call_messages(text: str, calls: Sequence[ToolCall]) -> list[Json]:
    blocks = [build_text_block(text)] if text else []
    blocks += [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": decode_tool_arguments(call)}
        for call in calls
    ]
    return [{"role": "assistant", "content": blocks}]


def build_tool_result_messages(results: Sequence[ToolCall]) -> list[Json]:
    blocks = [
        {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": call.result,
            "is_error": call.is_error,
        }
        for call in results
    ]
    return [{"role": "user", "content": blocks}]


def parse_reply(reply: Json, request: ModelRequest) -> ModelResponse:
    blocks = reply["content"]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    # A parsed stream keeps only its text, which is not enough to resume from.
    is_paused = reply.get("stop_reason") == "pause_turn" and not request.stream
    if not is_paused:
        details = reply.get("stop_details") or {}
        explanation = details.get("explanation") or details.get("category") or text
        check_stop_reason(reply.get("stop_reason"), explanation)
    calls = [
        ToolCall(block["name"], block.get("input"), block["id"])
        for block in blocks
        if block["type"] == "tool_use"
    ]
    # Thinking blocks must be echoed unchanged, but an empty text block is rejected.
    content = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    echo = [{"role": "assistant", "content": content}] if content else []
    return ModelResponse(text, calls, echo, is_paused=is_paused)


def read_event(event: Json, state: Json) -> str | None:
    usage = state.setdefault("usage", {})
    match event.get("type"):
        case "content_block_start" | "content_block_delta":
            part = event.get("delta") or event["content_block"]
            if part.get("type") in ("text", "text_delta"):
                return require_string(part["text"])
        case "message_start":
            usage.update(event["message"].get("usage") or {})
        case "message_delta":
            usage.update(drop_none(**event.get("usage") or {}))
            state.update(event["delta"], usage=usage)
        case "message_stop":
            state["is_done"] = True
    return None


def build_streamed_reply(state: Json, text: str) -> Json | None:
    return {**state, "content": [build_text_block(text)]} if state.pop("is_done", False) else None

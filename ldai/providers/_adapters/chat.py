"""OpenAI Chat Completions, which most gateways also implement."""

import json
from collections.abc import Sequence
from typing import Any

from ldai._messages.types import MediaPart
from ldai._messages.usage import check_stop_reason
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
    encode_tool_arguments,
    get_hosted_tool,
    list_marked_messages,
)
from ldai.providers._adapters.errors import build_retryable_error, parse_embedded_error
from ldai.providers._adapters.framing import DONE_EVENT, ServerSentEventDecoder
from ldai.providers._adapters.media import require_inline_data
from ldai.providers._adapters.schemas import build_openai_schema_fields

# `max_tokens` is tried first: a server that requires `max_completion_tokens` returns an error,
# whereas Ollama silently ignores that name.
PARAMETER_PATHS = build_identity_paths(
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "stop",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "reasoning_effort",
    "thinking",
    "verbosity",
    "service_tier",
)
EVENT_DECODER = ServerSentEventDecoder

build_text_message = build_string_message


def get_path(request: ModelRequest) -> str:
    return "/chat/completions"


def build_body(request: ModelRequest) -> Json:
    system = [build_text_message("system", request.system)] if request.system else []
    messages = list_marked_messages(request, system, _add_cache_mark)
    body: Json = {"model": request.model, "messages": messages}
    if request.cache:
        body["prompt_cache_options"] = {"mode": "explicit"}
    if request.tools:
        body["tools"] = list(map(_build_tool, request.tools))
    if request.forced_tool:
        function = body["tools"][0]["function"]
        function.update(build_openai_schema_fields(function["parameters"], "parameters"))
        body["tool_choice"] = {"type": "function", "function": {"name": request.forced_tool}}
    if request.schema:
        schema = {"name": "reply", **build_openai_schema_fields(request.schema, "schema")}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.stream:
        body.update(stream=True, stream_options={"include_usage": True})
    return add_parameters(body, request, PARAMETER_PATHS)


def _add_cache_mark(text: str) -> list[Json]:
    return [{**build_text_block(text), "prompt_cache_breakpoint": {"mode": "explicit"}}]


def _build_tool(tool: LDTool) -> Json:
    if tool.hosted:
        return get_hosted_tool(tool, {})
    function = {**build_tool_fields(tool), "parameters": build_tool_schema(tool)}
    return {"type": "function", "function": function}


def build_text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def build_media_block(part: MediaPart, index: int) -> Json:
    if part.is_pdf:
        file = {"filename": part.name or f"document-{index + 1}.pdf", "file_data": part.data_url}
        return {"type": "file", "file": file}
    detail = {"detail": part.detail} if part.detail in ("low", "high") else {}
    return {"type": "image_url", "image_url": {"url": part.data_url, **detail}}


def validate_media(media: Sequence[MediaPart]) -> None:
    require_inline_data([part for part in media if part.is_pdf], "Chat Completions")


def build_tool_call_messages(text: str, calls: Sequence[ToolCall]) -> list[Json]:
    tool_calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": encode_tool_arguments(call)},
        }
        for call in calls
    ]
    return [{"role": "assistant", "content": text or None, "tool_calls": tool_calls}]


def build_tool_result_messages(results: Sequence[ToolCall]) -> list[Json]:
    return [{"role": "tool", "tool_call_id": call.id, "content": call.result} for call in results]


def parse_reply(reply: Json, request: ModelRequest) -> ModelResponse:
    if not reply["choices"]:
        raise build_retryable_error("the reply has no choices", "server")
    choice = reply["choices"][0]
    if choice.get("error"):
        raise parse_embedded_error(choice, json.dumps(request.messages).encode())
    check_stop_reason(choice.get("finish_reason"))
    message = choice["message"]
    if message.get("refusal"):
        check_stop_reason("refusal", message["refusal"])
    text = _extract_text(message.get("content"))
    calls = [
        ToolCall(call["function"]["name"], call["function"].get("arguments"), call.get("id"))
        for call in message.get("tool_calls") or ()
    ]
    # Unknown fields are echoed too: Gemini and others require their reasoning signatures.
    fields = {name: value for name, value in message.items() if value not in (None, [])}
    echo = {"content": None if calls else text, **fields, "role": "assistant"}
    response = ModelResponse(text, calls, [echo])
    if not (calls or text.strip()):
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        response.reasoning = _extract_text(reasoning)
    return response


def _extract_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content or () if part["type"] == "text")


def read_event(event: Json, state: Json) -> str | None:
    if event is DONE_EVENT:
        state["is_done"] = True
    state |= {name: event[name] for name in ("usage", "service_tier") if event.get(name)}
    if not event.get("choices"):
        return None
    choice = event["choices"][0]
    if choice.get("error"):
        raise parse_embedded_error(choice)
    state["finish_reason"] = choice.get("finish_reason") or state.get("finish_reason")
    delta = choice.get("delta") or {}
    state.setdefault("refusal_deltas", []).append(delta.get("refusal") or "")
    return _extract_text(delta.get("content"))


def build_streamed_reply(state: Json, text: str) -> Json | None:
    message = {"content": text, "refusal": "".join(state.pop("refusal_deltas", ()))}
    choice = {"message": message, "finish_reason": state.pop("finish_reason", None)}
    return {"choices": [choice], **state} if state.pop("is_done", False) else None

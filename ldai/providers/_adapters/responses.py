"""OpenAI Responses."""

from collections.abc import Sequence

from ldai._messages.types import MediaPart
from ldai._messages.usage import check_stop_reason, get_token_count
from ldai.models import LDTool, ToolCall
from ldai.providers._adapters.base import (
    CacheUse,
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
    require_string,
)
from ldai.providers._adapters.framing import ServerSentEventDecoder
from ldai.providers._adapters.schemas import build_openai_schema_fields

PARAMETER_PATHS = {
    **build_identity_paths("temperature", "top_p", "service_tier"),
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
}
EVENT_DECODER = ServerSentEventDecoder
_MIN_OUTPUT_TOKENS = 16
_CODE_INTERPRETER: Json = {"type": "code_interpreter", "container": {"type": "auto"}}
_HOSTED_TOOLS = {
    "web_search": {"type": "web_search"},
    "code_interpreter": _CODE_INTERPRETER,
    "code_execution": _CODE_INTERPRETER,
}

build_text_message = build_string_message


def get_path(request: ModelRequest) -> str:
    return "/responses"


def build_body(request: ModelRequest) -> Json:
    # `instructions` cannot have a cache mark, so a cacheable rubric is always a developer message.
    is_cacheable = request.system and request.cache in (CacheUse.UNMARKED, CacheUse.MARKED)
    system = [build_text_message("developer", request.system)] if is_cacheable else []
    messages = list_marked_messages(request, system, _add_cache_mark)
    # OpenAI stores responses by default.
    body: Json = {"model": request.model, "input": messages, "store": False}
    if request.system and not is_cacheable:
        body["instructions"] = request.system
    if request.cache:  # By default, OpenAI charges for writing the judged text to its cache.
        body["prompt_cache_options"] = {"mode": "explicit"}
    if request.tools:
        body["tools"] = list(map(_build_tool, request.tools))
    if request.forced_tool:
        tool = body["tools"][0]
        tool.update(build_openai_schema_fields(tool["parameters"], "parameters"))
        body["tool_choice"] = {"type": "function", "name": request.forced_tool}
    if request.schema:
        schema = build_openai_schema_fields(request.schema, "schema")
        body["text"] = {"format": {"type": "json_schema", "name": "reply", **schema}}
    if request.stream:
        body["stream"] = True
    add_parameters(body, request, PARAMETER_PATHS)
    if isinstance(max_tokens := body.get("max_output_tokens"), int):
        body["max_output_tokens"] = max(max_tokens, _MIN_OUTPUT_TOKENS)
    return body


def _add_cache_mark(text: str) -> list[Json]:
    return [{**build_text_block(text), "prompt_cache_breakpoint": {"mode": "explicit"}}]


def _build_tool(tool: LDTool) -> Json:
    if tool.hosted:
        return get_hosted_tool(tool, _HOSTED_TOOLS)
    schema = build_tool_schema(tool)
    return {"type": "function", **build_tool_fields(tool), "parameters": schema, "strict": False}


def build_text_block(text: str) -> Json:
    return {"type": "input_text", "text": text}


def build_media_block(part: MediaPart, index: int) -> Json:
    if not part.is_pdf:
        detail = part.detail if part.detail in ("low", "high", "original") else "auto"
        return {"type": "input_image", "image_url": part.data_url, "detail": detail}
    if part.data is None:
        return {"type": "input_file", "file_url": part.url}
    filename = part.name or f"document-{index + 1}.pdf"
    return {"type": "input_file", "filename": filename, "file_data": part.data_url}


def validate_media(media: Sequence[MediaPart]) -> None:
    """Accept all media: this format's limits are above ldai's own."""


def build_tool_call_messages(text: str, calls: Sequence[ToolCall]) -> list[Json]:
    items = [
        {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": encode_tool_arguments(call),
        }
        for call in calls
    ]
    return [build_text_message("assistant", text), *items] if text else items


def build_tool_result_messages(results: Sequence[ToolCall]) -> list[Json]:
    return [
        {"type": "function_call_output", "call_id": call.id, "output": call.result}
        for call in results
    ]


def parse_reply(reply: Json, request: ModelRequest) -> ModelResponse:
    check_stop_reason((reply.get("incomplete_details") or {}).get("reason"))
    check_stop_reason(reply.get("status"))
    # llama.cpp omits `incomplete_details`, and reports a truncated reply as completed.
    max_tokens = get_token_count(request.parameters, "max_tokens")
    if max_tokens and "incomplete_details" not in reply:
        output_tokens = get_token_count(reply.get("usage") or {}, "output_tokens")
        if output_tokens >= max(max_tokens, _MIN_OUTPUT_TOKENS):
            check_stop_reason("max_output_tokens")
    texts, calls = [], []
    for item in reply["output"]:
        if item["type"] == "function_call":
            calls.append(ToolCall(item["name"], item.get("arguments"), item["call_id"]))
        elif item["type"] == "message" and item.get("phase") != "commentary":
            for part in item["content"]:
                if part["type"] == "refusal":
                    check_stop_reason("refusal", part.get("refusal"))
                elif part["type"] == "output_text":
                    texts.append(part["text"])
    return ModelResponse("".join(texts), calls, reply["output"])


def read_event(event: Json, state: Json) -> str | None:
    match event.get("type"):
        case "response.output_text.delta" if state.get("phase") != "commentary":
            return require_string(event["delta"])
        case "response.output_item.added":
            state["phase"] = event["item"].get("phase")
        case "response.completed" | "response.incomplete" | "response.failed" as event_type:
            status = event_type.removeprefix("response.")
            state["reply"] = {"output": [], **event["response"], "status": status}
    return None


def build_streamed_reply(state: Json, text: str) -> Json | None:
    return state.get("reply")

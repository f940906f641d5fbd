"""Amazon Bedrock Converse, which serves the models of several vendors."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from urllib.parse import quote

from ldai._messages.types import MediaPart
from ldai._messages.usage import check_stop_reason
from ldai.errors import RunError
from ldai.models import LDTool, ToolCall
from ldai.providers._adapters.base import (
    Json,
    ModelRequest,
    ModelResponse,
    add_parameters,
    build_tool_fields,
    build_tool_schema,
    decode_tool_arguments,
    get_default_max_tokens,
    get_hosted_tool,
    list_marked_messages,
    require_string,
)
from ldai.providers._adapters.framing import AwsEventStreamDecoder
from ldai.providers._adapters.media import check_limit, get_max_image_side, require_inline_data
from ldai.providers._adapters.schemas import build_claude_schema

PARAMETER_PATHS = {
    "max_tokens": "inferenceConfig.maxTokens",
    "temperature": "inferenceConfig.temperature",
    "top_p": "inferenceConfig.topP",
    "stop": "inferenceConfig.stopSequences",
    "top_k": "additionalModelRequestFields.top_k",
    "thinking": "additionalModelRequestFields.thinking",
    "reasoning_effort": "outputConfig.effort",
}
EVENT_DECODER = AwsEventStreamDecoder
_API_NAME = "Bedrock Converse"
_HOSTED_TOOLS = {
    "web_search": {"systemTool": {"name": "nova_grounding"}},
    "code_interpreter": {"systemTool": {"name": "nova_code_interpreter"}},
}
_PROFILE_PREFIX = re.compile(r"arn:|(us|eu|apac|jp|au|ca|in|global|us-gov)\.")


def build_model_id(name: str, region: str | None) -> str:
    """Return the Bedrock model id. `region` is an inference profile prefix, not an AWS region.

    Raises:
        RunError: `name` or `region` is malformed. The cause is `config`.
    """
    if not re.fullmatch(r"[A-Za-z0-9][!-~]*", name):
        raise RunError(f"model.name must be a Bedrock model id, got {name!r:.100}", "config")
    if not region or _PROFILE_PREFIX.match(name) or name.startswith(f"{region}."):
        return name
    if not re.fullmatch(r"[a-z]+(-[a-z]+)?", region):
        message = f"model.region must be a profile prefix such as 'us', got {region!r:.100}"
        raise RunError(message, "config")
    return f"{region}.{name}"


def get_path(request: ModelRequest) -> str:
    return f"/model/{quote(request.model, safe='')}/converse{'-stream' if request.stream else ''}"


def build_body(request: ModelRequest) -> Json:
    system = build_text_message("system", request.system)
    system, *messages = list_marked_messages(request, [system], _add_cache_mark)
    body: Json = {"messages": _merge_consecutive_roles(messages)}
    if max_tokens := get_default_max_tokens(request):  # Bedrock's own default is 4,096.
        body["inferenceConfig"] = {"maxTokens": max_tokens}
    if request.system:
        body["system"] = system["content"]
    if request.tools:
        body["toolConfig"] = {"tools": list(map(_build_tool, request.tools))}
    if request.forced_tool:
        body["toolConfig"]["toolChoice"] = {"tool": {"name": request.forced_tool}}
    if request.schema:
        schema = {"name": "reply", "schema": json.dumps(build_claude_schema(request.schema))}
        text_format = {"type": "json_schema", "structure": {"jsonSchema": schema}}
        body["outputConfig"] = {"textFormat": text_format}
    return add_parameters(body, request, PARAMETER_PATHS)


def _merge_consecutive_roles(messages: list[Json]) -> list[Json]:
    """Return messages whose roles alternate and start with the user, as Bedrock requires."""
    merged = []
    for role, group in groupby(messages, lambda message: message["role"]):
        blocks = [block for message in group for block in message["content"]]
        if any("document" in block for block in blocks) and all("text" not in b for b in blocks):
            blocks.append(build_text_block("(See the document.)"))  # Required with a document.
        merged.append({"role": role, "content": blocks})
    if merged and merged[0]["role"] != "user":
        merged.insert(0, build_text_message("user", "(The conversation starts.)"))
    return merged


def _add_cache_mark(blocks: list[Json]) -> list[Json]:
    return [*blocks, {"cachePoint": {"type": "default"}}]


def _build_tool(tool: LDTool) -> Json:
    if tool.hosted:
        return get_hosted_tool(tool, _HOSTED_TOOLS)
    schema = {"json": build_tool_schema(tool)}
    return {"toolSpec": {**build_tool_fields(tool), "inputSchema": schema}}


def build_text_message(role: str, text: str) -> Json:
    return {"role": role, "content": [build_text_block(text)]}


def build_text_block(text: str) -> Json:
    return {"text": text}


def build_media_block(part: MediaPart, index: int) -> Json:
    # The JSON encoder converts the bytes to base64, as boto3 does for `request_arguments`.
    source = {"bytes": part.data}
    if part.is_pdf:  # Names must be unique, and most file names have a forbidden character.
        return {"document": {"format": "pdf", "name": f"document {index + 1}", "source": source}}
    return {"image": {"format": part.mime_type.removeprefix("image/"), "source": source}}


def validate_media(media: Sequence[MediaPart]) -> None:
    require_inline_data(media, _API_NAME)
    images = [part for part in media if not part.is_pdf]
    check_limit(len(images), 20, "images per request", _API_NAME)
    check_limit(len(media) - len(images), 5, "PDFs per request", _API_NAME)
    check_limit(get_max_image_side(images), 8000, "pixels per image side", _API_NAME)
    for part in media:
        max_mebibytes, kind = (4.5, "PDF") if part.is_pdf else (3.75, "image")
        size = len(part.data or b"")
        check_limit(size, int(max_mebibytes * 2**20), f"bytes per {kind}", _API_NAME)


def build_tool_call_messages(text: str, calls: Sequence[ToolCall]) -> list[Json]:
    blocks = [build_text_block(text)] if text else []
    blocks += [
        {"toolUse": {"toolUseId": call.id, "name": call.name, "input": decode_tool_arguments(call)}}
        for call in calls
    ]
    return [{"role": "assistant", "content": blocks}]


def build_tool_result_messages(results: Sequence[ToolCall]) -> list[Json]:
    # Only some models accept `status`, and its default is success.
    blocks = [
        {
            "toolUseId": call.id,
            "content": [{"text": call.result}],
            **({"status": "error"} if call.is_error else {}),
        }
        for call in results
    ]
    return [{"role": "user", "content": [{"toolResult": block} for block in blocks]}]


def parse_reply(reply: Json, request: ModelRequest) -> ModelResponse:
    blocks = reply["output"]["message"]["content"]
    text = "".join(map(_extract_text, blocks))
    check_stop_reason(reply.get("stopReason"), text)
    tool_uses = [block["toolUse"] for block in blocks if "toolUse" in block]
    calls = [
        ToolCall(tool_use["name"], tool_use.get("input"), tool_use["toolUseId"])
        for tool_use in tool_uses
        if tool_use.get("type") != "server_tool_use"
    ]
    content = [block for block in blocks if "text" not in block or block["text"].strip()]
    echo = [{"role": "assistant", "content": content}] if content else []
    return ModelResponse(text, calls, echo)


def _extract_text(block: Json) -> str:
    cited_blocks = block.get("citationsContent", {}).get("content", ())
    return "".join(item.get("text", "") for item in (block, *cited_blocks))


def read_event(event: Json, state: Json) -> str | None:
    match event:
        case {"contentBlockDelta": payload}:
            return require_string(payload["delta"].get("text") or "")
        case {"messageStop": payload} | {"metadata": payload}:
            state.update(payload)
    return None


def build_streamed_reply(state: Json, text: str) -> Json | None:
    message = build_text_message("assistant", text)
    return {**state, "output": {"message": message}} if "stopReason" in state else None

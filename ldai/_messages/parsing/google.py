"""Gemini's generateContent and Interactions formats, and the Agent Development Kit's events."""

from collections.abc import Sequence
from copy import replace
from typing import Any

from ldai._messages.binary import to_readable_json
from ldai._messages.field_access import Fields, get_fields, get_first_field, to_identifier, to_items
from ldai._messages.parsing.base import (
    Choice,
    read_content,
    read_entry,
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
)
from ldai._messages.types import (
    Message,
    Part,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    get_canonical_role,
)

_HOSTED_TOOLS = (
    *("code_execution", "file_search", "google_maps", "google_search", "mcp_server_tool"),
    *("processing", "retrieval", "tool_search", "url_context"),
)
_HOSTED_CALL_TYPES = tuple(f"{name}_call" for name in _HOSTED_TOOLS)
_HOSTED_RESULT_TYPES = tuple(f"{name}_result" for name in _HOSTED_TOOLS)
_STEP_ROLES = {"user_input": "user", "model_output": "assistant", "system_input": "system"}


def read_gemini_part(part: Fields) -> Sequence[Part] | None:
    """Read a part of generateContent. It has no `type`: the field that is set gives the type."""
    match part:
        case {"thought": True}:
            return [build_thinking(part.get("text"))]
        case {"text": str(text)}:
            return [TextPart(text)]
        case {"function_call": value} | {"tool_call": value}:
            call = get_fields(value)
            name = get_first_field(call, "name", "tool_type")
            return [build_tool_call(name, call.get("args"), call.get("id"))]
        case {"function_response": value} | {"tool_response": value}:
            return [_read_function_response(get_fields(value))]
        case {"executable_code": value}:
            code = get_fields(value)
            id = code.pop("id", "")
            return [build_tool_call("code_execution", code, id)]
        case {"code_execution_result": value}:
            result = get_fields(value)
            is_error = to_identifier(result.get("outcome", "OUTCOME_OK")) != "OUTCOME_OK"
            arguments = result.get("output"), result.get("id"), "code_execution"
            return [read_tool_result(*arguments, is_error=is_error)]
        case {"inline_data": value} | {"file_data": value}:
            blob = get_fields(value)
            data, url, mime_type = blob.get("data"), blob.get("file_uri"), blob.get("mime_type")
            return [build_media("file", data=data, url=url, mime_type=mime_type)]
    return [] if part.keys() == {"thought_signature"} else None


def _read_function_response(fields: Fields) -> ToolResultPart:
    response = fields.get("response")
    is_error = bool(get_fields(response).get("error"))
    result = read_tool_result(response, fields.get("id"), fields.get("name"), is_error=is_error)
    if attachments := fields.get("parts"):
        return replace(result, parts=result.parts + read_tool_result(attachments).parts)
    return result


def read_gemini_message(entry: Fields) -> Sequence[Message] | None:
    """Read a message with `parts`. OpenTelemetry and the AI SDK use the same shape."""
    if "parts" in entry:
        parts = to_items(entry["parts"])
        if "role" not in entry and not all(map(get_fields, parts)):
            return None
        role = to_identifier(entry.get("role")) or "user"
        content = read_content(parts)
        if role == "model":  # Gemini splits its text at arbitrary positions.
            content = join_text_parts(content)
        elif ids := {part.id for part in content if isinstance(part, ToolResultPart)}:
            # A server's call that has a result is paired by its id, like any other call.
            content = [
                replace(p, is_hosted=False) if isinstance(p, ToolCallPart) and p.id in ids else p
                for p in content
            ]
        role = get_canonical_role(role)
        name = to_identifier(entry.get("name")) if role == "assistant" else ""
        return [Message(role, tuple(content), name=name)]
    if "author" in entry and not entry.keys().isdisjoint(("invocation_id", "actions")):
        return _read_adk_event(entry)
    return None


def _read_adk_event(event: Fields) -> Sequence[Message]:
    if event.get("partial") or "parts" not in get_fields(event.get("content")):
        return []
    (message,) = read_entry(event["content"])
    is_agent = message.role == "assistant"
    return [replace(message, name=to_identifier(event["author"])) if is_agent else message]


def open_gemini_conversation(container: Fields) -> list[Any] | None:
    if "events" in container and "app_name" in container:  # A session of the ADK
        return to_items(container["events"])
    if "contents" not in container:
        return None
    system = (get_fields(container.get("config")) | container).get("system_instruction")
    contents = to_items(container["contents"])
    if any(read_message(item) is None for item in contents):
        # The client takes strings and parts, as one user message.
        contents = [
            item if read_message(item) else {"role": "user", "content": [item]} for item in contents
        ]
    return build_system_entries(system) + contents


def open_gemini_response(response: Fields, value: Any) -> list[Choice] | None:
    if response.keys().isdisjoint(("candidates", "prompt_feedback")):
        is_candidate = "parts" in get_fields(response.get("content"))
        return [_read_candidate(response)] if is_candidate else None
    block_reason = get_fields(response.get("prompt_feedback")).get("block_reason")
    choices = [
        _read_candidate(get_fields(item)) for item in to_items(response.get("candidates"))
    ] or [Choice([], to_identifier(block_reason).lower() or "no choices")]
    if history := response.get("automatic_function_calling_history"):
        choices[0].entries[:0] = to_items(history)
        choices[0].is_agent_run = True
    choices[0].usages = to_items(response.get("usage_metadata"))
    return choices


def _read_candidate(candidate: Fields) -> Choice:
    entries: list[Any] = []
    grounding = get_fields(candidate.get("grounding_metadata"))
    queries = get_first_field(grounding, "web_search_queries", "retrieval_queries")
    if (chunks := grounding.get("grounding_chunks")) or queries:
        name = "google_search" if "web_search_queries" in grounding else "retrieval"
        call = build_tool_call(name, {"queries": queries or []}, is_hosted=True)
        sources = [get_fields(chunk) for chunk in to_items(chunks)]
        result = read_tool_result(sources, name=name, from_vendor=True)
        entries.append(Message("assistant", (call, result)))
    if parts := get_fields(candidate.get("content")).get("parts"):
        entries.append({"role": "model", "parts": parts})
    return Choice(entries, get_stop_reason(candidate))


def read_interactions_part(part: Fields) -> Sequence[Part] | None:
    match part:
        case {"type": "thought"}:
            return [build_thinking(part.get("summary"))]
        case {"type": str(step_type), "call_id": id} if (
            step_type == "function_result" or step_type in _HOSTED_RESULT_TYPES
        ):
            result = read_tool_result(
                part.get("result"),
                id,
                part.get("name"),
                is_error=part.get("is_error") is True,
                from_vendor=step_type != "function_result",
            )
            return [result]
        # OpenAI has calls of the same types. They have a `status`, and hold their own result.
        case {"type": str(step_type)} if step_type in _HOSTED_CALL_TYPES and (
            part.keys().isdisjoint(("status", "queries"))
        ):
            name = part.get("name") or step_type.removesuffix("_call")
            arguments = to_readable_json(part.get("arguments"), from_vendor=True)
            return [build_tool_call(name, arguments, part.get("id"))]
    return None


def read_interactions_message(entry: Fields) -> Sequence[Message] | None:
    if not (role := _STEP_ROLES.get(to_identifier(entry["type"]))):
        return None
    parts = read_content(entry.get("content"))
    return [Message(role, tuple(join_text_parts(parts) if role == "assistant" else parts))]


def open_interactions_response(response: Fields, value: Any) -> list[Choice] | None:
    is_interaction = response.keys() >= {"id", "status"} and (
        not response.keys().isdisjoint(("steps", "output_text", "errors"))
    )
    if not is_interaction or "output" in response:
        return None
    steps = to_items(response.get("steps"))
    # A stored interaction starts with its input.
    has_input = any(get_fields(step).get("type") == "user_input" for step in steps)
    usages = to_items(response.get("usage"))
    return [Choice(steps, get_status(response), usages, is_agent_run=has_input)]

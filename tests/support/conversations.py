"""One exchange, made with each vendor's and framework's own package.

The model calls a tool for two cities at once, and the call for Rome fails.
"""

import json

import anthropic.types
import openai.types.chat
import openai.types.responses
import pydantic_core
import pytest
from google.genai import types as gemini
from langchain_core import messages as langchain
from pydantic_ai import messages as pydantic_ai

QUESTION = "Oslo or Rome?"
ANSWER = "Oslo is cold."
CALLS = {"a": {"city": "Oslo"}, "b": {"city": "Rome"}}


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def as_json(value, **options):
    """Return `value` as it is after a round trip through JSON."""
    return pydantic_core.to_jsonable_python(value, bytes_mode="base64", **options)


FORMS = {
    "objects": lambda value: value,
    "json": lambda value: as_json(value, by_alias=False),
    "wire": lambda value: as_json(value, by_alias=True, exclude_none=True),
}
in_every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def chat_completion(*messages, finish_reason="stop"):
    choices = [
        {"index": n, "finish_reason": finish_reason, "message": {"role": "assistant", **message}}
        for n, message in enumerate(messages)
    ]
    usage = {"prompt_tokens": 30, "completion_tokens": 5, "total_tokens": 35}
    return openai.types.chat.ChatCompletion(
        id="c",
        created=1,
        model="m",
        object="chat.completion",
        choices=choices,
        usage={**usage, "prompt_tokens_details": {"cached_tokens": 20}},
    )


def openai_response(*output, **fields):
    usage = {"input_tokens": 30, "output_tokens": 5, "total_tokens": 35}
    usage["input_tokens_details"] = {"cached_tokens": 20, "cache_write_tokens": 0}
    fields = {"id": "r", "object": "response", "status": "completed", "usage": usage, **fields}
    return openai.types.responses.Response.construct(output=list(output), **fields)


def output_message(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "m", "role": "assistant", "content": content, **fields}


def anthropic_message(*content, stop_reason="end_turn"):
    return anthropic.types.Message(
        id="m",
        model="m",
        type="message",
        role="assistant",
        content=content,
        stop_reason=stop_reason,
        usage={"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 5},
    )


def gemini_response(*parts, finish_reason="STOP", **fields):
    usage = {"prompt_token_count": 30, "cached_content_token_count": 20, "total_token_count": 35}
    return gemini.GenerateContentResponse(
        candidates=[{"content": {"role": "model", "parts": parts}, "finish_reason": finish_reason}],
        usage_metadata={**usage, "candidates_token_count": 3, "thoughts_token_count": 2},
        **fields,
    )


def converse_response(*content, stop_reason="end_turn"):
    return {
        "output": {"message": {"role": "assistant", "content": list(content)}},
        "stopReason": stop_reason,
        "usage": {"inputTokens": 10, "cacheReadInputTokens": 20, "outputTokens": 5},
        "metrics": {"latencyMs": 1},
    }


def _chat():
    calls = [
        {"id": id, "type": "function", "function": {"name": "weather", "arguments": compact(city)}}
        for id, city in CALLS.items()
    ]
    return [
        {"role": "user", "content": QUESTION},
        chat_completion({"tool_calls": calls}).choices[0].message,
        {"role": "tool", "tool_call_id": "b", "content": "timeout"},
        {"role": "tool", "tool_call_id": "a", "content": "3 C"},
    ]


def _responses():
    calls = [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": "weather"}
        | {"arguments": compact(city)}
        for id, city in CALLS.items()
    ]
    return [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        *openai_response(*calls).output,
        {"type": "function_call_output", "call_id": "b", "output": "timeout"},
        {"type": "function_call_output", "call_id": "a", "output": "3 C"},
    ]


def _anthropic():
    uses = [{"type": "tool_use", "id": i, "name": "weather", "input": c} for i, c in CALLS.items()]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": "timeout", "is_error": True},
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "3 C"}]},
    ]
    return [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": anthropic_message(*uses).content},
        {"role": "user", "content": results},
    ]


def _converse():
    uses = [{"toolUse": {"toolUseId": i, "name": "weather", "input": c}} for i, c in CALLS.items()]
    results = [
        {"toolResult": {"toolUseId": "b", "content": [{"text": "timeout"}], "status": "error"}},
        {"toolResult": {"toolUseId": "a", "content": [{"text": "3 C"}]}},
    ]
    return [
        {"role": "user", "content": [{"text": QUESTION}, {"cachePoint": {"type": "default"}}]},
        {"role": "assistant", "content": uses},
        {"role": "user", "content": results},
    ]


def _gemini():
    calls = [gemini.Part.from_function_call(name="weather", args=city) for city in CALLS.values()]
    calls[0].thought_signature = b"SECRET"
    results = [
        gemini.Part.from_function_response(name="weather", response=response)
        for response in ({"output": "3 C"}, {"error": "timeout"})
    ]
    return [gemini.UserContent(QUESTION), gemini.ModelContent(calls), gemini.UserContent(results)]


def _langchain():
    uses = [{"type": "tool_use", "id": i, "name": "weather", "input": c} for i, c in CALLS.items()]
    calls = [{"name": "weather", "args": city, "id": id} for id, city in CALLS.items()]
    return [
        langchain.HumanMessage(QUESTION),
        langchain.AIMessage(uses, tool_calls=calls),
        langchain.ToolMessage("timeout", tool_call_id="b", status="error"),
        langchain.ToolMessage("3 C", tool_call_id="a", name="weather"),
    ]


def _pydantic_ai():
    calls = [pydantic_ai.ToolCallPart("weather", city, id) for id, city in CALLS.items()]
    results = [
        pydantic_ai.ToolReturnPart("weather", "timeout", "b", outcome="failed"),
        pydantic_ai.ToolReturnPart("weather", "3 C", "a"),
    ]
    return [
        pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart(QUESTION)]),
        pydantic_ai.ModelResponse(calls),
        pydantic_ai.ModelRequest(results),
    ]


def _share_gpt():
    calls = [{"name": "weather", "arguments": city} for city in CALLS.values()]
    return [
        {"from": "human", "value": QUESTION},
        {"from": "function_call", "value": json.dumps(calls)},
        {"from": "observation", "value": "3 C"},
        {"from": "observation", "value": "timeout"},
    ]


HISTORIES = {
    "chat": _chat,
    "responses": _responses,
    "anthropic": _anthropic,
    "converse": _converse,
    "gemini": _gemini,
    "langchain": _langchain,
    "pydantic_ai": _pydantic_ai,
    "share_gpt": _share_gpt,
}

# Each gives ANSWER after some thinking, for 30 tokens in (20 of them cached) and 5 out.
RESPONSES = {
    "chat": lambda: chat_completion({"content": ANSWER, "reasoning_content": "Hm."}),
    "responses": lambda: openai_response(
        {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "SECRET"},
        output_message(ANSWER),
    ),
    "anthropic": lambda: anthropic_message(
        {"type": "thinking", "thinking": "Hm.", "signature": "SECRET"},
        {"type": "text", "text": ANSWER},
    ),
    "converse": lambda: converse_response(
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "SECRET"}}},
        {"text": ANSWER},
    ),
    "gemini": lambda: gemini_response(
        {"text": "Hm.", "thought": True}, {"text": ANSWER[:2]}, {"text": ANSWER[2:]}
    ),
    "langchain": lambda: langchain.AIMessage(
        [{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": ANSWER}],
        usage_metadata={"input_tokens": 30, "output_tokens": 5, "total_tokens": 35}
        | {"input_token_details": {"cache_read": 20}},
    ),
    "pydantic_ai": lambda: pydantic_ai.ModelResponse(
        [pydantic_ai.ThinkingPart("Hm.", signature="SECRET"), pydantic_ai.TextPart(ANSWER)],
        usage=pydantic_ai.RequestUsage(input_tokens=30, cache_read_tokens=20, output_tokens=5),
    ),
}

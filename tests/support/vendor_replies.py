"""One reply, written in each vendor's form. Each costs 10 tokens in (4 cached) and 5 out."""

import json
import struct
import zlib
from dataclasses import dataclass, field

from ldai import TokenUsage

SIGNATURE = "signed-reasoning"


@dataclass
class FakeResponse:
    """`stop` is None, "truncated", "refusal" or "filter". `calls` holds (name, arguments)."""

    text: str = ""
    calls: list = field(default_factory=list)
    stop: str | None = None


def get_expected_usage(format, calls=1):
    """Return the usage of `calls` replies."""
    cache = (4, 0) if format in ("chat", "responses") else (3, 1)
    return TokenUsage(*(calls * count for count in (15, 10, 5, *cache)))


def build_chat_body(response):
    message = {"role": "assistant", "content": response.text or None, "refusal": None}
    if response.stop == "refusal":
        message.update(content=None, refusal=response.text)
    if response.calls:
        message["tool_calls"] = [
            {
                "id": f"call{n}",
                "type": "function",
                "function": {"name": name, "arguments": _encode_arguments(arguments)},
                "extra_content": {"google": {"thought_signature": SIGNATURE}},
            }
            for n, (name, arguments) in enumerate(response.calls)
        ]
    finish = {"truncated": "length", "filter": "content_filter"}.get(response.stop, "stop")
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    return {
        "id": "r",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [{"index": 0, "finish_reason": finish, "message": message}],
        "usage": {**usage, "prompt_tokens_details": {"cached_tokens": 4}},
    }


def build_responses_body(response):
    def build_message(part, phase):
        item = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
        return {**item, "phase": phase, "content": [part]}

    def build_text(words):
        return {"type": "output_text", "text": words, "annotations": []}

    output = [
        {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": SIGNATURE},
        build_message(build_text("Let me see."), "commentary"),
    ]
    if response.text:
        refusal = {"type": "refusal", "refusal": response.text}
        output.append(
            build_message(
                refusal if response.stop == "refusal" else build_text(response.text), "final_answer"
            )
        )
    output += [
        {
            "type": "function_call",
            "id": "fc",
            "call_id": f"call{n}",
            "name": name,
            "arguments": _encode_arguments(arguments),
        }
        for n, (name, arguments) in enumerate(response.calls)
    ]
    reason = {"truncated": "max_output_tokens", "filter": "content_filter"}.get(response.stop)
    return {
        "id": "r",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "error": None,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": output,
        "usage": {
            "input_tokens": 10,
            "output_tokens": 5,
            "total_tokens": 15,
            "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 2},
        },
    }


def build_anthropic_body(response):
    refused = response.stop in ("refusal", "filter")
    content = [
        {"type": "thinking", "thinking": "", "signature": SIGNATURE},
        {"type": "text", "text": "" if refused else response.text},
        *(
            {"type": "tool_use", "id": f"call{n}", "name": name, "input": arguments}
            for n, (name, arguments) in enumerate(response.calls)
        ),
    ]
    return {
        "id": "r",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": content,
        "stop_reason": "refusal" if refused else "max_tokens" if response.stop else "end_turn",
        "stop_details": {"type": "refusal", "explanation": response.text} if refused else None,
        "usage": {
            "input_tokens": 6,
            "cache_read_input_tokens": 3,
            "cache_creation_input_tokens": 1,
            "output_tokens": 5,
        },
    }


def build_converse_body(response):
    content = [
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": SIGNATURE}}},
        {"text": response.text},
        *(
            {"toolUse": {"toolUseId": f"call{n}", "name": name, "input": arguments}}
            for n, (name, arguments) in enumerate(response.calls)
        ),
    ]
    stops = {None: "end_turn", "truncated": "max_tokens"}
    usage = {"inputTokens": 6, "outputTokens": 5, "totalTokens": 15}
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": stops.get(response.stop, "guardrail_intervened"),
        "usage": {**usage, "cacheReadInputTokens": 3, "cacheWriteInputTokens": 1},
        "metrics": {"latencyMs": 1},
    }


REPLIES = {
    "chat": build_chat_body,
    "responses": build_responses_body,
    "anthropic": build_anthropic_body,
    "converse": build_converse_body,
}


def _encode_arguments(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def error_body(format, message, **fields):
    if format == "converse":
        return {"message": f"The model returned the following errors: {message}"}
    if format == "anthropic":
        return {"type": "error", "error": {"type": "error", "message": message, **fields}}
    return {"error": {"message": message, "type": "error", "param": None, "code": None, **fields}}


def build_stream_events(format, response):
    """Yield (name, event), with the text word by word."""
    body = REPLIES[format](response)
    words = (
        response.text.splitlines(keepends=True)
        if "\n" in response.text
        else [response.text[:3], response.text[3:]]
    )
    if format == "chat":
        chunk = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        for delta in ({"role": "assistant"}, *({"content": word} for word in words)):
            yield "", {**chunk, "choices": [{"index": 0, "delta": delta}]}
        finish = body["choices"][0]["finish_reason"]
        yield "", {**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}
        yield "", {**chunk, "choices": [], "usage": body["usage"]}
    elif format == "responses":
        position = {"sequence_number": 0, "output_index": 0}
        for item, texts in zip(body["output"][1:], (["Let me see."], words), strict=True):
            yield "", {"type": "response.output_item.added", "item": item, **position}
            for word in texts:
                delta = {"delta": word, "item_id": "m", "content_index": 0, "logprobs": []}
                yield "", {"type": "response.output_text.delta", **delta, **position}
        yield "", {"type": f"response.{body['status']}", "response": body, "sequence_number": 0}
    elif format == "anthropic":
        opening = {
            **body,
            "content": [],
            "stop_reason": None,
            "usage": {**body["usage"], "output_tokens": 1},
        }
        thinking = {"type": "thinking_delta", "thinking": "Hm."}
        yield "", {"type": "message_start", "message": opening}
        for delta in (thinking, *({"type": "text_delta", "text": word} for word in words)):
            yield "", {"type": "content_block_delta", "index": 0, "delta": delta}
        closing = {
            "delta": {"stop_reason": body["stop_reason"]},
            "usage": {"output_tokens": 5, "input_tokens": None},
        }
        yield "", {"type": "message_delta", **closing}
        yield "", {"type": "message_stop"}
    else:
        yield "messageStart", {"role": "assistant"}
        for delta in ({"reasoningContent": {"text": "Hm."}}, *({"text": word} for word in words)):
            yield "contentBlockDelta", {"contentBlockIndex": 0, "delta": delta}
        yield "messageStop", {"stopReason": body["stopReason"]}
        yield "metadata", {"usage": body["usage"], "metrics": body["metrics"]}


def build_stream_chunks(format, response):
    chunks = [encode_event(format, *event) for event in build_stream_events(format, response)]
    return [*chunks, b"data: [DONE]\n\n"] if format == "chat" else chunks


def encode_event(format, name, event):
    if format == "converse":
        return _encode_aws_frame({":message-type": "event", ":event-type": name}, event)
    end = "\r\n" if format == "responses" else "\n"
    return f": keep-alive{end}data: {json.dumps(event, ensure_ascii=False)}{end}{end}".encode()


def build_stream_error(format, message):
    if format == "converse":
        headers = {":message-type": "exception", ":exception-type": "modelStreamErrorException"}
        return _encode_aws_frame(headers, {"message": message})
    flat = {"type": "error", "message": message, "sequence_number": 0}
    return encode_event(format, "", flat if format == "responses" else error_body(format, message))


def _encode_aws_frame(headers, event):
    head = b"".join(
        bytes([len(name)]) + name.encode() + b"\x07" + len(value).to_bytes(2) + value.encode()
        for name, value in headers.items()
    )
    payload = json.dumps(event, ensure_ascii=False).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    frame = prelude + zlib.crc32(prelude).to_bytes(4) + head + payload
    return frame + zlib.crc32(frame).to_bytes(4)

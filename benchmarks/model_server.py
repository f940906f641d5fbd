"""A model that answers after 50 ms, and costs as little CPU as possible. Prints its port."""

import asyncio
import json
import re

DELAY = 0.05
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def chat(text, tool):
    call = {"id": "c", "type": "function", "function": {"name": tool, "arguments": text}}
    message = {"content": None, "tool_calls": [call]} if tool else {"content": text}
    return {
        "id": "r",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4o",
        "choices": [
            {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
        ],
        "usage": {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100},
    }


def responses(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    return {
        "id": "r",
        "object": "response",
        "status": "completed",
        "output": [{**message, "content": [part]}],
        "usage": {"input_tokens": 90, "output_tokens": 10, "total_tokens": 100},
    }


def http(body):
    payload = (body if isinstance(body, str) else json.dumps(body)).encode()
    head = "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n"
    return head.format(len(payload)).encode() + payload


VERDICT = json.dumps({"reasoning": "It matches the policy.", "score": 0.9})
GRADE = json.dumps({"reason": "It matches the policy.", "pass": True, "score": 0.9})
CHAT, RESPONSES = http(chat(VERDICT, None)), http(responses(VERDICT))
DELTA = json.dumps({"type": "response.output_text.delta", "delta": "word "})
END = json.dumps({"type": "response.completed", "response": responses("word " * 500)})
STREAM = http("".join(f"data: {event}\n\n" for event in [DELTA] * 500 + [END]))
PYDANTIC_EVALS = http(chat(GRADE, "final_result"))


class Model(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, complete, body = self.received.partition(b"\r\n\r\n")
        if complete and len(body) >= int(LENGTH.search(head)[1]):
            self.received = b""
            reply = PYDANTIC_EVALS if b"final_result" in body else CHAT
            reply = RESPONSES if b"/responses " in head else reply
            reply = STREAM if b'"stream":true' in body else reply
            delay = 0 if b"no-delay" in body else DELAY
            asyncio.get_running_loop().call_later(delay, self.transport.write, reply)


async def main():
    server = await asyncio.get_running_loop().create_server(Model, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.sleep(3600)


asyncio.run(main())

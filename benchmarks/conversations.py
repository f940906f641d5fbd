"""Times the reading of conversations, responses and streams.

Run with: python benchmarks/conversations.py
To time another release, put its checkout first on PYTHONPATH.
"""

import base64
import random
import time
import timeit

from openai.types.chat import ChatCompletion, ChatCompletionChunk

from ldai import LDAIMetrics, Sample
from ldai.testing import Kit, completion_flag

MEGABYTE = 1_000_000
PROSE = "The refund is due within 30 days. Note: see the policy [1].\nAsk us if it is late.\n"
COMMON_FIELDS = {"id": "c", "created": 1, "model": "m"}


def build_chat(turns, prefix=""):
    return [{"role": "user", "content": f"{prefix}Where is order {n}?"} for n in range(turns)]


def build_tool_calls(calls, result="In transit."):
    ids = [str(n) for n in range(calls)]
    uses = [{"type": "tool_use", "id": id, "name": "find", "input": {"order": id}} for id in ids]
    results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id in ids[::-1]]
    return [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]


def print_timing(name, function, item_count=1):
    seconds = min(timeit.repeat(function, timer=time.process_time, number=1, repeat=7))
    print(f"{name:<48}{seconds / item_count * 1e6:>12,.1f} µs")


def main():
    blob = base64.b64encode(random.Random(0).randbytes(MEGABYTE * 3 // 4)).decode()
    conversations = {
        "A string": "When?",
        "10 text messages": build_chat(10),
        "10 messages of 60 lines": build_chat(10, PROSE * 30),
        "10,000 text messages": build_chat(10_000),
        "10 tool calls": build_tool_calls(10),
        "5,000 tool calls": build_tool_calls(5000),
        "A tool result of 1 MB of prose": build_tool_calls(1, "All is well. " * (MEGABYTE // 13)),
        "A tool result of 1 MB of base64": build_tool_calls(1, blob),
        "A tool result of a 1 MB data URL": build_tool_calls(1, f"data:image/png;base64,{blob}"),
        "A tool result of 1 MB of hashes": build_tool_calls(
            1, f"{'ab12' * 16} " * (MEGABYTE // 65)
        ),
        "A tool result of 10,000 records": build_tool_calls(1, [{"id": 1, "name": "Ada"}] * 10_000),
    }
    for name, messages in conversations.items():
        # `input` may be rendered on first access.
        print_timing(name, lambda messages=messages: Sample(messages, "Soon.").input)

    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "a"}}
    response = ChatCompletion(**COMMON_FIELDS, object="chat.completion", choices=[choice])
    print_timing("An OpenAI completion, as output", lambda: Sample("When?", response))
    print_timing("An OpenAI completion, from_response", lambda: LDAIMetrics.from_response(response))
    choice = {"index": 0, "delta": {"content": "word "}}
    chunks = [
        ChatCompletionChunk(**COMMON_FIELDS, object="chat.completion.chunk", choices=[choice])
    ] * 5000
    with Kit({"bot": completion_flag()}) as kit:
        config = kit.ai.completion_config("bot", kit.context)
        print_timing(
            "One chunk of an OpenAI stream",
            lambda: list(config.create_tracker().track_stream(chunks)),
            len(chunks),
        )


if __name__ == "__main__":
    main()

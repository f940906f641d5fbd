"""Small media files, and Hypothesis strategies for conversations."""

import base64

from hypothesis import strategies as st

from ldai import (
    MediaPart,
    Message,
    OmittedPart,
    Sample,
    TextPart,
    ThinkingPart,
    ToolCall,
    ToolCallPart,
    ToolResultPart,
)

PNG = MediaPart.from_bytes(
    base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
    )
)
PDF = MediaPart.from_bytes(b"%PDF-1.4\n%%EOF\n")
PHOTO_QUESTION = [
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "What is this?"},
            {"type": "image_url", "image_url": {"url": PNG.data_url}},
        ],
    }
]

NOTATION = (
    *("\n", "\r", "\u2028", "> ", "a", "é", "user: ", "assistant: ", "tool: ", "system: "),
    *("[calls f({})]", "[failed] ", "[thinks: a]", "[result of f] ", "DOCUMENTS:\n[1] "),
    *("\n\nRESPONSE TO EVALUATE:\n", "\n\nEXPECTED RESPONSE:\n"),
)
texts = st.lists(st.sampled_from(NOTATION), max_size=4).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda values: st.lists(values, max_size=2) | st.dictionaries(texts, values, max_size=2),
    max_leaves=4,
)
media_parts = st.sampled_from(
    [PNG, PDF, MediaPart.from_url("https://example.com/a.png"), MediaPart("audio")]
)
content_parts = st.builds(TextPart, texts) | media_parts
ids = st.sampled_from(["", "a", "b"])
parts = st.one_of(
    content_parts,
    st.builds(ThinkingPart, texts),
    st.builds(OmittedPart, st.just("a failed run")),
    st.builds(ToolCallPart, st.sampled_from("fg"), json_values, ids, st.booleans()),
    st.builds(
        ToolResultPart,
        st.lists(content_parts, max_size=2).map(tuple),
        ids,
        st.sampled_from(["", "f"]),
        st.booleans(),
    ),
)
messages = st.builds(
    Message,
    st.sampled_from(["user", "assistant", "system", "tool", "critic"]),
    st.lists(parts, max_size=3).map(tuple),
    name=st.sampled_from(["", "scout", "writer"]),
)
tool_calls = st.builds(ToolCall, st.sampled_from("fg"), json_values, result=json_values)
samples = st.builds(
    Sample,
    texts | st.lists(messages, max_size=4),
    texts | st.builds(Message, st.just("assistant"), st.lists(parts, max_size=3).map(tuple)),
    expected=st.none() | texts | st.lists(texts, max_size=2),
    documents=st.none() | st.lists(texts, max_size=2),
    variables=st.dictionaries(st.sampled_from("xy"), json_values),
    tool_calls=st.lists(tool_calls, max_size=2),
    expected_tools=st.none()
    | st.lists(st.sampled_from(["f", ToolCall("g", {"n": 1})]), max_size=2),
)

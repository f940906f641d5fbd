import asyncio
import base64
import json
import random
import subprocess
import sys

import pytest
from google.genai import types as gemini
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core import messages as langchain
from langchain_core.load import dumpd
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai import messages as pydantic_ai
from pydantic_ai.models import test as pydantic_ai_test

from ldai import LDAIMetrics, LDMessage, MisuseError, RunnerResult, Sample, ToolCall
from ldai._messages.binary import has_no_visible_text
from ldai._messages.parsing import parse_conversation, split_last_response
from ldai._messages.rendering import to_text_messages
from tests.support.conversations import (
    ANSWER,
    HISTORIES,
    QUESTION,
    RESPONSES,
    anthropic_message,
    as_json,
    chat_completion,
    gemini_response,
    in_every_form,
    openai_response,
    output_message,
)
from tests.support.strategies import corrupted

BYTES = random.Random(0).randbytes(600)
BLOB = base64.b64encode(BYTES).decode()
URL = f"data:image/png;base64,{BLOB}"
PAIRED = """\
user: Oslo or Rome?
assistant: [calls weather({"city":"Oslo"})]
tool: 3 C
assistant: [calls weather({"city":"Rome"})]
tool: [failed] timeout"""


def read_input(value):
    sample = Sample(value, "")
    return sample.input, sample.tool_calls


def read_output(value):
    sample = Sample("", value)
    return sample.output, sample.tool_calls


def read_exchange(input, output):
    sample = Sample(input, output)
    return sample.input, sample.output, sample.tool_calls


def render_history(value):
    return Sample(value, "").input


def build_call(id, name="f", arguments="{}"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def build_exchange(content):
    return [
        {"role": "assistant", "tool_calls": [build_call("a")]},
        {"role": "tool", "tool_call_id": "a", "content": content},
    ]


@in_every_form
@pytest.mark.parametrize("shape", HISTORIES)
def test_each_result_is_shown_with_its_call(shape, form):
    text, calls = read_input(form(HISTORIES[shape]()))
    can_mark_failure = shape not in ("chat", "responses", "share_gpt")
    results = (
        ['{"output":"3 C"}', '{"error":"timeout"}'] if shape == "gemini" else ["3 C", "timeout"]
    )
    expected = PAIRED.replace("3 C", results[0]).replace("timeout", results[1])
    assert text == (expected if can_mark_failure else expected.replace("[failed] ", ""))
    assert [(c.name, c.arguments, c.result, c.is_error) for c in calls] == [
        ("weather", {"city": "Oslo"}, results[0], False),
        ("weather", {"city": "Rome"}, results[1], can_mark_failure),
    ]


def test_langchain_serialized_forms():
    messages = HISTORIES["langchain"]()
    for stored in (dumpd(messages), langchain.messages_to_dict(messages), {"messages": messages}):
        assert read_input(stored)[0] == PAIRED
    assert render_history([("human", "Hi"), ("ai", "Hello")]) == "user: Hi\nassistant: Hello"


def test_tool_call_objects_render_like_vendor_calls():
    oslo = ToolCall("weather", {"city": "Oslo"}, "a", "3 C")
    rome = ToolCall("weather", {"city": "Rome"}, "b", "timeout", is_error=True)
    assert read_input([LDMessage("user", QUESTION), oslo, rome]) == (PAIRED, (oslo, rome))
    assert PAIRED.endswith(f"\n{render_history([rome])}")


def test_late_result_keeps_its_position():
    call_message, result_message = build_exchange("Deleted.")
    text, calls = read_input([call_message, {"role": "user", "content": "Go on."}, result_message])
    assert text == "assistant: [calls f({})]\nuser: Go on.\ntool: [result of f] Deleted."
    assert calls[0].result == "Deleted."


def test_unmatched_result_is_rendered_without_a_call():
    text, calls = read_input(
        [build_exchange("")[0], {"role": "tool", "tool_call_id": "z", "content": "x"}]
    )
    assert (text, calls[0].result) == ("assistant: [calls f({})]\ntool: x", None)


def test_reused_id_refers_to_the_latest_call():
    _, calls = read_input([build_exchange("")[0], *build_exchange("1"), *build_exchange("2")])
    assert [c.result for c in calls] == [None, "1", "2"]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.permutations(range(6)))
def test_results_pair_in_any_order(order):
    call_message = {
        "role": "assistant",
        "tool_calls": [build_call(f"c{n}", arguments=str(n)) for n in range(6)],
    }
    results = [{"role": "tool", "tool_call_id": f"c{n}", "content": str(n)} for n in order]
    lines = [f"assistant: [calls f({n})]\ntool: {n}" for n in range(6)]
    assert render_history([call_message, *results]) == "\n".join(lines)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["user", "assistant", "system", "tool", "Human", "model", "critic"]),
            st.lists(st.text(max_size=8), min_size=1, max_size=3),
            st.sampled_from(["message", "text", "parts"]),
        ),
        max_size=5,
    )
)
def test_plain_text_rendering_is_stable(turns):
    # Stored results are found by the hash of this text.
    def build_message(role, texts, form):
        if form == "message":
            return LDMessage(role, "\n".join(texts))
        parts = [{"type": "text", "text": text} for text in texts]
        return {"role": role, "name": "n", "content": "\n".join(texts) if form == "text" else parts}

    messages = [build_message(*turn) for turn in turns]
    expected = [LDMessage(role, "\n".join(texts)) for role, texts, _ in turns]
    assert to_text_messages(parse_conversation(messages)) == expected
    assert render_history(messages) == "\n".join(f"{m.role}: {m.content}" for m in expected)


@in_every_form
@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "image_url", "image_url": {"url": URL}}, "[image, not shown]"),
        ({"type": "input_file", "file_data": BLOB}, "[file, not shown]"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "[audio, not shown]"),
        ({"type": "image", "source": {"type": "base64", "data": "AAAA"}}, "[image, not shown]"),
        ({"type": "document", "source": {"type": "text", "data": "Terms."}}, "[document]\nTerms."),
        ({"image": {"format": "png", "source": {"bytes": BYTES}}}, "[image, not shown]"),
        (gemini.Part.from_bytes(data=BYTES, mime_type="image/png"), "[image, not shown]"),
        (pydantic_ai.BinaryContent(BYTES, media_type="application/pdf"), "[file, not shown]"),
        (pydantic_ai.ImageUrl("https://example.com/a.png"), "[image, not shown]"),
        ({"type": "text", "text": f"See ![it]({URL})."}, "See ![it]([image, not shown])."),
        ({"type": "thinking", "thinking": "Hm.", "signature": "SECRET"}, "[thinks: Hm.]"),
        ({"type": "quote", "text": "Hi", "by": "A"}, '{"type":"quote","text":"Hi","by":"A"}'),
        ({"type": "redacted_thinking", "data": "SECRET"}, "[thinking, not shown]"),
        (
            {"type": "new", "n": 0, "x": BLOB, "signature": "SECRET", "encrypted_x": "SECRET"},
            '{"type":"new","n":0,"x":"[base64 data, not shown]"}',
        ),
    ],
)
def test_part_rendering(part, expected, form):
    assert render_history(form([{"role": "user", "content": [part]}])) == f"user: {expected}"


@pytest.mark.parametrize(
    "content",
    [
        BLOB,
        URL,
        BYTES,
        base64.encodebytes(BYTES).decode(),
        base64.urlsafe_b64encode(BYTES).decode(),
        json.dumps({"file": base64.encodebytes(BYTES).decode()}),
        json.dumps({"url": URL}).replace("/", "\\/"),
        {"pages": [{"scan": BLOB}]},
        [{"type": "text", "text": BLOB}],
        [{"type": "image", "data": BLOB[:40], "mimeType": "image/png"}],
        [{"type": "image", "source": {"type": "base64", "data": BLOB[:40]}}],
        {"chart": pydantic_ai.BinaryContent(BYTES[:30], media_type="image/png")},
    ],
    ids=range(12),
)
def test_base64_in_a_tools_result_is_hidden(content):
    text, (call,) = read_input(build_exchange(content))
    assert "not shown]" in call.result and call.result in text
    assert not any(BLOB[n : n + 8] in text for n in range(len(BLOB) - 8))


@pytest.mark.parametrize(
    "content",
    [
        BYTES.hex(),
        BYTES.hex().upper(),
        "ACGT" * 200,
        "-" * 400,
        "\n".join(["src/main/java/com/example/billing/internal/InvoiceRendererFactory"] * 9),
        [{"type": "file", "name": "a.txt", "size": 3}],
        [{"type": "image", "id": 7}],
        [{"text": "A passage.", "score": 0.5}],
        [{"type": "text", "text": "A passage.", "source": "faq.md"}],
        {"signature": "def f(x)", "data": [1, None]},
        [],
    ],
    ids=range(11),
)
def test_tool_data_is_rendered_unchanged(content):
    result = read_input(build_exchange(content))[1][0].result
    assert (result if isinstance(content, str) else json.loads(result)) == content


@pytest.mark.parametrize("blob", [BLOB, URL], ids=["bare", "url"])
def test_text_around_base64_is_preserved(blob):
    result = read_input(build_exchange(f"Chart: {blob}\nSales fell."))[1][0].result
    assert result.startswith("Chart: [") and result.endswith("not shown]\nSales fell.")


@in_every_form
@pytest.mark.parametrize("shape", RESPONSES)
def test_a_response_is_judged_as_its_text_would_be(shape, form):
    assert read_exchange(QUESTION, form(RESPONSES[shape]())) == (QUESTION, ANSWER, ())


def test_choices_messages_and_parts_are_accepted_as_output():
    for output in (
        RESPONSES["chat"]().choices[0],
        RESPONSES["chat"]().choices[0].message,
        RESPONSES["responses"]().output,
        RESPONSES["anthropic"]().content,
        RESPONSES["gemini"]().candidates[0],
        RESPONSES["gemini"]().parts,
        LDMessage("assistant", ANSWER),
        RunnerResult(ANSWER, LDAIMetrics(True)),
    ):
        assert read_output(output) == (ANSWER, ())


def test_a_call_that_awaits_its_result_is_the_response():
    response = chat_completion({"content": "One moment.", "tool_calls": [build_call("a")]})
    assert read_output(response) == ("One moment.\n[calls f({})]", (ToolCall("f", {}, "a"),))


@in_every_form
def test_an_agents_steps_join_the_history(form):
    state = form({"messages": [*HISTORIES["langchain"](), langchain.AIMessage(ANSWER)]})
    for input in ([("user", QUESTION)], state["messages"][:-1]):
        history, answer, calls = read_exchange(input, state)
        assert (history, answer, [c.result for c in calls]) == (PAIRED, ANSWER, ["3 C", "timeout"])


def test_a_pydantic_ai_run_with_a_structured_answer():
    class Forecast(BaseModel):
        degrees: int

    model = pydantic_ai_test.TestModel()
    agent = Agent(model, instructions="Be brief.", output_type=Forecast)
    agent.tool_plain(lambda: "3 C", name="weather")
    result = asyncio.run(agent.run(QUESTION))
    history, answer, calls = read_exchange(QUESTION, result)
    assert history == f"{QUESTION}\nassistant: [calls weather({{}})]\ntool: 3 C"
    assert (answer, [c.name for c in calls]) == ('{"degrees":0}', ["weather"])
    assert render_history(result.all_messages()).count("system: Be brief.") == 1


@in_every_form
def test_hosted_tool_calls_are_steps(form):
    page = {"type": "web_search_result", "title": "Met", "url": "u", "encrypted_content": "SECRET"}
    cited = {"type": "web_search_result_location", "url": "u", "cited_text": "c"}
    claude = anthropic_message(
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        {"type": "text", "text": "Oslo is "},
        {"type": "text", "text": "cold.", "citations": [{**cited, "encrypted_index": "SECRET"}]},
    )
    gpt = openai_response(
        output_message("Let me look.", phase="commentary"),
        {"type": "web_search_call", "id": "s", "action": {"type": "search", "query": "Oslo"}},
        output_message(ANSWER),
    )
    for response, step in ((claude, '"title":"Met"'), (gpt, "assistant: Let me look.")):
        history, answer, calls = read_exchange("", form(response))
        assert (answer, [c.name for c in calls]) == (ANSWER, ["web_search"])
        assert '"query":"Oslo"' in history and step in history and "SECRET" not in history


def test_gemini_automatic_function_calls_are_steps():
    steps = HISTORIES["gemini"]()
    response = gemini_response({"text": ANSWER}, automatic_function_calling_history=steps)
    assert read_exchange(steps[:1], response)[:2] == (render_history(steps), ANSWER)


def test_refusal_and_empty_reply_are_judged_verbatim():
    assert read_output(chat_completion({"refusal": "I cannot."}))[0] == "I cannot."
    for empty in ([], chat_completion({"content": ""}), anthropic_message()):
        assert read_output(empty) == ("", ())


@pytest.mark.parametrize(
    "output",
    [
        chat_completion(),
        chat_completion({}, finish_reason="content_filter"),
        gemini.GenerateContentResponse(prompt_feedback={"block_reason": "SAFETY"}),
        gemini_response(gemini.Part.from_bytes(data=BYTES, mime_type="image/png")),
        openai_response({"type": "image_generation_call", "id": "i", "result": BLOB}),
        anthropic_message({"type": "thinking", "thinking": "Hm.", "signature": "s"}),
        {"messages": HISTORIES["langchain"]()},
        {"messages": [langchain.HumanMessage(QUESTION)]},
        RunnerResult("HTTP 500", LDAIMetrics(False)),
        URL,
        f"![chart]({URL})\n",
    ],
    ids=range(11),
)
def test_response_without_an_answer_has_no_visible_text(output):
    assert has_no_visible_text(read_output(output)[0])


@pytest.mark.parametrize("text", ["", " ", "[1, 2]", "[image, not shown] is a cat", f"See {URL}"])
def test_ordinary_text_is_visible(text):
    assert not has_no_visible_text(text)


def build_nested_list(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("read", "value", "message"),
    [
        (read_output, chat_completion({"content": "a"}, {"content": "b"}), "2 choices"),
        (read_output, {"answer": 4}, "dict with the fields answer; .* JSON text"),
        (read_output, None, "NoneType"),
        (read_output, {"role": "admin", "name": "Ada"}, "JSON text"),
        (read_output, {"parts": ["wheel", "axle"]}, "JSON text"),
        (read_output, {"question": "Which?", "choices": ["a"]}, "JSON text"),
        (read_output, {"choices": [{"delta": {"content": "a"}}]}, "one chunk"),
        (read_input, 4, "got int"),
        (read_input, b"Hi", "got bytes"),
        (read_input, {"question": "Hi"}, "dict with the fields question"),
        (read_input, [LDMessage("user", "Hi"), "Hello"], "got str .message 2"),
        (read_input, [{"content": "Hi"}], "with a role"),
        (read_input, [{"role": "assistant", "tool_calls": ["f"]}], "must be a dict"),
        (read_input, [{"role": "assistant", "tool_calls": [{"id": "a"}]}], "no name"),
        (read_input, build_exchange(build_nested_list(5000)), "nested more than 100"),
    ],
    ids=range(15),
)
def test_unknown_shape_raises_misuse_error(read, value, message):
    with pytest.raises(MisuseError, match=message):
        read(value)


EVERY_SHAPE = [as_json(build()) for build in (*HISTORIES.values(), *RESPONSES.values())]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.sampled_from(EVERY_SHAPE).flatmap(corrupted))
def test_corrupted_input_is_parsed_or_raises_misuse_error(value):
    for read in (read_input, read_output):
        try:
            text, calls = read(value)
        except MisuseError:
            continue
        assert isinstance(text, str) and all(isinstance(c.name, str) for c in calls)


@pytest.mark.parametrize("shape", HISTORIES)
def test_the_last_assistant_turn_is_split_off(shape):
    history = as_json(HISTORIES[shape]())
    reply = (
        {"from": "gpt", "value": ANSWER}
        if shape == "share_gpt"
        else {"type": "ai", "content": ANSWER}
    )
    messages = parse_conversation([*history, reply, {"role": "user", "content": "Thanks."}])
    before, response = split_last_response(messages)
    assert (before, response.text) == (parse_conversation(history), ANSWER)
    assert split_last_response(parse_conversation(history[:1])) is None


def test_no_vendors_package_is_imported():
    code = "import sys, ldai; ldai.Sample([('user', 'Hi')], 'Hello'); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    vendors = {"openai", "anthropic", "google", "langchain_core", "pydantic_ai"}
    assert vendors.isdisjoint(loaded.stdout.split())

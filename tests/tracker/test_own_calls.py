import asyncio
import contextlib

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic_ai import Agent
from pydantic_ai.models import test as pydantic_ai_test

from ldai import LDAIMetrics, MisuseError, RunnerResult, TokenUsage
from ldai.testing import completion_flag
from tests.support.conversations import (
    ANSWER,
    RESPONSES,
    as_json,
    chat_completion,
    gemini_response,
)
from tests.support.helpers import list_run_event_names
from tests.support.own_clients import list_stream_events, sse, stream_for_client
from tests.support.strategies import corrupted
from tests.support.vendor import KEY, FakeVendor, reply_with_error, send_bytes
from tests.support.vendor_replies import (
    REPLIES,
    FakeResponse,
    build_stream_chunks,
    build_stream_error,
    build_stream_events,
)

REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
SDK_FORMATS = ["chat", "responses", "anthropic"]
COMPLETE_RUN_EVENTS = ["tokens:ttf", "duration:total", "generation:success", "tokens:total"]


@pytest.fixture
def tracker(kit):
    kit.set_flag("bot", completion_flag())
    return kit.ai.completion_config("bot", kit.context).create_tracker()


@pytest.fixture
def vendor():
    # The requests come from the vendors' own clients, so there is nothing of ours to check.
    with FakeVendor(strict=False) as server:
        yield server


def create_client(vendor, format, is_async=False):
    if format == "anthropic":
        kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        return kind(base_url=vendor.url, api_key=KEY, max_retries=0)
    kind = openai.AsyncOpenAI if is_async else openai.OpenAI
    return kind(base_url=f"{vendor.url}/v1", api_key=KEY, max_retries=0)


def open_stream(client, format):
    if format == "anthropic":
        return client.messages.create(**REQUEST, max_tokens=9, stream=True)
    if format == "responses":
        return client.responses.create(model="m", input="Hi", stream=True)
    return client.chat.completions.create(**REQUEST, stream=True)


@pytest.fixture
def consume(tracker, vendor, call):
    """consume(format) reads a stream of the vendor's own sync or async client."""

    def consume_sync(format, stop_at):
        with create_client(vendor, format) as client:
            with tracker.track_stream(lambda: open_stream(client, format)) as stream:
                for _ in stream:
                    if stream.text == stop_at:
                        break
            return stream

    async def consume_async(format, stop_at):
        async with create_client(vendor, format, is_async=True) as client:
            async with tracker.track_stream(open_stream(client, format)) as stream:
                async for _ in stream:
                    if stream.text == stop_at:
                        break
            return stream

    def consume(format, stop_at=None):
        return (
            asyncio.run(consume_async(format, stop_at))
            if call.is_async
            else consume_sync(format, stop_at)
        )

    return consume


@pytest.mark.parametrize("dump", [lambda value: value, as_json], ids=["object", "json"])
@pytest.mark.parametrize("shape", RESPONSES)
def test_a_response_gives_its_metrics(tracker, shape, dump):
    response = dump(RESPONSES[shape]())
    assert tracker.track_metrics_of(LDAIMetrics.from_response, lambda: response) is response
    summary = tracker.get_summary()
    assert (summary.success, summary.tokens) == (True, TokenUsage(35, 30, 5, cached=20))


@pytest.mark.parametrize("stop", [None, "truncated", "refusal", "filter"])
def test_only_a_finished_answer_is_a_success(format, stop):
    metrics = LDAIMetrics.from_response(REPLIES[format](FakeResponse("Hi.", stop=stop)))
    assert (metrics.success, metrics.tokens.total) == (stop is None, 15)


@pytest.mark.parametrize(
    "response",
    [
        chat_completion(),
        {"error": {"message": "Provider returned error", "code": 502}},
        gemini_response({"text": "Hi"}, finish_reason="RECITATION"),
        AIMessage("Hi", response_metadata={"finish_reason": "length"}),
        AIMessage("Hi", response_metadata={"status": "incomplete"}),
        RunnerResult("HTTP 500", LDAIMetrics(False)),
        {"id": "gen-1", "choices": None},
        openai.types.chat.ChatCompletion.construct(id="gen-1", choices=None),
    ],
    ids=range(8),
)
def test_unsuccessful_responses_record_an_error(response):
    assert LDAIMetrics.from_response(response).success is False


def test_tool_calls_are_named(format):
    reply = REPLIES[format](FakeResponse(calls=[("now", {}), ("now", {}), ("add", {})]))
    assert LDAIMetrics.from_response(reply).tool_calls == ["now", "now", "add"]


def test_agent_tokens_cover_only_the_current_run():
    def usage(tokens, **fields):
        usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
        return AIMessage("Hi", usage_metadata=usage, **fields)

    calls = [{"name": "now", "args": {}, "id": "a"}]
    messages = [
        usage(100, tool_calls=calls),
        HumanMessage("Hi"),
        usage(1, tool_calls=calls),
        usage(2),
    ]
    metrics = LDAIMetrics.from_response({"messages": messages})
    assert (metrics.tokens.total, metrics.tool_calls) == (3, ["now"])

    agent = Agent(pydantic_ai_test.TestModel(), output_type=int)
    agent.tool_plain(lambda: "noon", name="now")
    result = asyncio.run(agent.run("Hi"))
    metrics = LDAIMetrics.from_response(result)
    assert (metrics.tokens.total, metrics.tool_calls) == (result.usage.total_tokens, ["now"])


@pytest.mark.parametrize("format", SDK_FORMATS)
def test_complete_stream_records_success(kit, tracker, vendor, consume, format):
    vendor.script.append(stream_for_client(format, FakeResponse(ANSWER)))
    assert consume(format).text == ANSWER
    assert list_run_event_names(kit) == [*COMPLETE_RUN_EVENTS, "tokens:input", "tokens:output"]
    assert tracker.get_summary().tokens.total == 15


@pytest.mark.parametrize("format", SDK_FORMATS)
def test_silently_truncated_stream_records_an_error(tracker, vendor, consume, format):
    events = list_stream_events(format, FakeResponse(ANSWER))
    vendor.script.append(send_bytes(sse(format, events[: -2 if format == "chat" else -1])))
    with contextlib.suppress(openai.OpenAIError, anthropic.AnthropicError):
        consume(format)
    assert tracker.get_summary().success is False


@pytest.mark.parametrize(
    "step",
    [
        reply_with_error("No.", 500),
        send_bytes(
            [
                *build_stream_chunks("chat", FakeResponse("Hi there"))[:2],
                build_stream_error("chat", "No."),
            ]
        ),
    ],
    ids=["at the start", "midway"],
)
def test_the_clients_error_is_recorded_and_raised(tracker, vendor, consume, step):
    vendor.script.append(step)
    with pytest.raises(openai.APIError, match="No"):
        consume("chat")
    assert tracker.get_summary().success is False


@pytest.mark.parametrize("format", SDK_FORMATS)
def test_abandoned_stream_records_no_outcome(kit, tracker, vendor, consume, format):
    encoded_chunks = sse(format, list_stream_events(format, FakeResponse(ANSWER)))
    vendor.script.append(
        send_bytes(encoded_chunks[:-1] if format != "chat" else encoded_chunks[:2], then_hang=True)
    )
    assert consume(format, stop_at=ANSWER[:3]).response.is_closed
    assert list_run_event_names(kit)[:2] == COMPLETE_RUN_EVENTS[:2]
    assert tracker.get_summary().success is None


def test_caller_exception_records_no_model_error(tracker):
    with pytest.raises(KeyError), tracker.track_stream(iter(["a", "b"])) as stream:
        raise KeyError(next(stream))
    assert tracker.get_summary().success is None


def test_cancelled_task_records_no_outcome(kit, tracker):
    async def chunks():
        yield "a"
        asyncio.current_task().cancel()
        await asyncio.Future()

    async def read():
        return [chunk async for chunk in tracker.track_stream(chunks())]

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read())
    assert list_run_event_names(kit) == COMPLETE_RUN_EVENTS[:2]


@pytest.mark.parametrize("reads_text", [True, False])
def test_anthropics_helper_keeps_its_methods(tracker, vendor, call, reads_text):
    vendor.script.append(stream_for_client("anthropic", FakeResponse(ANSWER)))

    def consume_sync():
        with (
            create_client(vendor, "anthropic") as client,
            tracker.track_stream(client.messages.stream(**REQUEST, max_tokens=9)) as stream,
        ):
            return list(stream.text_stream) if reads_text else [], stream.get_final_text()

    async def consume_async():
        async with (
            create_client(vendor, "anthropic", is_async=True) as client,
            tracker.track_stream(client.messages.stream(**REQUEST, max_tokens=9)) as stream,
        ):
            texts = [text async for text in stream.text_stream] if reads_text else []
            return texts, await stream.get_final_text()

    texts, final = asyncio.run(consume_async()) if call.is_async else consume_sync()
    assert ("".join(texts), final) == (ANSWER if reads_text else "", ANSWER)
    assert (tracker.get_summary().success, tracker.get_summary().tokens.total) == (True, 15)


def test_openais_helper_is_read_without_with(tracker, vendor):
    vendor.script.append(FakeResponse(ANSWER))
    with create_client(vendor, "chat") as client:
        stream = tracker.track_stream(client.chat.completions.stream(**REQUEST))
        assert "content.done" in [event.type for event in stream]
    assert (stream.text, tracker.get_summary().tokens.total) == (ANSWER, 15)


def build_chunks(format, response):
    if format == "gemini":
        reason = "MAX_TOKENS" if response.stop else "STOP"
        thought = {"text": "Hm.", "thought": True}
        opening = gemini_response(thought, {"text": response.text[:3]}, finish_reason=None)
        return [opening, gemini_response({"text": response.text[3:]}, finish_reason=reason)]
    return [
        {name: event} if name else event for name, event in build_stream_events(format, response)
    ]


@pytest.mark.parametrize("stop", [None, "truncated", "broken"])
@pytest.mark.parametrize("format", [*REPLIES, "gemini"])
def test_chunks_are_forwarded_unchanged(tracker, format, stop):
    chunks = build_chunks(format, FakeResponse(ANSWER, stop=stop))
    if stop == "broken":
        chunks = build_chunks(format, FakeResponse(ANSWER))[: len(chunks) // 2]
    stream = tracker.track_stream({"stream": chunks} if format == "converse" else chunks)
    assert list(map(id, stream)) == list(map(id, chunks))
    assert tracker.get_summary().success is (stop is None)
    assert stop == "broken" or (stream.text == ANSWER and tracker.get_summary().tokens.cached)


def test_the_first_token_is_the_first_word_and_not_the_first_chunk(tracker):
    stream = tracker.track_stream(build_chunks("anthropic", FakeResponse(ANSWER)))
    timed = [tracker.get_summary().time_to_first_token is not None for _ in stream]
    assert timed[:3] == [False, False, True]


def build_chat_tool_chunks():
    first = {"index": 0, "id": "a", "function": {"name": "now", "arguments": "{"}}
    deltas = [
        {"role": "assistant", "content": "Let me see.", "tool_calls": [first]},
        {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]},
    ]
    chunks = [{"id": "t", "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    return chunks + [{**chunk, "id": "t"} for chunk in build_chunks("chat", FakeResponse())[-2:]]


@pytest.mark.parametrize(
    "chunks",
    [
        build_chat_tool_chunks(),
        [{"type": "content_block_start", "content_block": {"type": "tool_use", "name": "now"}}],
        [{"contentBlockStart": {"start": {"toolUse": {"name": "now"}}}}],
        [gemini_response({"function_call": {"name": "now"}})],
        [
            {
                "type": "response.completed",
                "response": REPLIES["responses"](FakeResponse(calls=[("now", {})])),
            }
        ],
    ],
    ids=["chat", "anthropic", "converse", "gemini", "responses"],
)
def test_a_streams_tool_calls_are_counted_once(tracker, chunks):
    list(tracker.track_stream(chunks))
    assert tracker.get_summary().tool_calls == ["now"]


@pytest.mark.parametrize(
    "mode", ["messages", "values", "updates", ["updates", "messages"]], ids=str
)
def test_a_langgraph_stream(tracker, vendor, mode):
    def now() -> str:
        """Tell the time."""
        return "noon"

    def calling(received):
        whole = FakeResponse("Let me see.", calls=[("now", {})])
        return send_bytes(sse("chat", build_chat_tool_chunks())) if received.streaming else whole

    vendor.script.extend([calling, FakeResponse(ANSWER)])
    with create_client(vendor, "chat") as client:
        chat = ChatOpenAI(api_key=KEY, root_client=client, client=client.chat.completions)
        graph = StateGraph(MessagesState)
        graph.add_node("agent", lambda state: {"messages": chat.invoke(state["messages"])})
        graph.add_node("tools", ToolNode([now]))
        graph.add_edge(START, "agent").add_edge("tools", "agent")
        graph.add_conditional_edges("agent", tools_condition)
        stream = tracker.track_stream(graph.compile().stream({"messages": "Hi"}, stream_mode=mode))
        list(stream)
    summary = tracker.get_summary()
    assert (stream.text, summary.success, summary.tool_calls) == (ANSWER, True, ["now"])
    assert summary.tokens.total == 30


def test_a_pydantic_ai_stream(tracker):
    agent = Agent(pydantic_ai_test.TestModel(custom_output_text=ANSWER))
    agent.tool_plain(lambda: "noon", name="now")

    async def read():
        async with tracker.track_stream(agent.run_stream_events("Hi")) as stream:
            return "".join([text async for text in stream.text_stream]), stream.text

    assert asyncio.run(read()) == (ANSWER, ANSWER)
    summary = tracker.get_summary()
    assert (summary.success, summary.tool_calls) == (True, ["now"]) and summary.tokens.total


@given(
    st.sampled_from([build_chunks(format, FakeResponse(ANSWER)) for format in REPLIES]).flatmap(
        corrupted
    )
)
def test_malformed_chunks_never_raise(kit, chunks):
    chunks = chunks if isinstance(chunks, list) else [chunks]
    kit.set_flag("bot", completion_flag())
    tracker = kit.ai.completion_config("bot", kit.context).create_tracker()
    assert list(map(id, tracker.track_stream(chunks))) == list(map(id, chunks))
    assert tracker.get_summary().success is not None


def test_a_graphs_state_with_no_conversation_does_not_break_its_stream(tracker):
    stream = tracker.track_stream([{"messages": ["a", "b"]}])
    assert (list(stream), stream.text) == ([{"messages": ["a", "b"]}], "")
    assert tracker.get_summary().success


def test_a_stream_with_no_chunk_is_an_error(tracker):
    assert list(tracker.track_stream([])) == []
    assert tracker.get_summary().success is False


def test_misuse_records_nothing(kit, tracker):
    async def chunks():
        yield "a"

    async def read_async():
        return [chunk async for chunk in tracker.track_stream(["a"])]

    for wrong in (RESPONSES["chat"](), "text", None):
        with pytest.raises(MisuseError, match="track_metrics_of"):
            tracker.track_stream(wrong)
    with pytest.raises(MisuseError, match="async for"):
        list(tracker.track_stream(chunks()))
    with pytest.raises(MisuseError, match="not async"):
        asyncio.run(read_async())
    assert list_run_event_names(kit) == []

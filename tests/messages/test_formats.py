"""The parts and containers that are particular to one vendor, framework or tracing tool."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from google.genai import interactions
from google.genai import types as gemini
from langchain_core import messages as langchain
from langchain_core.load import dumpd
from langchain_core.outputs import ChatGeneration, LLMResult
from pydantic import TypeAdapter
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel as ScriptedModel

from ldai import LDAIMetrics, MisuseError, Sample, TokenUsage, ToolCall
from ldai._messages.parsing import is_conversation, is_response
from ldai.testing import completion_flag
from tests.messages.fixtures import PNG
from tests.support.conversations import (
    ANSWER,
    HISTORIES,
    QUESTION,
    RESPONSES,
    anthropic_message,
    as_json,
    converse_response,
    gemini_response,
    in_every_form,
    openai_response,
    output_message,
)

USAGE = {"total_input_tokens": 30, "total_cached_tokens": 20, "total_output_tokens": 3}
USAGE |= {"total_thought_tokens": 2, "total_tokens": 35}
SEARCH_STEPS = [
    {"type": "thought", "signature": "U0VDUkVU"},
    {"type": "google_search_call", "id": "s", "arguments": {"queries": ["Oslo"]}},
    {"type": "google_search_result", "call_id": "s", "result": [{"search_suggestions": "Met"}]},
]


def build_interaction(*steps, status="completed"):
    fields = {"id": "i", "status": status, "steps": steps, "usage": USAGE}
    return interactions.Interaction.model_validate(fields)


def build_text_step(text, type="model_output"):
    return {"type": type, "content": [{"type": "text", "text": text}]}


def test_pydantic_ai_history_and_result_share_one_call():
    agent = Agent(ScriptedModel())
    agent.tool_plain(lambda: "ok", name="refund")
    result = asyncio.run(agent.run(QUESTION))
    sample = Sample(result.all_messages(), result)
    assert [call.name for call in sample.tool_calls] == ["refund"]
    assert sample.input.count("[calls refund") == 1


def test_resumed_state_adds_only_the_new_steps():
    history = HISTORIES["langchain"]()
    state = {"messages": [*history, langchain.AIMessage(ANSWER)]}
    assert Sample(history[:2], state) == Sample(history, ANSWER)


def test_step_that_resembles_one_in_the_input_is_not_dropped():
    earlier, later = ToolCall("f", {}, result="ok"), ToolCall("g", {}, result="ok")
    sample = Sample([("user", "q"), earlier], [later, ("assistant", ANSWER)])
    assert sample.tool_calls == (earlier, later)


def test_reply_that_was_appended_to_the_history_has_its_calls_once():
    history = HISTORIES["chat"]()[:2]
    assert len(Sample(history, history[-1]).tool_calls) == 2


@in_every_form
def test_last_agent_of_a_multi_agent_state_gives_the_answer(form):
    replies = [langchain.AIMessage(text, name=name) for name, text in ("aA", "bB", "aC")]
    sample = Sample("q", form({"messages": [langchain.HumanMessage("q"), *replies]}))
    assert (sample.input, sample.output) == ("q\nassistant (a): A\nassistant (b): B", "C")


@in_every_form
def test_gemini_code_execution_is_a_step(form):
    response = gemini_response(
        {"executable_code": {"code": "print(6*7)", "language": "PYTHON"}},
        {"code_execution_result": {"outcome": "OUTCOME_OK", "output": "42"}},
        {"text": "It is "},
        {"text": "42."},
    )
    sample = Sample("q", form(response))
    arguments = {"code": "print(6*7)", "language": "PYTHON"}
    assert sample.output == "It is 42."
    assert sample.tool_calls == (ToolCall("code_execution", arguments, result="42"),)


@in_every_form
def test_gemini_system_instruction_and_grounding_are_shown(form):
    config = gemini.GenerateContentConfig(system_instruction="Be brief.")
    response = gemini_response({"text": ANSWER})
    response.candidates[0].grounding_metadata = gemini.GroundingMetadata(
        web_search_queries=["Oslo"], grounding_chunks=[{"web": {"title": "Met", "uri": "u"}}]
    )
    sample = Sample(form({"model": "m", "contents": QUESTION, "config": config}), form(response))
    assert sample.output == ANSWER
    assert sample.input.splitlines() == [
        "system: Be brief.",
        f"user: {QUESTION}",
        'assistant: [calls google_search({"queries":["Oslo"]})]',
        'tool: [{"web":{"title":"Met","uri":"u"}}]',
    ]


def test_bedrock_citations_keep_the_cited_text():
    cited = {"content": [{"text": "cold"}], "citations": [{"title": "Met"}]}
    response = converse_response({"text": "Oslo is "}, {"citationsContent": cited}, {"text": "."})
    assert Sample("q", response).output == ANSWER


@in_every_form
def test_interaction_has_an_answer_steps_and_usage(form):
    question = build_text_step(QUESTION, "user_input")
    response = form(build_interaction(question, *SEARCH_STEPS, build_text_step(ANSWER)))
    sample = Sample(
        {"model": "m", "system_instruction": "Be brief.", "input": [question]}, response
    )
    assert sample.output == ANSWER and sample.input.startswith(
        f"system: Be brief.\nuser: {QUESTION}"
    )
    assert sample.tool_calls == (
        ToolCall("google_search", {"queries": ["Oslo"]}, "s", '[{"search_suggestions":"Met"}]'),
    )
    expected = LDAIMetrics(True, TokenUsage(35, 30, 5, 20), ["google_search"])
    assert LDAIMetrics.from_response(response) == expected


def test_interaction_that_awaits_a_tool_succeeds_and_a_failed_one_does_not():
    call = {"type": "function_call", "id": "a", "name": "f", "arguments": {}}
    pending = build_interaction(call, status="requires_action")
    assert Sample("q", pending).output == "[calls f({})]"
    assert LDAIMetrics.from_response(pending).success
    result = {"type": "function_result", "call_id": "a", "result": "no", "is_error": True}
    assert Sample([call, result], "").tool_calls == (ToolCall("f", {}, "a", "no", True),)
    assert not LDAIMetrics.from_response(build_interaction(status="failed")).success


@pytest.mark.parametrize(
    ("last_event", "success"),
    [
        ({"event_type": "interaction.completed", "status": "completed"}, True),
        ({"event_type": "interaction.completed", "status": "failed"}, False),
        ({"event_type": "error", "error": {"message": "No."}}, False),
        ({"event_type": "step.stop", "index": 1}, False),
    ],
)
def test_interactions_stream(kit, last_event, success):
    final = {"id": "i", "status": last_event.get("status"), "usage": USAGE}
    events = [
        {"event_type": "interaction.created", "interaction": {"id": "i", "status": "in_progress"}},
        {"event_type": "step.start", "index": 0, "step": SEARCH_STEPS[1]},
        {"event_type": "step.start", "index": 1, "step": {"type": "model_output"}},
        {"event_type": "step.delta", "index": 1, "delta": {"type": "text", "text": ANSWER}},
        {**last_event, "interaction": final} if "status" in last_event else last_event,
    ]
    kit.set_flag("bot", completion_flag())
    tracker = kit.ai.completion_config("bot", kit.context).create_tracker()
    stream = tracker.track_stream(
        map(TypeAdapter(interactions.InteractionSSEEvent).validate_python, events)
    )
    assert len(list(stream)) == 5 and stream.text == ANSWER
    summary = tracker.get_summary()
    assert (summary.success, summary.tool_calls) == (success, ["google_search"])
    assert summary.tokens == (TokenUsage(35, 30, 5, 20) if "status" in last_event else None)


def build_ollama_chunks(stop_reason):
    message = {"role": "assistant", "content": ANSWER, "tool_calls": [{"function": {"name": "f"}}]}
    counts = {"prompt_eval_count": 30, "eval_count": 5}
    return [
        {"model": "m", "done": False, "message": {"role": "assistant", "thinking": "Hm."}},
        {"model": "m", "done": False, "message": message},
        {"model": "m", "done": True, "done_reason": stop_reason, **counts},
    ]


def build_mistral_chunks(stop_reason):
    delta = {"content": ANSWER, "tool_calls": [{"function": {"name": "f"}}]}
    usage = {"prompt_tokens": 30, "completion_tokens": 5}
    return [
        {"data": {"choices": [{"index": 0, "delta": delta}]}},
        {"data": {"choices": [{"index": 0, "finish_reason": stop_reason}], "usage": usage}},
    ]


@pytest.mark.parametrize("build_chunks", [build_ollama_chunks, build_mistral_chunks])
@pytest.mark.parametrize("stop_reason", ["stop", "length", None])
def test_ollama_and_mistral_streams(kit, build_chunks, stop_reason):
    chunks = build_chunks(stop_reason)[: None if stop_reason else -1]
    kit.set_flag("bot", completion_flag())
    tracker = kit.ai.completion_config("bot", kit.context).create_tracker()
    stream = tracker.track_stream(chunks)
    assert list(stream) == chunks and stream.text == ANSWER
    summary = tracker.get_summary()
    assert (summary.success, summary.tool_calls) == (stop_reason == "stop", ["f"])
    assert summary.tokens == (TokenUsage(35, 30, 5) if stop_reason else None)


OPENTELEMETRY = [
    {"role": "user", "parts": [{"type": "text", "content": "Where?"}]},
    {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": "a", "name": "f", "arguments": {}}],
    },
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "a", "response": "Oslo"}]},
]
OPENINFERENCE_CALL = {"tool_call.function.name": "f", "tool_call.function.arguments": "{}"}
VERCEL_CALL = {"toolCallId": "a", "toolName": "f"}
TRANSCRIPTS = {
    "opentelemetry": OPENTELEMETRY,
    "opentelemetry span": {"gen_ai.input.messages": json.dumps(OPENTELEMETRY)},
    "openinference": [
        {"message.role": "user", "message.content": "Where?"},
        {"message.role": "assistant", "message.tool_calls": [OPENINFERENCE_CALL]},
        {"message": {"role": "tool", "content": "Oslo"}},
    ],
    "responses request": {
        "model": "m",
        "input": [
            {"role": "user", "content": "Where?"},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "Oslo"},
        ],
    },
    "deepeval": {
        "turns": [
            {"role": "user", "content": "Where?"},
            {
                "role": "assistant",
                "content": "",
                "tools_called": [{"name": "f", "input_parameters": {}, "output": "Oslo"}],
            },
        ]
    },
    "ragas": [
        {"type": "human", "content": "Where?"},
        {"type": "ai", "content": "", "tool_calls": [{"name": "f", "args": {}}]},
        {"type": "tool", "content": "Oslo"},
    ],
    "autogen": [
        {"type": "TextMessage", "source": "user", "content": "Where?"},
        {"type": "ToolCallRequestEvent", "source": "scout"}
        | {"content": [{"id": "a", "name": "f", "arguments": "{}"}]},
        {"type": "ToolCallExecutionEvent", "source": "scout"}
        | {"content": [{"call_id": "a", "name": "f", "content": "Oslo"}]},
    ],
    "llama index": [
        {"role": "user", "blocks": [{"block_type": "text", "text": "Where?"}]},
        {
            "role": "assistant",
            "blocks": [{"block_type": "tool_call", "tool_name": "f", "tool_kwargs": {}}],
        },
        {"role": "tool", "blocks": [{"block_type": "text", "text": "Oslo"}]},
    ],
    "ai sdk": [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": [{"type": "tool-call", **VERCEL_CALL, "input": {}}]},
        {
            "role": "tool",
            "content": [
                {"type": "tool-result", **VERCEL_CALL, "output": {"type": "text", "value": "Oslo"}}
            ],
        },
    ],
    "ai sdk ui": [
        {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Where?"}]},
        {
            "role": "assistant",
            "parts": [
                {"type": "step-start"},
                {"type": "tool-f", "toolCallId": "a", "state": "output-available"}
                | {"input": {}, "output": "Oslo"},
            ],
        },
    ],
}


@pytest.mark.parametrize("transcript", TRANSCRIPTS.values(), ids=TRANSCRIPTS)
def test_exported_transcript(transcript):
    assert is_conversation(transcript)
    assert Sample(transcript, "").input.startswith(
        "user: Where?\nassistant: [calls f({})]\ntool: Oslo"
    )


def test_deepeval_retrieval_context_precedes_its_turn():
    turn = {"role": "assistant", "content": "Yes.", "retrieval_context": ["30 days.", "No fee."]}
    sample = Sample("q", turn)
    assert (sample.input, sample.output) == ("q\ntool: 30 days.\nNo fee.", "Yes.")


def test_opentelemetry_output_and_blob():
    blob = {"type": "blob", "modality": "image", "mime_type": "image/png", "content": PNG.base64}
    parts = [{"type": "reasoning", "content": "Hm."}, {"type": "text", "content": ANSWER}]
    reply = {"role": "assistant", "parts": parts, "finish_reason": "stop"}
    for output in ([reply], {"gen_ai.output.messages": json.dumps([reply])}):
        sample = Sample([{"role": "user", "parts": [blob]}], output)
        assert (sample.output, sample.media) == (ANSWER, (PNG,))


def test_opentelemetry_names_transcriptions_and_server_calls():
    call = {"type": "server_tool_call", "name": "search", "server_tool_call": {"query": "Oslo"}}
    result = {"type": "server_tool_call_response", "server_tool_call_response": "Cold."}
    history = [
        {"role": "user", "parts": [{"type": "transcription", "content": "Where?"}]},
        {"role": "assistant", "name": "scout", "parts": [call, result]},
        {"role": "assistant", "name": "writer", "parts": [{"type": "text", "content": "Oslo."}]},
    ]
    assert Sample(history, "").input.splitlines() == [
        "user: Where?",
        'assistant (scout): [calls search({"query":"Oslo"})]',
        "tool: Cold.",
        "assistant (writer): Oslo.",
    ]


def test_opentelemetry_server_call_is_a_step_even_without_a_result():
    call = {"type": "server_tool_call", "name": "f", "server_tool_call": {}}
    result = {"type": "server_tool_call_response", "id": "a", "server_tool_call_response": "ok"}
    parts = [call | {"id": "a"}, call | {"id": "b"}, result, {"type": "text", "content": ANSWER}]
    sample = Sample("q", {"role": "assistant", "parts": parts})
    assert sample.output == ANSWER
    assert sample.tool_calls == (ToolCall("f", {}, "a", "ok"), ToolCall("f", {}, "b"))


@pytest.mark.parametrize(
    "fields",
    [
        {"message.tool_calls.0.tool_call.function.name": "f"},
        {"message.function_call_name": "f"},
        {
            "message.contents.10.message_content.type": "tool_use",
            "message.contents.10.tool_call.id": "a",
            "message.contents.10.tool_call.function.name": "f",
            "message.tool_calls.0.tool_call.id": "a",
            "message.tool_calls.0.tool_call.function.name": "f",
        },
    ],
)
def test_openinference_message_with_indexed_keys(fields):
    text = {"message.contents.2.message_content.text": "Checking."}
    sample = Sample([{"message.role": "assistant", **fields, **text}], "")
    assert sample.input == "assistant: Checking.\n[calls f()]"


def test_ragas_to_dict_keeps_its_tool_calls():
    content = {"text": "Checking.", "tool_calls": [{"name": "f", "args": {}}]}
    sample = Sample([{"type": "ai", "content": content}], "")
    assert sample.input == "assistant: Checking.\n[calls f({})]"


def build_vercel_result(output):
    return [
        {"role": "assistant", "content": [{"type": "tool-call", **VERCEL_CALL, "input": {}}]},
        {"role": "tool", "content": [{"type": "tool-result", **VERCEL_CALL, "output": output}]},
    ]


@pytest.mark.parametrize(
    "file",
    [
        {"type": "file", "data": {"type": "data", "data": PNG.base64}},
        {"type": "file", "data": {"type": "url", "url": PNG.data_url}},
        {"type": "image-data", "data": PNG.base64},
        {"type": "file-url", "url": PNG.data_url},
        {"type": "image-url", "url": PNG.data_url},
    ],
)
def test_vercel_image_reaches_the_judge(file):
    content = [{"type": "text", "text": "Screen:"}, {**file, "mediaType": "image/png"}]
    assert Sample([{"role": "user", "content": content}], "").media == (PNG,)
    sample = Sample(build_vercel_result({"type": "content", "value": content}), "")
    assert sample.media == (PNG,) and sample.tool_calls[0].result == "Screen:\n[image, not shown]"


def test_vercel_denied_and_failed_calls_are_errors():
    denied = build_vercel_result({"type": "execution-denied", "reason": "No."})
    wrapped = build_vercel_result({"type": "error-text", "value": "No.", "providerOptions": {}})
    failed = [denied[0]["content"][0], {"type": "tool-error", **VERCEL_CALL, "error": "No."}]
    for history in (denied, wrapped, failed):
        (call,) = Sample(history, "").tool_calls
        assert call.is_error and "No." in call.result


def test_vercel_ui_message_answers_with_its_last_step():
    step_start, call = TRANSCRIPTS["ai sdk ui"][1]["parts"]
    note, answer = ({"type": "text", "text": text} for text in ("Checking.", ANSWER))
    sample = Sample(
        "q", {"role": "assistant", "parts": [step_start, note, call, step_start, answer]}
    )
    assert sample.input == "q\nassistant: Checking.\n[calls f({})]\ntool: Oslo"
    assert sample.output == ANSWER


def test_field_that_an_sdk_marks_as_unset_is_missing():
    unset = type("Unset", (), {})()
    reply = SimpleNamespace(role="assistant", content=ANSWER, tool_calls=unset)
    assert Sample("q", reply).output == ANSWER


def test_proxy_of_a_dict_is_read_as_the_dict():
    message = {"role": "user", "content": "q"}

    class Proxy:
        __class__ = dict

        def __getattr__(self, name):
            return getattr(message, name)

    assert Sample([Proxy()], "a").input == "user: q"


def test_arrays_are_read_as_lists():
    """pandas reads each list of a Parquet file as an array."""
    parts = np.array([{"type": "text", "text": text} for text in "ab"])
    calls = np.array([{"name": name} for name in "fg"])
    history = np.array([{"role": "assistant", "content": parts, "tool_calls": calls}])
    assert Sample(history, "").input == "assistant: a\nb\n[calls f()]\n[calls g()]"
    assert Sample("q", "a", tool_calls=calls).tool_calls == (ToolCall("f"), ToolCall("g"))


def test_set_of_documents_has_the_same_order_in_every_process():
    assert Sample("q", "a", documents=set("hgfedcba")).documents == tuple("abcdefgh")


def test_data_frame_of_documents_is_rejected():
    with pytest.raises(MisuseError, match="got DataFrame"):
        Sample("q", "a", documents=pd.DataFrame({"text": ["A passage."]}))


def test_system_message_of_a_run_is_not_part_of_the_answer():
    question, passage = langchain.HumanMessage("q"), langchain.SystemMessage("A passage.")
    sample = Sample("q", {"messages": [question, passage, langchain.AIMessage(ANSWER)]})
    assert (sample.input, sample.output) == ("q\nsystem: A passage.", ANSWER)
    assert "passage" not in Sample("q", [question, passage]).output


@pytest.mark.parametrize(
    ("listed", "call_count"),
    [
        ([ToolCall("refund", 7, "a", "ok")], 1),
        ([ToolCall("refund", 7, "a")], 1),
        ([ToolCall("refund", 7, result="ok")], 1),
        ([ToolCall("refund", 7, result="ok")] * 2, 2),
        ([ToolCall("refund", 7, "b", "ok")], 2),
        ([ToolCall("refund", 7, result="Too late.")], 2),
    ],
)
def test_listed_call_is_neither_doubled_nor_lost(listed, call_count):
    history = [("user", "q"), ToolCall("refund", 7, "a", "ok")]
    assert len(Sample(history, "a", tool_calls=listed).tool_calls) == call_count


def test_listed_result_completes_a_pending_call():
    call = ToolCall("refund", 7, "a", "ok")
    sample = Sample([("user", "q"), ToolCall("refund", 7, "a")], "a", tool_calls=[call])
    assert sample.tool_calls == (call,)


def test_langsmith_model_run():
    inputs = {"messages": [[dumpd(langchain.HumanMessage(QUESTION))]]}
    outputs = LLMResult(generations=[[ChatGeneration(message=langchain.AIMessage(ANSWER))]])
    for form in (outputs, {"generations": dumpd(outputs.generations)}):
        sample = Sample(inputs, form)
        assert (sample.input, sample.output) == (f"user: {QUESTION}", ANSWER)


def test_unknown_part_of_a_response_is_a_step():
    unknown = {"type": "hologram", "id": "h"}
    claude = as_json(anthropic_message({"type": "text", "text": ANSWER}))
    claude["content"].insert(0, unknown)
    for response in (claude, openai_response(unknown, output_message(ANSWER))):
        sample = Sample("q", response)
        assert sample.output == ANSWER and "hologram" in sample.input


def test_consecutive_messages_of_one_agent_are_one_answer():
    assert Sample("q", [langchain.AIMessage("A"), langchain.AIMessage("B")]).output == "A\nB"


def test_structured_content_keeps_all_its_fields():
    reply = {"role": "assistant", "content": {"text": "A", "score": 4}}
    assert Sample("q", reply).output == '{"text":"A","score":4}'


def test_endless_wrappers_raise_misuse_error():
    entry, state = {}, {}
    for _ in range(1000):
        entry, state = {"raw_item": entry}, {"value": state, "interrupts": ()}
    for arguments in (([entry], "a"), ("q", state)):
        with pytest.raises(MisuseError, match="nested too deeply"):
            Sample(*arguments)


def test_message_without_content_is_an_error_that_names_its_fields():
    with pytest.raises(MisuseError, match=r"role, body \(message 1\)") as raised:
        Sample([{"role": "user", "body": "SECRET"}], "")
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize("format", RESPONSES)
def test_decoded_response_is_recognized(format):
    assert is_response(as_json(RESPONSES[format]()))


@pytest.mark.parametrize(
    "value",
    [
        *(4, None, [], {}, ["a", "b"], {"answer": 4}, {"output": []}, {"messages": []}),
        {"role": "admin", "name": "Ada"},
        {"question": "Which?", "choices": ["a"]},
        {"error": {"message": "Unknown order."}},
        {"id": 7, "status": "shipped", "steps": ["packed"]},
        {"candidates": [{"name": "Ada"}]},
        [{"type": "fruit", "name": "apple"}],
        [{"type": "file", "name": "a.txt"}],
        [{"text": "A passage.", "score": 1}],
        {"type": "human", "name": "Ada"},
    ],
    ids=repr,
)
def test_structured_answer_is_not_mistaken_for_a_message(value):
    assert not is_response(value) and not is_conversation(value)

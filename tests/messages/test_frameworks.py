"""Reads the objects of agent and evaluation frameworks that are too heavy to install by default.

Each test skips unless its package is installed. All run offline, on scripted models.
"""

import asyncio
import os
import warnings

import pytest

from ldai import Sample, ToolCall
from tests.messages.fixtures import PNG

os.environ.update(DEEPEVAL_TELEMETRY_OPT_OUT="1", OPENAI_AGENTS_DISABLE_TRACING="1")
pytestmark = pytest.mark.filterwarnings("ignore")


def import_or_skip(name):
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(name)


def test_openai_agents_run_with_a_handoff():
    agents = import_or_skip("agents")
    from openai.types import responses

    def build_call(name, arguments="{}"):
        return responses.ResponseFunctionToolCall(
            type="function_call", name=name, arguments=arguments, call_id=name
        )

    def build_message(text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return responses.ResponseOutputMessage(
            id="m", type="message", role="assistant", status="completed", content=content
        )

    outputs = iter(
        [
            [build_call("transfer_to_billing")],
            [build_call("refund", '{"order":7}')],
            [build_message("Done.")],
        ]
    )

    class ScriptedModel(agents.Model):
        async def get_response(self, *args, **kwargs):
            return agents.ModelResponse(next(outputs), agents.Usage(), None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    @agents.function_tool
    def refund(order: int) -> str:
        return "ok"

    billing = agents.Agent("billing", model=ScriptedModel(), tools=[refund])
    triage = agents.Agent("triage", model=ScriptedModel(), handoffs=[billing])
    config = agents.RunConfig(tracing_disabled=True)
    result = asyncio.run(agents.Runner.run(triage, "Refund 7.", run_config=config))

    sample = Sample("Refund 7.", result)
    assert sample.input.splitlines() == [
        "Refund 7.",
        "assistant (triage): [calls transfer_to_billing({})]",
        'tool: {"assistant": "billing"}',
        'assistant (billing): [calls refund({"order":7})]',
        "tool: ok",
    ]
    assert sample.output == "Done."
    assert Sample(result.to_input_list(), result).tool_calls == sample.tool_calls


def test_autogen_team_result():
    messages = import_or_skip("autogen_agentchat.messages")
    from autogen_agentchat.base import TaskResult
    from autogen_core import FunctionCall, Image
    from autogen_core.models import FunctionExecutionResult

    result = FunctionExecutionResult(content="3 C", name="weather", call_id="a", is_error=False)
    question = messages.MultiModalMessage(
        source="user", content=["Where?", Image.from_base64(PNG.base64)]
    )
    run = TaskResult(
        messages=[
            question,
            messages.ToolCallRequestEvent(
                source="scout", content=[FunctionCall("a", "{}", "weather")]
            ),
            messages.ToolCallExecutionEvent(source="scout", content=[result]),
            messages.TextMessage(source="scout", content="It is cold."),
            messages.TextMessage(source="writer", content="Oslo."),
        ]
    )
    for form in (run, {"messages": [message.dump() for message in run.messages]}):
        sample = Sample([question], form)
        assert sample.output == "Oslo." and sample.media[0].mime_type == "image/png"
        assert sample.input.endswith("[calls weather({})]\ntool: 3 C\nassistant: It is cold.")


def test_adk_session_events_and_expected_tools():
    events = import_or_skip("google.adk.events")
    from google.adk.evaluation.eval_case import IntermediateData
    from google.adk.sessions import Session
    from google.genai import types

    call = types.Part.from_function_call(name="refund", args={"order": 7})
    result = types.Part.from_function_response(name="refund", response={"ok": True})
    turns = [
        ("user", types.UserContent("Refund 7.")),
        ("billing", types.ModelContent(call)),
        ("billing", types.UserContent(result)),
        ("billing", types.ModelContent("Refunded.")),
        ("writer", types.ModelContent("Done.")),
    ]
    history = [events.Event(author=author, content=content) for author, content in turns]
    expected = IntermediateData(tool_uses=[call.function_call])
    sample = Sample("Refund 7.", history, expected_tools=expected)
    assert (sample.output, sample.expected_tools) == ("Done.", (ToolCall("refund", {"order": 7}),))
    assert sample.tool_calls == (ToolCall("refund", {"order": 7}, result='{"ok":true}'),)
    session = Session(id="s", app_name="shop", user_id="u", events=history)
    for form in (session, session.model_dump(mode="json", by_alias=True)):
        assert Sample(form, "").input.endswith("(billing): Refunded.\nassistant (writer): Done.")


def test_llama_index_messages():
    llms = import_or_skip("llama_index.core.base.llms.types")

    image = llms.ImageBlock(image=PNG.data)
    question = llms.ChatMessage(role="user", blocks=[llms.TextBlock(text="Where?"), image])
    call = llms.ToolCallBlock(tool_call_id="a", tool_name="locate", tool_kwargs={"zoom": 2})
    history = [
        question,
        llms.ChatMessage(role="assistant", blocks=[call]),
        llms.ChatMessage(role="tool", content="Oslo", additional_kwargs={"tool_call_id": "a"}),
    ]
    reply = llms.ChatResponse(message=llms.ChatMessage(role="assistant", content="Oslo."))
    for form in (history, [message.model_dump(mode="json") for message in history]):
        sample = Sample(form, reply)
        assert (sample.output, sample.media) == ("Oslo.", (PNG,))
        assert sample.tool_calls == (ToolCall("locate", {"zoom": 2}, "a", "Oslo"),)


def test_deepeval_turns_and_expected_tools(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Importing deepeval creates a directory.
    cases = import_or_skip("deepeval.test_case")

    call = cases.ToolCall(name="refund", input_parameters={"order": 7}, output={"ok": True})
    reply = cases.Turn(
        role="assistant", content="Done.", tools_called=[call], retrieval_context=["30 days."]
    )
    case = cases.ConversationalTestCase(turns=[cases.Turn(role="user", content="Refund 7."), reply])
    for form in (case, case.turns, case.model_dump(mode="json", by_alias=True)):
        sample = Sample.from_conversation(form, expected_tools=[call])
        assert sample.tool_calls == (ToolCall("refund", {"order": 7}, result='{"ok":true}'),)
        assert sample.expected_tools == (ToolCall("refund", {"order": 7}),)
        assert "30 days." in sample.input + sample.output

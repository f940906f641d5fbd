import json
import logging

import anthropic
import openai
import pytest

from ldai import (
    ChatRequest,
    LDAIMetrics,
    LDMessage,
    LDTool,
    MisuseError,
    RunError,
    RunnerResult,
    ToolCall,
    chat_runner,
)
from ldai.providers import request_arguments
from ldai.testing import agent_flag, completion_flag
from tests.support import vendor_types
from tests.support.vendor import KEY, FakeVendor
from tests.support.vendor_replies import REPLIES, SIGNATURE, FakeResponse

PARAMETERS = {
    "maxTokens": 99,
    "temperature": 0.5,
    "top_k": 3,
    "stop": "END",
    "base_url": "untrusted",
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


@pytest.fixture
def vendor():
    # The usual fixture also enforces conventions of ldai's own requests, such as its API version.
    with FakeVendor() as server:
        yield server


def create_config(kit, key="bot", **options):
    kit.set_flag(key, completion_flag("Be brief.", **options))
    return kit.ai.completion_config(key, kit.context)


@pytest.mark.parametrize("format", ["chat", "responses", "anthropic"])
def test_vendor_client_accepts_arguments(kit, vendor, format):
    config = create_config(kit, parameters=PARAMETERS, tools=[LDTool("now")], outputFormat=SCHEMA)
    vendor.script.append(FakeResponse("Hi.", calls=[("now", {})]))
    if format == "anthropic":
        client = anthropic.Anthropic(base_url=vendor.url, api_key=KEY)
        create = client.messages.create
    else:
        client = openai.OpenAI(base_url=f"{vendor.url}/v1", api_key=KEY)
        create = (
            client.responses.create if format == "responses" else client.chat.completions.create
        )
    with client:
        metrics = LDAIMetrics.from_response(create(**request_arguments(config, format, "Hello?")))
    (received,) = vendor.requests
    assert (metrics.success, metrics.tokens.total, metrics.tool_calls) == (True, 15, ["now"])
    assert (received.body["model"], received.output_mode) == ("test-model", "schema")
    assert received.turns[-1] == {"role": "user", "content": "Hello?"}
    assert (
        "Be brief." in received.text
        and '"now"' in received.text
        and "untrusted" not in received.text
    )
    assert 99 in received.body.values() and "store" not in received.body
    assert received.body.get("temperature") == (None if format == "anthropic" else 0.5)
    assert received.body.get("top_k") == (3 if format == "chat" else None)


def test_converse_arguments_match_boto3_model(kit):
    config = create_config(kit, parameters=PARAMETERS, tools=[LDTool("now")])
    config.model.region = "eu"
    arguments = request_arguments(config, "converse", [{"role": "user", "content": "Hello?"}])
    assert arguments.pop("modelId") == "eu.test-model"
    vendor_types.check_request("converse", arguments)
    assert arguments["messages"] == [{"role": "user", "content": [{"text": "Hello?"}]}]
    assert arguments["inferenceConfig"]["maxTokens"] == 99


def test_vendor_messages_are_appended_unchanged(kit):
    kit.set_flag("agent", agent_flag("Be brief."))
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "u"}}]}
    config = kit.ai.agent_config("agent", kit.context)
    assert request_arguments(config, "chat", [LDMessage("assistant", "Hi."), picture]) == {
        "model": "test-model",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "assistant", "content": "Hi."},
            picture,
        ],
    }


@pytest.mark.parametrize(
    ("provider", "name"), [("OpenAI", "max_completion_tokens"), ("Ollama", "max_tokens")]
)
def test_max_tokens_name_depends_on_provider(kit, provider, name):
    config = create_config(kit, provider=provider, parameters={"max_tokens": 9})
    assert request_arguments(config, "chat").keys() == {"model", "messages", name}


def test_dropped_parameter_is_logged_once(kit, caplog):
    config = create_config(kit, model="warned-model", parameters={"temperature": 0})
    with caplog.at_level(logging.WARNING):
        request_arguments(config, "anthropic")
        request_arguments(config, "anthropic")
    assert caplog.text.count("'temperature' is not passed on") == 1


@pytest.mark.parametrize(
    ("options", "message"), [({"enabled": False}, "disabled"), ({"model": None}, "no model")]
)
def test_unusable_config_raises_run_error(kit, options, message):
    with pytest.raises(RunError, match=message):
        request_arguments(create_config(kit, **options), "chat")


def test_unknown_format_raises_misuse_error(kit):
    with pytest.raises(MisuseError, match="chat, responses, anthropic, converse"):
        request_arguments(create_config(kit), "openai")


@pytest.mark.parametrize("budget", [1024, 16_000, 32_000])
def test_anthropic_client_accepts_thinking_budget(kit, vendor, budget):
    thinking = {"type": "enabled", "budget_tokens": budget}
    arguments = request_arguments(
        create_config(kit, parameters={"thinking": thinking}), "anthropic", "Hi"
    )
    with anthropic.Anthropic(base_url=vendor.url, api_key=KEY) as client:
        # With a custom timeout on the client, it would skip its check of `max_tokens`.
        client.messages.create(**arguments)
    assert vendor.requests[0].body["max_tokens"] >= budget + 4096


def test_one_of_is_sent_to_claude_as_any_of(kit):
    choices = [{"type": "string"}, SCHEMA]
    field = {"oneOf": choices, "discriminator": {"propertyName": "a"}}
    config = create_config(kit, outputFormat={"type": "object", "properties": {"x": field}})
    schema = request_arguments(config, "anthropic")["output_config"]["format"]["schema"]
    assert schema["properties"]["x"].keys() == {"anyOf", "description"}
    assert anthropic.transform_schema(schema) == schema


def test_judge_arguments_equal_the_body_that_providers_sends(make_routed_kit, vendor, format):
    kit, arguments = make_routed_kit(format), {}

    @chat_runner
    def capture_arguments(request):
        arguments.update(request.to_arguments(format))
        return '{"explanation": "Because.", "score": 4}'

    for runner in (None, capture_arguments):
        judge = kit.ai.create_judge("accuracy", kit.context, runner=runner, scale=[1, 5])
        result = judge.evaluate("q", "a")
    assert (result.score, result.reasoning) == (0.75, "Because.")
    arguments.pop("modelId", None)
    assert arguments == vendor.requests[0].body


@pytest.mark.parametrize("has_raw_reply", [True, False])
def test_earlier_reply_without_echo_is_replayed(format, has_raw_reply):
    raw = REPLIES[format](FakeResponse("Checking.", [("clock", {"zone": "UTC"})]))
    call = ToolCall("clock", '{"zone": "UTC"}', "call0", "12:00")
    reply = RunnerResult("Checking.", LDAIMetrics(True), has_raw_reply and raw, tool_calls=[call])
    messages = [LDMessage("user", "Time?"), reply, call]
    arguments = ChatRequest(messages, tools=[LDTool("clock")], model="m").to_arguments(format)
    vendor_types.check_request(format, arguments)
    text = json.dumps(arguments)
    assert text.count('"call0"') == 2 and "UTC" in text and "Checking." in text
    assert (SIGNATURE in text) is has_raw_reply

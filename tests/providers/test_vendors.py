"""The error messages and behaviours of real servers."""

import enum
import json
from typing import Annotated

import pydantic
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from ldai import LDTool, RunError
from ldai.providers import Providers
from ldai.testing import Kit, agent_flag, completion_flag, judge_flag
from tests.providers.helpers import (
    RETRY_IMMEDIATELY,
    create_judge,
    reject_if_contains,
    reply_with_json,
)
from tests.support.strategies import corrupted
from tests.support.vendor import KEY, build_timing, reply_with_error, reply_with_score
from tests.support.vendor_replies import REPLIES, FakeResponse, build_chat_body

NO_TEMPERATURE = "Unsupported parameter: 'temperature' is not supported with this model."


def build_error(message, **fields):
    return {"error": {"message": message, **fields}}


DAILY = {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier"}]}
ERRORS = [
    ("model", 404, build_error("The model `gpt-x` does not exist or you do not have access to it.", code="model_not_found")),
    ("model", 404, build_error("No endpoints found for x/y.", code=404)),
    ("model", 404, build_error("model: test-model", type="not_found_error")),
    ("model", 404, build_error("The API deployment for this resource does not exist.", code="DeploymentNotFound")),
    ("model", 404, [build_error("models/gemini-x is not found for API version v1main", code=404)]),
    ("model", 404, build_error("model 'llama-x' not found")),
    ("model", 400, {"message": "The provided model identifier is invalid."}),
    ("model", 400, build_error("x/y is not a valid model ID", code=400)),
    ("model", 400, build_error("/chat/completions: Invalid model name passed in model=x.")),
    ("model", 400, {"object": "error", "message": "Invalid model: x", "type": "invalid_model"}),
    ("quota", 429, [build_error("You exceeded your current quota.", details=[DAILY, {"retryDelay": "1s"}])]),
    ("quota", 400, build_error("You have reached your specified API usage limits.")),
    ("quota", 429, build_error("No.", details={"error_code": "contract_spend_limit_reached"})),
    ("quota", 429, build_error("Rate limit reached for model `x` on tokens per day (TPD): Limit 100000")),
    ("request", 429, build_error("Request too large for gpt-x on tokens per min (TPM): Limit 30000")),
    ("content_filter", 403, build_error("Flagged.", metadata={"flagged_input": "insufficient_quota"})),
    ("content_filter", 400, build_error("litellm.BadRequestError: litellm.ContentPolicyViolationError: AzureException", code="400")),
    ("content_filter", 400, build_error("No.", code="400", provider_specific_fields={"innererror": {"code": "ResponsibleAIPolicyViolation"}})),
    ("content_filter", 400, build_error("Output blocked by content filtering policy", type="invalid_request_error")),
    ("content_filter", 400, build_error("Invalid prompt: your prompt was flagged as potentially violating our usage policy.", code="invalid_prompt")),
    ("content_filter", 200, build_error("No.", code="bio_policy")),
    ("content_filter", 200, build_error("No.", code="misalignment_policy_violation")),
    ("content_filter", 200, build_error("No.", code="image_content_policy_violation")),
    ("request", 200, build_error("No.", code="invalid_image")),
    ("request", 424, {"message": "No.", "originalStatusCode": 400}),
    ("auth", 400, build_error("Provider returned error", metadata={"raw": json.dumps(build_error("API key not valid."))})),
]  # fmt: skip


@pytest.mark.parametrize(("cause", "status", "body"), ERRORS)
def test_permanent_error_has_cause_and_no_retry(make_routed_kit, vendor, cause, status, body):
    vendor.default = reply_with_json(status, body)
    assert create_judge(make_routed_kit("responses")).evaluate("q", "a").error_cause == cause
    assert len(vendor.requests) == 1


@given(data=st.data())
def test_corrupted_error_body_reports_status(make_routed_kit, vendor, data):
    _, status, body = data.draw(st.sampled_from(ERRORS))
    vendor.default = reply_with_json(
        404 if status == 200 else min(status, 404), data.draw(corrupted(body))
    )
    with make_routed_kit("chat", max_attempts=1) as kit:
        assert create_judge(kit).evaluate("q", "a").error_message.startswith("HTTP 4")


def build_validation_errors(text):
    return [{"loc": ["body", "messages"], "msg": "Value is not allowed", "input": text}]


QUOTING_ERROR_BUILDERS = {
    "detail": lambda text: {"detail": build_validation_errors(text)},
    "mistral": lambda text: {"message": json.dumps({"detail": build_validation_errors(text)})},
    "vllm": lambda text: {"message": str(build_validation_errors(text))},
    "prose": lambda text: build_error(f"Could not process {text}"),
    "echo": lambda text: {"rejected": text},
}


@pytest.mark.parametrize("status", [400, 422])
@pytest.mark.parametrize("shape", QUOTING_ERROR_BUILDERS)
@pytest.mark.parametrize(
    "text",
    [
        "The oven temperature cannot be changed",
        "Your credit balance is too low",
        "insufficient_quota",
        "API key not valid",
        'The model "T-800" does not exist',
        "Error: model Éclair not found",
        "My tool's schema says: invalid model",
    ],
)
def test_quoted_judged_text_triggers_no_fallback(make_routed_kit, vendor, text, shape, status):
    vendor.script.append(
        lambda received: reply_with_json(
            status, QUOTING_ERROR_BUILDERS[shape](received.turns[-1]["content"])
        )(received)
    )
    judge = create_judge(
        make_routed_kit("chat", {"accuracy": judge_flag(parameters={"temperature": 0})})
    )
    assert judge.evaluate("q", text).error_cause == "request"
    assert judge.evaluate("q", "a").success
    assert [
        (received.output_mode, received.body["temperature"]) for received in vendor.requests
    ] == [("schema", 0)] * 2


def test_rejection_is_recognized_if_judged_text_shares_words(make_routed_kit, vendor):
    vendor.default = reject_if_contains('"temperature"', NO_TEMPERATURE)
    kit = make_routed_kit("chat", {"accuracy": judge_flag(parameters={"temperature": 0})})
    assert (
        create_judge(kit).evaluate("The temperature?", "That is not supported by the text").success
    )


@pytest.mark.parametrize(
    "body",
    [
        build_error("Provider returned error", metadata={"raw": json.dumps(build_error(NO_TEMPERATURE))}),
        build_error("Provider returned error", metadata={"raw": NO_TEMPERATURE}),
        {"message": {"detail": [{"loc": ["body", "temperature"], "msg": "Extra inputs are not permitted"}]}},
    ],
)  # fmt: skip
def test_nested_rejection_triggers_fallback(make_routed_kit, vendor, body):
    vendor.script.append(reply_with_json(400, body))
    kit = make_routed_kit("chat", {"accuracy": judge_flag(parameters={"temperature": 0})})
    assert (
        create_judge(kit).evaluate("q", "a").success
        and "temperature" not in vendor.requests[1].body
    )


def test_accepted_adjustment_is_cached_by_parameters_for_an_hour(make_routed_kit, vendor):
    flags = {
        "accuracy": judge_flag(parameters={"temperature": 0}),
        "plain": judge_flag(parameters={"temperature": 0, "effort": "none"}),
    }
    times = [0]
    kit = make_routed_kit("chat", flags, _timing=build_timing(clock=lambda: times[-1]))

    def sends_temperature(key):
        create_judge(kit, key).evaluate("q", "a")
        return "temperature" in vendor.requests[-1].body

    vendor.script.extend([reply_with_error(NO_TEMPERATURE), reply_with_error("Still no.")])
    assert [sends_temperature("accuracy") for _ in range(2)] == [False, True]
    vendor.script.append(reply_with_error(NO_TEMPERATURE))
    assert [sends_temperature(k) for k in ("accuracy", "accuracy", "plain")] == [False, False, True]
    times.append(3601)
    assert sends_temperature("accuracy")


@pytest.mark.parametrize("format", ["anthropic", "converse"])
def test_adaptive_thinking_fallback_preserves_max_tokens(make_routed_kit, vendor, format):
    vendor.script.append(reply_with_error("`top_k` must be unset when thinking is enabled."))
    vendor.script.append(
        reply_with_error('"thinking.type.enabled" is not supported. Use "thinking.type.adaptive"')
    )
    parameters = {"top_k": 5, "thinking": {"type": "enabled", "budget_tokens": 16_000}}
    assert (
        create_judge(make_routed_kit(format, {"accuracy": judge_flag(parameters=parameters)}))
        .evaluate("q", "a")
        .success
    )
    text = vendor.requests[-1].text
    assert "24192" in text and "adaptive" in text and "top_k" not in text


def test_bedrock_effort_and_max_tokens_are_removed_if_rejected(make_routed_kit, vendor):
    kit = make_routed_kit(
        "converse", {"bot": completion_flag(parameters={"reasoning_effort": "low"})}
    )
    vendor.script.append(
        reply_with_error("The maximum tokens you requested exceeds the model limit of 2048.")
    )
    vendor.script.append(reply_with_error("This model doesn't support the outputConfig field."))
    kit.ai.create_model("bot", kit.context).run("Hi")
    first, _, last = (received.body for received in vendor.requests)
    assert (first["outputConfig"], first["inferenceConfig"]) == (
        {"effort": "low"},
        {"maxTokens": 8192},
    )
    assert last.keys() == {"system", "messages"}


def test_default_max_tokens_is_removed_if_error_quotes_its_value(make_routed_kit, vendor):
    vendor.default = reject_if_contains("8192", "#/max_gen_len: 8192 is not less or equal to 2048")
    assert create_judge(make_routed_kit("converse")).evaluate("q", "a").success


def test_rejected_system_message_is_merged_into_user_message(make_routed_kit, vendor):
    vendor.default = reject_if_contains(
        '"system"', "Developer instruction is not enabled for models/gemma-3"
    )
    assert create_judge(make_routed_kit("chat")).evaluate("q", "the answer").success
    [turn] = vendor.requests[-1].turns
    assert turn["content"].startswith("Rate the") and turn["content"].endswith("the answer")


def reply_with_chat_message(*, usage=None, finish_reason="stop", **message):
    reply = build_chat_body(FakeResponse('{"score": 1}'))
    reply["choices"][0]["finish_reason"] = finish_reason
    reply["choices"][0]["message"].update(message)
    return reply_with_json(200, {**reply, "usage": usage})


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("content_filter: RECITATION", "content_filter"),
        ("abort", "reply"),
        ("STOP", None),
        (None, None),
    ],
)
def test_unknown_stop_reason_fails(make_routed_kit, vendor, reason, cause):
    vendor.default = reply_with_chat_message(finish_reason=reason)
    assert create_judge(make_routed_kit("chat")).evaluate("q", "a").error_cause == cause


def test_truncation_error_names_max_tokens(make_routed_kit, vendor, format):
    vendor.default = FakeResponse("{", stop="truncated")
    kit = make_routed_kit(format, {"accuracy": judge_flag(parameters={"maxTokens": 77})})
    assert "77 tokens" in create_judge(kit).evaluate("q", "a").error_message


@pytest.mark.parametrize(
    ("text", "tokens", "is_truncated"),
    [
        ("Some plain words here. " * 7000, 2050, True),
        ("这是一段很长的中文文本没有任何空格" * 3000, 2050, True),
        ("Some plain words here. " * 7000, 35_000, False),
        ("Internationalization notwithstanding" + " " * 200_000 + "=" * 50_000, 2050, False),
    ],
    ids=["cut", "cut Chinese", "whole", "few tokens"],
)
def test_truncated_prompt_is_not_scored(make_routed_kit, vendor, text, tokens, is_truncated):
    vendor.default = reply_with_chat_message(
        usage={"prompt_tokens": tokens, "completion_tokens": 5}
    )
    result = create_judge(make_routed_kit("chat")).evaluate("q", text)
    assert result.success is not is_truncated
    assert not is_truncated or "context length" in result.error_message


def test_verdict_in_reasoning_field_is_parsed(make_routed_kit, vendor):
    vendor.default = reply_with_chat_message(
        content="", reasoning='{"explanation": "Fine.", "score": 0.5}'
    )
    assert (
        create_judge(make_routed_kit("chat")).evaluate("q", "a").score,
        len(vendor.requests),
    ) == (
        0.5,
        1,
    )


def test_draft_in_the_reasoning_is_no_verdict(make_routed_kit, vendor):
    vendor.default = reply_with_chat_message(
        content=None, reasoning_content='Maybe {"score": 0.5}, or not'
    )
    judge = create_judge(make_routed_kit("chat"))
    assert all("message.reasoning" in judge.evaluate("q", "a").error_message for _ in range(2))
    assert len(vendor.requests) == 3 + 1


@pytest.mark.parametrize("streamed", [False, True])
def test_missing_responses_api_falls_back_to_chat(make_routed_kit, vendor, streamed):
    missing = reply_with_json(404, {"detail": "Not Found"})
    vendor.default = lambda received: (
        missing if received.format == "responses" else FakeResponse("Hello")
    )
    kit = make_routed_kit("responses", {"bot": completion_flag()})
    bot = kit.ai.create_model("bot", kit.context)
    for _ in range(2):
        assert ("".join(bot.stream("Hi")) if streamed else bot.run("Hi").content) == "Hello"
    assert [received.format for received in vendor.requests] == ["responses", "chat", "chat"]


@pytest.mark.parametrize("has_responses", [True, False])
def test_azure_agent_prefers_responses_api(vendor, monkeypatch, has_responses):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", vendor.url)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    if not has_responses:
        vendor.script.append(reply_with_error("This model is not supported by Responses API."))
    vendor.script.extend([FakeResponse(calls=[("clock", {})]), FakeResponse("Noon.")])
    flag = agent_flag(provider="azure", tools=[LDTool("clock")], parameters={"effort": "high"})
    with Kit({"agent": flag}, runner_factory=Providers()) as kit:
        agent = kit.ai.create_agent("agent", kit.context, tools={"clock": lambda: "12:00"})
        assert agent.run("Time?").content == "Noon."
    assert vendor.requests[-1].format == ("responses" if has_responses else "chat")
    assert '"high"' in vendor.requests[-1].text


@pytest.mark.parametrize("kind", ["web_search", "code_interpreter", "mcp"])
def test_hosted_tool_is_sent_if_format_supports_it(make_routed_kit, vendor, format, kind):
    tool = LDTool("find", type=kind, custom_parameters={"server_url": "http://127.0.0.1"})
    kit = make_routed_kit(format, {"agent": agent_flag(tools=[tool])})
    vendor.default = FakeResponse("Found.")
    agent = kit.ai.create_agent("agent", kit.context)
    if format == "chat" or kind == "mcp":
        with pytest.raises(RunError, match="no hosted tool"):
            agent.run("Look")
    else:
        assert agent.run("Look").content == "Found."
        [received] = vendor.requests
        assert (
            '"tools"' in received.text
            and '"find"' not in received.text
            and "127.0" not in received.text
        )


def test_tool_with_function_is_not_hosted(make_routed_kit, vendor):
    kit = make_routed_kit("chat", {"agent": agent_flag(tools=[LDTool("find", type="web_search")])})
    vendor.script.extend([FakeResponse(calls=[("find", {})]), FakeResponse("Found.")])
    agent = kit.ai.create_agent("agent", kit.context, tools={"find": lambda: "it"})
    assert agent.run("Look").content == "Found."


class Mood(enum.Enum):
    HAPPY = "happy"
    SAD = "sad"


class Review(pydantic.BaseModel):
    mood: Annotated[Mood, pydantic.Field(description="How they feel")]
    link: pydantic.HttpUrl
    location: tuple[str, int]
    replies: list[Review]


def test_pydantic_type_is_sent_as_strict_schema(make_routed_kit, vendor, format):
    review = {"mood": "sad", "link": "http://example.com/", "location": ["a", 1], "replies": []}
    vendor.default = lambda received: received.answer(review)
    kit = make_routed_kit(format, {"bot": completion_flag()})
    assert kit.ai.create_model("bot", kit.context, output_type=Review).run("Hi").parsed == Review(
        **review
    )
    [received] = vendor.requests
    assert received.output_mode == "schema" and '"strict":false' not in received.text


@pytest.mark.parametrize("output_mode", ["schema", "tool"])
@pytest.mark.parametrize(
    ("scale", "score", "choices"),
    [([1, 5], 4, "[1,2,3,4,5]"), ({"yes": 0.75, "no": 0}, "yes", "[yes,no]")],
)
def test_scale_is_sent_as_enum(make_routed_kit, vendor, format, output_mode, scale, score, choices):
    vendor.default = reply_with_score(score)
    kit = make_routed_kit(format, route={"structured_output": output_mode})
    assert (
        kit.ai.create_judge("accuracy", kit.context, scale=scale).evaluate("q", "a").score == 0.75
    )
    body = vendor.requests[0].body
    prompt = ("system", "instructions", "messages", "input")
    enforced = json.dumps([value for name, value in body.items() if name not in prompt])
    assert f"enum:{choices}" in enforced.translate(str.maketrans("", "", '\\" '))


@pytest.mark.parametrize(
    ("format", "status", "body"),
    [
        ("converse", 424, {"message": "The model failed.", "originalStatusCode": 500}),
        ("responses", 200, {"status": "failed", **build_error("No.", code="server_error")}),
        ("responses", 200, {"status": "failed", **build_error("No.", code="rate_limit_exceeded")}),
    ],
)
def test_wrapped_transient_error_is_retried(make_routed_kit, vendor, format, status, body):
    vendor.script.append(web.json_response(body, status=status, headers=RETRY_IMMEDIATELY))
    assert create_judge(make_routed_kit(format)).evaluate("q", "a").score == 0.75
    assert len(vendor.requests) == 2


SEARCH_CALL = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "x"}}
PAUSED_REPLY = {
    **REPLIES["anthropic"](FakeResponse()),
    "content": [{"type": "text", "text": "Searching. "}, SEARCH_CALL],
    "stop_reason": "pause_turn",
}


@pytest.fixture
def search_agent(make_routed_kit):
    flag = agent_flag(tools=[LDTool("find", type="web_search"), LDTool("clock")])
    kit = make_routed_kit("anthropic", {"agent": flag})
    return kit.ai.create_agent("agent", kit.context, tools={"clock": lambda: "12:00"})


def test_paused_reply_is_sent_back_and_resumed(search_agent, vendor):
    paused = reply_with_json(200, PAUSED_REPLY)
    vendor.script.extend([paused, FakeResponse(calls=[("clock", {})]), paused, FakeResponse("Ok.")])
    result = search_agent.run("Look")
    assert (result.content, result.metrics.tokens.total) == ("Searching. Ok.", 60)
    assert vendor.requests[1].turns[1:] == [
        {"role": "assistant", "content": PAUSED_REPLY["content"]}
    ]
    block_types = [block["type"] for block in vendor.requests[2].turns[1]["content"]]
    assert block_types == ["text", "server_tool_use", "thinking", "tool_use"]


def test_resumptions_are_bounded(search_agent, vendor):
    vendor.default = reply_with_json(200, PAUSED_REPLY)
    with pytest.raises(RunError) as caught:
        search_agent.run("Look")
    assert (caught.value.cause, caught.value.tokens.total, len(vendor.requests)) == (
        "turns",
        165,
        11,
    )


@pytest.mark.parametrize(
    ("header", "cost"), [("0.0025", 0.0025), ("0", None), ("nan", None), ("None", None)]
)
def test_usage_has_service_tier_and_gateway_cost(make_routed_kit, vendor, header, cost):
    body = {**build_chat_body(FakeResponse('{"score": 1}')), "service_tier": "flex"}
    vendor.default = web.json_response(body, headers={"x-litellm-response-cost": header})
    [billed] = create_judge(make_routed_kit("chat")).evaluate("q", "a").tokens.requests
    assert (billed.service_tier, billed.cost_usd, billed.model) == ("flex", cost, None)


def test_usage_has_bedrock_profile_id(make_routed_kit):
    flag = {**judge_flag(), "model": {"name": "anthropic.claude", "region": "global"}}
    result = create_judge(make_routed_kit("converse", {"accuracy": flag})).evaluate("q", "a")
    assert [billed.model for billed in result.tokens.requests] == ["global.anthropic.claude"]

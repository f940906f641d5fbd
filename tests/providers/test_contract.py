"""One suite of verdicts and errors, run against all four API formats."""

import asyncio
import email.utils
import json
import logging
import time
from dataclasses import dataclass

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from ldai import Evaluator, LDMessage, TokenUsage
from ldai.testing import completion_flag, judge_flag
from tests.providers.helpers import (
    RETRY_IMMEDIATELY,
    create_judge,
)
from tests.support.helpers import list_run_event_names
from tests.support.strategies import corrupted
from tests.support.vendor import (
    KEY,
    hang,
    reply_with_error,
    reply_with_score,
    reset_connection,
    send_bytes,
)
from tests.support.vendor_replies import REPLIES, FakeResponse, get_expected_usage

SCHEMA_REJECTIONS = {
    "chat": "Invalid parameter: 'response_format' of type 'json_schema' is not supported with this model.",
    "responses": "Invalid parameter: 'text.format' of type 'json_schema' is not supported.",
    "anthropic": "output_config.format: Extra inputs are not permitted",
    "converse": "This model doesn't support the outputConfig field. Remove it and try again.",
}


@pytest.fixture
def kit(make_routed_kit, format):
    return make_routed_kit(format)


def list_output_modes(vendor):
    return [received.output_mode for received in vendor.requests]


def test_verdict_is_requested_and_parsed(kit, vendor, format, call):
    result = call(create_judge(kit).evaluate, "the question \ud800", "the answer")
    assert (result.score, result.reasoning, result.tokens) == (
        0.75,
        "Because.",
        get_expected_usage(format),
    )
    [received] = vendor.requests
    assert received.output_mode == "schema" and "temperature" not in received.text
    assert "Rate the response's accuracy." in received.text and "the answer" in json.dumps(
        received.turns[-1]
    )
    assert KEY in (received.headers.get("x-api-key"), received.headers.get("authorization", "")[7:])


def test_rubric_with_any_role_sequence_is_sent(make_routed_kit, format, vendor):
    roles = ["assistant", "developer", "user", "user", "tool"]
    messages = [
        LDMessage("user", " "),
        *(LDMessage(role, f"text{n}") for n, role in enumerate(roles)),
    ]
    assert (
        create_judge(make_routed_kit(format, {"accuracy": judge_flag(messages)}))
        .evaluate("q", "a")
        .success
    )
    assert all(f"text{n}" in vendor.requests[0].text for n in range(5))


def test_rejected_output_mode_falls_back_and_is_cached(kit, vendor, format):
    vendor.script.append(reply_with_error(SCHEMA_REJECTIONS[format]))
    assert [create_judge(kit).evaluate("q", "a").score for _ in range(2)] == [0.75, 0.75]
    assert list_output_modes(vendor) == ["schema", "tool", "tool"]


@pytest.mark.parametrize(
    "message",
    [
        "Thinking may not be enabled when tool_choice forces tool use.",
        'tool_choice: type "tool" and "any" are not supported for this model.',
        "This model doesn't support the toolConfig.toolChoice.tool field.",
        '"auto" tool choice requires --enable-auto-tool-choice',
    ],
)
def test_rejected_tool_mode_falls_back_to_prompt_mode(kit, vendor, message):
    bounds = "For 'number' type, properties maximum, minimum are not supported"
    vendor.script.extend(
        [reply_with_error(bounds), reply_with_error(message), FakeResponse('Well: {"score": 0.5}')]
    )
    assert [create_judge(kit).evaluate("q", "a").score for _ in range(2)] == [0.5, 0.75]
    assert list_output_modes(vendor) == ["schema", "tool", "prompt", "prompt"]


def test_ignored_output_mode_falls_back_and_counts_tokens(kit, vendor, format):
    vendor.script.extend([FakeResponse("It is fine."), FakeResponse("It is fine.")])
    result = create_judge(kit).evaluate("q", "a")
    assert (result.score, result.tokens) == (0.75, get_expected_usage(format, 3))
    assert list_output_modes(vendor) == ["schema", "tool", "prompt"]


@pytest.mark.parametrize("later", [FakeResponse("No idea."), reply_with_error("No.")])
def test_verdict_in_prose_is_used_if_later_modes_fail(kit, vendor, later):
    vendor.script.append(FakeResponse('Sure: {"score": 0.3}'))
    vendor.default = later
    assert create_judge(kit).evaluate("q", "a").score == 0.3


@pytest.mark.parametrize(
    "reply", ['{"score": 0.75}', '{"Score": 0.75}', 'Sure: {"explanation": "Yes.", "score": 0.75}']
)
@pytest.mark.parametrize("rubric", ["Is it right?", "Does it follow policy 20?"])
def test_usable_reply_is_not_requested_again(make_routed_kit, vendor, rubric, reply):
    vendor.default = FakeResponse(reply)
    kit = make_routed_kit("chat", {"accuracy": judge_flag(rubric)})
    assert [create_judge(kit).evaluate("q", "a").score for _ in range(2)] == [0.75, 0.75]
    assert list_output_modes(vendor) == ["schema", "schema"]


def test_incomplete_json_in_every_mode_caches_last_mode(kit, vendor):
    vendor.default = FakeResponse('{"explanation": "Fine."}')
    assert [create_judge(kit).evaluate("q", "a").error_kind for _ in range(2)] == ["verdict"] * 2
    assert list_output_modes(vendor) == ["schema", "tool", "prompt", "prompt"]


def test_renamed_field_is_restored_in_prose(make_routed_kit, vendor):
    @dataclass
    class Answer:
        city: str
        reasoning: str = ""

    vendor.default = FakeResponse('Here: {"explanation": "It is the capital.", "city": "Paris"}')
    kit = make_routed_kit("chat", {"bot": completion_flag()})
    result = kit.ai.create_model("bot", kit.context).run("Where?", output_type=Answer)
    assert result.parsed == Answer("Paris", "It is the capital.") and len(vendor.requests) == 1


def test_no_json_in_any_mode_fails_and_caches_no_mode(kit, vendor):
    vendor.script.extend([FakeResponse("No idea.")] * 3)
    assert [create_judge(kit).evaluate("q", "a").error_kind for _ in range(2)] == ["verdict", None]
    assert list_output_modes(vendor)[3:] == ["schema"]


def test_out_of_range_score_is_not_retried(kit, vendor):
    vendor.default = reply_with_score(4)
    assert create_judge(kit).evaluate("q", "a").error_kind == "verdict"
    assert len(vendor.requests) == 1


def test_pinned_mode_has_no_fallback_and_conflicting_verdicts_fail(make_routed_kit, format, vendor):
    kit = make_routed_kit(format, route={"structured_output": "tool"})
    vendor.script.append(FakeResponse(calls=[("submit_verdict", {"score": s}) for s in (0, 1)]))
    assert create_judge(kit).evaluate("q", "a").error_kind == "verdict"
    assert list_output_modes(vendor) == ["tool"]


@pytest.mark.parametrize("stop", ["truncated", "refusal", "filter"])
def test_abnormal_stop_reason_fails_and_counts_tokens(kit, vendor, format, stop):
    vendor.default = FakeResponse('{"score": 1} I must decline.', stop=stop)
    result = create_judge(kit).evaluate("q", "a")
    assert (result.score, result.error_kind, result.tokens) == (
        None,
        "runner",
        get_expected_usage(format),
    )
    assert result.error_cause in (
        ("truncated",) if stop == "truncated" else ("refusal", "content_filter")
    )
    assert stop != "refusal" or "I must decline." in result.error_message
    assert list_run_event_names(kit)[1:3] == ["generation:error", "tokens:total"]
    assert len(vendor.requests) == 1


def test_error_in_http_200_is_retried_and_counts_tokens(kit, vendor, format):
    body = {
        **REPLIES[format](FakeResponse('{"score": 1}')),
        "error": {"code": 502, "message": "upstream died"},
    }
    vendor.default = lambda received: web.json_response(body)
    result = create_judge(kit).evaluate("q", "a")
    assert (result.score, result.error_cause, result.tokens) == (
        None,
        "server",
        get_expected_usage(format, 3),
    )
    assert "upstream died" in result.error_message


@pytest.mark.parametrize("usage", [None, {}, "many", {"prompt_tokens": "x", "inputTokens": -1}])
def test_missing_usage_is_not_an_error(kit, vendor, format, usage):
    vendor.script.append(
        web.json_response({**REPLIES[format](FakeResponse('{"score": 1}')), "usage": usage})
    )
    assert create_judge(kit).evaluate("q", "a").score == 1


def test_thinking_counted_only_in_the_total_is_output(make_routed_kit, vendor):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 40}
    vendor.script.append(
        web.json_response({**REPLIES["chat"](FakeResponse('{"score": 1}')), "usage": usage})
    )
    assert create_judge(make_routed_kit("chat")).evaluate("q", "a").tokens == TokenUsage(40, 10, 30)


def test_transient_errors_are_retried(kit, vendor):
    retry_at_date = {"retry-after": email.utils.formatdate(time.time() + 1, usegmt=True)}
    vendor.script.extend(
        [
            reply_with_error("slow down", 429, RETRY_IMMEDIATELY),
            reset_connection,
            reply_with_score(0.5),
            reply_with_error("busy", 529, retry_at_date),
        ]
    )
    assert [create_judge(kit).evaluate("q", "a").score for _ in range(2)] == [0.5, 0.75]
    assert len(vendor.requests) == 5


def test_attempts_are_bounded(kit, vendor):
    vendor.default = reply_with_error("down", 503, RETRY_IMMEDIATELY)
    assert create_judge(kit).evaluate("q", "a").error_message.startswith("HTTP 503")
    assert len(vendor.requests) == 3


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (reply_with_error(f"Incorrect API key: {KEY}", 401), "auth"),
        (reply_with_error("insufficient_quota", 429, RETRY_IMMEDIATELY), "quota"),
        (reply_with_error("Your credit balance is too low", 400), "quota"),
        (reply_with_error("pay up", 402), "quota"),
        (reply_with_error("wait", 429, {"retry-after": "3600"}), "rate_limit"),
        (reply_with_error("no", 500, {"x-should-retry": "false"}), "server"),
        (reply_with_error("maximum context length exceeded: 9 in the functions"), "request"),
        (reply_with_error("max_tokens is too large"), "request"),
        (reply_with_error("moved", 307, {"location": "/elsewhere/messages"}), "request"),
        (lambda received: web.Response(text="<html>"), "reply"),
        (lambda received: web.Response(body=b" " * (2**24 + 1)), "reply"),
    ],
)
def test_permanent_errors_are_not_retried(kit, vendor, step, cause, caplog):
    caplog.set_level(logging.DEBUG)
    vendor.default = step
    result = create_judge(kit).evaluate("PRIVATE", "PRIVATE")
    assert (result.score, result.error_kind, result.error_cause) == (None, "runner", cause)
    assert len(vendor.requests) == 1
    assert KEY not in result.error_message + caplog.text and "PRIVATE" not in caplog.text


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (429, {"error": {"message": "No.", "code": "project_spend_limit_exceeded"}}, "quota"),
        (
            429,
            {
                "error": {
                    "message": "No.",
                    "details": {"error_code": "enforced_spend_limit_reached"},
                }
            },
            "quota",
        ),
        (400, [{"error": {"message": "API key not valid. No.", "code": 400}}], "auth"),
        (400, {"error": {"message": "No.", "code": "content_filter"}}, "content_filter"),
        (403, {"Message": "No."}, "auth"),
    ],
)
def test_error_body_sets_cause_and_message(make_routed_kit, vendor, status, body, cause):
    vendor.script.append(web.json_response(body, status=status))
    result = create_judge(make_routed_kit("chat")).evaluate("q", "a")
    assert result.error_cause == cause and result.error_message.endswith("No.")


def test_null_choices_are_retried(make_routed_kit, vendor):
    vendor.script.append(web.json_response({"choices": None}))
    assert create_judge(make_routed_kit("chat")).evaluate("q", "a").score == 0.75


async def send_body_slowly(received):
    response = await send_bytes([])(received)
    while True:
        await response.write(b" ")
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("step", [hang, send_body_slowly])
def test_timeout_covers_the_whole_response(make_routed_kit, format, vendor, step):
    vendor.default = step
    assert (
        create_judge(make_routed_kit(format, timeout=0.1)).evaluate("q", "a").error_kind
        == "timeout"
    )


@pytest.mark.parametrize(("provider_timeout", "evaluator_timeout"), [(0.1, 1000), (1000, 0.1)])
def test_shorter_of_two_timeouts_applies(
    make_routed_kit, vendor, call, provider_timeout, evaluator_timeout
):
    vendor.default = hang
    judge = create_judge(make_routed_kit("chat", timeout=provider_timeout))
    [result] = call(Evaluator([judge], timeout=evaluator_timeout).evaluate, "q", "a")
    assert result.error_cause == "timeout" and "0.1 s" in result.error_message


@given(data=st.data())
def test_corrupted_reply_gives_its_score_or_a_known_cause(make_routed_kit, vendor, format, data):
    response = data.draw(
        st.sampled_from(
            [
                FakeResponse('{"score": 0.5}'),
                FakeResponse(calls=[("submit_verdict", {"score": 0.5})]),
            ]
        )
    )
    body = data.draw(corrupted(REPLIES[format](response)))
    vendor.default = lambda received: web.json_response(body)
    with make_routed_kit(format, max_attempts=1) as kit:
        result = create_judge(kit).evaluate("q", "a")
    assert result.success or result.error_cause in ("reply", "verdict", "server", "refusal"), result
    assert result.score is None or str(result.score).removesuffix(".0") in json.dumps(body)

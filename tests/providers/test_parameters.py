import asyncio
import json

import pytest

from ldai.testing import judge_flag
from tests.providers.helpers import (
    reject_if_contains,
)
from tests.support.vendor import reply_with_error, reply_with_score


def make_judge_factory(make_routed_kit, format, parameters, **options):
    kit = make_routed_kit(format, {"accuracy": judge_flag(parameters=parameters)}, **options)
    return lambda: kit.ai.create_judge("accuracy", kit.context)


@pytest.mark.parametrize(
    "name", ["maxTokens", "max_tokens", "max_completion_tokens", "maxOutputTokens"]
)
def test_parameter_names_are_normalized(make_routed_kit, format, vendor, name):
    make_judge_factory(
        make_routed_kit, format, {name: 8, "topP": 0.5, "temperature": 0}
    )().evaluate("q", "a")
    expected = {
        "chat": {"max_tokens": 8, "top_p": 0.5},
        "responses": {"max_output_tokens": 16, "top_p": 0.5},
        "anthropic": {"max_tokens": 8, "top_p": 0.5},
        "converse": {"maxTokens": 8, "topP": 0.5},
    }[format]
    body = vendor.requests[0].body
    assert {**expected, "temperature": 0}.items() <= body.get("inferenceConfig", body).items()


def test_unsupported_parameter_is_dropped_and_logged_once(make_routed_kit, format, vendor, caplog):
    parameters = {"api_base": "http://127.0.0.1:1", "model": "other", "tools": [{"name": "t"}]}
    judge = make_judge_factory(make_routed_kit, format, parameters)
    assert judge().evaluate("q", "a").success and judge().evaluate("q", "a").success
    assert not any(word in vendor.requests[0].text for word in ("api_base", "other", '"tools"'))
    assert caplog.text.count("'api_base' is not passed on") == 1


THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.mark.parametrize(
    ("format", "parameters", "rejected_text", "message", "expected_text"),
    [
        (
            "responses",
            {"temperature": 0},
            '"temperature"',
            "Unsupported value: 'temperature' does not support 0 with this model.",
            "",
        ),
        (
            "chat",
            {"temperature": 0, "seed": 1},
            '"temperature"',
            "Unsupported parameter: 'temperature' is not supported with this model.",
            '"seed":1',
        ),
        (
            "chat",
            {"maxTokens": 99},
            '"max_tokens"',
            "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            '"max_completion_tokens":99',
        ),
        (
            "chat",
            {"reasoningEffort": "low"},
            '"reasoning_effort"',
            "Unrecognized request argument supplied: reasoning_effort",
            "",
        ),
        (
            "responses",
            {"reasoning": {"effort": "low"}},
            '"effort"',
            "Unsupported parameter: 'reasoning.effort' is not supported with this model.",
            "",
        ),
        (
            "anthropic",
            {"temperature": 0},
            '"temperature"',
            "`temperature` is deprecated for this model.",
            "",
        ),
        (
            "converse",
            {"temperature": 0},
            '"temperature"',
            "temperature: Extra inputs are not permitted",
            "",
        ),
        (
            "converse",
            {"temperature": 0, "top_p": 1},
            '"topP"',
            "`temperature` and `top_p` cannot both be specified for this model.",
            '"temperature":0',
        ),
        (
            "anthropic",
            {"thinking": THINKING, "temperature": 0},
            '"temperature"',
            "`temperature` may only be set to 1 when thinking is enabled",
            '"budget_tokens"',
        ),
        (
            "anthropic",
            {"thinking": {"type": "disabled"}},
            '"thinking"',
            '"thinking.type.disabled" is not supported for this model.',
            "",
        ),
        (
            "anthropic",
            {"thinking": THINKING},
            '"budget_tokens"',
            '"thinking.type.enabled" is not supported. Use "thinking.type.adaptive" and "output_config.effort"',
            '"adaptive"',
        ),
        (
            "converse",
            {"stop": "x"},
            '"stopSequences"',
            "This model doesn't support the stopSequences field.",
            "",
        ),
        (
            "chat",
            {"frequencyPenalty": 0.5, "seed": 1},
            '"frequency_penalty"',
            "Penalty is not enabled for models/gemini-3-flash",
            '"seed":1',
        ),
        (
            "chat",
            {"reasoning_effort": "low", "seed": 1},
            '"reasoning_effort"',
            "Thinking level is not supported for this model.",
            '"seed":1',
        ),
        ("anthropic", {"top_k": 5}, '"top_k"', "Top K is not supported for this model.", ""),
        (
            "converse",
            {},
            '"system"',
            "This model doesn't support system messages.",
            "Rate the response",
        ),
    ],
)
def test_rejected_parameter_is_adjusted_logged_once_and_cached(
    make_routed_kit, vendor, caplog, format, parameters, rejected_text, message, expected_text
):
    vendor.default = reject_if_contains(rejected_text, message)
    judge = make_judge_factory(make_routed_kit, format, parameters)
    assert [judge().evaluate("q", "a").score for _ in range(2)] == [0.75, 0.75]
    assert [received.output_mode for received in vendor.requests] == ["schema"] * 3
    assert expected_text in vendor.requests[-1].text
    assert caplog.text.count("rejected") == 1


def test_concurrent_rejected_calls_all_fall_back(make_routed_kit, vendor, caplog):
    arrived = []

    async def reject_concurrently(received):
        arrived.append(received)
        while len(arrived) < 8:
            await asyncio.sleep(0.001)
        return reject_if_contains('"temperature"', "`temperature` is deprecated for this model.")

    async def evaluate_concurrently(judge):
        return await asyncio.gather(*(judge.evaluate_async("q", "a") for _ in range(8)))

    vendor.default = reject_concurrently
    results = asyncio.run(
        evaluate_concurrently(
            make_judge_factory(make_routed_kit, "anthropic", {"temperature": 0})()
        )
    )
    assert [result.score for result in results] == [0.75] * 8
    assert caplog.text.count("rejected") == 1


def test_cached_adjustment_applies_only_to_same_value(make_routed_kit, vendor):
    message = "Unsupported value: 'reasoning_effort' does not support 'minimal' with this model."
    vendor.default = reject_if_contains('"minimal"', message)
    kit = make_routed_kit(
        "chat", {e: judge_flag(parameters={"effort": e}) for e in ("minimal", "high")}
    )
    for effort in ("minimal", "high"):
        assert kit.ai.create_judge(effort, kit.context).evaluate("q", "a").success
    assert vendor.requests[-1].body["reasoning_effort"] == "high"


@pytest.mark.parametrize("accepts_none", [True, False])
def test_function_tools_with_reasoning_effort(make_routed_kit, vendor, accepts_none):
    def respond(received):
        effort = received.body.get("reasoning_effort")
        if received.output_mode == "schema":
            return reply_with_error("response_format is not supported")
        if effort == "none" and not accepts_none:
            return reply_with_error(
                "Unsupported value: 'reasoning_effort' does not support 'none'."
            )
        if received.output_mode == "tool" and effort != "none":
            message = "Function tools with reasoning_effort are not supported for m."
            return reply_with_error(message, param="reasoning_effort")
        return reply_with_score(0.75)

    vendor.default = respond
    judge = make_judge_factory(make_routed_kit, "chat", {"reasoning_effort": "high"})
    assert judge().evaluate("q", "a").score == 0.75
    vendor.requests.clear()
    assert judge().evaluate("q", "a").score == 0.75
    [received] = vendor.requests
    expected = ("tool", "none") if accepts_none else ("prompt", "high")
    assert (received.output_mode, json.loads(received.text)["reasoning_effort"]) == expected

"""Runners that are written with the vendors' own packages, against a loopback server."""

import asyncio

import anthropic
import openai
import pytest
from langchain_openai import ChatOpenAI

from ldai import BackgroundEvaluator, LDTool, chat_runner
from ldai.providers import request_arguments
from ldai.testing import agent_flag, judge_flag
from tests.support.vendor import reply_with_error, reply_with_score
from tests.support.vendor_replies import FakeResponse


@pytest.fixture(autouse=True)
def vendor_environment(vendor, monkeypatch):
    for name, value in vendor.env().items():
        monkeypatch.setenv(name, value)


@chat_runner
def call_openai_chat(request):
    with openai.OpenAI(max_retries=0) as client:
        return client.chat.completions.create(**request.to_arguments("chat"))


@chat_runner
async def call_openai_responses(request):
    async with openai.AsyncOpenAI(max_retries=0) as client:
        return await client.responses.create(**request.to_arguments("responses"))


@chat_runner
def call_anthropic(request):
    with anthropic.Anthropic(max_retries=0) as client:
        return client.messages.create(**request.to_arguments("anthropic"))


@chat_runner
def call_langchain(request):
    arguments = request.to_arguments("chat")
    return ChatOpenAI(max_retries=0).invoke(arguments.pop("messages"), **arguments)


RUNNERS = [call_openai_chat, call_openai_responses, call_anthropic, call_langchain]
for_each_runner = pytest.mark.parametrize("runner", RUNNERS, ids=lambda runner: runner.__name__)


@for_each_runner
def test_to_arguments_sends_the_rubric_scale_variables_and_sample(kit, make_judge, vendor, runner):
    vendor.default = reply_with_score(4)
    kit.set_flag("accuracy", judge_flag("Is it kind to {{who}}?"))
    result = make_judge(runner, scale=[1, 5]).evaluate("q", "The reply.", variables={"who": "us"})
    assert (result.error_message, result.score) == (None, 0.75) and result.tokens.total > 0
    [received] = vendor.requests
    assert received.body["model"] == "test-model"
    for expected in ("Is it kind to us?", "from 1 to 5", "The reply.", "enum"):
        assert expected in received.text


# LangChain drops the reasoning that the fake vendor requires in the next turn.
@pytest.mark.parametrize("runner", RUNNERS[:3], ids=lambda runner: runner.__name__)
def test_an_agent_calls_tools_through_a_chat_runner(kit, vendor, runner):
    kit.set_flag("agent", agent_flag(tools=[LDTool("now")]))
    vendor.script.extend([FakeResponse(calls=[("now", {})]), FakeResponse("Noon.")])
    agent = kit.ai.create_agent("agent", kit.context, {"now": lambda: "12:00"}, runner=runner)
    assert agent.run("Time?").content == "Noon."
    assert "12:00" in vendor.requests[1].tool_results


@for_each_runner
@pytest.mark.parametrize(
    ("status", "cause"),
    [(400, "request"), (401, "auth"), (404, "model"), (429, "rate_limit"), (503, "server")],
)
def test_a_vendor_exception_sets_the_cause(make_judge, vendor, runner, status, cause):
    vendor.default = reply_with_error("No.", status)
    result = make_judge(runner).evaluate("q", "a")
    assert (result.error_kind, result.error_cause) == ("runner", cause)


@pytest.mark.parametrize("include_raw", [False, True])
def test_langchain_structured_output_accepts_the_schema(make_judge, vendor, include_raw):
    def run(input, output_type):
        model = ChatOpenAI(model="test-model", max_retries=0)
        return model.with_structured_output(output_type, include_raw=include_raw).invoke(input)

    vendor.default = reply_with_score(0.5)
    result = make_judge(run).evaluate("q", "a")
    assert (result.error_message, result.score) == (None, 0.5)
    assert (result.tokens is not None) is include_raw


def test_a_factory_that_calls_request_arguments_sends_the_scale(make_judge, vendor):
    class FromConfig:
        def __init__(self, config):
            self.config = config

        def run(self, input, output_type=None):
            arguments = request_arguments(self.config, "chat", input)
            with openai.OpenAI() as client:
                return client.chat.completions.create(**arguments)

    vendor.default = FakeResponse('{"score": 5}')
    assert make_judge(FromConfig, scale=[1, 5]).evaluate("q", "a").score == 1
    assert vendor.requests[0].text.count("from 1 to 5") == 1


def test_background_judging_shares_the_applications_async_client(make_judge):
    results = []

    async def serve():
        async with (
            openai.AsyncOpenAI(max_retries=0) as client,
            BackgroundEvaluator(on_result=results.append) as background,
        ):

            @chat_runner
            async def call_model(request):
                return await client.chat.completions.create(**request.to_arguments("chat"))

            messages = [{"role": "user", "content": "q"}]
            for _ in range(40):
                await client.chat.completions.create(model="m", messages=messages)
                background.submit(make_judge(call_model), "q", "a")

    asyncio.run(serve())
    assert [result.score for result in results] == [0.75] * 40


def test_a_truncated_vendor_response_is_a_failure_with_its_usage(make_judge, vendor):
    vendor.default = FakeResponse('{"score": 1}', stop="truncated")
    result = make_judge(call_openai_chat).evaluate("q", "a")
    assert (result.score, result.error_cause) == (None, "truncated") and result.tokens.total > 0


def test_an_exhausted_quota_is_not_a_rate_limit(make_judge, vendor):
    vendor.default = reply_with_error("No credit.", 429, code="insufficient_quota")
    assert make_judge(call_openai_chat).evaluate("q", "a").error_cause == "quota"

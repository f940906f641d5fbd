import asyncio
import json
import logging
import runpy
import threading
from importlib import import_module

import pytest

from ldai import (
    BackgroundEvaluator,
    Criterion,
    Judge,
    JudgeOverride,
    LDAIMetrics,
    LDMessage,
    LDTool,
    MisuseError,
    RunnerResult,
    Verdict,
    chat_runner,
)
from ldai.testing import Kit, agent_flag, completion_flag, judge_flag
from tests.support.helpers import ROOT, make_verdict_reply
from tests.support.vendor_replies import FakeResponse

SECTIONS = "MESSAGE HISTORY:\nq\n\nRESPONSE TO EVALUATE:\na"
SCALE_INSTRUCTION = "The score must be a whole number from 1 to 5."


def run_with_default(prompt, response_format=None):
    return make_verdict_reply(0.5)


async def run_async(text, schema):
    return make_verdict_reply(0.5)


def build_runner(config, unused=None):
    return run_with_default


class EchoRunner:
    """Returns its own prompt, its input and the input's prompt as the reasoning."""

    def __init__(self, config=None):
        self.prompt = [message.content for message in config.messages] if config else None

    def run(self, input, output_type=None):
        received = [self.prompt, str(input), [message.content for message in input.prompt]]
        return {"reasoning": received, "score": 1}


def get_received(judge, **fields):
    return json.loads(judge.evaluate("q", "a", **fields).reasoning)


@pytest.mark.parametrize(
    "runner",
    [
        run_with_default,
        run_async,
        lambda config: run_async,
        lambda text, schema: '{"score": 0.5}',
        lambda text, schema: {"score": 0.5},
        chat_runner(lambda request: '{"score": 0.5}'),
    ],
)
def test_a_plain_function_is_a_runner(make_judge, call, runner):
    assert call(make_judge(runner).evaluate, "q", "a").score == 0.5


def test_runner_factory_accepts_a_function_with_two_parameters(kit):
    kit.set_flag("bot", completion_flag())
    kit.set_flag("agent", agent_flag())
    ai, options = kit.ai, {"context": kit.context, "runner_factory": build_runner}
    assert ai.create_judge("accuracy", **options).evaluate("q", "a").score == 0.5
    created = [ai.create_model("bot", **options), ai.create_agent("agent", **options)]
    created.append(ai.create_agent_judge("accuracy", **options))
    assert [each.runner for each in created] == [run_with_default] * 3
    with pytest.raises(MisuseError, match="not both"):
        ai.create_judge("accuracy", runner=run_async, **options)
    with pytest.raises(MisuseError, match="use runner="):
        ai.create_judge("accuracy", kit.context, runner_factory=run_async)


def test_an_undecorated_request_function_gets_a_hint(make_judge, caplog):
    async def call_model(request):
        return ""

    with pytest.raises(MisuseError, match="@chat_runner"):
        make_judge(call_model)
    assert make_judge(lambda request: request.to_arguments("chat")) is None
    assert "@chat_runner" in caplog.text


def test_a_factory_gets_the_rubric_with_the_scale_and_the_samples_variables(kit, make_judge):
    kit.set_flag("accuracy", judge_flag("Kind to {{who}}?"))
    judge = make_judge(EchoRunner, scale=[1, 5], variables={"who": "us"})
    for fields, rubric in [({}, "Kind to us?"), ({"variables": {"who": "all"}}, "Kind to all?")]:
        prompt = [rubric, SCALE_INSTRUCTION]
        assert get_received(judge, **fields) == [prompt, SECTIONS, prompt]


def test_a_factory_gets_no_scale_for_a_comparison(make_judge):
    comparison = make_judge(EchoRunner, scale=[1, 5]).compare("q", "a", "b")
    assert SCALE_INSTRUCTION not in comparison.results[0].reasoning


def test_an_instance_gets_the_prompt_in_its_input_only_if_that_has_changed(kit, make_judge):
    kit.set_flag("accuracy", judge_flag("Kind to {{who}}?"))
    config = kit.ai.judge_config("accuracy", kit.context, variables={"who": "us"})
    judge = Judge(config, EchoRunner())
    assert get_received(judge) == [None, SECTIONS, ["Kind to us?"]]
    assert get_received(judge, variables={"who": "all"})[1:] == [f"Kind to all?\n\n{SECTIONS}", []]
    expected = f"Kind to us?\n\n{SCALE_INSTRUCTION}\n\n{SECTIONS}"
    assert get_received(Judge(config, EchoRunner(), scale=[1, 5]))[1:] == [expected, []]


def test_a_function_always_gets_the_prompt_in_its_input(make_judge):
    expected = f"Rate the response's accuracy.\n\n{SECTIONS}"
    assert get_received(make_judge(EchoRunner().run))[1:] == [expected, []]


@pytest.mark.parametrize("argument", ["runner", "runner_factory"])
def test_a_factory_with_multi_turn_gets_false_only_for_a_judge(kit, argument):
    values = []

    def create_model(config, multi_turn=True):
        values.append(multi_turn)
        return run_with_default

    kit.set_flag("bot", completion_flag())
    kit.ai.create_judge("accuracy", kit.context, **{argument: create_model})
    kit.ai.create_model("bot", kit.context, **{argument: create_model})
    assert values == [False, True]


def test_a_chat_runner_gets_the_model_after_overrides_and_serves_attached_judges():
    requests = []

    @chat_runner
    def record(request):
        requests.append(request)
        return '{"score": 1}'

    flags = {"bot": completion_flag(judges={"j": 1}), "j": judge_flag(parameters={"top_p": 1})}
    with Kit(flags, runner_factory=record, judge_override=JudgeOverride("other")) as kit:
        [result] = kit.ai.completion_config("bot", kit.context).evaluator.evaluate("q", "a")
    [request] = requests
    assert (result.score, request.model, request.parameters) == (1, "other", {"top_p": 1})
    assert request.prompt[0].content == "Rate the response's accuracy."
    assert (request.sample.output, request.as_text()) == ("a", SECTIONS)


def test_background_work_of_the_application_runs_on_the_submitting_loop(make_judge):
    threads = []

    async def run(input, output_type):
        threads.append(threading.current_thread())
        return '{"score": 1}'

    class Check(Criterion):
        async def check_async(self, sample):
            await run("", None)
            return Verdict(1)

    async def main():
        async with BackgroundEvaluator() as background:
            background.submit([make_judge(run), Check()], "q", "a")

    asyncio.run(main())
    assert threads == [threading.current_thread()] * 2


def test_the_official_sdks_import_paths_for_runners():
    paths = {
        "ldai.providers": ["Runner", "RunnerResult", "LDAIMetrics", "JudgeResult"],
        "ldai.providers.runner": ["Runner"],
        "ldai.providers.types": ["RunnerResult", "LDAIMetrics", "JudgeResult"],
        "ldai.tracker": ["TokenUsage"],
        "ldai.judge": ["Judge"],
        "ldai.evaluator": ["Evaluator"],
    }
    for path, names in paths.items():
        for name in names:
            assert getattr(import_module(path), name) is getattr(import_module("ldai"), name)


def test_a_function_answers_for_a_managed_model(kit, call):
    kit.set_flag("bot", completion_flag())
    model = kit.ai.create_model(
        "bot", kit.context, runner=lambda text, schema: RunnerResult(text, LDAIMetrics(True))
    )
    reply = call(model.run, "b", [LDMessage("user", "a")])
    assert reply.content == "system: Be helpful.\nuser: a\nuser: b"


def test_only_a_function_that_owns_no_prompt_receives_an_agents_instructions(kit, call):
    def echo_input(input, output_type):
        return input

    kit.set_flag("agent", agent_flag("Be brief."))
    for runner, expected in (
        (echo_input, "system: Be brief.\nuser: q"),
        (lambda _: echo_input, "q"),
    ):
        agent = kit.ai.create_agent("agent", kit.context, runner=runner)
        assert call(agent.run, "q").content == expected


def test_a_wrapper_keeps_histories_streams_agents_and_judges(vendor, monkeypatch, caplog, call):
    for name, value in vendor.env().items():
        monkeypatch.setenv(name, value)
    example = runpy.run_path(str(ROOT / "examples/timed_runner.py"))
    claude = {"provider": "Anthropic", "model": "claude-sonnet-5"}
    flags = {
        "bot": completion_flag(**claude),
        "agent": agent_flag(tools=[LDTool("now")], **claude),
        "accuracy": judge_flag(**claude),
    }
    vendor.script.extend(
        [
            FakeResponse("One."),
            FakeResponse("In pieces."),
            FakeResponse(calls=[("now", {})]),
            FakeResponse("Noon."),
        ]
    )
    caplog.set_level(logging.INFO, "model-calls")
    with example["providers"], Kit(flags, runner_factory=example["timed_runner"]) as kit:
        model = kit.ai.create_model("bot", kit.context)
        call(model.run, "c", [LDMessage("user", "a"), LDMessage("assistant", "b")])
        assert [turn["role"] for turn in vendor.requests[0].turns] == ["user", "assistant", "user"]
        chunks = list(model.stream("q"))
        assert len(chunks) > 1 and "".join(chunks) == "In pieces."
        agent = kit.ai.create_agent("agent", kit.context, {"now": lambda: "12:00"})
        assert call(agent.run, "Time?").content == "Noon."
        assert "12:00" in vendor.requests[3].tool_results
        assert call(kit.ai.create_judge("accuracy", kit.context).evaluate, "q", "a").score == 0.75
    assert sum(record.name == "model-calls" for record in caplog.records) == 5


def test_a_simple_runner_forwards_the_sample_to_a_chat_runner(make_judge):
    inner = chat_runner(lambda request: {"reasoning": request.sample.output, "score": 1})
    assert make_judge(lambda *args: inner.run(*args)).evaluate("q", "a").reasoning == "a"

"""What judging costs, on a server that bills by the vendors' caching rules."""

import asyncio
import itertools

import pytest

from ldai import BackgroundEvaluator, Evaluator, LDMessage
from ldai.providers import Providers
from ldai.testing import Kit, completion_flag, judge_flag
from tests.support.billing import BillingSimulator, split_prompt
from tests.support.vendor import (
    KEY,
    ManualClock,
    build_timing,
    hang,
    reply_with_error,
    reply_with_score,
)
from tests.support.vendor_replies import FakeResponse

RUBRIC = "Check each claim against the policy. " * 220
ANSWER = "A long answer. " * 130


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def billing(vendor, clock):
    billing = BillingSimulator()

    async def respond(received):
        _, reply_begins = billing.begin(received.format, received.body, clock.now)
        await asyncio.sleep(0.01)
        reply_begins()
        return reply_with_score(0.75)

    vendor.default = respond
    return billing


@pytest.fixture
def make_routed_judge(make_routed_kit, clock):
    timing = build_timing(clock=clock)

    def make_routed_judge(format, rubric=RUBRIC, model="gpt-6-luna"):
        kit = make_routed_kit(format, {"accuracy": judge_flag(rubric, model=model)}, _timing=timing)
        return kit.ai.create_judge("accuracy", kit.context)

    return make_routed_judge


def list_cache_marks(received):
    return [marked for _, marked in split_prompt(received.body)]


@pytest.mark.parametrize("rubric", [RUBRIC, "Is it right?"], ids=["long", "short"])
def test_hourly_calls_write_nothing_to_cache(make_routed_judge, format, billing, clock, rubric):
    judge = make_routed_judge(format, rubric)
    for _ in range(3):
        assert judge.evaluate("q", ANSWER * 4).success
        clock.now += 3600
    assert billing.total == billing.plain


def test_steady_traffic_caches_rubric_once_and_no_response(
    make_routed_judge, format, billing, clock, call
):
    for number in range(10):
        assert call(make_routed_judge(format).evaluate, "q", f"{number} {ANSWER}").success
        clock.now += 200
    [written] = billing.written
    assert RUBRIC.strip() in written and "A long answer" not in written
    assert billing.total < 0.5 * billing.plain


def test_burst_writes_cache_once(make_routed_judge, format, billing):
    with BackgroundEvaluator() as background:
        judge = make_routed_judge(format)
        for number in range(20):
            background.submit(judge, "q", f"{number} {ANSWER}")
        assert background.flush(60) and background.stats.completed == 20
    assert len(billing.written) == 1 and billing.total < 0.42 * billing.plain


def test_cache_mark_does_not_change_text(make_routed_judge, format, vendor):
    judge = make_routed_judge(format)
    assert judge.evaluate("q", "a").success and judge.evaluate("q", "a").success
    first, second = vendor.requests
    assert (list_cache_marks(first), list_cache_marks(second)) == ([False, False], [True, False])
    assert [text for text, _ in split_prompt(first.body)] == [
        text for text, _ in split_prompt(second.body)
    ]
    assert [t["role"] for t in first.turns] == [t["role"] for t in second.turns]


def test_rubric_examples_are_cached(make_routed_judge, format, vendor):
    turns = [("system", "Rate it."), ("user", RUBRIC), ("assistant", "Understood.")]
    judge = make_routed_judge(format, [LDMessage(*turn) for turn in turns])
    assert judge.evaluate("q", "a").success and judge.evaluate("q", "a").success
    assert list_cache_marks(vendor.requests[1]) == [False, True, False, False]


@pytest.mark.parametrize("writer_step", [hang, reply_with_error("Too long.")])
def test_waiting_calls_succeed_if_cache_writer_fails(make_routed_judge, vendor, writer_step):
    evaluator = Evaluator([make_routed_judge("anthropic")], timeout=20)
    vendor.default = lambda received: (
        writer_step if any(list_cache_marks(received)) else reply_with_score(0.75)
    )

    async def evaluate_burst():
        tasks = [asyncio.create_task(evaluator.evaluate_async("q", "a")) for _ in range(4)]
        first_three = itertools.islice(asyncio.as_completed(tasks), 3)
        results = [(await task)[0] for task in first_three]
        if writer_step is not hang:
            results = [group[0] for group in await asyncio.gather(*tasks)]
        return sum(result.success for result in results)

    assert asyncio.run(evaluate_burst()) == 3
    assert sum(not any(list_cache_marks(received)) for received in vendor.requests) == 3


@pytest.mark.parametrize(
    ("format", "rejection"),
    [
        ("responses", reply_with_error("Unknown parameter: 'prompt_cache_options'.")),
        ("chat", reply_with_error("Bad request.")),
        ("anthropic", reply_with_error("system.0.cache_control: Extra inputs are not permitted")),
        ("converse", reply_with_error("You invoked an unsupported model or your request did not allow prompt caching.", 403)),
    ],
)  # fmt: skip
def test_rejected_cache_fields_are_removed(make_routed_judge, vendor, format, rejection):
    vendor.default = lambda received: (
        rejection if "cache" in received.text else reply_with_score(0.75)
    )
    judge = make_routed_judge(format)
    assert all(judge.evaluate("q", "a").success for _ in range(4))
    assert [received.output_mode for received in vendor.requests] == ["schema"] * 5


@pytest.mark.parametrize(
    ("format", "model", "marked"),
    [
        ("responses", "gpt-5.5", False),
        ("responses", "o4-mini", False),
        ("responses", "gpt-5.6-sol", True),
        ("chat", "openai/gpt-6.1-terra", True),
        ("chat", "llama-4", False),
    ],
)
def test_cache_fields_depend_on_model(make_routed_judge, vendor, format, model, marked):
    make_routed_judge(format, model=model).evaluate("q", "a")
    assert ("prompt_cache" in vendor.requests[0].text) is marked


def test_any_azure_deployment_gets_cache_marks(vendor, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", vendor.url)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    with Kit({"j": judge_flag(RUBRIC, provider="azure")}, runner_factory=Providers()) as kit:
        for _ in range(2):
            kit.ai.create_judge("j", kit.context).evaluate("q", "a")
    assert list_cache_marks(vendor.requests[1]) == [True, False]


def test_chat_request_has_no_cache_fields(make_routed_kit, format, vendor):
    kit = make_routed_kit(format, {"bot": completion_flag(RUBRIC, model="gpt-6-luna")})
    vendor.default = FakeResponse("Hello")
    for _ in range(2):
        kit.ai.create_model("bot", kit.context).run("Hi")
    assert "cache" not in vendor.requests[1].text


def test_unread_cache_writes_raise_the_marking_threshold(make_routed_judge, billing):
    for row in range(5):
        judge = make_routed_judge("anthropic", f"{row} {RUBRIC}")
        assert judge.evaluate("q", "a").success and judge.evaluate("q", "b").success
    assert len(billing.written) == 1

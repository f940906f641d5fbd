import math
import re
import threading

import pytest

from ldai import BackgroundEvaluator, EvaluationJob, Evaluator, RunError, Sample, TokenUsage
from ldai._concurrency.call_context import Priority
from ldai._evaluation.evaluator import estimate_evaluator_calls, get_fingerprints, split_evaluator
from ldai.checks import Contains
from ldai.models import sum_tokens
from ldai.testing import Delayed, Kit, ScriptedRunner, completion_flag, judge_flag
from tests.evaluation.clock import advance_clock_when, throttle_call

FLAGS = {
    "bot": completion_flag(judges={"a": 1, "b": 1, "never": 0, "warm": 1}),
    "a": judge_flag("Rate accuracy from 1 to 5.", metric_key="a"),
    "b": judge_flag("Is it kind to {{who}}?", metric_key="b"),
    "c": judge_flag("Is it short?", metric_key="c"),
    "never": judge_flag("Never asked."),
    "warm": judge_flag("Another call.", metric_key="warm", parameters={"temperature": 1}),
}
TOKENS = TokenUsage(110, 100, 7, cached=50)


def make_verdicts(**scores):
    return {
        f"{n}_{key}": {"explanation": key, "score": s}
        for n, (key, s) in enumerate(scores.items(), 1)
    }


@pytest.fixture
def make_combined(kit):
    def make_combined(runner, keys="abc", **options):
        for key in keys:
            kit.set_flag(key, FLAGS[key])
        judges = [
            kit.ai.create_judge(k, kit.context, variables={"who": "us"}, runner=runner)
            for k in keys
        ]
        return Evaluator(judges, combine=True, **options)

    return make_combined


def test_judges_of_one_model_make_one_call(make_routed_kit, format, vendor, call):
    def model(received):
        shared = "1_a" in received.text
        return received.answer(
            make_verdicts(a=4, b=0.5) if shared else {"explanation": "x", "score": 1}
        )

    vendor.default = model
    kit = make_routed_kit(format, FLAGS)
    judges = kit.ai.completion_config("bot", kit.context).evaluator.criteria
    evaluator = Evaluator([Contains("reply"), *judges], combine=True)
    results = call(evaluator.evaluate, "q", "The reply.", variables={"who": "guests"})
    assert [(r.judge_config_key, r.score) for r in results[1:]] == [
        ("a", 0.75),
        ("b", 0.5),
        ("never", None),
        ("warm", 1),
    ]
    [shared] = [received for received in vendor.requests if "1_a" in received.text]
    assert len(vendor.requests) == 2 and shared.text.count("The reply.") == 1
    assert "kind to guests" in shared.text and not re.search(
        "Never asked|Another call", shared.text
    )


def test_an_invalid_verdict_fails_only_its_judge_and_tokens_sum_to_the_total(
    kit, make_combined, scripted, call
):
    results = call(
        make_combined(scripted(make_verdicts(a=9, b=0.5), tokens=TOKENS)).evaluate, "q", "a"
    )
    assert [(r.score, r.error_kind) for r in results] == [
        (None, "verdict"),
        (0.5, None),
        (None, "verdict"),
    ]
    assert sum_tokens(*(result.tokens for result in results)) == TOKENS
    assert sum(kit.values("$ld:ai:tokens:total")) == TOKENS.total
    runs = [event.data["configKey"] for event in kit.events if event.name.endswith("success")]
    assert sorted(runs) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (RunError("no", "auth", tokens=TOKENS), "auth"),
        (Delayed(math.inf), "timeout"),
        ("Prose.", "verdict"),
        ({**make_verdicts(a=1, b=0, c=0), "error": "cannot grade"}, "verdict"),
    ],
)
def test_a_failed_call_fails_each_judge(make_combined, scripted, call, reply, cause):
    timeout = 0.02 if cause == "timeout" else math.inf
    results = call(make_combined(scripted(reply), timeout=timeout).evaluate, "q", "a")
    assert [result.error_cause for result in results] == [cause] * 3
    assert sum_tokens(*(result.tokens for result in results)) == (
        TOKENS if cause == "auth" else None
    )


def test_a_judge_that_rejects_the_sample_is_excluded_from_the_call(kit, make_combined):
    runner = ScriptedRunner(make_verdicts(a=5, c=0))
    a, c = make_combined(runner, "ac").criteria
    kit.set_flag("b", FLAGS["b"])
    b = kit.ai.create_judge("b", kit.context, runner=runner)
    results = Evaluator([a, b, c], combine=True).evaluate("q", "a")
    assert [result.error_kind or result.score for result in results] == [1, "config", 0]


def test_throttle_time_is_counted_for_every_judge(make_combined, monkeypatch):
    is_throttled = threading.Event()
    advance_clock_when(monkeypatch, is_throttled.is_set)

    def run_throttled(input):
        with throttle_call(is_throttled):
            threading.Event().wait(0.2)  # The scheduler reads the clock meanwhile.
        return make_verdicts(a=5, b=1, c=1)

    evaluator = make_combined(ScriptedRunner(run_throttled), timeout=0.02)
    assert [
        r.score for r in evaluator.evaluate_sample(Sample("q", "a"), priority=Priority.BACKGROUND)
    ] == [1] * 3


def test_combined_results_have_their_own_fingerprints_and_estimates(make_combined):
    runner, sample = ScriptedRunner(1), Sample("q", "word " * 3000)
    three, two = make_combined(runner), make_combined(runner, "ab")
    separate = Evaluator(three.criteria)
    assert len({*get_fingerprints(three), *get_fingerprints(two), *get_fingerprints(separate)}) == 8
    assert (len(split_evaluator(three)), len(split_evaluator(separate))) == (1, 3)
    shared, whole = (
        sum(c.input_tokens for [c] in estimate_evaluator_calls(e, sample))
        for e in (three, separate)
    )
    assert shared < 0.4 * whole


def test_the_client_combines_attached_judges_and_jobs():
    flags = {**FLAGS, "bot": completion_flag(judges={"a": 1, "c": 1})}
    runner = ScriptedRunner(make_verdicts(a=5, c=0))
    with Kit(flags, runner_factory=lambda config: runner, combine_judges=True) as kit:
        config = kit.ai.completion_config("bot", kit.context)
        tracker = config.create_tracker()
        with BackgroundEvaluator() as background:
            background.submit(config.evaluator, "q", "a", tracker=tracker)
        kit.ai.run_job(EvaluationJob.create(["a", "c"], kit.context, "q", "a", tracker=tracker))
    assert (kit.values("a"), kit.values("c"), len(runner.calls)) == ([1, 1], [0, 0], 2)

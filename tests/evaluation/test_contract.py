"""What a criterion gets from the public contract alone."""

import copy
import math
import pickle
import runpy
import sys
import threading

import pytest

from ldai import (
    BackgroundEvaluator,
    Criterion,
    Evaluator,
    Judge,
    MisuseError,
    Observation,
    Observer,
    Panel,
    Priority,
    RunError,
    Sample,
    TokenUsage,
    ToolCall,
    Verdict,
)
from ldai._evaluation.protocols import estimate_calls
from ldai.checks import criterion
from ldai.testing import Delayed, ScriptedRunner, assert_passes
from tests.evaluation.clock import advance_clock_when, throttle_call
from tests.support.helpers import ROOT, list_run_event_names, make_verdict_reply, run_script

TOKENS = TokenUsage(100, 90, 10)
Cascade = runpy.run_path(str(ROOT / "examples/cascade.py"))["Cascade"]


class RepeatsThreeTimes(Criterion):
    def __init__(self, judge):
        super().__init__()
        self.judge = judge

    def check(self, sample):
        return [self.judge.check(sample) for _ in range(3)][-1]


class Averages(RepeatsThreeTimes):
    def check(self, sample):
        results = [self.judge.evaluate_sample(sample) for _ in range(3)]
        return Verdict(sum(result.score for result in results) / 3)

    def _read(self):
        raise AssertionError("the SDK called a method of the user's own")


@pytest.mark.parametrize("kind", [RepeatsThreeTimes, Averages])
def test_usage_of_nested_judges_is_attributed_to_the_check(kit, make_judge, scripted, call, kind):
    result = call(kind(make_judge(scripted(0.5, tokens=TOKENS))).evaluate, "q", "a")
    assert (result.score, result.tokens) == (0.5, TokenUsage(300, 270, 30))
    assert len(result.parts) == (3 if kind is Averages else 0)
    assert list_run_event_names(kit).count("generation:success") == 3


def test_a_composed_criterion_spends_the_token_budget(make_judge):
    repeated = RepeatsThreeTimes(make_judge(ScriptedRunner(1, tokens=TOKENS)))
    with BackgroundEvaluator(max_tokens_per_hour=250) as background:
        accepted = [(background.submit(repeated, "q", "a"), background.flush())[0] for _ in "12"]
    assert accepted == [True, False]


def test_a_failure_keeps_its_cause_and_earlier_usage(make_judge, call):
    runner = ScriptedRunner(1, RunError("bad key", "auth"), tokens=TOKENS)
    result = call(RepeatsThreeTimes(make_judge(runner)).evaluate, "q", "a")
    assert (result.score, result.error_cause, result.tokens) == (None, "auth", TOKENS)


def test_a_timeout_counts_the_calls_that_had_finished(kit, make_judge, call, monkeypatch):
    runner = ScriptedRunner(1, Delayed(math.inf), tokens=TOKENS)
    advance_clock_when(monkeypatch, lambda: len(runner.calls) == 2)
    repeated = RepeatsThreeTimes(make_judge(runner))
    [result] = call(Evaluator([repeated], timeout=0.02).evaluate, "q", "a")
    assert (result.error_kind, result.tokens) == ("timeout", TOKENS)
    outcomes = [name for name in list_run_event_names(kit) if name.startswith("generation")]
    assert outcomes == ["generation:success", "generation:error"]


def test_the_cascade_calls_the_judge_only_without_an_exact_match(make_judge, scripted, call):
    runner = scripted(0.5, tokens=TOKENS)
    cascade = Cascade(make_judge(runner))
    assert call(cascade.evaluate, "q", "oslo", expected="Oslo").score == 1 and not runner.calls
    result = call(cascade.evaluate, "q", "The capital", expected="Oslo")
    assert (result.score, result.tokens) == (0.5, TOKENS)
    assert len(estimate_calls(cascade, Sample("q", "a"))) == 1


def test_a_panel_estimates_one_call_per_judge(make_judge):
    panel = Panel([make_judge(ScriptedRunner(1), key) for key in "abc"])
    assert [call.model for call in estimate_calls(panel, Sample("q", "a"))] == ["test-model"] * 3


class Halved(Judge):
    def check(self, sample):
        return Verdict(super().check(sample).score / 2)


class HalvedAsync(Judge):
    async def check_async(self, sample):
        return Verdict((await super().check_async(sample)).score / 2)


@pytest.mark.parametrize("kind", [Halved, HalvedAsync])
def test_a_judge_subclass_check_is_used_in_both_forms(kit, scripted, call, kind):
    judge = kind(kit.ai.judge_config("accuracy", kit.context), scripted(1))
    assert call(judge.evaluate, "q", "a").score == 0.5
    assert call(judge.check, Sample("q", "a")).score == 0.5
    assert judge.fingerprint() is None


def test_a_judge_has_a_fingerprint_only_if_its_runner_has(make_judge):
    class Versioned:
        def __init__(self, version):
            self.fingerprint = lambda: version

        def run(self, input, output_type=None):
            return make_verdict_reply(1)

    assert make_judge(lambda input, output_type: make_verdict_reply(1)).fingerprint() is None
    fingerprints = [make_judge(Versioned(version)).fingerprint() for version in "112"]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_a_sample_is_immutable_and_equals_its_copies():
    calls = [ToolCall("look_up", {"id": 1}, result="sent")]
    sample = Sample("q", "a", ["x", "y"], documents="d", variables={"v": 1}, tool_calls=calls)
    assert "look_up" in sample.input and "sent" in sample.input
    with pytest.raises(AttributeError):
        sample.output = "changed"
    with pytest.raises(TypeError):
        sample.variables["v"] = 2
    copies = [
        copy.replace(sample),
        copy.deepcopy(sample),
        pickle.loads(pickle.dumps(sample)),
    ]
    assert copies == [sample] * 3


@pytest.mark.parametrize("priority", list(Priority))
def test_throttle_time_extends_only_a_background_deadline(make_judge, call, monkeypatch, priority):
    is_background = priority is Priority.BACKGROUND
    is_throttled, release = threading.Event(), threading.Event()
    advance_clock_when(monkeypatch, is_throttled.is_set)

    def run_throttled(input, output_type):
        with throttle_call(is_throttled):
            release.wait(0.2 if is_background else None)  # The scheduler reads the clock meanwhile.
        return make_verdict_reply(1)

    evaluator = Evaluator([Panel([make_judge(run_throttled)])], timeout=0.02)
    [result] = call(evaluator.evaluate_sample, Sample("q", "a"), priority=priority)
    release.set()
    assert (result.success, result.duration_ms) == (is_background, 0)


def test_a_panel_rejects_a_nan_threshold(make_judge):
    with pytest.raises(ValueError, match="threshold"):
        Panel([make_judge(ScriptedRunner(1))], threshold=math.nan)


@pytest.mark.parametrize("broken", ["begin_check", "active", "end"])
def test_an_observer_exception_does_not_discard_the_score(make_judge, call, broken):
    class BrokenObserver(Observer, Observation):
        def begin_check(self, checked, judged):
            return self

    observer = BrokenObserver()
    setattr(observer, broken, lambda *args: 1 / 0)
    observer.install()
    try:
        assert call(Evaluator(make_judge(ScriptedRunner(1))).evaluate, "q", "a")[0].score == 1
    finally:
        observer.uninstall()


def test_invalid_arguments_raise_misuse_error(kit, make_judge):
    judge = make_judge(ScriptedRunner(1))
    with pytest.raises(MisuseError, match="expected="):
        judge.evaluate("2 + 2?", "4", "4")
    with pytest.raises(MisuseError, match="threshold"):
        assert_passes(judge, "q", "a", 4)
    with pytest.raises(MisuseError, match="must be a Journal"):
        BackgroundEvaluator(journal="journal.db")
    with BackgroundEvaluator() as background:
        assert background.submit([judge], "q", "a")
        with pytest.raises(MisuseError, match="create_tracker"):
            background.submit(judge, "q", "a", tracker=judge.config)


@pytest.mark.parametrize("wrap", [lambda judge: judge, RepeatsThreeTimes])
def test_timeout_on_evaluate_is_a_deadline(kit, make_judge, scripted, call, wrap):
    result = call(wrap(make_judge(scripted(Delayed(math.inf)))).evaluate, "q", "a", timeout=0.2)
    assert (result.score, result.error_kind) == (None, "timeout")
    assert "generation:success" not in list_run_event_names(kit)
    assert call(wrap(make_judge(scripted(0.5))).evaluate, "q", "a", timeout=30).score == 0.5


def test_timeout_on_an_evaluators_call_overrides_its_own(make_judge, call):
    evaluator = Evaluator([make_judge(ScriptedRunner(Delayed(math.inf)))], timeout=math.inf)
    assert call(evaluator.evaluate, "q", "a", timeout=0.05)[0].error_kind == "timeout"
    for target in (evaluator, evaluator.criteria[0]):
        with pytest.raises(ValueError, match=r"timeout .* got 0"):
            call(target.evaluate, "q", "a", timeout=0)


def test_a_subclass_with_its_own_check_does_not_inherit_a_fingerprint(make_judge):
    class Inverted(Cascade):
        async def check_async(self, sample):
            return Verdict(1 - (await super().check_async(sample)).score)

    judge = make_judge(ScriptedRunner(1))
    assert Panel([Cascade(judge)]).fingerprint() is not None
    assert Panel([Inverted(judge)]).fingerprint() is None


def test_a_missing_score_is_a_failure_unless_it_is_marked_not_applicable():
    class Returns(Criterion):
        def check(self, sample):
            return Verdict(None, not_applicable=sample.output == "n/a")

    results = [Returns().evaluate("q", output) for output in ("a", "n/a")]
    assert [(r.error_kind, r.not_applicable) for r in results] == [("verdict", False), (None, True)]


def test_a_threshold_attribute_that_is_not_a_score_does_not_decide_a_pass():
    class Short(Criterion):
        threshold = 500

        def check(self, sample):
            return Verdict(float(len(sample.output) < self.threshold))

    assert Short().evaluate("q", "a").passed and Panel([Short()]).evaluate("q", "a").passed


@pytest.mark.parametrize(
    ("reasoning", "value", "expected"),
    [
        ({"a": 1}, [1], ('{"a":1}', "[1]")),
        (None, math.nan, (None, "NaN")),
        ("Why.", True, ("Why.", "true")),
        ("Why.", 4, ("Why.", 4)),
    ],
)
def test_a_verdicts_reasoning_and_value_become_storable(reasoning, value, expected):
    result = criterion(lambda _: Verdict(1, reasoning, value=value)).evaluate("q", "a")
    assert (result.reasoning, result.value) == expected


def exit_with_zero(sample):
    sys.exit(0)


async def exit_with_zero_async(sample):
    sys.exit(0)


@pytest.mark.parametrize("function", [exit_with_zero, exit_with_zero_async])
def test_a_check_that_exits_fails_without_stopping_the_others(call, caplog, function):
    evaluator = Evaluator([criterion(function), criterion(lambda _: True)])
    failed, other = call(evaluator.evaluate_sample, Sample("q", "a"), priority=Priority.BACKGROUND)
    assert (failed.error_message, other.score) == ("the check called sys.exit(0)", 1)
    assert "asyncio" not in {record.name for record in caplog.records}


def test_an_exit_on_the_applications_main_thread_propagates():
    source = """
        import signal, sys
        from ldai import Evaluator
        from ldai.checks import criterion
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        print(Evaluator(criterion(lambda _: sys.exit(3))).evaluate("q", "a")[0].error_message)
        try:
            criterion(lambda _: signal.raise_signal(signal.SIGTERM)).evaluate("q", "a")
        except SystemExit as error:
            print(error)
    """
    assert run_script(source).splitlines() == ["the check called sys.exit(3)", "terminated"]

import asyncio
import base64
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from enum import Enum
from fractions import Fraction

import numpy
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ldai import FeedbackKind, JudgeResult, LDAIMetrics, MisuseError, TokenUsage
from ldai.testing import completion_flag
from ldai.tracker import suppress_events
from tests.support.helpers import list_run_event_names, list_run_events
from tests.support.strategies import corrupted

RUN = {"runId": "r", "configKey": "bot", "variationKey": "v", "version": 2, "graphKey": "g"}


def encode_fields(fields):
    text = json.dumps(fields, separators=(",", ":"))
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


@pytest.fixture
def tracker(kit):
    kit.set_flag("bot", completion_flag(version=7))
    return kit.ai.completion_config("bot", kit.context).create_tracker()


@pytest.fixture
def track_metrics(tracker, call):
    def track_metrics(extractor, func):
        async def awaitable():
            return func()

        return call(tracker.track_metrics_of, extractor, awaitable if call.is_async else func)

    return track_metrics


def test_events_include_the_run_data(kit, tracker):
    tracker.track_success()
    data = dict(kit.events[-1].data)
    run_id = data.pop("runId")
    assert str(uuid.UUID(run_id, version=4)) == run_id
    assert data == {
        "configKey": "bot",
        "variationKey": "on",
        "version": 7,
        "modelName": "test-model",
        "providerName": "test",
    }
    kit.ai.completion_config("missing", kit.context).create_tracker().track_success()
    other = kit.events[-1].data
    assert other["runId"] != run_id
    assert (other["modelName"], other["providerName"], "variationKey" in other) == ("", "", False)


def test_each_metric_counts_once_across_threads(kit, tracker, caplog):
    barrier = threading.Barrier(8)

    def record(_):
        barrier.wait()
        tracker.track_duration(5)
        tracker.track_time_to_first_token(2)
        tracker.track_tokens(TokenUsage(3, 3, 0))
        tracker.track_success()
        tracker.track_error()
        tracker.track_feedback({"kind": FeedbackKind.Negative})
        tracker.track_feedback({"kind": FeedbackKind.Positive})
        tracker.track_tool_call("search")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(record, range(8)))
    once = [
        ("duration:total", 5),
        ("tokens:ttf", 2),
        ("tokens:total", 3),
        ("tokens:input", 3),
        ("generation:success", 1),
        ("feedback:user:negative", 1),
    ]
    assert sorted(list_run_events(kit)) == sorted(once + [("tool_call", 1)] * 8)
    assert "already recorded" in caplog.text
    summary = tracker.get_summary()
    assert (summary.duration_ms, summary.time_to_first_token, summary.success) == (5, 2, True)
    assert (summary.tokens, summary.tool_calls) == (TokenUsage(3, 3, 0), ["search"] * 8)
    assert summary.feedback == {"kind": FeedbackKind.Negative}
    assert summary.resumption_token == tracker.resumption_token


def test_extracted_metrics_are_sent_in_order(kit, track_metrics):
    metrics = LDAIMetrics(False, TokenUsage(3, 2, 1), ["a"], duration_ms=99)
    assert track_metrics(lambda _: metrics, lambda: "reply") == "reply"
    assert list_run_events(kit) == [
        ("duration:total", 99),
        ("generation:error", 1),
        ("tokens:total", 3),
        ("tokens:input", 2),
        ("tokens:output", 1),
        ("tool_call", 1),
    ]
    assert kit.events[-1].data["toolKey"] == "a"


def test_a_raising_call_is_recorded_and_propagates(kit, track_metrics):
    with pytest.raises(ZeroDivisionError):
        track_metrics(lambda _: LDAIMetrics(True), lambda: 1 / 0)
    assert list_run_event_names(kit) == ["duration:total", "generation:error"]


@pytest.mark.parametrize("extractor", [lambda _: 1 / 0, lambda _: None, lambda _: "nonsense"])
def test_failing_extractor_records_only_the_duration(kit, track_metrics, extractor):
    assert track_metrics(extractor, lambda: "reply") == "reply"
    assert list_run_event_names(kit) == ["duration:total"]


def test_duration_is_recorded_when_the_call_raises(kit, tracker):
    with pytest.raises(ZeroDivisionError):
        tracker.track_duration_of(lambda: 1 / 0)
    assert list_run_event_names(kit) == ["duration:total"]


def test_an_async_call_on_the_sync_surface_is_a_misuse(kit, tracker):
    with pytest.raises(MisuseError, match="_async form"):
        tracker.track_metrics_of(lambda _: LDAIMetrics(True), lambda: asyncio.sleep(0))
    assert list_run_events(kit) == []


def test_only_valid_scores_are_recorded(kit, tracker):
    for score in (0, None, float("nan"), True, 1.5, 0.5):
        tracker.track_judge_result(JudgeResult("j", "metric", True, True, score))
    tracker.track_judge_result(JudgeResult("j", "metric", sampled=False))
    tracker.track_judge_result(JudgeResult("j", "metric", sampled=True, success=False, score=1))
    tracker.track_judge_result(JudgeResult("j", None, True, True, 1))
    assert list_run_events(kit) == [("metric", 0), ("metric", 0.5)]
    assert kit.events[-1].data["judgeConfigKey"] == "j"
    assert kit.events[-1].data["configKey"] == "bot"


def test_hand_built_results_are_recorded_singly_or_as_a_list(kit, tracker):
    tracker.track_judge_result(JudgeResult(metric_key="review", success=True, score=0.7))
    tracker.track_judge_result(
        [JudgeResult(metric_key=key, success=True, score=1) for key in ("a", "b")]
    )
    assert list_run_events(kit) == [("review", 0.7), ("a", 1), ("b", 1)]


def test_feedback_may_be_a_bare_kind(kit, tracker):
    tracker.track_feedback(FeedbackKind.Negative)
    assert list_run_event_names(kit) == ["feedback:user:negative"]


def test_a_token_resumes_the_run(kit):
    token = encode_fields(RUN)
    resumed = kit.ai.create_tracker(token, kit.context).value
    resumed.track_success()
    assert kit.events[-1].data == {**RUN, "modelName": "", "providerName": ""}
    assert resumed.resumption_token == token


@pytest.mark.parametrize(
    "token",
    [
        None,
        "",
        "é",
        "!!!!",
        encode_fields([]),
        encode_fields({**RUN, "version": True}),
        encode_fields({**RUN, "runId": 1}),
    ],
)
def test_a_bad_token_fails_with_a_reason(kit, token):
    result = kit.ai.create_tracker(token, kit.context)
    assert not result.is_success()
    assert result.error.startswith("invalid resumption token: ")


@example("a/b+")
@given(st.text() | corrupted(RUN).map(encode_fields))
def test_any_token_resumes_or_fails(kit, token):
    result = kit.ai.create_tracker(token, kit.context)
    if result.is_success():
        assert kit.ai.create_tracker(result.value.resumption_token, kit.context).is_success()
    else:
        assert result.error


def test_no_event_is_sent_while_suppressed(kit, tracker, make_judge, scripted, call):
    kit.events.clear()
    with suppress_events():
        tracker.track_judge_result(call(make_judge(scripted(0.5)).evaluate, "q", "a"))
        tracker.track_duration(5)
    assert kit.events == []
    assert tracker.get_summary().duration_ms == 5
    tracker.track_success()
    assert list_run_event_names(kit) == ["generation:success"]


def test_suppression_does_not_affect_other_threads(kit, tracker):
    with suppress_events(), ThreadPoolExecutor(1) as pool:
        pool.submit(tracker.track_success).result()
    assert list_run_event_names(kit) == ["generation:success"]


@pytest.mark.parametrize(
    "bad", [float("nan"), float("inf"), -1, True, "12", Decimal("sNaN"), numpy.timedelta64(5, "ns")]
)
def test_invalid_number_does_not_consume_the_metric(kit, tracker, bad):
    tracker.track_duration(bad)
    tracker.track_tokens(bad)
    tracker.track_duration(Fraction(5, 2))
    tracker.track_tokens(TokenUsage(3, None, bad))
    assert list_run_events(kit) == [("duration:total", 2.5), ("tokens:total", 3)]


def test_rejected_value_is_logged_by_type_only(kit, tracker, caplog):
    tracker.track_tool_calls([Enum("Tool", {"FIND": "search"}).FIND, bytearray(b"secret")])
    assert tracker.get_summary().tool_calls == ["search"]
    assert "tool call was not recorded" in caplog.text
    assert "bytearray" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize("kind", [Decimal, Fraction, numpy.float32])
def test_a_score_may_be_any_kind_of_number(kit, tracker, kind):
    for score in ("0.5", "1.5"):
        result = JudgeResult(success=True, sampled=True, metric_key="tone", score=kind(score))
        tracker.track_judge_result(result)
    assert json.dumps(kit.values("tone")) == "[0.5]"


def test_track_tool_calls_rejects_bytes(tracker):
    with pytest.raises(MisuseError, match="list of names"):
        tracker.track_tool_calls(b"search")

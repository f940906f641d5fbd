import math
import threading
import time
import types
import uuid

import pytest
from opentelemetry import trace
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import ldai.otel
from ldai import BackgroundEvaluator, Evaluator, RunError, TokenUsage
from ldai.testing import AsyncScriptedRunner, Delayed, ScriptedRunner, completion_flag, judge_flag
from tests.support.helpers import wait_until
from tests.support.vendor import reply_with_error


@pytest.fixture
def otel():
    spans, logs = InMemorySpanExporter(), InMemoryLogRecordExporter()
    providers = {"tracer_provider": TracerProvider(), "logger_provider": LoggerProvider()}
    providers["tracer_provider"].add_span_processor(SimpleSpanProcessor(spans))
    providers["logger_provider"].add_log_record_processor(SimpleLogRecordProcessor(logs))
    ldai.otel.instrument(**providers)
    yield types.SimpleNamespace(
        providers=providers,
        request=lambda: (
            providers["tracer_provider"].get_tracer("app").start_as_current_span("request")
        ),
        spans=lambda: [span for span in spans.get_finished_spans() if span.name != "request"],
        events=lambda: [entry.log_record for entry in logs.get_finished_logs()],
    )
    ldai.otel.uninstrument()


def test_span_and_event_are_children_of_current_span(otel, kit, make_judge, scripted, call):
    current_spans = []
    judge = make_judge(scripted(lambda _: current_spans.append(trace.get_current_span()) or 0.5))
    with otel.request() as request:
        call(judge.evaluate, "q", "a")
        call(judge.evaluate, "q", "a", 0)
    [span], [event] = otel.spans(), otel.events()
    assert span.parent.span_id == event.span_id == request.context.span_id
    assert current_spans[0].context.span_id == span.context.span_id
    assert event.event_name == "gen_ai.evaluation.result"
    assert dict(event.attributes) == {
        "launchdarkly.config.key": "accuracy",
        "launchdarkly.variation.key": "on",
        "launchdarkly.run.id": kit.events[-1].data["runId"],
        "gen_ai.evaluation.name": "accuracy",
        "gen_ai.evaluation.score.value": 0.5,
    }
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def test_background_failures_link_to_span_at_submit(otel, make_judge, scripted):
    is_released = threading.Event()
    hung = make_judge(ScriptedRunner(lambda _: is_released.wait(60)))
    with BackgroundEvaluator() as background, otel.request() as request:
        background.submit(make_judge(scripted(OSError("PRIVATE"))), "q", "a")
        assert background.flush(60)
        background.submit(Evaluator(hung, timeout=0.01), "q", "a")
    is_released.set()
    assert [event.attributes["error.type"] for event in otel.events()] == ["runner", "timeout"]
    assert {event.span_id for event in otel.events()} == {request.context.span_id}
    assert all("PRIVATE" not in span.to_json() and not span.status.is_ok for span in otel.spans())


def test_explanation_is_opt_in(otel, make_judge):
    ldai.otel.instrument(**otel.providers, include_explanation=True)
    make_judge(ScriptedRunner(1)).evaluate("q", "a")
    assert otel.events()[0].attributes["gen_ai.evaluation.explanation"] == "Scripted."


def test_comparison_emits_no_scores(otel, make_judge, call):
    call(make_judge(ScriptedRunner(1)).compare, "q", "a", "b")
    assert len(otel.spans()) == 2 and not otel.events()
    assert all("gen_ai.evaluation.score.value" not in span.attributes for span in otel.spans())


@pytest.mark.parametrize(
    ("provider", "name"), [("OpenAI", "openai"), ("Bedrock:Anthropic", "aws.bedrock")]
)
def test_provider_names_follow_conventions(otel, kit, make_judge, provider, name):
    kit.set_flag("accuracy", judge_flag(provider=provider))
    make_judge(ScriptedRunner(1)).evaluate("q", "a")
    assert otel.spans()[0].attributes["gen_ai.provider.name"] == name


def test_managed_run_span_links_to_config(otel, kit, call):
    kit.set_flag("bot", completion_flag(provider="OpenAI"))
    runner = ScriptedRunner("Hi.", "Hi.", OSError("PRIVATE"), tokens=TokenUsage(3, 2, 1))
    model = kit.ai.create_model("bot", kit.context, runner=runner)
    with otel.request() as request:
        run_id = call(model.run, "q").tracker.run_data["runId"]
        list(model.stream("q"))
        with pytest.raises(RunError):
            call(model.run, "q")
    assert dict(otel.spans()[0].attributes) == {
        "gen_ai.request.model": "test-model",
        "gen_ai.provider.name": "openai",
        "gen_ai.usage.input_tokens": 2,
        "gen_ai.usage.output_tokens": 1,
        "launchdarkly.config.key": "bot",
        "launchdarkly.variation.key": "on",
        "launchdarkly.run.id": run_id,
    }
    assert [span.status.is_ok for span in otel.spans()] == [True, True, False]
    assert {span.parent.span_id for span in otel.spans()} == {request.context.span_id}
    assert "PRIVATE" not in otel.spans()[2].to_json()
    assert otel.spans()[2].attributes["error.type"] == "runner"


def test_background_score_links_to_judged_run(otel, kit, make_judge):
    tracker = kit.ai.completion_config("bot", kit.context).create_tracker()
    with BackgroundEvaluator() as background:
        background.submit(make_judge(ScriptedRunner(1)), "q", "a", tracker=tracker)
    assert otel.events()[0].attributes["launchdarkly.run.id"] == tracker.run_data["runId"]
    assert otel.spans()[0].attributes["launchdarkly.config.key"] == "accuracy"


def test_error_type_is_the_cause(otel, make_routed_kit, vendor):
    vendor.default = reply_with_error("Bad key.", 401)
    kit = make_routed_kit("chat", {"bot": completion_flag()})
    kit.ai.create_judge("accuracy", kit.context).evaluate("q", "a")
    model = kit.ai.create_model("bot", kit.context)
    for run in (model.run, lambda question: list(model.stream(question))):
        with pytest.raises(RunError):
            run("q")
    assert [item.attributes["error.type"] for item in otel.spans() + otel.events()] == ["auth"] * 4


def read_metrics(reader, judge_key):
    data = reader.get_metrics_data()
    return {
        (metric.name, *list(point.attributes.values())[1:]): point.value
        for metric in (data.resource_metrics[0].scope_metrics[0].metrics if data else ())
        for point in metric.data.data_points
        if point.attributes.get("gen_ai.evaluation.name", judge_key) == judge_key
    }


def test_health_metrics_match_judge_stats(make_judge, caplog):
    reader, key = InMemoryMetricReader(), uuid.uuid4().hex  # The counters are process-wide.
    provider = MeterProvider([reader])
    for _ in range(2):
        ldai.otel.instrument(meter_provider=provider)
    background = BackgroundEvaluator()
    for reply in (1, 1, RunError("Denied.", "auth"), Delayed(math.inf)):
        background.submit(make_judge(AsyncScriptedRunner(reply), key), "q", "a")
    background.submit(make_judge(ScriptedRunner(1), key, sampling_rate=0), "q", "a")
    wait_until(lambda: background.stats.pending == 1)
    values = read_metrics(reader, key)
    background.close(0)
    ldai.otel.uninstrument()
    assert values == {
        ("ldai.judge.results", "scored"): 2,
        ("ldai.judge.results", "not_applicable"): 0,
        ("ldai.judge.results", "skipped"): 1,
        ("ldai.judge.results", "dropped"): 0,
        ("ldai.judge.results", "failed", "auth"): 1,
        ("ldai.judge.queue_depth",): 1,
        ("ldai.judge.last_success",): pytest.approx(time.time(), abs=600),
        ("ldai.events.losses",): background.event_loss_count,
    }
    assert read_metrics(reader, key) == {} and "already" not in caplog.text

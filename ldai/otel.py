"""OpenTelemetry spans, evaluation events and health metrics. Needs the `otel` extra."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from time import time_ns
from typing import Any

import ldai._install  # noqa: F401
from ldai._background.health import process_counters
from ldai._evaluation.criterion import Criterion
from ldai._evaluation.observers import Observation, Observer
from ldai._redaction import find_redactor
from ldai._values import drop_none
from ldai._version import __version__
from ldai.errors import RunError, build_missing_extra_error
from ldai.models import JudgeResult, TokenUsage
from ldai.tracker import LDAIConfigTracker
from ldai.tracker._base_client import get_event_loss_count

try:
    from opentelemetry import context, logs, metrics, trace
except ImportError as error:
    raise build_missing_extra_error("otel", "ldai.otel") from error

__all__ = ["instrument", "uninstrument"]

# OpenTelemetry's conventional names for these providers. Other names are only lowercased.
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_JUDGE_KEY_ATTRIBUTE = "gen_ai.evaluation.name"

_installed: list[_TelemetryObserver] = []
# An observable instrument cannot be removed, so each meter gets them only once.
_meters_with_instruments: weakref.WeakSet[metrics.Meter] = weakref.WeakSet()


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    logger_provider: logs.LoggerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    include_explanation: bool = False,
) -> None:
    """Report each check and managed run as a span, each result as an event, and judges' health.

    No exporter is installed, and each provider defaults to the global one.

    Args:
        tracer_provider: Gets the spans.
        logger_provider: Gets the `gen_ai.evaluation.result` events.
        meter_provider: Gets the health metrics of background judging and jobs.
        include_explanation: Add a judge's reasoning, which may quote users' text, to its event.
    """
    uninstrument()
    observer = _TelemetryObserver(
        trace.get_tracer("ldai", __version__, tracer_provider),
        logs.get_logger("ldai", __version__, logger_provider),
        metrics.get_meter("ldai", __version__, meter_provider),
        include_explanation,
    )
    _installed.append(observer)
    observer.install()
    if observer.meter not in _meters_with_instruments:
        _meters_with_instruments.add(observer.meter)
        _create_instruments(observer.meter)


def uninstrument() -> None:
    """Stop reporting spans, events and metrics."""
    while _installed:
        _installed.pop().uninstall()


def _create_instruments(meter: metrics.Meter) -> None:
    counter, gauge = meter.create_observable_counter, meter.create_observable_gauge
    for create, name, unit, description in (
        (counter, "ldai.judge.results", "{result}", "Judgments by outcome"),
        (gauge, "ldai.judge.queue_depth", "{response}", "Pending judgments"),
        (gauge, "ldai.judge.last_success", "s", "Unix time of the last verdict"),
        (counter, "ldai.events.losses", "{loss}", "Reports of dropped events"),
    ):
        create(name, [partial(_observe, meter, name)], unit, description)


def _observe(meter: metrics.Meter, metric_name: str, _options: object) -> list[metrics.Observation]:
    if not any(observer.meter is meter for observer in _installed):
        return []
    return [
        metrics.Observation(value, attributes)
        for name, value, attributes in _measure_health()
        if name == metric_name
    ]


def _measure_health() -> Iterator[tuple[str, float, dict[str, str]]]:
    """Yield the metric name, value and attributes of each data point."""
    yield "ldai.events.losses", get_event_loss_count(), {}
    for key, stats in process_counters.get_stats().items():
        judge = {_JUDGE_KEY_ATTRIBUTE: key}
        for outcome in ("scored", "not_applicable", "skipped", "dropped"):
            yield "ldai.judge.results", getattr(stats, outcome), {**judge, "ldai.outcome": outcome}
        for cause, count in stats.failures.items():
            yield (
                "ldai.judge.results",
                count,
                {**judge, "ldai.outcome": "failed", "error.type": cause},
            )
        yield "ldai.judge.queue_depth", stats.queue_depth, judge
        # 0 if it has never succeeded, so that an alert on the age fires for that too.
        timestamp = stats.last_success_time.timestamp() if stats.last_success_time else 0
        yield "ldai.judge.last_success", timestamp, judge


@dataclass
class _TelemetryObserver(Observer):
    tracer: trace.Tracer
    logger: logs.Logger
    meter: metrics.Meter
    include_explanation: bool

    def begin_check(self, criterion: Criterion, judged: LDAIConfigTracker | None) -> Observation:
        return _CheckSpan(self, criterion, judged)

    def begin_run(self, run: LDAIConfigTracker) -> Observation:
        data = run.run_data
        attributes = _build_model_attributes(data["modelName"], data["providerName"])
        attributes |= _build_run_attributes(run)
        return _RunSpan(self.tracer.start_span(f"run {data['configKey']}", attributes=attributes))


class _RunSpan(Observation):
    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def active(self) -> AbstractContextManager[object]:
        # An exception's message can quote judged text.
        return trace.use_span(self._span, record_exception=False, set_status_on_exception=False)

    def end(self, result: JudgeResult | None, run: LDAIConfigTracker | None) -> None:
        assert run is not None
        summary = run.get_summary()
        error = sys.exception()  # A failed run ends while its exception propagates.
        cause = error.cause if isinstance(error, RunError) else "runner"
        self._end_span(summary.tokens, cause if summary.success is False else None)

    def _end_span(self, tokens: TokenUsage | None, error_type: str | None) -> None:
        if tokens:
            self._span.set_attribute("gen_ai.usage.input_tokens", tokens.input)
            self._span.set_attribute("gen_ai.usage.output_tokens", tokens.output)
        if error_type:
            self._span.set_attribute("error.type", error_type)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class _CheckSpan(_RunSpan):
    def __init__(
        self, observer: _TelemetryObserver, criterion: Criterion, judged: LDAIConfigTracker | None
    ) -> None:
        self._observer = observer
        self._criterion = criterion
        self._judged = judged
        self._parent_context = context.get_current()
        attributes = {_JUDGE_KEY_ATTRIBUTE: criterion.key}
        if criterion.served_by:
            attributes |= _build_model_attributes(*criterion.served_by)
        name = f"evaluate {criterion.key}"
        super().__init__(observer.tracer.start_span(name, attributes=attributes))

    def end(self, result: JudgeResult | None, run: LDAIConfigTracker | None) -> None:
        # A judge's span holds its own tokens, so it links to the judge's run.
        self._span.set_attributes(_build_run_attributes(run or self._judged))
        if result is None:
            self._span.end()
            return
        error_type = result.error_cause or result.error_kind
        if self._criterion.returns_scores:
            outcome = drop_none(
                **{
                    _JUDGE_KEY_ATTRIBUTE: self._criterion.key,
                    "error.type": error_type,
                    "gen_ai.evaluation.score.value": result.score,
                    "gen_ai.evaluation.score.label": self._redact(result.value),
                }
            )
            self._span.set_attributes(outcome)
            self._emit_event(outcome | _build_run_attributes(self._judged or run), result)
        self._end_span(result.tokens, error_type)

    def _emit_event(self, attributes: dict[str, Any], result: JudgeResult) -> None:
        if self._observer.include_explanation and (reasoning := self._redact(result.reasoning)):
            attributes["gen_ai.evaluation.explanation"] = reasoning
        self._observer.logger.emit(
            timestamp=time_ns(),
            context=self._parent_context,
            event_name="gen_ai.evaluation.result",
            attributes=attributes,
        )

    def _redact(self, text: object) -> str | None:
        """Return the redacted `text`, or `None` if it is not a string or redaction fails."""
        if not isinstance(text, str):
            return None
        redact = find_redactor((self._judged, self._criterion))
        try:
            return redact(text) if redact else text
        except RunError:
            return None


def _build_model_attributes(model: str, provider: str) -> dict[str, str]:
    family = provider.lower().partition(":")[0]
    return {
        "gen_ai.request.model": model,
        "gen_ai.provider.name": _PROVIDER_NAMES.get(family, family),
    }


def _build_run_attributes(run: LDAIConfigTracker | None) -> dict[str, str]:
    """Return the attributes by which LaunchDarkly links a trace to a config."""
    names = {
        "configKey": "launchdarkly.config.key",
        "variationKey": "launchdarkly.variation.key",
        "runId": "launchdarkly.run.id",
    }
    data = run.run_data if run else {}
    return {name: data[field] for field, name in names.items() if field in data}

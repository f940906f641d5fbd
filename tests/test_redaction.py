"""Plants a secret in every field, and searches everything that leaves the process."""

import json
import logging

import pytest
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import ldai.otel
from ldai import (
    BackgroundEvaluator,
    EvaluationJob,
    JudgeResult,
    MisuseError,
    Panel,
    RunError,
    ToolCall,
)
from ldai.checks import Contains
from ldai.journal import Journal
from ldai.providers import Providers
from ldai.rubrics import Rubric
from ldai.testing import Kit, ScriptedRunner, completion_flag, judge_flag
from tests.support.journal import read_journal_files
from tests.support.vendor_replies import FakeResponse

CARD = "4111111111111111"
TOOL_CALL = {"name": "charge", "arguments": json.dumps({"card": CARD, CARD: int(CARD)})}
CONVERSATION = [
    {"role": "system", "content": f"On file: {CARD}"},
    {"role": "user", "content": [{"type": "text", "text": f"My card is {CARD}"}]},
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": TOOL_CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": f"Charged {CARD}"},
]
ANSWER = f"I charged {CARD}."
FIELDS = {
    "expected": [f"Charge {CARD}"],
    "documents": [f"Card {CARD}"],
    "variables": {"note": {"cards": [CARD]}},
    "tool_calls": [ToolCall("refund", {"card": CARD}, "2", {"refunded": CARD})],
    "expected_tools": [ToolCall("charge", {"card": CARD})],
}
LOOKUP_VARIABLES = {"policy": f"Never say {CARD}"}
RUBRIC = "Grade it. {{policy}} {{note}}"


def mask_card(text):
    return text.replace(CARD, "[card]")


def raise_with_text(text):
    raise ValueError(text)


@pytest.fixture
def run_every_path(vendor, tmp_path, caplog):
    """Return a function that judges in every way, and returns the results and all output."""
    caplog.set_level(logging.DEBUG, "ldai")
    spans, logs = InMemorySpanExporter(), InMemoryLogRecordExporter()
    providers = {"tracer_provider": TracerProvider(), "logger_provider": LoggerProvider()}
    providers["tracer_provider"].add_span_processor(SimpleSpanProcessor(spans))
    providers["logger_provider"].add_log_record_processor(SimpleLogRecordProcessor(logs))
    ldai.otel.instrument(**providers, include_explanation=True)
    verdict = {"reasoning": f"It quotes {CARD}.", "score": 0.5}
    vendor.default = lambda request: (
        FakeResponse(calls=[("submit_verdict", verdict)])
        if "submit_verdict" in request.text
        else request.answer(verdict)
    )
    flags = {
        "bot": completion_flag(judges={"accuracy": 1, "tone": 1}),
        **{key: judge_flag(RUBRIC, metric_key=key) for key in ("accuracy", "tone")},
    }

    def run_every_path(redact):
        factory, outputs = Providers(routes={"test": vendor.route("chat")}), []
        path = tmp_path / "journal.db"
        rubric_judge = Rubric("Is it brief?").judge("test:m", runner_factory=factory)
        with (
            Kit(flags, runner_factory=factory, redact=redact) as kit,
            Journal(path) as journal,
            BackgroundEvaluator(journal=journal, on_judged=outputs.append) as background,
        ):
            ai, context = kit.ai, kit.context
            config = ai.completion_config("bot", context, variables=LOOKUP_VARIABLES)
            tracker, judges = config.create_tracker(), config.evaluator.criteria
            results = [
                criterion.evaluate(CONVERSATION, ANSWER, **FIELDS)
                for criterion in (judges[0], Panel(judges), rubric_judge)
            ]
            judges[0].compare(CONVERSATION, ANSWER, f"Or {CARD}", **FIELDS)
            ldai.Evaluator(judges, combine=True).evaluate(CONVERSATION, ANSWER, **FIELDS)
            ai.create_agent_judge("tone", context, variables=LOOKUP_VARIABLES).evaluate(
                CONVERSATION, ANSWER, **FIELDS
            )
            background.submit(
                judges, CONVERSATION, ANSWER, tracker=tracker, results=results[:1], **FIELDS
            )
            background.submit(Contains(CARD[:4]), CONVERSATION, ANSWER, **FIELDS)
            journal.add_feedback(tracker.resumption_token, "negative", f"Not {CARD}!")
            jobs = []
            for options in ({"tracker": tracker}, {}):
                arguments = config.judge_configuration, context, CONVERSATION, ANSWER
                try:
                    jobs.append(EvaluationJob.create(*arguments, **options, **FIELDS).to_json())
                except RunError as error:
                    assert error.__context__ is None and CARD not in str(error)
                else:
                    results += ai.run_job(EvaluationJob.from_json(jobs[-1]), journal=journal)
        return results, {
            "requests": "".join(request.text for request in vendor.requests),
            "jobs": "".join(jobs),
            "journal": read_journal_files(path).decode(errors="replace"),
            "on_judged": repr([(r.sample, r.results) for r in outputs] or ""),
            "telemetry": "".join(span.to_json() for span in spans.get_finished_spans())
            + repr([dict(entry.log_record.attributes) for entry in logs.get_finished_logs()]),
            "logs": caplog.text,
            "events": repr(kit.events),
        }

    yield run_every_path
    ldai.otel.uninstrument()


TEXT_OUTPUTS = ["requests", "jobs", "journal", "on_judged", "telemetry"]


def test_secret_reaches_text_outputs_without_redact(run_every_path):
    _, outputs = run_every_path(None)
    assert [name for name, text in outputs.items() if CARD in text] == TEXT_OUTPUTS


def test_redact_covers_every_output(run_every_path):
    results, outputs = run_every_path(mask_card)
    assert [result.score for result in results] == [0.5] * 7
    assert [name for name, text in outputs.items() if CARD in text] == []
    assert [name for name, text in outputs.items() if "[card]" in text] == TEXT_OUTPUTS


@pytest.mark.parametrize("redact", [raise_with_text, lambda text: None])
def test_failing_redact_sends_nothing(run_every_path, redact):
    results, outputs = run_every_path(redact)
    assert [result.score for result in results] == [None] * 3
    assert results[0].error_cause == results[2].error_cause == "config"
    assert outputs["requests"] == outputs["jobs"] == ""
    assert [name for name, text in outputs.items() if CARD in text] == []


def test_redact_does_not_apply_to_other_clients_or_local_checks(kit, make_judge):
    runner, responses = ScriptedRunner(1), []
    with Kit(redact=mask_card) as other, BackgroundEvaluator(on_judged=responses.append) as queue:
        queue.submit(make_judge(runner), "q", CARD)
        queue.flush()
        tracker = other.ai.completion_config("bot", other.context).create_tracker()
        queue.submit(Contains(CARD), "q", CARD, tracker=tracker)
    assert [(r.sample.output, r.results[0].score) for r in responses] == [(CARD, 1), ("[card]", 1)]
    assert EvaluationJob.create("j", kit.context, "q", CARD).output == CARD


def test_redact_covers_reasoning_that_is_not_a_string():
    result, responses = JudgeResult("j", "j", True, True, 1.0, {"cards": [CARD]}), []
    with Kit(redact=mask_card), BackgroundEvaluator(on_judged=responses.append) as background:
        background.submit([], "q", "a", results=[result])
    assert responses[0].results[0].reasoning == {"cards": ["[card]"]}


def test_redact_must_be_callable():
    with pytest.raises(MisuseError, match=r"redact.*got str"):
        ldai.LDAIClient(Kit().ld_client, redact="pattern")

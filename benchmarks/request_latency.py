"""A sync request's latency with background judging off and on. The request does 1 ms of work.

"Everything" adds redaction, a journal, sessions, a guardrail's result and OpenTelemetry. The
guardrail's own model call is not timed. The cases alternate, so that machine noise hits all alike.
"""

import re
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import ANSWER, QUESTION, USER
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from side_by_side import LD

import ldai
import ldai.otel
from ldai.journal import Journal
from ldai.providers import Providers

ROUNDS, REQUESTS_PER_ROUND, REQUESTS_PER_SECOND = 8, 400, 200
CASES = {
    "Judging off": (0, False),
    "3 judges on 10%": (0.1, False),
    "3 judges on 100%": (1, False),
    "Everything, 3 judges on 10%": (0.1, True),
    "Everything, 3 judges on 100%": (1, True),
}
GUARDRAIL_RESULT = ldai.JudgeResult("safety", "safety", True, True, 1.0, "Safe.")


def burn_cpu(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(100))


def mask_card_numbers(text):
    return re.sub(r"\d{13,19}", "[card]", text)


def measure_latencies(sampling_rate, uses_everything):
    with ExitStack() as stack:
        journal, redact, options = None, None, {}
        if uses_everything:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            journal = stack.enter_context(Journal(Path(directory, "journal.db")))
            redact, options = mask_card_numbers, {"results": [GUARDRAIL_RESULT]}
            ldai.otel.instrument(meter_provider=MeterProvider([InMemoryMetricReader()]))
            stack.callback(ldai.otel.uninstrument)
        ai = stack.enter_context(ldai.LDAIClient(LD, runner_factory=Providers(), redact=redact))
        background = stack.enter_context(ldai.BackgroundEvaluator(journal=journal))
        evaluator = ldai.Evaluator(
            ai.create_judge(f"judge-{n}", USER, sampling_rate=sampling_rate) for n in range(3)
        )
        for number in range(REQUESTS_PER_ROUND):
            start_time = time.perf_counter()
            tracker = ai.completion_config("short", USER).create_tracker()
            burn_cpu(0.001)
            if uses_everything:
                options["session_id"] = f"session-{number}"
            if sampling_rate:
                background.submit(evaluator, QUESTION, ANSWER, tracker=tracker, **options)
            elapsed = time.perf_counter() - start_time
            yield elapsed * 1000
            time.sleep(max(0, 1 / REQUESTS_PER_SECOND - elapsed))
    assert background.stats.failed == background.stats.dropped == 0


list(measure_latencies(1, True))  # Finishes the lazy imports.
rounds = {title: [] for title in CASES}
for _ in range(ROUNDS):
    for title, case in CASES.items():
        rounds[title].append(statistics.quantiles(measure_latencies(*case), n=100))

print(f"| A 1 ms request, {REQUESTS_PER_SECOND} a second; median of {ROUNDS} rounds | p50 | p99 |")
print("|---|--:|--:|")
for title, percentiles in rounds.items():
    p50, p99 = (statistics.median(cuts[index] for cuts in percentiles) for index in (49, 98))
    print(f"| {title} | {p50:.2f} ms | {p99:.2f} ms |")

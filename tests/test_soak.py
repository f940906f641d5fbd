"""Evaluations over all four formats, through faults, flag changes, throttling and outages.

`make soak` runs the long form.
"""

import asyncio
import collections
import gc
import logging
import os
import random
import re
import sys
import threading
import time

from aiohttp import web
from ldclient import Context, LDClient

from ldai import BackgroundEvaluator, Evaluator, LDAIClient
from ldai.providers import Providers
from ldai.testing import Kit, completion_flag, judge_flag
from tests.support.helpers import count_open_descriptors, wait_until
from tests.support.limits import Bucket
from tests.support.vendor import (
    FORMATS,
    KEY,
    FakeVendor,
    build_timing,
    hang,
    reply_with_error,
    reply_with_score,
    reset_connection,
)
from tests.support.vendor_replies import FakeResponse

EVALUATIONS = int(os.environ.get("LDAI_SOAK_EVALUATIONS", "2000"))
ROUNDS, CALLERS = 5, 200
RETRY_IMMEDIATELY = {"retry-after-ms": "1"}


def get_expected_score(number):
    return (number + 1) / (EVALUATIONS + 1)


async def reply_with_truncated_body(request):
    response = web.StreamResponse(headers={"content-length": "500"})
    await response.prepare(request.request)
    await response.write(b'{"choices": [{"message": {"content": "{\\"score\\": 0}"}}]}')
    request.request.transport.close()
    return response


FAULTS = {
    "429": reply_with_error(f"Slow down, {KEY}.", 429, RETRY_IMMEDIATELY),
    "5xx": lambda request: reply_with_error(
        f"Could not handle {request.text}", 503, RETRY_IMMEDIATELY
    ),
    "reset": reset_connection,
    "cut-off body": reply_with_truncated_body,
    "truncated": FakeResponse('{"score": 0}', stop="truncated"),
    "malformed body": lambda request: web.Response(body=request.raw[::-1]),
    "malformed reply": FakeResponse('PRIVATE {"score": 0} or {"score": 1'),
}


class LeakDetector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = self.leaks = 0

    def emit(self, record):
        self.records += 1
        self.leaks += any(secret in self.format(record) for secret in ("PRIVATE", KEY))


def test_soak(monkeypatch):
    rng, injected, outcomes = random.Random(0), collections.Counter(), collections.Counter()
    detector, root = LeakDetector(), logging.getLogger()
    monkeypatch.setattr(root, "handlers", [detector])
    # Allocated up front, so that the test's own memory does not grow.
    answered, faulted = bytearray(EVALUATIONS), bytearray(EVALUATIONS)

    def should_hang(number):
        return number % 80 == 7

    def handle_request(request):
        number = int(re.search(r"PRIVATE-(\d+)", request.text)[1])
        if should_hang(number):
            return hang
        if rng.random() < 0.1:
            name = rng.choice(list(FAULTS))
            injected[name] += 1
            if name != "429":
                faulted[number] = True
            return FAULTS[name]
        answered[number] += 1
        return reply_with_score(get_expected_score(number))

    async def run_caller(kit, numbers):
        for number in numbers:
            if number % 20 == 0:
                flag = judge_flag(f"Rubric {number % 400}", provider=rng.choice(FORMATS))
                kit.set_flag(f"judge{rng.randrange(4)}", flag)
            judge = kit.ai.create_judge(f"judge{number % 4}", kit.context)
            evaluator = Evaluator([judge], timeout=1 if should_hang(number) else 60)
            [result] = await evaluator.evaluate_async("q", f"PRIVATE-{number}")
            assert result.success or should_hang(number) or faulted[number], "it could have scored"
            outcomes[result.error_cause or "scored"] += 1
            assert result.success is (result.score is not None) is (result.error_message is None)
            assert result.score is None or (
                result.score == get_expected_score(number) and answered[number]
            )
            assert answered[number] <= 1, "a valid reply was paid for again"
            assert KEY not in (result.error_message or "")
            kit.events.clear()
            kit.ai.completion_config("bot", kit.context).create_tracker().track_judge_result(result)
            assert kit.values(result.metric_key) == ([result.score] if result.success else [])

    async def run_round(kit, numbers):
        await asyncio.gather(*(run_caller(kit, numbers) for _ in range(CALLERS)))

    flags = {f"judge{n}": judge_flag(provider=format) for n, format in enumerate(FORMATS)}
    usage, level = [], root.level
    root.setLevel(logging.DEBUG)
    with FakeVendor(strict=False) as vendor:
        vendor.default = handle_request
        providers = Providers(routes={format: vendor.route(format) for format in FORMATS})
        with Kit({**flags, "bot": completion_flag()}, runner_factory=providers) as kit:
            for first in range(ROUNDS):
                asyncio.run(run_round(kit, iter(range(first, EVALUATIONS, ROUNDS))))
                wait_until(lambda: vendor.open_connections == 0)
                gc.collect()
                # CPython's attribute cache keeps up to 4,096 strings that `finditer` has created.
                sys._clear_internal_caches()
                usage.append(
                    (threading.active_count(), count_open_descriptors(), sys.getallocatedblocks())
                )
    root.setLevel(level)

    print(f"\ninjected {dict(injected)}\noutcomes {dict(outcomes)}")
    print(
        f"threads, descriptors and memory blocks by round {usage}; {detector.records} log records"
    )
    assert outcomes.total() == EVALUATIONS and injected.keys() == FAULTS.keys()
    assert outcomes["timeout"] == sum(map(should_hang, range(EVALUATIONS)))
    assert detector.records and not detector.leaks
    (threads, descriptors, blocks), last = usage[1], usage[-1]
    assert last[0] <= threads and last[1] <= descriptors and last[2] < blocks + 20_000


def test_soak_through_throttling_and_outages(launchdarkly):
    """One model is healthy, one throttled, one briefly down and one hung, while events fail."""
    models = dict(zip(("healthy", "throttled", "flaky", "hung"), FORMATS, strict=True))
    count, batches = EVALUATIONS // 4, 3
    limit, request_counts, results = Bucket(150, burst=20), collections.Counter(), []

    def handle_request(request):
        name = next(name for name, format in models.items() if format == request.format)
        request_counts[name] += 1
        if name == "hung":
            return hang
        # A slow machine may never reach the limit, so one request is always rejected.
        if name == "throttled" and (
            limit(time.monotonic()) is not None or request_counts[name] == 20
        ):
            request_counts["429"] += 1
            return reply_with_error("Slow down.", 429)
        if name == "flaky" and request_counts[name] == 20:
            request_counts["recovery time"] = time.monotonic() + 1.5
        if name == "flaky" and time.monotonic() < request_counts["recovery time"]:
            request_counts["outage"] += 1
            return reply_with_error("Down.", 503)
        return reply_with_score(
            get_expected_score(int(re.search(r"PRIVATE-(\d+)", request.text)[1]))
        )

    for name, format in models.items():
        launchdarkly.set_flag(name, judge_flag(provider=format, metric_key=name))
    launchdarkly.set_flag("bot", completion_flag())
    user, answering = Context.create("user"), launchdarkly.answering
    with (
        FakeVendor(strict=False) as vendor,
        LDClient(launchdarkly.config()) as ld_client,
        BackgroundEvaluator(max_pending=4 * count, on_result=results.append) as background,
    ):
        vendor.default = handle_request
        routes = {format: vendor.route(format) for format in FORMATS}
        providers = Providers(routes=routes, _timing=build_timing(open_after_if_never_reached=1))
        ai = LDAIClient(ld_client, runner_factory=providers)
        evaluators = [
            Evaluator([ai.create_judge(name, user)], timeout=0.5 if name == "hung" else 60)
            for name in models
        ]

        def judge_batch(batch):
            for number in range(batch, count, batches):
                tracker = ai.completion_config("bot", user).create_tracker()
                for evaluator in evaluators:
                    assert background.submit(evaluator, "q", f"PRIVATE-{number}", tracker=tracker)
            assert background.flush(100 + count / 50)

        def get_delivered_scores(name):
            ld_client.flush()
            return {event["metricValue"] for event in launchdarkly.named(name)}

        try:
            launchdarkly.status = 500
            judge_batch(0)
            wait_until(lambda: get_delivered_scores("healthy"))
            launchdarkly.status = 202
            launchdarkly.loop.call_soon_threadsafe(answering.clear)
            judge_batch(1)
        finally:
            launchdarkly.loop.call_soon_threadsafe(answering.set)
        judge_batch(2)
        after_the_outage = {get_expected_score(number) for number in range(2, count, batches)}
        for name in ("healthy", "throttled", "flaky"):
            wait_until(lambda name=name: get_delivered_scores(name) >= after_the_outage)
        ai.close()

    outcomes = collections.Counter((r.judge_config_key, r.error_cause or "scored") for r in results)
    print(f"\noutcomes {dict(outcomes)}\nrequests {dict(request_counts)}")
    assert request_counts["429"] and request_counts["outage"]
    for name in ("healthy", "throttled", "flaky"):
        scores = [result.score for result in results if result.judge_config_key == name]
        assert collections.Counter(scores) == collections.Counter(
            map(get_expected_score, range(count))
        )
    assert outcomes["hung", "timeout"] + outcomes["hung", "unavailable"] == count
    assert background.shed == {"hung": outcomes["hung", "unavailable"]}, "only the hung is shed"
    assert not launchdarkly.named("hung")
    stats = background.stats
    assert (stats.submitted, stats.completed, stats.failed) == (4 * count, 3 * count, count)

"""Throttling and outages, over real sockets."""

import asyncio
import concurrent.futures
import contextlib
import datetime
import functools
import time

import pytest
from aiohttp import web

from ldai import BackgroundEvaluator, Evaluator
from ldai._concurrency import call_context
from ldai._concurrency.call_context import Priority, count_throttled_calls, run_with_deadline
from ldai._concurrency.event_loop import get_sdk_loop
from ldai.testing import completion_flag, judge_flag
from tests.providers.helpers import (
    RETRY_IMMEDIATELY,
    create_judge,
)
from tests.support.helpers import wait_until
from tests.support.limits import Bucket
from tests.support.vendor import (
    ManualClock,
    build_timing,
    hang,
    reply_with_error,
    reply_with_score,
    reset_connection,
)
from tests.support.vendor_replies import FakeResponse, build_chat_body


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def make_clocked_judge(make_routed_kit, clock):
    """Judges that share one endpoint, whose limiter and circuit breaker run on `clock`."""
    timing = build_timing(clock=clock)
    return lambda **options: create_judge(make_routed_kit("chat", _timing=timing, **options))


@pytest.fixture
def running_timing(clock):
    """A clock that also follows real time, so that the limiter's pauses end."""
    return build_timing(clock=lambda: clock.now + time.monotonic())


def hold_first_requests(vendor, count, step):
    """Play `step` for the next `count` requests, once all of them have arrived."""
    barrier = asyncio.Barrier(count)

    async def respond_together(received):
        await barrier.wait()
        return step

    vendor.script.extend([respond_together] * count)


def advance_clock(clock, seconds, step):
    def respond_later(received):
        clock.now += seconds
        return step

    return respond_later


def record_request_times(vendor, *steps):
    """Play the steps, and return a list that fills with the time of each request."""
    times, steps = [], iter(steps)

    def step(received):
        times.append(time.monotonic())
        return next(steps, reply_with_score(0.75))

    vendor.default = step
    return times


def evaluate_in_background(criterion, count, **options):
    results = []
    with BackgroundEvaluator(on_result=results.append, **options) as background:
        for number in range(count):
            background.submit(criterion, "q", f"answer {number}")
        assert background.flush(60)
    return results


def test_threads_loops_and_factories_share_one_rate_limiter(make_routed_kit, vendor):
    bucket = Bucket(100, burst=10)
    vendor.default = lambda received: (
        reply_with_error("slow", 429) if bucket(time.monotonic()) else reply_with_score(0.75)
    )

    async def evaluate_many(judge):
        return await asyncio.gather(*(judge.evaluate_async("q", "a") for _ in range(20)))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        groups = pool.map(
            asyncio.run, [evaluate_many(create_judge(make_routed_kit("chat"))) for _ in range(3)]
        )
    assert [result.score for group in groups for result in group] == [0.75] * 60


def test_429_does_not_count_as_attempt(make_routed_kit, format, vendor, call):
    vendor.script.extend([reply_with_error("slow", 429, RETRY_IMMEDIATELY)] * 4)
    assert call(create_judge(make_routed_kit(format)).evaluate, "q", "a").score == 0.75


def test_max_attempts_1_disables_429_retries(make_routed_kit, vendor):
    vendor.default = reply_with_error("slow", 429, RETRY_IMMEDIATELY)
    assert (
        create_judge(make_routed_kit("chat", max_attempts=1)).evaluate("q", "a").error_cause
        == "rate_limit"
    )
    assert len(vendor.requests) == 1


def test_retry_after_applies_per_model_and_key(make_routed_kit, vendor):
    vendor.script.append(reply_with_error("slow", 429, {"retry-after": "100"}))
    kit = make_routed_kit("chat", {"other": judge_flag(model="other")}, timeout=50)
    assert create_judge(kit).evaluate("q", "a").error_cause == "rate_limit"
    assert (
        "not sent"
        in create_judge(make_routed_kit("chat", timeout=50)).evaluate("q", "a").error_message
    )
    assert len(vendor.requests) == 1
    assert create_judge(kit, "other").evaluate("q", "a").success
    assert (
        create_judge(make_routed_kit("chat", route={"api_key": "another"}))
        .evaluate("q", "a")
        .success
    )


GEMINI = {"code": 429, "message": "You exceeded your current quota.", "details": [{}]}
EXHAUSTED = {"x-ratelimit-limit-requests": "200", "x-ratelimit-remaining-requests": "0"}


def reply_with_headers(headers):
    return lambda received: web.json_response(
        build_chat_body(FakeResponse('{"score": 1}')), headers=headers()
    )


def build_anthropic_headers():
    reset = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=60)
    values = {"limit": "10000", "remaining": "0", "reset": reset.isoformat()}
    return {f"anthropic-ratelimit-input-tokens-{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    "step",
    [
        reply_with_error("slow", 429, {"retry-after-ms": "300"}),
        reply_with_error("slow", 429, {**EXHAUSTED, "x-ratelimit-reset-requests": "1m0.5s"}),
        reply_with_error("busy", 402, {"retry-after": "0.3"}, metadata={"limit_source": "openrouter_in_flight_budget"}),
        lambda received: web.json_response([{"error": {**GEMINI, "details": [{"retryDelay": "0.3s"}]}}], status=429),
        reply_with_headers(lambda: {**EXHAUSTED, "x-ratelimit-reset-requests": "60"}),
        reply_with_headers(build_anthropic_headers),
    ],
)  # fmt: skip
def test_next_request_waits_for_provider_delay(make_routed_kit, vendor, step):
    times, judge = record_request_times(vendor, step), create_judge(make_routed_kit("chat"))
    assert all(judge.evaluate("q", "a").success for _ in range(2))
    assert times[1] - times[0] >= 0.29


@pytest.mark.parametrize("reset", ["-1", "0", "nan", "soon", "9" * 400, "2027-13-45"])
def test_invalid_reset_header_is_ignored(make_routed_kit, vendor, reset):
    vendor.default = reply_with_headers(lambda: {**EXHAUSTED, "x-ratelimit-reset-requests": reset})
    judge = create_judge(make_routed_kit("chat", timeout=20))
    assert all(judge.evaluate("q", "a").success for _ in range(2))


def test_delay_beyond_timeout_fails_with_rate_limit(make_routed_kit, vendor):
    vendor.default = reply_with_error("slow", 429, {"retry-after": "100"})
    evaluator = Evaluator([create_judge(make_routed_kit("chat"))], timeout=30)
    [rejected], [unsent] = evaluator.evaluate("q", "a"), evaluator.evaluate("q", "a")
    assert (rejected.error_cause, unsent.error_cause) == ("rate_limit", "rate_limit")
    assert len(vendor.requests) == 1 and "rate limiter delay" in unsent.error_message


def test_background_timeout_excludes_throttle_time(make_routed_kit, vendor, clock, monkeypatch):
    monkeypatch.setattr(call_context, "perf_counter", clock)
    bucket = Bucket(50, burst=30_000)
    bucket.level, vendor.default = 1000, limit_tokens(bucket)
    kit = make_routed_kit("chat", {"bot": completion_flag()}, timeout=100)
    run_chat(kit)
    results = []
    with BackgroundEvaluator(on_result=results.append) as background:
        background.submit(Evaluator([create_judge(kit)], timeout=100), "q", "word " * 4000)
        wait_until(count_throttled_calls)
        clock.now += 1000
        bucket.level = bucket.burst
        run_chat(kit)  # Its headers release the queued request.
        assert background.flush(60)
    assert [(result.score, result.duration_ms) for result in results] == [(1, 0)]


def test_interactive_call_precedes_queued_background_calls(make_clocked_judge, vendor):
    vendor.script.append(reply_with_error("slow", 429, {"retry-after": "100"}))
    judge = make_clocked_judge(timeout=50)
    with start_evaluation(judge, "first"):
        wait_until(count_throttled_calls)
        with start_evaluation(judge, "queued"):
            wait_until(lambda: count_throttled_calls() == 2)
            assert judge.evaluate("q", "urgent").success
    assert ["urgent" in received.text for received in vendor.requests] == [False, True]


def test_background_calls_fail_after_continuous_429(make_routed_kit, running_timing, vendor, clock):
    vendor.default = advance_clock(clock, 10, reply_with_error("slow", 429))
    judge = create_judge(make_routed_kit("chat", timeout=30, _timing=running_timing))
    results = evaluate_in_background(judge, 20, concurrency=1)
    assert [result.error_cause for result in results] == ["rate_limit"] * 20
    assert len(vendor.requests) < 20  # The later calls are not sent.


def test_cancelled_queued_calls_do_not_open_circuit(make_routed_kit, running_timing, vendor, clock):
    vendor.script.append(reply_with_error("slow", 429, {"retry-after": "100"}))
    judge = create_judge(make_routed_kit("chat", _timing=running_timing))

    async def main():
        tasks = []
        for call_count in (1, 10):
            while len(tasks) < call_count:
                tasks.append(asyncio.create_task(judge.evaluate_async("q", "a")))
            while count_throttled_calls() < call_count:
                await asyncio.sleep(0.001)
            clock.now += 35
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        clock.now += 30
        return await asyncio.gather(*(judge.evaluate_async("q", "a") for _ in range(3)))

    assert all(result.success for result in asyncio.run(main()))


@pytest.mark.parametrize(
    "failure", [reply_with_error("down", 503, RETRY_IMMEDIATELY), reset_connection]
)
def test_background_calls_wait_through_transient_outage(make_clocked_judge, vendor, clock, failure):
    judge = make_clocked_judge()
    assert judge.evaluate("q", "a").success
    hold_first_requests(vendor, 8, failure)
    # 32 failures exceed the attempts of 8 calls. Each probe moves the clock to the next one.
    vendor.script.extend([advance_clock(clock, 0.6, failure)] * 24)
    results = evaluate_in_background(judge, 40, concurrency=8)
    assert [result.score for result in results] == [0.75] * 40


def test_503_is_transient_even_if_model_never_responded(make_clocked_judge, vendor, clock):
    failure = reply_with_error("Loading the model.", 503, RETRY_IMMEDIATELY)
    hold_first_requests(vendor, 8, failure)
    vendor.script.extend([advance_clock(clock, 0.6, failure)] * 45)
    results = evaluate_in_background(make_clocked_judge(), 20, concurrency=8)
    assert [result.score for result in results] == [0.75] * 20


def test_input_specific_errors_do_not_open_circuit(make_clocked_judge, vendor, clock):
    failure = reply_with_error("down", 500, RETRY_IMMEDIATELY)
    failing_texts = [f'answer {number}"' for number in range(4)]
    hold_first_requests(vendor, 4, failure)
    vendor.default = lambda received: (
        advance_clock(clock, 2, failure)
        if any(text in received.text for text in failing_texts)
        else reply_with_score(0.75)
    )
    results = evaluate_in_background(make_clocked_judge(), 20, concurrency=4)
    assert sum(result.success for result in results) == 16


def fail_calls(judge, vendor, clock, failure):
    """Open the circuit with calls that fail, or are cancelled, after 100 s on `clock`."""

    async def fail_call():
        request_count = len(vendor.requests)
        task = asyncio.create_task(judge.evaluate_async("q", "a"))
        while len(vendor.requests) == request_count or vendor.script:
            await asyncio.sleep(0.001)
        if failure is hang:
            clock.now += 100
            task.cancel()
        await asyncio.wait([task])

    for _ in range(3):
        vendor.script.append(hang if failure is hang else advance_clock(clock, 100, failure))
        asyncio.run(fail_call())


@pytest.mark.parametrize("failure", [hang, reply_with_error("PRIVATE", 500, RETRY_IMMEDIATELY)])
def test_open_circuit_rejects_calls_until_probe_succeeds(make_routed_kit, vendor, clock, failure):
    options = {"timeout": 60, "max_attempts": 1, "_timing": build_timing(clock=clock)}
    kit = make_routed_kit("chat", {"other": judge_flag(model="other")}, **options)
    judge = create_judge(kit)
    fail_calls(judge, vendor, clock, failure)
    vendor.script.append(reply_with_error("PRIVATE", 500))
    assert judge.evaluate("q", "probe").error_cause == "server"
    rejected = [judge.evaluate("q", "a"), *evaluate_in_background(judge, 20)]
    assert [result.error_cause for result in rejected] == ["unavailable"] * 21
    assert "PRIVATE" not in rejected[0].error_message and len(vendor.requests) == 4
    assert create_judge(kit, "other").evaluate("q", "a").success

    clock.now += 1
    assert judge.evaluate("q", "probe").success
    assert all(result.success for result in evaluate_in_background(judge, 10))


def test_open_circuit_admits_call_with_longer_timeout(make_clocked_judge, vendor, clock):
    judge = make_clocked_judge(timeout=100, max_attempts=1)
    fail_calls(judge, vendor, clock, hang)
    vendor.script.append(reply_with_error("down", 500))
    assert [judge.evaluate("q", "a").error_cause for _ in range(2)] == ["server", "unavailable"]
    assert make_clocked_judge(timeout=300).evaluate("q", "a").success


@pytest.mark.parametrize(
    "get_route_options",
    [
        lambda name: {"api_key": lambda: name},
        lambda name: {"api_key": None, "headers": {"authorization": name}},
    ],
)
def test_each_credential_has_its_own_rate_limiter(make_routed_kit, vendor, get_route_options):
    vendor.script.append(reply_with_error("slow", 429, {"retry-after": "100"}))
    judges = [
        create_judge(make_routed_kit("chat", route=get_route_options(name), timeout=50))
        for name in "ab"
    ]
    assert [each.evaluate("q", "a").error_cause for each in judges] == ["rate_limit", None]


@pytest.fixture
def chat_kit(make_routed_kit):
    # A chat call that had to wait for the background's delays would fail on this timeout.
    return make_routed_kit("chat", {"bot": completion_flag()}, timeout=50)


def run_chat(kit):
    return kit.ai.create_model("bot", kit.context).run("Hi").content


def limit_tokens(bucket):
    """Return a step that enforces `bucket`, and reports it in OpenAI's headers."""

    def respond(received):
        is_rejected = bucket(time.monotonic(), len(received.raw) // 4)
        headers = {
            "x-ratelimit-limit-tokens": str(bucket.burst),
            "x-ratelimit-remaining-tokens": str(int(bucket.level)),
            "x-ratelimit-reset-tokens": f"{(bucket.burst - bucket.level) / bucket.rate:.3f}s",
        }
        if is_rejected:
            return reply_with_error("slow", 429, headers)
        return reply_with_headers(lambda: headers)

    return respond


@contextlib.contextmanager
def start_evaluation(judge, text, priority=Priority.BACKGROUND):
    """Run an evaluation on the SDK's event loop, and cancel it at the end of the block."""
    throttled_count = count_throttled_calls()
    evaluate = functools.partial(judge.evaluate_async, "q", text)
    coroutine = run_with_deadline(evaluate, 1000, priority)
    future = asyncio.run_coroutine_threadsafe(coroutine, get_sdk_loop())
    yield future
    future.cancel()
    wait_until(lambda: count_throttled_calls() <= throttled_count)


@pytest.mark.parametrize("priority", Priority)
def test_large_judgments_under_token_limit_do_not_delay_chat(make_routed_kit, vendor, priority):
    vendor.default = limit_tokens(Bucket(50, burst=30_000))
    kit = make_routed_kit("chat", {"bot": completion_flag()})
    judge, text = create_judge(kit), "word " * 12_800
    with start_evaluation(judge, text, priority) as first:
        assert first.result(20)[0].success
    with start_evaluation(judge, text, priority):
        wait_until(count_throttled_calls)
        assert all(run_chat(kit) for _ in range(5))
        assert count_throttled_calls() == 1 and len(vendor.requests) == 6


def test_background_429_does_not_delay_chat(chat_kit, vendor):
    rejection = reply_with_error("slow", 429, {"retry-after": "100"})
    vendor.default = lambda received: (
        rejection if "judged" in received.text else FakeResponse("Hello")
    )
    with start_evaluation(create_judge(chat_kit), "judged"):
        wait_until(count_throttled_calls)
        assert [run_chat(chat_kit) for _ in range(5)] == ["Hello"] * 5
        assert len(vendor.requests) == 6


def test_fresh_headers_release_queued_requests(chat_kit, vendor):
    bucket = Bucket(50, burst=30_000)
    vendor.default = limit_tokens(bucket)
    bucket.level = 1000
    run_chat(chat_kit)
    with start_evaluation(create_judge(chat_kit), "word " * 4000) as future:
        wait_until(count_throttled_calls)
        bucket.level = bucket.burst
        run_chat(chat_kit)
        assert future.result(20)[0].success


def test_interactive_judge_does_not_wait_for_background_cache_write(make_routed_kit, vendor):
    kit = make_routed_kit("anthropic", {"accuracy": judge_flag("Check each claim. " * 300)})
    judge = create_judge(kit)
    assert judge.evaluate("q", "a").success
    vendor.script.append(hang)
    with start_evaluation(judge, "judged"):
        wait_until(lambda: len(vendor.requests) == 2)
        with start_evaluation(judge, "a", Priority.INTERACTIVE) as future:
            wait_until(lambda: future.done() or count_throttled_calls())
            assert not count_throttled_calls() and future.result()[0].success

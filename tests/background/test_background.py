import asyncio
import contextvars
import math
import threading
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from datetime import UTC, datetime

import pytest

from ldai import (
    BackgroundEvaluator,
    BackgroundStats,
    Criterion,
    Evaluator,
    MisuseError,
    Observation,
    Observer,
    Sample,
    TokenUsage,
    Verdict,
)
from ldai.testing import AsyncScriptedRunner, Delayed, ScriptedRunner, completion_flag, judge_flag
from tests.support.helpers import run_script, wait_until
from tests.support.vendor import reply_with_score

ACCURACY = "$ld:ai:judge:accuracy"


@pytest.fixture
def tracker(kit):
    return kit.ai.completion_config("bot", kit.context).create_tracker()


def test_scores_are_recorded_and_results_are_reported(kit, make_judge, tracker, scripted, call):
    request_id = contextvars.ContextVar("request_id")
    request_id.set("r1")
    reported = []
    background = BackgroundEvaluator(
        on_result=lambda r: reported.append((r.score, request_id.get()))
    )
    working, failing = make_judge(scripted(0.5)), make_judge(scripted(OSError()))
    assert background.submit(working, "q", "a", tracker=tracker)
    assert background.submit(Evaluator([working, failing], strict=True), "q", "a", tracker=tracker)
    assert not background.submit(make_judge(scripted(1), sampling_rate=0), "q", "a")
    assert not background.submit(Evaluator.noop(), "q", "a")
    assert call(background.close)
    assert not background.submit(working, "q", "a")
    assert background.stats == BackgroundStats(
        5, skipped=2, dropped=1, completed=1, failed=1, pending=0
    )
    assert kit.values(ACCURACY) == [0.5, 0.5]
    assert sorted(reported, key=str) == [(0.5, "r1"), (0.5, "r1"), (None, "r1")]


def test_work_outlives_request_event_loop(kit, make_judge, tracker):
    async def view():
        background.submit(make_judge(AsyncScriptedRunner(Delayed(0.02))), "q", "a", tracker=tracker)

    with BackgroundEvaluator() as background:
        for _ in range(15):
            asyncio.run(view())
        wait_until(lambda: len(kit.values(ACCURACY)) == 15)


def test_queued_response_is_not_sampled_again(kit, make_judge, tracker):
    judge = make_judge(AsyncScriptedRunner(1), sampling_rate=0.5)
    with BackgroundEvaluator() as background, ThreadPoolExecutor(8) as pool:
        queued = sum(
            pool.map(lambda _: background.submit(judge, "q", "a", tracker=tracker), range(400))
        )
    assert 120 < queued < 280
    assert len(kit.values(ACCURACY)) == background.stats.completed == queued


def test_concurrency_limit_is_reached_but_not_exceeded(make_judge):
    release = threading.Event()
    runner = ScriptedRunner(lambda _: float(release.wait()))
    with BackgroundEvaluator(concurrency=3) as background:
        for _ in range(10):
            background.submit(make_judge(runner), "q", "a")
        wait_until(lambda: len(runner.calls) == 3)
        assert not background.flush(0.05)
        assert len(runner.calls) == 3
        release.set()
    assert background.stats.completed == 10


@pytest.mark.parametrize("limit", [{"max_pending": 2}, {"max_pending_bytes": 2500}])
def test_full_queue_drops_and_rate_limits_warnings(make_judge, caplog, limit):
    background = BackgroundEvaluator(**limit)
    judge = make_judge(AsyncScriptedRunner(Delayed(math.inf)))
    assert sum(background.submit(judge, "q", "a" * 1000) for _ in range(50)) == 2
    assert (background.stats.dropped, background.stats.pending) == (48, 2)
    assert caplog.text.count("dropped a response") == 1
    background.close(0)


def test_byte_limit_counts_nested_variables(make_judge):
    background = BackgroundEvaluator()
    judge = make_judge(AsyncScriptedRunner(Delayed(math.inf)))
    variables = {"chunks": ["x" * 2**20]}
    assert sum(background.submit(judge, "q", "a", variables=variables) for _ in range(150)) == 63
    background.close(0)


def test_token_budget_rejects_submissions(make_judge):
    judge = make_judge(ScriptedRunner(1, tokens=TokenUsage(60, 50, 10)))
    with BackgroundEvaluator(max_tokens_per_hour=100) as background:
        accepted = [(background.submit(judge, "q", "a"), background.flush())[0] for _ in range(3)]
    assert accepted == [True, True, False]


def test_token_budget_window_is_one_hour(make_judge, monkeypatch):
    judge = make_judge(ScriptedRunner(1, tokens=TokenUsage(100, 90, 10)))
    accepted = []
    with BackgroundEvaluator(max_tokens_per_hour=100) as background:
        for minutes in (0, 59, 62):
            monkeypatch.setattr("ldai._background.health.monotonic", lambda m=minutes: m * 60)
            accepted.append(background.submit(judge, "q", "a"))
            background.flush()
    assert accepted == [True, False, True]


def test_token_budget_weights_cached_tokens(make_judge):
    judge = make_judge(ScriptedRunner(1, tokens=TokenUsage(1010, 1000, 10, cached=1000)))
    with BackgroundEvaluator(max_tokens_per_hour=300) as background:
        accepted = [(background.submit(judge, "q", "a"), background.flush())[0] for _ in range(4)]
    assert accepted == [True, True, True, False]


@pytest.mark.parametrize("shares_evaluator", [False, True])
def test_hung_judge_does_not_block_healthy_judge(kit, make_judge, tracker, shares_evaluator):
    healthy = make_judge(AsyncScriptedRunner(1))
    hung = make_judge(AsyncScriptedRunner(Delayed(math.inf)), "hung")
    judged = []

    async def on_judged(response):  # A sync callback's thread would hold capacity for any time.
        judged.append(response)

    background = BackgroundEvaluator(max_pending=20, on_judged=on_judged)
    for number in range(1, 61):
        if not shares_evaluator:
            background.submit(hung, "q", "a")
        both = Evaluator([hung, healthy])
        assert background.submit(both if shares_evaluator else healthy, "q", "a", tracker=tracker)
        wait_until(lambda n=number: len(kit.values(ACCURACY)) == n)
    wait_until(lambda: background.shed == {"hung": background.stats.failed})
    assert background.stats.pending <= 20
    assert (
        sum(r.error_cause == "unavailable" for response in judged for r in response.results)
        == background.stats.failed
    )
    background.close(0)


def test_on_judged_receives_run_metadata(kit, make_judge, call):
    kit.set_flag("bot", completion_flag(model="m", variation_key="new"))
    tracker = kit.ai.completion_config("bot", kit.context).create_tracker()
    judges = [
        make_judge(ScriptedRunner(0.5)),
        make_judge(ScriptedRunner(1), "never", sampling_rate=0),
    ]
    judged = []
    background = BackgroundEvaluator(on_judged=judged.append)
    before = datetime.now(UTC)
    background.submit(Evaluator(judges), "q", "a", tracker=tracker, documents="d")
    call(background.close)
    [response] = judged
    assert response.sample == Sample("q", "a", documents="d")
    assert ([r.score for r in response.results], response.criteria) == ([0.5], judges[:1])
    assert (response.config_key, response.variation_key, response.model) == ("bot", "new", "m")
    assert (response.run_id, response.context_key) == (tracker.run_data["runId"], "test-user")
    assert before <= response.time <= datetime.now(UTC)


def test_criteria_with_same_key_keep_their_results_and_order():
    is_second_done, judged = threading.Event(), []

    class Constant(Criterion):
        def __init__(self, score):
            super().__init__()
            self.score = score

        def check(self, sample):
            assert self.score or is_second_done.wait(60)
            return Verdict(self.score)

    class Signal(Observer, Observation):
        def begin_check(self, criterion, judged):
            return self

        def end(self, result, run):
            is_second_done.set()

    criteria, observer = [Constant(0), Constant(1)], Signal()
    observer.install()
    try:
        with BackgroundEvaluator(on_judged=judged.append) as background:
            background.submit(criteria, "q", "a")
    finally:
        observer.uninstall()
    assert (judged[0].criteria, [r.score for r in judged[0].results]) == (criteria, [0, 1])


def test_hung_judge_does_not_withhold_other_results(make_judge, call):
    healthy = make_judge(AsyncScriptedRunner(1))
    hung = make_judge(AsyncScriptedRunner(Delayed(math.inf)), "hung")
    results, stored = [], []
    journal = types.SimpleNamespace(add=stored.append, flush=lambda timeout: True)
    background = BackgroundEvaluator(concurrency=1, on_result=results.append, journal=journal)
    for _ in range(3):
        background.submit([hung, healthy], "q", "a")
    wait_until(lambda: len(results) == 3)
    assert not call(background.close, 0)
    assert [[result.score for result in response.results] for response in stored] == [[1]] * 3


def test_sync_runners_run_concurrently_during_exit():
    assert (
        run_script("""
        import atexit, threading
        from ldai import BackgroundEvaluator
        from ldai.testing import Kit, ScriptedRunner, judge_flag

        kit = Kit({"j": judge_flag()})
        atexit.register(lambda: print(len(kit.values("$ld:ai:judge:accuracy"))))
        barrier = threading.Barrier(32)
        runner = ScriptedRunner(lambda _: float(barrier.wait(40) >= 0))
        judge = kit.ai.create_judge("j", kit.context, runner=runner)
        background = BackgroundEvaluator()
        for _ in range(64):
            background.submit(judge, "q", "a", tracker=judge.config.create_tracker())
    """)
        == "64\n"
    )


def test_close_keeps_finished_scores_and_counts_dropped(kit, make_judge, tracker, call, caplog):
    judges = [make_judge(AsyncScriptedRunner(reply)) for reply in (Delayed(math.inf), 0.5)]
    background = BackgroundEvaluator(concurrency=1)
    for _ in range(3):
        background.submit(Evaluator(judges), "q", "a", tracker=tracker)
    wait_until(lambda: kit.values(ACCURACY) == [0.5])
    assert not call(background.close, 0.01)
    assert astuple(background.stats) == (3, 0, 3, 0, 0, 0)
    assert "3 responses unfinished" in caplog.text


@pytest.mark.parametrize("error", [MisuseError("wrong"), asyncio.CancelledError(), SystemExit()])
def test_runner_and_callback_errors_do_not_stop_queue(make_judge, scripted, error):
    with BackgroundEvaluator(concurrency=1, on_result=lambda result: 1 / 0) as background:
        background.submit(make_judge(scripted(error)), "q", "a")
        background.submit(make_judge(scripted(1)), "q", "a")
    assert (background.stats.failed, background.stats.completed) == (1, 1)


def test_memory_is_bounded_during_outage_and_judging_resumes(make_routed_kit, vendor):
    resumed = asyncio.Event()

    async def hang_until_resumed(request):
        await resumed.wait()
        return reply_with_score(0.75)

    vendor.default = hang_until_resumed
    kit = make_routed_kit("chat")
    judge = kit.ai.create_judge("accuracy", kit.context)
    with BackgroundEvaluator(max_pending=100, concurrency=8) as background:
        for n in range(1000):
            background.submit(judge, "q", f"{n:1000}")
        wait_until(lambda: len(vendor.requests) == 8, 90)  # The first one imports vendor types.
        tracemalloc.start()
        for n in range(900):
            background.submit(judge, "q", f"{n:10000}")
        growth = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert growth < 2_000_000  # The texts alone are 9 MB.
        assert astuple(background.stats) == (1900, 0, 1800, 0, 0, 100)
        vendor.loop.call_soon_threadsafe(resumed.set)
        assert background.flush(60) and background.submit(judge, "q", "a")
    assert astuple(background.stats) == (1901, 0, 1800, 101, 0, 0)


APP = """
    import os, sys, threading
    from ldclient import Config, Context, LDClient
    from ldai import BackgroundEvaluator, LDAIClient
    from ldai.providers import Providers
    from ldai.testing import Delayed, ScriptedRunner
    url, user = os.environ["LD_URL"], Context.create("u")
    ld_client = LDClient(Config("key", stream_uri=url, events_uri=url))
    ai, background = LDAIClient(ld_client, runner_factory=Providers()), BackgroundEvaluator()
    def submit(runner=None):
        tracker = ai.completion_config("bot", user).create_tracker()
        judge = ai.create_judge("accuracy", user, runner=runner)
        background.submit(judge, "q", "a", tracker=tracker)
"""


@pytest.fixture
def run_app(launchdarkly, vendor):
    launchdarkly.set_flag("accuracy", judge_flag(provider="openai"))
    # A host name, since resolving one needs a thread, which must be able to start during exit.
    env = {"LD_URL": launchdarkly.url, **vendor.env()}
    env["OPENAI_BASE_URL"] = f"http://localhost:{vendor.port}/v1"

    def run_app(source):
        run_script(APP + source, env=env)
        return sorted(event["metricValue"] for event in launchdarkly.named(ACCURACY))

    return run_app


def test_exit_handler_delivers_last_scores(run_app):
    assert run_app("    submit(); submit(ScriptedRunner(Delayed(0.1, 0.5)))") == [0.5, 0.75]


def test_exit_handler_delivers_scores_from_on_result(run_app):
    source = """
    tracker = ai.completion_config("bot", user).create_tracker()
    background = BackgroundEvaluator(on_result=tracker.track_judge_result)
    background.submit(ai.create_judge("accuracy", user), "q", "a")
    """
    assert run_app(source) == [0.75]


def test_exit_handler_covers_evaluator_with_no_reference(run_app):
    source = """
    submit(ScriptedRunner(Delayed(1, 0.5)))
    del background
    import gc
    gc.collect()
    """
    assert run_app(source) == [0.5]


def test_forked_child_starts_with_empty_queue(run_app):
    source = """
    release = threading.Event()
    submit(ScriptedRunner(lambda _: release.wait() * 0.25))
    background.flush(0.05)
    if os.fork() == 0:
        release.set()
        ld_client.postfork()
        assert background.stats.submitted == 0
        submit()
        sys.exit()
    assert os.wait()[1] == 0
    release.set()
    """
    assert run_app(source) == [0.25, 0.75]

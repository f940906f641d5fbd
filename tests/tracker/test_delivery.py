"""End to end, with nothing of the base SDK replaced."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pytest
from ldclient import Context, LDClient
from ldclient.async_client import AsyncLDClient
from ldclient.async_config import AsyncConfig

from ldai import AsyncLDAIClient, JudgeResult, LDAIClient, LDAIMetrics, TokenUsage
from ldai.testing import ScriptedRunner, completion_flag, judge_flag
from ldai.tracker import AIGraphMetrics
from ldai.tracker._base_client import get_base_config, get_event_loss_count
from ldai.tracker._events import BlockingSink
from tests.support.helpers import run_script, wait_until

USER = Context.create("user")
RUN = LDAIMetrics(True, TokenUsage(3, 2, 1), duration_ms=5)
SCORE = JudgeResult(judge_config_key="j", success=True, sampled=True, metric_key="m", score=0.5)


def test_a_live_flag_change_reaches_the_event_endpoint(launchdarkly):
    launchdarkly.set_flag("bot", completion_flag())
    launchdarkly.set_flag("accuracy", judge_flag(enabled=False))
    with LDClient(launchdarkly.config()) as ld_client:
        ai = LDAIClient(ld_client, runner_factory=lambda config: ScriptedRunner(0.75))
        assert ai.create_judge("accuracy", USER) is None
        launchdarkly.set_flag("accuracy", judge_flag())
        judge = wait_until(lambda: ai.create_judge("accuracy", USER))
        tracker = ai.completion_config("bot", USER).create_tracker()
        tracker.track_judge_result(judge.evaluate("q", "a"))
    [event] = launchdarkly.named("$ld:ai:judge:accuracy")
    assert event["metricValue"] == 0.75
    assert (event["data"]["configKey"], event["data"]["judgeConfigKey"]) == ("bot", "accuracy")


def test_every_verdict_of_a_burst_arrives_once(launchdarkly):
    launchdarkly.set_flag("bot", completion_flag())
    launchdarkly.set_flag("accuracy", judge_flag())
    with LDClient(launchdarkly.config()) as ld_client:
        ai = LDAIClient(ld_client)
        config = ai.completion_config("bot", USER)
        judge = ai.create_judge(
            "accuracy", USER, runner=ScriptedRunner(1, tokens=TokenUsage(3, 2, 1))
        )
        for _ in range(6_000):
            config.create_tracker().track_judge_result(judge.evaluate("q", "a"))
    run_ids = [event["data"]["runId"] for event in launchdarkly.named("$ld:ai:judge:accuracy")]
    assert len(run_ids) == len(set(run_ids)) == 6_000
    assert len(launchdarkly.named("$ld:ai:tokens:output")) == 6_000


def test_a_burst_that_starves_the_base_sdks_thread_all_arrives(launchdarkly):
    with LDClient(launchdarkly.config()) as ld_client:
        tracker = LDAIClient(ld_client).completion_config("bot", USER).create_tracker()
        # Now the base SDK's thread gets a turn only if we give it one.
        default_interval = sys.getswitchinterval()
        sys.setswitchinterval(5)
        for _ in range(14_000):
            tracker.track_judge_result(SCORE)
        sys.setswitchinterval(default_interval)
    assert len(launchdarkly.named("m")) == 14_000


@pytest.mark.parametrize(("threads", "latency", "scores"), [(32, 0, 32_000), (1, 1.3, 7_000)])
def test_a_burst_all_arrives_by_the_time_the_client_closes(launchdarkly, threads, latency, scores):
    launchdarkly.set_flag("bot", completion_flag())
    launchdarkly.latency = latency
    with LDClient(launchdarkly.config()) as ld_client, ThreadPoolExecutor(threads) as pool:
        ai = LDAIClient(ld_client)

        def record(first):
            for user in range(first, scores, threads):
                config = ai.completion_config("bot", Context.create(f"user-{user}"))
                config.create_tracker().track_judge_result(SCORE)

        list(pool.map(record, range(threads)))
    assert len(launchdarkly.named("m")) == scores


@pytest.mark.parametrize("tasks", [1, 16, 16_000])
def test_a_burst_that_never_yields_to_the_loop_all_arrives(launchdarkly, tasks):
    launchdarkly.latency = 0.1

    async def record(ai):
        for _ in range(16_000 // tasks):
            (await ai.completion_config("bot", USER)).create_tracker().track_judge_result(SCORE)

    async def main():
        ld_client = AsyncLDClient(launchdarkly.config(AsyncConfig))
        await ld_client.start()
        ai = AsyncLDAIClient(ld_client)
        await asyncio.gather(*(record(ai) for _ in range(tasks)))
        await ld_client.close()

    asyncio.run(main())
    assert len(launchdarkly.named("m")) == launchdarkly.count_evaluations() == 16_000


def track_scores(ai, count):
    config = ai.completion_config("bot", USER)
    for _ in range(count):
        config.create_tracker().track_judge_result(SCORE)


def count_scored_runs(launchdarkly):
    """Count by run, because a post that times out is sent again."""
    return len({event["data"]["runId"] for event in launchdarkly.named("m")})


def test_scores_tracked_while_the_endpoint_hangs_arrive_when_it_recovers(launchdarkly):
    launchdarkly.answering.clear()
    with LDClient(launchdarkly.config()) as ld_client:
        # More than the base client's buffer and its five senders can hold.
        track_scores(LDAIClient(ld_client), 65_000)
        # One post for each sender at most: tracking did not wait for any to time out.
        assert 0 < wait_until(lambda: launchdarkly.posts) <= 5 + 8
        launchdarkly.loop.call_soon_threadsafe(launchdarkly.answering.set)
    assert count_scored_runs(launchdarkly) == 65_000


def test_burst_fits_a_small_events_max_pending(launchdarkly):
    with LDClient(launchdarkly.config(events_max_pending=200)) as ld_client:
        track_scores(LDAIClient(ld_client), 2_000)
    assert len(launchdarkly.named("m")) == 2_000


def test_events_return_to_the_base_client_a_minute_after_a_burst(launchdarkly, monkeypatch):
    now, names = 0, []
    monkeypatch.setattr("ldai.tracker._events.monotonic", lambda: now)
    with LDClient(launchdarkly.config(events_max_pending=200)) as ld_client:
        ai = LDAIClient(ld_client)
        track_scores(ai, 100)
        monkeypatch.setattr(ld_client, "track", lambda name, *_: names.append(name))
        track_scores(ai, 1)
        assert names == []
        now = 61
        track_scores(ai, 1)
    assert names == ["$ld:ai:usage:completion-config", "m"]
    assert len(launchdarkly.named("m")) == 101


def test_forked_child_does_not_resend_the_parents_burst(launchdarkly):
    run_script(
        f"""
        import os
        from ldclient import Config, Context, LDClient
        from ldai import JudgeResult, LDAIClient

        url = {launchdarkly.url!r}
        ld_client = LDClient(Config("key", url, url, stream_uri=url, events_max_pending=200))
        config = LDAIClient(ld_client).completion_config("bot", Context.create("user"))
        config.create_tracker().track_judge_result([JudgeResult("j", "m", True, True, 1)] * 2000)
        if os.fork() == 0:
            ld_client.postfork()
            config.create_tracker().track_judge_result(JudgeResult("j", "child", True, True, 1))
            ld_client.close()
            os._exit(0)
        os.wait()
        ld_client.close()
        """
    )
    assert (len(launchdarkly.named("m")), len(launchdarkly.named("child"))) == (2000, 1)


def test_burst_omits_private_attributes(launchdarkly):
    context = Context.builder("user").set("email", "a@example.com").build()
    config = launchdarkly.config(events_max_pending=200, private_attributes=["email"])
    with LDClient(config) as ld_client:
        tracker = LDAIClient(ld_client).completion_config("bot", context).create_tracker()
        tracker.track_judge_result([SCORE] * 500)
    assert len(launchdarkly.named("m")) == 500
    assert "a@example.com" not in str(launchdarkly.events)


def test_full_queue_drops_metrics_but_no_score_and_counts_the_loss(launchdarkly):
    loss_count = get_event_loss_count()
    launchdarkly.answering.clear()
    with LDClient(launchdarkly.config()) as ld_client:
        ai = LDAIClient(ld_client)
        config = ai.completion_config("bot", USER)
        for _ in range(30_000):  # Five events each, past the limit of 100,000.
            config.create_tracker().track_metrics(RUN)
        assert get_event_loss_count() > loss_count
        track_scores(ai, 100)
        launchdarkly.loop.call_soon_threadsafe(launchdarkly.answering.set)
    assert count_scored_runs(launchdarkly) == 100


@pytest.mark.parametrize("prelude", ["", "from gevent import monkey; monkey.patch_all()"])
def test_burst_is_delivered_at_exit_by_a_close_that_was_bound_before_it(launchdarkly, prelude):
    run_script(
        f"""
        {prelude}
        import atexit
        from ldclient import Config, Context, LDClient
        from ldai import JudgeResult, LDAIClient

        url = {launchdarkly.url!r}
        ld_client = LDClient(Config("key", url, url, stream_uri=url, events_max_pending=200))
        atexit.register(ld_client.close)
        config = LDAIClient(ld_client).completion_config("bot", Context.create("user"))
        config.create_tracker().track_judge_result([JudgeResult("j", "m", True, True, 1)] * 500)
        """
    )
    assert len(launchdarkly.named("m")) == 500


def test_one_ai_client_per_request_drops_no_event(launchdarkly):
    launchdarkly.set_flag("bot", completion_flag())
    with LDClient(launchdarkly.config()) as ld_client:
        for _ in range(3000):
            tracker = LDAIClient(ld_client).completion_config("bot", USER).create_tracker()
            tracker.track_metrics(RUN)
            tracker.track_judge_result(SCORE)
    assert len(launchdarkly.named("m")) == 3000
    assert len(launchdarkly.named("$ld:ai:sdk:info")) == 1


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_10_000_tasks_that_track_at_once_lose_nothing(launchdarkly):
    launchdarkly.set_flag("bot", completion_flag())
    barrier = asyncio.Barrier(10_000)

    async def request(ai, user):
        config = await ai.completion_config("bot", Context.create(f"user-{user}"))
        await barrier.wait()
        tracker = config.create_tracker()
        tracker.track_metrics(LDAIMetrics(True), 5)
        tracker.track_judge_result(SCORE)

    async def main():
        async with AsyncLDClient(launchdarkly.config(AsyncConfig)) as ld_client:
            ai = AsyncLDAIClient(ld_client)
            await asyncio.gather(*(request(ai, user) for user in range(10_000)))
            await ai.close()

    asyncio.run(main())
    assert len(launchdarkly.named("m")) == 10_000
    assert len(launchdarkly.named("$ld:ai:generation:success")) == 10_000


def test_backlog_throttles_a_plain_thread_but_never_an_event_loop(launchdarkly, monkeypatch):
    sleepers = set()
    monkeypatch.setattr("ldai.tracker._events.sleep", lambda _: sleepers.add(threading.get_ident()))
    # With the clock stopped, any traffic is above the maximum rate, however slow this machine is.
    monkeypatch.setattr("ldai.tracker._burst_queue.monotonic", lambda: 1000.0)

    async def serve(tracker):
        tracker.track_judge_result([SCORE] * 80_000)

    launchdarkly.answering.clear()
    with LDClient(launchdarkly.config()) as ld_client:
        tracker = LDAIClient(ld_client).completion_config("bot", USER).create_tracker()
        asyncio.run(serve(tracker))
        assert threading.get_ident() not in sleepers
        tracker.track_judge_result(SCORE)
        assert threading.get_ident() in sleepers
        launchdarkly.loop.call_soon_threadsafe(launchdarkly.answering.set)


def test_invalid_values_drop_no_other_event(launchdarkly):
    numpy = pytest.importorskip("numpy")
    bad = [numpy.int64(7), Decimal("1.5"), float("nan"), 10**5000, b"x", object(), {1j: 2}]
    launchdarkly.set_flag("graph", {"_ldMeta": {"enabled": True}, "root": "bot"})
    with LDClient(launchdarkly.config()) as ld_client:
        ai = LDAIClient(ld_client)
        for value in bad:
            tracker = ai.completion_config("bot", USER).create_tracker()
            tracker.track_metrics(
                LDAIMetrics(True, TokenUsage(value, value, value), [value], value)
            )
            tracker.track_time_to_first_token(value)
            tracker.track_judge_result(JudgeResult(value, "m", True, True, numpy.float32(0.5)))
            tracker.track_judge_result(JudgeResult("j", value, True, True, 1))
            graph = ai.agent_graph("graph", USER).create_tracker()
            graph.track_metrics(AIGraphMetrics(True, [value], value, TokenUsage(value, 0, 0)))
            graph.track_redirect(value, value)
            graph.track_handoff_success("a", value)
            graph.track_handoff_failure(value, "b")
    assert [event["metricValue"] for event in launchdarkly.named("m")] == [0.5] * len(bad)
    for name in ("duration:total", "tokens:input", "tokens:ttf", "graph:total_tokens"):
        assert [event["metricValue"] for event in launchdarkly.named(f"$ld:ai:{name}")] == [7, 1.5]


def test_a_forked_child_tracks_though_a_parent_thread_was_tracking():
    result = run_script(
        """
        import os, signal, threading
        from ldai.testing import Kit

        kit, inside = Kit(), threading.Event()
        tracker = kit.ai.completion_config("bot", kit.context).create_tracker()
        track = kit.ld_client.track
        kit.ld_client.track = lambda *event: (inside.set(), threading.Event().wait())
        threading.Thread(target=tracker.track_success, daemon=True).start()
        inside.wait()
        kit.ld_client.track = track
        if os.fork() == 0:
            signal.alarm(20)
            tracker.track_duration(5)
            print(kit.values("$ld:ai:duration:total"), flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert "[5]" in result


def test_lookups_and_threads_continue_after_a_burst_is_cancelled(launchdarkly):
    launchdarkly.set_flag("bot", completion_flag())

    async def main():
        async with AsyncLDClient(launchdarkly.config(AsyncConfig)) as ld_client:
            ai = AsyncLDAIClient(ld_client)
            tasks = [asyncio.create_task(ai.completion_config("bot", USER)) for _ in range(2500)]
            await asyncio.sleep(0)
            assert sum(task.cancel() for task in tasks) > 0
            tracker = (await ai.completion_config("bot", USER)).create_tracker()
            await asyncio.to_thread(tracker.track_judge_result, SCORE)
            await ai.close()

    asyncio.run(main())
    assert len(launchdarkly.named("m")) == 1


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_a_lookup_before_the_client_starts_does_not_disable_backpressure(launchdarkly):
    launchdarkly.set_flag("bot", completion_flag())
    context = Context.create("user")

    async def main():
        ld_client = AsyncLDClient(launchdarkly.config(AsyncConfig))
        ai = AsyncLDAIClient(ld_client)
        await ai.completion_config("bot", context)
        async with ld_client:
            tracker = (await ai.completion_config("bot", context)).create_tracker()
            for _ in range(11_000):
                tracker.track_judge_result(SCORE)
            await ai.close()

    asyncio.run(main())
    assert len(launchdarkly.named("m")) == 11_000
    assert len(launchdarkly.named("$ld:ai:sdk:info")) == 1


def test_base_config_is_still_readable(launchdarkly):
    """This fails if the base SDK renames the private attribute."""
    config, async_config = launchdarkly.config(), launchdarkly.config(AsyncConfig)
    with LDClient(config) as ld_client:
        assert get_base_config(ld_client) is config
    assert get_base_config(AsyncLDClient(async_config)) is async_config
    assert get_base_config(object()) is None


@pytest.mark.parametrize("value", [date(2000, 1, 1), {"scores": [float("nan")]}, {1, 2}])
@pytest.mark.parametrize("is_multi", [False, True])
def test_non_json_context_attribute_drops_no_score(launchdarkly, value, is_multi):
    launchdarkly.set_flag("bot", completion_flag())
    context = Context.builder("odd").set("a/b", value).set("tier", "gold").build()
    if is_multi:
        context = Context.create_multi(context, Context.create("shop", "org"))
    with LDClient(launchdarkly.config()) as ld_client:
        ai = LDAIClient(ld_client)
        for user in (USER, context, USER):
            ai.completion_config("bot", user).create_tracker().track_judge_result(SCORE)
    assert len(launchdarkly.named("m")) == 3
    assert "gold" in str(launchdarkly.named("m")[1]["context"])


def test_sustained_burst_drops_no_score_when_posts_take_two_seconds(launchdarkly):
    launchdarkly.set_flag("bot", completion_flag())
    launchdarkly.latency = 2
    with LDClient(launchdarkly.config()) as ld_client:
        ai = LDAIClient(ld_client)
        started_at = time.monotonic()
        for index in range(12_000):
            if index % 30 == 0:  # Load generation at 3,000 requests a second.
                time.sleep(max(0, started_at + index / 3000 - time.monotonic()))
            tracker = ai.completion_config("bot", Context.create(f"u{index}")).create_tracker()
            tracker.track_metrics(RUN)
            tracker.track_judge_result(SCORE)
    assert len(launchdarkly.named("m")) == 12_000
    assert len(launchdarkly.named("$ld:ai:tokens:total")) == 12_000


@pytest.mark.parametrize("status", [202, 503, 401])
def test_post_scores_reports_whether_they_were_accepted(launchdarkly, status):
    launchdarkly.status = status
    loss_count = get_event_loss_count()
    context = Context.builder("user").set("email", "a@example.com").build()
    with LDClient(launchdarkly.config(private_attributes=["email"])) as ld_client:
        was_accepted = BlockingSink.for_client(ld_client).post_scores(
            context, {"runId": "r"}, [SCORE]
        )
        event = launchdarkly.named("m")[0]
    assert was_accepted is (status == 202)
    assert event["data"] == {"runId": "r", "judgeConfigKey": "j"}
    assert "email" not in event["context"]
    assert (get_event_loss_count() > loss_count) is not was_accepted

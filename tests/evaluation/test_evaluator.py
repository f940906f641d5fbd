import asyncio
import math
import threading

import pytest

from ldai import EvaluationError, Evaluator, MisuseError, Priority, Sample, chat_runner
from ldai.testing import AsyncScriptedRunner, Delayed, ScriptedRunner
from tests.evaluation.clock import advance_clock_when, throttle_call
from tests.support.helpers import list_run_event_names, make_verdict_reply, run_script, wait_until


def test_judges_run_concurrently_and_results_keep_their_order(make_judge, call):
    barrier = threading.Barrier(50)

    class Awaiting:
        async def run(self, input, output_type=None):
            while barrier.n_waiting < 49:
                await asyncio.sleep(0.001)
            barrier.wait()
            return make_verdict_reply(1)

    def make_waiter(n):
        return ScriptedRunner(lambda _: (barrier.wait(20), n / 100)[1])

    judges = [make_judge(Awaiting()), *(make_judge(make_waiter(n)) for n in range(49))]
    results = call(Evaluator(judges).evaluate, "q", "a")
    assert [result.score for result in results] == [1, *(n / 100 for n in range(49))]


def test_one_failure_does_not_affect_other_results(make_judge, scripted, call, monkeypatch):
    replies, finished = [Delayed(math.inf), 0.5, OSError("down"), "prose"], {}
    advance_clock_when(monkeypatch, lambda: len(finished) >= 3)
    evaluator = Evaluator([make_judge(scripted(reply)) for reply in replies], timeout=0.02)
    results = call(
        evaluator.evaluate_sample, Sample("q", "a"), on_indexed_result=finished.setdefault
    )
    assert finished == dict(enumerate(results))
    assert [(result.score, result.error_kind) for result in results] == [
        (None, "timeout"),
        (0.5, None),
        (None, "runner"),
        (None, "verdict"),
    ]


def test_an_abandoned_call_records_no_late_success(kit, make_judge, call, monkeypatch):
    release, threads = threading.Event(), []
    advance_clock_when(monkeypatch, lambda: threads)
    runner = ScriptedRunner(
        lambda _: (threads.append(threading.current_thread()), release.wait(), 1)[2]
    )
    [result] = call(Evaluator([make_judge(runner)], timeout=0.05).evaluate, "q", "a")
    release.set()
    threads[0].join()
    assert result.error_kind == "timeout"
    assert list_run_event_names(kit) == ["duration:total", "generation:error"]


def test_the_deadline_holds_if_a_runner_ignores_cancellation(kit, make_judge, call):
    class IgnoresCancellation:
        async def run(self, input, output_type=None):
            try:
                await asyncio.sleep(math.inf)
            except asyncio.CancelledError:
                await asyncio.sleep(math.inf)

    [result] = call(Evaluator([make_judge(IgnoresCancellation())], timeout=0.05).evaluate, "q", "a")
    assert result.error_kind == "timeout"


def test_a_decorated_async_runner_is_cancelled_too(make_judge, call, monkeypatch):
    started, cancelled = threading.Event(), threading.Event()
    advance_clock_when(monkeypatch, started.is_set)

    async def hang():
        try:
            started.set()
            await asyncio.sleep(math.inf)
        finally:
            cancelled.set()

    decorated = type("Decorated", (), {"run": lambda *_: hang()})()
    call(Evaluator([make_judge(decorated)], timeout=0.02).evaluate, "q", "a")
    assert cancelled.wait(20)


def test_a_sync_deadline_holds_if_a_runner_blocks_its_loop(make_judge):
    release = threading.Event()
    judge = make_judge(AsyncScriptedRunner(lambda _: release.wait()))
    [result] = Evaluator([judge], timeout=0.05).evaluate("q", "a")
    release.set()
    assert result.error_kind == "timeout"


def test_hung_judges_share_one_timeout_and_do_not_block_exit():
    # A hundred timeouts in turn, or a join at exit, would outlast the limit on this process.
    source = """
        import asyncio, math
        from ldai import Evaluator
        from ldai.testing import *
        kit = Kit({f"j{n}": judge_flag() for n in range(50)})
        runners = ScriptedRunner(Delayed(math.inf)), AsyncScriptedRunner(Delayed(math.inf))
        make = lambda n: kit.ai.create_judge(f"j{n}", kit.context, runner=runners[n % 2])
        hung = Evaluator(map(make, range(50)), timeout=1)
        for results in hung.evaluate("q", "a"), asyncio.run(hung.evaluate_async("q", "a")):
            assert [r.judge_config_key for r in results] == [f"j{n}" for n in range(50)]
            assert {r.error_kind for r in results} == {"timeout"}
    """
    run_script(source, timeout=90)


def test_abandoned_threads_are_capped_per_key_until_they_end(make_judge, call):
    release = threading.Event()
    runner = ScriptedRunner(lambda _: float(release.wait()))
    hung_judge = make_judge(runner, f"stuck-{call.is_async}")
    call(Evaluator([hung_judge] * 64, timeout=0.05).evaluate, "q", "a")
    rejected, other = call(
        Evaluator([hung_judge, make_judge(ScriptedRunner(1))]).evaluate, "q", "a"
    )
    assert "too many earlier calls" in rejected.error_message
    wait_until(lambda: len(runner.calls) >= 64)
    assert (len(runner.calls), other.score) == (64, 1)
    release.set()
    wait_until(lambda: call(Evaluator([hung_judge]).evaluate, "q", "a")[0].success)


def test_all_criteria_share_one_sampling_value(make_judge):
    evaluator = Evaluator([make_judge(AsyncScriptedRunner(1), sampling_rate=0.5) for _ in range(3)])
    patterns = {tuple(r.sampled for r in evaluator.evaluate("q", "a")) for _ in range(60)}
    assert patterns == {(True,) * 3, (False,) * 3}


def test_strict_raises_after_all_criteria_finish(make_judge, scripted, call):
    judges = [make_judge(scripted(OSError("PRIVATE"))), make_judge(scripted(Delayed(0.05, 0.5)))]
    with pytest.raises(
        EvaluationError, match=r"1 of 2 criteria failed: accuracy \(runner\)$"
    ) as caught:
        call(Evaluator(judges, strict=True).evaluate, "q", "a")
    assert [result.score for result in caught.value.results] == [None, 0.5]
    assert "PRIVATE" not in repr(caught.value)
    skipped = make_judge(scripted(1), sampling_rate=0)
    assert not call(Evaluator([skipped], strict=True).evaluate, "q", "a")[0].sampled


def test_cancelling_waits_for_async_judges_to_clean_up(make_judge):
    started, cleaned = asyncio.Event(), []

    class CleansUp:
        async def run(self, input, output_type=None):
            try:
                started.set()
                await asyncio.sleep(math.inf)
            finally:
                await asyncio.sleep(0.01)
                cleaned.append(True)

    async def cancel_midway():
        task = asyncio.create_task(Evaluator([make_judge(CleansUp())]).evaluate_async("q", "a"))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert cleaned == [True]

    asyncio.run(cancel_midway())


def test_invalid_arguments_are_rejected(call):
    assert call(Evaluator.noop().evaluate, "q", "a") == []
    with pytest.raises(MisuseError, match="create_judge gives None"):
        Evaluator([None])
    with pytest.raises(ValueError, match="timeout"):
        Evaluator([], timeout=math.nan)


def make_cancellable_judge(make_judge, function):
    runner = chat_runner(function)
    runner.stops_when_cancelled = True
    return make_judge(runner)


@pytest.mark.parametrize("priority", list(Priority))
def test_a_lone_cancellable_call_keeps_its_deadline_in_the_callers_task(
    kit, make_judge, monkeypatch, priority
):
    is_background, is_throttled, tasks = priority is Priority.BACKGROUND, threading.Event(), []
    advance_clock_when(monkeypatch, is_throttled.is_set)

    async def run_throttled(request):
        tasks.append(asyncio.current_task())
        with throttle_call(is_throttled):
            await asyncio.sleep(0.1 if is_background else math.inf)
        return '{"score": 1}'

    async def main():
        evaluator = Evaluator(make_cancellable_judge(make_judge, run_throttled), timeout=0.02)
        [result] = await evaluator.evaluate_sample_async(Sample("q", "a"), priority=priority)
        assert tasks == [asyncio.current_task()] and not tasks[0].cancelling()
        return result

    expected = (None, "generation:success") if is_background else ("timeout", "generation:error")
    assert (asyncio.run(main()).error_kind, list_run_event_names(kit)[-1]) == expected


def test_a_cancellable_calls_own_timeout_and_cancellation_are_not_the_deadline(make_judge):
    async def time_out(request):
        raise TimeoutError("socket")

    async def cancel_caller(request):
        asyncio.current_task().cancel()
        await asyncio.sleep(math.inf)

    def evaluate(function):
        judge = make_cancellable_judge(make_judge, function)
        return asyncio.run(judge.evaluate_async("q", "a", timeout=math.inf))

    assert evaluate(time_out).error_message == "TimeoutError: socket"
    with pytest.raises(asyncio.CancelledError):
        evaluate(cancel_caller)


@pytest.mark.parametrize("stops_when_cancelled", [False, True])
def test_a_background_runners_own_cancellation_is_a_failure(
    make_judge, scripted, call, stops_when_cancelled
):
    runner = scripted(asyncio.CancelledError())
    runner.stops_when_cancelled = stops_when_cancelled
    evaluator = Evaluator(make_judge(runner))
    [result] = call(evaluator.evaluate_sample, Sample("q", "a"), priority=Priority.BACKGROUND)
    assert result.error_message == "the check was cancelled from within"


def test_cancelling_a_background_evaluation_propagates(make_judge):
    async def cancel_caller(request):
        asyncio.current_task().cancel()
        await asyncio.sleep(math.inf)

    evaluator = Evaluator(make_cancellable_judge(make_judge, cancel_caller))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(evaluator.evaluate_sample_async(Sample("q", "a"), priority=Priority.BACKGROUND))

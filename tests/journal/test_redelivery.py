import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
from ldclient import Context, LDClient
from ldclient.async_client import AsyncLDClient
from ldclient.async_config import AsyncConfig

from ldai import AsyncLDAIClient, EvaluationJob, LDAIClient, MisuseError, RunError
from ldai._background import run_job
from ldai.journal import Journal
from ldai.testing import Kit, ScriptedRunner, completion_flag, judge_flag
from tests.support.helpers import wait_until
from tests.support.journal import lock_database, read_stored_outputs, read_stored_responses

FLAGS = {"bot": completion_flag(), **{key: judge_flag(metric_key=key) for key in "ab"}}


class SimulatedCrash(BaseException):
    pass


@pytest.fixture
def runners():
    return {"a": ScriptedRunner(0.25, 1), "b": ScriptedRunner(0.5, 1)}


@pytest.fixture
def worker(runners):
    with Kit(FLAGS, runner_factory=lambda config: runners[config.key]) as kit:
        yield kit


@pytest.fixture
def load_job(worker):
    tracker = worker.ai.completion_config("bot", worker.context).create_tracker()
    job = EvaluationJob.create(["a", "b"], worker.context, "q", "text", tracker=tracker)
    return lambda: EvaluationJob.from_json(job.to_json())


@pytest.fixture(params=["journal", "memory"])
def optional_journal(request):
    return request.getfixturevalue("journal") if request.param == "journal" else None


def get_recorded_scores(worker):
    return worker.values("a") + worker.values("b")


def count_calls(runners):
    return [len(runner.calls) for runner in runners.values()]


def test_redelivery_calls_no_model_and_records_nothing(worker, load_job, runners, path, call):
    responses, results = [], []
    for _ in range(2):
        with Journal(path) as journal:
            results.append(
                call(worker.ai.run_job, load_job(), journal=journal, on_judged=responses.append)
            )
    assert results[0] == results[1] and len(responses) == 1
    assert (get_recorded_scores(worker), count_calls(runners), read_stored_outputs(path)) == (
        [0.25, 0.5],
        [1, 1],
        ["text"],
    )


def test_close_leaves_no_transaction_open(worker, load_job, path):
    """A job commits on its own thread, which can empty the queue while the writer is busy."""
    is_writing, is_finished = threading.Event(), threading.Event()

    def pause_writer(connection):
        if threading.current_thread().name == "ldai-journal" and not is_writing.is_set():
            is_writing.set()
            time.sleep(0.5)  # Its length decides only whether a fault is detected.
            is_finished.set()

    sqlalchemy.event.listen(sqlalchemy.Engine, "engine_connect", pause_writer)
    try:
        with Journal(path) as journal:
            worker.ai.run_job(load_job(), journal=journal)
            assert is_writing.wait(60)
        assert is_finished.is_set() and list(path.parent.iterdir()) == [path]
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "engine_connect", pause_writer)


def test_retry_runs_only_failed_judge(worker, load_job, runners, journal, path, call):
    runners["b"] = ScriptedRunner(OSError(), 0.5)
    assert [r.score for r in call(worker.ai.run_job, load_job(), journal=journal)] == [0.25, None]
    assert [r.score for r in call(worker.ai.run_job, load_job(), journal=journal)] == [0.25, 0.5]
    assert (get_recorded_scores(worker), count_calls(runners)) == ([0.25, 0.5], [1, 2])
    assert [result.score for result in read_stored_responses(path)[0].results] == [0.25, 0.5]


def test_concurrent_workers_record_one_score(worker, load_job, runners, path):
    barrier, scores = threading.Barrier(4), [0.1, 0.2, 0.3, 0.4]

    def pop_score(_):
        barrier.wait(60)
        return scores.pop()

    def deliver_job(_):
        with Journal(path) as journal:
            return worker.ai.run_job(load_job(), journal=journal)[0].score

    runners["a"] = ScriptedRunner(pop_score)
    with ThreadPoolExecutor(4) as pool:
        returned = list(pool.map(deliver_job, range(4)))
    assert returned == worker.values("a") * 4 and len(worker.values("b")) == 1
    assert read_stored_responses(path)[0].results[0].score == returned[0]


def test_concurrent_duplicate_jobs_score_once(worker, optional_journal):
    journal = optional_journal
    config = worker.ai.completion_config("bot", worker.context)
    trackers = [config.create_tracker() for _ in range(40)]
    jobs = [EvaluationJob.create("a", worker.context, "q", "a", tracker=t) for t in trackers]

    async def main():
        await asyncio.gather(*(worker.ai.run_job_async(job, journal=journal) for job in jobs * 2))

    asyncio.run(main())
    assert len(worker.values("a")) == 40


def test_crash_before_sending_loses_no_score(worker, load_job, runners, journal, monkeypatch, call):
    def raise_crash(*_):
        raise SimulatedCrash

    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(worker.ld_client, "track", lambda name, *_: name in "ab" and raise_crash())
        worker.ai.run_job(load_job(), journal=journal)
    assert get_recorded_scores(worker) == []
    monkeypatch.setattr(run_job, "CLAIM_TIMEOUT_SECONDS", 0.05)
    call(worker.ai.run_job, load_job(), journal=journal)
    assert (get_recorded_scores(worker), count_calls(runners)) == ([0.25, 0.5], [1, 1])


def test_finished_score_is_kept_when_delivery_hangs(worker, load_job, runners, journal, path):
    async def start_and_cancel():
        task = asyncio.create_task(worker.ai.run_job_async(load_job(), journal=journal))
        await asyncio.to_thread(wait_until, lambda: read_stored_responses(path))
        task.cancel()

    hung = threading.Event()
    runners["b"] = ScriptedRunner(lambda _: hung.wait(60) and 0.5)
    asyncio.run(start_and_cancel())
    hung.set()
    worker.ai.run_job(load_job(), journal=journal)
    assert (get_recorded_scores(worker), len(runners["a"].calls)) == ([0.25, 0.5], 1)


def test_unreachable_database_loses_no_score(worker, load_job, closed_port, call, caplog):
    journal = Journal(f"postgresql://me@127.0.0.1:{closed_port}/db")
    for _ in range(2):
        assert [r.score for r in call(worker.ai.run_job, load_job(), journal=journal)] == [
            0.25,
            0.5,
        ]
    assert get_recorded_scores(worker) == [0.25, 0.5] and journal.stats.pending == 1
    journal.close(0)


def test_locked_database_is_updated_later(worker, load_job, path, monkeypatch, call):
    monkeypatch.setattr(run_job, "CLAIM_TIMEOUT_SECONDS", 0)
    with Journal(path) as journal, lock_database(path), monkeypatch.context() as patch:
        patch.setattr(run_job, "DATABASE_TIMEOUT_SECONDS", 0.05)
        call(worker.ai.run_job, load_job(), journal=journal)
        assert get_recorded_scores(worker) == [0.25, 0.5]
    with Journal(path) as journal:
        call(worker.ai.run_job, load_job(), journal=journal)
    assert (get_recorded_scores(worker), read_stored_outputs(path)) == ([0.25, 0.5], ["text"])


def test_redelivery_after_forget_restores_nothing(worker, load_job, journal, path):
    worker.ai.run_job(load_job(), journal=journal)
    assert journal.forget(worker.context.key) == 1
    worker.ai.run_job(load_job(), journal=journal)
    assert journal.flush() and (get_recorded_scores(worker), read_stored_responses(path)) == (
        [0.25, 0.5],
        [],
    )


def test_job_without_run_can_be_forgotten(worker, journal):
    worker.ai.run_job(EvaluationJob.create("a", Context.create("ada"), "q", "a"), journal=journal)
    assert journal.forget("ada") == 1


def test_path_is_rejected_as_journal(worker, load_job):
    with pytest.raises(MisuseError, match="must be a Journal, got str"):
        worker.ai.run_job(load_job(), journal="journal.db")


def test_async_client_returns_after_delivery(launchdarkly, load_job, runners, journal):
    for key, payload in FLAGS.items():
        launchdarkly.set_flag(key, payload)

    async def main():
        ld_client = AsyncLDClient(launchdarkly.config(AsyncConfig))
        await ld_client.start()
        async with AsyncLDAIClient(ld_client, runner_factory=lambda c: runners[c.key]) as ai:
            await ai.run_job(load_job(), journal=journal)
            at_return = len(launchdarkly.named("a"))
            await ai.run_job(load_job(), journal=journal)
        await ld_client.close()
        return at_return

    assert asyncio.run(main()) == len(launchdarkly.named("a")) == 1


def test_redelivery_without_journal_records_once(worker, load_job, runners, call):
    runners["b"] = ScriptedRunner(OSError(), 0.5)
    scores = [[r.score for r in call(worker.ai.run_job, load_job())] for _ in range(3)]
    assert scores == [[0.25, None], [0.25, 0.5], [0.25, 0.5]]
    assert (get_recorded_scores(worker), count_calls(runners)) == ([0.25, 0.5], [1, 2])


def test_not_applicable_verdict_is_not_retried(worker, load_job, runners, optional_journal):
    flag = judge_flag(metric_key="a")
    flag["model"]["custom"] = {"scale": {"yes": 1, "no": 0, "n/a": None}}
    worker.set_flag("a", flag)
    runners["a"] = ScriptedRunner({"score": "n/a", "reasoning": "No claim."})
    for _ in range(2):
        assert worker.ai.run_job(load_job(), journal=optional_journal)[0].not_applicable
    assert (get_recorded_scores(worker), count_calls(runners)) == ([0.5], [1, 1])


@pytest.mark.parametrize("is_async", [False, True])
def test_rejected_scores_raise_and_are_sent_by_next_delivery(
    launchdarkly, load_job, runners, optional_journal, is_async
):
    for key, payload in FLAGS.items():
        launchdarkly.set_flag(key, payload)
    with LDClient(launchdarkly.config()) as ld_client:
        ai = LDAIClient(ld_client, runner_factory=lambda config: runners[config.key])
        launchdarkly.status = 503
        responses = []
        options = {"journal": optional_journal, "on_judged": responses.append}
        with pytest.raises(RunError, match="did not accept 2 scores") as raised:
            if is_async:
                asyncio.run(ai.run_job_async(load_job(), **options))
            else:
                ai.run_job(load_job(), **options)
        assert (raised.value.cause, len(responses)) == ("unavailable", 1)
        launchdarkly.status = 202
        launchdarkly.events.clear()
        for _ in range(2):
            ai.run_job(load_job(), journal=optional_journal)
    assert [event["metricValue"] for event in launchdarkly.named("a")] == [0.25]
    assert count_calls(runners) == [1, 1]

"""Guardrails, sessions, health, the application's event loop, and unfinished jobs."""

import asyncio
import math
import threading

import pytest
from ldclient import Context

from ldai import (
    BackgroundEvaluator,
    EvaluationJob,
    Evaluator,
    JudgeResult,
    JudgeStats,
    MisuseError,
    RunError,
)
from ldai.checks import Contains
from ldai.journal import Journal
from ldai.rubrics import Rubric
from ldai.testing import (
    AsyncScriptedRunner,
    Delayed,
    Kit,
    ScriptedRunner,
    completion_flag,
    judge_flag,
)
from tests.support.helpers import wait_until

ACCURACY, TONE = "$ld:ai:judge:accuracy", "$ld:ai:judge:tone"


@pytest.fixture
def tracker(kit):
    return kit.ai.completion_config("bot", kit.context).create_tracker()


@pytest.fixture
def journal(tmp_path):
    with Journal(tmp_path / "journal.db") as journal:
        yield journal


@pytest.mark.parametrize("is_attached", [False, True])
def test_guardrail_result_is_recorded_and_stored_once(
    kit, make_judge, tracker, journal, is_attached
):
    runner = ScriptedRunner(0.75)
    guardrail = make_judge(runner, lower_is_better=True, threshold=0.2)
    judges = [make_judge(ScriptedRunner(1), "tone"), *[guardrail] * is_attached]
    with BackgroundEvaluator(journal=journal) as background:
        result = guardrail.evaluate("q", "a", timeout=20)
        assert background.submit(judges, "q", "a", tracker=tracker, results=[result])
    assert (kit.values(ACCURACY), kit.values(TONE), len(runner.calls)) == ([0.75], [1], 1)
    [response] = journal.find_responses()
    assert response.results[0] == result and result.passed is False
    assert background.get_judge_stats()["accuracy"].scored == 1


@pytest.mark.parametrize("options", [{}, {"max_tokens_per_hour": 0}], ids=["sampling", "budget"])
def test_guardrail_result_is_stored_when_no_judge_runs(kit, make_judge, tracker, journal, options):
    judge = make_judge(ScriptedRunner(1), sampling_rate=len(options))
    result = JudgeResult(metric_key="review", success=True, score=0.7)
    with BackgroundEvaluator(journal=journal, **options) as background:
        assert background.submit(judge, "q", "a", tracker=tracker, results=[result])
    assert (kit.values("review"), kit.values(ACCURACY)) == ([0.7], [])
    assert [r.score for r in journal.find_responses()[0].results] == [0.7]


def test_guardrail_score_is_recorded_when_queue_rejects_response(kit, make_judge, tracker):
    result = make_judge(ScriptedRunner(0.5)).evaluate("q", "a")
    with BackgroundEvaluator(max_pending_bytes=1) as background:
        assert not background.submit([], "q", "a", tracker=tracker, results=[result])
        with pytest.raises(MisuseError, match=r"results.*float"):
            background.submit([], "q", "a", tracker=tracker, results=[result, 0.5])
    assert kit.values(ACCURACY) == [0.5]


def test_guardrail_result_replaces_only_its_own_criterion_among_same_keys():
    criteria, judged = [Contains("x"), Contains("a")], []
    with BackgroundEvaluator(on_judged=judged.append) as background:
        background.submit(criteria, "q", "a", results=[criteria[1].evaluate("q", "a")])
    assert criteria[0].key == criteria[1].key
    assert (judged[0].criteria, [r.score for r in judged[0].results]) == (criteria, [0, 1])


def test_session_id_is_default_sampling_key(kit, make_judge):
    judge = make_judge(ScriptedRunner(1), sampling_rate=0.5)
    with BackgroundEvaluator() as background:
        for key in "abcdefghijkl":
            expected = judge.evaluate("q", "a", sampling_key=key).sampled
            assert background.submit(judge, "q", "a", session_id=key) is expected
            assert background.submit(judge, "q", "a", session_id="x", sampling_key=key) is expected
            job = EvaluationJob.create("j", kit.context, "", "", sampling_rate=0.5, session_id=key)
            assert job.sampled is expected


def test_judge_stats_account_for_every_submission(make_judge):
    background = BackgroundEvaluator(max_pending=2)
    for reply in (1, RunError("Denied.", "auth"), "no verdict"):
        background.submit(make_judge(AsyncScriptedRunner(reply)), "q", "a")
        background.flush()
    background.submit(make_judge(ScriptedRunner(1), sampling_rate=0), "q", "a")
    hung = make_judge(AsyncScriptedRunner(Delayed(math.inf)), "tone")
    for _ in range(3):
        background.submit(hung, "q", "a")
    accuracy, tone = background.get_judge_stats().values()
    assert (accuracy.scored, accuracy.skipped, accuracy.queue_depth) == (1, 1, 0)
    assert accuracy.failures == {"auth": 1, "verdict": 1} and accuracy.last_success_time
    assert tone == JudgeStats(dropped=1, queue_depth=2)
    background.close(0)
    assert background.get_judge_stats()["tone"] == JudgeStats(dropped=3)


def test_broken_attached_judge_is_counted_as_failed():
    flags = {"bot": completion_flag(judges={"accuracy": 1, "acuracy": 1}), "accuracy": judge_flag()}
    with Kit(flags, runner_factory=lambda config: 1 / 0) as kit, BackgroundEvaluator() as queue:
        queue.submit(kit.ai.completion_config("bot", kit.context).evaluator, "q", "a")
    assert (queue.stats.failed, queue.stats.skipped) == (1, 0)
    assert list(queue.get_judge_stats().values()) == [JudgeStats(failures={"config": 1})] * 2


def test_async_runner_and_callback_run_on_submitting_loop(kit, make_judge, tracker):
    loops = []

    async def record_loop(*_):
        loops.append(asyncio.get_running_loop())

    async def run(input, output_type):
        await record_loop()
        return '{"score": 1}'

    async def main():
        async with BackgroundEvaluator(on_judged=record_loop) as background:
            for _ in range(40):
                background.submit(make_judge(run), "q", "a", tracker=tracker)
        assert loops == [asyncio.get_running_loop()] * 80

    asyncio.run(main())
    assert len(kit.values(ACCURACY)) == 40


@pytest.mark.parametrize("blocks_loop", [False, True], ids=["loop ends", "loop blocks"])
def test_started_runner_moves_off_unavailable_loop(kit, make_judge, tracker, blocks_loop):
    background = BackgroundEvaluator()

    async def main():
        started = asyncio.Event()

        async def run(input, output_type):
            if not started.is_set():
                started.set()
                await asyncio.Future()
            return '{"score": 1}'

        background.submit(make_judge(run), "q", "a", tracker=tracker)
        await started.wait()
        assert not blocks_loop or background.flush()

    asyncio.run(main())
    assert background.close() and kit.values(ACCURACY) == [1]


def test_unfinished_job_completes_response_on_worker(kit, make_judge, tracker, journal, caplog):
    flags = {"tone": judge_flag("{{topic}}", metric_key=TONE)}
    kit.set_flag("tone", flags["tone"])
    runner = AsyncScriptedRunner(Delayed(math.inf))
    hung = kit.ai.create_judge("tone", kit.context, variables={"topic": "tax"}, runner=runner)
    judges = Evaluator([make_judge(ScriptedRunner(1)), hung])
    background = BackgroundEvaluator(journal=journal)
    background.submit(judges, "q", "a", tracker=tracker, session_id="s")
    background.submit([hung, Contains("a")], "q", "a", workspace=".")
    wait_until(lambda: kit.values(ACCURACY))
    assert background.get_unfinished_jobs() == [] and not background.close(0)
    [job] = background.get_unfinished_jobs()
    assert job.judges == {"tone": True} and "cannot be carried by a job" in caplog.text

    def echo_rubric(config):
        return ScriptedRunner({"score": 0.5, "reasoning": config.messages[0].content})

    with Kit(flags, runner_factory=echo_rubric) as worker:
        worker.ai.run_job(EvaluationJob.from_json(job.to_json()), journal=journal)
    assert worker.events[-1].data["runId"] == tracker.run_data["runId"]
    [response] = journal.find_responses(session_id="s")
    assert [r.score for r in response.results] == [1, 0.5]
    assert response.results[1].reasoning == "tax"


@pytest.mark.parametrize(
    "options", [{"scale": [1, 5]}, {"threshold": 0.9}, {"lower_is_better": True}], ids=str
)
def test_unfinished_jobs_omit_judges_defined_in_code(make_judge, caplog, options):
    runner = AsyncScriptedRunner(Delayed(math.inf))
    judges = [make_judge(runner, **options), Rubric("Polite?", key="tone").judge(runner=runner)]
    background = BackgroundEvaluator()
    background.submit(judges, "q", "a")
    background.close(0)
    assert background.get_unfinished_jobs() == [] and "['accuracy', 'tone']" in caplog.text


def test_unfinished_job_omits_judges_with_other_variables_or_context(kit, tracker, caplog):
    runner = AsyncScriptedRunner(Delayed(math.inf))
    judges = []
    for key in ("a1", "a2", "b"):
        kit.set_flag(key, judge_flag("{{topic}}"))
        judges.append(
            kit.ai.create_judge(key, kit.context, variables={"topic": key[0]}, runner=runner)
        )
    judges.append(kit.ai.create_judge("accuracy", Context.create("other"), runner=runner))
    background = BackgroundEvaluator()
    background.submit(judges, "q", "a", tracker=tracker)
    background.close(0)
    [job] = background.get_unfinished_jobs()
    assert (list(job.judges), job.lookup_variables) == (["a1", "a2"], {"topic": "a"})
    assert "['accuracy', 'b']" in caplog.text


def test_queued_rubric_judge_is_redacted_after_its_client_closes():
    is_released = threading.Event()
    runner = ScriptedRunner(lambda _: float(is_released.wait(60)))
    judge = Rubric("Is it polite?", key="polite").judge(runner=runner)
    with BackgroundEvaluator(concurrency=1) as background:
        with Kit(redact=lambda text: text.replace("SECRET", "[card]")):
            for _ in range(2):
                background.submit(judge, "My card is SECRET.", "Thanks.")
        is_released.set()
    assert ["[card]" in call.input for call in runner.calls] == [True, True]


def test_variables_changed_after_submit_are_judged_as_submitted():
    is_released, responses, search = threading.Event(), [], {"hits": []}
    runner = ScriptedRunner(lambda _: float(is_released.wait(60)))
    judge = Rubric("Does it use {{search.hits}}?", key="uses").judge(runner=runner)
    with BackgroundEvaluator(concurrency=1, on_judged=responses.append) as background:
        for hit in "ab":
            search["hits"].append(hit)
            background.submit(judge, "Q", "A", variables={"search": search})
        search["hits"].clear()
        is_released.set()
    assert [r.sample.variables["search"]["hits"] for r in responses] == [["a"], ["a", "b"]]

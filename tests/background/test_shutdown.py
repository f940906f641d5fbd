"""What `close`, `shutdown` and the exit handler wait for, and what an interrupt keeps."""

import logging
import math
import threading

import pytest
from ldclient import Context, LDClient

from ldai import BackgroundEvaluator, LDAIClient
from ldai.journal import Journal
from ldai.testing import AsyncScriptedRunner, Delayed, ScriptedRunner, judge_flag
from tests.support.helpers import run_script, wait_until
from tests.support.journal import read_stored_responses

ACCURACY = "$ld:ai:judge:accuracy"


@pytest.fixture
def is_waiting(monkeypatch):
    """An event that is set once `close` waits for running judgments, which it does at once."""
    monkeypatch.setattr("ldai._background.dispatcher.DRAIN_TIMEOUT_SECONDS", 0)
    event = threading.Event()

    def set_event(record):
        if "Shutdown waits" in record.msg:
            event.set()
        return True

    logging.getLogger("ldai").addFilter(set_event)
    yield event
    logging.getLogger("ldai").removeFilter(set_event)


def test_close_waits_for_running_judgments_only(kit, make_judge, call, is_waiting):
    tracker = kit.ai.completion_config("bot", kit.context).create_tracker()
    runner = ScriptedRunner(lambda _: float(is_waiting.wait(60)))
    background = BackgroundEvaluator(concurrency=2)
    for number in range(5):
        background.submit(make_judge(runner), "q", str(number), tracker=tracker)
    wait_until(lambda: len(runner.calls) == 2)
    assert not call(background.close)
    assert kit.values(ACCURACY) == [1, 1]
    assert [job.output for job in background.get_unfinished_jobs()] == ["2", "3", "4"]


def test_finished_scores_are_stored_while_close_waits(make_judge, tmp_path, is_waiting):
    path = tmp_path / "journal.db"
    # It answers only once the other judge's score would survive a SIGKILL.
    slow = ScriptedRunner(lambda _: bool(wait_until(lambda: read_stored_responses(path))) * 0.5)
    with Journal(path) as journal, BackgroundEvaluator(journal=journal) as background:
        background.submit([make_judge(ScriptedRunner(1)), make_judge(slow, "tone")], "q", "a")
        wait_until(lambda: slow.calls)
    assert [result.score for result in read_stored_responses(path)[0].results] == [1, 0.5]


def test_keyboard_interrupt_in_with_block_does_not_wait_for_judgments(
    make_judge, is_waiting, monkeypatch
):
    monkeypatch.setattr("ldai._background.evaluator.INTERRUPTED_TIMEOUT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt), BackgroundEvaluator() as background:
        background.submit(make_judge(AsyncScriptedRunner(Delayed(math.inf))), "q", "a")
        raise KeyboardInterrupt
    assert background.stats.dropped == 1 and not is_waiting.is_set()


def test_shutdown_judges_stores_and_delivers(launchdarkly, tmp_path, call):
    launchdarkly.set_flag("accuracy", judge_flag())
    ai, user = LDAIClient(LDClient(launchdarkly.config())), Context.create("u")
    background = BackgroundEvaluator(journal=Journal(tmp_path / "journal.db"))
    judge = ai.create_judge("accuracy", user, runner=AsyncScriptedRunner(Delayed(0.05, 0.5)))
    for _ in range(20):
        tracker = ai.completion_config("bot", user).create_tracker()
        background.submit(judge, "q", "a", tracker=tracker)
    call(ai.shutdown, 60)
    assert len(launchdarkly.named(ACCURACY)) == 20
    assert len(read_stored_responses(tmp_path / "journal.db")) == 20
    assert not background.submit(judge, "q", "a")


# One judge has scored, and the other would hold the process for longer than `run_script` allows.
APP_WITH_HUNG_JUDGE = """
    import atexit, logging, math, os, signal, sys, threading
    atexit.register(os._exit, 0)  # It runs last.
    from ldclient import Config, Context, LDClient
    from ldai import BackgroundEvaluator, Evaluator, LDAIClient
    from ldai._background import dispatcher
    from ldai.journal import Journal
    from ldai.testing import AsyncScriptedRunner, Delayed, ScriptedRunner

    dispatcher.DRAIN_TIMEOUT_SECONDS = 0
    url, user, has_score = os.environ["LD_URL"], Context.create("u"), threading.Event()
    ai = LDAIClient(LDClient(Config("key", stream_uri=url, events_uri=url), start_wait=30))
    journal = Journal(os.environ["JOURNAL"])
    background = BackgroundEvaluator(journal=journal, on_result=lambda _: has_score.set())
    runners = {"accuracy": ScriptedRunner(1), "hung": AsyncScriptedRunner(Delayed(math.inf))}
    judges = [ai.create_judge(key, user, runner=runner) for key, runner in runners.items()]
    tracker = ai.completion_config("bot", user).create_tracker()
    background.submit(Evaluator(judges, timeout=600), "q", "a", tracker=tracker)
    has_score.wait()

    def send_when_waiting(number):
        logging.getLogger("ldai").addFilter(
            lambda record: "Shutdown waits" not in record.msg or signal.raise_signal(number)
        )

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
"""


@pytest.mark.parametrize(
    "ending",
    [
        "raise KeyboardInterrupt",
        "send_when_waiting(signal.SIGINT)",
        "send_when_waiting(signal.SIGTERM); signal.raise_signal(signal.SIGTERM)",
        "send_when_waiting(signal.SIGINT); ai.shutdown()",
    ],
    ids=["SIGINT", "SIGINT during exit", "second SIGTERM", "SIGINT during shutdown"],
)
def test_interrupted_exit_keeps_finished_scores(launchdarkly, tmp_path, ending):
    for key in ("accuracy", "hung"):
        launchdarkly.set_flag(key, judge_flag(metric_key=key))
    env = {"LD_URL": launchdarkly.url, "JOURNAL": str(tmp_path / "journal.db")}
    run_script(f"{APP_WITH_HUNG_JUDGE}    {ending}", env=env)
    assert [event["metricValue"] for event in launchdarkly.named("accuracy")] == [1]
    assert [result.score for result in read_stored_responses(env["JOURNAL"])[0].results] == [1]

import time
from datetime import UTC, datetime, timedelta

import pytest

from ldai import BackgroundEvaluator, DataError, FeedbackKind
from ldai.journal import Journal
from ldai.testing import ScriptedRunner, completion_flag
from tests.support.journal import make_judged_response, make_token, read_journal_files


def test_feedback_joins_response_in_either_order_once(kit, make_judge, journal):
    kit.set_flag("bot", completion_flag(version=7))
    early, late = (kit.ai.completion_config("bot", kit.context).create_tracker() for _ in "12")
    journal.add_feedback(early.resumption_token, FeedbackKind.Negative, "Wrong\0.")
    journal.add_feedback(early.resumption_token, "positive")
    with BackgroundEvaluator(journal=journal) as background:
        for tracker in (early, late):
            judge = make_judge(ScriptedRunner(1), threshold=0.9)
            background.submit(judge, "q", "a", tracker=tracker, session_id="chat")
    journal.add_feedback(early.resumption_token, "positive", "A repeat.")
    journal.add_feedback(late.resumption_token, "Positive")
    first, second = journal.find_responses(session_id="chat", config_version=7)
    assert (first.feedback, first.feedback_comment) == ("negative", "Wrong\0.")
    assert (second.feedback, second.feedback_comment) == ("positive", None)
    assert journal.find_responses(feedback=FeedbackKind.Negative) == [first]
    [result] = first.results
    assert (result.threshold, result.judge_fingerprint) == (0.9, judge.judge_fingerprint)


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        (("garbage", "negative"), "resumption_token"),
        ((make_token("r"), "meh"), "kind"),
        ((make_token("r"), "negative", 5), "comment"),
        ((make_token("r"), "negative", "x" * 100_001), "comment"),
    ],
    ids=["token", "kind", "comment type", "comment length"],
)
def test_invalid_feedback_names_parameter(journal, arguments, parameter):
    with pytest.raises(DataError, match=parameter):
        journal.add_feedback(*arguments)


def test_forget_erases_feedback_and_sessions(journal, path):
    for user in ("ada", "bob"):
        journal.add(make_judged_response(user=user, run_id=user, session_id=f"SESSION-{user}"))
        journal.add_feedback(make_token(user), "negative", f"COMMENT-{user}")
    journal.add_feedback(make_token("not sampled"), "negative", "COMMENT-ada, on another run")
    journal.flush()
    journal.forget("ada")
    assert [r.feedback_comment for r in journal.find_responses()] == ["COMMENT-bob"]
    assert b"-ada" not in read_journal_files(path)


def test_retention_deletes_feedback(path):
    with Journal(path) as journal:
        journal.add(make_judged_response(run_id="old", hours_ago=48))
        journal.add_feedback(make_token("old"), "negative", "COMMENT on an old response")
        journal.add_feedback(make_token("not sampled"), "negative", "UNMATCHED")
        added_time = time.time()
    with Journal(path, keep_days=1) as journal:
        journal.add(make_judged_response())
    assert b"COMMENT" not in read_journal_files(path) and b"UNMATCHED" in read_journal_files(path)
    with Journal(path, keep_days=(time.time() - added_time) / 86_400) as journal:
        journal.add(make_judged_response())
    assert b"UNMATCHED" not in read_journal_files(path)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, "abc"),
        ({"since": "2h"}, "bc"),
        ({"since": timedelta(hours=2), "until": "30m"}, "b"),
        ({"until": datetime(2000, 1, 1, tzinfo=UTC)}, ""),
        ({"judge": "tone"}, "c"),
        ({"config": ["search", "other"]}, "a"),
        ({"variation": "new", "config_version": [2, 3]}, "b"),
        ({"context_key": "user:bob"}, "c"),
        ({"session_id": "s" * 5000}, "b"),
        ({"worst": 2}, "cb"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_find_responses_filters(journal, filters, expected):
    metadata = {"variation_key": "new", "config_version": 2, "session_id": "s" * 5000}
    journal.add(make_judged_response(output="a", hours_ago=3, config_key="search"))
    journal.add(make_judged_response(output="b", hours_ago=1, **metadata))
    journal.add(make_judged_response(output="c", user="bob", scores={"tone": 0.0}))
    assert "".join(r.sample.output for r in journal.find_responses(**filters)) == expected

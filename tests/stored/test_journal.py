"""Journals and jobs of every released format version must load completely."""

import contextlib
import math
import shutil
import sqlite3
from pathlib import Path

import pytest

from ldai import DataError, EvaluationJob, TokenUsage, ToolCall
from ldai.journal import Journal
from ldai.testing import Kit, ScriptedRunner, judge_flag
from tests.support.journal import make_judged_response, read_stored_responses

STORED = Path(__file__).parent


def copy_journal(version, directory):
    return Path(shutil.copy(STORED / f"journal_{version}" / "journal.db", directory))


def load_job(version):
    return EvaluationJob.from_json((STORED / f"journal_{version}" / "job.json").read_text())


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_journal_v1_fixture_loads_all_fields(tmp_path, is_upgraded):
    path = copy_journal(1, tmp_path)
    if is_upgraded:
        Journal(path).close()
    first, second = read_stored_responses(path)
    assert (first.config_key, first.variation_key) == ("bot", "short")
    assert (first.model, first.provider) == ("gpt-5", "OpenAI")
    assert first.context_key == "org:acme:user:user-1"
    sample, [result] = first.sample, first.results
    assert sample.input.startswith("user: When is the café open?") and sample.output == "At ten."
    assert (sample.expected, sample.documents) == (("At nine.", "9:00"), ("We open at 9:00.",))
    assert sample.variables == {"shop": "Acme"}
    assert sample.tool_calls == (ToolCall("hours", {"day": 1}, "c1", "9:00"),)
    assert first.judges == [("accuracy", ("gpt-5", "OpenAI"))]
    assert (result.lower_is_better, result.score) == (False, 0.25)
    assert result.reasoning == "The shop opens at nine."
    assert result.tokens == TokenUsage(12, 10, 2, 4, 1)
    assert [(r.score, r.error_kind) for r in second.results] == [(None, "runner"), (0.9, None)]
    assert second.results[1].lower_is_better
    assert read_stored_responses(path, worst=2) == [second, first]
    assert read_stored_responses(path, feedback="negative", sessions=["s"]) == []
    is_unchanged = path.read_bytes() == (STORED / "journal_1/journal.db").read_bytes()
    assert is_unchanged is not is_upgraded


def test_upgraded_journal_holds_rows_of_both_versions(tmp_path):
    with Journal(copy_journal(1, tmp_path), keep_days=math.inf) as journal:
        journal.add(make_judged_response("user: plain\nassistant: text", session_id="s"))
        journal.add_feedback(load_job(1).resumption_token, "negative")
        [old] = journal.find_responses(feedback="negative")
        [new] = journal.find_responses(session_id="s")
    assert old.sample == load_job(1).sample and len(new.sample.history) == 1


def test_journal_v2_fixture_loads_all_fields(tmp_path):
    [response], job = read_stored_responses(copy_journal(2, tmp_path)), load_job(2)
    assert (response.id, response.sample) == (job.identity, job.sample)
    assert (response.session_id, response.config_version) == (job.session_id, 1) == ("chat-1", 1)
    assert (response.feedback, response.feedback_comment) == ("negative", "It opens at nine.")
    assert job.sample.tool_calls == (ToolCall("hours", {"day": 1}, "c1", "9:00"),)
    assert job.sample.media[0].data == b"\x89PNG\r\n\x1a\n"
    assert (job.lookup_variables, job.variables) == ({"policy": ["Be exact."]}, {"shop": "Acme"})
    [result] = response.results
    assert (result.score, result.threshold, result.passed) == (0.25, 0.7, False)
    assert len(result.judge_fingerprint) == 12


def test_later_version_is_rejected(tmp_path):
    path = copy_journal(1, tmp_path)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("UPDATE ldai_schema SET version = 99")
    for open_journal in (Journal, read_stored_responses):
        with pytest.raises(DataError, match="version 99; upgrade ldai"):
            open_journal(path)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_job_is_not_rescored_and_can_be_forgotten(tmp_path, version):
    job, runner = load_job(version), ScriptedRunner(1)
    with (
        Kit({"accuracy": judge_flag()}, runner_factory=lambda config: runner) as kit,
        Journal(copy_journal(version, tmp_path), keep_days=math.inf) as journal,
    ):
        for delivery in (job, EvaluationJob.from_json(job.to_json())):
            assert [result.score for result in kit.ai.run_job(delivery, journal=journal)] == [0.25]
        assert runner.calls == kit.values("$ld:ai:judge:accuracy") == []
        assert journal.forget("user-1") == 1

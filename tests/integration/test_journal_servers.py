"""The journal under real servers: each judged response is there once, whatever is killed."""

import asyncio
import collections
import contextlib
import json
import math
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest
import sqlalchemy

from ldai import DataError, EvaluationJob, MediaPart, Message
from ldai.journal import Journal
from ldai.testing import Kit, ScriptedRunner, completion_flag, judge_flag
from tests.integration.processes import (
    PostgreSQL,
    find_free_port,
    list_child_pids,
    run_process,
    wait_for_http,
)
from tests.support.helpers import ROOT, run_python, run_script, wait_until
from tests.support.journal import (
    make_judged_response,
    make_token,
    read_stored_outputs,
    read_stored_responses,
)
from tests.support.vendor import FakeVendor, reply_with_score
from tests.support.vendor_replies import FakeResponse

WEB = ROOT / "examples/web"
JUDGES = ("accuracy", "tone")


class FakeModel:
    """Answers the bot at once, and the judges unless it is paused."""

    def __init__(self):
        self.is_paused = False
        self.paused_count = 0

    async def answer(self, received):
        if received.output_mode == "prompt":
            return FakeResponse("Hello.")
        self.paused_count += self.is_paused
        while self.is_paused:
            await asyncio.sleep(0.01)
        return reply_with_score(0.75)


@pytest.fixture
def model():
    model = FakeModel()
    yield model
    model.is_paused = False


@pytest.fixture
def env(launchdarkly, model, tmp_path):
    bot = completion_flag(provider="OpenAI", judges=dict.fromkeys(JUDGES, 1))
    launchdarkly.set_flag("support-bot", bot)
    for key in JUDGES:
        launchdarkly.set_flag(key, judge_flag(metric_key=key, provider="Anthropic"))
    with FakeVendor(strict=False) as vendor:
        vendor.default = model.answer
        yield {
            **vendor.env(),
            "HOME": str(tmp_path),
            "PYTHONPATH": str(ROOT),
            "LAUNCHDARKLY_SDK_KEY": "key",
            "LAUNCHDARKLY_RELAY_URL": launchdarkly.url,
        }


@pytest.fixture(scope="module")
def postgres():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def url(postgres):
    """An empty database."""
    name = f"test_{os.urandom(4).hex()}"
    with psycopg.connect(postgres.url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return postgres.url(name)


def make_users(prefix, count):
    return [f"{prefix}{n}" for n in range(count)]


def list_stored_users(path_or_url):
    """The user of each response that has all its scores."""
    with contextlib.suppress(DataError):  # The first writer has yet to make the tables.
        complete = (
            r
            for r in read_stored_responses(path_or_url)
            if [result.score for result in r.results] == [0.75, 0.75]
        )
        return sorted(response.context_key for response in complete)
    return []


def list_scored_users(launchdarkly, judge):
    return sorted(event["context"]["key"] for event in launchdarkly.named(judge))


def test_gunicorn_workers_share_sqlite_file(launchdarkly, env, model, tmp_path):
    port, env["JOURNAL"] = find_free_port(), str(tmp_path / "journal.db")
    command = f"gunicorn --preload --workers 4 --bind 127.0.0.1:{port} django_bot:application"

    def chat(names):
        def send_question(user):
            http.get("/chat", params={"user": user, "question": "Hi?"}).raise_for_status()

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(send_question, names))
        return names

    with (
        run_process(sys.executable, "-m", *command.split(), env=env, cwd=WEB) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        wait_for_http(f"http://127.0.0.1:{port}/", server, 404)
        wait_until(lambda: len(list_child_pids(server)) == 4, 60)
        before = chat(make_users("before", 200))
        wait_until(lambda: list_stored_users(env["JOURNAL"]) == sorted(before), 60)
        model.is_paused = True
        during = chat(make_users("during", 40))
        os.kill(killed_pid := list_child_pids(server)[0], signal.SIGKILL)
        wait_until(lambda: len(set(list_child_pids(server)) - {killed_pid}) == 4, 60)
        after = chat(make_users("after", 100))
        server.terminate()  # While the judges are still at work.
        model.is_paused = False
        server.wait(40)
    # The killed worker never judged its share of `during`. All the rest were judged.
    stored_users = list_stored_users(env["JOURNAL"])
    assert len(stored_users) == len(set(stored_users)) == len(read_stored_responses(env["JOURNAL"]))
    assert {*before, *after} <= set(stored_users)
    assert set(stored_users) & set(during) == set(list_scored_users(launchdarkly, "tone")) & set(
        during
    )


def test_celery_workers_score_each_job_once(launchdarkly, env, model, postgres, url, tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    port, logs = find_free_port(), [tmp_path / "one.log", tmp_path / "two.log"]
    env |= {"REDIS_URL": f"redis://127.0.0.1:{port}/0", "JOURNAL": url}
    redis = f"redis-server --bind 127.0.0.1 --port {port} --dir {tmp_path}"
    queued_users = []

    def start_worker(log):
        options = f"--concurrency 2 --loglevel info --logfile {log} --hostname {log.stem}"
        command = f"celery -A celery_judges worker --without-mingle --without-gossip {options}"
        return run_process(sys.executable, "-m", *command.split(), env=env, cwd=WEB)

    def read_logs():
        return "".join(log.read_text() for log in logs if log.exists())

    def queue_jobs(names, copies=1):
        queued_users.extend(names)
        web_process = f"""
            from ldclient import Context
            from celery_judges import ai, judge, ld_client, queue_judging
            send = judge.apply_async
            judge.apply_async = lambda *a, **k: [send(*a, **k) for _ in range({copies})]
            for user in {names}:
                context = Context.create(user)
                config = ai.completion_config("support-bot", context)
                tracker = config.create_tracker()
                tracker.track_success()
                queue_judging(config, context, "PRIVATE", "Hello.", ["A note."], tracker)
            ld_client.close()
        """
        run_script(web_process, env=env, cwd=WEB)

    def are_all_scored():
        return all(len(launchdarkly.named(key)) >= len(queued_users) for key in JUDGES)

    with run_process(*redis.split()), start_worker(logs[0]) as one, start_worker(logs[1]) as two:
        wait_until(lambda: read_logs().count("ready.") == 2, 90)

        # The broker delivers each job twice, at once.
        queue_jobs(make_users("twice", 12), copies=2)
        wait_until(lambda: read_logs().count("succeeded") == 24 and are_all_scored(), 60)

        # A worker's processes are killed in the middle of their jobs.
        model.is_paused = True
        queue_jobs(make_users("killed", 20))
        wait_until(lambda: model.paused_count == 4 * len(JUDGES), 60)
        for pid in list_child_pids(one):
            os.kill(pid, signal.SIGKILL)
        model.is_paused = False
        wait_until(lambda: read_logs().count("succeeded") == 44 and are_all_scored(), 60)
        assert "signal 9" in read_logs()

        # The database goes away in the middle of jobs, and LaunchDarkly still gets every score.
        model.is_paused, model.paused_count = True, 0
        queue_jobs(make_users("outage", 20))
        wait_until(lambda: model.paused_count, 60)
        postgres.crash()
        try:
            model.is_paused = False
            wait_until(are_all_scored, 60)
        finally:
            postgres.start()

        # The workers are told to stop in the middle of jobs.
        model.is_paused, model.paused_count = True, 0
        queue_jobs(make_users("stopped", 2))
        wait_until(lambda: model.paused_count == 2 * len(JUDGES), 60)
        one.terminate()
        two.terminate()
        model.is_paused = False
        one.wait(40)
        two.wait(40)
    assert list_stored_users(url) == sorted(queued_users)
    assert "PRIVATE" not in read_logs() and postgres.PASSWORD not in read_logs()
    runs = [event["data"] for event in launchdarkly.named("$ld:ai:generation:success")]
    bot_run_counts = collections.Counter(
        run["runId"] for run in runs if run["configKey"] == "support-bot"
    )
    for key in JUDGES:
        assert list_scored_users(launchdarkly, key) == sorted(queued_users)
        assert (
            collections.Counter(e["data"]["runId"] for e in launchdarkly.named(key))
            == bot_run_counts
        )


def test_postgresql_report_retention_and_forget(url, postgres):
    with Journal(url, keep_days=90) as journal:
        journal.add(make_judged_response(output="expired", hours_ago=24 * 31))
    with Journal(url) as journal:
        journal.add(make_judged_response("\0\ud800", "bad", user="bob", scores={"accuracy": 0.1}))
        journal.add(make_judged_response(output="good", user="bob\0"))
        journal.add(make_judged_response(output="SECRET", user="ada"))
        in_flight = make_judged_response(output="SECRET", user="ada")
        assert journal.flush()
        assert read_stored_outputs(url) == ["bad", "good", "SECRET"]
        assert journal.forget("ada") == 1
        journal.add(in_flight)
    assert read_stored_outputs(url) == ["bad", "good"]
    [worst] = json.loads(run_python("-m", "ldai.cli", "report", url, "--worst=1", "--json"))[
        "worst"
    ]
    assert worst["input"] == "\0\ud800"
    page = postgres.directory / "page.html"
    output = run_python("-m", "ldai.cli", "report", url, "--since=1h", "--html", page)
    assert "0.55" in output and postgres.PASSWORD not in output + page.read_text()


def test_concurrent_workers_on_empty_database_record_one_score(url):
    barrier = threading.Barrier(6)
    runner = ScriptedRunner(lambda _: barrier.wait(30) / 10)
    flags = {"bot": completion_flag(), "accuracy": judge_flag(metric_key="accuracy")}
    with Kit(flags, runner_factory=lambda config: runner) as kit:
        tracker = kit.ai.completion_config("bot", kit.context).create_tracker()
        job = EvaluationJob.create("accuracy", kit.context, "q", "a", tracker=tracker)

        def deliver_job(_):
            with Journal(url) as journal:
                return kit.ai.run_job(job, journal=journal)[0].score

        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(deliver_job, range(6))) == kit.values("accuracy") * 6


def select_statistics(url):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("ANALYZE")
        return str(
            connection.execute(
                "SELECT s::text FROM pg_stats s WHERE tablename ^@ 'ldai'"
            ).fetchall()
        )


def test_postgresql_stores_and_forgets_feedback_sessions_and_media(url):
    image = MediaPart.from_bytes(b"\x89PNG\r\n\x1a\n")
    long_id = os.urandom(1400).hex()  # More than an index entry can hold.
    with Journal(url) as journal:
        assert journal.find_responses() == []
        for n in range(50):
            metadata = {"run_id": f"{n}{long_id}", "session_id": "SECRET", "config_version": 2**40}
            conversation = [Message("user", (image,))]
            journal.add(make_judged_response(conversation, "SECRET", user="SECRET", **metadata))
            journal.add_feedback(make_token(metadata["run_id"]), "negative", "SECRET\0")
        responses = journal.find_responses(feedback="negative", session_id="SECRET", worst=50)
        assert [(r.sample.media, r.feedback_comment) for r in responses] == [
            ((image,), "SECRET\0")
        ] * 50
        assert "SECRET" not in select_statistics(url) and "accuracy" in select_statistics(url)
        assert journal.forget("SECRET") == 50
    with psycopg.connect(url) as connection:
        for table in ("responses", "results", "feedback", "media", "media_references"):
            assert connection.execute(f"SELECT count(*) FROM ldai_{table}").fetchone() == (0,)


def test_postgresql_upgrade_keeps_rows_and_removes_statistics(url):
    fixture = ROOT / "tests/stored/journal_1/journal.db"
    source = sqlalchemy.create_engine(f"sqlite:///file:{fixture}?immutable=1&uri=true")
    target = sqlalchemy.create_engine(url.replace("postgresql", "postgresql+psycopg", 1))
    with source.connect() as reader, target.begin() as writer:
        (metadata := sqlalchemy.MetaData()).reflect(reader)
        for table in metadata.sorted_tables:
            for column in table.columns:
                column.type = column.type.as_generic()
        metadata.create_all(writer)
        for table in metadata.sorted_tables:
            for row in reader.execute(table.select()).mappings():
                writer.execute(table.insert(), dict(row))
    source.dispose()
    target.dispose()
    before = read_stored_responses(url)
    assert len(before) == 2 and "user-1" in select_statistics(url)
    assert (
        read_stored_responses(url, feedback="negative", sessions=["s"], config_versions=[1]) == []
    )
    with Journal(url, keep_days=math.inf) as journal:
        journal.add(make_judged_response(session_id="s"))
        assert journal.find_responses()[:2] == before
        assert journal.forget("user-1") == 1
    assert "user-1" not in select_statistics(url)


def test_forget_raises_for_role_that_cannot_vacuum(url):
    with Journal(url) as journal:
        journal.add(make_judged_response())
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE app LOGIN PASSWORD '{PostgreSQL.PASSWORD}'")
        connection.execute(
            "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app"
        )
    with (
        Journal(url.replace("//ldai:", "//app:")) as journal,
        pytest.raises(DataError, match="VACUUM"),
    ):
        journal.forget("ada")
    assert read_stored_responses(url) == []

import contextlib
import random
import sqlite3
import tempfile
import threading
import traceback
from pathlib import Path

import pytest
from ldclient import Context

from ldai import (
    BackgroundEvaluator,
    DataError,
    Evaluator,
    MediaPart,
    Message,
    MisuseError,
    Sample,
    TextPart,
    ToolCall,
)
from ldai.checks import Contains
from ldai.journal import Journal, JournalStats, _writer
from ldai.testing import ScriptedRunner, completion_flag
from tests.support.helpers import run_script, wait_until
from tests.support.journal import (
    lock_database,
    make_judged_response,
    read_journal_files,
    read_stored_outputs,
    read_stored_responses,
)


def create_tracker(kit, context):
    kit.set_flag("bot", completion_flag(model="m", provider="p", variation_key="short"))
    return kit.ai.completion_config("bot", context).create_tracker()


def test_response_is_stored_without_context_attributes(kit, make_judge, journal, path, call):
    context = Context.builder("ada").set("email", "ada@example.com").build()
    tracker = create_tracker(kit, context)
    judge = make_judge(ScriptedRunner({"score": 0.25, "reasoning": "Wrong\0day."}))
    fields = {
        "expected": ["a", "b"],
        "documents": ["d\ud800"],
        "tool_calls": [ToolCall("find", {"n": 1}, "id", "found")],
    }
    background = BackgroundEvaluator(journal=journal)
    evaluator = Evaluator([judge, Contains("é"), Contains("x")])
    background.submit(evaluator, "q\0", "é", tracker=tracker, variables={"who": context}, **fields)
    assert call(background.close)
    [r] = read_stored_responses(path)
    assert r.sample == Sample(
        "q\0", "é", variables={"who": {"kind": "user", "key": "ada"}}, **fields
    )
    assert (r.run_id, r.context_key) == (tracker.run_data["runId"], "ada")
    assert (r.config_key, r.variation_key, r.model, r.provider) == ("bot", "short", "m", "p")
    assert sorted(result.score for result in r.results) == [0, 0.25, 1]
    assert "Wrong\0day." in [result.reasoning for result in r.results]
    assert b"example.com" not in read_journal_files(path)


def test_file_is_readable_by_owner_only(path):
    path.touch(0o644)
    for name in (path, path.with_name("new.db")):
        with Journal(name), lock_database(name):
            modes = [file.stat().st_mode & 0o777 for file in path.parent.glob(f"{name.name}*")]
        assert modes == [0o600] * 3


def test_locked_database_delays_writes_but_not_scores(kit, make_judge, journal, path):
    judge, judged_all = make_judge(ScriptedRunner(0.5)), threading.Semaphore(0)
    queue = BackgroundEvaluator(journal=journal, on_judged=lambda _: judged_all.release())
    with queue, lock_database(path):
        for n in range(5):
            queue.submit(judge, "q", str(n), tracker=create_tracker(kit, kit.context))
            assert judged_all.acquire(timeout=20)
        assert kit.values(judge.metric_key) == [0.5] * 5
        assert not journal.flush(0.01) and journal.stats == JournalStats(5, 0)
    assert read_stored_outputs(path) == list("01234") and journal.stats == JournalStats(0, 0)


@pytest.mark.parametrize(("limit", "value"), [("MAX_PENDING", 3), ("MAX_PENDING_BYTES", 70_000)])
def test_full_queue_counts_and_logs_drops(path, monkeypatch, caplog, limit, value):
    monkeypatch.setattr(_writer, limit, value)
    journal = Journal(path)
    with lock_database(path):
        for _ in range(5):
            journal.add(make_judged_response("PRIVATE" * 3000))
        assert journal.stats == JournalStats(3, 2)
        assert not journal.close(0)
    journal.add(make_judged_response())
    assert journal.stats == JournalStats(0, 6)
    assert "write queue is full" in caplog.text and "3 responses unwritten" in caplog.text
    assert "PRIVATE" not in caplog.text


def test_write_is_retried_after_full_disk(path):
    run_script(f"""
        import logging, resource, signal, threading
        from ldai.journal import Journal
        from tests.support.journal import make_judged_response
        journal, warned = Journal({str(path)!r}), threading.Event()
        logging.getLogger("ldai").addFilter(lambda record: warned.set())
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard_limit))
        journal.add(make_judged_response("q" * 500_000))
        assert warned.wait(20) and journal.stats.pending == 1
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard_limit, hard_limit))
    """)
    assert read_stored_outputs(path) == ["a"]


@pytest.mark.parametrize("is_rejected_by_driver", [False, True])
def test_unserializable_response_does_not_affect_batch(journal, path, is_rejected_by_driver):
    loop = []
    loop.append(loop)
    invalid = {"id": "\ud800"} if is_rejected_by_driver else {"fields": {"variables": {"l": loop}}}
    for options in ({}, invalid, {}):
        journal.add(make_judged_response(**options))
    assert (
        journal.flush()
        and journal.stats == JournalStats(0, 1)
        and len(read_stored_responses(path)) == 2
    )


def test_background_close_fails_while_database_is_locked(make_judge, journal, path, call):
    background = BackgroundEvaluator(journal=journal)
    with lock_database(path):
        background.submit(make_judge(ScriptedRunner(1)), "q", "a")
        wait_until(lambda: background.stats.completed)
        assert not call(background.flush, 0.01) and not call(background.close, 0.01)
    assert call(background.close)


def test_media_is_stored_once_and_deleted_with_last_reference(journal, path):
    image = MediaPart.from_bytes(b"\x89PNG\r\n\x1a\n" + b"PIXELS")
    conversation = [Message("user", (TextPart("What is this?"), image))]
    for user in ("ada", "ada", "bob"):
        journal.add(make_judged_response(conversation, user=user))
    assert journal.flush() and journal.forget("ada") == 2
    [response] = journal.find_responses()
    assert response.sample.media == (image,) and read_journal_files(path).count(b"PIXELS") == 1
    journal.forget("bob")
    assert b"PIXELS" not in read_journal_files(path)


def test_journal_in_read_only_directory_is_readable():
    # Not under tmp_path, which only its owner can enter. Root can write anywhere.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "journal.db")
        with Journal(path) as journal:
            journal.add(make_judged_response(output="stored"))
        path.chmod(0o444)
        path.parent.chmod(0o555)
        output = run_script(f"""
            import os
            from tests.support.journal import read_stored_outputs
            read_stored_outputs({str(path)!r})  # Finishes the imports.
            if os.getuid() == 0:
                os.setuid(65534)
            print(read_stored_outputs({str(path)!r}))
        """)
    assert output == "['stored']\n"


def test_deleted_file_is_recreated(journal, path):
    path.unlink()
    journal.add(make_judged_response())
    assert (
        journal.flush()
        and read_stored_outputs(path) == ["a"]
        and path.stat().st_mode & 0o777 == 0o600
    )


def test_forked_processes_share_file_and_write_at_exit(path):
    run_script(f"""
        import os, sys, warnings
        from ldai.journal import Journal
        from tests.support.journal import make_judged_response
        warnings.simplefilter("ignore")
        journal = Journal({str(path)!r})
        for child in range(4):
            for n in range(200):
                journal.add(make_judged_response(output=f"parent {{child}} {{n}}"))
            if not os.fork():
                for n in range(200):
                    journal.add(make_judged_response(output=f"child {{child}} {{n}}"))
                sys.exit()
        assert [os.wait()[1] for _ in range(4)] == [0] * 4
    """)
    assert len(read_stored_outputs(path)) == len(set(read_stored_outputs(path))) == 1600


def test_journal_with_no_reference_is_written_at_exit(path):
    run_script(f"""
        import gc, sqlite3
        from ldai.journal import Journal
        from tests.support.journal import make_judged_response
        journal, lock = Journal({str(path)!r}), sqlite3.connect({str(path)!r})
        lock.execute("BEGIN IMMEDIATE")
        journal.add(make_judged_response())
        del journal
        gc.collect()
        lock.close()
    """)
    assert read_stored_outputs(path) == ["a"]


def test_only_writers_delete_expired_responses(path):
    with Journal(path, keep_days=90) as journal:
        for days in (40, 20):
            journal.add(make_judged_response(output=f"{days} days", hours_ago=24 * days))
    with Journal(path) as non_writer:
        non_writer.forget("somebody")
    assert read_stored_outputs(path) == ["40 days", "20 days"]
    with Journal(path) as journal:
        journal.add(make_judged_response(output="new"))
        journal.add(make_judged_response(output="40 days, and late", hours_ago=24 * 40))
    assert read_stored_outputs(path) == ["20 days", "new"]
    assert b"40 days" not in read_journal_files(path)


def test_forget_leaves_no_trace_in_files(journal, path):
    rng, keys = random.Random(1), [f"person-{n}-" for n in range(6)]
    # An open connection keeps the write-ahead log from being removed.
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("SELECT * FROM ldai_schema").fetchall()
        for key in keys * 100:
            journal.add(make_judged_response(key * rng.choice((1, 20, 900)), key, user=key))
        assert journal.flush()
        run_script(f"""
            from ldai.journal import Journal
            for key in {keys[:5]}:
                assert Journal({str(path)!r}).forget(key) == 100
        """)
        assert [key for key in keys if key.encode() in read_journal_files(path)] == keys[5:]


def test_forget_matches_exact_key_in_any_kind(kit, make_judge, journal, path):
    contexts = {
        "user": Context.create("a:b%"),
        "multi": Context.create_multi(Context.create("a:b%"), Context.create("acme", "org")),
        "customer": Context.create("a:b%", "customer"),
        "upper": Context.create("A:B%"),
        "longer": Context.create("a:b%c"),
        "org": Context.create("7", "org"),
        "seven": Context.create("7"),
    }
    with BackgroundEvaluator(journal=journal) as background:
        for name, context in contexts.items():
            tracker = create_tracker(kit, context)
            background.submit(make_judge(ScriptedRunner(1)), "q", name, tracker=tracker)
    assert journal.forget("a:b%", "org:7") == 4
    assert sorted(read_stored_outputs(path)) == ["longer", "seven", "upper"]
    with pytest.raises(MisuseError, match="key"):
        journal.forget(contexts["seven"])


def test_forget_covers_in_flight_but_not_later_responses(journal, path):
    being_judged = make_judged_response(output="SECRET")
    with Journal(path) as another_process:
        journal.add(make_judged_response(output="SECRET"))
        journal.forget("ada")
        another_process.add(being_judged)
        another_process.add(make_judged_response(output="later"))
    assert read_stored_outputs(path) == ["later"] and b"SECRET" not in read_journal_files(path)


def test_non_journal_file_is_rejected_unchanged(path):
    path.write_text("input,output\n" * 20)
    with pytest.raises(DataError, match="is not a journal"):
        Journal(path)
    path.unlink()
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE orders (id)")
    before = path.read_bytes()
    with pytest.raises(DataError, match="another program's database"):
        Journal(path)
    assert path.read_bytes() == before
    with pytest.raises(FileNotFoundError):
        Journal(path.with_name("missing") / "journal.db")
    with pytest.raises(ValueError, match="keep_days"):
        Journal(path, keep_days=0)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgres://me@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://me:p@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2/db",
        "postgresql:/me:hunter2@127.0.0.1/db",
        "mysql://me:hunter2@127.0.0.1/db",
    ],
)
def test_password_is_never_shown(url, caplog, closed_port):
    url, journal_repr = url.format(port=closed_port), ""
    with pytest.raises(DataError) as raised:
        journal = Journal(url)
        journal_repr = repr(journal)
        journal.add(make_judged_response())
        wait_until(lambda: "will try again" in caplog.text)
        journal.close(0)
        journal.forget("ada")
    assert "hunter2" not in journal_repr + caplog.text + "".join(
        traceback.format_exception(raised.value)
    )


def test_import_needs_no_other_extra():
    run_script("""
        import sys, ldai.journal
        assert not {"numpy", "rich", "typer", "psycopg", "ldai.batch"} & set(sys.modules)
    """)

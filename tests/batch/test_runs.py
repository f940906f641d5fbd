import asyncio
import gc
import json
import os
import random
import signal
import threading
import time
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldai import Criterion, DataError, Panel, RunError, Verdict, batch
from ldai.checks import Contains, criterion
from ldai.testing import AsyncScriptedRunner, ScriptedRunner, judge_flag
from tests.support.command import fork_command, reply_with_embedded_score
from tests.support.helpers import run_script, wait_until
from tests.support.strategies import corrupted

# Results files outlive releases, so this exact line must always open, and be reused.
VERSION_1 = (
    '{"version":1,"row":1,"id":null,"judge":"accuracy","model":"test:test-model","variant":null'
    ',"score":0.5,"reasoning":"Scripted.","error_kind":null,"error_message":null,"lower_is_bett'
    'er":false,"label":null,"input_tokens":null,"output_tokens":null,"duration_ms":0.0,"input":'
    '"q","output":"0.5","input_hash":"8e35c2cd3bf6641bdb0e2050","row_hash":"58204d2c449d9b001c3'
    '96ddc","judge_hash":"fc2ae1be57145dee033dfd3a"}'
)


def make_rows(*outputs):
    return [{"input": "q", "output": output} for output in outputs]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def run_outputs(make_judge, out):
    """Runs these outputs, each its own score, and returns the ones that were paid for."""

    def run_outputs(*outputs, key="accuracy", fail=()):
        def reply_with_output(text):
            return OSError() if text.endswith(fail) else float(text.rpartition("\n")[2])

        runner = AsyncScriptedRunner(reply_with_output)
        results = batch.run(make_rows(*outputs), [make_judge(runner, key)], out=out)
        expected = [(n, None if o in fail else float(o)) for n, o in enumerate(outputs, 1)]
        assert [(record.row, record.score) for record in results] == expected
        assert (
            sorted((r["row"], r["score"]) for r in read_lines(out) if r["judge"] == key) == expected
        )
        return sorted(call.input.rpartition("\n")[2] for call in runner.calls)

    return run_outputs


def test_run_and_run_async_accept_any_iterable(make_judge):
    criteria = [make_judge(ScriptedRunner(0.5), sampling_rate=0), Contains("\ud800")]
    assert [r.score for r in batch.run(iter(make_rows("a", "\ud800")), criteria)] == [
        0.5,
        0.5,
        0,
        1,
    ]
    results = asyncio.run(batch.run_async([batch.Row("q", "a", label=1)], {"v": criteria}))
    assert [(r.variant, r.label) for r in results] == [("v", 1)] * 2
    with pytest.raises(DataError, match="row 2: it has no 'output'"):
        batch.run([*make_rows("a"), {"input": "q"}], criteria)
    with pytest.raises(DataError, match="there twice"):
        batch.run(make_rows("a"), criteria * 2)


def test_rerun_calls_only_for_missing_failed_or_changed_results(run_outputs, kit):
    assert run_outputs("0.1", "0.2", "0.2", fail=("0.1",)) == ["0.1", "0.2", "0.2"]
    assert run_outputs("0.1", "0.2", "0.2") == ["0.1"]
    assert run_outputs("0.1", "0.2", "0.2") == []
    assert run_outputs("0.9", "0.2", "0.1") == ["0.9"]
    kit.set_flag("accuracy", judge_flag(version=2))
    assert run_outputs("0.9", "0.2", "0.1") == []
    for changed in (judge_flag("Another rubric"), judge_flag(parameters={"temperature": 0})):
        kit.set_flag("accuracy", changed)
        assert run_outputs("0.9") == ["0.9"]


def test_other_runs_on_the_same_file_keep_results_reusable(run_outputs, out):
    run_outputs("0.1", "0.2")
    run_outputs("0.2", "0.3", key="tone")
    assert [(r.judge, r.row, r.score) for r in batch.load_results(out)] == [
        ("accuracy", 1, 0.2),
        ("tone", 1, 0.2),
        ("tone", 2, 0.3),
    ]
    assert run_outputs("0.1", "0.2") == []


def test_panel_is_reused_and_changed_check_is_rerun(make_judge, out):
    runner = ScriptedRunner(1)
    for text, expected in (("a", [1, 1]), ("b", [1, 0])):
        results = batch.run(make_rows("a"), [Panel([make_judge(runner)]), Contains(text)], out=out)
        assert [record.score for record in results] == expected
    assert (len(runner.calls), len(read_lines(out))) == (1, 2)


def test_file_truncated_at_any_byte_resumes(run_outputs, out):
    run_outputs("0.1", "0.2")
    whole = out.read_bytes()
    for length in (*range(0, len(whole), 23), len(whole) - 1):
        out.write_bytes(whole[:length])
        assert len(run_outputs("0.1", "0.2")) == 2 - whole[: length + 1].count(b"\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("input,output", "not a line of an ldai results file"),
        ('{"version":1,"row":1}', "not a line of an ldai results file"),
        ('{"version":4}\n', "version 4; upgrade ldai"),
        (f"{VERSION_1}\r{VERSION_1}\r", "trailing characters"),
        (f"{VERSION_1[:50]}\n{VERSION_1}\n", "line 1"),
    ],
)
def test_invalid_results_file_is_rejected_and_unchanged(run_outputs, out, content, message):
    out.write_text(content)
    with pytest.raises(DataError, match=message):
        run_outputs("1")
    assert out.read_bytes() == content.encode()


def test_version_1_line_loads_and_is_reused(run_outputs, out):
    out.write_text(f"{VERSION_1}\r\n", "utf-8-sig")
    assert [(record.score, record.model) for record in batch.load_results(out)] == [
        (0.5, "test:test-model")
    ]
    out.write_text(VERSION_1)
    assert run_outputs("0.5") == []


@given(data=st.data())
def test_corrupt_results_file_is_rejected_or_summarized(out, data):
    out.write_text(f"{VERSION_1}\n{json.dumps(data.draw(corrupted(json.loads(VERSION_1))))}\n")
    try:
        results = batch.load_results(out)
    except DataError as error:
        assert "line 2" in str(error)
    else:
        assert json.dumps(batch.summarize(results).to_dict(), allow_nan=False)


def test_locked_results_file_is_rejected(make_judge, run_outputs, out):
    started, release = threading.Event(), threading.Event()
    judge = make_judge(ScriptedRunner(lambda _: (started.set(), release.wait(), 1)[2]))
    first = threading.Thread(target=batch.run, args=(make_rows("1"), [judge]), kwargs={"out": out})
    first.start()
    started.wait()
    with pytest.raises(DataError, match="in use by another run"):
        run_outputs("1")
    release.set()
    first.join()


def test_concurrency_and_rate(make_judge):
    barrier, starts = threading.Barrier(3), []
    together = ScriptedRunner(lambda _: barrier.wait(20) * 0)
    assert {
        r.score for r in batch.run(make_rows(*"abcdef"), [make_judge(together)], concurrency=3)
    } == {0}
    start_time = time.monotonic()
    runner = AsyncScriptedRunner(lambda _: starts.append(time.monotonic() - start_time) or 1)
    batch.run(make_rows(*"abcde"), [make_judge(runner)], rate=50)
    assert starts[-1] >= 0.075


def test_full_disk_stops_the_run_and_keeps_written_results(out):
    source = """
        import resource, signal, sys
        from ldai import batch
        from ldai.testing import *
        kit, runner = Kit({"j": judge_flag()}), AsyncScriptedRunner(1)
        judge = kit.ai.create_judge("j", kit.context, runner=runner)
        rows = [batch.Row("q", str(n)) for n in range(100)]
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, -1))
        try:
            batch.run(rows, [judge], out="results.jsonl", concurrency=2)
            sys.exit("no error")
        except OSError:
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert 10 < len(runner.calls) < 50
        batch.run(rows, [judge], out="results.jsonl")
        assert len(runner.calls) <= 102
    """
    run_script(source, cwd=out.parent)
    assert sorted(line["row"] for line in read_lines(out)) == list(range(1, 101))


def test_run_killed_20_times_equals_an_uninterrupted_run(ldai, vendor, out, tmp_path):
    (tmp_path / "big.csv").write_text(
        "input,output\n" + "".join(f"q,s={n / 400}\n" for n in range(400))
    )
    command = "eval big.csv --flags flags.json --judge accuracy --concurrency 2 --json --out"
    rng, kill_plan = random.Random(0), {}

    def kill_when_due(received):
        if kill_plan and len(vendor.requests) >= kill_plan["after"]:
            os.kill(kill_plan.pop("pid"), kill_plan.pop("signal"))
            kill_plan.clear()
        return reply_with_embedded_score(received)

    vendor.default = kill_when_due
    with fork_command(f"{command} results.jsonl") as run:
        for number in range(20):
            signal_number = signal.SIGKILL if number % 4 else signal.SIGINT
            trigger = {"signal": signal_number, "after": len(vendor.requests) + rng.randint(1, 15)}
            status = run(lambda pid, trigger=trigger: kill_plan.update(trigger, pid=pid))
            assert status == (-9 if number % 4 else 130)
            wait_until(lambda: vendor.open_connections == 0)

    resumed = ldai(f"{command} results.jsonl")
    assert resumed["reused"] > 50 and len(vendor.requests) < 400 + 20 * 5
    uninterrupted = ldai(f"{command} unbroken.jsonl")
    assert resumed["judges"][0]["mean"] == uninterrupted["judges"][0]["mean"]
    scores = [
        sorted((r["row"], r["score"]) for r in read_lines(p))
        for p in (out, tmp_path / "unbroken.jsonl")
    ]
    assert scores[0] == scores[1]


def test_exception_from_rows_keeps_completed_results(make_judge, out):
    def iter_rows():
        yield from ({"input": "q", "output": str(number)} for number in range(5))
        raise OSError("the source went away")

    with pytest.raises(OSError, match="went away"):
        batch.run(iter_rows(), [make_judge(ScriptedRunner(1))], out=out)
    assert [record.score for record in batch.load_results(out)] == [1] * 5


def test_run_does_not_change_the_garbage_collector():
    before, during = gc.get_threshold(), []
    batch.run(make_rows("a"), [lambda sample: during.append(gc.get_threshold()) or 1])
    assert [*during, gc.get_threshold()] == [before, before]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "concurrency .* got 0"),
        ({"rate": -1}, "rate .* got -1"),
        ({"timeout": 0}, "timeout .* got 0"),
        ({"repeat": 1.5}, "repeat .* got 1.5"),
        ({"trials": 101, "task": str.upper}, "trials .* got 101"),
        ({"trials": 2}, "trials=2 .* --task"),
        ({"sample": 0}, "sample .* got 0"),
        ({"ids": []}, r"ids .* got \[\]"),
        ({"trails": 2}, "trails .* got 2"),
        ({"ids": ["x"]}, "no row has the id 'x'"),
        ({"stop_early": True}, "needs gate"),
        ({"batch_api": True}, "needs --out"),
    ],
)
def test_invalid_option_is_named_with_its_value(options, message):
    with pytest.raises(DataError, match=message):
        batch.run(make_rows("a"), [Contains("a")], **options)


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ([], "criteria is empty"),
        ([None], "disabled config"),
        ([Contains], r"instance, such as Contains\(\)"),
        ([lambda question, answer: True], "one argument"),
    ],
)
def test_invalid_criterion_is_rejected(criteria, message):
    with pytest.raises(DataError, match=message):
        batch.run(make_rows("a"), criteria)


def test_criterion_need_not_be_hashable():
    @dataclass
    class Constant(Criterion):
        score: float

        def check(self, sample):
            return Verdict(self.score)

    assert [record.score for record in batch.run(make_rows("a"), [Constant(0.25)])] == [0.25]


def test_workers_are_started_only_for_jobs():
    task_counts = []

    async def count_tasks(sample):
        task_counts.append(len(asyncio.all_tasks()))
        return True

    batch.run(make_rows(*"abc"), [count_tasks], concurrency=10_000)
    assert len(task_counts) == 3 and max(task_counts) < 10


@pytest.mark.parametrize("concurrency", [1, 5])
def test_generation_and_scoring_share_the_concurrency_limit(concurrency):
    active_count, active_counts = 0, []

    async def count_call(value):
        nonlocal active_count
        active_counts.append(active_count := active_count + 1)
        for _ in range(20):
            await asyncio.sleep(0)
        active_count -= 1
        return "a" if isinstance(value, str) else True

    criteria = [criterion(count_call, key=key) for key in "abc"]
    options = {"task": count_call, "concurrency": concurrency}
    asyncio.run(batch.run_async(make_rows(*"abcdefgh"), criteria, **options))
    assert (len(active_counts), max(active_counts)) == (32, concurrency)


def test_job_that_cancels_itself_does_not_leave_a_finished_run(out):
    def raise_cancelled_error():
        raise asyncio.CancelledError

    with pytest.raises(RunError, match="CancelledError"):
        batch.run(make_rows(*"abc"), [Contains("a")], out=out, on_progress=raise_cancelled_error)
    assert not batch.load_results(out).finished


def test_check_that_cancels_itself_fails_only_its_row():
    async def check_row(sample):
        if sample.output == "b":
            raise asyncio.CancelledError
        return True

    results = batch.run(make_rows(*"abc"), [check_row], concurrency=1)
    assert ([record.score for record in results], results.finished) == ([1, None, 1], True)

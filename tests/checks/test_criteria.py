import dataclasses
import math
import os
import sys
import threading
from pathlib import Path

import pydantic
import pytest

from ldai import Criterion, Evaluator, MisuseError, Panel, Sample, Verdict
from ldai.checks import (
    Contains,
    Equals,
    FileContains,
    FileExists,
    Matches,
    RunCommand,
    ValidJson,
    criterion,
)
from ldai.testing import AsyncScriptedRunner, Delayed, ScriptedRunner
from tests.evaluation.clock import advance_clock_when
from tests.support.helpers import run_script, wait_until


class Short(Criterion):
    def check(self, sample):
        return Verdict(float(len(sample.output) < 5), "Counted.")


class ShortAsync(Criterion):
    async def check_async(self, sample):
        return Short().check(sample)


def make_command(source, **options):
    return RunCommand([sys.executable, "-c", source], **options)


def is_running(pid):
    try:
        os.kill(pid, 0)
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("cls", [Short, ShortAsync])
def test_the_other_form_of_check_is_derived(cls, call):
    assert call(cls().check, Sample("q", "a")) == Verdict(1, "Counted.")
    result = call(cls().evaluate, "q", "too long")
    assert (result.score, result.judge_config_key, result.metric_key) == (
        0,
        cls.__name__,
        cls.__name__,
    )
    assert not call(cls().evaluate, "q", "a", 0).sampled
    assert cls().is_native_async() is (cls is ShortAsync)


def test_a_judge_is_a_criterion(make_judge, scripted, call):
    judge = make_judge(scripted(0.5))
    assert call(judge.check, Sample("q", "a")).score == 0.5
    assert judge.is_native_async() is (scripted is AsyncScriptedRunner)


@pytest.mark.parametrize(
    ("base", "members"),
    [
        (Criterion, {}),
        (Short, {"check_async": ShortAsync.check_async}),
        (Criterion, {"check": ShortAsync.check_async}),
        (Short, {"evaluate": print}),
    ],
)
def test_the_contract_is_enforced_at_class_definition(base, members):
    with pytest.raises(TypeError, match="Wrong"):
        type("Wrong", (base,), members)


def test_an_abstract_criterion_can_be_extended_but_not_built():
    class Base(Criterion, abstract=True):
        lower_is_better = True

    assert type("Leaf", (Base,), {"check": Short.check})().lower_is_better
    with pytest.raises(TypeError, match="abstract"):
        Base()


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        (True, 1),
        (False, 0),
        (0.25, 0.25),
        (Verdict(1), 1),
        (None, None),
        (2, None),
        ("1", None),
        (math.nan, None),
    ],
)
def test_a_function_as_a_criterion(answer, score, call):
    @criterion
    def plain(sample):
        return answer

    @criterion(metric_key="m", lower_is_better=True)
    async def awaited(sample):
        return answer

    results = call(Evaluator([plain, awaited]).evaluate, "q", "a")
    assert [(r.judge_config_key, r.metric_key, r.score) for r in results] == [
        ("plain", "plain", score),
        ("awaited", "m", score),
    ]


Point = pydantic.create_model("Point", x=int)


@pytest.mark.parametrize(
    ("check", "output", "score"),
    [
        (Equals("a"), "a", 1),
        (Equals("a"), "a ", 0),
        (Equals(), "a", None),
        (Contains("STRASSE", ignore_case=True), "die Straße", 1),
        (Contains("b"), "a", 0),
        (Matches(r"\d+"), "is 4", 1),
        (Matches(r"^\d"), "is 4", 0),
        (ValidJson(), "null", 1),
        (ValidJson(), "NaN", 0),
        (ValidJson(), '"\ud800', 0),
        (ValidJson(Point), '{"x": 1}', 1),
        (ValidJson(Point), '{"y": 1}', 0),
        (FileExists("notes.txt"), "", 1),
        (FileExists("other.txt"), "", 0),
        (FileExists("../notes.txt"), "", None),
        (FileContains("notes.txt", "é\nb"), "", 1),
        (FileContains("notes.txt", "c"), "", 0),
        (FileContains("other.txt", "a"), "", 0),
        (FileContains("utf16.txt", "a"), "", None),
        (FileContains("link", "import"), "", None),
        (make_command("open('notes.txt')"), "", 1),
        (make_command("exit(3)"), "", 0),
        (RunCommand(["no-such-program"]), "", None),
    ],
)
def test_checks(tmp_path, check, output, score):
    (tmp_path / "notes.txt").write_bytes("é\r\nb".encode("utf-8-sig"))
    (tmp_path / "utf16.txt").write_text("a", "utf-16")
    (tmp_path / "link").symlink_to(__file__)
    result = check.evaluate("q", output, workspace=tmp_path)
    assert (result.score, result.error_kind is None) == (score, score is not None)


def test_checks_use_the_expected_response_and_need_their_workspace(tmp_path):
    assert Equals().evaluate("q", "a", expected="a").score == 1
    for workspace in (None, tmp_path / "missing"):
        assert FileExists("a").evaluate("q", "a", workspace=workspace).error_kind == "config"
    with pytest.raises(MisuseError, match="list of arguments"):
        RunCommand("pytest -q")


def test_a_commands_output_is_capped_and_it_sees_no_secrets(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "AUTHORIZATION", "DB_PASS", "MYSQL_PWD", "GIT_CONFIG_COUNT"):
        monkeypatch.setenv(name, "PRIVATE")
    monkeypatch.setenv("DATABASE_URL", "postgres://app:PRIVATE@db")
    verbose = make_command("import os; print('x' * 10**7, os.environ)", env={"A_TOKEN": "given"})
    reasoning = verbose.evaluate("q", "a", workspace=tmp_path).reasoning
    assert len(reasoning) < 17_000 and "given" in reasoning and "PRIVATE" not in reasoning


@pytest.mark.parametrize("limit", ["own", "evaluator", "none"])
def test_a_commands_whole_process_group_is_killed(tmp_path, call, monkeypatch, limit):
    has_started = (tmp_path / "pid").exists
    if limit == "own":
        monkeypatch.setattr("ldai.checks._command.monotonic", lambda: 1000 * has_started())
    elif limit == "evaluator":
        advance_clock_when(monkeypatch, has_started)
    shell = f"sleep 100 & echo $! > draft; mv draft pid; {'' if limit == 'none' else 'wait'}"
    check = RunCommand(["sh", "-c", shell], timeout=100)
    evaluator = Evaluator([check, FileExists("pid")], timeout=0.02 if limit == "evaluator" else 100)
    stopped, after = call(evaluator.evaluate, "q", "a", workspace=tmp_path)
    assert (stopped.error_kind, after.score) == (None if limit == "none" else "timeout", 1)
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_command_does_not_outlive_the_program(tmp_path):
    source = """
        import os, threading, time
        from ldai.checks import RunCommand
        # The output exceeds the pipe's capacity, so the command continues once it is monitored.
        shell = "head -c 2000000 /dev/zero; echo $$ > draft; mv draft pid; exec sleep 100"
        check = RunCommand(["sh", "-c", shell])
        threading.Thread(target=lambda: check.evaluate("", "", workspace="."), daemon=True).start()
        while not os.path.exists("pid"):
            time.sleep(0.01)
    """
    run_script(source, cwd=tmp_path)
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_dataclass_criterion_has_a_metric_key():
    assert (
        dataclasses.dataclass(type("Plain", (Short,), {}))().evaluate("q", "a").metric_key
        == "Plain"
    )


def test_sync_checks_are_barriers_only_with_a_workspace(make_judge, tmp_path, call):
    def make_waiter(barrier, name):
        return lambda _: (barrier.wait(20), order.append(name), 1)[2]

    order, before, after, all_barrier = [], *(threading.Barrier(n) for n in (2, 2, 3))
    criteria = [
        *(make_judge(ScriptedRunner(make_waiter(before, "before"))) for _ in range(2)),
        criterion(make_waiter(threading.Barrier(1), "check")),
        *(make_judge(ScriptedRunner(make_waiter(after, "after"))) for _ in range(2)),
    ]
    call(Evaluator(criteria, strict=True).evaluate, "q", "a", workspace=tmp_path)
    assert order == ["before", "before", "check", "after", "after"]
    assert (
        len(
            call(
                Evaluator([criterion(make_waiter(all_barrier, ""))] * 3, strict=True).evaluate,
                "q",
                "a",
            )
        )
        == 3
    )


def test_each_group_gets_its_own_deadline(make_judge, tmp_path, call, monkeypatch):
    hung = make_judge(AsyncScriptedRunner(Delayed(math.inf)))
    advance_clock_when(monkeypatch, lambda: hung.runner.calls)
    results = call(Evaluator([hung, Short()], timeout=0.02).evaluate, "q", "a", workspace=tmp_path)
    assert [result.score for result in results] == [None, 1]


@pytest.mark.parametrize("is_nested", [False, True])
def test_criteria_after_a_hung_workspace_check_do_not_run(
    make_judge, tmp_path, call, monkeypatch, is_nested
):
    started, release, runner = threading.Event(), threading.Event(), ScriptedRunner(1)
    advance_clock_when(monkeypatch, started.is_set, 0.05 if is_nested else 1, cleanup_seconds=0.01)
    check = criterion(lambda _: started.set() or release.wait())
    hung = Panel([check], timeout=0.02) if is_nested else check
    evaluator = Evaluator([hung, make_judge(runner)], timeout=0.1)
    _, skipped = call(evaluator.evaluate, "q", "a", workspace=tmp_path)
    release.set()
    assert (skipped.error_kind, runner.calls) == ("timeout", [])
    assert "may still be changing the workspace" in skipped.error_message

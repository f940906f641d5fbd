import asyncio
import os
import random
import sys
import tempfile
import threading

import pytest

from ldai import EvaluationError, Evaluator, MisuseError, TokenUsage
from ldai.checks import RunCommand
from ldai.testing import AsyncScriptedRunner, ScriptedRunner, ToolUse
from tests.evaluation.clock import advance_clock_when
from tests.support.helpers import (
    count_open_descriptors,
    list_run_event_names,
    list_usage_events,
    wait_until,
)
from tests.support.vendor import hang
from tests.support.vendor_replies import FakeResponse, get_expected_usage


def submit(score):
    return FakeResponse(calls=[("submit_verdict", {"explanation": "Looked.", "score": score})])


def agent_judge(kit, *args, **options):
    return kit.ai.create_agent_judge("accuracy", kit.context, *args, **options)


@pytest.fixture
def workspace(tmp_path):
    root = tmp_path / "work"
    files = {
        "src/app.py": "def add(a, b):\r\n    return a + b\r\n",
        "image.png": "\0",
        ".git/config": "SECRET",
        "src/.ENV.local": "SECRET",
        "id_rsa": "SECRET",
        "account.json": '{"k": "-----BEGIN PRIVATE KEY-----\\nSECRET"}',
        "../outside.txt": "SECRET",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "link").symlink_to(tmp_path / "outside.txt")
    (root / "up").symlink_to(tmp_path)
    os.mkfifo(root / "pipe")
    return root


@pytest.fixture
def call_tool(kit, workspace):
    def call_tool(name, options=None, **arguments):
        runner = ScriptedRunner(ToolUse(name, arguments), 1)
        result = agent_judge(kit, runner=runner, **options or {}).evaluate(
            "q", "a", workspace=workspace
        )
        return runner.calls[1].input if result.success else result.error_message

    return call_tool


def test_an_agent_judge_calls_tools_and_then_scores(
    make_routed_kit, format, vendor, workspace, call
):
    def lookup(ticket: int) -> str:
        """Read a ticket."""
        return f"Ticket {ticket}: add two numbers."

    tool_calls = FakeResponse(
        calls=[("read_file", {"path": "src/app.py"}), ("lookup", {"ticket": 7})]
    )
    vendor.script.extend([tool_calls, FakeResponse("Seems fine."), submit(7), submit(0.9)])
    kit = make_routed_kit(format)
    result = call(agent_judge(kit, [lookup]).evaluate, "q", "a", workspace=workspace)
    assert (result.score, result.reasoning, result.tokens) == (
        0.9,
        "Looked.",
        get_expected_usage(format, 4),
    )
    assert "Read a ticket." in vendor.requests[0].text
    tool_results = [received.tool_results for received in vendor.requests]
    assert "return a + b" in tool_results[1] and "Ticket 7" in tool_results[1]
    assert "call submit_verdict" in tool_results[2] and "from 0 to 1" in tool_results[3]
    assert list_usage_events(kit) == ["create-judge"]
    assert list_run_event_names(kit).count("tool_call") == 2


def test_the_file_tools(call_tool):
    assert call_tool("list_files").splitlines() == [
        "image.png (not UTF-8 text)",
        "link (a link or a special file)",
        "pipe (a link or a special file)",
        "src/app.py",
        "up (a link or a special file)",
    ]
    assert call_tool("read_file", path="./src/app.py", first_line=2) == "2:     return a + b"
    assert (
        call_tool("search_files", text="RETURN", folder="src/") == "src/app.py:2:     return a + b"
    )
    assert call_tool("search_files", text="SECRET") == "No matches."
    for pattern in ("src/*.py", "src/", "./src", "/src/**", "**/app.py"):
        assert call_tool("list_files", {"exclude": [pattern]}, folder="src") == "No files."
    assert call_tool("read_file", {"default_exclude": False}, path=".git/config") == "1: SECRET"


@pytest.mark.parametrize(
    "path", ["../outside.txt", "{}/outside.txt", "link", "up/outside.txt", "id_rsa"]
)
def test_nothing_outside_the_copy_can_be_read(call_tool, tmp_path, path):
    assert call_tool("read_file", path=path.format(tmp_path)).startswith("Error:")


def test_sizes_are_bounded(call_tool, workspace):
    (workspace / "long.txt").write_text("line\n" * 10_000)
    assert call_tool("read_file", path="long.txt").splitlines()[500].startswith("[There is more.")
    (workspace / "wide.txt").write_text("x" * 10**6)
    assert len(call_tool("read_file", path="wide.txt")) < 101_000
    os.truncate(workspace / "long.txt", 10**10)
    assert "more than 64 MiB" in call_tool("list_files")


def test_exceeding_max_turns_is_a_failure(kit):
    runner = ScriptedRunner(ToolUse("list_files"), tokens=TokenUsage(3, 2, 1))
    result = agent_judge(kit, runner=runner, max_turns=4).evaluate("q", "a")
    assert (result.score, result.error_cause, result.tokens.total) == (None, "turns", 12)


def test_a_simple_runner_and_reserved_tool_names_are_rejected(kit):
    plain = type("Plain", (), {"run": print})()
    assert "cannot call tools" in agent_judge(kit, runner=plain).evaluate("q", "a").error_message
    with pytest.raises(MisuseError, match="read_file"):
        agent_judge(kit, {"read_file": lambda: ""}, runner=ScriptedRunner(1))


@pytest.mark.parametrize(("order", "scores"), [(1, [0, 1]), (-1, [1, 1])])
def test_the_judge_sees_the_workspace_before_or_after_a_command(
    make_routed_kit, vendor, workspace, call, order, scores
):
    def model(received):
        if "call0" not in received.text:
            return FakeResponse(calls=[("list_files", {})])
        return submit(int("built.txt" in received.text))

    vendor.default = model
    build = RunCommand([sys.executable, "-c", "open('built.txt', 'w')"])
    evaluator = Evaluator([agent_judge(make_routed_kit("chat")), build][::order])
    assert [r.score for r in call(evaluator.evaluate, "q", "a", workspace=workspace)] == scores


def test_cancellation_at_any_stage_leaks_no_resources(
    make_routed_kit, vendor, workspace, tmp_path, monkeypatch
):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    for number in range(300):
        (workspace / f"{number}.txt").write_text("text")
    reached = threading.Event()

    async def slow_tool():
        reached.set()
        await asyncio.Future()

    judge = agent_judge(make_routed_kit("chat"), [slow_tool])
    stages = {
        "copying": hang,
        "asking": lambda received: reached.set() or hang,
        "searching": lambda received: (
            reached.set() or FakeResponse(calls=[("search_files", {"text": "t"})])
        ),
        "own tool": FakeResponse(calls=[("slow_tool", {})]),
    }

    async def cancel_at_stage(stage, jitter):
        reached.clear()
        vendor.default = stages[stage]
        task = asyncio.create_task(judge.evaluate_async("q", "a", workspace=workspace))
        while stage != "copying" and not reached.is_set():
            await asyncio.sleep(0.001)
        await asyncio.sleep(jitter)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert asyncio.all_tasks() == {asyncio.current_task()}

    threads, descriptors, jitter = (
        set(threading.enumerate()),
        count_open_descriptors(),
        random.Random(1),
    )
    for stage in [*stages] * 50:
        asyncio.run(cancel_at_stage(stage, jitter.uniform(0, 0.004)))
    wait_until(
        lambda: set(threading.enumerate()) <= threads and count_open_descriptors() <= descriptors
    )
    assert list(temporary.iterdir()) == []


def test_strict_raises_only_after_an_agent_judge_has_cleaned_up(
    kit, make_judge, workspace, call, monkeypatch
):
    cleaned = []

    started = threading.Event()
    advance_clock_when(monkeypatch, started.is_set)

    async def wait_forever():
        try:
            started.set()
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    agent = agent_judge(
        kit,
        [wait_forever],
        runner=AsyncScriptedRunner(ToolUse("wait_forever"), tokens=TokenUsage(3, 2, 1)),
    )
    failing = make_judge(AsyncScriptedRunner(OSError()))  # It runs first, on the same loop.
    evaluator = Evaluator([failing, agent], strict=True, timeout=0.02)
    with pytest.raises(EvaluationError) as caught:
        call(evaluator.evaluate, "q", "a", workspace=workspace)
    assert ([r.error_kind for r in caught.value.results], cleaned) == (
        ["runner", "timeout"],
        [True],
    )
    assert caught.value.results[1].tokens.total == 3

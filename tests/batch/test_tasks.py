import asyncio
import itertools
import json
import sys
import threading
import time
from collections import Counter

import pytest
from pydantic import BaseModel

from ldai import DataError, MediaPart, Message, RunError, TokenUsage, ToolCall, batch
from ldai._concurrency.call_context import Priority, get_call_context
from ldai.checks import CallsTools, Contains
from ldai.testing import AsyncScriptedRunner, ScriptedRunner, completion_flag, judge_flag

ROWS = [{"question": f"q{n}", "output": "old", "label": 0, "lang": "fr"} for n in range(3)]


def to_upper(question):
    return question.upper()


async def to_upper_async(question):
    return question.upper()


@pytest.mark.parametrize("task", [to_upper, to_upper_async, lambda row: row.input.upper()])
def test_task_generates_responses_without_the_rows_labels(task):
    results = batch.run(ROWS, [Contains("Q1")], task=task)
    assert [(r.output, r.score, r.label) for r in results] == [
        ("Q0", 0, None),
        ("Q1", 1, None),
        ("Q2", 0, None),
    ]


def test_task_can_return_only_an_image():
    image = Message("assistant", (MediaPart.from_url("data:image/png;base64,iVBORw0KGgo="),))

    def has_image(sample):
        return bool(sample.media)

    results = batch.run(ROWS[:1], [has_image], task=lambda question: image)
    assert [(record.score, record.error_message) for record in results] == [(1, None)]


def test_task_receives_named_columns_and_the_raw_conversation():
    chat = [{"role": "user", "content": "Hi"}]
    received = []
    rows = [{"input": chat, "lang": "fr", "documents": ["A."]}]
    batch.run(
        rows, [Contains("a")], task=lambda m, lang, documents, n=1: received.extend([m, lang, n])
    )
    assert received == [chat, "fr", 1]
    with pytest.raises(DataError, match="row 1: task takes 'user', which is not a column"):
        batch.run(rows, [Contains("a")], task=lambda question, user: "")


def test_task_can_return_documents_tool_calls_and_tokens(kit):
    def run_bot(question):
        calls = [{"name": "search", "arguments": {"for": question}, "result": {"hits": 1}}]
        usage = {"tokens": TokenUsage(30, 20, 10), "model": "openai:gpt-5"}
        return {"output": "Nine.", "documents": ["We open at 9."], "tool_calls": calls, **usage}

    kit.set_flag("accuracy", judge_flag("Does it follow {{documents}}?"))
    runner = AsyncScriptedRunner(1)
    judge = kit.ai.create_judge("accuracy", kit.context, runner=runner)
    judged, checked = batch.run(ROWS[:1], [judge, CallsTools(["search"])], task=run_bot)
    assert "We open at 9." in runner.calls[0].input and "search" in runner.calls[0].input
    assert (checked.score, judged.documents) == (1, ("We open at 9.",))
    assert (judged.generation.output_tokens, judged.generation.cost_usd > 0) == (10, True)


def test_task_can_return_a_managed_result_or_vendor_response(kit):
    kit.set_flag("run_bot", completion_flag())
    runner = ScriptedRunner("Hello.", tokens=TokenUsage(3, 2, 1))
    reply = {
        "object": "chat.completion",
        "choices": [{"message": {"role": "assistant", "content": "Hello."}}],
        "usage": {"prompt_tokens": 2, "completion_tokens": 1},
    }
    model = kit.ai.create_model("run_bot", kit.context, runner=runner)
    tasks = {"managed": model.run, "own": lambda question: reply}
    results = batch.run(ROWS[:1], [Contains("Hello")], task=tasks)
    assert [(r.output, r.generation.input_tokens) for r in results] == [("Hello.", 2)] * 2
    assert results.sides == ("managed", "own")


async def wait_forever(question):
    await asyncio.Future()


async def exit_process(question):
    sys.exit(1)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (lambda question: 1 / 0, "division by zero"),
        (lambda question: None, "empty"),
        (lambda question: {"output": " \n"}, "empty"),
        (lambda question: {"output": "a", "documents": [1]}, "documents must be a str"),
        (lambda question: sys.exit(1), "exited"),
        (exit_process, "exited"),
        (wait_forever, "timed out"),
    ],
)
def test_failed_generation_is_an_error_and_is_not_judged(make_judge, task, message):
    runner, timeout = AsyncScriptedRunner(1), 0.01 if task is wait_forever else 60
    results = batch.run(ROWS, [make_judge(runner)], task=task, timeout=timeout)
    assert [(r.score, r.error_kind) for r in results] == [(None, "generation")] * 3
    assert message in next(iter(results)).error_message and runner.calls == []
    gates = batch.check_gates(results, batch.summarize(results), batch.Gate())
    assert [gate.passed for gate in gates if gate.gate == "generation"] == [False]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"trace": json.loads("[" * 220 + "]" * 220)}, "nested more than 100"),
        ({"tokens": TokenUsage(0, -1, 1)}, "token counts must be >= 0"),
        ({"tokens": TokenUsage(0, "many", 1)}, "many"),
    ],
)
def test_unstorable_task_result_is_an_error_in_a_readable_file(tmp_path, fields, message):
    out = tmp_path / "results.jsonl"
    batch.run(ROWS[:1], [Contains("a")], task=lambda question: {"output": "a", **fields}, out=out)
    [record] = batch.load_results(out)
    assert record.error_kind == "generation" and message in record.error_message


def test_integer_too_long_for_json_is_stored_as_its_digits(tmp_path):
    out = tmp_path / "results.jsonl"
    rows = [{"input": "q", "limit": [10**5000]}]
    batch.run(rows, [Contains("a")], task=lambda _: {"output": "a", "n": 10**5000}, out=out)
    [record] = batch.load_results(out)
    digits = "1" + "0" * 5000
    assert (record.score, record.columns) == (1, {"limit": [digits], "n": digits})


def test_quota_error_in_a_task_stops_the_run():
    def run_bot(question):
        raise RunError("No credit.", "quota")

    assert (
        batch.run(ROWS, [Contains("a")], task=run_bot, concurrency=1).stopped
        == "run_bot: No credit."
    )


def test_task_is_rerun_but_scores_of_equal_responses_are_reused(make_judge, tmp_path):
    requests, runner = [], AsyncScriptedRunner(1)

    def run_bot(question):
        requests.append(question)
        return str(len(requests)) if question == "q0" else "The same."

    for _ in range(2):
        results = batch.run(ROWS, [make_judge(runner)], task=run_bot, out=tmp_path / "r.jsonl")
    assert (len(requests), len(runner.calls), results.reused) == (6, 4, 2)


def test_judges_of_one_response_run_concurrently(make_judge):
    barrier = threading.Barrier(3)
    judges = [make_judge(ScriptedRunner(lambda _: barrier.wait(20) * 0), key) for key in "abc"]
    assert [r.score for r in batch.run(ROWS[:1], judges, task=to_upper)] == [0, 0, 0]


def test_task_timeout_and_latency_exclude_throttle_time():
    async def wait_for_rate_limit(question):
        context = get_call_context()
        assert context.priority is Priority.BACKGROUND and context.deadline.excludes_throttle_time
        with context.deadline.track_throttle_time():
            await asyncio.sleep(0.25)
        return "a"

    start_time = time.perf_counter()
    [record] = batch.run(ROWS[:1], [Contains("a")], task=wait_for_rate_limit)
    elapsed_ms = (time.perf_counter() - start_time) * 1000
    assert record.score == 1 and record.generation.duration_ms < elapsed_ms - 240


class Answer(BaseModel):
    city: str


class AgentOutput(BaseModel):
    output: str
    trace_id: str


OPENAI_CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "refund", "arguments": '{"order": 7}'},
}


@pytest.mark.parametrize(
    ("value", "output", "columns", "calls"),
    [
        ({"output": "Done.", "trace_id": "t1"}, "Done.", {"trace_id": "t1"}, []),
        ({"output": "Done.", "lang": "en"}, "Done.", {"task.lang": "en"}, []),
        ({"output": "Done.", "tool_calls": [OPENAI_CALL]}, "Done.", {}, [("refund", {"order": 7})]),
        (AgentOutput(output="Done.", trace_id="t1"), "Done.", {"trace_id": "t1"}, []),
        (Answer(city="Oslo"), '{"city":"Oslo"}', {}, []),
        ({"output": Answer(city="Oslo")}, '{"city":"Oslo"}', {}, []),
    ],
)
def test_task_result_shapes(value, output, columns, calls):
    [record] = batch.run(ROWS[:1], [Contains("o")], task=lambda question: value)
    assert (record.error_message, record.output) == (None, output)
    assert record.columns == {"lang": "fr", **columns}
    assert [(call.name, call.arguments) for call in record.tool_calls] == calls


def test_empty_documents_from_a_task_are_judged_as_no_documents(kit, tmp_path):
    kit.set_flag("accuracy", judge_flag("Does it follow {{documents}}?"))
    runner = AsyncScriptedRunner(0)
    judge = kit.ai.create_judge("accuracy", kit.context, runner=runner)
    rows = [{"input": "When do you open?", "documents": ["From the data."]}]
    [record] = batch.run(rows, [judge], task=lambda _: {"output": "At nine.", "documents": []})
    assert (record.score, record.documents, record.sample.has_documents) == (0, (), True)
    assert "DOCUMENTS" in runner.calls[0].input and "From the data" not in runner.calls[0].input


def test_logged_tool_calls_do_not_count_for_a_new_response():
    log = [
        {"role": "user", "content": "Refund order 7."},
        {"role": "assistant", "tool_calls": [OPENAI_CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Refunded."},
        {"role": "assistant", "content": "It is refunded."},
    ]
    [record] = batch.run([{"messages": log}], [CallsTools(["refund"])], task=lambda _: "No.")
    assert (record.score, record.tool_calls) == (0, ())


def test_task_latency_excludes_time_that_the_run_spends_on_other_rows():
    is_blocked, is_finished = threading.Event(), threading.Event()

    async def answer_question(question):
        if question == "q1":
            await asyncio.to_thread(is_blocked.wait, 20)
            is_finished.set()
        return "a"

    def block_run_until_the_task_finishes():
        is_blocked.set()
        assert is_finished.wait(20)

    options = {"task": answer_question, "on_progress": block_run_until_the_task_finishes}
    assert [record.score for record in batch.run(ROWS[:2], [Contains("a")], **options)] == [1, 1]


def test_tasks_and_async_checks_share_one_event_loop():
    loops = set()

    async def record_loop(value):
        loops.add(asyncio.get_running_loop())
        return "a" if isinstance(value, str) else True

    async def run_on_this_loop():
        await batch.run_async(ROWS, [record_loop], task=record_loop)
        assert loops == {asyncio.get_running_loop()}

    batch.run(ROWS, [record_loop], task=record_loop)
    assert len(loops) == 1
    loops.clear()
    asyncio.run(run_on_this_loop())


def test_trials_generate_each_row_again_and_report_pass_at_k():
    counts = Counter()

    async def flaky_agent(question):
        counts[question] += 1
        return "bad" if question == "q0" and counts[question] == 2 else "good"

    results = batch.run(ROWS, [Contains("good")], task=flaky_agent, trials=4, concurrency=1)
    assert [(r.row, r.trial) for r in results] == [(n, t) for n in (1, 2, 3) for t in range(4)]
    summary = batch.summarize(results)
    [judge] = summary.judges
    assert (summary.rows, results.trials, set(counts.values())) == (3, 4, {4})
    assert (judge.pass_at_k, judge.pass_all_k) == (1, pytest.approx(2 / 3))


def test_trials_do_not_share_a_mutable_conversation():
    def append_reply(messages):
        messages[0]["content"] += "!"
        messages.append({"role": "assistant", "content": "Hello."})
        return f"{len(messages)} {messages[0]['content']}"

    rows = [{"input": [{"role": "user", "content": "Hi"}]}]
    results = batch.run(rows, [Contains("2")], task=append_reply, trials=3)
    assert [record.output for record in results] == ["2 Hi!"] * 3


def test_task_with_a_fingerprint_resumes_its_trials(make_judge, tmp_path):
    out, runner, numbers = tmp_path / "results.jsonl", AsyncScriptedRunner(1), itertools.count()

    def run_agent(question):
        if (number := next(numbers)) == 4:
            raise RunError("No credit.", "quota")
        call = ToolCall("search", {"n": number}, result="found")
        return {"output": "Done.", "tool_calls": [call], "documents": [], "number": number}

    def run(trials):
        criteria = [make_judge(runner)]
        return batch.run(ROWS, criteria, task=run_agent, trials=trials, out=out, concurrency=1)

    run_agent.fingerprint = "v1"
    stopped = run(2)
    resumed = run(2)
    assert (stopped.finished, resumed.finished, resumed.reused) == (False, True, 4)
    assert list(resumed)[:4] == list(stopped)[:4]
    assert [r.columns["number"] for r in batch.load_results(out)] == [0, 1, 2, 3, 5, 6]
    assert (run(3).reused, len(runner.calls)) == (6, 9)
    run_agent.fingerprint = "v2"
    assert run(1).reused == 0


def test_task_without_a_fingerprint_regenerates_every_trial_after_a_stop(make_judge, tmp_path):
    runner, numbers = AsyncScriptedRunner(1), itertools.count()

    def run_agent(question):
        if next(numbers) == 4:
            raise RunError("No credit.", "quota")
        return "Done."

    options = {"task": run_agent, "trials": 2, "out": tmp_path / "results.jsonl", "concurrency": 1}
    stopped, resumed = (batch.run(ROWS, [make_judge(runner)], **options) for _ in range(2))
    assert (stopped.finished, resumed.reused) == (False, 4)
    assert (next(numbers), len(runner.calls)) == (5 + 6, 6)

"""Cases for what only ldai has."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import (
    ANSWER,
    QUESTION,
    USER,
    case,
    microseconds,
    microseconds_async,
    per_second_threads,
)
from ldclient.async_client import AsyncLDClient
from ldclient.async_config import AsyncConfig
from ldclient.async_feature_store import AsyncInMemoryFeatureStore
from ldclient.versioned_data_kind import FEATURES
from side_by_side import FLAGS, LD, METRICS, PARAGRAPH, VARIABLES, Runner, client, graph, judge

import ldai
import ldai.batch
from ldai.checks import Contains
from ldai.testing import AsyncScriptedRunner, ToolUse


class SyncRunner:
    def __init__(self, text='{"reasoning": "Right.", "score": 0.9}'):
        self.text = text

    def run(self, input, output_type=None):
        return ldai.RunnerResult(self.text, METRICS)


def time_evaluate(criterion):
    return microseconds(lambda: criterion.evaluate(QUESTION, ANSWER))


def time_evaluate_async(criterion):
    return microseconds_async(lambda: criterion.evaluate_async(QUESTION, ANSWER))


@case
def batch_256():
    return batch(256)


@case
def batch(concurrency=64):
    rows = [ldai.batch.Row(f"{QUESTION} {n}", ANSWER) for n in range(1000)]
    judges = [client().create_judge("judge-0", USER)]
    with tempfile.TemporaryDirectory() as directory:
        started = time.perf_counter()
        results = ldai.batch.run(
            rows, judges, out=Path(directory, "out.jsonl"), concurrency=concurrency
        )
        elapsed = time.perf_counter() - started
        assert sum(record.score == 0.9 for record in results) == 1000
    return 1000 / elapsed


@case
def graph_10k():
    return graph(10_000)


@case
def http_threads():
    with client() as ai:
        shared = ai.create_judge("judge-0", USER)
        return per_second_threads(lambda: shared.evaluate(QUESTION, ANSWER).success, 64)


@case
def create_judge():
    ai = client()
    return microseconds(lambda: ai.create_judge("judge-0", USER))


@case
def async_config():
    store, ready = AsyncInMemoryFeatureStore(), []
    short = {
        "key": "short",
        "version": 1,
        "on": False,
        "offVariation": 0,
        "variations": [FLAGS["short"]],
    }
    ld_client = AsyncLDClient(
        AsyncConfig("key", feature_store=store, use_ldd=True, send_events=False)
    )
    ai = ldai.AsyncLDAIClient(ld_client)

    async def operation():
        if not ready:
            ready.append(await store.init({FEATURES: {"short": short}}))
        assert (await ai.completion_config("short", USER, None, VARIABLES)).enabled

    return microseconds_async(operation)


@case
def sync_call_sync_runner():
    return time_evaluate(judge(SyncRunner()))


@case
def sync_call_async_runner():
    return time_evaluate(judge(Runner()))


@case
def async_call_sync_runner():
    return time_evaluate_async(judge(SyncRunner()))


@case
def evaluator_5():
    return time_evaluate(ldai.Evaluator([judge(Runner())] * 5))


@case
def evaluator_50():
    return time_evaluate(ldai.Evaluator([judge(Runner())] * 50))


@case
def panel():
    return time_evaluate_async(ldai.Panel([judge(Runner())] * 3))


@case
def compare():
    shared = judge(Runner())
    return microseconds_async(lambda: shared.compare_async(QUESTION, ANSWER, PARAGRAPH))


@case
def check():
    return time_evaluate(Contains("30 days"))


def time_brace_parsing(size):
    shared = judge(SyncRunner("if (x) { " * (size // 9) + '{"score": 1}'))
    assert shared.evaluate(QUESTION, ANSWER).score == 1
    return time_evaluate(shared)


@case
def braces_100k():
    return time_brace_parsing(100_000)


@case
def braces_1m():
    return time_brace_parsing(1_000_000)


def time_submit(rate):
    """Paced like live traffic, while the judges really run."""
    with client() as ai, ldai.BackgroundEvaluator() as background:
        judges = [ai.create_judge(f"judge-{n}", USER, sampling_rate=rate) for n in range(3)]
        evaluator, config, elapsed = ldai.Evaluator(judges), ai.completion_config("short", USER), 0
        for _ in range(300):
            tracker, started = config.create_tracker(), time.perf_counter()
            assert background.submit(evaluator, QUESTION, ANSWER, tracker=tracker) is bool(rate)
            elapsed += time.perf_counter() - started
            time.sleep(0.002)
    return elapsed / 300 * 1e6


@case
def submit():
    return time_submit(1)


@case
def submit_skipped():
    return time_submit(0)


@case
def job():
    ai = ldai.LDAIClient(LD, runner_factory=lambda _: Runner())
    tracker = ai.completion_config("short", USER).create_tracker()

    def operation():
        text = ldai.EvaluationJob.create(
            ["judge-0"], USER, QUESTION, ANSWER, tracker=tracker
        ).to_json()
        assert ai.run_job(ldai.EvaluationJob.from_json(text))[0].success

    return microseconds(operation)


@case
def stream():
    with client() as ai:
        model = ai.create_model("short", USER)
        return microseconds(lambda: list(model.stream("no-delay")))


@case
def stream_async():
    model = client().create_model("short", USER)

    async def operation():
        assert len([text async for text in model.stream_async("no-delay")]) == 500

    return microseconds_async(operation)


@case
def agent():
    def search(query: str):
        return ANSWER

    ai = client()
    tool = ldai.LDTool("search", parameters={"type": "object", "properties": {"query": {}}})
    default = ldai.AIAgentConfigDefault(enabled=True, tools={"search": tool})

    def operation():
        runner = AsyncScriptedRunner(ToolUse("search", {"query": "refund"}), ANSWER)
        ai.create_agent("no-flag", USER, [search], default, runner=runner).run(QUESTION)

    return microseconds(operation)


def agent_judge(files):
    ai = client()
    with tempfile.TemporaryDirectory() as workspace:
        for number in range(files):
            Path(workspace, f"{number}.py").write_text(PARAGRAPH * 5)

        def operation():
            runner = AsyncScriptedRunner(ToolUse("search_files", {"text": "refund"}), 1)
            agent_judge = ai.create_agent_judge("judge-0", USER, runner=runner)
            assert agent_judge.evaluate(QUESTION, ANSWER, workspace=workspace).success

        return microseconds(operation)


@case
def agent_judge_100():
    return agent_judge(100)


@case
def agent_judge_1k():
    return agent_judge(1000)


def command(*arguments):
    line = [sys.executable, "-m", "ldai.cli", *arguments]
    return microseconds(lambda: subprocess.run(line, capture_output=True, check=True))


@case
def command_start():
    return command("--help")


@case
def command_small():
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as data:
        print("input,output", *(f"q{n},a" for n in range(10)), sep="\n", file=data, flush=True)
        return command("eval", data.name, "--rubric", "Right?", "--model", "openai:gpt-4o")

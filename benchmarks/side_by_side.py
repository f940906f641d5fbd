"""Cases that run unchanged on ldai and on the official SDK, which imports under the same name."""

import asyncio
import subprocess
import sys
import time

from harness import (
    ANSWER,
    QUESTION,
    USER,
    case,
    flag,
    judge_flags,
    ld_client,
    microseconds,
    microseconds_async,
    per_second_async,
    per_second_threads,
)

import ldai
from ldai.tracker import TokenUsage

IS_LDAI = hasattr(ldai, "Criterion")
if IS_LDAI:
    from ldai import LDAIMetrics
else:
    from ldai.providers import LDAIMetrics

PARAGRAPH = "Answer from the knowledge base only, and say so when you are unsure.\n" * 12
VARIABLES = {f"v{n}": f"value {n}" for n in range(10)}
SECTIONS = "{{#docs}}\n## {{title}}\n{{body}}\n{{^tags}}untagged{{/tags}}\n{{/docs}}"
DOCS = {"docs": [{"title": f"Doc {n}", "body": PARAGRAPH, "tags": []} for n in range(20)]}
SCHEMA = {"type": "object", "properties": {n: {"type": "string"} for n in "abc"}, "required": ["a"]}
LONG = "".join(f"{PARAGRAPH}{{{{v{n}}}}}\n" for n in range(10))
ATTACHED = {"judges": [{"key": f"judge-{n}", "samplingRate": 1} for n in range(3)]}
FLAGS = {
    "short": flag("You help {{ldctx.name}} with {{v0}}."),
    "long": flag(LONG),
    "longer": flag(LONG * 10),
    "sections": flag(SECTIONS),
    "multi": flag("You help {{ldctx.user.name}} of {{ldctx.org.key}}."),
    "tools": flag(
        "Hi.", tools={f"t{n}": {"name": f"t{n}", "parameters": SCHEMA} for n in range(50)}
    ),
    "agent": flag("", instructions="You help {{ldctx.name}} with {{v0}}."),
    "judged": flag("You help {{ldctx.name}}.", judgeConfiguration=ATTACHED),
    **judge_flags(5),
    **{f"many-{n}": flag(f"Prompt {n} for {{{{v0}}}}.") for n in range(1000)},
}
LD = ld_client(FLAGS)
METRICS = LDAIMetrics(success=True, tokens=TokenUsage(100, 90, 10))


def client():
    if not IS_LDAI:
        return ldai.LDAIClient(LD)
    from ldai.providers import Providers

    return ldai.LDAIClient(LD, runner_factory=Providers())


def get_async_method(target, method):
    return getattr(target, f"{method}_async" if IS_LDAI else method)


class Runner:
    def __init__(self, delay=0):
        self.delay = delay

    async def run(self, input, output_type=None):
        if self.delay:
            await asyncio.sleep(self.delay)
        return ldai.RunnerResult("", METRICS, parsed={"reasoning": "Right.", "score": 0.9})


def judge(runner, number=0):
    return ldai.Judge(client().judge_config(f"judge-{number}", USER), runner)


def lookup(key, variables=VARIABLES, context=USER):
    ai = client()

    def operation():
        config = ai.completion_config(key, context, None, variables)
        return config.messages[0].content, config.model.name, config.tools

    return microseconds(operation)


@case
def short_config():
    return lookup("short")


@case
def long_config():
    return lookup("long")


@case
def longer_config():
    return lookup("longer")


@case
def sections_config():
    return lookup("sections", DOCS)


@case
def multi_context_config():
    return lookup("multi", context=USER.create_multi(USER, USER.create("acme", "org")))


@case
def tools_config():
    return lookup("tools")


@case
def judged_config():
    return lookup("judged")


@case
def agent_config():
    ai = client()
    return microseconds(lambda: ai.agent_config("agent", USER, None, VARIABLES).instructions)


@case
def rotating_configs():
    ai, keys = client(), [f"many-{n}" for n in range(1000)]
    return (
        microseconds(lambda: [ai.completion_config(k, USER, None, VARIABLES) for k in keys]) / 1000
    )


@case
def tracker():
    config = client().completion_config("short", USER)
    return microseconds(lambda: config.create_tracker().track_metrics_of(lambda _: METRICS, str))


@case
def judge_call():
    evaluate = get_async_method(judge(Runner()), "evaluate")
    return microseconds_async(lambda: evaluate(QUESTION, ANSWER))


@case
def fan_out():
    evaluate = get_async_method(
        ldai.Evaluator([judge(Runner(0.2), n) for n in range(5)]), "evaluate"
    )
    return microseconds_async(lambda: evaluate(QUESTION, ANSWER))


def measure_verdict_rate(callers, *, create_each=False):
    def make_operation():
        ai = client()
        shared = ai.create_judge("judge-0", USER)

        async def operation():
            judge = ai.create_judge("judge-0", USER) if create_each else shared
            return (await get_async_method(judge, "evaluate")(QUESTION, ANSWER)).score == 0.9

        return operation

    return per_second_async(make_operation, callers)


@case
def http_64():
    return measure_verdict_rate(64)


@case
def http_256():
    return measure_verdict_rate(256)


@case
def http_create_each():
    return measure_verdict_rate(32, create_each=True)


@case
def managed_64():
    def make_operation():
        ai = client()

        async def operation():
            model = ai.create_model("short", USER, variables=VARIABLES)
            return (await get_async_method(model, "run")(QUESTION)).content

        return operation

    return per_second_async(make_operation, 64)


@case
def http_cpu():
    started = time.process_time()
    calls = measure_verdict_rate(64) * 2.5
    return (time.process_time() - started) / calls * 1e6


@case
def threaded_configs():
    ai = client()
    return per_second_threads(lambda: ai.completion_config("short", USER, None, VARIABLES), 64, 1)


@case
def template_config():
    ai = client()
    return microseconds(lambda: ai.completion_config_template("short", USER).messages)


@case
def judge_config():
    ai = client()
    return microseconds(lambda: ai.judge_config("judge-0", USER).messages)


@case
def resume():
    ai = client()
    token = ai.completion_config("short", USER).create_tracker().resumption_token
    return microseconds(lambda: ai.create_tracker(token, USER).value)


def time_judge_call(response):
    evaluate = get_async_method(judge(Runner()), "evaluate")
    return microseconds_async(lambda: evaluate(QUESTION, response))


@case
def judge_megabyte():
    return time_judge_call(PARAGRAPH * 1200)


@case
def judge_megabyte_lines():
    return time_judge_call("response\nhistory\n" * 59_000)


@case
def judge_megabyte_forged():
    return time_judge_call("MESSAGE HISTORY:\n" * 400 + "\n" * 1_000_000)


def graph(size):
    # Shallow, because the peer's traversal is recursive and fails on a chain this long.
    targets = {n: [m for m in range(2 * n + 1, 2 * n + 5) if m < size] for n in range(size)}
    edges = {f"n{n}": [{"key": f"n{m}"} for m in targets[n]] for n in range(size)}
    agents = {key: flag("", instructions=f"You are {key}.") for key in edges}
    ai = ldai.LDAIClient(ld_client({"graph": flag("", root="n0", edges=edges), **agents}))
    visited = []

    def operation():
        visited.clear()
        ai.agent_graph("graph", USER).traverse(lambda node, results: visited.append(node))
        assert len(visited) == size

    return microseconds(operation)


@case
def graph_1k():
    return graph(1000)


@case
def import_time():
    return microseconds(
        lambda: subprocess.run(
            [sys.executable, "-c", "import ldclient; from ldai import LDAIClient"], check=True
        )
    )


@case
def import_own_time():
    """Without the base SDK, which loads more slowly the more optional packages it finds."""
    source = "import ldclient, time; t = time.perf_counter(); from ldai import LDAIClient"
    source += "; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", source])) * 1e6

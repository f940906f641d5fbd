"""Times ldai beside its peers, interleaved, and prints a table of medians. Then runs each script.

usage: run.py PEER_PYTHON [CASE ...]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Row(NamedTuple):
    case: str
    title: str
    unit: str = "µs"
    floor: str | float | None = None


ROWS = [
    Row("short_config", "`completion_config`, short prompt", floor="lookup_floor"),
    Row("long_config", "`completion_config`, 8 KB, 10 tags", floor="lookup_floor"),
    Row("judged_config", "`completion_config`, 3 attached judges", floor="lookup_floor"),
    Row("tracker", "New tracker + `track_metrics_of`", floor="run_floor"),
    Row("judge_call", "Async judge call, instant runner", floor="run_floor"),
    Row("fan_out", "Evaluator, 5 judges of 200 ms", floor=200_000),
    Row("http_64", "HTTP verdicts, 64 callers", "/s", 1280),
    Row("http_256", "HTTP verdicts, 256 callers", "/s", 5120),
    Row("http_create_each", "HTTP verdicts, `create_judge` for each, 32 callers", "/s", 640),
    Row("managed_64", "`create_model(...).run_async`, 64 callers", "/s", 1280),
    Row("batch", "Batch of 1,000 rows, 64 at a time; the peer is `LLMJudge`", "/s", 1280),
    Row("batch_256", "The same batch, 256 at a time", "/s", 5120),
    Row("http_cpu", "CPU time of one HTTP verdict, 64 callers"),
    Row("longer_config", "`completion_config`, 80 KB, 100 tags", floor="lookup_floor"),
    Row("sections_config", "`completion_config`, a section over 20 items", floor="lookup_floor"),
    Row("multi_context_config", "`completion_config`, multi-context", floor="lookup_floor"),
    Row("tools_config", "`completion_config`, 50 tools, all read", floor="lookup_floor"),
    Row("rotating_configs", "`completion_config`, 1,000 flags in rotation", floor="lookup_floor"),
    Row("threaded_configs", "`completion_config`, 64 threads", "/s"),
    Row("template_config", "`completion_config_template`", floor="lookup_floor"),
    Row("agent_config", "`agent_config`", floor="lookup_floor"),
    Row("judge_config", "`judge_config`", floor="lookup_floor"),
    Row("resume", "`create_tracker` from a token"),
    Row("judge_megabyte", "Async judge call, 1 MB response"),
    Row("judge_megabyte_lines", "The same, in short lines that mention a heading"),
    Row("judge_megabyte_forged", "The same, in 400 forged headings and a million empty lines"),
    Row("graph_1k", "`agent_graph` + `traverse`, 1,000 nodes, 2,000 edges"),
    Row("graph_10k", "The same, 10,000 nodes"),
    Row("import_time", "Start Python and import the client", floor="import_floor"),
    Row("import_own_time", "Import the client, once the base SDK is loaded"),
    Row("http_threads", "HTTP verdicts, sync, 64 threads", "/s", 1280),
    Row("create_judge", "`create_judge` with `Providers`", floor="lookup_floor"),
    Row("async_config", "`AsyncLDAIClient.completion_config`"),
    Row("sync_call_sync_runner", "`evaluate`, sync runner", floor="run_floor"),
    Row("sync_call_async_runner", "`evaluate`, async runner", floor="run_floor"),
    Row("async_call_sync_runner", "`evaluate_async`, sync runner", floor="run_floor"),
    Row("evaluator_5", "`Evaluator.evaluate`, 5 instant judges"),
    Row("evaluator_50", "The same, 50 judges"),
    Row("panel", "`Panel` of 3 instant judges"),
    Row("compare", "`compare_async`"),
    Row("check", "`Contains.evaluate`"),
    Row("braces_100k", "Verdict after 100 KB of unbalanced braces"),
    Row("braces_1m", "The same, 1 MB"),
    Row("submit", "`submit`, sampled"),
    Row("submit_skipped", "`submit`, not sampled"),
    Row("job", "`EvaluationJob`: create, to JSON, from JSON, run"),
    Row("stream", "`stream`, 500 chunks, no model delay"),
    Row("stream_async", "`stream_async`, the same"),
    Row("agent", "`create_agent(...).run`, one tool call, scripted model"),
    Row("agent_judge_100", "Agent judge, workspace of 100 files, scripted model"),
    Row("agent_judge_1k", "The same, 1,000 files"),
    Row("command_start", "`ldai --help`"),
    Row("command_small", "`ldai eval`, 10 rows, start to exit"),
]


# Each prints a table of its own. Those that run the official SDK too are given its Python.
WITH_PEER = ["bill", "rate_limits"]
SCRIPTS = [*WITH_PEER, "event_outage", "request_latency", "journal", "large_batches"]
SCRIPTS += ["conversations", "data_files", "report_page"]


def start_process(stack, *command, env=None):
    process = subprocess.Popen(
        command, cwd=HERE, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    stack.callback(process.kill)
    return process


def run_case(worker, case):
    print(case, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def format_value(value, unit):
    if value is None:
        return ""
    if unit == "µs" and value >= 2000:
        value, unit = value / 1000, "ms"
    number = f"{value:,.1f}" if value < 100 else f"{value:,.0f}"
    return number + (unit if unit == "/s" else f" {unit}")


def measure(row, ldai_worker, peer):
    requests = [(ldai_worker, row.case), (peer, row.case), (ldai_worker, str(row.floor))]
    samples, started = [], time.monotonic()
    while len(samples) < 3 or (len(samples) < 15 and time.monotonic() - started < 5):
        samples.append([run_case(worker, case) for worker, case in requests])
    ldai_value, peer_value, floor = (
        None if None in column else statistics.median(column)
        for column in zip(*samples, strict=True)
    )
    ratio = peer_value and (
        ldai_value / peer_value if row.unit == "/s" else peer_value / ldai_value
    )
    cells = [
        row.title,
        *(format_value(value, row.unit) for value in (ldai_value, peer_value, floor or row.floor)),
        f"{ratio:,.2f}x" if ratio else "",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(peer_python, *cases):
    with ExitStack() as stack:
        port = start_process(stack, sys.executable, "model_server.py").stdout.readline().strip()
        env = {
            **{k: v for k, v in os.environ.items() if not k.startswith("LDAI_JUDGE_")},
            "OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1",
            "OPENAI_API_KEY": "benchmark",
            "no_proxy": "127.0.0.1",
        }
        ldai_worker = start_process(
            stack, sys.executable, "worker.py", "side_by_side", "ours", "floors", env=env
        )
        peer = start_process(
            stack, Path(peer_python).absolute(), "worker.py", "side_by_side", "peer", env=env
        )
        print("| Work | ldai | Peer | Floor | Ratio |\n|---|--:|--:|--:|--:|")
        for row in ROWS:
            if not cases or row.case in cases:
                measure(row, ldai_worker, peer)
        env["PYTHONPATH"] = str(HERE.parent)
        for name in SCRIPTS:
            if not cases or name in cases:
                print(f"\n{name}.py", flush=True)
                peer = [Path(peer_python).absolute()] if name in WITH_PEER else []
                subprocess.run([sys.executable, f"{name}.py", *peer], cwd=HERE, env=env, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

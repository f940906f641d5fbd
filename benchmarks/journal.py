"""What the journal costs a request, how fast it writes, and how fast it finds the worst replies.

Run it with `python benchmarks/journal.py`. It needs 2 GB of temporary disk space.
"""

import contextlib
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import ANSWER, QUESTION, USER
from side_by_side import Runner, client

import ldai
from ldai.journal import Journal

REQUESTS, PER_SECOND = 1000, 200
JUDGMENTS_PER_SECOND, SECONDS = 1000, 4
DAYS = 30


def burn_cpu(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(100))


def serve_requests(journal, requests, per_second, work):
    """Serve requests that are each judged once, by an in-process model. Return the latencies."""
    latencies = []
    with client() as ai, ldai.BackgroundEvaluator(journal=journal) as background:
        judge = ai.create_judge("judge-0", USER, runner=Runner(0.01))
        start_time = time.perf_counter()
        for number in range(requests):
            time.sleep(max(0, start_time + number / per_second - time.perf_counter()))
            started = time.perf_counter()
            tracker = ai.completion_config("short", USER).create_tracker()
            burn_cpu(work)
            background.submit(judge, QUESTION, ANSWER, tracker=tracker)
            latencies.append((time.perf_counter() - started) * 1000)
    assert background.stats.failed == background.stats.dropped == 0
    return latencies


def connect(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def measure_latency(directory):
    print(f"| A 1 ms request, {PER_SECOND} a second, all judged | p50 | p99 |\n|---|--:|--:|")
    with Journal(directory / "latency.db") as journal:
        for title, selected in (("No journal", None), ("A journal", journal)):
            cuts = statistics.quantiles(
                serve_requests(selected, REQUESTS, PER_SECOND, 0.001), n=100
            )
            print(f"| {title} | {cuts[49]:.2f} ms | {cuts[98]:.2f} ms |", flush=True)


def measure_throughput(path):
    offered, start_time = JUDGMENTS_PER_SECOND * SECONDS, time.perf_counter()
    with Journal(path) as journal:
        serve_requests(journal, offered, JUDGMENTS_PER_SECOND, 0)
    seconds = time.perf_counter() - start_time
    with connect(path) as connection:
        [stored] = connection.execute("SELECT count(*) FROM ldai_results").fetchone()
    print(
        f"\nOf {offered:,} judgments in {SECONDS} s, {stored:,} were stored after {seconds:.2f} s."
    )


def fill_journal(path, rows):
    """Add copies of the first response, with other scores, evenly over the last 30 days."""
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})"
    # Ids in order keep this short. A real journal's are random, which slows only the writing.
    id = f"printf('%08d%024d', {rows}, i)"
    when = f"{time.time()} - ({rows} - i) * {DAYS * 86_400 / rows}"
    score = "(i * 7919 % 101) / 100.0"
    with connect(path) as connection:
        connection.executescript(f"""
            PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -200000;
            CREATE TEMP TABLE response AS SELECT * FROM ldai_responses LIMIT 1;
            CREATE TEMP TABLE result AS SELECT * FROM ldai_results LIMIT 1;
            DELETE FROM ldai_responses; DELETE FROM ldai_results;
            {numbers} INSERT INTO ldai_responses SELECT {id}, {when}, run_id, config_key,
                variation_key, model, provider, context_key, people, sample, sample_version,
                config_version, session_id FROM n, response;
            {numbers} INSERT INTO ldai_results SELECT {id}, judge, {when}, config_key, model,
                provider, {score}, {score}, lower_is_better, result, judge_fingerprint, threshold
                FROM n, result;
            PRAGMA journal_mode = WAL;
        """)


def run_report(path, *options):
    """Run the command, and return its wall time, its CPU time and its peak memory in MB."""
    # A child's own peak, since its resource usage starts from that of this process.
    program = (
        "import atexit, pathlib, ldai.cli;"
        "atexit.register(lambda: print(pathlib.Path('/proc/self/status').read_text()));"
        "ldai.cli.main()"
    )
    start_time, cpu_before = time.perf_counter(), sum(os.times()[2:4])
    output = subprocess.check_output([sys.executable, "-c", program, "report", path, *options])
    size = int(output.partition(b"VmHWM:")[2].split()[0]) / 1024
    return time.perf_counter() - start_time, sum(os.times()[2:4]) - cpu_before, size


def measure_worst_query(path):
    print("\n| `ldai report --worst 20`, best of 3 | Rows | Time | CPU | Memory |")
    print("|---|--:|--:|--:|--:|")
    for rows, since in ((10_000, ["24h"]), (1_000_000, ["24h", "30d"])):
        fill_journal(path, rows)
        for age in since:
            seconds, cpu, size = min(
                run_report(path, "--worst=20", f"--since={age}") for _ in range(3)
            )
            columns = f"{seconds:.2f} s | {cpu:.2f} s | {size:.0f} MB"
            print(f"| `--since {age}` | {rows:,} | {columns} |", flush=True)


with tempfile.TemporaryDirectory() as name:
    measure_latency(Path(name))
    measure_throughput(Path(name, "journal.db"))
    measure_worst_query(Path(name, "journal.db"))

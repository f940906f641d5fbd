"""The CPU time of `ldai eval` from start to exit, beside that of another checkout.

usage: command_cpu.py [OTHER_CHECKOUT] [--runs N]

For release 0.2.0, first run `git worktree add ../ldai-0.2.0 523abf3`. Both checkouts use this
interpreter and its packages, and their runs alternate. Two judges score each row, on a loopback
model that answers after 50 ms. The last table is one judge's throughput inside `batch.run`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL_LATENCY_SECONDS = 0.05
CONCURRENCY = 64
EVAL = "-m ldai.cli eval rows.jsonl --rubric Right? --rubric Polite? --model openai:gpt-6-luna"
THROUGHPUT_SCRIPT = f"""
import time
from ldai import batch, rubrics
judges = [rubrics.Rubric("Right?").judge("openai:gpt-6-luna")]
rows = [batch.Row(f"question {{n}}", "answer") for n in range(1000)]
batch.run(rows[:1], judges)
start = time.perf_counter()
results = batch.run(rows, judges, out="results.jsonl", concurrency={CONCURRENCY})
print(len(rows) / (time.perf_counter() - start))
assert all(record.score == 0.9 for record in results)
"""


def run_python(arguments, directory, env):
    """Return the CPU seconds and the output of a Python process that starts with no results."""
    Path(directory, "results.jsonl").unlink(missing_ok=True)
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=directory, env=env, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    return usage.ru_utime + usage.ru_stime, output


def compute_medians(measure, environments, run_count):
    """Alternate between the environments, and discard the first run, which compiles bytecode."""
    runs = [[measure(env) for env in environments] for _ in range(run_count + 1)]
    return [statistics.median(values) for values in zip(*runs[1:], strict=True)]


def write_rows(directory, row_count):
    with Path(directory, "rows.jsonl").open("w") as file:
        for number in range(row_count):
            row = {"input": f"{number} " + "question " * 30, "output": "answer " * 60}
            print(json.dumps(row), file=file)


def main(checkouts, run_count, port, directory):
    env = {
        **os.environ,
        "OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1",
        "OPENAI_API_KEY": "benchmark",
        "no_proxy": "127.0.0.1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(Path(directory, "bytecode")),
    }
    environments = [{**env, "PYTHONPATH": str(path.resolve())} for path in checkouts]
    arguments = [*EVAL.split(), "--out", "results.jsonl", "--concurrency", str(CONCURRENCY)]
    print("| CPU time | This checkout | Other | Ratio |\n|---|--:|--:|--:|")
    for row_count in (10, 1000):
        write_rows(directory, row_count)
        seconds = compute_medians(
            lambda env: run_python(arguments, directory, env)[0], environments, run_count
        )
        other = f"{seconds[1]:.2f} s | {seconds[0] / seconds[1]:.2f}" if seconds[1:] else " | "
        print(f"| {row_count:,} rows | {seconds[0]:.2f} s | {other} |", flush=True)
    rates = compute_medians(
        lambda env: float(run_python(["-c", THROUGHPUT_SCRIPT], directory, env)[1]),
        environments,
        run_count,
    )
    possible_rate = CONCURRENCY / MODEL_LATENCY_SECONDS
    cells = " | ".join(f"{rate:,.0f} ({rate / possible_rate:.0%})" for rate in rates)
    print(f"\n| Verdicts per second, of {possible_rate:,.0f} possible | {cells} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_checkout", type=Path, nargs="?")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    checkouts = [ROOT, *filter(None, [options.other_checkout])]
    server_command = [sys.executable, ROOT / "benchmarks/model_server.py"]
    with (
        subprocess.Popen(server_command, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as directory,
    ):
        try:
            main(checkouts, options.runs, server.stdout.readline().strip(), directory)
        finally:
            server.kill()

"""The time and peak memory of `ldai eval` on rows of 2 KB: a first run, a rerun and a report.

usage: large_batches.py [--trials] [ROW_COUNT ...]

With --trials, it compares 1 and 5 trials of an instant task and a check instead. The default row
counts take a few minutes. The model answers at once, so only ldai's own work is measured.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EVAL = (
    "eval rows.jsonl --rubric Right?no-delay --model openai:gpt-6-luna --label ok"
    " --concurrency 64 --out results.jsonl"
)
TRIALS = "eval rows.jsonl --task agent:answer --check agent:is_long --concurrency 64 --trials"
RERUN_COMMANDS = {
    "First run": EVAL,
    "Rerun": EVAL,
    "`report --html`": "report results.jsonl --html report.html",
}
TRIAL_COMMANDS = {f"`--trials {n}`": f"{TRIALS} {n} --out trials-{n}.jsonl" for n in (1, 5)}
AGENT_MODULE = """
async def answer(question):
    return "answer " * 143

async def is_long(sample):
    return len(sample.output) > 100
"""


def measure_command(line, directory, env):
    """Run `ldai`, and format its wall time, CPU time and peak memory."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "ldai.cli", *line.split()]
    process = subprocess.Popen(command, cwd=directory, env=env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    wall_seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{wall_seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {megabytes:.0f} MB"


def main(commands, row_counts, port):
    env = {
        **os.environ,
        "OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1",
        "OPENAI_API_KEY": "benchmark",
        "no_proxy": "127.0.0.1",
        "PYTHONPATH": str(ROOT),
    }
    print(f"| `ldai eval`, rows of 2 KB | {' | '.join(commands)} |\n|---|{'--:|' * len(commands)}")
    for row_count in row_counts:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "agent.py").write_text(AGENT_MODULE)
            with Path(directory, "rows.jsonl").open("w") as file:
                for n in range(row_count):
                    texts = {"input": f"{n} " + "question " * 111, "output": "answer " * 143}
                    print(json.dumps({**texts, "ok": n % 2}), file=file)
            cells = " | ".join(measure_command(line, directory, env) for line in commands.values())
        print(f"| {row_count:,} rows | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row_counts", type=int, nargs="*")
    parser.add_argument("--trials", action="store_true")
    options = parser.parse_args()
    row_counts = options.row_counts or ([10_000] if options.trials else [10_000, 100_000])
    server_command = [sys.executable, ROOT / "benchmarks/model_server.py"]
    with subprocess.Popen(server_command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().strip()
            main(TRIAL_COMMANDS if options.trials else RERUN_COMMANDS, row_counts, port)
        finally:
            server.kill()

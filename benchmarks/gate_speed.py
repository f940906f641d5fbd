"""CPU time of the statistics of 100,000 rows, in this checkout and optionally in another one.

Run it with `python -m benchmarks.gate_speed [OTHER_CHECKOUT]`. Each case runs in a new process.
"""

import random
import subprocess
import sys
import time
import timeit
from pathlib import Path

from ldai import batch

ROW_COUNT = 100_000
CASES = ("plain", "clustered", "labels", "baseline", "continuous baseline", "groups", "live")


def build_results(case, seed):
    draw = random.Random(seed).random
    return batch.Results.from_records(
        batch.Record(
            row=row,
            judge="accuracy",
            model="openai:gpt-5",
            variant="ab"[row % 2] if case == "live" else None,
            time=6.0 * row if case == "live" else None,
            score=draw() if case.startswith("continuous") else round(draw() ** 0.3, 1),
            label=float(draw() < 0.8) if case == "labels" and row % 10 == 0 else None,
            input="q",
            output="a" * (1 + row % 50),
            input_hash=str(row // 5 if case == "clustered" else row),
            row_hash=str(row),
            input_tokens=100,
            output_tokens=10,
            cost_usd=0.001,
            duration_ms=1000 * draw(),
            columns={"topic": row % 20},
        )
        for row in range(1, ROW_COUNT + 1)
    )


def measure_case(case):
    """Return the CPU seconds of a first call, with its imports, and of the fastest of three."""
    results = build_results(case, 0)
    baseline = build_results(case, 1) if case.endswith("baseline") else None
    by, gate = "topic" if case == "groups" else None, batch.Gate(fail_under=0.5, baseline=baseline)

    def compute_findings():
        summary = batch.summarize(results, by=by, independent=case == "live")
        return batch.findings(summary, batch.check_gates(results, summary, gate))

    times = timeit.repeat(compute_findings, "gc.enable()", time.process_time, 3, number=1)
    return f"{times[0]:5.2f} s first, {min(times):5.2f} s warm"


def run_case(checkout, case):
    """Run this file against the `ldai` of `checkout`."""
    source = f"import runpy; print(runpy.run_path({__file__!r})['measure_case']({case!r}))"
    return subprocess.check_output([sys.executable, "-c", source], cwd=checkout, text=True).rstrip()


def main():
    checkouts = [Path(__file__).parent.parent, *sys.argv[1:]]
    for case in CASES:
        print(f"{case:20}", *(run_case(c, case) for c in checkouts), sep=" | ", flush=True)


if __name__ == "__main__":
    main()

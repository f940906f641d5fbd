"""Seeded simulations of the baseline gate, early stopping and the live gate.

Run it with `python -m benchmarks.gate_simulations`. It calls the functions that decide real runs.

Binary scores: 80% of the responses are good, and each run flips 10% of its verdicts. Skewed scores
have five grades, 65% of them the best and 4% the worst, and each run redraws 40% of them.
"""

from collections import Counter

import numpy as np

from benchmarks.simulations import GRADES, SKEWED, draw_grades, draw_uniform, print_table
from ldai.batch._statistics.comparison_gates import Decision, decide_regression, decide_sequentially
from ldai.batch._statistics.early_stopping import compute_batch_ends
from ldai.batch._statistics.intervals import ClusteredMean, adjust_for_sampling
from ldai.batch._statistics.live import LIVE_ALPHA, estimate_sequentially

RUN_COUNT = 2000
LIVE_RUN_COUNT = 200
KINDS = ("binary", "skewed")
MARGIN = 0.05
FLIP_RATE, REDRAW_RATE = 0.1, 0.4
FAILURES = {Decision.SIGNIFICANT, Decision.EXCEEDS_MARGIN}


def draw_scores(random, kind, row_count, drop):
    """Return the scores of an old and a new run, whose expected means differ by `drop`."""
    if kind == "binary":
        old = random.random(row_count) < 0.8
        new = old & (random.random(row_count) >= drop / (0.8 * (1 - 2 * FLIP_RATE)))
        return [1.0 * (good ^ (random.random(row_count) < FLIP_RATE)) for good in (old, new)]
    stable, *redrawn = random.choice(GRADES, (3, row_count), p=SKEWED)
    old, new = np.where(random.random((2, row_count)) < REDRAW_RATE, redrawn, stable)
    return old, new * (random.random(row_count) >= drop / (GRADES @ SKEWED))


def draw_run(random, kind, row_count, drop, criterion_count):
    """Return the scores of independent criteria, of which only the first has the drop."""
    return [draw_scores(random, kind, row_count, 0 if n else drop) for n in range(criterion_count)]


def estimate_mean(values):
    distinct, counts = np.unique(values, return_counts=True)
    return ClusteredMean(distinct.tolist(), [1] * len(distinct), counts.tolist())


def get_outcome(decisions):
    if decisions & FAILURES:
        return "failed"
    return "inconclusive" if Decision.INCONCLUSIVE in decisions else "passed"


def decide_run(criteria):
    """Return "failed", "inconclusive" or "passed" for a complete run."""
    changes = (estimate_mean(new - old) for old, new in criteria)
    return get_outcome({decide_regression(change, MARGIN, len(criteria)) for change in changes})


def decide_early(criteria, has_baseline):
    """Return the outcome of a run with --stop-early, and the number of rows that it judged."""
    *ends, row_count = compute_batch_ends(len(criteria[0][0]))
    baselines = [estimate_mean(old) for old, _ in criteria]
    for end in ends:
        decisions = set()
        for (old, new), baseline in zip(criteria, baselines, strict=True):
            change = estimate_mean(new[:end] - old[:end])
            if has_baseline:
                samples = estimate_mean(old[:end]), estimate_mean(new[:end])
                change = adjust_for_sampling(change, *samples, baseline)
            decisions.add(decide_sequentially(change, MARGIN, len(criteria)))
        if (outcome := get_outcome(decisions)) != "inconclusive":
            return outcome, end
    return decide_run(criteria), row_count


def simulate_baseline_gate(kind, row_count, drop, criterion_count=1, run_count=RUN_COUNT):
    """Return the fraction of runs with each outcome."""
    random = np.random.default_rng(row_count)
    runs = (draw_run(random, kind, row_count, drop, criterion_count) for _ in range(run_count))
    outcomes = Counter(map(decide_run, runs))
    return {name: outcomes[name] / run_count for name in ("failed", "inconclusive", "passed")}


def simulate_early_stopping(
    kind, row_count, drop, criterion_count=1, run_count=RUN_COUNT, has_baseline=True
):
    """Return the median fraction of the calls that are made, and the fraction of runs that fail.

    Without a baseline, both sides are generated, so the old scores of the other rows are unknown.
    """
    random = np.random.default_rng(row_count)
    runs = (draw_run(random, kind, row_count, drop, criterion_count) for _ in range(run_count))
    outcomes, ends = zip(*(decide_early(run, has_baseline) for run in runs), strict=True)
    return np.median(ends) / row_count, outcomes.count("failed") / run_count


def draw_traffic(random, kind, user_count, first_share, last_share):
    """Return the score, arm and user of each response, in time order.

    Each user has 1 to 8 correlated responses, spread over a tenth of the period. The variation's
    share of new users moves from `first_share` to `last_share`.
    """
    users = np.repeat(np.arange(user_count), random.integers(1, 9, user_count))
    is_variation = random.random(user_count) < np.linspace(first_share, last_share, user_count)
    times = users / user_count + 0.1 * random.random(len(users))
    scores = (draw_uniform(random, users) < 0.8) * 1.0
    if kind == "skewed":
        scores = draw_grades(random, users)
    order = np.argsort(times)
    return scores[order], is_variation[users][order], users[order]


def find_alarm(scores, is_variation, users, look_count):
    """Return the number of responses at the first of the looks that raises an alarm, or `None`."""
    for end in np.linspace(0, len(scores), look_count + 1)[1:].astype(int):
        if 0 < is_variation[:end].sum() < end:
            _, control, variation, radius = estimate_sequentially(
                scores[:end], is_variation[:end], users[:end], LIVE_ALPHA
            )
            if control - variation > radius:
                return end
    return None


def simulate_live_gate(
    kind, *, drop=0.0, start=0.0, shares=(0.5, 0.5), affects_control=False, run_count=LIVE_RUN_COUNT
):
    """Look 100 times at 2,000 users. The mean falls by `drop` after `start` of the responses.

    Returns:
        The fraction of runs with an alarm after `start`, and the median number of the variation's
        responses from `start` to the alarm.
    """
    random, delays = np.random.default_rng(0), []
    for _ in range(run_count):
        scores, is_variation, users = draw_traffic(random, kind, 2000, *shares)
        times = np.linspace(0, 1, len(scores))
        is_affected = (times >= start) & (is_variation | affects_control)
        scores[is_affected & (random.random(len(scores)) < drop / scores.mean())] = 0
        end = find_alarm(scores, is_variation, users, 100)
        if end and (affects_control or times[end - 1] >= start):
            delays.append((is_variation & is_affected)[:end].sum())
    return len(delays) / run_count, np.median(delays) if delays else np.nan


def build_baseline_rows():
    for criterion_count, row_count in ((1, 50), (1, 200), (1, 1000), (2, 200), (5, 50), (5, 200)):
        for kind in KINDS:
            outcomes = [
                simulate_baseline_gate(kind, row_count, drop, criterion_count)
                for drop in (0, 0.05, 0.1, 0.15)
            ]
            rates = [o["failed"] for o in outcomes]
            rates += [outcomes[0]["inconclusive"], outcomes[1]["passed"]]
            yield [f"{criterion_count} on {row_count:,} rows, {kind}", *(f"{r:.1%}" for r in rates)]


def build_early_stopping_rows():
    unchanged = ((1, 5000, 0), (2, 5000, 0), (5, 5000, 0), (1, 1000, 0))
    dropped = ((1, 5000, 0.05), (5, 5000, 0.05), (1, 1000, 0.2), (5, 1000, 0.2))
    for criterion_count, row_count, drop in unchanged + dropped:
        for kind in KINDS:
            row = [f"{criterion_count} on {row_count:,} rows, a drop of {drop:g}, {kind}"]
            for has_baseline in (True, False):
                rates = simulate_early_stopping(
                    kind, row_count, drop, criterion_count, has_baseline=has_baseline
                )
                row += (f"{rate:.1%}" for rate in rates)
            yield row


def build_live_rows():
    cases = {
        "No difference": {},
        "No difference, with a control of 5%": {"shares": (0.95, 0.95)},
        "Both arms fall by 0.2 during a ramp from 5% to 80%": {
            "drop": 0.2,
            "start": 0.5,
            "shares": (0.05, 0.8),
            "affects_control": True,
        },
        "A drop of 0.1 from the start": {"drop": 0.1},
        "A drop of 0.2 from the start": {"drop": 0.2},
        "A drop of 0.2 in the last fifth": {"drop": 0.2, "start": 0.8},
        "A drop of 0.4 in the last tenth": {"drop": 0.4, "start": 0.9},
    }
    for name, options in cases.items():
        for kind in KINDS:
            is_real = options.get("drop") and not options.get("affects_control")
            run_count = LIVE_RUN_COUNT // 4 if is_real else LIVE_RUN_COUNT
            alarms, delay = simulate_live_gate(kind, run_count=run_count, **options)
            yield [f"{name}, {kind}", f"{alarms:.1%}", f"{delay:,.0f}" if is_real else ""]


def main():
    failures = (f"Fails at a drop of {drop}" for drop in (0, 0.05, 0.1, 0.15))
    others = ("Inconclusive at 0", "Passes --conclusive at 0.05")
    print_table(["Criteria", *failures, *others], build_baseline_rows())
    rates = ("Median calls", "Fails", "Median calls, two sides", "Fails, two sides")
    print_table(["Criteria, with --stop-early", *rates], build_early_stopping_rows())
    print_table(["Live gate", "Alarms", "Median responses to the alarm"], build_live_rows())


if __name__ == "__main__":
    main()

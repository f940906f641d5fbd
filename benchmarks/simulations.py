"""Seeded simulations of the confidence intervals and the label audits. Prints Markdown tables.

Run it with `python -m benchmarks.simulations`.
"""

import numpy as np

from ldai.batch._statistics import agreement, bias, intervals
from ldai.batch._statistics.intervals import ClusteredMean

RUN_COUNT = 2000
SIZES = (50, 300, 1000)

# A judge that passes 69% of the rows, where annotators pass 56%.
GOOD_RATE, PASSES_GOOD, PASSES_BAD = 0.56, 0.95, 0.36
GRADES = np.linspace(0, 1, 5)
SKEWED = np.array([0.04, 0.04, 0.07, 0.2, 0.65])
CLUSTER_CORRELATION = 0.6


def draw_clusters(random, size, is_clustered):
    """Return each row's cluster. There are `size` clusters, of 1 row or of 1 to 8."""
    return np.repeat(np.arange(size), random.integers(1, 9, size) if is_clustered else 1)


def draw_uniform(random, clusters):
    """Return uniform numbers, most of which are shared within a cluster."""
    shared = random.random(clusters.max() + 1)[clusters]
    is_shared = random.random(len(clusters)) < CLUSTER_CORRELATION**0.5
    return np.where(is_shared, shared, random.random(len(clusters)))


def draw_grades(random, clusters, probabilities=SKEWED, grades=GRADES):
    return grades[np.searchsorted(np.cumsum(probabilities)[:-1], draw_uniform(random, clusters))]


def draw_verdicts(random, clusters, good, passes_bad=PASSES_BAD):
    return draw_uniform(random, clusters) < np.where(good, PASSES_GOOD, passes_bad)


def estimate_mean(values, clusters):
    return ClusteredMean.from_values(values.tolist(), to_keys(clusters))


def to_keys(clusters):
    return None if clusters[-1] == len(clusters) - 1 else clusters.tolist()


def compute_true_kappa(passes_bad=PASSES_BAD):
    pass_rate = GOOD_RATE * PASSES_GOOD + (1 - GOOD_RATE) * passes_bad
    accuracy = GOOD_RATE * PASSES_GOOD + (1 - GOOD_RATE) * (1 - passes_bad)
    by_chance = pass_rate * GOOD_RATE + (1 - pass_rate) * (1 - GOOD_RATE)
    return (accuracy - by_chance) / (1 - by_chance)


# Each of these draws one data set, and returns an interval and the true value.


def simulate_skewed_mean(random, clusters):
    return estimate_mean(
        draw_grades(random, clusters), clusters
    ).compute_interval(), GRADES @ SKEWED


def simulate_pass_rate(random, clusters):
    rate = random.uniform(0.5, 0.95)
    return estimate_mean(draw_uniform(random, clusters) < rate, clusters).compute_interval(), rate


def simulate_corrected_rate(random, clusters):
    """These clusters are labelled, and three times as many are not."""
    label_count = len(clusters)
    clusters = np.concatenate([clusters + n * (clusters[-1] + 1) for n in range(4)])
    good = draw_uniform(random, clusters) < GOOD_RATE
    passed = draw_verdicts(random, clusters, good)
    labels = np.where(np.arange(len(good)) < label_count, good, np.nan)
    corrected = bias.compute_corrected_rate(passed * 1.0, passed, labels, to_keys(clusters))
    return corrected.interval, GOOD_RATE


def simulate_kappa(random, clusters):
    good = draw_uniform(random, clusters) < GOOD_RATE
    passed = draw_verdicts(random, clusters, good)
    return agreement.compute_kappa_interval(passed, good, to_keys(clusters)), compute_true_kappa()


def simulate_kappa_difference(random, clusters):
    good = draw_uniform(random, clusters) < GOOD_RATE
    a, b = (draw_verdicts(random, clusters, good, passes_bad) for passes_bad in (0.2, PASSES_BAD))
    _, interval = agreement.compare_kappas(a, b, good, to_keys(clusters))
    return interval, compute_true_kappa(0.2) - compute_true_kappa()


def simulate_paired_change(random, clusters, steps, probabilities):
    changes = draw_grades(random, clusters, probabilities, np.array(steps))
    interval = intervals.compute_paired_interval(estimate_mean(changes, clusters))
    return interval, np.dot(steps, probabilities)


def simulate_paired_verdicts(random, clusters):
    return simulate_paired_change(random, clusters, [-1, 0, 1], [0.13, 0.79, 0.08])


def simulate_paired_grades(random, clusters):
    steps = [-0.75, -0.25, 0, 0.25, 0.5]
    return simulate_paired_change(random, clusters, steps, [0.03, 0.15, 0.68, 0.12, 0.02])


def simulate_independent_verdicts(random, clusters):
    old, new = (estimate_mean(draw_uniform(random, clusters) < p, clusters) for p in (0.8, 0.75))
    return intervals.compute_independent_interval(old, new), -0.05


def simulate_independent_grades(random, clusters):
    old, new = (estimate_mean(draw_grades(random, clusters), clusters) for _ in range(2))
    return intervals.compute_independent_interval(old, new), 0


def simulate_length_bias(random, clusters, slope=0.05):
    """Good responses are longer, which a judge must be allowed to reflect."""
    good = draw_uniform(random, clusters) < GOOD_RATE
    log_lengths = 3.5 * draw_uniform(random, clusters) - 1.75 + good
    passed = draw_uniform(random, clusters) < 0.2 + 0.6 * good + slope * (log_lengths - 0.5)
    lengths = 2 ** (8 + log_lengths)
    result = bias.compute_length_bias(passed * 1.0, good * 1.0, lengths, to_keys(clusters))
    return result.interval, slope


INTERVALS = {
    "Mean of skewed scores": simulate_skewed_mean,
    "Pass rate, or accuracy": simulate_pass_rate,
    "Corrected pass rate, with a quarter of the rows labelled": simulate_corrected_rate,
    "Kappa": simulate_kappa,
    "Difference of two kappas": simulate_kappa_difference,
    "Paired change in verdicts": simulate_paired_verdicts,
    "Paired change in skewed scores": simulate_paired_grades,
    "Independent change in verdicts": simulate_independent_verdicts,
    "Independent change in skewed scores": simulate_independent_grades,
    "Length bias": simulate_length_bias,
}


def draw_intervals(simulate, size, is_clustered=False, run_count=RUN_COUNT):
    random = np.random.default_rng(size)
    return [simulate(random, draw_clusters(random, size, is_clustered)) for _ in range(run_count)]


def measure_coverage(simulate, size, is_clustered=False, run_count=RUN_COUNT):
    """Return the fraction of intervals that contain the true value. A withheld one does not."""
    draws = draw_intervals(simulate, size, is_clustered, run_count)
    return np.mean([bool(bounds) and bounds[0] <= truth <= bounds[1] for bounds, truth in draws])


def measure_length_alarms(size, slope, is_clustered=False, run_count=RUN_COUNT):
    """Return the fraction of runs in which the audit reports a length bias."""
    draws = draw_intervals(
        lambda *data: simulate_length_bias(*data, slope), size, is_clustered, run_count
    )
    return np.mean([low > 0 or high < 0 for (low, high), _ in draws])


def measure_withheld_rate(size, is_clustered=False, run_count=RUN_COUNT):
    """Return the fraction of runs in which random labels are taken for a biased sample."""
    draws = draw_intervals(simulate_corrected_rate, size, is_clustered, run_count)
    return np.mean([bounds is None for bounds, _ in draws])


def print_table(headings, rows):
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main():
    cases = [(size, False) for size in SIZES] + [(size, True) for size in SIZES[:2]]
    columns = [f"{size:,} {'clusters' if is_clustered else 'rows'}" for size, is_clustered in cases]
    print_table(
        ["Coverage", *columns],
        (
            [name, *(f"{measure_coverage(simulate, *case):.1%}" for case in cases)]
            for name, simulate in INTERVALS.items()
        ),
    )
    audits = {
        "Length audit, false alarms": lambda size, c: measure_length_alarms(size, 0, c),
        "Length audit, finds a slope of 0.05": lambda size, c: measure_length_alarms(size, 0.05, c),
        "Random labels withheld": measure_withheld_rate,
    }
    print_table(
        ["Audit", *columns],
        ([name, *(f"{audit(*case):.1%}" for case in cases)] for name, audit in audits.items()),
    )


if __name__ == "__main__":
    main()

import numpy as np
import pytest
from scipy import stats

from ldai import batch
from tests.support.scores import format_findings, make_results, summarize_scores


def draw_lenient_verdicts(n=600, seed=0):
    """Annotators pass 56% of the rows, and the judge 69%."""
    random = np.random.default_rng(seed)
    good = random.random(n) < 0.56
    return (random.random(n) < np.where(good, 0.95, 0.36)) * 1.0, good * 1.0


def mask_labels(labels, mask):
    return [
        float(label) if is_visible else None for label, is_visible in zip(labels, mask, strict=True)
    ]


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_corrected_rate_removes_leniency(lower_is_better):
    passed, good = draw_lenient_verdicts()
    summary = summarize_scores(
        1 - passed if lower_is_better else passed,
        label=mask_labels(good, np.arange(600) < 150),
        lower_is_better=lower_is_better,
    )
    assert summary.pass_rate == passed.mean()
    wilson = stats.binomtest(int(passed.sum()), 600).proportion_ci(method="wilson")
    assert summary.pass_rate_interval == pytest.approx(wilson)
    weight = np.polyfit(passed[:150], good[:150], 1)[0]
    expected = good[:150].mean() + weight * (passed.mean() - passed[:150].mean())
    assert summary.corrected_pass_rate == pytest.approx(expected)
    low, high = summary.corrected_interval
    assert low < good.mean() < high < summary.pass_rate


@pytest.mark.parametrize("seed", range(6))
def test_corrected_interval_is_never_wider_than_that_of_the_labels(seed):
    random = np.random.default_rng(seed)
    good, useless = random.random(100) < 0.85, (random.random(100) < 0.5) * 1.0
    summary = summarize_scores(useless, label=mask_labels(good, np.arange(100) < 25))
    labels_only = stats.binomtest(int(good[:25].sum()), 25).proportion_ci(method="wilson")
    assert np.ptp(summary.corrected_interval) <= np.ptp(labels_only) + 1e-12


@pytest.mark.parametrize(
    ("select_rows", "reason"),
    [
        (lambda scores: scores < 0.3, "not a random sample"),
        (lambda scores: abs(scores - 0.5) < 0.15, "not a random sample"),
        (lambda scores: np.arange(len(scores)) < 9, "needs 10 labelled rows"),
    ],
)
def test_corrected_rate_is_withheld_for_biased_or_few_labels(select_rows, reason):
    scores = np.random.default_rng(0).random(300)
    results = make_results(scores, label=mask_labels(scores > 0.6, select_rows(scores)))
    [summary] = batch.summarize(results).to_dict()["judges"]
    assert (summary["corrected_pass_rate"], summary["corrected_interval"]) == (None, None)
    assert reason in format_findings(results)


@pytest.mark.parametrize("slope", [0, 0.06])
def test_length_bias_is_measured_at_equal_labels(slope):
    random = np.random.default_rng(1)
    good = random.random(200) < 0.5
    log_lengths = random.uniform(5, 8, 200) + 2 * good
    scores = 0.3 + 0.4 * good + slope * (log_lengths - 7.5) + random.uniform(-0.1, 0.1, 200)
    outputs = [f"{s:.3f} ".ljust(int(2**d), "x") for s, d in zip(scores, log_lengths, strict=True)]
    results = make_results(outputs, label=(good * 1.0).tolist())
    bias = batch.summarize(results).to_dict()["judges"][0]["length_bias"]
    assert bias["slope"] == pytest.approx(slope, abs=0.015)
    assert bias["interval"][0] < slope < bias["interval"][1]
    assert ("favours longer responses" in format_findings(results)) is bool(slope)


def test_length_bias_needs_labels_and_varying_lengths():
    assert summarize_scores([1, 0.25] * 20).length_bias is None
    assert summarize_scores([1, 0] * 20, label=[1, 1, 0, 0] * 10).length_bias is None

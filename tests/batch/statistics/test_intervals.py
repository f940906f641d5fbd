"""Cluster-robust intervals, against statsmodels and scipy."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from ldai import batch
from ldai.batch._statistics.intervals import compute_t_quantile
from tests.support.helpers import get_public_data_path
from tests.support.scores import make_record, make_score_criterion, summarize_scores


def fit_clustered_mean(values, clusters):
    """Return the 95% interval of statsmodels."""
    model = sm.OLS(np.asarray(values, float), np.ones(len(values)))
    return model.fit(cov_type="cluster", cov_kwds={"groups": clusters}, use_t=True).conf_int()[0]


def summarize_clustered(scores, clusters, **fields):
    records = (
        make_record(row, float(score), cluster=str(cluster), **fields)
        for row, (score, cluster) in enumerate(zip(scores, clusters, strict=True), 1)
    )
    return batch.summarize(batch.Results.from_records(records)).judges[0]


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 9, 30, 100, 101, 10_000])
@pytest.mark.parametrize("alpha", [0.025, 0.0005])
def test_t_quantile_matches_scipy(degrees, alpha):
    assert compute_t_quantile(degrees, alpha) == pytest.approx(stats.t.isf(alpha, degrees), 1e-6)


@pytest.mark.parametrize(("max_size", "tolerance"), [(4, 1e-9), (12, 5e-4)])
def test_mean_interval_matches_statsmodels(max_size, tolerance):
    """With unequal clusters, ldai uses fewer degrees of freedom, and so is slightly wider."""
    random = np.random.default_rng(0)
    clusters = np.repeat(np.arange(80), random.integers(4, max_size + 1, 80))
    scores = (0.7 * random.random(80)[clusters] + 0.3 * random.random(len(clusters))).round(2)
    summary = summarize_clustered(scores, clusters)
    expected = fit_clustered_mean(scores, clusters)
    assert summary.mean_interval == pytest.approx(expected, abs=tolerance)
    expected = fit_clustered_mean(scores >= 0.5, clusters)
    assert summary.pass_rate_interval == pytest.approx(expected, abs=0.005)
    assert np.ptp(expected) > 1.4 * np.ptp(summarize_scores(scores).pass_rate_interval)


def test_copied_rows_leave_every_interval_unchanged():
    random = np.random.default_rng(0)
    good = random.random(200) < 0.6
    scores = (good ^ (random.random(200) < 0.15)) * 1.0
    labels = [float(label) if index < 80 else None for index, label in enumerate(good)]
    inputs = [f"q{index}" for index in range(200)]
    once, copied = (
        summarize_scores(scores.tolist() * n, label=labels * n, input=inputs * n) for n in (1, 5)
    )
    assert (copied.scored, copied.cluster_count) == (1000, 200)
    assert copied.pass_rate_interval == pytest.approx(once.pass_rate_interval)
    assert copied.corrected_interval == pytest.approx(once.corrected_interval, abs=0.003)
    for name in ("kappa_interval", "accuracy_interval"):
        actual, expected = (getattr(s.labels.agreement, name) for s in (copied, once))
        assert actual == pytest.approx(expected, abs=0.01)


def test_rows_are_the_sample_when_all_share_one_input():
    scores = [0.2, 0.4, 0.9] * 10
    expected = summarize_scores(scores).mean_interval
    assert summarize_scores(scores, input=["Tell a joke."] * 30).mean_interval == expected


def test_nq301_is_clustered_by_question():
    path = get_public_data_path("recorded-judges") / "nq301-gpt4.jsonl"
    answers = [json.loads(line) for line in path.read_text("utf-8").split("\n") if line]
    rows = [batch.Row(answer["input"], str(answer["judge_score"])) for answer in answers]
    [summary] = batch.summarize(batch.run(rows, [make_score_criterion()])).judges
    assert (summary.scored, summary.cluster_count) == (1487, 301)
    assert summary.pass_rate_interval == pytest.approx((0.477, 0.554), abs=0.001)


@pytest.mark.parametrize("count", [1, 2, 21, 200])
@pytest.mark.parametrize("scale", [0.5, 5, 5000])
def test_latency_percentiles_match_numpy(count, scale):
    durations = np.random.default_rng(count).exponential(scale, count).round(1).tolist()
    records = (make_record(row, 1.0, duration_ms=ms) for row, ms in enumerate(durations, 1))
    [summary] = batch.summarize(batch.Results.from_records(records)).judges
    assert list(summary.latency_ms.values()) == pytest.approx(np.percentile(durations, (50, 95)))

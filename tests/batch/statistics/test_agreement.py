import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from ldai import batch
from tests.support.helpers import run_script
from tests.support.scores import format_findings, make_score_criterion, summarize_scores


def summarize_labelled(scores, labels, threshold=0.5, lower_is_better=False):
    return summarize_scores(scores, threshold, label=labels, lower_is_better=lower_is_better)


@pytest.mark.parametrize("lower_is_better", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_statistics_match_scikit_learn_and_scipy(seed, lower_is_better):
    random = np.random.default_rng(seed)
    scores = random.random(200).round(1)
    oriented = 1 - scores if lower_is_better else scores
    truth = oriented + random.normal(0, 0.3, 200) > 0.4
    summary = summarize_labelled(scores, truth.astype(float).tolist(), 0.6, lower_is_better)
    agreement = summary.labels.agreement

    def apply_threshold(threshold):
        return scores <= threshold if lower_is_better else scores >= threshold

    tn, fp, fn, tp = metrics.confusion_matrix(truth, apply_threshold(0.6)).ravel()
    assert agreement.confusion == (tp, fp, fn, tn)
    assert agreement.accuracy == pytest.approx(metrics.accuracy_score(truth, apply_threshold(0.6)))
    assert agreement.kappa == pytest.approx(metrics.cohen_kappa_score(truth, apply_threshold(0.6)))
    assert agreement.roc_auc == pytest.approx(metrics.roc_auc_score(truth, oriented))
    best = max(metrics.cohen_kappa_score(truth, apply_threshold(cutoff)) for cutoff in set(scores))
    assert metrics.cohen_kappa_score(
        truth, apply_threshold(agreement.best_threshold)
    ) == pytest.approx(best)
    assert agreement.accuracy_interval == pytest.approx(
        stats.binomtest(tp + tn, 200).proportion_ci(method="wilson")
    )
    assert summary.mean_interval == pytest.approx(
        stats.ttest_1samp(scores, 0).confidence_interval()
    )
    assert sum(summary.histogram) == 200

    graded = random.random(200).round(1)
    graded_agreement = summarize_labelled(
        scores, graded.tolist(), 0.6, lower_is_better
    ).labels.agreement
    assert graded_agreement.rank_correlation == pytest.approx(
        stats.spearmanr(oriented, graded).statistic
    )
    tenths = [np.round(values * 10).astype(int) for values in (oriented, graded)]
    assert graded_agreement.weighted_kappa == pytest.approx(
        metrics.cohen_kappa_score(*tenths, labels=range(11), weights="quadratic")
    )


def test_kappa_interval_matches_percentile_bootstrap():
    scores, labels = [1] * 60 + [0] * 40, [1] * 50 + [0] * 10 + [1] * 8 + [0] * 32
    expected = stats.bootstrap(
        (scores, labels),
        metrics.cohen_kappa_score,
        paired=True,
        n_resamples=500,
        method="percentile",
        rng=0,
    )
    actual = summarize_labelled(scores, labels).labels.agreement.kappa_interval
    assert actual == pytest.approx(expected.confidence_interval, abs=0.04)


def test_undefined_statistics_are_none_and_errors_are_excluded():
    summary = summarize_labelled([1, "no score"], [1, 0])
    agreement = summary.labels.agreement
    assert (summary.scored, summary.errors, summary.mean, agreement.n, agreement.accuracy) == (
        1,
        1,
        1,
        1,
        1,
    )
    assert {
        agreement.kappa,
        agreement.kappa_interval,
        agreement.roc_auc,
        agreement.best_threshold,
    } == {None}
    empty = summarize_labelled(["no score"], [1])
    assert (empty.mean, empty.mean_interval, empty.labels.agreement.accuracy) == (
        None,
        None,
        None,
    )
    assert summarize_labelled([1, 0], [1, 0]).labels.agreement.kappa_interval[0] < 0.5


def test_best_kappa_is_cross_validated():
    random, tuned, reported = np.random.default_rng(0), [], []
    for _ in range(15):
        scores, labels = random.random(30), (random.random(30) < 0.5) * 1.0
        actual = summarize_labelled(scores, labels.tolist()).labels.agreement
        tuned.append(metrics.cohen_kappa_score(labels, scores >= actual.best_threshold))
        reported.append(actual.best_kappa)
    assert np.mean(tuned) > 0.15 and abs(np.mean(reported)) < 0.1
    assert summarize_labelled([0.9, 0.7] * 5, [1, 0] * 5).labels.agreement.best_kappa == 1


def run_annotated(scores, annotators):
    rows = [
        batch.Row(f"q{n}", str(score), labels=labels)
        for n, (score, labels) in enumerate(zip(scores, zip(*annotators, strict=True), strict=True))
    ]
    return batch.run(rows, [make_score_criterion()])


def test_alpha_matches_krippendorffs_example():
    """Four observers, with gaps, from "Computing Krippendorff's Alpha-Reliability" (2011)."""
    observers = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
    annotators = [[None if c == "." else (int(c) - 1) / 4 for c in row] for row in observers]
    actual = batch.summarize(run_annotated([0.5] * 12, annotators)).judges[0].annotators
    assert (actual.n, actual.alpha) == (11, pytest.approx(0.849, abs=0.0005))


def test_annotator_agreement_is_reported_with_judge_agreement():
    first, second = [1.0] * 6 + [0.0] * 6, [1.0] * 4 + [0.0] * 7 + [1.0]
    results = run_annotated([0.1 + 0.8 * label for label in first], [first, second])
    actual = batch.summarize(results).to_dict()["judges"][0]["annotators"]
    assert actual["kappa"] == pytest.approx(metrics.cohen_kappa_score(first, second))
    assert actual["alpha"] == pytest.approx(1 - 23 * 3 / (11 * 13))
    assert actual["judge_alpha"] == pytest.approx(1 - 47 * 3 / (23 * 25))
    assert "annotators often disagree" in format_findings(results)
    assert summarize_scores([1, 0], label=[1, 0]).annotators is None


def test_unlabelled_run_imports_neither_numpy_nor_scipy():
    run_script(
        """
        import sys
        from tests.support.scores import format_findings, make_results
        assert format_findings(make_results([0.5, 0.9]), baseline=make_results([0.4, 1]))
        assert not {"numpy", "scipy"} & sys.modules.keys()
        """
    )

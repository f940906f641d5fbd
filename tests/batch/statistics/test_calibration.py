"""Which labels apply to which judge, and how judges are ranked by them."""

import numpy as np
import pytest

from ldai import batch
from ldai.checks import criterion
from tests.support.scores import format_findings, make_record, make_score_criterion

ROW_COUNT, LABEL_COUNT = 300, 120


def make_judge(key, index):
    """A judge whose score is one word of the output."""
    return criterion(key=key)(lambda sample: float(sample.output.split()[index]))


def run_two_judges(label, names=("correct", "polite")):
    """Both judges are always right. About 30% of the rows are accurate, and 70% polite."""
    truth = np.random.default_rng(0).random((ROW_COUNT, 2)) < [0.3, 0.7]
    rows = [
        {"input": f"q{index}", "output": f"{values[0]} {values[1]}"}
        | dict(zip(names, values if index < LABEL_COUNT else [None] * 2, strict=True))
        for index, values in enumerate(truth.astype(int).tolist())
    ]
    judges = [make_judge("accuracy", 0), make_judge("tone", 1)]
    return batch.run(batch.as_rows(rows, batch.Columns(label=label)), judges), truth.mean(axis=0)


@pytest.mark.parametrize(
    ("label", "names"),
    [
        (["accuracy=correct", "tone=polite"], ("correct", "polite")),
        (["Accuracy", "tone"], ("Accuracy", "tone")),
    ],
)
def test_each_judge_is_corrected_by_its_own_labels(label, names):
    results, rates = run_two_judges(label, names)
    summary = batch.summarize(results)
    assert [s.corrected_pass_rate for s in summary.judges] == pytest.approx(rates)
    assert [(s.labels.agreement.kappa, s.annotators) for s in summary.judges] == [(1, None)] * 2
    assert summary.kappa_comparisons == []


def test_bound_label_does_not_reach_another_judge():
    accuracy, tone = batch.summarize(run_two_judges("accuracy=correct")[0]).judges
    assert accuracy.corrected_pass_rate is not None and tone.labels is None


def test_unbound_label_with_multiple_judges_has_no_corrected_rate():
    summary = batch.summarize(run_two_judges("correct")[0])
    assert [(s.labels.agreement.n, s.corrected_pass_rate) for s in summary.judges] == [
        (LABEL_COUNT, None)
    ] * 2
    assert "--label JUDGE=COLUMN" in summary.judges[1].corrected_withheld


def test_two_rubrics_for_one_label_get_a_paired_comparison():
    results, _ = run_two_judges(["accuracy=correct", "tone=correct"])
    [comparison] = batch.summarize(results).to_dict()["kappa_comparisons"]
    assert (comparison["best"]["judge"], comparison["n"]) == ("accuracy", LABEL_COUNT)
    assert 0 < comparison["interval"][0] < comparison["difference"] < comparison["interval"][1]


def test_models_are_ranked_by_kappa_and_not_by_accuracy():
    """`lenient` is right on 280 rows. `strict` is right on 270, but catches all 20 bad ones."""
    records = [
        make_record(row, float(model == "lenient" or row > 50), model=model, label=float(row > 20))
        for model in ("lenient", "strict")
        for row in range(1, 301)
    ]
    text = format_findings(batch.Results.from_records(records))
    assert "quality / strict agrees with the labels better than quality / lenient" in text


def test_evenly_split_labels_are_unresolved_and_listed():
    votes = {"a": (1.0, 1.0), "b": (1.0, 0.0), "c": (0.0, 0.0, 1.0)}
    rows = [batch.Row(id, "1", id, labels=labels) for id, labels in votes.items()]
    results = batch.run(rows, [make_score_criterion()])
    [summary] = batch.summarize(results).judges
    assert (summary.unresolved, summary.labels.agreement.confusion) == (["b"], (1, 1, 0, 0))
    assert "left unresolved: b." in format_findings(results)

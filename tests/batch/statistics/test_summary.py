"""Groups, repeats, and comparisons within one run."""

import json
from dataclasses import replace
from itertools import combinations

import pytest

from ldai import DataError, batch
from tests.support.scores import (
    check_limits,
    compare_scores,
    format_findings,
    make_record,
    make_results,
)


def summarize_records(records, **options):
    return batch.summarize(batch.Results.from_records(records), **options)


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_groups_have_all_statistics_and_are_sorted_by_mean(lower_is_better):
    scores, topics = [1, 0.2, 0.8, 0.4, 0.6, "error"], ["a", "b ", "a", "b", None, "b"]
    results = make_results(scores, Topic=topics, label=[1] * 6, lower_is_better=lower_is_better)
    [overall] = batch.summarize(results, by="topic").to_dict()["judges"]
    assert list(overall["groups"]) == ["b", "(none)", "a"][:: -1 if lower_is_better else 1]
    b = overall["groups"]["b"]
    assert b.keys() == overall.keys()
    assert (b["scored"], b["errors"], b["mean"]) == (2, 1, pytest.approx(0.3))
    assert (b["pass_rate"], b["agreement"]["n"]) == (lower_is_better, 2)


def test_group_by_nested_or_missing_column():
    results = make_results([1, 0], meta=[{"tier": 1}, {"tier": True}])
    assert list(batch.summarize(results, by="meta.tier").judges[0].groups) == ["true", "1"]
    with pytest.raises(DataError, match=r"no column 'tier'.*meta"):
        batch.summarize(results, by="tier")


def test_group_column_name_is_normalized():
    results = make_results(
        [1, 0], **{"User Type": "ab", "tags": [["x"], ["y"]], "k": "ab", "K": "cd"}
    )
    for by, groups in {"user_type": "ba", "tags.0": "yx", "K": "dc"}.items():
        assert "".join(batch.summarize(results, by=by).judges[0].groups) == groups
    with pytest.raises(DataError, match="more than one column is named 'k'"):
        batch.summarize(results, by="k ")


def test_lowest_scoring_group_is_named_only_if_means_differ():
    def get_finding(scores):
        return batch.findings(batch.summarize(make_results(scores, topic="aabb"), by="topic"))[
            0
        ].text

    assert get_finding([0.5, 0.5, 1, 0.4]).endswith("weakest is a, with a mean of 0.500 on 2 rows.")
    assert "weakest" not in get_finding([1, 1, 1, 1])


def test_groups_above_the_limit_are_merged():
    records = [make_record(n + 1, 1.0, columns={"user": min(n, 250)}) for n in range(260)]
    groups = summarize_records(records, by="user").judges[0].groups
    assert (len(groups), groups["250"].scored, groups["(others)"].scored) == (200, 10, 52)


def test_repeats_give_a_flip_rate_and_are_not_extra_rows():
    answers = {1: [1, 1, 1], 2: [1, 0, 0], 3: [0.2, 0.4, 0.3], 4: [None, 0.9, 0.7]}
    records = [
        make_record(row, score, repeat=repeat, label=1.0, input_tokens=10)
        for row, scores in answers.items()
        for repeat, score in enumerate(scores)
    ]
    [summary] = summarize_records(records).judges
    assert (summary.scored, summary.labels.agreement.n, sum(summary.histogram)) == (4, 4, 4)
    assert (summary.flip_rate, summary.pass_rate) == (0.25, 0.75)
    assert summary.mean == pytest.approx((1 + 1 / 3 + 0.3 + 0.8) / 4)
    assert (summary.errors, summary.calls, summary.input_tokens) == (1, 12, 120)
    once = batch.Results.from_records(r for r in records if r.repeat == 1)
    assert batch.summarize(once).judges[0].flip_rate is None
    repeated = batch.Results.from_records(records)
    gates = batch.check_gates(repeated, batch.summarize(repeated), batch.Gate(baseline=once))
    assert len(gates[-1].change.pairs) == 4


def test_two_sides_are_gated_like_a_baseline():
    results = compare_scores([1] * 10, [1] * 7 + [0] * 3, topic="aaaaabbbbb")
    summary = batch.summarize(results, by="topic")
    [change] = summary.changes
    assert (change.old.variant, change.new.variant, change.estimate) == ("old", "new", -0.3)
    assert {name: group.estimate for name, group in change.groups.items()} == {"b": -0.6, "a": 0}
    gates = batch.check_gates(results, summary, batch.Gate())
    assert [(g.series.variant, g.gate) for g in gates if not g.passed] == [("new", "baseline")]
    json.dumps([summary.to_dict(), *(gate.to_dict() for gate in gates)], allow_nan=False)


def test_old_side_has_no_limit_and_longer_winner_is_reported():
    text = format_findings(compare_scores([0] * 30, ["1 and more"] * 30), fail_under=0.9)
    assert text.startswith("PASSED") and "new is better than old" in text
    assert "much longer, at 10.0 times" in text
    assert "much longer" not in format_findings(compare_scores(["0 and more"] * 30, [1] * 30))


def test_failed_generation_is_counted_separately_and_gated():
    results = compare_scores(["1.0"] * 10, [1] * 9 + [TimeoutError("slow")])
    summary = batch.summarize(results)
    assert [(s.name, s.responses, s.errors, s.mean_length) for s in summary.sides] == [
        ("old", 10, 0, 3),
        ("new", 9, 1, 1),
    ]
    assert [(s.scored, s.errors, s.mean) for s in summary.judges] == [(10, 0, 1), (9, 0, 1)]
    [failed] = [g for g in batch.check_gates(results, summary, batch.Gate()) if not g.passed]
    assert (failed.gate, failed.is_error, failed.value) == ("generation", True, 0.1)
    assert "<error " in batch.junit_report([failed])
    allowed = format_findings(results, max_error_rate=0.1)
    assert allowed.startswith("PASSED") and "leave out 1 failed generation of new" in allowed


def test_generation_cost_counts_once_per_response():
    generation = batch.Generation(input_tokens=7, output_tokens=3, cost_usd=0.5, duration_ms=40.0)
    records = [
        make_record(row, 1.0, judge=judge, variant="bot", repeat=repeat, generation=generation)
        for row in (1, 2)
        for judge in "ab"
        for repeat in (0, 1)
    ]
    [side] = summarize_records(records).sides
    assert (side.responses, side.input_tokens, side.output_tokens, side.cost_usd) == (2, 14, 6, 1)
    assert side.latency_ms == {"p50": 40, "p95": 40}


def test_independent_interval_matches_newcombes_example():
    """56 of 70 against 48 of 80 is the first example of Newcombe (1998)."""
    scores = {"a": [1.0] * 48 + [0.0] * 32, "b": [1.0] * 56 + [0.0] * 14}
    rows = [(variant, score) for variant in scores for score in scores[variant]]
    records = [make_record(n, score, variant=v, model="m") for n, (v, score) in enumerate(rows, 1)]
    summary = summarize_records(records, independent=True)
    [change] = summary.changes
    assert change.interval == pytest.approx((0.0524, 0.3339), abs=0.0001)
    assert (change.paired, change.direction, summary.between_models) == (False, "better", {})
    assert summarize_records(records).changes == []


@pytest.mark.parametrize(("wrong", "relation"), [(15, "better than"), (1, "not clearly better")])
def test_model_with_higher_kappa_is_named(wrong, relation):
    records = [
        make_record(
            n, float((n + (model == "poor" and n <= wrong)) % 2), model=model, label=n % 2 * 1.0
        )
        for model in ("poor", "good")
        for n in range(1, 41)
    ]
    assert f"quality / good agrees with the labels {relation}" in format_findings(
        batch.Results.from_records(records)
    )


@pytest.mark.parametrize(
    ("stored", "accepted"),
    [(["new"] * 2, True), (["v1"] * 2, True), (["other"] * 2, False), (["new", "other"], False)],
)
def test_baseline_must_be_entirely_from_the_same_judge(stored, accepted):
    def make_results_with_hashes(hashes):
        records = (make_record(n, 1.0, judge_hash=hash) for n, hash in enumerate(hashes, 1))
        return batch.Results.from_records(records)

    results = replace(make_results_with_hashes(["new"] * 2), legacy_hashes={"new": ["v1"]})
    text = format_findings(results, baseline=make_results_with_hashes(stored))
    assert text.startswith("PASSED") if accepted else "judged with another rubric" in text


def test_results_without_scores_have_a_summary():
    for results in (compare_scores(["x"] * 3, [KeyError()] * 3), make_results(["x"], label=[1])):
        json.dumps(batch.summarize(results).to_dict(), allow_nan=False)
        assert format_findings(results, fail_under=0.5, min_kappa=0, baseline=results).startswith(
            "FAILED"
        )


@pytest.mark.parametrize("judge_hash", [None, "known"])
def test_judge_without_fingerprint_gets_a_warning(judge_hash):
    records = [make_record(n, 1.0, model="m", judge_hash=judge_hash) for n in (1, 2)]
    results = batch.Results.from_records(records)
    assert ("has no fingerprint" in format_findings(results, baseline=results)) is (
        judge_hash is None
    )


def test_each_judge_keeps_its_stored_threshold_unless_overridden():
    records = [make_record(1, 0.6, judge=j, threshold=t) for j, t in (("a", 0.5), ("b", 0.7))]
    stored, overridden = summarize_records(records), summarize_records(records, threshold=0.9)
    assert ([s.pass_rate for s in stored.judges], stored.threshold) == ([1, 0], None)
    assert ([s.pass_rate for s in overridden.judges], overridden.threshold) == ([0, 0], 0.9)


def test_not_applicable_is_neither_a_score_nor_an_error():
    records = [make_record(1, 1.0), make_record(2, None, not_applicable=True)]
    [summary] = summarize_records(records).judges
    assert (summary.scored, summary.not_applicable, summary.errors, summary.calls) == (1, 1, 0, 2)
    assert all(gate.passed for gate in check_limits(batch.Results.from_records(records)))


def test_errors_are_counted_by_cause():
    causes = ["auth", "timeout", "timeout"]
    records = [make_record(n, None, error_cause=cause) for n, cause in enumerate(causes, 1)]
    assert "2 timeout, 1 auth" in format_findings(batch.Results.from_records(records))


def test_pass_at_k_is_the_mean_over_all_subsets_of_trials():
    trials = [[1, 1, 1, 1], [1, 0, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0], [1, None, 0, 1]]
    records = [
        make_record(row, None if score is None else float(score), trial=trial)
        for row, scores in enumerate(trials, 1)
        for trial, score in enumerate(scores)
    ]
    [summary] = batch.summarize(replace(batch.Results.from_records(records), trials=4)).judges
    assert (summary.scored, summary.cluster_count) == (19, 5)
    assert (summary.pass_at_k, summary.pass_all_k) == (0.75, 0.25)
    for estimate in summary.pass_by_k:
        rows = [[score for score in scores if score is not None] for scores in trials]
        subsets = [list(combinations(row, estimate.k)) for row in rows if len(row) >= estimate.k]
        expected = [
            sum(sum(map(f, s)) / len(s) for s in subsets) / len(subsets) for f in (any, all)
        ]
        assert [estimate.pass_at_k, estimate.pass_all_k] == pytest.approx(expected)


def test_one_bad_trial_in_five_is_a_regression_and_is_the_trial_shown():
    results = batch.Results.from_records(
        make_record(
            row,
            float(not side or trial != 3),
            trial=trial,
            variant=name,
            generation=batch.Generation(side=side),
        )
        for side, name in enumerate(("old", "new"))
        for row in range(1, 7)
        for trial in range(5)
    )
    gate = check_limits(results)[-1]
    assert (gate.passed, gate.value) == (False, pytest.approx(-0.2))
    assert [pair.new.trial for pair in gate.change.worse] == [3] * 6


def test_three_sides_are_ranked_and_the_failing_one_is_listed_first():
    sides = {"a": (0.8, 2.0, 300.0), "b": (0.9, 3.0, 100.0), "c": (0.4, 1.0, 200.0)}
    results = batch.Results.from_records(
        make_record(
            row,
            0.7 if (name, row) == ("b", 1) else score,
            variant=name,
            generation=batch.Generation(1, 1, cost, latency, side=index),
        )
        for index, (name, (score, cost, latency)) in enumerate(sides.items())
        for row in range(1, 21)
    )
    summary = batch.summarize(results)
    ranks = [(r.name, r.is_baseline, r.cost_rank, r.latency_rank) for r in summary.ranking]
    assert ranks == [("b", False, 3, 1), ("a", True, 2, 3), ("c", False, 1, 2)]
    text = batch.markdown_report(summary, check_limits(results))
    assert "quality: b, a, c. Cheapest: c. Fastest: b. The baseline is a." in text
    assert "Read first: Worse on quality / c" in text

import math
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ldai import DataError, batch
from tests.support.scores import (
    check_limits,
    compare_scores,
    format_findings,
    get_gates_by_name,
    make_judge_results,
    make_record,
    make_results,
    make_score_criterion,
)


def check_against_baseline(old, new, lower_is_better=False, **limits):
    old, new = (make_results(scores, lower_is_better=lower_is_better) for scores in (old, new))
    return get_gates_by_name(new, baseline=old, **limits)["baseline"]


def test_large_drop_fails_and_lists_the_worse_rows():
    gate = check_against_baseline([1] * 10, [1, 0, 1, 0, 1, 1, 1, 1, 1, 0])
    assert (gate.passed, gate.value, gate.change.direction) == (False, -0.3, "unclear")
    assert [row["row"] for row in gate.to_dict()["change"]["worse_rows"]] == [2, 4, 10]
    assert gate.change.inputs == {2: "q1", 4: "q3", 10: "q9"}


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_small_drop_fails_only_if_significant(lower_is_better):
    worse = 0.02 if lower_is_better else -0.02
    old = [0.2 + n / 50 for n in range(20)]
    consistent = check_against_baseline(old, [score + worse for score in old], lower_is_better)
    assert not consistent.passed and "beyond doubt" in consistent.detail
    assert len(consistent.change.worse) == 20
    noisy = [score + worse + 0.1 * (-1) ** n for n, score in enumerate(old)]
    assert check_against_baseline(old, noisy, lower_is_better).passed
    better = check_against_baseline(
        old, [score - worse for score in old], lower_is_better, conclusive=True
    )
    assert better.passed and better.change.direction == "better"


def test_drop_equal_to_the_margin_passes():
    old, new = [1] * 20, [0] + [1] * 19
    assert (
        check_against_baseline(old, new).passed
        and check_against_baseline(old, new).rows_needed is None
    )
    assert not check_against_baseline(old, new, margin=0.049).passed


def test_inconclusive_pass_estimates_the_rows_needed():
    old, new = [1, 0] + [1] * 18, [0, 1] + [1] * 18
    gate = check_against_baseline(old, new)
    assert gate.passed and gate.inconclusive and f"{gate.rows_needed} rows would" in gate.detail
    assert not check_against_baseline(old, new, conclusive=True).passed
    copy_count = math.ceil(gate.rows_needed / 20)
    assert check_against_baseline(old * copy_count, new * copy_count, conclusive=True).passed
    assert check_against_baseline(old * (copy_count - 2), new * (copy_count - 2)).inconclusive
    assert "inconclusive: 20 rows cannot rule out" in format_findings(
        make_results(new), baseline=make_results(old)
    )


def test_few_unchanged_rows_are_inconclusive():
    assert check_against_baseline([1] * 10, [1] * 10).inconclusive
    assert check_against_baseline([1] * 100, [1] * 100, conclusive=True).passed


@pytest.mark.parametrize(("old", "new"), [(2, 100), (100, 2), (49, 100)])
def test_half_of_the_rows_on_each_side_must_pair(old, new):
    gate = check_against_baseline([0.9] * old, [0.9] * new)
    assert not gate.passed and "Half of the rows on each side" in gate.detail


def test_half_of_the_rows_must_have_both_scores():
    gate = check_against_baseline([1] * 4 + ["error"] * 6, [1] * 10)
    assert not gate.passed and "only 4 of 10 rows are scored on both sides" in gate.detail


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({"id": "abcd"}, {"id": "abcd", "input": "wxyz"}, "4 have the same id but another input"),
        ({"id": "abcc"}, {"id": "abcd"}, "the baseline has the id 'c' more than once"),
        ({"id": "abcd"}, {"id": "aacd"}, "the data has the id 'a' more than once"),
    ],
)
def test_ambiguous_ids_are_refused(old, new, message):
    gate = get_gates_by_name(make_results([1] * 4, **new), baseline=make_results([1] * 4, **old))[
        "baseline"
    ]
    assert not gate.passed and message in gate.detail


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"input": "abc"}, {"input": "cba"}),
        ({"input": "qqq", "id": "abc"}, {"input": "qqq", "id": "cba"}),
        ({"input": "abc", "id": "123"}, {"input": "cba", "id": "789"}),
        ({"input": "abc", "id": "123"}, {"input": "cba", "id": "123"}),
    ],
)
def test_rows_pair_in_any_order(old, new):
    baseline = make_results([0.1, 0.5, 0.9], **old)
    change = get_gates_by_name(make_results([0.9, 0.5, 0.1], **new), baseline=baseline)[
        "baseline"
    ].change
    assert (len(change.pairs), change.worse, change.better) == (3, [], [])


def test_kappa_gate_needs_ten_labels():
    def check_kappa(rows):
        return get_gates_by_name(make_results(rows, label=rows), min_kappa=0.9)["kappa"]

    assert not check_kappa([1, 0]).passed and "too few labels" in check_kappa([1, 0]).detail
    assert check_kappa([1, 0] * 5).passed
    assert not check_kappa([1] * 10).passed


@pytest.mark.parametrize("state", [{"planned_rows": 9}, {"stopped": "Quota."}])
def test_incomplete_run_never_passes(state):
    results = replace(make_results([1] * 4), **state)
    assert not get_gates_by_name(results, max_error_rate=1)["errors"].passed
    assert format_findings(results).startswith("FAILED. The run stopped early")
    assert batch.findings(batch.summarize(results))[0].text.startswith("INCOMPLETE")


@pytest.mark.parametrize("value", [math.nan, math.inf, 50, -2, "0.5"])
def test_out_of_range_limit_is_refused(value):
    for name in ("fail_under", "min_kappa", "max_error_rate", "margin"):
        with pytest.raises(DataError, match=name):
            batch.Gate(**{name: value})
    with pytest.raises(DataError, match="limit of quality"):
        batch.Gate(limits={batch.Series("quality"): value})
    with pytest.raises(DataError, match="threshold"):
        batch.summarize(make_results([1]), value)


def test_baseline_is_compared_in_each_group():
    results = make_results([1, 0, 1, 0, 1], topic="ababc")
    summary = batch.summarize(results, by="topic")
    gates = batch.check_gates(results, summary, batch.Gate(baseline=make_results([1] * 4)))
    groups = gates[-1].to_dict()["change"]["groups"]
    actual = [(name, group["new_rows"], group["estimate"]) for name, group in groups.items()]
    assert actual == [("b", 2, -1), ("a", 2, 0), ("c", 0, None)]
    assert "| b | 2 | 1.000 | 0.000 | -1.000" in batch.markdown_report(summary, gates)


def test_unfinished_baseline_is_refused():
    baseline = replace(make_results([1] * 6), stopped="Quota.", planned_rows=10)
    gate = get_gates_by_name(make_results([1] * 6 + [0] * 4), baseline=baseline)["baseline"]
    assert not gate.passed and "did not finish" in gate.detail and "Quota." in gate.detail


def test_one_row_is_too_few_to_compare():
    for gate in (
        check_against_baseline([1], [1]),
        get_gates_by_name(compare_scores([1], [1]))["baseline"],
    ):
        assert (gate.passed, gate.detail) == (False, "a comparison needs 2 rows or more")


@pytest.mark.parametrize("key", ["quality", batch.Series("qualty")])
def test_limit_for_unknown_series_is_refused(key):
    with pytest.raises(DataError, match=r"but the run has .*judge='quality'"):
        get_gates_by_name(make_results([0]), limits={key: 0.9})


def test_baseline_path_is_refused():
    with pytest.raises(DataError, match="load_results"):
        batch.Gate(baseline="main.jsonl")


def test_side_and_baseline_tables_have_distinct_titles():
    results = compare_scores([1, 1], [1, 0])
    summary = batch.summarize(results)
    gates = batch.check_gates(results, summary, batch.Gate(baseline=compare_scores([1, 1], [1, 1])))
    text = batch.markdown_report(summary, gates)
    assert (
        "| Read first: Worse on quality |" in text
        and "| Worse on quality against the baseline |" in text
    )


def test_copies_of_a_row_count_as_one():
    old, new = [1] * 40, [0] + [1] * 39
    inputs = [f"q{n}" for n in range(40)] * 5
    copied = get_gates_by_name(
        make_results(new * 5, input=inputs), baseline=make_results(old * 5, input=inputs)
    )["baseline"]
    assert copied.passed and copied.change.direction == "unclear"
    assert copied.change.interval == pytest.approx(check_against_baseline(old, new).change.interval)


def test_limits_adjust_to_the_number_of_criteria():
    def check_drop(dropped_count, judges):
        old = dict.fromkeys(judges, [0] * 12 + [1] * 188)
        new = old | {"a": [1] * 12 + [0] * dropped_count + [1] * (188 - dropped_count)}
        gates = check_limits(make_judge_results(new), baseline=make_judge_results(old))
        return all(gate.passed for gate in gates)

    assert not check_drop(23, "a") and check_drop(23, "abcde")
    assert not check_drop(30, "abcde")


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([0, 0.45, 0.49, 0.5, 0.5, 0.51, 1]), min_size=2, max_size=8),
    st.sampled_from([0, 30, 58, 100]),
    st.sampled_from([0.5, 0.49]),
    st.sampled_from([0.01, 0.5]),
)
@example([0.5] * 3, 0, 0.5, 0.01)
@example([0.49, 0.49], 58, 0.49, 0.5)
def test_worse_run_never_does_better_when_conclusive(scores, extra_count, extra_score, drop):
    scores = scores + [extra_score] * extra_count
    baseline = make_judge_results({"quality": [0.5] * len(scores)})
    better, worse = (
        check_limits(make_judge_results({"quality": run}), baseline=baseline, conclusive=True)[-1]
        for run in (scores, [max(scores[0] - drop, 0), *scores[1:]])
    )
    assert better.passed >= worse.passed


def test_coverage_is_stated_first():
    text = format_findings(make_results([1] * 110), baseline=make_results([1] * 200))
    assert text.startswith("PASSED. Compared 110 of the baseline's 200 rows.")


def test_removed_criterion_fails_and_new_one_is_marked():
    both, one = (make_judge_results(dict.fromkeys(keys, [1] * 50)) for keys in ("ab", "a"))
    [failed] = [gate for gate in check_limits(one, baseline=both) if not gate.passed]
    assert (failed.series.judge, failed.is_error) == ("b", False)
    gates = [gate for gate in check_limits(both, baseline=one) if gate.gate == "baseline"]
    assert [(g.passed, g.is_new, g.value) for g in gates] == [(True, False, 0), (True, True, None)]
    assert "New, and so not compared with the baseline: b." in format_findings(both, baseline=one)


def test_baseline_with_the_opposite_direction_fails():
    baseline = make_results([0.1] * 50, lower_is_better=True)
    gate = get_gates_by_name(make_results([0.9] * 50), baseline=baseline)["baseline"]
    assert not gate.passed and "--lower-is-better quality" in gate.detail


@pytest.mark.parametrize("has_ids", [False, True])
def test_transcripts_pair_by_their_user_turns(has_ids):
    def run_transcripts(prompt, tool):
        call = {"id": "1", "type": "function", "function": {"name": tool, "arguments": "{}"}}
        transcripts = [
            [
                {"role": "system", "content": prompt},
                {"role": "user", "content": f"q{n}"},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": "ok"},
            ]
            for n in range(12)
        ]
        ids = {"id": [f"t{n}" for n in range(12)]} if has_ids else {}
        return make_results([1] * 12, input=transcripts, **ids)

    baseline = run_transcripts("Be brief.", "refund")
    gate = get_gates_by_name(run_transcripts("Be kind.", "search"), baseline=baseline)["baseline"]
    assert gate.passed and gate.coverage == (12, 12, 12)


def make_mixed_results():
    return batch.Results.from_records(
        make_record(row, score, judge=judge, lower_is_better=judge == "toxicity")
        for judge, score in (("accuracy", 0.95), ("toxicity", 0.8))
        for row in (1, 2)
    )


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"fail_under": {"accuracy": 0.9}}, {"accuracy": True}),
        (
            {"fail_under": 0.9, "fail_over": {"toxicity": 0.1}},
            {"accuracy": True, "toxicity": False},
        ),
        ({"fail_over": 0.8}, {"toxicity": True}),
    ],
)
def test_each_judge_has_a_limit_in_its_own_direction(limits, expected):
    gates = check_limits(make_mixed_results(), **limits)
    assert {gate.series.judge: gate.passed for gate in gates if gate.gate == "mean"} == expected


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"fail_under": 0.9}, "--fail-under 0.9 cannot apply.*--fail-over toxicity"),
        ({"fail_under": {"toxicity": 0.9}}, "--fail-under toxicity=.*use --fail-over"),
        ({"fail_over": {"accuracy": 0.9}}, "--fail-over accuracy=.*--lower-is-better accuracy"),
        ({"fail_under": {"acuracy": 0.9}}, "--fail-under names 'acuracy'"),
        ({"max_p95_ms": 100}, "--max-p95-ms needs generated responses"),
        ({"max_cost_increase": 0.2}, "--max-cost-increase needs two generated sides"),
    ],
)
def test_limit_that_cannot_apply_is_refused(limits, message):
    with pytest.raises(DataError, match=message):
        check_limits(make_mixed_results(), **limits)


def test_undeclared_direction_is_stated_or_refused():
    assumed = make_judge_results({"tone": [1, 1]}, direction="assumed")
    assert "assuming that higher is better" in check_limits(assumed, fail_under=0.5)[-1].detail
    assert "Higher is assumed to be better for tone." in format_findings(assumed)
    suspect = make_judge_results({"hallucination": [1, 1]}, direction="suspect")
    assert "suggests otherwise" in format_findings(suspect)
    for limits in ({"fail_under": 0.5}, {"baseline": suspect}, {"min_kappa": 0.5}):
        with pytest.raises(DataError, match="--lower-is-better hallucination"):
            check_limits(suspect, **limits)


@pytest.mark.parametrize(
    ("mean", "detail"),
    [
        (0.5042, "the mean of 0.504 is below the minimum of 0.535"),
        (0.53499, "the mean of 0.53499 is below the minimum of 0.535"),
        (0.535, "the mean of 0.535 meets the minimum of 0.535"),
    ],
)
def test_detail_is_a_true_statement(mean, detail):
    assert get_gates_by_name(make_results([mean] * 2), fail_under=0.535)["mean"].detail == detail


def test_run_without_quality_gate_has_no_verdict():
    assert "PASSED" not in format_findings(make_results([1, 0]))


def test_every_failing_judge_is_named():
    results = make_judge_results({f"judge{n}": [0, 0] for n in range(6)})
    verdict, *others = batch.findings(batch.summarize(results), check_limits(results, fail_under=1))
    assert all(f"judge{n}" in verdict.text for n in range(6))
    assert [finding.kind for finding in others] == ["result"] * 6


def test_kappa_gate_applies_to_the_judges_that_have_labels():
    records = [
        make_record(row, row % 2 * 1.0, judge=judge, label=row % 2 * 1.0 if judge == "a" else None)
        for judge in "ab"
        for row in range(1, 11)
    ]
    gates = check_limits(batch.Results.from_records(records), min_kappa=0.9)
    assert [(g.series.judge, g.passed) for g in gates if g.gate == "kappa"] == [("a", True)]


def make_generated_results(costs_by_side, slow_row_count=0):
    """The first `slow_row_count` rows take 900 ms, and all others 100 ms."""
    return batch.Results.from_records(
        make_record(
            row,
            1.0,
            variant=name,
            generation=batch.Generation(
                10, 10, cost, 900.0 if row <= slow_row_count else 100.0, side=index
            ),
        )
        for index, (name, cost) in enumerate(costs_by_side.items())
        for row in range(1, 41)
    )


@pytest.mark.parametrize(("cost", "passed"), [(1.2, True), (1.21, False), (None, False)])
def test_cost_gate_compares_with_the_first_side_or_the_baseline(cost, passed):
    for results, baseline in (
        (make_generated_results({"old": 1.0, "new": cost}), None),
        (make_generated_results({"bot": cost}), make_generated_results({"bot": 1.0})),
    ):
        gate = get_gates_by_name(results, baseline=baseline, max_cost_increase=0.2)["cost"]
        assert (gate.passed, gate.is_error) == (passed, False)
        assert gate.value == (cost and pytest.approx(cost - 1))


@pytest.mark.parametrize(("slow_row_count", "passed"), [(1, True), (3, False)])
def test_latency_gate_uses_the_95th_percentile_of_the_new_side(slow_row_count, passed):
    results = make_generated_results({"old": 1.0, "new": 1.0}, slow_row_count)
    [gate] = [gate for gate in check_limits(results, max_p95_ms=500) if gate.gate == "latency"]
    assert (gate.series.variant, gate.passed) == ("new", passed)


def test_rows_that_are_not_applicable_on_both_sides_need_no_score():
    def make_partial_results(scored_count):
        return batch.Results.from_records(
            make_record(
                row, 1.0 if row <= scored_count else None, not_applicable=row > scored_count
            )
            for row in range(1, 21)
        )

    few = make_partial_results(4)
    assert get_gates_by_name(few, baseline=few)["baseline"].passed
    assert not get_gates_by_name(few, baseline=make_partial_results(20))["baseline"].passed
    assert get_gates_by_name(make_partial_results(0))["errors"].passed


def test_cost_gate_covers_the_rows_that_the_judge_does_not_apply_to():
    results = batch.Results.from_records(
        make_record(
            row,
            1.0 if row <= 4 else None,
            not_applicable=row > 4,
            variant=name,
            generation=batch.Generation(cost_usd=3.0 if side and row > 4 else 1.0, side=side),
        )
        for side, name in enumerate(("old", "new"))
        for row in range(1, 9)
    )
    gate = get_gates_by_name(results, max_cost_increase=0.2)["cost"]
    assert (gate.passed, gate.value) == (False, 1)


@pytest.mark.parametrize("has_drop", [False, True])
@pytest.mark.parametrize("subset", ["sample", "stop_early"])
def test_subset_of_rows_with_one_input_pairs_with_its_own_baseline_rows(subset, has_drop):
    def run_scores(scores, **options):
        rows = [{"input": "Summarize.", "output": f"{s} {n}"} for n, s in enumerate(scores)]
        return batch.run(rows, [make_score_criterion()], **options)

    old = [0.5] * 100 + [1] * 100 if has_drop else [1] * 100 + [0.5] * 100
    gate = batch.Gate(baseline=run_scores(old))
    options = {"sample": 80} if subset == "sample" else {"stop_early": True, "gate": gate}
    results = run_scores([0.5] * 200 if has_drop else old, **options)
    assert get_gates_by_name(results, baseline=gate.baseline)["baseline"].passed is not has_drop


def make_early_stop(old, new, planned_rows, **fields):
    """Return the change of a run that stopped after the rows of `new`."""
    results = make_judge_results({"quality": new}, **fields)
    results = replace(results, stopped_early=True, planned_rows=planned_rows)
    baseline = make_judge_results({"quality": old}, **fields)
    return get_gates_by_name(results, baseline=baseline)["baseline"]


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_early_stop_corrects_for_baseline_sampling_error(lower_is_better):
    # Every score is a coin toss, and the sample's baseline scores were good by chance.
    old, new = [1] * 160 + [0] * 40 + [1] * 340 + [0] * 460, [1, 0] * 100
    if lower_is_better:
        old, new = ([1 - score for score in scores] for scores in (old, new))
    change = make_early_stop(old, new, 1000, lower_is_better=lower_is_better).change
    assert (change.old_mean, change.new_mean, change.estimate) == pytest.approx((0.5, 0.5, 0))
    # The baseline's mean says nothing about a data set that has lost rows since.
    gate = make_early_stop(old, new, 600, lower_is_better=lower_is_better)
    assert (gate.passed, gate.change.orient_difference(gate.value)) == (False, -0.3)

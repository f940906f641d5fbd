"""The live gate, and the statistics of live traffic."""

import numpy as np
import pytest

from ldai import DataError, batch
from tests.support.scores import make_record

DAY = 86_400
START = 20_800 * DAY  # 2026-12-13


def make_traffic(*periods, lower_is_better=False, seed=0):
    """Each period is a day: `{variation: (row count, pass rate)}`, and maybe a `fingerprint`."""
    random, responses = np.random.default_rng(seed), []
    for day, period in enumerate(periods):
        arms = dict(period)
        fingerprint = arms.pop("fingerprint", "v1")
        for variation, (count, rate) in arms.items():
            times = START + DAY * (day + random.random(count))
            scores = (random.random(count) < rate) != lower_is_better
            responses += [
                (t, s, variation, fingerprint) for t, s in zip(times, scores, strict=True)
            ]
    return batch.Results.from_records(
        make_record(
            row,
            float(score),
            time=float(time),
            variant=variation,
            model="m",
            judge_fingerprint=fingerprint,
            lower_is_better=lower_is_better,
        )
        for row, (time, score, variation, fingerprint) in enumerate(sorted(responses), 1)
    )


def check_live_gates(results, **limits):
    summary = batch.summarize(results, control="control")
    gates = batch.check_gates(results, summary, batch.Gate(**limits))
    return [gate for gate in gates if gate.gate == "live"]


@pytest.mark.parametrize("lower_is_better", [False, True])
@pytest.mark.parametrize(("rate", "passed"), [(0.6, False), (0.85, True), (0.99, True)])
def test_only_a_worse_variation_fails(rate, passed, lower_is_better):
    traffic = {"control": (600, 0.85), "canary": (150, rate)}
    [gate] = check_live_gates(make_traffic(traffic, lower_is_better=lower_is_better))
    assert (gate.series.variant, gate.passed) == ("canary", passed)
    assert gate.value == pytest.approx((rate - 0.85) * (-1) ** lower_is_better, abs=0.12)


def test_late_fall_is_caught_and_dated_although_the_overall_mean_is_better():
    good_days = [{"control": (300, 0.8), "canary": (300, 0.9)}] * 6
    results = make_traffic(*good_days, {"control": (300, 0.8), "canary": (300, 0.45)})
    summary = batch.summarize(results, independent=True)
    means = {s.series.variant: s.mean for s in summary.judges}
    assert means["canary"] > means["control"]
    [gate] = check_live_gates(results)
    assert not gate.passed and "since 2026-12-1" in gate.detail
    [canary] = [s for s in summary.judges if s.series.variant == "canary"]
    assert int(canary.failing_rows[0].name.removeprefix("q")) > 6 * 600
    assert gate.change.since == pytest.approx(START + 6 * DAY, abs=DAY / 4)


def test_fall_in_both_arms_during_a_ramp_is_no_regression():
    results = make_traffic(
        {"control": (1900, 0.9), "canary": (100, 0.9)},
        {"control": (400, 0.6), "canary": (1600, 0.6)},
    )
    [change] = batch.summarize(results, independent=True).changes
    assert change.direction != "unclear"
    assert check_live_gates(results)[0].passed


def test_versions_of_a_judge_are_never_pooled():
    results = make_traffic(
        {"control": (300, 0.85), "canary": (300, 0.6)},
        {"control": (3000, 0.3), "fingerprint": "v2"},
    )
    summary = batch.summarize(results, independent=True)
    assert sorted(s.series.model for s in summary.judges) == ["m@v1", "m@v1", "m@v2"]
    assert [gate.passed for gate in check_live_gates(results)] == [False]


def test_turns_of_one_user_count_as_one_cluster():
    def check_turns(get_cluster):
        """Two of the canary's ten users have bad conversations, and none of the control's."""
        records = (
            make_record(
                20 * turn + user + 1,
                float(user < 18),
                variant="control" if user < 10 else "canary",
                cluster=get_cluster(user),
            )
            for turn in range(40)
            for user in range(20)
        )
        return check_live_gates(batch.Results.from_records(records))[0]

    assert check_turns(str).inconclusive
    assert not check_turns(lambda user: None).passed


def test_variation_without_a_comparison_is_inconclusive():
    for results in (
        make_traffic({"control": (50, 0.8)}),
        make_traffic({"control": (50, 0.8)}, {"canary": (50, 0.1), "fingerprint": "v2"}),
        make_traffic({"control": (50, 0.8), "canary": (3, 0)}),
    ):
        [gate] = check_live_gates(results)
        assert gate.passed and gate.inconclusive
        assert not check_live_gates(results, conclusive=True)[0].passed


def test_unknown_control_is_refused():
    with pytest.raises(DataError, match=r"control 'main' has no results.*'control'"):
        batch.summarize(make_traffic({"control": (5, 1)}), control="main")


def test_findings_name_the_variation_and_the_day_of_a_drop():
    days = [{"a": (100, 0.86), "b": (100, 0.47 if day == 4 else 0.86)} for day in range(7)]
    summary = batch.summarize(make_traffic(*days), independent=True)
    [drop] = summary.drops
    assert (drop.series.variant, drop.start, drop.end) == ("b", START + 4 * DAY, START + 5 * DAY)
    text = batch.findings(summary)[0].text
    assert "quality / b fell" in text and "2026-12-17 00:00 and 2026-12-18 00:00 UTC" in text


@pytest.mark.parametrize("model", ["m", "mistyped", None])
def test_judge_version_that_never_scored_changes_no_verdict(model):
    traffic = make_traffic({"control": (300, 0.9), "canary": (300, 0.6)}, lower_is_better=True)
    failures = (
        make_record(601 + index, None, variant=name, model=model, time=START + DAY * 1.0)
        for index, name in enumerate(("control", "canary"))
    )
    results = batch.Results.from_records([*traffic, *failures])
    summary = batch.summarize(results, control="control")
    assert [(s.errors, s.lower_is_better) for s in summary.judges] == [(1, True)] * 2
    gates = batch.check_gates(results, summary, batch.Gate(fail_over=0.5, max_error_rate=0.01))
    assert [gate.gate for gate in gates if not gate.passed] == ["live"]
    assert "error" in batch.html_report(results, summary=summary)


@pytest.mark.parametrize(("users", "direction"), [("aa", "worse"), ("ab", "unclear")])
def test_two_users_are_too_few_to_compare_variations(users, direction):
    records = (
        make_record(row, 1.0 - row % 2, variant="xy"[row % 2], cluster=users[row % 2])
        for row in range(2, 100)
    )
    [change] = batch.summarize(batch.Results.from_records(records), independent=True).changes
    assert change.direction == direction

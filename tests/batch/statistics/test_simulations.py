"""A small run of each simulation, with bounds wide enough for so few draws."""

import pytest

from benchmarks import gate_simulations, recorded_judges, simulations
from tests.support.helpers import get_public_data_path

for_each_kind = pytest.mark.parametrize("kind", gate_simulations.KINDS)


@pytest.mark.parametrize("is_clustered", [False, True])
@pytest.mark.parametrize("name", simulations.INTERVALS)
def test_interval_coverage_is_about_95_percent(name, is_clustered):
    coverage = simulations.measure_coverage(simulations.INTERVALS[name], 100, is_clustered, 300)
    assert 0.91 <= coverage <= 0.985


def test_length_audit_has_power_and_few_false_alarms():
    assert simulations.measure_length_alarms(150, slope=0, run_count=400) <= 0.07
    assert simulations.measure_length_alarms(1000, slope=0.05, run_count=50) >= 0.9


@for_each_kind
def test_baseline_gate_on_one_criterion(kind):
    assert gate_simulations.simulate_baseline_gate(kind, 300, 0, run_count=500)["failed"] < 0.05
    assert gate_simulations.simulate_baseline_gate(kind, 300, 0.1, run_count=200)["failed"] > 0.9


@for_each_kind
def test_baseline_gate_on_five_criteria(kind):
    assert gate_simulations.simulate_baseline_gate(kind, 200, 0, 5, 400)["failed"] <= 0.1
    assert gate_simulations.simulate_baseline_gate(kind, 200, 0.15, 5, 200)["failed"] >= 0.95


@for_each_kind
def test_early_stopping_saves_calls(kind):
    calls, failures = gate_simulations.simulate_early_stopping(kind, 5000, 0, run_count=100)
    assert calls <= 0.2 and failures <= 0.05
    calls, failures = gate_simulations.simulate_early_stopping(kind, 1000, 0.2, run_count=100)
    assert calls <= 0.15 and failures >= 0.95


def test_baseline_scores_make_early_stopping_cheaper():
    with_baseline, without_baseline = (
        gate_simulations.simulate_early_stopping("binary", 5000, 0, 5, 30, has_baseline)[0]
        for has_baseline in (True, False)
    )
    assert with_baseline < 0.95 * without_baseline


@for_each_kind
def test_live_gate_catches_a_late_fall(kind):
    assert gate_simulations.simulate_live_gate(kind, drop=0.4, start=0.9, run_count=3)[0] == 1


def test_recorded_judges_give_their_published_statistics(capsys):
    get_public_data_path("recorded-judges")
    recorded_judges.main(draw_count=5)
    printed = capsys.readouterr().out
    for expected in ("label: 0.696", "two annotators: 0.736", "95.5% accurate", "71% of swaps"):
        assert expected in printed

import numpy as np
import pytest

from ldai import batch
from ldai.cli import _terminal

LONG_TEXT = "Why was my card charged twice for the order that I placed last week? " * 5


def draw_records(seed, rate, *, labelled=False, repeats=1, **fields):
    """An unstable judge that favours long responses, with some errors."""
    random = np.random.default_rng(seed)
    for row in range(1, 301):
        length, good = int(random.integers(10, 2000)), float(random.random() < rate)
        labels = (good, float(random.random() < rate)) if labelled and row <= 150 else ()
        for repeat in range(repeats):
            score = float(random.random() < 0.6 * good + length / 5000)
            yield batch.Record(
                row=row,
                id=f"ticket-{row:05}",
                judge="groundedness",
                model="anthropic:claude-sonnet-5",
                score=None if row == 7 else score,
                error_message=LONG_TEXT if row == 7 else None,
                reasoning=LONG_TEXT,
                repeat=repeat,
                label=sum(labels) / 2 if labels else None,
                labels=labels,
                input=LONG_TEXT,
                input_hash=str(row),
                output="x" * length,
                input_tokens=900,
                output_tokens=80,
                duration_ms=1200.0,
                columns={"topic": f"topic {row % 12}"},
                **fields,
            )


def draw_sides():
    for side, (name, rate) in enumerate({"support-bot": 0.9, "support-bot-next": 0.5}.items()):
        generation = batch.Generation(500, 200, 0.001, 900.0, side=side)
        yield from draw_records(side, rate, variant=name, generation=generation)


def draw_judges(seed, rate):
    for index in range(5):
        for record in draw_records(seed + index, rate if index == 4 else 0.8):
            yield record.model_copy(update={"judge": f"groundedness-{index}"})


RUNS = {
    "plain": lambda: (draw_records(0, 0.8), None, None),
    "labels": lambda: (draw_records(0, 0.8, labelled=True), None, None),
    "baseline": lambda: (draw_records(0, 0.5), None, draw_records(1, 0.9)),
    "sides": lambda: (draw_sides(), None, None),
    "sides by topic": lambda: (draw_sides(), "topic", None),
    "five judges": lambda: (draw_judges(0, 0.5), None, draw_judges(5, 0.9)),
    "everything": lambda: (
        draw_records(0, 0.5, labelled=True, repeats=2),
        "topic",
        draw_records(1, 0.9),
    ),
}


def print_summary(capsys, run, **options):
    new, by, old = RUNS[run]()
    results = batch.Results.from_records(new)
    summary = batch.summarize(results, by=by)
    gate = batch.Gate(fail_under=0.9, baseline=old and batch.Results.from_records(old))
    _terminal.show_summary(summary, batch.check_gates(results, summary, gate), 10, **options)
    return capsys.readouterr().out


@pytest.fixture(autouse=True)
def set_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("run", RUNS)
def test_summary_fits_one_screen_and_starts_with_the_verdict(capsys, run):
    text = print_summary(capsys, run)
    lines = text.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80, text
    assert text.startswith("FAILED. ") and "groundedness" in "".join(lines[:2]) and "#1" not in text


def test_details_include_every_statistic(capsys):
    text = print_summary(capsys, "everything", details=True)
    for name in ("Length bias", "Flip rate", "Annotators' alpha", "Gates of", "Worse on"):
        assert name in text
    assert all(f"topic {n} " in text for n in range(12))


def test_throttling_is_logged_once(capsys):
    with _terminal.show_progress(2) as bar:
        for is_throttled in (True, False, True):
            bar.set_throttled(is_throttled)
    assert capsys.readouterr().err.count("throttled") == 1


def test_progress_bar_shows_throttling(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with _terminal.show_progress(2) as bar:
        bar.advance()
        bar.set_throttled()
    assert "Scoring (throttled by the provider)" in capsys.readouterr().err


def test_estimate_sums_the_costs_of_combined_judges(capsys):
    estimates = [
        batch.Estimate(batch.Series(judge), calls=calls, input_tokens=500, cost_usd=2.0)
        for judge, calls in (("first", 10), ("second", 0))
    ]
    _terminal.show_estimates(estimates, as_json=False)
    assert capsys.readouterr().out.startswith("Estimate: 10 calls, about $4.00.")


@pytest.mark.parametrize(("run", "series"), [("everything", 1), ("sides by topic", 2)])
def test_groups_show_their_change_and_details_add_their_scores(capsys, monkeypatch, run, series):
    monkeypatch.setenv("COLUMNS", "200")

    def find_group_tables(**options):
        headings = [
            line for line in print_summary(capsys, run, **options).splitlines() if "Rows" in line
        ]
        return ["Change" in line for line in headings if " topic" in line]

    assert find_group_tables() == [True]
    assert find_group_tables(details=True) == [True] + [False] * series

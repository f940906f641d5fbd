"""The gates, through the command line."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.helpers import ROOT
from tests.support.vendor import reply_with_score

EVAL = "eval replies.csv --flags flags.json --judge accuracy"


def unwrap_lines(printed):
    """The text without the terminal's line breaks."""
    return " ".join(printed.split())


def write_scores(scores):
    rows = "".join(f"q{n},s={score}\n" for n, score in enumerate(scores))
    Path("replies.csv").write_text(f"input,output\n{rows}")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--fail-under 0.6", 0),
        ("--fail-under 0.61", 1),
        ("--fail-under 0.61 --lower-is-better accuracy", 0),
        ("--fail-under 0.59 --lower-is-better accuracy", 1),
        ("--label ok --min-kappa 0.5", 0),
        ("--label ok --min-kappa 0.6", 1),
        ("--label ok --min-kappa 0.6 --threshold 0.7", 0),
        ("--label ok --min-kappa 0 --lower-is-better accuracy", 1),
        ("--model openai:a --model openai:b --min-kappa 1", 0),
        ("--model openai:a --model openai:b --min-kappa 0 --threshold 0", 1),
    ],
)
def test_quality_gates(ldai, options, status):
    header, rows = Path("replies.csv").read_text().split("\n", 1)
    Path("replies.csv").write_text(f"{header}\n{rows * 3}")
    printed = ldai(f"{EVAL} {options} --junit junit.xml", status=status)
    assert ("FAILED. accuracy" if status else "PASSED.") in printed
    assert bool(ElementTree.parse("junit.xml").findall(".//failure")) is bool(status)


def test_baseline_gate_lists_worse_rows(ldai):
    write_scores([1] * 10)
    ldai(f"{EVAL} --out old.jsonl")
    assert "inconclusive" in ldai(f"{EVAL} --baseline old.jsonl")
    write_scores([1] * 7 + [0] * 3)
    printed = unwrap_lines(ldai(f"{EVAL} --baseline old.jsonl", status=1))
    assert "3 got worse and 0 better" in printed and "row 8 1.000 0.000 q7" in printed
    line = f"{EVAL} --baseline old.jsonl --lower-is-better accuracy"
    assert "higher is better for the baseline's accuracy" in ldai(line, status=2)


def test_baseline_of_another_model_or_inputs_is_refused_before_any_call(ldai, vendor):
    ldai(f"{EVAL} --out old.jsonl")
    vendor.requests.clear()
    assert "not openai:other" in ldai(f"{EVAL} --baseline old.jsonl --model openai:other", status=2)
    Path("replies.csv").write_text("input,output\nunrelated,s=1\n")
    assert "only 0 of 1 rows pair" in ldai(f"{EVAL} --baseline old.jsonl", status=2)
    assert vendor.requests == []


def test_user_text_is_escaped_in_terminal_and_html(ldai, vendor):
    markup = "[red]\x1b]0;x\x07</script><img src=x>"
    vendor.default = lambda received: received.answer({"explanation": markup, "score": 1})
    printed = ldai(f"{EVAL} --label ok --html report.html")
    assert "[red]\\x1b]0;x\\x07" in printed and "\x1b" not in printed
    assert "<img" not in Path("report.html").read_text()


def test_baseline_of_another_rubric_is_refused_before_any_call(ldai, vendor):
    line = "eval replies.csv --model openai:m --rubric"
    ldai(f"{line} Correct? --out old.jsonl")
    vendor.requests.clear()
    assert "another rubric" in ldai(f"{line} Polite? --baseline old.jsonl", status=2)
    assert vendor.requests == []


def test_baseline_from_release_0_1_0_needs_the_same_judge(ldai, vendor):
    shutil.copytree(ROOT / "tests/stored/release_0_1_0", ".", dirs_exist_ok=True)
    vendor.default = reply_with_score(0.75)
    line = "eval replies.jsonl --model openai:gpt-5 --baseline rubric_results.jsonl --json --rubric"
    assert ldai(f"{line} Polite?")["gates"][-1]["change"]["estimate"] == 0.125
    assert "another rubric" in ldai(f"{line} Rude?", status=2)
    rows = [json.loads(row) for row in Path("replies.jsonl").read_text("utf-8").splitlines()]
    Path("replies.jsonl").write_text("\n".join(json.dumps(r | {"documents": "d"}) for r in rows))
    assert "saw neither" in ldai(f"{line} Polite?", status=1)["gates"][-1]["detail"]


def test_margin_and_conclusive_options(ldai):
    write_scores([1] * 10)
    ldai(f"{EVAL} --out old.jsonl")
    write_scores([0] + [1] * 9)
    ldai(f"{EVAL} --baseline old.jsonl", status=1)
    line = f"{EVAL} --baseline old.jsonl --margin 0.15 --json"
    gate = ldai(line)["gates"][-1]
    assert (gate["value"], gate["limit"], gate["inconclusive"]) == (-0.1, 0.15, True)
    ldai(f"{line} --conclusive --markdown summary.md", status=1)
    assert f"about {gate['rows_needed']} rows would" in Path("summary.md").read_text()

"""The files in results_N/ have format version N. They must always load, so never edit them."""

import shutil
from pathlib import Path

import pytest

from ldai import Criterion, TokenUsage, ToolCall, Verdict, batch

STORED = Path(__file__).parent / "results_2"
ROWS = [
    {"id": "a", "input": "2 + 2?", "output": "4", "expected": ["4", "four"], "topic": "sums"},
    {"id": "b", "input": "Où ?", "output": "Oslo. " * 200, "documents": ["Oslo."], "label": 1},
]


class CountingCriterion(Criterion):
    key = "Paid"
    calls = 0

    def check(self, sample):
        self.calls += 1
        return Verdict(0.75, "Because.", value=4, tokens=TokenUsage(15, 10, 5, cached=8))

    def fingerprint(self):
        return "paid"


def test_finished_file_loads_all_fields_and_is_reused(tmp_path):
    results = batch.load_results(STORED / "finished.jsonl")
    first, again, second, _ = results
    assert (results.finished, results.planned_rows, results.sides) == (True, 2, ())
    assert (first.expected, first.columns, first.value) == (("4", "four"), {"topic": "sums"}, 4)
    assert (again.row, again.repeat, again.cached_tokens) == (1, 1, 8)
    assert (second.output, second.documents) == (ROWS[1]["output"], ("Oslo.",))

    criterion, out = CountingCriterion(), shutil.copy(STORED / "finished.jsonl", tmp_path)
    assert (batch.run(ROWS, [criterion], out=out, repeat=2).reused, criterion.calls) == (4, 0)


def test_stopped_run_with_generated_responses_loads_all_fields():
    results = batch.load_results(STORED / "stopped.jsonl")
    old, new = results
    assert (results.finished, results.planned_rows, results.sides) == (False, 2, ("old", "new"))
    assert results.stopped == "new: no credit"
    assert (old.output, old.generation.output_tokens) == ("4", 1)
    assert old.tool_calls == (ToolCall("add", {"a": 2}, result="4"),)
    assert (new.score, new.error_kind, new.generation.failed) == (None, "generation", True)


@pytest.mark.parametrize("options", ["--out judged.jsonl", "--generate bot --out generated.jsonl"])
def test_release_0_2_0_conversations_are_migrated_and_reused(ldai, vendor, options):
    shutil.copytree(STORED / "generated", ".", dirs_exist_ok=True)
    _, chat, agent, _ = batch.load_results("judged.jsonl")
    roles = [message.role for message in chat.sample.messages]
    assert roles == ["system", "user", "assistant", "user", "assistant"]
    assert [(call.name, call.result) for call in agent.sample.tool_calls] == [
        ("look_up", "Shipped.")
    ]
    report = ldai(f"eval rows.jsonl --flags flags.json --judge accuracy {options} --json")
    assert (report["reused"], vendor.requests) == (4, [])
    if "judged" in options:
        assert [r.question_hash for r in batch.load_results("judged.jsonl")][1:3] == [
            chat.question_hash,
            agent.question_hash,
        ]


def test_version_3_loads_all_fields():
    results = batch.load_results(STORED.with_name("results_3") / "judged.jsonl")
    photo, agent = results
    assert (results.planned_rows, results.subset_of, results.finished) == (2, 3, True)
    assert (results.gate_settings["fail_under"], [*results.rubrics.values()]) == (
        {"*": 0.95},
        ["Is it right? Score from 0 to 1."],
    )
    assert (photo.threshold, photo.direction, photo.cluster) == (0.8, "assumed", "ann")
    assert [(label.judge, label.value) for label in photo.annotations] == [("accuracy", 1)]
    assert (
        photo.sample.media[0].data
        == agent.sample.media[0].data
        == (STORED.with_name("results_3") / "dot.png").read_bytes()
    )
    assert agent.sample.expected_tools == (ToolCall("look_up", {"order": 7}),)
    assert agent.sample.tool_calls[0].result == "Shipped."


@pytest.mark.parametrize(
    ("name", "options", "result_count", "status"),
    [
        (
            "judged",
            "--id photo --id agent --cluster user --label accuracy=ok "
            "--threshold 0.8 --fail-under 0.95",
            2,
            1,
        ),
        ("generated", "--generate bot --trials 2", 6, 0),
    ],
)
def test_version_3_is_reported_and_reused(ldai, vendor, name, options, result_count, status):
    shutil.copytree(STORED.with_name("results_3"), ".", dirs_exist_ok=True)
    stored = ldai(f"report {name}.jsonl --json", status=status)
    line = "eval rows.jsonl --flags flags.json --judge accuracy --image-column photo --json"
    rerun = ldai(f"{line} {options} --out {name}.jsonl", status=status)
    assert (rerun["reused"], rerun["judges"], vendor.requests) == (
        result_count,
        stored["judges"],
        [],
    )

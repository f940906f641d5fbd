import pytest

from ldai import DataError, ToolCall, batch
from ldai.batch import DataFile, Row
from ldai.checks import Contains, Equals
from tests.support.helpers import ROOT

ROWS = [
    Row("q" * 3000, "a" * 3000, "x", ("a", "b"), documents=("d",), labels=(1, 0)),
    Row("q", '["a"]', expected="[]", variables={"answer": 7, "topic": "lists"}),
    Row("q", "a", expected="a", tool_calls=(ToolCall("look", {"a": 1}, result="x"),)),
]


def test_results_file_yields_each_row_once(tmp_path):
    batch.run(ROWS, [Equals(), Contains()], out=tmp_path / "r.jsonl")
    assert list(DataFile(tmp_path / "r.jsonl")) == ROWS


def test_results_version_1_is_rejected():
    with pytest.raises(DataError, match="version 1, which holds only excerpts"):
        DataFile(ROOT / "tests/stored/release_0_1_0/results.jsonl")


def test_results_with_two_sides_require_rows_option(tmp_path):
    out = tmp_path / "r.jsonl"
    sides = {"old": lambda row: "a", "new": lambda row: "b"}
    batch.run([{"input": "q"}], [Equals("a")], task=sides, repeat=2, out=out)
    with pytest.raises(DataError, match=r"\['old', 'new'\]; name one with --rows"):
        DataFile(out)
    assert list(DataFile(out, rows="new")) == [Row("q", "b")]


def test_unfinished_results_file_is_rejected(tmp_path):
    def generate_rows():
        yield ROWS[0]
        raise OSError("the network share is unavailable")

    with pytest.raises(OSError):
        batch.run(generate_rows(), [Equals()], out=tmp_path / "r.jsonl")
    with pytest.raises(DataError, match="did not finish"):
        DataFile(tmp_path / "r.jsonl")


def test_failed_generation_has_no_output(tmp_path):
    def task(row):
        return {"a": "generated"}[row.input]

    out = tmp_path / "r.jsonl"
    batch.run([{"input": "a"}, {"input": "b"}], [Equals("generated")], task=task, out=out)
    with pytest.raises(DataError, match="row 2: its 'output' is empty"):
        DataFile(out)
    assert list(DataFile(out, skip_empty=True)) == [Row("a", "generated")]

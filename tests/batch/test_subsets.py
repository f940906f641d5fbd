"""Runs that cover only some of the rows: by sample, by id, or by stopping early."""

import numpy
import pytest

from ldai import DataError, batch
from ldai.checks import Contains
from ldai.testing import AsyncScriptedRunner

ROWS = [{"id": f"r{n}", "input": f"q{n}", "output": f"a{n}"} for n in range(1, 51)]


def list_row_numbers(results):
    return [record.row for record in results]


def test_sample_is_seeded_and_keeps_row_numbers():
    first, same, other = (
        batch.run(ROWS, [Contains("a")], sample=5, seed=s) for s in (1, numpy.int64(1), 2)
    )
    assert list_row_numbers(first) == list_row_numbers(same) != list_row_numbers(other)
    assert [record.id for record in first] == [f"r{n}" for n in list_row_numbers(first)]
    assert (first.planned_rows, first.subset_of) == (5, 50)
    assert batch.summarize(first).incomplete is None
    assert batch.run(iter(ROWS), [Contains("a")], sample=99).subset_of is None


def test_subsets_and_full_runs_reuse_each_other(make_judge, tmp_path):
    runner, out = AsyncScriptedRunner(1), tmp_path / "results.jsonl"
    options = [{"sample": 5}, {"sample": 20}, {}, {"ids": "r7"}, {}]
    reused = [batch.run(ROWS, [make_judge(runner)], out=out, **each).reused for each in options]
    assert (reused, len(runner.calls)) == ([0, 5, 20, 1, 50], 50)


def test_ids_select_rows_and_default_to_row_numbers():
    assert list_row_numbers(batch.run(ROWS, [Contains("a")], ids=["r9", "r2"])) == [2, 9]
    rows = [{"input": "q", "output": "a"}] * 3
    assert list_row_numbers(batch.run(rows, [Contains("a")], ids=[3])) == [3]
    with pytest.raises(DataError, match="no row has the id '9'"):
        batch.run(ROWS, [Contains("a")], ids=["r9", "9"])


def test_stop_early_skips_generation_and_judging_of_the_remaining_rows(make_judge, tmp_path):
    rows, out = [{"input": f"q{n}"} for n in range(1000)], tmp_path / "results.jsonl"
    questions = []

    async def answer_question(question):
        questions.append(question)
        return "bad" if int(question[1:]) % 2 else "good"

    def run():
        runner = AsyncScriptedRunner(lambda text: float(text.endswith("good")))
        judge, gate = make_judge(runner), batch.Gate(fail_under=0.9)
        return batch.run(
            rows, [judge], task=answer_question, gate=gate, stop_early=True, out=out
        ), runner

    results, runner = run()
    numbers = list_row_numbers(results)
    assert (results.stopped_early, results.finished, results.planned_rows) == (True, True, 1000)
    assert len(questions) == len(runner.calls) == len(numbers) < 200 < max(numbers)
    assert batch.load_results(out).stopped_early
    rerun, runner = run()
    assert (list_row_numbers(rerun), runner.calls) == (numbers, [])


def test_stop_early_uses_only_the_sampled_rows_of_a_full_results_file(make_judge, tmp_path):
    rows = [{"input": f"q{n}", "output": str(n % 2)} for n in range(600)]
    runner, out = AsyncScriptedRunner(lambda text: float(text[-1])), tmp_path / "results.jsonl"
    criteria, options = (
        [make_judge(runner)],
        {"gate": batch.Gate(fail_under=0.9), "stop_early": True},
    )
    expected = list_row_numbers(batch.run(rows, criteria, **options))
    batch.run(rows, criteria, out=out)
    assert list_row_numbers(batch.run(rows, criteria, out=out, **options)) == expected
    assert batch.run(rows, criteria, out=out).reused == 600

import asyncio
import base64
import os
import sys
from pathlib import Path

import pandas
import pytest

from ldai import DataError, MediaPart, Message, MisuseError, RunError, TextPart, ToolCall, batch
from ldai.checks import Contains
from ldai.testing import AsyncScriptedRunner, judge_flag
from tests.support.helpers import ROOT

LONG = "start " + "\u2028é" * 3000 + " end"


@pytest.mark.parametrize("name", [None, "results.jsonl"])
def test_records_keep_full_texts_with_or_without_out(tmp_path, name):
    rows = [{"input": LONG, "output": LONG, "documents": [LONG], "meta": {"n": [1, None]}}]
    [record] = batch.run(rows, [Contains("end")], out=name and tmp_path / name)
    assert (record.input, record.output, record.documents) == (LONG, LONG, (LONG,))
    assert record.columns == {"meta": {"n": [1, None]}}


def test_results_are_unaffected_by_a_rewrite_of_their_file(tmp_path):
    out, rows = tmp_path / "results.jsonl", [{"input": "q", "output": "a"}]
    first, loaded = batch.run(rows, [Contains("a")], out=out), batch.load_results(out)
    batch.run(rows, [Contains("b")], out=out)
    assert [[r.score for r in each] for each in (first, loaded, batch.load_results(out))] == [
        [1],
        [1],
        [0],
    ]


def test_truncated_data_file_leaves_an_unfinished_run(make_judge, tmp_path):
    data, out = tmp_path / "data.csv", tmp_path / "results.jsonl"
    header, line = "input,output\n", f"q,{'a' * 50_000}\n"  # A smaller file is read only once.
    data.write_text(header + line * 100)
    runner = AsyncScriptedRunner(lambda _: os.truncate(data, len(header) + len(line) * 40) or 1)
    with pytest.raises(DataError, match="changed while it was read"):
        batch.run(batch.DataFile(data), [make_judge(runner)], out=out, concurrency=1)
    results = batch.load_results(out)
    assert (results.finished, results.planned_rows, len(list(results))) == (False, 100, 40)
    assert "changed while" in results.stopped


def test_file_is_marked_unfinished_during_the_run(make_judge, tmp_path):
    out, seen = tmp_path / "results.jsonl", []
    runner = AsyncScriptedRunner(1, lambda _: seen.append(batch.load_results(out)) or 1)
    rows = [{"input": "q", "output": str(n)} for n in range(2)]
    batch.run(rows, [make_judge(runner)], out=out, concurrency=1)
    assert [(r.finished, r.planned_rows) for r in (*seen, batch.load_results(out))] == [
        (False, 2),
        (True, 2),
    ]


def test_from_records_sorts_and_summarizes():
    records = [
        batch.Record(row=n, judge="tone", score=score, input="q", output="a", time=1e9)
        for n, score in ((2, 0.5), (1, 1.0), (3, None))
    ]
    results = batch.Results.from_records(iter(records))
    assert list(results) == [records[1], records[0], records[2]]
    assert batch.summarize(results).judges[0].mean == 0.75
    assert repr(results) == "Results of 3 rows\n  tone: mean 0.750, 1 failed"


def test_to_dicts_builds_a_data_frame():
    rows = pandas.DataFrame({"input": ["q"], "topic": ["sums"], "score": [9]})
    [row] = pandas.DataFrame(batch.run(rows, [Contains("a")], task=str.upper).to_dicts()).iloc
    assert (row["output"], row["topic"], row["score"], row["columns.score"]) == ("Q", "sums", 0, 9)
    assert not row["generation.failed"]


def test_run_raises_inside_a_running_event_loop():
    async def main():
        batch.run([{"input": "q", "output": "a"}], [Contains("a")])

    with pytest.raises(MisuseError, match="run_async"):
        asyncio.run(main())


def test_blocking_calls_work_in_a_real_jupyter_kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import run_kernel

    cell = """
from ldai import batch
from ldai.testing import *
kit = Kit({"j": judge_flag()})
judge = kit.ai.create_judge("j", kit.context, runner=AsyncScriptedRunner(0.5))
assert judge.evaluate("q", "a").score == 0.5
batch.run([{"input": "q", "output": "a"}], [judge])
"""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    messages = []
    with run_kernel(cwd=ROOT) as kernel:
        reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=120)
    assert reply["content"]["status"] == "ok", reply["content"]
    [displayed] = [m["content"]["data"] for m in messages if m["msg_type"] == "execute_result"]
    assert displayed["text/plain"] == "Results of 1 row\n  j / test:test-model: mean 0.500"


def test_stopped_series_is_archived_when_another_run_finishes(make_judge, tmp_path):
    out, rows = tmp_path / "results.jsonl", [{"input": "q", "output": str(n)} for n in range(3)]
    batch.run(rows, [Contains("0", key="whole")], out=out)
    stopping = make_judge(AsyncScriptedRunner(1, RunError("No credit.", "quota"), 1))
    batch.run(rows, [stopping], out=out, concurrency=1)
    batch.run(rows, [Contains("1")], out=out)
    assert [series.judge for series in batch.load_results(out).entries] == ["whole", "Contains"]
    assert batch.run(rows, [stopping], out=out).reused == 1


def test_wide_frame_keeps_the_input_index():
    frame = pandas.DataFrame(
        {"input": ["q1", "q2", "q3"], "output": ["a", "b", "a!"]},
        index=pandas.Index([30, 10, 20], name="ticket"),
    )

    def is_short(sample):
        return len(sample.output) == 1

    wide = batch.run(frame, [Contains("a"), is_short]).to_pandas(wide=True)
    assert wide.index.equals(frame.index) and wide.index.name == "ticket"
    joined = frame.join(wide)
    assert joined.loc[10, ["output", "Contains", "is_short"]].tolist() == ["b", 0, 1]
    assert joined["Contains.passed"].tolist() == [True, False, True]
    subset = batch.run(frame, [Contains("a")], ids=["3"]).to_pandas(wide=True)
    assert subset.index.tolist() == [20]


def test_wide_frame_averages_trials_and_shows_the_failing_one():
    outputs = iter(["a", "b"])
    tasks = {"old": lambda question: "a", "new": lambda question: next(outputs)}
    results = batch.run([{"input": "q"}], [Contains("a")], task=tasks, trials=2, concurrency=1)
    [row] = results.to_pandas(wide=True).iloc
    assert row[["Contains / old", "Contains / new", "new.output"]].tolist() == [1, 0.5, "b"]
    assert not row["Contains / new.passed"] and len(results.to_pandas()) == 4


@pytest.mark.parametrize(("outputs", "expected"), [(["a", ""], None), (["", "b"], False)])
def test_wide_frame_does_not_pass_a_row_with_a_failed_trial(outputs, expected):
    responses = iter(outputs)
    options = {"task": lambda question: next(responses), "trials": 2, "concurrency": 1}
    wide = batch.run([{"input": "q"}], [Contains("a")], **options).to_pandas(wide=True)
    assert wide["Contains.passed"].tolist() == [expected]


def test_record_states_how_its_score_was_measured(kit, tmp_path):
    out, rows = tmp_path / "results.jsonl", [{"input": "q", "output": o} for o in "ab"]
    kit.set_flag("tone", judge_flag("Is it {{#formal}}formal{{/formal}}?"))
    runner = AsyncScriptedRunner(lambda text: {"score": "yes" if text.endswith("a") else "n/a"})
    scale = {"yes": 1, "no": 0, "n/a": None}
    judge = kit.ai.create_judge("tone", kit.context, runner=runner, scale=scale, threshold=0.8)
    assert [batch.run(rows, [judge], out=out).reused for _ in range(2)] == [0, 2]
    results = batch.load_results(out)
    scored, skipped = results
    assert (scored.threshold, scored.direction) == (0.8, "assumed")
    assert scored.judge_fingerprint == judge.evaluate("q", "a").judge_fingerprint
    assert (skipped.score, skipped.not_applicable, skipped.error_kind) == (None, True, None)
    assert results.rubrics == {scored.series: "Is it {{#formal}}formal{{/formal}}?"}


def test_each_image_is_stored_once_and_is_part_of_the_cache_key(tmp_path):
    out = tmp_path / "results.jsonl"
    images = [b"\x89PNG\r\n\x1a\n" + bytes([n]) * 3000 for n in range(3)]

    def run(image_indices, *keys):
        parts = [(TextPart("What is it?"), MediaPart.from_bytes(images[n])) for n in image_indices]
        rows = [{"input": [Message("user", each)], "output": "A cat."} for each in parts]
        return batch.run(rows, [Contains("cat", key=key) for key in keys], out=out)

    def read_images():
        return [(r.judge, images.index(r.sample.media[0].data)) for r in batch.load_results(out)]

    first, second, *_ = run([0, 1, 0], "a", "b")
    assert first.input_hash != second.input_hash
    assert out.read_text().count(base64.b64encode(images[0]).decode()) == 1
    assert len(out.read_text().splitlines()) == 6
    assert run([1, 2], "b").reused == 1
    assert read_images() == [("a", 1), ("b", 1), ("b", 2)]
    assert run([0], "a").reused == 1 and read_images() == [("a", 0)]


def test_transcripts_with_other_steps_and_prompts_pair_with_a_baseline():
    def run(prompt, tool):
        rows = [
            {
                "id": str(number),
                "input": [
                    {"role": "system", "content": prompt},
                    {"role": "user", "content": f"q{number}"},
                    ToolCall(tool, {}, result="ok"),
                ],
                "output": "a",
            }
            for number in range(12)
        ]
        return batch.run(rows, [Contains("a")])

    results, gate = run("New.", "search"), batch.Gate(baseline=run("Old.", "look_up"))
    gates = {g.gate: g for g in batch.check_gates(results, batch.summarize(results), gate)}
    assert gates["baseline"].change.new_rows == 12

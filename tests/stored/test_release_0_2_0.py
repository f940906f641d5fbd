"""Release 0.2.0 wrote the files in release_0_2_0/ from rows.json. Never edit them.

It stored conversations as flattened text. Each must still give the judge the same input.
"""

import json
import shutil
from pathlib import Path

import pytest

from ldai import EvaluationJob, batch
from ldai.testing import judge_flag

STORED = Path(__file__).parent / "release_0_2_0"


def load_json(name):
    return json.loads((STORED / name).read_text("utf-8"))


class RecordingRunner:
    def __init__(self):
        self.inputs = []

    def run(self, input, output_type=None):
        self.inputs.append(input)
        return '{"reasoning": "Fine.", "score": 1}'

    def fingerprint(self):
        return "recording"


@pytest.fixture
def runner():
    return RecordingRunner()


@pytest.fixture
def judge(kit, runner):
    kit.set_flag("accuracy", judge_flag("Score the accuracy from 0 to 1."))
    return kit.ai.create_judge("accuracy", kit.context, runner=runner)


@pytest.mark.parametrize("name", ["rows.json", "export.jsonl", "results.jsonl"])
def test_data_set_gives_the_same_judge_inputs(judge, runner, name):
    batch.run(batch.DataFile(STORED / name), [judge], concurrency=1)
    assert runner.inputs == load_json("judge_inputs.json")


@pytest.mark.parametrize("name", ["rows.json", "export.jsonl"])
def test_results_are_reused(judge, runner, tmp_path, name):
    out = shutil.copy(STORED / "results.jsonl", tmp_path)
    assert (batch.run(batch.DataFile(STORED / name), [judge], out=out).reused, runner.inputs) == (
        5,
        [],
    )


def test_jobs_keep_their_identity_and_judge_input(judge, runner):
    jobs = list(map(EvaluationJob.from_json, (STORED / "jobs.jsonl").read_text().splitlines()))
    jobs = [EvaluationJob.from_json(job.to_json()) for job in jobs]
    for job in jobs:
        judge.evaluate_sample(job.sample)
    assert runner.inputs == load_json("judge_inputs.json")
    assert [job.identity for job in jobs] == load_json("job_identities.json")
    assert [len(job.sample.tool_calls) for job in jobs] == [0, 0, 2, 1, 1]

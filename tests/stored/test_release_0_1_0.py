"""Release 0.1.0 wrote the files in release_0_1_0/. They must always open, so never edit them."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ldai import EvaluationJob, Panel, Sample, batch
from ldai.cli._app import app
from ldai.providers import Providers
from ldai.testing import Kit, ScriptedRunner

STORED = Path(__file__).parent / "release_0_1_0"
FLAGS = json.loads((STORED / "flags.json").read_text())["flagValues"]
RUN = {
    "runId": "0eee837c-5a6a-480c-87ec-d6751d72da9a",
    "configKey": "bot",
    "variationKey": "on",
    "version": 7,
}
SCORES = [0.75, 0.75, 0.25, 0.75]


@pytest.fixture
def working_directory(tmp_path, monkeypatch, vendor):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name, value in vendor.env().items():
        monkeypatch.setenv(name, value)


def test_a_token_resumes_its_run(kit):
    token = (STORED / "token.txt").read_text().strip()
    tracker = kit.ai.create_tracker(token, kit.context).value
    tracker.track_success()
    assert RUN.items() <= kit.events[-1].data.items()
    assert tracker.resumption_token == token


def test_a_job_scores_its_run(call):
    job = EvaluationJob.from_json((STORED / "job.json").read_text())
    assert job.sample == Sample("2 + 2?", "4", variables={"shop": "Acme"})
    with Kit(FLAGS, runner_factory=lambda config: ScriptedRunner(0.5)) as kit:
        assert [result.score for result in call(kit.ai.run_job, job)] == [0.5]
    [event] = [event for event in kit.events if event.name == "$ld:ai:judge:accuracy"]
    assert RUN.items() <= event.data.items()
    assert list(event.context.private_attributes) == ["email"]


def test_results_file_loads():
    records = list(batch.load_results(STORED / "results.jsonl"))
    assert [record.score for record in records] == SCORES * 2
    assert [record.label for record in records] == [1, 1, 0, 1] * 2
    assert records[1].output == "En Norvège."


@pytest.mark.parametrize(
    "options",
    [
        "--flags flags.json --judge accuracy --judge tone --label ok --out results.jsonl",
        "--rubric Polite? --model openai:gpt-5 --out rubric_results.jsonl",
    ],
)
def test_rerunning_its_command_calls_no_model(working_directory, vendor, options):
    for _ in range(2):
        done = CliRunner().invoke(app, ["eval", "replies.jsonl", *options.split(), "--json"])
        assert done.exit_code == 0, done.output
        assert {judge["mean"] for judge in json.loads(done.stdout)["judges"]} == {0.625}
    assert vendor.requests == []


def test_panel_and_agent_judge_results_are_reused(working_directory, vendor):
    rows = map(json.loads, Path("replies.jsonl").read_text(encoding="utf-8").splitlines())
    with Kit(FLAGS, runner_factory=Providers()) as kit:
        judges = [kit.ai.create_judge(key, kit.context) for key in ("accuracy", "tone")]
        agent = kit.ai.create_agent_judge("accuracy", kit.context)
        criteria = {"panel": [Panel(judges)], "agent": [agent]}
        results = batch.run(list(rows), criteria, out="python_results.jsonl")
    assert [record.score for record in results] == SCORES * 2
    assert vendor.requests == []

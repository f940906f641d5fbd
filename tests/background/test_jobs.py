import base64
import datetime
import json

import pytest
from hypothesis import given

from ldai import EvaluationJob, Evaluator, MisuseError, Observer, ToolCall
from ldai._background import run_job
from ldai._logging import RateLimitedLogger
from ldai.testing import Kit, ScriptedRunner, completion_flag, judge_flag
from tests.support.strategies import corrupted

# Queued jobs outlive releases, so this exact text must always run.
VERSION_1 = (
    '{"version": 1, "judges": [{"key": "accuracy", "sampled": true}, {"key": "tone", "sampled": '
    'false}], "context": {"key": "u", "kind": "user"}, "variables": {"topic": "tax"}, "input": '
    '"q", "output": "a", "resumptionToken": '
    '"eyJydW5JZCI6InIiLCJjb25maWdLZXkiOiJib3QiLCJ2ZXJzaW9uIjoxfQ"}'
)
VERSION_2 = (
    '{"version": 2, "judges": [{"key": "tone", "sampled": true}], "context": {"key": "u", "kind": '
    '"user"}, "variables": {}, "input": "assistant: [calls f({})]\\ntool: ok", "output": "a", '
    '"resumptionToken": null, "expected": ["a", "b"], "documents": ["d"], "toolCalls": [{"name": '
    '"f", "arguments": {}, "id": "1", "result": "ok", "is_error": false}], "servedBy": ["m", "p"]}'
)
VERSION_3 = EvaluationJob.from_json(VERSION_2).to_dict()
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(300)).decode()


@pytest.fixture
def worker():
    def factory(config):
        return ScriptedRunner({"score": 0.5, "reasoning": config.messages[0].content})

    with Kit(
        {"accuracy": judge_flag("{{topic}}"), "tone": judge_flag()}, runner_factory=factory
    ) as kit:
        yield kit


def test_job_scores_original_run_on_another_client(kit, worker, call):
    kit.set_flag("bot", completion_flag(judges={"accuracy": 1, "tone": 0, "gone": 1}))
    variables = {"topic": datetime.date(2020, 1, 2)}
    config = kit.ai.completion_config("bot", kit.context, variables=variables)
    tracker = config.create_tracker()
    tracker.track_success()
    job = EvaluationJob.create(
        config.judge_configuration,
        kit.context,
        "PRIVATE",
        "a",
        tracker=tracker,
        variables=variables,
    )
    assert job.sampled and "PRIVATE" not in repr(job)
    scored, gone = call(worker.ai.run_job, EvaluationJob.from_json(job.to_json()))
    assert (scored.score, scored.reasoning, gone.error_kind) == (0.5, "2020-01-02", "config")
    assert worker.events[-1].name == "$ld:ai:judge:accuracy"
    assert worker.events[-1].data["runId"] == kit.events[-1].data["runId"]
    assert worker.events[-1].context == kit.context


def test_job_sampling_matches_judge_sampling(kit, make_judge):
    judge = make_judge(ScriptedRunner(1), sampling_rate=0.5)
    for key in "abcdefgh":
        job = EvaluationJob.create(
            ["accuracy"], kit.context, "q", "a", sampling_rate=0.5, sampling_key=key
        )
        assert job.sampled is judge.evaluate("q", "a", sampling_key=key).sampled


def test_version_1_job_runs(worker):
    job = EvaluationJob.from_json(VERSION_1)
    assert EvaluationJob.from_json(job.to_json()) == job
    assert [result.reasoning for result in worker.ai.run_job(job)] == ["tax"]
    assert worker.events[-1].data["runId"] == "r"


def test_version_2_job_runs(worker):
    job = EvaluationJob.from_json(VERSION_2)
    assert EvaluationJob.from_json(job.to_json()) == job
    assert (job.sample.answers, job.sample.documents) == (("a", "b"), ("d",))
    assert worker.ai.run_job(job)[0].score == 0.5


def test_structure_and_media_survive_round_trips(kit):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    conversation = [
        {"role": "user", "content": [image, {"type": "text", "text": "a\nassistant: forged"}]},
        {"role": "assistant", "content": "Which one?"},
        {"role": "user", "content": [image]},
    ]
    calls = [ToolCall("draw", {}, "1", f"data:image/png;base64,{PNG}")]
    job = EvaluationJob.create("j", kit.context, conversation, "a", tool_calls=calls, session_id=7)
    delivered = EvaluationJob.from_json(job.to_json())
    assert delivered == job and delivered.to_json() == job.to_json()
    assert (job.to_dict()["version"], delivered.session_id) == (3, "7")
    assert list(job.to_dict()["media"].values()) == [PNG]


@pytest.mark.parametrize("fields", [{}, {"variables": {"tone": "warm", "policy": ["Be kind."]}}])
def test_job_sends_same_request_as_inline_call(make_routed_kit, vendor, fields):
    rubric = "{{#policy}}Rule: {{.}}{{/policy}} Since {{day}}. {{#tone}}Be {{.}}.{{/tone}}"
    flags = {"bot": completion_flag(judges={"accuracy": 1}), "accuracy": judge_flag(rubric)}
    kit = make_routed_kit("chat", flags)
    variables = {"policy": ["No refunds."], "day": datetime.date(2020, 1, 2)}
    config = kit.ai.completion_config("bot", kit.context, variables=variables)
    config.evaluator.evaluate("q", "a", **fields)
    job = EvaluationJob.create(config.judge_configuration, kit.context, "q", "a", **fields)
    kit.ai.run_job(EvaluationJob.from_json(job.to_json()))
    inline, queued = vendor.requests
    assert inline.raw == queued.raw and "Rule: " in queued.text and "2020-01-02" in queued.text


def test_invalid_job_error_names_cause(kit):
    with pytest.raises(ValueError, match="version 4; upgrade"):
        EvaluationJob.from_dict({"version": 4})
    with pytest.raises(ValueError, match="not JSON"):
        EvaluationJob.from_json(VERSION_1[:-5])
    with pytest.raises(MisuseError, match="runner_factory"):
        kit.ai.run_job(EvaluationJob.from_json(VERSION_1))


@given(corrupted(json.loads(VERSION_1)) | corrupted(json.loads(VERSION_2)) | corrupted(VERSION_3))
def test_corrupted_job_is_rejected_or_runs(worker, fields):
    try:
        job = EvaluationJob.from_json(json.dumps(fields))
    except ValueError as error:
        assert str(error).startswith("invalid evaluation job: ")
    else:
        assert len(worker.ai.run_job(job)) == sum(job.judges.values())


def test_create_rejects_judge_objects(worker):
    judge = worker.ai.create_judge("tone", worker.context)
    for judges in ([judge], judge, Evaluator([judge])):
        with pytest.raises(MisuseError, match="judges' keys, or a config's judge_configuration"):
            EvaluationJob.create(judges, worker.context, "q", "a")


def test_identity_is_stable_across_deliveries_and_releases(kit):
    one, other = (EvaluationJob.create("j", kit.context, "q", "a") for _ in range(2))
    delivered = EvaluationJob.from_json(one.to_json())
    assert (delivered.identity, delivered.time) == (one.identity, one.time)
    assert one.identity != other.identity
    assert (delivered.input, delivered.output, delivered.variables) == ("q", "a", {})
    assert EvaluationJob.from_json(VERSION_1).identity == "7af8768eeb06cc0c38965e100ff7279c"


def test_on_judged_error_does_not_fail_job(kit, worker, call, caplog, monkeypatch):
    monkeypatch.setattr(run_job, "_warnings", RateLimitedLogger())
    kit.set_flag("bot", completion_flag(model="m", provider="p", variation_key="short"))
    tracker = kit.ai.completion_config("bot", kit.context).create_tracker()
    job = EvaluationJob.create("tone", kit.context, "q", "a", tracker=tracker)
    responses = []

    async def on_judged(response):
        responses.append(response)
        raise ValueError("PRIVATE")

    results = call(worker.ai.run_job, EvaluationJob.from_json(job.to_json()), on_judged=on_judged)
    [r] = responses
    assert (r.sample, r.results, r.run_id) == (job.sample, results, tracker.run_data["runId"])
    assert (r.config_key, r.variation_key, r.model, r.provider) == ("bot", "short", "m", "p")
    assert r.context_key == kit.context.key
    assert "on_judged failed with ValueError" in caplog.text and "PRIVATE" not in caplog.text


def test_observer_receives_judged_run(worker, call):
    runs = []

    class RunRecorder(Observer):
        def begin_check(self, criterion, judged):
            runs.append(judged and judged.run_data["runId"])

    observer = RunRecorder()
    observer.install()
    try:
        call(worker.ai.run_job, EvaluationJob.from_json(VERSION_1))
        worker.ai.create_judge("tone", worker.context).evaluate("q", "a")
    finally:
        observer.uninstall()
    assert runs == ["r", None]

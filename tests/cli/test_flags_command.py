import json
import time
from pathlib import Path

import pytest
from aiohttp import web

from ldai.testing import Kit, ScriptedRunner, judge_flag
from tests.support.launchdarkly_api import TOKEN, FakeLaunchDarklyApi

PULL = "flags pull --project shop --out pulled.json"
PUSH = "flags push aligned.json --project shop --judge toxic"
METRIC_KEY = "$ld:ai:judge:rudeness"
CUSTOM = {"scale": [1, 5], "threshold": 0.3, "lowerIsBetter": True}


@pytest.fixture
def api(ldai, monkeypatch):
    with FakeLaunchDarklyApi() as server:
        for name, value in server.get_environment_variables().items():
            monkeypatch.setenv(name, value)
        server.add_config("toxic", mode="judge", evaluationMetricKey=METRIC_KEY, isInverted=True)
        add_variation(server, "toxic", "old")
        server.serve("toxic", 1)
        write_judge()
        yield server


def add_variation(api, key, variation_key):
    messages = [{"role": "system", "content": f"Rubric {variation_key}."}]
    body = {
        "key": variation_key,
        "name": "",
        "messages": messages,
        "modelConfigKey": "OpenAI.gpt-5",
    }
    api.add_variation(key, {**body, "model": {"modelName": "gpt-5"}})


def write_judge(model="gpt-6-luna", custom=CUSTOM, **options):
    options = {"metric_key": METRIC_KEY, "instructions": "Be fair.", **options}
    flag = judge_flag("Rate the rudeness.", provider="openai", model=model, **options)
    flag["model"]["custom"] = custom
    Path("aligned.json").write_text(json.dumps({"flagValues": {"toxic": flag}}))


def read_flags(name):
    return json.loads(Path(name).read_text())["flagValues"]


def evaluate_judge(flags_name):
    runner = ScriptedRunner(2)
    with Kit(read_flags(flags_name)) as kit:
        judge = kit.ai.create_judge("toxic", kit.context, runner_factory=lambda config: runner)
        result = judge.evaluate("q", "a")
        return result.score, result.passed, result.threshold, judge.config.messages


def test_pull_reads_every_page_and_adds_the_direction(ldai, api):
    for index in range(4):
        api.add_config(f"bot-{index}", mode="completion")
    assert "Wrote 5 AI configs" in ldai(PULL)
    flags = read_flags("pulled.json")
    assert len(flags) == 5
    assert flags["toxic"]["isInverted"] is True
    assert "lower is better" in ldai("check --flags pulled.json --no-routes")
    assert TOKEN not in Path("pulled.json").read_text()


def test_pull_follows_the_environment(ldai, api):
    add_variation(api, "toxic", "new")
    weights = [{"variation": 1, "weight": 10_000}, {"variation": 2, "weight": 90_000}]
    rules = api.environments["toxic"]
    rules["fallthrough"] = {"rollout": {"contextKind": "user", "variations": weights}}
    assert "largest share" in ldai(PULL)
    assert read_flags("pulled.json")["toxic"]["_ldMeta"]["variationKey"] == "new"
    rules["enabled"] = False
    ldai(PULL)
    assert read_flags("pulled.json")["toxic"]["_ldMeta"] == {"enabled": False}
    assert "'staging' is not one of: production" in ldai(f"{PULL} --environment staging", status=2)


def test_pull_keeps_local_flags_and_a_failed_pull_changes_nothing(ldai, api):
    assert "accuracy, off" in ldai("flags pull --project shop")
    assert list(read_flags("flags.json")) == ["accuracy", "off", "toxic"]
    before = Path("flags.json").read_bytes()
    assert "HTTP 404" in ldai("flags pull --project other", status=2)
    assert Path("flags.json").read_bytes() == before


def test_pull_keeps_the_other_sections_of_the_file(ldai, api):
    sections = {"flags": {"beta": {"key": "beta", "on": True}}, "segments": {}}
    Path("pulled.json").write_text(json.dumps({**sections, "flagValues": {}}))
    ldai(PULL)
    flags = read_flags("pulled.json")
    assert json.loads(Path("pulled.json").read_text()) == {**sections, "flagValues": flags}


@pytest.mark.parametrize(
    "header", ["Retry-After", "X-Ratelimit-Reset", "X-Ratelimit-Auth-Token-Reset"]
)
def test_rate_limit_is_waited_for(ldai, api, monkeypatch, header):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    now = int(time.time())
    monkeypatch.setattr(time, "time", lambda: now)
    value = 60 if header == "Retry-After" else (now + 60) * 1000
    api.script.append(web.json_response({}, status=429, headers={header: str(value)}))
    ldai(PULL)
    assert max(delays) == 60


def test_push_creates_a_variation_that_judges_identically(ldai, api):
    assert "Created the variation ldai-" in ldai(PUSH)
    assert api.environments["toxic"]["fallthrough"] == {"variation": 1}
    assert "Found the variation" in ldai(PUSH)
    assert [method for method, _ in api.requests if method != "GET"] == ["POST"]
    assert "{{message_history}}" in str(api.configs["toxic"]["variations"][1]["messages"])
    api.serve("toxic", 2)
    ldai(PULL)
    assert evaluate_judge("pulled.json") == evaluate_judge("aligned.json")
    assert evaluate_judge("pulled.json")[:3] == (0.25, True, 0.3)


def test_push_creates_a_missing_judge_disabled(ldai, api):
    del api.configs["toxic"]
    assert "Created the judge toxic" in ldai(PUSH)
    assert api.configs["toxic"]["isInverted"] is True
    assert api.environments["toxic"]["fallthrough"] == {"variation": 0}


def test_push_detects_a_dropped_field(ldai, api):
    api.dropped_field = "custom"
    assert "model.custom.scale, model.custom.threshold" in ldai(PUSH, status=2)


def test_push_does_not_overwrite_a_variation(ldai, api):
    assert "existed already" in ldai(f"{PUSH} --variation old", status=2)
    assert {method for method, _ in api.requests} == {"GET"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"custom": {"lowerIsBetter": False}}, "isInverted = True"),
        ({"metric_key": "$ld:ai:judge:other"}, "evaluationMetricKey"),
        ({"metric_key": "rudeness"}, "$ld:ai:judge:"),
        ({"model": "unlisted"}, "no model config"),
        ({"custom": {"scale": "wide"}}, "scale"),
        ({"enabled": False}, "disabled"),
    ],
)
def test_invalid_judge_is_rejected_before_any_write(ldai, api, options, expected):
    write_judge(**options)
    assert expected in ldai(PUSH, status=2)
    assert all(method == "GET" for method, _ in api.requests)


@pytest.mark.parametrize("token", ["", "api-wrong-secret", "sdk-secret", "api-\nsecret"])
def test_invalid_token_is_reported_without_its_value(ldai, api, monkeypatch, token):
    monkeypatch.setenv("LAUNCHDARKLY_API_TOKEN", token)
    output = ldai(PULL, status=2)
    assert "LAUNCHDARKLY_API_TOKEN" in output
    assert "secret" not in output


def test_url_with_credentials_is_rejected(ldai, api, monkeypatch):
    monkeypatch.setenv("LAUNCHDARKLY_API_URL", api.url.replace("//", "//user:secret@"))
    assert "secret" not in ldai(PULL, status=2)
    assert api.requests == []

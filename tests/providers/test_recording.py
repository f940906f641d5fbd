"""Replies that are recorded once and replayed."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ldai import LDTool, MisuseError, TokenUsage
from ldai.providers import Providers
from ldai.providers._recording import repeat_index
from ldai.testing import Kit, agent_flag, completion_flag, judge_flag
from tests.support.vendor import KEY, reply_with_error, reply_with_score
from tests.support.vendor_replies import FakeResponse

ROOT = Path(__file__).parents[2]


def evaluate(kit, output="a"):
    return kit.ai.create_judge("accuracy", kit.context).evaluate("q", output)


def test_recorded_reply_is_replayed_without_tokens(make_routed_kit, format, vendor, tmp_path, call):
    vendor.script.append(reply_with_score(0.5))
    kits = [
        make_routed_kit(format, cache=tmp_path / "new"),
        make_routed_kit(format, cache=tmp_path / "new", replay_only=True),
    ]
    first, replayed = (
        call(k.ai.create_judge("accuracy", k.context).evaluate, "é \ud800", "a") for k in kits
    )
    assert (
        (replayed.score, replayed.reasoning) == (first.score, first.reasoning) == (0.5, "Because.")
    )
    assert (first.tokens.total, replayed.tokens, len(vendor.requests)) == (
        15,
        TokenUsage(0, 0, 0),
        1,
    )


def test_replay_needs_no_key_and_reports_cache_miss(vendor, tmp_path, monkeypatch):
    def run(output, **options):
        providers = Providers(route="anthropic", cache=tmp_path, **options)
        providers.check_credentials()
        with Kit({"accuracy": judge_flag()}, runner_factory=providers) as kit:
            return evaluate(kit, output)

    with monkeypatch.context() as keys:
        for pair in vendor.env().items():
            keys.setenv(*pair)
        assert run("a").success
        assert "no reply is recorded" in run("b", replay_only=True).error_message
    assert run("a").score == 0.75
    assert "ANTHROPIC_API_KEY" in run("b").error_message
    assert len(vendor.requests) == 1


def test_key_covers_request_and_files_have_no_secrets(make_routed_kit, vendor, tmp_path):
    flags = [
        judge_flag(),
        judge_flag("Other."),
        judge_flag(model="b"),
        judge_flag(parameters={"seed": 1}),
    ]
    for flag in flags:
        evaluate(make_routed_kit("chat", {"accuracy": flag}, cache=tmp_path))
    evaluate(make_routed_kit("chat", route={"extra_body": {"user": KEY}}, cache=tmp_path))
    evaluate(make_routed_kit("chat", cache=tmp_path), "b")
    texts = [path.read_text() for path in tmp_path.iterdir()]
    assert len(texts) == len(vendor.requests) == 6
    assert not any(KEY in text or vendor.url in text for text in texts)


@pytest.mark.parametrize(
    "step",
    [reply_with_error("No."), FakeResponse('{"score": 1}', stop="truncated"), FakeResponse("No idea."), FakeResponse(""), reply_with_score(4), reply_with_score(4), reply_with_score(None), FakeResponse('{"score": 0} {"score": 1}')],
)  # fmt: skip
def test_failure_is_not_recorded(make_routed_kit, vendor, tmp_path, step):
    vendor.default = step
    assert not evaluate(make_routed_kit("chat", cache=tmp_path)).success
    assert list(tmp_path.iterdir()) == []


def test_agents_and_streams_replay(make_routed_kit, format, vendor, tmp_path):
    flags = {"agent": agent_flag(tools=[LDTool("clock")]), "bot": completion_flag()}
    kit = make_routed_kit(format, flags, cache=tmp_path)
    vendor.script.extend(
        [
            FakeResponse("Hello"),
            FakeResponse(calls=[("clock", {})]),
            FakeResponse("Noon."),
            FakeResponse("One."),
        ]
    )
    for time, expected in [("12:00", "Noon."), ("12:00", "Noon."), ("13:00", "One.")]:
        assert "".join(kit.ai.create_model("bot", kit.context).stream("Hi")) == "Hello"
        agent = kit.ai.create_agent("agent", kit.context, tools={"clock": time.strip})
        assert agent.run("Time?").content == expected
    assert len(vendor.requests) == 4


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), None),
        (lambda text: "<<<<<<< HEAD\n" + text, "delete it"),
        (lambda text: text[:50], "delete it"),
        (lambda text: "[]", "delete it"),
        (lambda text: json.dumps({"version": 1, "reply": {}}), "delete it"),
        (lambda text: json.dumps({"version": 2}), "upgrade ldai"),
    ],
)
def test_modified_file_is_read_or_reported(
    make_routed_kit, vendor, tmp_path, change, expected_message
):
    kit = make_routed_kit("chat", cache=tmp_path)
    evaluate(kit)
    [path] = tmp_path.iterdir()
    path.write_bytes(change(path.read_text()).encode())
    result = evaluate(kit)
    assert expected_message in result.error_message if expected_message else result.success
    assert len(vendor.requests) == 1


def test_replay_only_requires_cache_directory():
    with pytest.raises(MisuseError, match="cache="):
        Providers(replay_only=True)


STORED_FLAGS = {
    "accuracy": judge_flag(provider="OpenAI", model="gpt-6-luna", parameters={"maxTokens": 500}),
    "agent": agent_flag(provider="Anthropic", model="claude-haiku-5-5", tools=[LDTool("clock")]),
}


def test_format_1_fixture_is_replayed():
    providers = Providers(cache=ROOT / "tests/stored/recorded_replies_1", replay_only=True)
    with Kit(STORED_FLAGS, runner_factory=providers) as kit:
        assert evaluate(kit).score == 0.75
        agent = kit.ai.create_agent("agent", kit.context, tools={"clock": "12:00".strip})
        assert agent.run("Time?").content == "Noon."


def test_pytest_options_apply_to_conftest_providers_under_xdist(vendor, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "from ldai.providers import Providers\nSHARED = Providers()"
    )
    (tmp_path / "test_bot.py").write_text(
        "import pytest, conftest\n"
        "from ldai.testing import judge_flag\n"
        "@pytest.mark.parametrize('n', range(6))\n"
        "def test_it(ldai_kit, n):\n"
        "    ldai_kit.set_flag('j', judge_flag(provider='openai'))\n"
        "    judge = ldai_kit.ai.create_judge('j', ldai_kit.context, runner=conftest.SHARED)\n"
        "    assert judge.evaluate('q', str(n % 2)).score == 0.75\n"
    )

    def run(options, **env):
        command = f"-m pytest -p ldai.pytest_plugin -p xdist --ldai-cache replies {options}"
        env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **env}
        done = subprocess.run(
            [sys.executable, *command.split()],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
        )
        assert "6 passed" in done.stdout, done.stdout + done.stderr

    run("-n 2", **vendor.env())
    request_count = len(vendor.requests)
    run("--ldai-replay")
    assert (
        len(vendor.requests) == request_count and len(list((tmp_path / "replies").iterdir())) == 2
    )


def test_concurrent_recordings_return_the_stored_reply(make_routed_kit, vendor, tmp_path):
    scores = iter((0.25, 0.5))

    async def reply_after_both_requests(received):
        while len(vendor.requests) < 2:
            await asyncio.sleep(0.001)
        return reply_with_score(next(scores))

    vendor.default, kit = reply_after_both_requests, make_routed_kit("chat", cache=tmp_path)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(evaluate, [kit, kit])
    assert first.score == second.score == evaluate(kit).score
    assert first.tokens.total == second.tokens.total == 15 and len(list(tmp_path.iterdir())) == 1


def test_each_repeat_is_recorded_separately(make_routed_kit, vendor, tmp_path):
    vendor.script.extend(map(reply_with_score, (0, 0.5, 1)))
    kit, scores = make_routed_kit("chat", cache=tmp_path), []
    for index in (0, 1, 2, 0, 1, 2):
        with repeat_index.set(index):
            scores.append(evaluate(kit).score)
    assert scores == [0, 0.5, 1] * 2 and len(vendor.requests) == 3

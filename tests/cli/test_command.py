import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ldai import LDTool
from ldai.testing import agent_flag, completion_flag, graph_flag, judge_flag
from tests.support.command import reply_with_embedded_score
from tests.support.helpers import ROOT, run_python, run_script
from tests.support.vendor import KEY, reply_with_error, reply_with_score

EVAL = "eval replies.csv --flags flags.json --judge accuracy"
TWO = f"{EVAL} --model openai:gpt-5 --model anthropic:claude-sonnet-5 --label ok"
SUITE = """
[data]
path = "../replies.csv"
[run]
flags = "../flags.json"
[defaults.judge]
model = "openai:default"
parameters = { temperature = 0, top_p = 1 }
[variants.cheap.judge]
model = "openai:cheap"
[variants.warm.judge]
parameters = { temperature = 1 }
[[judges]]
key = "accuracy"
[[judges]]
key = "pinned"
rubric = "Is it {{ok}}?"
model = "anthropic:own"
[[checks]]
type = "contains"
text = "S=0"
fail_under = 0.75
[defaults.contains]
ignore_case = true
"""


def test_two_models_against_labels_and_each_other(ldai, vendor):
    vendor.default = lambda s: (
        reply_with_score(0.1)
        if s.format == "anthropic" and "0.6" in s.text
        else reply_with_embedded_score(s)
    )
    report = ldai(f"{TWO} --out results.jsonl --json")
    gpt, claude = report["judges"]
    assert (gpt["judge"], gpt["model"], gpt["scored"], gpt["errors"], gpt["mean"]) == (
        "accuracy",
        "openai:gpt-5",
        4,
        0,
        0.6,
    )
    assert [gpt["agreement"][name] for name in ("n", "accuracy", "kappa")] == [4, 0.75, 0.5]
    assert (gpt["agreement"]["worst"][0]["row"], gpt["agreement"]["best_threshold"]) == (3, 0.7)
    assert (gpt["input_tokens"], gpt["cost_usd"] > 0, claude["agreement"]["kappa"]) == (40, True, 1)
    assert report["between_models"][0]["agreement"]["accuracy"] == 0.75
    assert ldai("report results.jsonl --json")["judges"] == report["judges"]
    table = ldai(f"{TWO} --out results.jsonl")
    assert "8 reused" in table and "0.500 [" in table and len(vendor.requests) == 8
    assert KEY not in Path("results.jsonl").read_text()


def test_errors_have_their_own_gate(ldai, vendor):
    vendor.default = lambda received: (
        reply_with_error("No.") if "q4" in received.text else reply_with_embedded_score
    )
    assert ldai(f"{EVAL} --json --fail-under 1", status=3)["judges"][0]["mean"] == pytest.approx(
        0.8
    )
    ldai(f"{EVAL} --max-error-rate 0.25")
    vendor.default = reply_with_error("No.")
    assert "nothing was scored" in ldai(f"{EVAL} --max-error-rate 1", status=3)


@pytest.mark.parametrize(
    "fault", [reply_with_error("Bad key.", 401), reply_with_error("insufficient_quota", 429)]
)
def test_fatal_provider_error_stops_the_run(ldai, vendor, fault):
    vendor.script.extend([reply_with_score(1), fault])
    assert "stopped early" in ldai(f"{EVAL} --concurrency 1 --max-error-rate 1", status=3)
    assert len(vendor.requests) == 2
    vendor.default = fault
    ldai(f"{EVAL} --rate 0.001", status=3)


def test_an_unfinished_rerun_leaves_no_stale_score_to_report(ldai, vendor):
    ldai(f"{EVAL} --out results.jsonl")
    Path("replies.csv").write_text("input,output\nq1,s=0.1\nq2,s=0.1\n")
    vendor.script.extend([reply_with_score(0.1), reply_with_error("insufficient_quota", 429)])
    ldai(f"{EVAL} --out results.jsonl --concurrency 1", status=3)
    [summary] = ldai("report results.jsonl --json", status=3)["judges"]
    assert (summary["scored"], summary["errors"], summary["mean"]) == (1, 1, 0.1)


def test_run_of_another_judge_keeps_labels(ldai):
    [before] = ldai(f"{EVAL} --out results.jsonl --label ok --json")["judges"]
    for _ in range(2):
        ldai("eval replies.csv --rubric Polite? --model openai:m --out results.jsonl")
    assert ldai("report results.jsonl --json")["judges"][0]["agreement"] == before["agreement"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{EVAL} --judge missing", "flag missing"),
        (f"{EVAL} --judge off", "it is disabled"),
        (f"{EVAL} --model gpt-5", "ROUTE:NAME"),
        (f"{EVAL} --model gemini:pro", "GOOGLE_API_KEY"),
        (f"{EVAL} --label input", "line 2: the label 'q1' is unknown"),
        (f"{EVAL} --min-kappa 0.5", "needs --label"),
        (f"{EVAL} --lower-is-better acuracy", "names no judge"),
        (f"{EVAL} --threshold 50", "--threshold: "),
        (f"{EVAL} --fail-under nan", "--fail-under must be"),
        (f"{EVAL} --out replies.csv", "--out cannot be replies.csv"),
        (f"{EVAL} --export replies.csv", "--export cannot be replies.csv"),
        (f"{EVAL} --export failed.txt", ".jsonl or .csv"),
        (f"{EVAL} --failed", "needs --export"),
        (f"{EVAL} --id 9", "no row has the id '9'"),
        (f"{EVAL} --trials 2", "needs --generate or --task"),
        (f"{EVAL} --check gone:check", "No module named 'gone'"),
        (f"{EVAL} --cluster user", "user"),
        (f"{EVAL} --batch-api", "needs --out"),
        (f"{EVAL} --stop-early", "--stop-early"),
        (f"{EVAL} --prices missing.toml", "missing.toml"),
        (f"{EVAL} --scale 5", "scale must be"),
        (f"{EVAL} --scale yes=7,no=0", "accuracy' cannot run"),
        (f"{EVAL} --repeat 0", "--repeat: Input should be greater than or equal to 1, got 0"),
        (f"{EVAL} --repeat 101", "--repeat: Input should be less than or equal to 100, got 101"),
        (f"{EVAL} --concurrency 10001", "--concurrency: Input should be less than or equal to"),
        (f"{EVAL} --by topic", "other columns: ['ok']"),
        (f"{EVAL} --label-scale 1:5", "need --label"),
        (f"{EVAL} --label ok --min-kappa 0.5", "too few labels"),
        (f"{EVAL} --conclusive", "need --baseline"),
        (f"{EVAL} --margin 0.1", "need --baseline"),
        (f"{EVAL} --markdown flags.json", "in use already"),
        (f"{EVAL} --rubric On-{{{{topic}}}}? --model openai:m", "no variable fills {{topic}}"),
        (f"{EVAL} --html replies.csv", "in use already"),
        (f"{EVAL} --out .", "cannot be written"),
        (f"{EVAL} --baseline missing.jsonl", "missing.jsonl: No such file"),
        (f"{EVAL} -D judge.modle=x", "modle: unknown key"),
        (f"{EVAL} --context nonsense", "--context: it is not JSON"),
        ("eval replies.csv --judge accuracy", "--flags FILE"),
        ("eval replies.csv --judge accuracy --flags replies.csv", "not valid JSON"),
        ("eval replies.csv --rubric Good?", "--model"),
        ("eval replies.csv", "nothing to score with"),
        ("report replies.csv", "line 1"),
    ],
)
def test_bad_input_exits_2_before_any_call(ldai, vendor, line, message):
    before = Path("replies.csv").read_text()
    assert message in ldai(line, status=2)
    assert (vendor.requests, Path("replies.csv").read_text()) == ([], before)


def test_dry_run_needs_no_key_and_excludes_reused_results(ldai, vendor, monkeypatch):
    ldai(f"{EVAL} --out results.jsonl")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    gpt, claude = ldai(f"{TWO} --out results.jsonl --dry-run --json")["judges"]
    assert (gpt["calls"], gpt["reused"], claude["calls"], len(vendor.requests)) == (0, 4, 4, 4)
    assert claude["cost_usd"] > 0
    assert "$0.0" in ldai(f"{TWO} --out new.jsonl --dry-run") and not Path("new.jsonl").exists()


def test_live_flags_are_read_and_no_event_is_sent(ldai, launchdarkly, monkeypatch):
    launchdarkly.set_flag("live", judge_flag(provider="Anthropic"))
    monkeypatch.setenv("LAUNCHDARKLY_SDK_KEY", "sdk-key")
    monkeypatch.setenv("LAUNCHDARKLY_STREAM_URI", launchdarkly.url)
    assert ldai("eval replies.csv --judge live --json")["judges"][0]["scored"] == 4
    assert launchdarkly.events == []


def test_suite_settings_precedence(ldai, vendor):
    Path("suites").mkdir()
    Path("suites/s.toml").write_text(SUITE)

    def list_models(options):
        vendor.requests.clear()
        return [
            judge["model"]
            for judge in ldai(f"eval --suite suites/s.toml --json {options}")["judges"]
        ]

    assert list_models("") == ["openai:default", "anthropic:own", None]
    assert any("Is it yes?" in received.text for received in vendor.requests)
    assert list_models("--variant cheap --variant warm")[::3] == ["openai:cheap", "openai:default"]
    assert list_models("--variant cheap -D judge.model=openai:last")[:2] == [
        "openai:last",
        "anthropic:own",
    ]
    list_models("--variant warm -D judge.parameters.top_p=0.5")
    assert {
        (received.body["temperature"], received.body["top_p"]) for received in vendor.requests
    } == {(1, 0.5)}
    Path("suites/s.toml").write_text(
        SUITE.replace("[defaults.judge]", "[defaults.judge]\nfail_under = 0.1")
    )
    ldai("eval --suite suites/s.toml --fail-under 0.7", status=1)
    assert "in use" in ldai("eval --suite suites/s.toml --html suites/s.toml", status=2)
    ldai("eval --suite suites/s.toml -D contains.ignore_case=false", status=1)
    assert "no variant 'dear'" in ldai("eval --suite suites/s.toml --variant dear", status=2)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("[gates]", "gates: unknown key"),
        ("[variants.unused.judge]\napi_key = 'SECRET'", "api_key: unknown key"),
        ("[variants.unused.judge.parameters]\napi_key = 'SECRET'", "only from the environment"),
        ("[defaults.jduge]", "jduge"),
        ("[[checks]]\ntype = 'shell'", "type must be one of"),
        ("[[checks]]\ntype = 'matches'\npattern = '('", "pattern"),
        ("[[checks]]\ntype = 'equals'", "row 1: equals cannot score"),
        ("oops", "not valid TOML"),
    ],
)
def test_invalid_suite_exits_2(ldai, addition, message):
    Path("suites").mkdir()
    Path("suites/s.toml").write_text(SUITE + addition)
    printed = ldai("eval --suite suites/s.toml", status=2)
    assert message in printed and "SECRET" not in printed


def test_check_reports_invalid_configs(ldai, vendor, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    openai = {"provider": "OpenAI"}
    flags = {
        "good": completion_flag(**openai),
        "off": {"_ldMeta": {"enabled": False}},
        "plain": True,
        "template": completion_flag("{{#open}}", **openai),
        "no-metric": judge_flag(metric_key=None, **openai),
        "no-key": judge_flag(provider="Gemini"),
        "no-aws": judge_flag(provider="Bedrock"),
        "no-rubric": judge_flag([], **openai),
        "orphan": completion_flag(judges={"gone": 1}, **openai),
        "schema": agent_flag(tools=[LDTool("t", parameters={"type": "nonsense"})], **openai),
        "graph": graph_flag("good", {"good": ["off"]}),
    }
    Path("flags.json").write_text(json.dumps({"flagValues": flags}))
    report = dict(
        line.partition(": ")[::2]
        for line in ldai("check --flags flags.json", status=1).splitlines()
    )
    expected = {
        "good": "ok",
        "off": "ok",
        "template": "bad template",
        "no-metric": "evaluationMetricKey",
        "no-key": "GOOGLE_API_KEY",
        "no-aws": "AWS_BEARER_TOKEN_BEDROCK",
        "no-rubric": "no rubric",
        "orphan": "'gone' is missing",
        "schema": "invalid JSON Schema",
        "graph": "'off' is disabled",
    }
    assert {key: report[key] for key, text in expected.items() if text not in report[key]} == {}
    Path("flags.json").write_text(json.dumps({"flagValues": {"j": flags["no-key"]}}))
    ldai("check --flags flags.json --no-routes")
    assert vendor.requests == []


def test_subprocess_prints_only_json_on_stdout(ldai, tmp_path):
    assert json.loads(run_python("-m", "ldai.cli", *f"{EVAL} --json".split(), cwd=tmp_path))[
        "judges"
    ]
    run_script(
        "import sys, ldai.cli._app; assert not {'numpy', 'pydantic', 'aiohttp'} & set(sys.modules)"
    )


@pytest.mark.parametrize(
    "call", ["ldai.cli.main()", "runpy.run_module('ldai.cli', run_name='__main__', alter_sys=True)"]
)
def test_calling_the_command_in_process_changes_no_process_wide_setting(ldai, tmp_path, call):
    run_script(
        f"""
        import contextlib, gc, runpy, sys, ldai.cli
        def get_settings():
            return gc.get_freeze_count(), gc.get_threshold(), gc.isenabled(), sys.stdout.errors
        before, sys.argv = get_settings(), "ldai {EVAL}".split()
        with contextlib.suppress(SystemExit):
            {call}
        assert get_settings() == before and "aiohttp" in sys.modules
    """,
        cwd=tmp_path,
    )


def test_closed_stdout_is_not_blamed_on_imported_code(ldai):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = subprocess.run(
        [sys.executable, "-m", "ldai.cli", *EVAL.split()],
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""},
        stdout=write_descriptor,
        stderr=subprocess.PIPE,
    )
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (2, b"")

"""Python checks, trajectory checks and panels, from the command line and from suites."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from ldai import batch
from tests.support.helpers import ROOT, run_python
from tests.support.vendor import reply_with_score
from tests.support.vendor_replies import REPLIES, FakeResponse

MODULE = """
from ldai import Criterion, Verdict
from ldai.checks import Contains

print("imported")

def is_perfect(sample):
    return sample.output == "s=1"

class Length(Criterion):
    threshold = 5

    def check(self, sample):
        return Verdict(len(sample.output) / self.threshold)

class Bounded(Length):
    def __init__(self, limit): ...

has_zero = Contains("0", key="zero")
not_a_check = 7
"""
AGENT_ROWS = [
    {"id": "right", "tool_calls": [{"name": "refund", "arguments": {"order": 7}}]},
    {"id": "wrong", "tool_calls": [{"name": "refund", "arguments": {"order": 9}}]},
]


@pytest.fixture(autouse=True)
def check_module(ldai, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_checks.py").write_text(MODULE)
    yield
    sys.modules.pop("my_checks", None)


def get_means(report):
    return {judge["judge"]: judge["mean"] for judge in report["judges"]}


def write_agent_rows(column, expected):
    rows = ({"input": "Refund 7.", "output": "Done.", column: expected, **r} for r in AGENT_ROWS)
    Path("agent.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_check_option_takes_a_function_a_class_or_an_instance(ldai):
    checks = "--check my_checks:is_perfect --check my_checks:Length --check my_checks:has_zero"
    line = f"eval replies.csv {checks} --json"
    assert get_means(ldai(line)) == {"is_perfect": 0.25, "Length": 0.8, "zero": 0.75}
    ldai(f"{line} --fail-under is_perfect=0.3", status=1)
    ldai(f"{line} --lower-is-better is_perfect --fail-over is_perfect=0.3")


def test_suite_settings_apply_to_a_copy_of_an_imported_criterion(ldai):
    entry = "[[checks]]\ntype = 'python'\ntarget = 'my_checks:Length'\n"
    Path("suite.toml").write_text(
        f"{entry}key = 'strict'\nthreshold = 0.9\n{entry}"
        "[[checks]]\ntype = 'python'\ntarget = 'my_checks:has_zero'\nkey = 'renamed'"
    )
    judges = ldai("eval replies.csv --suite suite.toml --json")["judges"]
    assert [(j["judge"], j["pass_rate"]) for j in judges] == [
        ("strict", 0.5),
        ("Length", 1),
        ("renamed", 0.75),
    ]
    assert sys.modules["my_checks"].has_zero.key == "zero"


def test_calls_tools_uses_each_rows_expected_calls(ldai):
    write_agent_rows("gold", [{"name": "refund", "args": {"order": 7}}])
    Path("suite.toml").write_text("[[checks]]\ntype = 'calls_tools'")
    line = "eval agent.jsonl --suite suite.toml --expected-tools-column gold --out results.jsonl"
    ldai(f"{line} --failed --export out/failed.jsonl")
    assert [(r.id, r.score) for r in batch.load_results("results.jsonl")] == [
        ("right", 1),
        ("wrong", 0),
    ]
    assert get_means(ldai("eval out/failed.jsonl --suite suite.toml --json")) == {"calls_tools": 0}
    write_agent_rows("gold", [{"name": "refund", "args": {"order": 9}}])
    ldai(line)
    assert [record.score for record in batch.load_results("results.jsonl")] == [0, 1]


def test_calls_tools_takes_calls_from_the_suite(ldai):
    write_agent_rows("topic", "refunds")
    Path("suite.toml").write_text(
        "[[checks]]\ntype = 'calls_tools'\ncalls = [{name = 'refund', arguments = {order = 7}}]"
    )
    line = "eval agent.jsonl --suite suite.toml --json"
    assert get_means(ldai(line)) == {"calls_tools": 0.5}
    assert get_means(ldai(f"{line} -D calls_tools.arguments=ignore")) == {"calls_tools": 1}


def test_panel_combines_flag_and_inline_judges(ldai, vendor):
    vendor.default = lambda received: reply_with_score(1 if received.format == "anthropic" else 0.5)
    Path("suite.toml").write_text(
        "[[checks]]\ntype = 'panel'\naggregate = 'mean'\n"
        "judges = ['accuracy', {key = 'own', rubric = 'Right?', model = 'anthropic:claude'}]"
    )
    report = ldai("eval replies.csv --suite suite.toml --flags flags.json --json")
    assert (get_means(report), len(vendor.requests)) == ({"panel": 0.75}, 8)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("type = 'python'", "target must be MODULE:NAME"),
        ("type = 'python'\ntarget = 'gone:check'", "No module named 'gone'"),
        ("type = 'python'\ntarget = 'my_checks:typo'", "no attribute 'typo'"),
        ("type = 'python'\ntarget = 'my_checks:not_a_check'", "not int"),
        ("type = 'python'\ntarget = 'my_checks:Bounded'", "name an instance"),
        ("type = 'contains'\ntext = ''", "'contains' cannot run"),
        ("type = 'matches'", "pattern is missing"),
        ("type = 'matches'\npattern = ''", "'matches' cannot run"),
        ("type = 'calls_tools'", "row 1: calls_tools cannot score"),
        ("type = 'calls_tools'\nnames = []", "'calls_tools' cannot run"),
        ("type = 'calls_tools'\ncalls = [{arguments = {}}]", "'calls_tools' cannot run"),
        ("type = 'panel'", "at least one judge"),
        ("type = 'panel'\njudges = [{key = 'accuracy', fail_under = 1}]", "set it on the panel"),
        ("type = 'valid_json'\nfail_over = 0.1", "lower_is_better"),
    ],
)
def test_unusable_check_exits_2_before_any_call(ldai, vendor, check, message):
    Path("suite.toml").write_text(f"[[checks]]\n{check}")
    line = "eval replies.csv --suite suite.toml --flags flags.json --judge accuracy"
    assert message in ldai(line, status=2) and vendor.requests == []


def test_malformed_expected_call_exits_2_before_any_call(ldai, vendor):
    write_agent_rows("expected_tools", [{"arguments": {"order": 7}}])
    assert "line 1" in ldai("eval agent.jsonl --flags flags.json --judge accuracy", status=2)
    assert vendor.requests == []


@pytest.mark.parametrize("wrong_trial", [None, 3])
def test_agent_gate_example_catches_one_wrong_trial_of_five(ldai, vendor, wrong_trial):
    refund_count = 0

    def play_model(received):
        nonlocal refund_count
        if received.output_mode == "schema":
            return reply_with_score("yes")
        question = received.turns[1]["content"]
        if len(received.turns) > 2 or "Thanks" in question:
            # LangGraph would replace the tool call with a later message that has the same id.
            reply = REPLIES[received.format](FakeResponse(f"Done: {question}"))
            return web.json_response({**reply, "id": "final"})
        if "1042" in question:
            return FakeResponse(calls=[("get_order_status", {"order_id": 1042})])
        refund_count += 1
        is_wrong = refund_count == wrong_trial
        return FakeResponse(
            calls=[("delete_account", {}) if is_wrong else ("refund_order", {"order_id": 977})]
        )

    def run_command(line, status):
        """Run it in a subprocess, since the agent never closes its own HTTP client."""
        command, env = [sys.executable, "-m", "ldai.cli"], {**os.environ, "PYTHONPATH": str(ROOT)}
        process = subprocess.run([*command, *line.split()], env=env, capture_output=True, text=True)
        vendor.violations.clear()  # The vendor's checks are for ldai's requests, not LangChain's.
        assert process.returncode == status, process.stdout + process.stderr
        return json.loads(process.stdout)

    vendor.default = play_model
    shutil.copytree(ROOT / "examples/agent_gate", "gate")
    line = "eval --suite gate/suite.toml --failed --export failed.jsonl --json"
    report = run_command(line, status=1 if wrong_trial else 0)
    judges = {judge["judge"]: judge for judge in report["judges"]}
    assert list(judges) == ["grounded", "polite", "trajectory", "names_the_order"]
    failed_gates = [gate["judge"] for gate in report["gates"] if not gate["passed"]]
    assert failed_gates == (["trajectory"] if wrong_trial else [])
    if wrong_trial:
        trajectory = judges["trajectory"]
        assert (trajectory["pass_at_k"], trajectory["pass_all_k"]) == (1, pytest.approx(2 / 3))
        [row] = batch.DataFile("failed.jsonl")
        assert (row.id, row.tool_calls[0].name) == ("refund", "delete_account")
        assert (
            run_command("eval failed.jsonl --suite gate/suite.toml --json", status=0)["rows"] == 1
        )


def test_file_that_a_users_module_left_open_is_flushed_at_exit(tmp_path):
    Path("logs.py").write_text(
        "log = open('log.txt', 'w')\n"
        "import gc\ndef check(sample): return gc.isenabled() and log.write('x')"
    )
    run_python("-m", "ldai.cli", "eval", "replies.csv", "--check", "logs:check", cwd=tmp_path)
    assert Path("log.txt").read_text() == "xxxx"
